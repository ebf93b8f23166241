//! A checked op with its kernel, each thread's cache of them, and the launch of that kernel on tensors.

use std::cell::RefCell;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use sintered_ir::backend::{InputLocation, Kernel, Memory, NoKernel};
use sintered_ir::op::Op;
use sintered_ir::{DType, Fault, Invalid, Spec};
use smallvec::SmallVec;

use super::Outputs;
use crate::{Device, Tensor, autograd, profile, trace};

/// A thread empties its cache when it has this many calls. One training step makes a few hundred distinct ones.
const CACHE_CAPACITY: usize = 4096;

thread_local! {
    /// By a hash of the op, the device, the number of threads and the specs of the inputs.
    static CACHE: RefCell<HashMap<u64, Arc<Call>>> = RefCell::default();
}

/// An op on inputs of known specs that passed its shape rule.
pub(crate) struct Call {
    pub op: Op,
    pub inputs: Vec<Spec>,
    pub outputs: Vec<Spec>,
    pub device: Device,
    /// Whether the device has a kernel for it, or why not.
    pub(super) support: Result<(), NoKernel>,
    /// It is built at the first launch, so a call that is only traced never pays for it.
    kernel: OnceLock<Box<dyn Kernel>>,
}

/// The device that an op on these inputs runs on. Single numbers on the host mix with any.
fn common_device(inputs: &[&Tensor]) -> Result<Device, Invalid> {
    let mut devices = inputs.iter().filter(|x| x.rank() > 0 || !x.device().is_cpu()).map(|x| x.device());
    let first = devices.next().unwrap_or_default();
    match devices.find(|&device| device != first) {
        None => Ok(first),
        Some(other) => Err(Invalid(format!("the tensors are on {first} and {other}; move one with `to`"))),
    }
}

fn specs(inputs: &[&Tensor]) -> Vec<Spec> {
    inputs.iter().map(|input| input.spec().clone()).collect()
}

impl Call {
    pub(super) fn new(
        op: Op,
        inputs: Vec<Spec>,
        outputs: Vec<Spec>,
        device: Device,
        support: Result<(), NoKernel>,
    ) -> Arc<Self> {
        Arc::new(Self { op, inputs, outputs, device, support, kernel: OnceLock::new() })
    }

    /// The call from this thread's cache, or else a new one that has been checked.
    pub(super) fn find(op: Op, inputs: &[&Tensor]) -> Result<Arc<Self>, Invalid> {
        let device = common_device(inputs)?;
        let mut hasher = FixedState::default().build_hasher();
        // A kernel is cut for the threads that exist when it is made. It is right on any number, so that is not compared.
        (&op, device, crate::num_threads()).hash(&mut hasher);
        inputs.iter().for_each(|input| hasher.write_u64(input.fingerprint()));
        let key = hasher.finish();

        let matches = |call: &&Arc<Self>| {
            call.op == op && call.device == device && call.inputs.iter().eq(inputs.iter().map(|input| input.spec()))
        };
        if let Some(call) = CACHE.with_borrow(|cache| cache.get(&key).filter(matches).cloned()) {
            return Ok(call);
        }
        let inputs = specs(inputs);
        let outputs = op.infer(&inputs)?;
        let support = device.backend().supports(&op, &inputs, &outputs);
        let call = Self::new(op, inputs, outputs, device, support);
        // A user's op, or a collective, is a new object each time, so it would never be found again.
        let can_recur = !matches!(call.op, Op::Custom(_) | Op::Collective(_));
        CACHE.with_borrow_mut(|cache| {
            if cache.len() >= CACHE_CAPACITY {
                cache.clear();
            }
            if can_recur {
                cache.insert(key, call.clone());
            }
        });
        Ok(call)
    }

    /// A call that is recorded as it is, even at sizes for which the device has no kernel. Floats other than `f32` are
    /// emulated at every size.
    pub(super) fn verbatim(op: Op, inputs: &[&Tensor]) -> Result<Arc<Self>, Invalid> {
        let may_run = inputs.iter().all(|x| x.symbol().is_none());
        let has_other_floats = inputs.iter().any(|x| x.dtype().is_float() && x.dtype() != DType::F32);
        let is_emulated = has_other_floats && is_exported_only_in_f32(&op, inputs[0].dtype());
        if may_run || (has_other_floats && !is_emulated) {
            return Self::find(op, inputs);
        }
        let support = NoKernel::unless(!is_emulated, "an export has this op only in f32");
        let device = common_device(inputs)?;
        let inputs = specs(inputs);
        let outputs = op.infer(&inputs)?;
        Ok(Self::new(op, inputs, outputs, device, support))
    }

    /// Records the op if a trace is open, and otherwise runs it.
    pub(super) fn run_or_record(&self, inputs: &[&Tensor]) -> Result<Outputs, Fault> {
        let recorded = trace::with(|trace| {
            let is_recorded = !self.is_scalar_arithmetic(inputs, trace.verbatim);
            is_recorded.then(|| trace.push(&self.op, inputs, &self.outputs, self.device))
        });
        let outputs = match recorded.flatten() {
            Some(placeholders) => placeholders?,
            None => self.run(inputs)?,
        };
        autograd::tape(|| self.op.clone(), inputs, &outputs);
        Ok(outputs)
    }

