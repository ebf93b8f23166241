//! Sorting, and what follows from an order: the top elements, and extremes with their indices.

use sintered_ir::Dims;
use sintered_ir::op::ArgSort;

use super::reduce::counting;
use crate::autograd::Rules;
use crate::dispatch::try_apply;
use crate::error::{OrPanic, require};
use crate::tensor::axis_index;
use crate::{Axes, Integer, Result, Tensor, trace};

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
        self.ranking("sort", axis.wide(), false, None).map(|ranking| ranking.values_and_indices()).or_panic()
    }

    /// As [`sort`](Self::sort), with the largest first.
    #[track_caller]
    pub fn sort_descending(&self, axis: impl Integer) -> (Self, Self) {
        self.ranking("sort_descending", axis.wide(), true, None).map(|ranking| ranking.values_and_indices()).or_panic()
    }

    /// The indices that [`sort`](Self::sort) gives.
    #[track_caller]
    pub fn argsort(&self, axis: impl Integer) -> Self {
        self.ranking("argsort", axis.wide(), false, None).map(|ranking| ranking.indices()).or_panic()
    }

    /// The indices that [`sort_descending`](Self::sort_descending) gives.
    #[track_caller]
    pub fn argsort_descending(&self, axis: impl Integer) -> Self {
        self.ranking("argsort_descending", axis.wide(), true, None).map(|ranking| ranking.indices()).or_panic()
    }

    /// The `k` largest elements along `axis`, the largest first, and their indices. Among equals the earlier wins.
    #[track_caller]
    pub fn topk(&self, k: usize, axis: impl Integer) -> (Self, Self) {
        self.ranking("topk", axis.wide(), true, Some(k)).map(|ranking| ranking.values_and_indices()).or_panic()
    }

    /// As [`topk`](Self::topk), for the smallest elements, the smallest first.
    #[track_caller]
    pub fn bottomk(&self, k: usize, axis: impl Integer) -> (Self, Self) {
        self.ranking("bottomk", axis.wide(), false, Some(k)).map(|ranking| ranking.values_and_indices()).or_panic()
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

    fn ranking(&self, op: &str, axis: i64, descending: bool, keep: Option<usize>) -> Result<Ranking> {
        let rows = Rows::along(self, axis_index(op, axis, self.shape())?)?;
        let sort = ArgSort { descending, keep: keep.unwrap_or(rows.matrix.size(1)) };
        let order = try_apply(op, sort, &[&rows.sortable()])?.swap_remove(0);
        Ok(Ranking { rows, order })
    }

    fn extreme(&self, op: &str, axes: impl Axes, largest: bool) -> Result<(Self, Self)> {
        let (list, keep) = axes.axes();
        require!(list.len() == 1, op, "needs one axis, not {list:?}");
        let indices = self.search(op, &list, true, largest)?;
        let values = self.try_gather(list[0], &indices)?;
        Ok(if keep { (values, indices) } else { (values.squeeze(list[0]), indices.squeeze(list[0])) })
    }
}

/// A tensor as a contiguous matrix, with a row for each line along one axis. The rows are in the order that they have
/// in memory, so a tensor whose innermost axis is that one is not copied.
pub(super) struct Rows {
    pub matrix: Tensor,
    /// The tensor's axes as the matrix nests them, and the sizes of all but the last.
    axes: Dims,
    leading: Dims,
    is_scalar: bool,
}

impl Rows {
    pub fn along(x: &Tensor, axis: usize) -> Result<Self> {
        let (is_scalar, x) = (x.rank() == 0, x.with_an_axis());
        let axes: Dims = x.preferred_order().into_iter().filter(|&other| other != axis).chain([axis]).collect();
        let x = permuted(x, &axes);
        Ok(Self { matrix: x.try_rows()?, leading: x.shape()[..x.rank() - 1].into(), axes, is_scalar })
    }

    /// The matrix without a gradient. Only the CPU sorts narrow integers as they are.
    pub fn sortable(&self) -> Tensor {
        let x = self.matrix.detach();
        if x.device().is_cpu() && !trace::is_verbatim() { x } else { x.cast(counting(x.dtype())) }
    }

    /// Gives the tensor's axes back to a matrix with as many rows.
    pub fn restore(&self, matrix: &Tensor) -> Tensor {
        if self.is_scalar {
            return matrix.squeeze(0).squeeze(0);
        }
        permuted(matrix.reshape([&self.leading[..], &[matrix.size(1)]].concat()), &sintered_ir::inverse(&self.axes))
    }
}

fn permuted(x: Tensor, axes: &[usize]) -> Tensor {
    if axes.is_sorted() { x } else { x.permute(axes) }
}

/// Rows, and the indices of their first elements in some order.
struct Ranking {
    rows: Rows,
    order: Tensor,
}

impl Ranking {
    fn indices(&self) -> Tensor {
        self.rows.restore(&self.order)
    }

    fn values_and_indices(&self) -> (Tensor, Tensor) {
        (self.rows.restore(&self.rows.matrix.gather(1, &self.order)), self.indices())
    }
}
