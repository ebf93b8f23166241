//! Looking up rows of a table by id, one by one or pooled in bags.

use sintered_ir::op::{Fold, Reduction, has_contiguous_rows};
use sintered_ir::{AxisSet, Kind};

use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::sparse::Parts;
use crate::trace::is_verbatim;
use crate::{DType, Keep, Result, Tensor};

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
        require!(self.rank() == 2, OP, "the table must have shape [count, width], not {:?}", self.shape());
        require!(ids.dtype().is_integer(), OP, "indices must be integers, not {}", ids.dtype());
        require!(self.dtype().is_float(), OP, "needs a float table, not {}", self.dtype());
        if let Some(weights) = weights {
            require!(mode == BagMode::Sum, OP, "weights need BagMode::Sum, not {mode:?}");
            let (got, want) = (weights.shape(), ids.shape());
            require!(got == want, OP, "the weights have shape {got:?}, but the ids have {want:?}");
        }
        let len = ids.shape()[1];
        let padding = padding_row(OP, padding_idx, self.shape()[0])?;
        let present = padding.filter(|_| len > 0).map(|padding| ids.ne(padding));
        let present = present.as_ref();
        if mode == BagMode::Max && len > 0 {
            return self.bag_maxima(ids, present).in_op(OP);
        }
        // A sum in `f16` could overflow where the mean does not.
        let may_overflow = mode == BagMode::Mean && self.dtype() == DType::F16;
        let sums = match self.suits_sparse_product(ids, weights) && !may_overflow {
            true => self.bag_sums_by_product(ids, weights, present),
            false => self.bag_sums_by_gathering(ids, weights, present),
        };
        let sums = sums.in_op(OP)?;
        let mean = formula!(OP, |sum, count| sum / count.maximum(1.0).cast(sum.dtype()));
        Ok(match (mode, present) {
            (BagMode::Mean, Some(present)) => mean.apply(&[&sums, &present.sum_axis(Keep(1))]),
            (BagMode::Mean, None) => sums / len.max(1),
            _ => sums,
        }
        .cast(self.dtype()))
    }

    fn suits_sparse_product(&self, ids: &Self, weights: Option<&Self>) -> bool {
        let is_plain = |x: &Self| x.dtype() == self.dtype() && x.device() == ids.device();
        let sizes_fit = [self.shape()[0], ids.shape()[0]].into_iter().all(|size| i32::try_from(size).is_ok());
        // The sparse product would copy a table whose rows have gaps, all of it.
        let table_fits = has_contiguous_rows(self.spec()) || self.shape()[0] <= ids.numel();
        is_plain(self) && weights.is_none_or(is_plain) && table_fits && sizes_fit && !is_verbatim()
    }

    /// The weighted sum of the rows of each bag that are `present`, which is at least `f32`.
    fn bag_sums_by_gathering(&self, ids: &Self, weights: Option<&Self>, present: Option<&Self>) -> Result<Self> {
        let mut rows = self.rows_by_id(ids)?;
        if let Some(weights) = weights {
            rows = rows.try_mul(weights.unsqueeze(-1))?;
        }
        if let Some(present) = present {
            rows = present.unsqueeze(-1).where_cond(rows, 0.0);
        }
        Ok(rows.reduce(Reduction::Sum, AxisSet::from_iter([1]), Kind::of(self.dtype()).dtype())?.squeeze(1))
    }

    /// The same in the table's dtype. The bags are the rows of a sparse matrix, so nothing is stored for each id, in either direction.
    fn bag_sums_by_product(&self, ids: &Self, weights: Option<&Self>, present: Option<&Self>) -> Result<Self> {
        ids.check_ids("embedding_bag", self.shape()[0])?;
        let (mut ids, mut weights) = (ids.cast(DType::I32), weights.cloned());
        if let Some(present) = present {
            // A sparse row ends at its first -1, so the ids move to the front, and all the padding to one more place.
            let (bags, len) = (ids.shape()[0], ids.shape()[1]);
            let places = present.where_cond(present.cumsum(1) - 1, len);
            ids = ids.new_full([bags, len + 1], -1).scatter(1, &places, &present.where_cond(&ids, -1));
            weights = weights.map(|weights| weights.new_zeros(ids.shape()).scatter_add(1, &places, &weights));
        }
        Parts { ids: &ids, offsets: None, values: weights.as_ref() }.times(self, None)
    }

    /// The largest of each column among the rows of each bag that are `present`. As in PyTorch, the first of equal rows
    /// gets the whole gradient. Only that element is read again, so the backward pass never sees the other rows.
    fn bag_maxima(&self, ids: &Self, present: Option<&Self>) -> Result<Self> {
        let mut rows = self.detach().rows_by_id(ids)?;
        if let Some(present) = present {
            rows = present.unsqueeze(-1).where_cond(rows, f64::NEG_INFINITY);
        }
        let winners = first_largest(&rows)?;
        let largest = self.try_gather(0, &ids.try_gather(1, &winners)?)?;
        let Some(present) = present else { return Ok(largest) };
        // If a bag has nothing above minus infinity, the first largest can be padding.
        let of_padding = present.any_axis(Keep(1)).where_cond(self.new_full((), f64::NEG_INFINITY), 0.0);
        Ok(present.try_gather(1, &winners)?.where_cond(largest, of_padding))
    }

    fn rows_by_id(&self, ids: &Self) -> Result<Self> {
        require!(self.rank() == 2, "embedding", "the table must have shape [count, width], not {:?}", self.shape());
        self.try_index_select(0, &ids.flatten())?.try_reshape([ids.shape(), &self.shape()[1..]].concat())
    }
}

/// `argmax(1)` of `[bags, len, width]`, in two maps, which unlike that op fuse with the gather of the rows.
fn first_largest(rows: &Tensor) -> Result<Tensor> {
    let len = rows.shape()[1];
    if len > 1 << f32::MANTISSA_DIGITS || is_verbatim() {
        return Ok(rows.argmax(1));
    }
    let places = Tensor::arange(len).cast(DType::F32).try_to(rows.device())?.unsqueeze(1);
    let candidates =
        formula!("embedding_bag", |x, largest, place| (x.eq(largest) | x.ne(x)).select(place, f64::INFINITY));
    let first = Fold { reduction: Reduction::Min, axes: AxisSet::from_iter([1]) };
    Ok(candidates.try_fold(&[rows, &rows.max_axis(Keep(1)), &places], &[Some(first)])?[0].squeeze(1).cast(DType::I64))
}

/// The row that `padding_idx` means in a table of `count`.
pub fn padding_row(op: &str, padding_idx: Option<i64>, count: usize) -> Result<Option<i64>> {
    let (Some(index), count) = (padding_idx, count as i64) else { return Ok(None) };
    require!((-count..count).contains(&index), op, "padding_idx {index} is out of range for a table of {count} rows");
    Ok(Some(index.rem_euclid(count)))
}
