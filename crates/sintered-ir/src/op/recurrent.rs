//! One direction of one recurrent layer, and its gradient: the part of the work that has to go step by step.
//!
//! Below, `t` counts steps, `b` sequences and `h` hidden units; `g` is [`RecurrentCell::gates`] and `s` is
//! [`RecurrentCell::states`]. Everything but the weight is contiguous.

use super::operands::operands;
use super::{Operands, Precision, Primitive, common_float};
use crate::{DType, Invalid, Spec, ensure};

/// What one step computes, with PyTorch's formulas and order of gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RecurrentCell {
    /// An Elman cell with `tanh`.
    Tanh,
    /// An Elman cell with ReLU.
    Relu,
    /// Gates `i, f, g, o`; the state is the hidden vector and then the cell vector.
    Lstm,
    /// Gates `r, z, n`.
    Gru,
}

impl RecurrentCell {
    /// How many gates each hidden unit has.
    pub const fn gates(self) -> usize {
        match self {
            Self::Tanh | Self::Relu => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    /// How many numbers each hidden unit carries from step to step.
    pub const fn states(self) -> usize {
        if matches!(self, Self::Lstm) { 2 } else { 1 }
    }

    /// How many planes the history of a [`Recurrent`] has.
    pub const fn planes(self) -> usize {
        if matches!(self, Self::Lstm | Self::Gru) { 2 } else { 1 }
    }
}

/// Runs a cell along sequences, from [`RecurrentInputs`] to [`RecurrentOutputs`].
///
/// A step beyond a sequence's length leaves its state alone and writes zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recurrent {
    /// What one step computes.
    pub cell: RecurrentCell,
    /// Whether the last step comes first.
    pub reverse: bool,
    /// Whether the outputs include the gates and the history, which [`RecurrentGrad`] reads.
    pub keep: bool,
    /// The number formats of the product with the hidden weight. Every input is stored as its `output`.
    pub precision: Precision,
}

operands! {
    /// The inputs of a [`Recurrent`].
    pub struct RecurrentInputs {
        /// The layer's input times its input weight, `[t, b, g·h]`.
        projected,
        /// The hidden weight, `[g·h, h]`.
        weight,
        /// The hidden bias, `[g·h]`.
        bias,
        /// The state before the first step, `[s, b, h]`.
        first_state,
    }
    optional {
        /// The steps that each sequence has, `i64[b]`.
        lengths,
    }
}

operands! {
    /// The outputs of a [`Recurrent`]. It has both of the optional ones, or neither.
    pub struct RecurrentOutputs {
        /// Each step's hidden vector, `[t, b, h]`.
        hidden,
        /// The state after the last step, `[s, b, h]`.
        last_state,
    }
    optional {
        /// The gates after their activations, `[t, b, g·h]`.
        gates,
        /// `[planes, t, b, h]`. The first plane is the hidden vector before each step. The second is an LSTM's cell
        /// vector before each step, or the hidden share of a GRU's `n` before the reset gate scales it.
        history,
    }
}

/// The specs of a layer's arrays. Their gradients have the same.
struct LayerSpecs {
    hidden: Spec,
    state: Spec,
    gates: Spec,
    history: Spec,
    lengths: Spec,
}

impl Recurrent {
    /// The place along the time axis of the `step`th of `steps` steps.
    pub fn time(&self, step: usize, steps: usize) -> usize {
        if self.reverse { steps - 1 - step } else { step }
    }

