//! Writing by index beyond the primitive's add and replace: other reductions, and an index for each of several axes.

use std::borrow::Borrow;

use sintered_ir::op::{Combine, Scatter, ScatterInputs};
use sintered_ir::{Dims, Number, broadcast_shapes};
use smallvec::smallvec;

use crate::autograd::{BackwardStep, Gradients};
use crate::dispatch::apply;
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::tensor::axis_index;
use crate::{DType, Formula, GradContext, Integer, Result, Tensor, custom_grad};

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
            // An index beyond its own axis is an error, and not a place in the next row.
            rows = (rows * size).try_add(index.checked_ids(OP, size)?)?;
        }
        let (all, table) = ([&picked[..], &shape[count..]].concat(), self.flatten_axes(0, count - 1));
        values.spec().expand(&all).in_op(OP)?;
        let values = values.broadcast_to(&all).try_reshape([&[rows.numel()], &shape[count..]].concat())?;
        let index = table.entry_index(0, &rows.flatten())?;
        if accumulate { table.try_scatter_add(0, &index, &values) } else { table.try_scatter(0, &index, &values) }?
            .try_reshape(shape)
    }

    fn reduce_into(&self, axis: usize, index: &Self, values: &Self, reduce: ScatterReduce, own: bool) -> Result<Self> {
        const OP: &str = "scatter_reduce";
        let values = values.corner(OP, "values", index.shape(), None)?;
        self.corner(OP, "input", index.shape(), Some(axis))?;
        let counts = (!own || reduce == ScatterReduce::Mean).then(|| self.count_hits(axis, index)).transpose()?;
        // Where the old element takes part.
        let is_kept = counts.as_ref().filter(|_| !own).map(|counts| counts.eq(0));
        let combined = |x: &Self, values: &Self, combine: Combine| {
            let start = match &is_kept {
                Some(is_kept) => is_kept.where_cond(x, Self::from_number(identity(combine, x.dtype())).cast(x.dtype())),
                None => x.clone(),
            };
            start.scattered(OP, axis as i64, index, values, combine)
        };
        let extreme = match reduce {
            ScatterReduce::Sum => return combined(self, &values, Combine::Add),
            ScatterReduce::Prod => return combined(self, &values, Combine::Multiply),
            ScatterReduce::Mean => {
                let (sums, counts) = (combined(self, &values, Combine::Add)?, counts.as_ref().expect("a mean counts"));
                let divisors = if own { counts + 1 } else { counts.clamp_min(1) }.cast(self.dtype());
                return Ok(if self.dtype().is_float() { sums / divisors } else { sums.div_floor(divisors) });
            }
            ScatterReduce::Max => Combine::Max,
            ScatterReduce::Min => Combine::Min,
        };
        let y = combined(&self.detach(), &values.detach(), extreme)?;
        let is_kept = is_kept.unwrap_or_else(|| Self::full((), true));
        let shares = move |step: &GradContext<'_>| share_among_ties(axis, step);
        Ok(custom_grad(OP, &[self, &values, index, &is_kept], |_| vec![y], shares).swap_remove(0))
    }

    /// How many elements of `index` name each place of this tensor, in a shape that broadcasts to it.
    fn count_hits(&self, axis: usize, index: &Self) -> Result<Self> {
        let covers = |other: usize| other != axis && index.shape()[other] == self.shape()[other];
        let distinct = index.without_repeats(covers)?;
        let size = |other: usize| if covers(other) { distinct.shape()[other] } else { self.shape()[other] };
        let ones = Self::full((), 1).try_to(self.device())?.broadcast_to(distinct.shape());
        ones.new_zeros((0..self.rank()).map(size).collect::<Vec<_>>()).try_scatter_add(axis, &distinct, &ones)
    }
}

/// The number that leaves any other as it is.
fn identity(combine: Combine, dtype: DType) -> Number {
    let (least, most) = match dtype {
        DType::Bool => (0, 1),
        DType::U8 => (0, u8::MAX.into()),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        _ => (i64::MIN, i64::MAX),
    };
    match combine {
        Combine::Add | Combine::Replace => Number::I64(0),
        Combine::Multiply => Number::I64(1),
        Combine::Max if dtype.is_float() => Number::F64(f64::NEG_INFINITY),
        Combine::Min if dtype.is_float() => Number::F64(f64::INFINITY),
        Combine::Max => Number::I64(least),
        Combine::Min => Number::I64(most),
    }
}

