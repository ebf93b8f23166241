//! The grouped matmul. It and the gradient of its matrices are bilinear, and each one's derivative is made of both.

use sintered_ir::op::{self, GroupedInputs, GroupedMatmul, GroupedMatmulGrad, Operands};
use smallvec::smallvec;

use super::narrow::is_narrow;
use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, apply_named, try_apply_named};
use crate::error::{OrPanic, require};
use crate::{DType, Precision, Result, Tensor};

const OP: &str = "grouped_matmul";

impl Tensor {
    /// Multiplies each group of rows by a matrix of its own: `[rows, k]` and `[groups, k, n]` give `[rows, n]`.
    ///
    /// `sizes` has an integer for each group. The first `sizes[0]` rows take the first matrix, the next `sizes[1]` the
    /// second, and so on. A group may be empty. No shape depends on the sizes, so they can change from one call of a
    /// compiled function to the next. `MixtureOfExperts` routes its tokens this way.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let (rows, matrices) = (Tensor::ones([3, 1]), Tensor::new([[[2.0f32]], [[3.0]], [[5.0]]]));
    /// let y = rows.grouped_matmul(&matrices, &Tensor::new([1i64, 0, 2]));
    /// assert_eq!(y.to_vec::<f32>(), [2.0, 5.0, 5.0]);
    /// ```
    ///
    /// # Panics
    /// If a size is negative, or their sum is not the number of rows.
    #[track_caller]
    pub fn grouped_matmul(&self, matrices: &Self, sizes: &Self) -> Self {
        self.try_grouped_matmul(matrices, sizes).or_panic()
    }

    /// As [`grouped_matmul`](Self::grouped_matmul), for shapes or sizes that come from outside.
    pub fn try_grouped_matmul(&self, matrices: &Self, sizes: &Self) -> Result<Self> {
        require!(sizes.dtype().is_integer(), OP, "the group sizes must be integers, not {}", sizes.dtype());
        let matrices = if is_narrow(self, matrices) { &matrices.cast(self.dtype()) } else { matrices };
        let inputs = GroupedInputs { first: self, second: matrices, sizes: &sizes.cast(DType::I64).contiguous() };
        let op = GroupedMatmul { precision: Precision::current().formats(self.dtype()) };
        let product = try_apply_named(OP, op, inputs)?.swap_remove(0);
        // No kernel runs for an empty result.
        if product.numel() == 0 && !crate::trace::is_verbatim() {
            check_sizes(&sizes.cast(DType::I64), self.size(0))?;
        }
        Ok(product)
    }
}

fn check_sizes(sizes: &Tensor, rows: usize) -> Result<()> {
    let is_in_range = sizes.ge(0).logical_and(sizes.le(rows));
    sizes.check_values(OP, &is_in_range, "group sizes must be from 0 to the number of rows")?;
    let total = sizes.sum();
    total.check_values(OP, &total.eq(rows), "a sum of group sizes must be the number of rows")
}

fn rows_times_matrices(precision: op::Precision, first: &Tensor, second: &Tensor, sizes: &Tensor) -> Tensor {
    apply_named("backward", GroupedMatmul { precision }, GroupedInputs { first, second, sizes })
}

fn columns_times_rows(precision: op::Precision, first: &Tensor, second: &Tensor, sizes: &Tensor) -> Tensor {
    apply_named("backward", GroupedMatmulGrad { precision }, GroupedInputs { first, second, sizes })
}

fn saves_sizes_and_other_factor(wanted: &[bool]) -> Saves {
    let wanted = GroupedInputs::of(wanted.iter().copied());
    Saves::inputs(GroupedInputs { first: wanted.second, second: wanted.first, sizes: true })
}