    /// `gates` is any input with an element for each gate of each step.
    fn specs(&self, dtype: DType, gates: &Spec, weight: &Spec) -> Result<LayerSpecs, Invalid> {
        let (&[t, b, _], &[rows, h]) = (gates.shape(), weight.shape()) else {
            return Err(Invalid(format!("expected [steps, batch, gates] and a matrix, not {gates} and {weight}")));
        };
        let cell = self.cell;
        ensure!(t > 0 && h > 0, "needs at least one step and one hidden unit, not {t} and {h}");
        ensure!(rows == cell.gates() * h, "the weight {weight} does not have {} rows for each column", cell.gates());
        Ok(LayerSpecs {
            hidden: Spec::contiguous(dtype, &[t, b, h])?,
            state: Spec::contiguous(dtype, &[cell.states(), b, h])?,
            gates: Spec::contiguous(dtype, &[t, b, rows])?,
            history: Spec::contiguous(dtype, &[cell.planes(), t, b, h])?,
            lengths: Spec::contiguous(DType::I64, &[b])?,
        })
    }
}

fn check(name: &str, got: &Spec, want: &Spec) -> Result<(), Invalid> {
    ensure!(got == want, "the {name} must be {want}, not {got}");
    Ok(())
}

fn product_flops(gates: &Spec, weight: &Spec) -> f64 {
    2.0 * gates.numel() as f64 * weight.shape()[1] as f64
}

impl Primitive for Recurrent {
    fn name(&self) -> &'static str {
        "recurrent"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let RecurrentInputs { projected, weight, bias, first_state, lengths } = RecurrentInputs::checked(inputs)?;
        let dtype = common_float([projected, weight, bias, first_state])?;
        let specs = self.specs(dtype, projected, weight)?;
        check("projected input", projected, &specs.gates)?;
        check("bias", bias, &Spec::contiguous(dtype, &weight.shape()[..1])?)?;
        check("state", first_state, &specs.state)?;
        if let Some(lengths) = lengths {
            check("lengths", lengths, &specs.lengths)?;
        }
        let outputs = RecurrentOutputs {
            hidden: specs.hidden,
            last_state: specs.state,
            gates: self.keep.then_some(specs.gates),
            history: self.keep.then_some(specs.history),
        };
        Ok(outputs.in_order().collect())
    }

    fn may_overwrite(&self, input: usize, output: usize) -> bool {
        input == RecurrentInputs::positions().projected && Some(output) == RecurrentOutputs::positions().gates
    }

    /// A length outside `0..=t` is a fault.
    fn can_fail(&self) -> bool {
        true
    }

    fn flops(&self, inputs: &[Spec], _: &[Spec]) -> f64 {
        let RecurrentInputs { projected, weight, .. } = RecurrentInputs::of(inputs);
        product_flops(projected, weight)
    }
}

/// Backpropagation through time for a [`Recurrent`], from [`RecurrentGradInputs`] to [`RecurrentGradOutputs`].
///
/// The gradients of the weight and the bias are left to the caller. They follow from that of the hidden products, for
/// all steps at once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RecurrentGrad {
    /// The forward op.
    pub layer: Recurrent,
}

operands! {
    /// The inputs of a [`RecurrentGrad`].
    pub struct RecurrentGradInputs {
        /// The gates that the forward op kept.
        gates,
        /// The hidden weight.
        weight,
        /// The history that the forward op kept.
        history,
        /// The gradient of each step's hidden vector.
        d_hidden,
        /// The gradient of the last state.
        d_last_state,
    }
    optional {
        /// The lengths, if the forward op had them.
        lengths,
    }
}

operands! {
    /// The outputs of a [`RecurrentGrad`].
    pub struct RecurrentGradOutputs {
        /// The gradient of the projected input.
        d_projected,
        /// The gradient of the first state.
        d_first_state,
    }
    optional {
        /// For a GRU, the gradient of each step's product with the hidden weight. For the other cells that equals
        /// `d_projected`.
        d_product,
    }
}

impl Primitive for RecurrentGrad {
    fn name(&self) -> &'static str {
        "recurrent_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let RecurrentGradInputs { gates, weight, history, d_hidden, d_last_state, lengths } =
            RecurrentGradInputs::checked(inputs)?;
        let dtype = common_float([gates, weight, history, d_hidden, d_last_state])?;
        let specs = self.layer.specs(dtype, gates, weight)?;
        check("gates", gates, &specs.gates)?;
        check("history", history, &specs.history)?;
        check("gradient of the hidden vectors", d_hidden, &specs.hidden)?;
        check("gradient of the last state", d_last_state, &specs.state)?;
        if let Some(lengths) = lengths {
            check("lengths", lengths, &specs.lengths)?;
        }
        let d_product = (self.layer.cell == RecurrentCell::Gru).then(|| specs.gates.clone());
        Ok(RecurrentGradOutputs { d_projected: specs.gates, d_first_state: specs.state, d_product }
            .in_order()
            .collect())
    }

    fn may_overwrite(&self, input: usize, output: usize) -> bool {
        input == RecurrentGradInputs::positions().gates && output == RecurrentGradOutputs::positions().d_projected
    }

    fn flops(&self, inputs: &[Spec], _: &[Spec]) -> f64 {
        let RecurrentGradInputs { gates, weight, .. } = RecurrentGradInputs::of(inputs);
        product_flops(gates, weight)
    }
}
