//! Finds the distinct ids of a batch, as `unique` does, but with results of fixed shapes so that it can be compiled.

use sintered_ir::op::{self, DistinctIdsOutputs, Operands};

use super::{Parts, SparseTensor};
use crate::autograd::Rules;
use crate::dispatch::{Outputs, try_apply};
use crate::error::{InOp, OrPanic};
use crate::{DType, Param, Result, Tensor};

/// The distinct values among some ids, where `-1` stands for none.
pub(crate) struct DistinctIds {
    /// The distinct ids in rising order, padded with `-1` to the largest number that there could be.
    pub ids: Tensor,
    /// For each of the given ids, its index in `ids`, or `-1`.
    pub slots: Tensor,
}

impl DistinctIds {
    /// For a vector of `i64` ids. Any that is not in `0..limit` stands for none.
    pub fn of(ids: &Tensor, limit: usize) -> Self {
        let outputs = try_apply("distinct_ids", op::DistinctIds { limit }, &[&ids.contiguous()]).or_panic();
        let DistinctIdsOutputs { distinct, slots } = DistinctIdsOutputs::of(outputs);
        Self { ids: distinct, slots }
    }
}

impl Tensor {
    /// The `ids` and the `slots` of `DistinctIds::of`.
    #[doc(hidden)]
    pub fn distinct_ids(&self, limit: usize) -> (Self, Self) {
        let DistinctIds { ids, slots } = DistinctIds::of(self, limit);
        (ids, slots)
    }
}

impl Rules for op::DistinctIds {
    /// By sorting, after which equal ids are neighbours.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let (ids, limit) = (inputs[0], self.limit as i64);
        let (count, capacity) = (ids.numel(), ids.numel().min(self.limit));
        if count == 0 {
            return Ok(DistinctIdsOutputs { distinct: ids.clone(), slots: ids.clone() }.in_order().collect());
        }
        let (sorted, order) = ids.lt(0).where_cond(limit, ids.clamp_max(limit)).sort(0);
        let is_new_id = sorted.narrow(0, 1, count - 1).ne(sorted.narrow(0, 0, count - 1)).cast(DType::I64);
        let slots = Tensor::cat(&[&ids.new_zeros([1]), &is_new_id], 0).cumsum(0);
        let is_real = sorted.lt(limit);
        // Each `-1` was replaced by `limit`, so those sort last. They take a slot too, which may be one beyond the
        // capacity.
        let distinct = ids.new_full([capacity + 1], -1).scatter(0, &slots, &is_real.where_cond(sorted, -1));
        let slots = ids.scatter(0, &order, &is_real.where_cond(slots, -1));
        Ok(DistinctIdsOutputs { distinct: distinct.narrow(0, 0, capacity), slots }.in_order().collect())
    }
}

impl SparseTensor {
    /// `self · table + bias` with a sparse gradient for `table`. It multiplies by a copy of just the rows that are
    /// used.
    #[doc(hidden)]
    pub fn affine_by_rows(&self, table: &Param, bias: Option<&Tensor>) -> Result<Tensor> {
        self.check_table(&table.shape())?;
        let entries = self.parts().entries();
        let DistinctIds { ids, slots } = DistinctIds::of(&entries.live.where_cond(entries.ids, -1), self.features);
        let rows = table.lookup_rows(&ids.clamp_min(0), &ids).in_op("matmul")?;
        Parts { ids: &slots.cast(DType::I32).reshape(self.ids.shape()), ..self.parts() }.times(&rows, bias)
    }
}