    /// Whether the op gives single numbers from known values. Such an op runs even in a trace.
    fn is_scalar_arithmetic(&self, inputs: &[&Tensor], verbatim: bool) -> bool {
        let inputs_are_known = inputs.iter().all(|x| x.symbol().is_none());
        let gives_single_numbers = self.outputs.iter().all(|y| y.numel() == 1);
        // A constructor such as `arange(1)` gives a single number at this size only, and a verbatim trace must hold at
        // other sizes too.
        let is_constructor = || inputs.iter().all(|x| x.rank() == 0) && self.outputs.iter().any(|y| y.rank() > 0);
        inputs_are_known && gives_single_numbers && !(verbatim && is_constructor())
    }

    fn run(&self, inputs: &[&Tensor]) -> Result<Outputs, Fault> {
        let mut outputs = Outputs::new();
        for spec in &self.outputs {
            outputs.push(Tensor::allocate(spec.clone(), self.device)?);
        }
        let mut locations = SmallVec::<[InputLocation; 12]>::new();
        for input in inputs {
            locations.push(input.location()?);
        }
        let mut targets: SmallVec<[&mut dyn Memory; 4]> = outputs.iter_mut().filter_map(Tensor::memory_mut).collect();
        self.launch(&locations, &mut targets)?;
        drop(targets);
        Ok(outputs)
    }

    /// Runs the op in place where it can. An input whose memory an output takes over is called its donor.
    pub(super) fn run_reusing(&self, inputs: &mut [Tensor]) -> Result<Outputs, Fault> {
        let mut donors: SmallVec<[Option<usize>; 4]> = SmallVec::new();
        let mut fresh = Outputs::new();
        for (output, spec) in self.outputs.iter().enumerate() {
            let donor = (0..inputs.len())
                .find(|&input| !donors.contains(&Some(input)) && self.can_donate(&mut inputs[input], input, output));
            if donor.is_none() {
                fresh.push(Tensor::allocate(spec.clone(), self.device)?);
            }
            donors.push(donor);
        }
        self.launch_in_place(inputs, &donors, &mut fresh)?;
        let mut fresh = fresh.into_iter();
        let output = |donor: &Option<usize>| donor.map(|input| inputs[input].detach()).or_else(|| fresh.next());
        Ok(donors.iter().filter_map(output).collect())
    }

    fn can_donate(&self, x: &mut Tensor, input: usize, output: usize) -> bool {
        let fits = self.inputs[input] == self.outputs[output] && x.device() == self.device;
        // Memory can be borrowed mutably only if no other tensor holds it.
        fits && self.op.may_overwrite(input, output) && x.memory_mut().is_some()
    }

    /// `donors` has an entry for each output, and `fresh` a tensor for each output without a donor.
    fn launch_in_place(
        &self,
        inputs: &mut [Tensor],
        donors: &[Option<usize>],
        fresh: &mut Outputs,
    ) -> Result<(), Fault> {
        let mut fresh = fresh.iter_mut().filter_map(Tensor::memory_mut);
        let mut targets: SmallVec<[Option<&mut dyn Memory>; 4]> =
            donors.iter().map(|donor| if donor.is_none() { fresh.next() } else { None }).collect();
        let mut locations: SmallVec<[InputLocation; 12]> = SmallVec::new();
        for (index, input) in inputs.iter_mut().enumerate() {
            locations.push(match donors.iter().position(|&donor| donor == Some(index)) {
                Some(output) => {
                    targets[output] = input.memory_mut();
                    InputLocation::Output(output)
                }
                None => input.location()?,
            });
        }
        self.launch(&locations, &mut targets.into_iter().flatten().collect::<SmallVec<[_; 4]>>())
    }

    fn launch(&self, inputs: &[InputLocation<'_>], outputs: &mut [&mut dyn Memory]) -> Result<(), Fault> {
        let kernel = match self.kernel.get() {
            Some(kernel) => kernel,
            None => {
                let kernel = self.device.backend().prepare(&self.op, &self.inputs, &self.outputs)?;
                self.kernel.get_or_init(|| kernel)
            }
        };
        if !profile::is_on() {
            return kernel.launch(inputs, outputs);
        }
        let backend = self.device.backend();
        backend.synchronize()?;
        let began = Instant::now();
        kernel.launch(inputs, outputs)?;
        backend.synchronize()?;
        let Self { op, inputs, outputs, .. } = self;
        profile::note(profile::Launch { op, inputs, outputs, lines: &[], began, time: began.elapsed() });
        Ok(())
    }
}

/// Runtimes lack these ops for other floats. Our own kernels for those take only some sizes, so they must not decide.
fn is_exported_only_in_f32(op: &Op, dtype: DType) -> bool {
    match op {
        Op::Matmul(_) => dtype != DType::F64,
        Op::Conv(_) | Op::ConvInputGrad(_) | Op::ConvWeightGrad(_) | Op::Attention(_) | Op::AttentionGrad(_) => true,
        Op::MaxPool(_) | Op::MaxPoolGrad(_) | Op::AvgPool(_) | Op::AvgPoolGrad(_) => true,
        Op::Softmax(_) | Op::SoftmaxGrad(_) | Op::SparseMatmul(_) | Op::SparseMatmulGrad(_) => true,
        _ => false,
    }
}
