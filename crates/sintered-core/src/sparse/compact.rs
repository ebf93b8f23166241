//! Finding the distinct ids of a batch with ops of fixed shapes, so that it can be compiled.

use super::{Parts, SparseTensor};
use crate::error::InOp;
use crate::{DType, Param, Result, Tensor};

/// The distinct values among some ids, where `-1` stands for none.
pub(crate) struct Distinct {
    /// Those values in order, and then `-1`s. It is as long as there can be values.
    pub ids: Tensor,
    /// For each of the given ids, its position among those, or `-1`.
    pub slots: Tensor,
}

impl Distinct {
    /// For a vector of `i64` ids from `-1` to below `limit`.
    pub fn of(ids: &Tensor, limit: usize) -> Self {
        let (count, room) = (ids.numel(), ids.numel().min(limit));
        if count == 0 {
            return Self { ids: ids.clone(), slots: ids.clone() };
        }
        let (sorted, order) = ids.lt(0).where_cond(limit as i64, ids).sort(0);
        let starts = sorted.narrow(0, 1, count - 1).ne(sorted.narrow(0, 0, count - 1)).cast(DType::I64);
        let slots = Tensor::cat(&[&ids.new_zeros([1]), &starts], 0).cumsum(0);
        let live = sorted.lt(limit as i64);
        // The `-1`s sort last and take a slot too, which may be one beyond the room.
        let distinct = ids.new_full([room + 1], -1).scatter(0, &slots, &live.where_cond(sorted, -1));
        Self { ids: distinct.narrow(0, 0, room), slots: ids.scatter(0, &order, &live.where_cond(slots, -1)) }
    }
}

impl SparseTensor {
    /// `self · table + bias`, through a copy of just the rows that are used, which alone get a gradient.
    #[doc(hidden)]
    pub fn affine_by_rows(&self, table: &Param, bias: Option<&Tensor>) -> Result<Tensor> {
        self.check_table(&table.shape())?;
        let entries = self.parts().entries();
        let Distinct { ids, slots } = Distinct::of(&entries.live.where_cond(entries.ids, -1), self.features);
        let rows = table.rows(&ids.clamp_min(0), &ids).in_op("matmul")?;
        Parts { ids: &slots.cast(DType::I32).reshape(self.ids.shape()), ..self.parts() }.times(&rows, bias)
    }
}
