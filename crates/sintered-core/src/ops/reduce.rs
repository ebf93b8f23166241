//! Reductions over all elements or some axes. Sums are accumulated in blocks, so their error does not grow with their
//! length.

use sintered_ir::op::{Fold, Map, Reduction};
use sintered_ir::{AxisSet, Dims, Kind};
use smallvec::smallvec;

use super::copy::conversion;
use crate::dispatch::try_apply;
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::tensor::axis_set;
use crate::{Axes, DType, Result, Tensor};

/// Defines the two forms of each reduction from a function that keeps the reduced axes.
macro_rules! reductions {
    ($($(#[$doc:meta])* $whole:ident $partial:ident |$x:ident, $axes:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        #[inline]
        pub fn $whole(&self) -> Self {
            self.reduced(stringify!($whole), (AxisSet::all(self.rank()), false), |$x, $axes| $body)
        }

        #[doc = concat!("As [`", stringify!($whole), "`](Self::", stringify!($whole), "), over some axes only.")]
        #[track_caller]
        pub fn $partial(&self, axes: impl Axes) -> Self {
            self.reduced(stringify!($partial), self.resolve(stringify!($partial), axes), |$x, $axes| $body)
        }
    )*};
}

impl Tensor {
    reductions! {
        /// The sum of all elements. Integers and `bool`s give `i64`.
        sum sum_axis |x, axes| x.reduce(Reduction::Sum, axes, counting(x.dtype()));
        /// The mean of all elements, which must be floats.
        mean mean_axis |x, axes| x.reduce(Reduction::Mean, axes, x.dtype());
        /// The product of all elements. Integers and `bool`s give `i64`.
        prod prod_axis |x, axes| x.reduce(Reduction::Prod, axes, counting(x.dtype()));
        /// The largest element. NaN wins, and ties share the gradient.
        max max_axis |x, axes| x.reduce(Reduction::Max, axes, x.dtype());
        /// The smallest element. NaN wins, and ties share the gradient.
        min min_axis |x, axes| x.reduce(Reduction::Min, axes, x.dtype());
        /// The unbiased variance of all elements, which divides by their number less one.
        var var_axis |x, axes| Ok(x.variance(axes, 1.0)?.cast(x.dtype()));
        /// The square root of the unbiased variance.
        std std_axis |x, axes| x.deviation(axes, 1.0);
        /// Whether any element is not zero.
        any any_axis |x, axes| x.truth(Reduction::Max, axes);
        /// Whether no element is zero.
        all all_axis |x, axes| x.truth(Reduction::Min, axes);
        /// `log(sum(exp(x)))` over all elements, without overflow.
        logsumexp logsumexp_axis |x, axes| x.log_of_sum(axes);
    }

    /// The variance over `axes` that divides by the number of elements less `correction`.
    #[track_caller]
    pub fn var_with(&self, axes: impl Axes, correction: f64) -> Self {
        self.reduced("var_with", self.resolve("var_with", axes), |x, axes| {
            Ok(x.variance(axes, correction)?.cast(x.dtype()))
        })
    }

    /// The square root of [`var_with`](Self::var_with).
    #[track_caller]
    pub fn std_with(&self, axes: impl Axes, correction: f64) -> Self {
        self.reduced("std_with", self.resolve("std_with", axes), |x, axes| x.deviation(axes, correction))
    }

    /// Sums over the axes along which `shape` would be broadcast to this tensor's.
    pub(crate) fn sum_to(&self, shape: &[usize]) -> Self {
        let axes = broadcast_axes(shape, self.shape());
        if axes.is_empty() { self.clone() } else { self.reduce(Reduction::Sum, axes, self.dtype()).or_panic() }
            .reshape(shape)
    }

    /// Reduces the elements as `dtype`, keeping the axes with size 1.
    pub(crate) fn reduce(&self, reduction: Reduction, axes: AxisSet, dtype: DType) -> Result<Self> {
        let map = Map { folds: smallvec![Some(Fold { reduction, axes })], ..Map::new(conversion(self.dtype(), dtype)) };
        Ok(try_apply("reduce", map, &[self])?.swap_remove(0))
    }

    #[track_caller]
    fn resolve(&self, op: &str, axes: impl Axes) -> (AxisSet, bool) {
        let (list, keep) = axes.axes();
        (axis_set(op, &list, self.shape()).or_panic(), keep)
    }

    #[track_caller]
    fn reduced(&self, op: &str, (axes, keep): (AxisSet, bool), f: impl Fn(&Self, AxisSet) -> Result<Self>) -> Self {
        let kept = f(self, axes).in_op(op).or_panic();
        if keep { kept } else { kept.without_axes(axes) }
    }

    /// Removes `axes`, which have size 1.
    #[inline(never)]
    fn without_axes(self, axes: AxisSet) -> Self {
        let rest: Dims = (0..self.rank()).filter(|&axis| !axes.contains(axis)).map(|axis| self.shape()[axis]).collect();
        self.reshape(&rest[..])
    }

    /// At least `f32`, since a variance overflows 16 bits long before its root does.
    fn variance(&self, axes: AxisSet, correction: f64) -> Result<Self> {
        require!(self.dtype().is_float(), "var", "needs a float tensor, not {}; convert it with `cast`", self.dtype());
        let count = axes.count(self.shape()) as f64;
        let biased = self.reduce(Reduction::Variance, axes, Kind::of(self.dtype()).dtype())?;
        if correction == 0.0 { Ok(biased) } else { biased.try_mul(count / (count - correction).max(0.0)) }
    }

    /// As in PyTorch, the gradient is 0 where all the elements are equal.
    fn deviation(&self, axes: AxisSet, correction: f64) -> Result<Self> {
        let root = formula!("std", |variance| {
            let flat = variance.eq(0.0);
            flat.select(0.0, flat.select(1.0, variance).sqrt())
        });
        Ok(root.apply(&[&self.variance(axes, correction)?]).cast(self.dtype()))
    }

    fn truth(&self, reduction: Reduction, axes: AxisSet) -> Result<Self> {
        if axes.count(self.shape()) == 0 {
            return Self::full(&axes.collapse(self.shape())[..], reduction == Reduction::Min).try_to(self.device());
        }
        self.reduce(reduction, axes, DType::Bool)
    }

    fn log_of_sum(&self, axes: AxisSet) -> Result<Self> {
        require!(
            self.dtype().is_float(),
            "logsumexp",
            "needs a float tensor, not {}; convert it with `cast`",
            self.dtype()
        );
        let wide = self.cast(Kind::of(self.dtype()).dtype());
        if axes.count(self.shape()) == 0 {
            return Ok(wide.reduce(Reduction::Sum, axes, self.dtype())?.log());
        }
        let largest = wide.detach().reduce(Reduction::Max, axes, wide.dtype())?;
        let shift = formula!("logsumexp", |x| x.abs().lt(f64::INFINITY).select(x, 0.0)).apply(&[&largest]);
        let fold = Fold { reduction: Reduction::Sum, axes };
        let sum = formula!("logsumexp", |x, shift| (x - shift).exp()).try_fold(&[&wide, &shift], &[Some(fold)])?;
        Ok(formula!("logsumexp", |sum, shift| sum.log() + shift).apply(&[&sum[0], &shift]).cast(self.dtype()))
    }
}

pub(super) fn counting(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::I64 }
}

