//! Writing by index beyond the primitive's add and replace: other reductions, and an index for each of several axes.

use std::borrow::Borrow;

use sintered_ir::{Dims, broadcast_shapes};

use crate::error::{InOp, OrPanic, require};
use crate::tensor::axis_index;
use crate::{DType, Integer, Result, Tensor, custom_grad};

/// How [`Tensor::scatter_reduce`] combines the values that meet at one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScatterReduce {
    /// Their sum.
    Sum,
    /// Their mean; for integers, rounded down.
    Mean,
    /// Their product.
    Prod,
    /// The largest. NaN wins, and ties share the gradient.
    Max,
    /// The smallest, likewise.
    Min,
}

impl Tensor {
    /// As [`scatter_add`](Self::scatter_add), with any reduction. The element that is there takes part if
    /// `include_self`; one that no index names stays as it is.
    ///
    /// ```
    /// # use sintered::{ScatterReduce, prelude::*};
    /// let (groups, values) = (Tensor::new([0i64, 2, 0]), Tensor::new([-4.0f32, 5.0, -1.0]));
    /// let largest = Tensor::zeros([3]).scatter_reduce(0, &groups, &values, ScatterReduce::Max, false);
    /// assert_eq!(largest.to_vec::<f32>(), [-1.0, 0.0, 5.0]);
    /// ```
    #[track_caller]
    pub fn scatter_reduce(
        &self,
        axis: impl Integer,
        index: &Self,
        values: &Self,
        reduce: ScatterReduce,
        include_self: bool,
    ) -> Self {
        const OP: &str = "scatter_reduce";
        let axis = axis_index(OP, axis, self.shape()).or_panic();
        let [x, index, values] = [self, index, values].map(Self::with_an_axis);
        x.reduce_into(axis, &index, &values, reduce, include_self).in_op(OP).or_panic().reshape(self.shape())
    }

    /// A copy with `values` written at the positions that `indices` give, one integer tensor for each leading axis:
    /// Python's `x[i, j] = values`. The indices broadcast together, and `values` to their shape followed by the
    /// remaining axes. With `accumulate`, values are added; without it, the last for a position wins.
    #[track_caller]
    pub fn index_put(&self, indices: &[impl Borrow<Self>], values: &Self, accumulate: bool) -> Self {
        let indices: Vec<&Self> = indices.iter().map(Borrow::borrow).collect();
        self.put(&indices, values, accumulate).in_op("index_put").or_panic()
    }

    fn put(&self, indices: &[&Self], values: &Self, accumulate: bool) -> Result<Self> {
        const OP: &str = "index_put";
        let (count, shape) = (indices.len(), self.shape());
        require!((1..=shape.len()).contains(&count), OP, "{count} indices do not fit shape {shape:?}");
        let picked =
            indices.iter().try_fold(Dims::new(), |all, index| broadcast_shapes(&all, index.shape())).in_op(OP)?;
        let mut rows = Self::full((), 0);
        for (index, &size) in indices.iter().zip(shape) {
            // Looked up, so that an index beyond its own axis is an error and not a place in the next row.
            let checked = Self::arange(size).try_to(self.device())?.try_index_select(0, &index.flatten())?;
            rows = (rows * size).try_add(checked.reshape(index.shape()))?;
        }
        let (all, table) = ([&picked[..], &shape[count..]].concat(), self.flatten_axes(0, count - 1));
        values.spec().expand(&all).in_op(OP)?;
        let values = values.broadcast_to(&all).try_reshape([&[rows.numel()], &shape[count..]].concat())?;
        let index = table.entry_index(0, &rows.flatten())?;
        if accumulate { table.try_scatter_add(0, &index, &values) } else { table.try_scatter(0, &index, &values) }?
            .try_reshape(shape)
    }

    fn reduce_into(&self, axis: usize, index: &Self, values: &Self, reduce: ScatterReduce, own: bool) -> Result<Self> {
        let values = values.corner("scatter_reduce", "values", index.shape(), None)?;
        let ones = Self::full((), 1).try_to(self.device())?.broadcast_to(index.shape());
        let hits = ones.new_zeros(self.shape()).try_scatter_add(axis, index, &ones)?;
        let counts = if own { hits.ge(0) } else { hits.eq(0) };
        let sums = || counts.where_cond(self, 0).try_scatter_add(axis, index, &values);
        let combined = |x: &Self, values: &Self, f: fn(&Self, &Self) -> Self| {
            let new = x.scatter_combined(axis, index, values, f)?;
            Ok::<_, crate::Error>(if own { hits.gt(0).where_cond(f(x, &new), x) } else { new })
        };
        let extreme: fn(&Self, &Self) -> Self = match reduce {
            ScatterReduce::Sum => return sums(),
            ScatterReduce::Mean => {
                let divisors = (&hits + counts.cast(DType::I64)).cast(self.dtype());
                return Ok(if self.dtype().is_float() { sums()? / divisors } else { sums()?.div_floor(divisors) });
            }
            ScatterReduce::Prod => return combined(self, &values, |a, b| a * b),
            ScatterReduce::Max => |a, b| a.maximum(b),
            ScatterReduce::Min => |a, b| a.minimum(b),
        };
        let y = combined(&self.detach(), &values.detach(), extreme)?;
        // Halving at each step of the scan would share a tie among three unevenly.
        let shares = move |step: &crate::GradContext<'_>| {
            let (y, index, g) = (step.output(0), step.input(2), step.grad(0));
            let own = step.input(0).eq(y).logical_and(step.input(3)).cast(g.dtype());
            let given = step.input(1).eq(y.gather(axis, index)).cast(g.dtype());
            let share = g / own.scatter_add(axis, index, &given).clamp_min(1);
            vec![Some(&share * own), Some(share.gather(axis, index) * given), None, None]
        };
        Ok(custom_grad("scatter_reduce", &[self, &values, index, &counts], |_| vec![y], shares).swap_remove(0))
    }

    /// Replaces each indexed element by the values that land on it, combined. Sorted by index they form runs, the last
    /// of each run ends up with the whole, and the last is what `scatter` keeps.
    fn scatter_combined(&self, axis: usize, index: &Self, values: &Self, f: fn(&Self, &Self) -> Self) -> Result<Self> {
        let (index, order) = index.sort(axis);
        let runs = values.gather(axis, &order).doubling_scan(axis, |earlier, later, gap| {
            let len = later.size(axis);
            index.narrow(axis, 0, len).eq(index.narrow(axis, gap, len)).where_cond(f(&earlier, &later), later)
        });
        self.try_scatter(axis, &index, &runs)
    }
}
