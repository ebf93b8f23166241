//! Sorting, and what follows from an order: the top elements, extremes with their indices, and binary search.

use sintered_ir::op::ArgSort;

use super::reduce::counting;
use crate::autograd::Rules;
use crate::dispatch::try_apply;
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::tensor::axis_index;
use crate::{Axes, Integer, Result, Tensor};

impl Rules for ArgSort {}

impl Tensor {
    /// The elements in rising order along `axis`, and the `i64` index that each came from.
    ///
    /// Equal elements keep their order, and NaN is the largest value.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let (values, indices) = Tensor::new([3.0f32, 1.0, 2.0]).sort(-1);
    /// assert_eq!((values.to_vec::<f32>(), indices.to_vec::<i64>()), (vec![1.0, 2.0, 3.0], vec![1, 2, 0]));
    /// ```
    #[track_caller]
    pub fn sort(&self, axis: impl Integer) -> (Self, Self) {
        self.with_values(axis, self.ranking("sort", axis.wide(), false, None).or_panic())
    }

    /// As [`sort`](Self::sort), with the largest first.
    #[track_caller]
    pub fn sort_descending(&self, axis: impl Integer) -> (Self, Self) {
        self.with_values(axis, self.ranking("sort_descending", axis.wide(), true, None).or_panic())
    }

    /// The indices that [`sort`](Self::sort) gives.
    #[track_caller]
    pub fn argsort(&self, axis: impl Integer) -> Self {
        self.ranking("argsort", axis.wide(), false, None).or_panic()
    }

    /// The indices that [`sort_descending`](Self::sort_descending) gives.
    #[track_caller]
    pub fn argsort_descending(&self, axis: impl Integer) -> Self {
        self.ranking("argsort_descending", axis.wide(), true, None).or_panic()
    }

    /// The `k` largest elements along `axis`, the largest first, and their indices. Among equals the earlier wins.
    #[track_caller]
    pub fn topk(&self, k: usize, axis: impl Integer) -> (Self, Self) {
        self.with_values(axis, self.ranking("topk", axis.wide(), true, Some(k)).or_panic())
    }

    /// As [`topk`](Self::topk), for the smallest elements, the smallest first.
    #[track_caller]
    pub fn bottomk(&self, k: usize, axis: impl Integer) -> (Self, Self) {
        self.with_values(axis, self.ranking("bottomk", axis.wide(), false, Some(k)).or_panic())
    }

    /// The largest element along one axis, and its [`argmax`](Self::argmax). That element alone gets a gradient.
    #[track_caller]
    pub fn max_with_indices(&self, axis: impl Axes) -> (Self, Self) {
        self.extreme("max_with_indices", axis, true).or_panic()
    }

    /// As [`max_with_indices`](Self::max_with_indices), for the smallest element.
    #[track_caller]
    pub fn min_with_indices(&self, axis: impl Axes) -> (Self, Self) {
        self.extreme("min_with_indices", axis, false).or_panic()
    }

    /// For each of `values`, the first index at which it could go into the last axis and keep that in rising order.
    ///
    /// This tensor is a sorted vector, or a batch of them with the leading axes of `values`.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let (edges, values) = (Tensor::new([1i64, 3, 5]), Tensor::new([0i64, 3, 9]));
    /// assert_eq!(edges.searchsorted(&values).to_vec::<i64>(), [0, 1, 3]);
    /// assert_eq!(edges.searchsorted_right(&values).to_vec::<i64>(), [0, 2, 3]);
    /// ```
    #[track_caller]
    pub fn searchsorted(&self, values: &Self) -> Self {
        self.bisect(values, false).in_op("searchsorted").or_panic()
    }

    /// As [`searchsorted`](Self::searchsorted), with the last such index.
    #[track_caller]
    pub fn searchsorted_right(&self, values: &Self) -> Self {
        self.bisect(values, true).in_op("searchsorted_right").or_panic()
    }

    fn ranking(&self, op: &str, axis: i64, descending: bool, keep: Option<usize>) -> Result<Self> {
        let axis = axis_index(op, axis, self.shape())?;
        let x = self.detach().cast(counting(self.dtype())).with_an_axis().transpose(axis, -1);
        let keep = keep.unwrap_or(x.size(-1));
        let order = try_apply(op, ArgSort { descending, keep }, &[&x.try_rows()?])?.swap_remove(0);
        let order = order.try_reshape([&x.shape()[..x.rank() - 1], &[keep]].concat())?.transpose(axis, -1);
        Ok(if self.rank() == 0 { order.squeeze(0) } else { order })
    }

    fn with_values(&self, axis: impl Integer, indices: Self) -> (Self, Self) {
        (self.gather(axis, &indices), indices)
    }

    fn extreme(&self, op: &str, axes: impl Axes, largest: bool) -> Result<(Self, Self)> {
        let (list, keep) = axes.axes();
        require!(list.len() == 1, op, "needs one axis, not {list:?}");
        let (values, indices) = self.with_values(list[0], self.search(op, &list, true, largest)?);
        Ok(if keep { (values, indices) } else { (values.squeeze(list[0]), indices.squeeze(list[0])) })
    }

    /// Settles each answer bit by bit, from the highest.
    fn bisect(&self, values: &Self, right: bool) -> Result<Self> {
        let (shape, wanted) = (self.shape(), values.shape());
        let batched = shape.len() > 1 && shape.len() == wanted.len() && wanted.starts_with(&shape[..shape.len() - 1]);
        require!(shape.len() == 1 || batched, "", "cannot look up values of shape {wanted:?} in shape {shape:?}");
        let (sorted, len) = (self.detach(), self.size(-1));
        let sought = if batched { values.detach() } else { values.detach().flatten() };
        let advance = formula!("searchsorted", |found, next, len, entry, sought, right| {
            let stops = right.select(entry.gt(sought), entry.ge(sought));
            (stops | next.gt(len)).select(found, next)
        });
        let mut found = Self::full(sought.shape(), 0).try_to(self.device())?;
        for bit in (0..usize::BITS - len.leading_zeros()).rev() {
            let next = &found + (1usize << bit);
            let entry = sorted.try_gather(-1, &(next.clamp_max(len) - 1))?;
            found = advance.try_apply_all(&[&found, &next, &len, &entry, &sought, &right])?.swap_remove(0);
        }
        found.try_reshape(wanted)
    }
}
