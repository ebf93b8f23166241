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

use sintered_ir::Spec;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Recurrent, RecurrentCell, RecurrentGrad, RecurrentGradInputs, RecurrentInputs};

use crate::kernel::{Input, Selection, accept, require_f32};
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

pub(crate) fn select_forward<'a>(isa: Isa, op: &Recurrent, inputs: &[Spec]) -> Selection<'a> {
    let RecurrentInputs { projected, weight, .. } = RecurrentInputs::of(inputs);
    let layer = Layer::check(isa, op, projected, weight)?;
    accept(|| Box::new(forward::Forward::new(layer)))
}

pub(crate) fn select_backward<'a>(isa: Isa, op: &RecurrentGrad, inputs: &[Spec]) -> Selection<'a> {
    let RecurrentGradInputs { gates, weight, .. } = RecurrentGradInputs::of(inputs);
    let layer = Layer::check(isa, &op.layer, gates, weight)?;
    accept(|| Box::new(backward::Backward::new(layer)))
}

impl Layer {
    /// Reads the sizes, if the kernels take them. `gates` is `[steps, batch, gates]`.
    fn check(isa: Isa, op: &Recurrent, gates: &Spec, weight: &Spec) -> Result<Self, NoKernel> {
        require_f32(weight)?;
        let (steps, batch) = (gates.shape()[0], gates.shape()[1]);
        let repays_packing = steps > 1 || weight.numel() < WORTH_A_MATMUL;
        NoKernel::unless(repays_packing, "a single step with a large weight is faster as a matmul and maps")?;
        let (hidden, weight_strides) = (weight.shape()[1], [weight.strides()[0], weight.strides()[1]]);
        Ok(Self { isa, op: op.clone(), steps, batch, hidden, weight_strides })
    }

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

/// The rows of an input that `output` has the shape of, and may be overwriting.
fn rows_of(input: Input<'_>, output: rows::Rows) -> rows::Rows {
    input.unless_overwritten().map_or(output, |elements| output.like(elements))
}