/// The derivative of a maximum or a minimum: the elements that equal it share its gradient evenly.
fn share_among_ties(axis: usize, step: &GradContext<'_>) -> Vec<Option<Tensor>> {
    const OP: &str = "scatter_reduce";
    let ([x, values, index, is_kept], y) = ([0, 1, 2, 3].map(|input| step.input(input)), step.output(0));
    let own = formula!(OP, |x, y, is_kept| (x.eq(y) & is_kept).cast(x.dtype())).apply(&[x, y, is_kept]);
    let given = formula!(OP, |value, y| value.eq(y).cast(y.dtype())).apply(&[values, &y.gather(axis, index)]);
    let share =
        formula!(OP, |g, ties| g / ties.maximum(1.0)).apply(&[step.grad(0), &own.scatter_add(axis, index, &given)]);
    let d_values = step.needs_grad(1).then(|| share.gather(axis, index) * given);
    vec![step.needs_grad(0).then(|| share * own), d_values, None, None]
}

/// The derivative of a product: each factor gets the product of the others. Zeros are counted, so that none is divided by.
pub(super) fn product_gradients(axis: usize, step: &BackwardStep<'_>) -> Gradients {
    const OP: &str = "scatter_reduce";
    let ScatterInputs { x, index, values } = ScatterInputs::of(step.inputs());
    let scattered = |combine: Combine, term: &Formula| {
        let [x, values] = [x, values].map(|factors| term.apply(&[factors.tensor()]));
        apply(OP, Scatter { axis, combine }, &[&x, index.tensor(), &values])
    };
    let nonzero_product = scattered(Combine::Multiply, formula!(OP, |x| x.eq(0.0).select(1.0, x)));
    let zero_count = scattered(Combine::Add, formula!(OP, |x| x.eq(0.0).cast(x.dtype())));
    // This sum is 0, but a second derivative flows through it to a single other zero.
    let zero_sum =
        crate::is_grad_enabled().then(|| scattered(Combine::Add, formula!(OP, |x| x.eq(0.0).select(x, 0.0))));
    let scaled = step.g() * nonzero_product;

    let others = formula!(OP, |x, scaled, zero_count, zero_sum| {
        let is_zero = x.eq(0.0);
        let other_zeros = zero_count - is_zero.cast(x.dtype());
        let of_one_zero = other_zeros.eq(1.0).select(zero_sum - is_zero.select(x, 0.0), 0.0);
        scaled / is_zero.select(1.0, x) * other_zeros.eq(0.0).select(1.0, of_one_zero)
    });
    let gradient = |factors: &Tensor, at_factors: &dyn Fn(&Tensor) -> Tensor| {
        let zero_sum = zero_sum.as_ref().map_or_else(|| scaled.new_zeros(()), at_factors);
        others.apply(&[factors, &at_factors(&scaled), &at_factors(&zero_count), &zero_sum])
    };
    smallvec![
        x.gradient(|| gradient(x.tensor(), &Tensor::clone)),
        None,
        values.gradient(|| gradient(values.tensor(), &|totals| totals.gather(axis, index.tensor()))),
    ]
}

/// A scatter from those that add or replace. Sorted by index, the values form runs. A scan leaves the whole of each run
/// in its last value, and the last is what a replacing scatter keeps.
pub(super) fn by_sorting(op: &Scatter, ScatterInputs { x, index, values }: ScatterInputs<&Tensor>) -> Result<Tensor> {
    let combine: fn(&Tensor, &Tensor) -> Tensor = match op.combine {
        Combine::Add => |a, b| a + b,
        Combine::Replace => |_, b| b.clone(),
        Combine::Multiply => |a, b| a * b,
        Combine::Max => |a, b| a.maximum(b),
        Combine::Min => |a, b| a.minimum(b),
    };
    let (axis, (index, order)) = (op.axis, index.sort(op.axis));
    let runs = values.gather(axis, &order).doubling_scan(axis, |earlier, later, gap| {
        let len = later.size(axis);
        index.narrow(axis, 0, len).eq(index.narrow(axis, gap, len)).where_cond(combine(&earlier, &later), later)
    });
    x.try_scatter(axis, &index, &combine(&x.try_gather(axis, &index)?, &runs))
}
