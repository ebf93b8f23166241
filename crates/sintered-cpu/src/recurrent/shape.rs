//! The sizes of a recurrent call, and where each step of each sequence lies.

use sintered_ir::Spec;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Recurrent, RecurrentCell};

use crate::kernel::require_f32;
use crate::simd::Isa;

/// From this many weights, packing them for a single step costs more than the decomposition's separate passes.
const WORTH_A_MATMUL: usize = 1 << 15;

/// What both directions of the computation know of a call.
pub(super) struct RecurrentShape {
    pub isa: Isa,
    pub op: Recurrent,
    pub steps: usize,
    pub batch: usize,
    pub hidden: usize,
    pub weight_strides: [usize; 2],
}

impl RecurrentShape {
    /// Reads the sizes, if the kernels take them. `gates` is `[steps, batch, gates]`.
    pub fn check(isa: Isa, op: &Recurrent, gates: &Spec, weight: &Spec) -> Result<Self, NoKernel> {
        require_f32(weight)?;
        let (steps, batch) = (gates.shape()[0], gates.shape()[1]);
        let repays_packing = steps > 1 || weight.numel() < WORTH_A_MATMUL;
        NoKernel::unless(repays_packing, "a single step with a large weight is faster as a matmul and maps")?;
        let (hidden, weight_strides) = (weight.shape()[1], [weight.strides()[0], weight.strides()[1]]);
        Ok(Self { isa, op: op.clone(), steps, batch, hidden, weight_strides })
    }

    pub fn cell(&self) -> RecurrentCell {
        self.op.cell
    }

    /// The elements of one sequence's gates at one step.
    pub fn gate_width(&self) -> usize {
        self.cell().gates() * self.hidden
    }

    /// Whether a sequence has the `step`th step of the forward pass.
    #[inline(always)]
    pub fn is_live(&self, lengths: Option<&[i64]>, step: usize, sequence: usize) -> bool {
        lengths.is_none_or(|lengths| (self.op.time(step, self.steps) as i64) < lengths[sequence])
    }

    /// A sequence's row at the `step`th step, in any tensor whose first axes are time and batch.
    #[inline(always)]
    pub fn row(&self, step: usize, sequence: usize) -> usize {
        self.op.time(step, self.steps) * self.batch + sequence
    }
}