impl Rules for GroupedMatmul {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        Some(saves_sizes_and_other_factor(wanted))
    }

    /// In each group `y = x·w`, so `∂x = g·wᵀ` and `∂w = xᵀ·g`.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let GroupedInputs { first: x, second: w, sizes } = GroupedInputs::of(step.inputs());
        let (g, sizes) = (step.g(), sizes.tensor());
        // The gradient comes out in the order in which the matrices are stored.
        let dw = || match *w.spec.strides() {
            [_, down, across] if down < across => columns_times_rows(self.precision, g, x.tensor(), sizes).t(),
            _ => columns_times_rows(self.precision, x.tensor(), g, sizes),
        };
        let dx = || rows_times_matrices(self.precision, g, &w.tensor().t(), sizes);
        GroupedInputs { second: w.gradient(dw), first: x.gradient(dx), sizes: None }.in_order().collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let GroupedInputs { first: x, second: w, sizes } = GroupedInputs::of(inputs.iter().copied());
        let blocks = RowBlocks::new(sizes, x.size(0))?;
        let products = blocks.split(x)?.try_matmul(&w.try_index_select(0, &blocks.group_of_block)?)?;
        Ok(smallvec![products.flatten_axes(0, 1).try_index_select(0, &blocks.slot_of_row)?])
    }
}

impl Rules for GroupedMatmulGrad {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        Some(saves_sizes_and_other_factor(wanted))
    }

    /// In each group `y = aᵀ·b`, so `∂a = b·gᵀ` and `∂b = a·g`.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let GroupedInputs { first: a, second: b, sizes } = GroupedInputs::of(step.inputs());
        let (g, sizes) = (step.g(), sizes.tensor());
        let gradients = GroupedInputs {
            first: a.gradient(|| rows_times_matrices(self.precision, b.tensor(), &g.t(), sizes)),
            second: b.gradient(|| rows_times_matrices(self.precision, a.tensor(), g, sizes)),
            sizes: None,
        };
        gradients.in_order().collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let GroupedInputs { first: a, second: b, sizes } = GroupedInputs::of(inputs.iter().copied());
        let blocks = RowBlocks::new(sizes, a.size(0))?;
        let products = blocks.split(a)?.t().try_matmul(&blocks.split(b)?)?;
        let zeros = products.new_zeros([sizes.numel(), a.size(1), b.size(1)]);
        Ok(smallvec![zeros.try_index_add(0, &blocks.group_of_block, &products)?])
    }
}

/// Groups of any sizes as one batch of equal blocks, whose shape does not depend on the sizes.
///
/// A block has as many *slots* as an average group has rows. Each group takes as many blocks as it needs, and its last
/// one is padded with zeros. That makes fewer than two blocks for each group, so it at most doubles the arithmetic.
struct RowBlocks {
    /// The blocks, and the slots in each.
    shape: [usize; 2],
    /// A block that is left over counts as the last group's.
    group_of_block: Tensor,
    slot_of_row: Tensor,
}

impl RowBlocks {
    fn new(sizes: &Tensor, rows: usize) -> Result<Self> {
        let groups = sizes.numel();
        check_sizes(sizes, rows)?;
        let height = rows.div_ceil(groups).max(1);
        let count = rows.min(rows.div_ceil(height) + groups - 1);
        let blocks = (sizes + (height - 1)).div_floor(height);
        let (row_ends, block_ends) = (sizes.cumsum(0), blocks.cumsum(0));
        let group_of = |ends: &Tensor, ids: &Tensor| ends.searchsorted_right(ids).clamp_max(groups - 1);
        let (row_ids, block_ids) = (Tensor::arange(rows), Tensor::arange(count));
        let (row_ids, block_ids) = (row_ids.try_to(sizes.device())?, block_ids.try_to(sizes.device())?);

        let padding_before_group = (&block_ends - blocks) * height - (&row_ends - sizes);
        let slots = padding_before_group.try_index_select(0, &group_of(&row_ends, &row_ids))? + row_ids;
        // In a plan the checks above may run last. Bad sizes must fail there, and not as an index out of range.
        let slot_of_row = slots.clamp(0, (count * height).saturating_sub(1));
        Ok(Self { shape: [count, height], group_of_block: group_of(&block_ends, &block_ids), slot_of_row })
    }

    /// `[blocks, slots, columns]`, from `[rows, columns]`.
    fn split(&self, x: &Tensor) -> Result<Tensor> {
        let ([count, height], columns) = (self.shape, x.size(1));
        let padded = x.new_zeros([count * height, columns]).try_index_add(0, &self.slot_of_row, x)?;
        padded.try_reshape([count, height, columns])
    }
}
