//! Finds the distinct ids of a batch, as `unique` does, but with results of fixed shapes so that it can be compiled.

use super::{Parts, SparseTensor};
use crate::error::InOp;
use crate::{DType, Param, Result, Tensor};

/// The distinct values among some ids, where `-1` stands for none.
pub(crate) struct DistinctIds {
    /// The distinct ids in rising order, padded with `-1` to the largest number that there could be.
    pub ids: Tensor,
    /// For each of the given ids, its index in `ids`, or `-1`.
    pub slots: Tensor,
}

impl DistinctIds {
    /// For a vector of `i64` ids from `-1` to below `limit`.
    pub fn of(ids: &Tensor, limit: usize) -> Self {
        let (count, capacity) = (ids.numel(), ids.numel().min(limit));
        if count == 0 {
            return Self { ids: ids.clone(), slots: ids.clone() };
        }
        let (sorted, order) = ids.lt(0).where_cond(limit as i64, ids).sort(0);
        let is_new_id = sorted.narrow(0, 1, count - 1).ne(sorted.narrow(0, 0, count - 1)).cast(DType::I64);
        let slots = Tensor::cat(&[&ids.new_zeros([1]), &is_new_id], 0).cumsum(0);
        let is_real = sorted.lt(limit as i64);
        // Each `-1` was replaced by `limit`, so those sort last. They take a slot too, which may be one beyond the
        // capacity.
        let distinct = ids.new_full([capacity + 1], -1).scatter(0, &slots, &is_real.where_cond(sorted, -1));
        Self { ids: distinct.narrow(0, 0, capacity), slots: ids.scatter(0, &order, &is_real.where_cond(slots, -1)) }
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