/// The gradient of `x`, from the gradient `g` of `y = fold(x)`.
pub fn spread(Fold { reduction, axes }: Fold, x: &Tensor, y: &Tensor, g: &Tensor) -> Tensor {
    let over = |reduction, x: &Tensor| x.reduce(reduction, axes, x.dtype()).or_panic();
    let count = axes.count(x.shape()) as f64;
    match reduction {
        Reduction::Sum => g.clone(),
        Reduction::Mean => g / count,
        Reduction::Variance => {
            let slope = formula!("var", |x, mean, g, count| (x - mean) * (g * (2.0 / count)));
            slope.apply(&[x, &over(Reduction::Mean, x), g, &count])
        }
        Reduction::Max | Reduction::Min => {
            let chosen = formula!("max", |x, y| (x.eq(y) | x.ne(x)).cast(x.dtype())).apply(&[x, y]);
            g / over(Reduction::Sum, &chosen) * chosen
        }
        // The product of the others. Zeros are set aside, so that nothing is divided by one.
        Reduction::Prod => {
            let parts = formula!("prod", |x| => {
                let zero = x.eq(0.0);
                [zero.select(1.0, x), zero.select(x, 0.0), zero.cast(x.dtype())]
            });
            let parts = parts.apply_all(&[x]);
            let [nonzero, zero, is_zero] = [0, 1, 2].map(|index| &parts[index]);
            let (rest, zero_sum) = (over(Reduction::Prod, nonzero), over(Reduction::Sum, zero));
            let other_zeros = over(Reduction::Sum, is_zero) - is_zero;
            // One other zero enters as itself, which is what a second derivative needs.
            let others = formula!("prod", |g, rest, nonzero, other_zero, other_zeros| {
                g * (rest / nonzero) * other_zeros.eq(0.0).select(1.0, other_zeros.eq(1.0).select(other_zero, 0.0))
            });
            others.apply(&[g, &rest, nonzero, &(zero_sum - zero), &other_zeros])
        }
    }
}

/// The axes of `to` along which a tensor of shape `from` is repeated.
pub(super) fn broadcast_axes(from: &[usize], to: &[usize]) -> AxisSet {
    let added = to.len() - from.len();
    (0..to.len()).filter(|&axis| to[axis] != 1 && (axis < added || from[axis - added] == 1)).collect()
}
