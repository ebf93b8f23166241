//! The `f32` recurrent layer and its gradient.
//!
//! Both are a [`sweep`]: a chain of products with one packed weight, each of which gives the next its first factor.
//! [`forward`] and [`backward`] hold what happens to a patch of a product while it is still in cache.

mod backward;
mod forward;
mod rows;
mod sweep;
#[cfg(test)]
mod tests;

use sintered_ir::op::{Op, Recurrent, RecurrentCell};
use sintered_ir::{DType, Spec};

use crate::kernel::{Input, Inputs, Kernel};
use crate::simd::Isa;

/// From this many weights, packing them for a single step costs more than the decomposition's separate passes.
const WORTH_A_MATMUL: usize = 1 << 15;

/// What both directions of the computation know of a call.
struct Layer {
    isa: Isa,
    op: Recurrent,
    steps: usize,
    batch: usize,
    hidden: usize,
    weight_strides: [usize; 2],
}

pub(crate) fn prepare(isa: Isa, op: &Op, inputs: &[Spec]) -> Option<Box<dyn Kernel>> {
    let (&[steps, batch, _], weight) = (inputs[0].shape(), &inputs[1]) else { return None };
    if weight.dtype != DType::F32 || (steps == 1 && weight.numel() >= WORTH_A_MATMUL) {
        return None;
    }
    let (hidden, weight_strides) = (weight.shape()[1], [weight.strides()[0], weight.strides()[1]]);
    let layer = |op: &Recurrent| Layer { isa, op: op.clone(), steps, batch, hidden, weight_strides };
    match op {
        Op::Recurrent(op) => Some(Box::new(forward::Forward::new(layer(op)))),
        Op::RecurrentGrad(op) => Some(Box::new(backward::Backward::new(layer(&op.layer)))),
        _ => None,
    }
}

impl Layer {
    fn cell(&self) -> RecurrentCell {
        self.op.cell
    }

    /// The elements of one sequence's gates at one step.
    fn gate_width(&self) -> usize {
        self.cell().gates() * self.hidden
    }

    /// Whether a sequence has the `step`th step of the forward pass.
    #[inline(always)]
    fn is_live(&self, lengths: Option<&[i64]>, step: usize, sequence: usize) -> bool {
        lengths.is_none_or(|lengths| (self.op.time(step, self.steps) as i64) < lengths[sequence])
    }

    /// A sequence's row at the `step`th step, in any tensor whose first axes are time and batch.
    #[inline(always)]
    fn row(&self, step: usize, sequence: usize) -> usize {
        self.op.time(step, self.steps) * self.batch + sequence
    }
}

/// The first input, which `heir` holds if that is overwriting it.
fn first_input(inputs: Inputs<'_>, heir: rows::Rows) -> rows::Rows {
    match inputs.0[0] {
        Input::Output(_) => heir,
        Input::Bytes(_) => heir.like(inputs.get(0)),
    }
}
