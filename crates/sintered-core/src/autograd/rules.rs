//! What each primitive says about its derivative and its decomposition. Both are written in tensor ops, so they run
//! on any device, and can be traced and differentiated again.

use sintered_ir::Spec;
use sintered_ir::op::{self, Op, Operands, Primitive};
use smallvec::SmallVec;

use crate::dispatch::Outputs;
use crate::{Error, Result, Tensor};

/// A gradient for each input of an op; `None` for zero, or where none is wanted.
pub(crate) type Gradients = SmallVec<[Option<Tensor>; 4]>;

/// Which inputs and outputs a derivative reads, as bit masks. Only these are kept alive.
#[derive(Clone, Copy, Default)]
pub(crate) struct Saves {
    pub inputs: u64,
    pub outputs: u64,
}

impl Saves {
    pub const NOTHING: Self = Self { inputs: 0, outputs: 0 };

    /// Saves the inputs that are `true` in the op's struct of inputs.
    pub fn inputs(needed: impl Operands<bool>) -> Self {
        Self { inputs: bit_mask(needed), outputs: 0 }
    }

    /// Also saves the outputs that are `true` in the op's struct of outputs.
    pub fn and_outputs(self, needed: impl Operands<bool>) -> Self {
        Self { outputs: bit_mask(needed), ..self }
    }

    pub fn input(self, index: usize) -> Self {
        self.input_if(true, index)
    }

    pub fn input_if(self, needed: bool, index: usize) -> Self {
        Self { inputs: self.inputs | u64::from(needed) << index, ..self }
    }

    pub fn output(self, index: usize) -> Self {
        Self { outputs: self.outputs | 1 << index, ..self }
    }
}

fn bit_mask(flags: impl Operands<bool>) -> u64 {
    flags.in_order().enumerate().fold(0, |mask, (index, flag)| mask | u64::from(flag) << index)
}

/// What the backward pass knows of one input of the forward op.
#[derive(Clone, Copy)]
pub(crate) struct RecordedInput<'a> {
    /// Whether anybody wants its gradient.
    pub wanted: bool,
    pub spec: &'a Spec,
    saved: Option<&'a Tensor>,
}

impl<'a> RecordedInput<'a> {
    pub fn tensor(self) -> &'a Tensor {
        self.saved.expect("the rule asked for this input to be saved")
    }

    /// Computes its gradient, if that is wanted.
    pub fn gradient(self, compute: impl FnOnce() -> Tensor) -> Option<Tensor> {
        self.wanted.then(compute)
    }
}

/// What the backward pass knows of one output of the forward op.
#[derive(Clone, Copy)]
pub(crate) struct RecordedOutput<'a> {
    /// `None` if it is zero.
    pub gradient: Option<&'a Tensor>,
    pub spec: &'a Spec,
    saved: Option<&'a Tensor>,
}

impl<'a> RecordedOutput<'a> {
    pub fn tensor(self) -> &'a Tensor {
        self.saved.expect("the rule asked for this output to be saved")
    }
}

/// One op's turn in a backward pass.
pub(crate) struct BackwardStep<'a> {
    /// For each input, whether anybody wants its gradient.
    pub wanted: &'a [bool],
    /// The specs of the forward inputs, saved or not.
    pub input_specs: &'a [Spec],
    pub output_specs: &'a [Spec],
    /// The gradient of each output, in that output's shape and dtype but any layout. At least one is there.
    pub cotangents: Gradients,
    /// The inputs and then the outputs, where saved.
    pub(super) saved: &'a [Option<Tensor>],
}

impl BackwardStep<'_> {
    /// The gradient of an op with one differentiable output.
    pub fn g(&self) -> &Tensor {
        self.cotangents[0].as_ref().expect("a rule runs only if some output has a gradient")
    }

    /// The forward inputs in order, for the op's struct of inputs to name.
    pub fn inputs(&self) -> impl Iterator<Item = RecordedInput<'_>> {
        (0..self.input_specs.len()).map(|index| self.recorded_input(index))
    }

    /// The forward outputs in order, for the op's struct of outputs to name.
    pub fn outputs(&self) -> impl Iterator<Item = RecordedOutput<'_>> {
        (0..self.output_specs.len()).map(|index| self.recorded_output(index))
    }

    pub fn input(&self, index: usize) -> &Tensor {
        self.recorded_input(index).tensor()
    }

    pub fn output(&self, index: usize) -> &Tensor {
        self.recorded_output(index).tensor()
    }

    fn recorded_input(&self, index: usize) -> RecordedInput<'_> {
        let saved = self.saved.get(index).and_then(Option::as_ref);
        RecordedInput { wanted: self.wanted[index], spec: &self.input_specs[index], saved }
    }

    fn recorded_output(&self, index: usize) -> RecordedOutput<'_> {
        let saved = self.saved.get(self.input_specs.len() + index).and_then(Option::as_ref);
        // A rule may have taken the cotangents, in order to reuse their memory.
        let gradient = self.cotangents.get(index).and_then(Option::as_ref);
        RecordedOutput { gradient, spec: &self.output_specs[index], saved }
    }
}

/// An op has a derivative, a decomposition, or both. Backward forms need only the decomposition: when their inputs are
/// tracked, which is in a second derivative, it runs in their place and is differentiated op by op.
pub(crate) trait Rules: Primitive {
    /// What [`Rules::vjp`] reads to find the gradients of the `wanted` inputs. `None` if the op has no `vjp`.
    fn saves(&self, _wanted: &[bool]) -> Option<Saves> {
        None
    }

    /// How many outputs, from the first, can have a gradient. Those that are not floats never do.
    fn differentiable_outputs(&self) -> usize {
        usize::MAX
    }

    /// The gradient of each wanted input, in that input's shape and dtype.
    fn vjp(&self, _step: BackwardStep<'_>) -> Gradients {
        unreachable!("{} saves values for a derivative that it does not have", self.name())
    }

    /// The op's outputs from lighter ops, in any layout. It runs where the device has no kernel, on inputs that passed
    /// the shape rule; 16-bit floats have been widened by then.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let tracked = inputs.iter().any(|input| input.requires_grad()) && crate::is_grad_enabled();
        Err(Error::invalid(
            self.name(),
            format_args!("has no {} for {inputs:?}", if tracked { "derivative" } else { "kernel" }),
        ))
    }
}

// Only the passes make these, apart from a user's op, which brings its own derivative.
impl Rules for op::Collective {}
impl Rules for op::Custom {}
impl Rules for op::Barrier {}
impl Rules for op::Pack {}
impl Rules for op::Fused {}
impl Rules for op::FusedSparseGrad {}
impl Rules for op::IndexedMap {}
impl Rules for op::Tiled {}

macro_rules! table {
    ($($name:ident),*) => {
        pub(crate) fn rules(op: &Op) -> &dyn Rules {
            match op { $(Op::$name(op) => op),* }
        }
    };
}

sintered_ir::with_primitives!(table);

/// The results of `op`, computed by lighter ops. A light op has no such form, and gives an error.
pub fn decompose(op: &Op, inputs: &[&Tensor]) -> Result<Outputs> {
    rules(op).decompose(inputs)
}
