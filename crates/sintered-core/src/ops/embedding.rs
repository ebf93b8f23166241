//! Looking up rows of a table by id, one by one or pooled in bags.

use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::{Keep, Result, Tensor};

/// How [`Tensor::embedding_bag`] pools the rows of a bag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BagMode {
    /// Their sum.
    Sum,
    /// Their mean.
    #[default]
    Mean,
    /// The largest value of each column.
    Max,
}

impl Tensor {
    /// The rows of this `[count, width]` table that the integers `ids` name: `[..]` gives `[.., width]`.
    ///
    /// The row `padding_idx`, which counts from the end if it is negative, gets no gradient.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let table = Tensor::new([[1.0f32, 2.0], [3.0, 4.0]]);
    /// assert_eq!(table.embedding(&Tensor::new([[1i64, 1, 0]]), None).shape(), [1, 3, 2]);
    /// ```
    ///
    /// # Panics
    /// If an id is not in `0..count`.
    #[track_caller]
    pub fn embedding(&self, ids: &Self, padding_idx: Option<i64>) -> Self {
        self.try_embedding(ids, padding_idx).or_panic()
    }

    /// As [`embedding`](Self::embedding), for ids that come from outside.
    pub fn try_embedding(&self, ids: &Self, padding_idx: Option<i64>) -> Result<Self> {
        let rows = self.rows_by_id(ids).in_op("embedding")?;
        match padding_row("embedding", padding_idx, self.shape()[0])? {
            Some(padding) if rows.requires_grad() => Ok(ids.eq(padding).unsqueeze(-1).where_cond(rows.detach(), &rows)),
            _ => Ok(rows),
        }
    }

    /// Pools the rows of this `[count, width]` table that each row of `ids` names: `[bags, len]` gives `[bags, width]`.
    ///
    /// Ids equal to `padding_idx` are left out, so bags may differ in size, and an empty one gives zeros. `weights`
    /// has the shape of `ids` and scales each row; it needs [`BagMode::Sum`].
    ///
    /// # Panics
    /// If an id is not in `0..count`.
    #[track_caller]
    pub fn embedding_bag(&self, ids: &Self, mode: BagMode, weights: Option<&Self>, padding_idx: Option<i64>) -> Self {
        self.try_embedding_bag(ids, mode, weights, padding_idx).or_panic()
    }

    /// As [`embedding_bag`](Self::embedding_bag), for ids that come from outside.
    pub fn try_embedding_bag(
        &self,
        ids: &Self,
        mode: BagMode,
        weights: Option<&Self>,
        padding_idx: Option<i64>,
    ) -> Result<Self> {
        const OP: &str = "embedding_bag";
        require!(ids.rank() == 2, OP, "the ids must have shape [bags, len], not {:?}", ids.shape());
        let mut rows = self.rows_by_id(ids).in_op(OP)?;
        require!(self.dtype().is_float(), OP, "needs a float table, not {}", self.dtype());
        if let Some(weights) = weights {
            require!(mode == BagMode::Sum, OP, "weights need BagMode::Sum, not {mode:?}");
            let (got, want) = (weights.shape(), ids.shape());
            require!(got == want, OP, "the weights have shape {got:?}, but the ids have {want:?}");
            rows = rows.try_mul(weights.unsqueeze(-1)).in_op(OP)?;
        }
        let padding = padding_row(OP, padding_idx, self.shape()[0])?;
        let Some(padding) = padding.filter(|_| ids.shape()[1] > 0) else {
            return Ok(match mode {
                BagMode::Mean if ids.shape()[1] > 0 => rows.mean_axis(1),
                BagMode::Max if ids.shape()[1] > 0 => first_largest(&rows),
                _ => rows.sum_axis(1),
            });
        };
        let present = ids.ne(padding).unsqueeze(-1);
        if mode == BagMode::Max {
            let largest = first_largest(&present.where_cond(&rows, f64::NEG_INFINITY));
            return Ok(present.any_axis(1).where_cond(largest, 0.0));
        }
        let sum = present.where_cond(&rows, 0.0).sum_axis(1);
        let mean = formula!(OP, |sum, count| sum / count.maximum(1.0).cast(sum.dtype()));
        Ok(if mode == BagMode::Sum { sum } else { mean.apply(&[&sum, &present.sum_axis(1)]) })
    }

    fn rows_by_id(&self, ids: &Self) -> Result<Self> {
        require!(self.rank() == 2, "embedding", "the table must have shape [count, width], not {:?}", self.shape());
        self.try_index_select(0, &ids.flatten())?.try_reshape([ids.shape(), &self.shape()[1..]].concat())
    }
}

/// The maximum along axis 1. As in PyTorch, the first of equal rows gets the whole gradient.
fn first_largest(rows: &Tensor) -> Tensor {
    rows.gather(1, &rows.argmax(Keep(1))).squeeze(1)
}

/// The row that `padding_idx` means in a table of `count`.
pub fn padding_row(op: &str, padding_idx: Option<i64>, count: usize) -> Result<Option<i64>> {
    let (Some(index), count) = (padding_idx, count as i64) else { return Ok(None) };
    require!((-count..count).contains(&index), op, "padding_idx {index} is out of range for a table of {count} rows");
    Ok(Some(index.rem_euclid(count)))
}
