//! Elementary functions, tests of values, and choosing between values.

use std::f64::consts::{LOG2_E, LOG10_E};

use sintered_ir::expr::{IntoTerm, Term};

use crate::error::OrPanic;
use crate::formula::formula;
use crate::tensor::sealed::Operand as _;
use crate::{DType, Operand, Tensor};

/// Defines methods that apply a formula to the tensor and to the listed operands.
macro_rules! pointwise {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $kind:path),*) |$x:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self $(, $argument: impl $kind)*) -> Self {
            let formula = formula!(stringify!($name), |$x $(, $argument)*| $body);
            formula.try_op([self.argument() $(, $argument.argument())*]).or_panic()
        }
    )*};
}

pub(super) use pointwise;

/// `x` within bounds that are plain numbers. As in PyTorch, no gradient flows at a bound itself, or at NaN.
fn clamped<'a>(x: Term<'a>, min: Term<'a>, max: Term<'a>) -> Term<'a> {
    let y = x.maximum(min).minimum(max);
    if y.dtype().is_float() { (x.gt(min) & x.lt(max)).select(x, y.detach()) } else { y }
}

/// As `clamped`, with no upper bound.
pub fn at_least<'a>(x: Term<'a>, min: impl IntoTerm<'a> + Copy) -> Term<'a> {
    x.gt(min).select(x, x.maximum(min).detach())
}

/// `x` within bounds that have gradients of their own, which are shared out as PyTorch does.
fn clamped_by_tensors<'a>(x: Term<'a>, min: Term<'a>, max: Term<'a>) -> Term<'a> {
    let (below, above) = (x.lt(min), x.gt(max));
    // Where the bounds are equal, a tie shares nothing.
    let pinned = below.select(min, above.select(max, x));
    let y = min.eq(max).select(pinned, x.maximum(min).minimum(max));
    if !y.dtype().is_float() {
        return y;
    }
    // Beside a NaN the result is NaN, and these terms only say who gets its gradient.
    let receivers = (below | above).select(0.0, x) + (above | max.lt(min)).select(max, 0.0);
    y.eq(y).select(y, receivers + f64::NAN)
}

/// Exactly `y`, with the gradient of `x` wherever that is finite.
fn straight_through<'a>(x: Term<'a>, y: Term<'a>) -> Term<'a> {
    y.detach() + x.abs().lt(f64::INFINITY).select(x - x.detach(), 0.0)
}

/// `eˣ / 2`, which is finite a little beyond where `eˣ` is.
fn half_exp(x: Term<'_>) -> Term<'_> {
    let root = (x * 0.5).exp();
    root * 0.5 * root
}

impl Tensor {
    pointwise! {
        /// The absolute value, with a gradient of 0 at 0.
        abs() |x| if x.dtype() == DType::Bool { x } else { x.abs() };
        /// -1, 0 or 1.
        sign() |x| if x.dtype() == DType::Bool { x } else { x.sign() };
        /// Rounds down.
        floor() |x| x.floor();
        /// Rounds up.
        ceil() |x| x.ceil();
        /// Rounds to the nearest integer, and ties to the even one.
        round() |x| x.round();
        /// Rounds towards zero.
        trunc() |x| x.trunc();
        /// Rounds to the nearest multiple of `1 / scale`, and ties to the even one. The gradient passes straight
        /// through, so a network can train on the values that it will have once quantised.
        fake_quantize(scale: crate::Scalar) |x| straight_through(x, (x * scale).round() / scale);
        /// As [`clamp`](Self::clamp), but the gradient passes straight through, beyond the bounds too.
        clamp_straight_through(min: crate::Scalar, max: crate::Scalar) |x| {
            straight_through(x, x.maximum(min).minimum(max))
        };
        /// `x²`, in `i64` for `bool`s.
        square() |x| if x.dtype() == DType::Bool { x.cast(DType::I64) } else { x * x };
        /// `√x`.
        sqrt() |x| x.sqrt();
        /// `1 / √x`.
        rsqrt() |x| 1.0 / x.sqrt();
        /// `1 / x`, in `f32` for integers.
        reciprocal() |x| 1.0 / if x.dtype().is_float() { x } else { x.cast(DType::F32) };
        /// `eˣ`.
        exp() |x| x.exp();
        /// `eˣ - 1`, accurate near 0.
        expm1() |x| x.expm1();
        /// The natural logarithm.
        log() |x| x.log();
        /// `log(1 + x)`, accurate near 0.
        log1p() |x| x.log1p();
        /// The logarithm to base 2.
        log2() |x| x.log() * LOG2_E;
        /// The logarithm to base 10.
        log10() |x| x.log() * LOG10_E;
        /// The sine.
        sin() |x| x.sin();
        /// The cosine.
        cos() |x| x.cos();
        /// The tangent.
        tan() |x| x.sin() / x.cos();
        /// The hyperbolic sine, accurate near 0.
        sinh() |x| {
            let near = x.abs().lt(1.0);
            let small = near.select(x, 0.0);
            near.select((small.expm1() - (-small).expm1()) * 0.5, half_exp(x) - half_exp(-x))
        };
        /// The hyperbolic cosine.
        cosh() |x| half_exp(x) + half_exp(-x);
        /// The hyperbolic tangent.
        tanh() |x| x.tanh();
        /// The error function.
        erf() |x| x.erf();
        /// Where the value is NaN.
        is_nan() |x| x.ne(x);
        /// Where the value is infinite.
        is_inf() |x| if x.dtype().is_float() { x.abs().eq(f64::INFINITY) } else { x.ne(x) };
        /// Where the value is neither infinite nor NaN.
        is_finite() |x| if x.dtype().is_float() { x.abs().lt(f64::INFINITY) } else { x.eq(x) };
        /// Where the value is zero or `false`.
        logical_not() |x| !x;
        /// `self + weight · (end - self)`, exact at both ends.
        lerp(end: Operand, weight: Operand) |x| {
            weight.abs().lt(0.5).select(x + weight * (end - x), end + (weight - 1.0) * (end - x))
        };
    }

    /// `value` where the `bool` tensor `mask` is true, and this tensor elsewhere. A number must fit the dtype.
    #[track_caller]
    pub fn masked_fill(&self, mask: impl Operand, value: impl Operand) -> Self {
        value.argument().check_fits("masked_fill", self.dtype()).or_panic();
        let fill = formula!("masked_fill", |x, mask, value| {
            mask.select(if x.dtype() == DType::Bool { value.ne(0.0) } else { value }, x)
        });
        fill.try_op([self.argument(), mask.argument(), value.argument()]).or_panic()
    }

    /// `yes` where this `bool` tensor is true and `no` elsewhere: PyTorch's `where`. Two numbers give `f32` or `i64`.
    #[track_caller]
    pub fn where_cond(&self, yes: impl Operand, no: impl Operand) -> Self {
        let (yes, no) = (yes.argument(), no.argument());
        let formula = if yes.is_scalar() && no.is_scalar() {
            formula!("where_cond", |condition, yes, no| {
                let chosen = condition.select(yes, no);
                if chosen.dtype().is_float() { chosen.cast(DType::F32) } else { chosen }
            })
        } else {
            formula!("where_cond", |condition, yes, no| condition.select(yes, no))
        };
        formula.try_op([self.argument(), yes, no]).or_panic()
    }

    /// Each element within `min..=max`, or `max` if that is the smaller. NaN wins.
    ///
    /// At a bound that is a number the gradient is 0; a bound that is a tensor shares it.
    #[track_caller]
    pub fn clamp(&self, min: impl Operand, max: impl Operand) -> Self {
        let (min, max) = (min.argument(), max.argument());
        let formula = if min.is_scalar() && max.is_scalar() {
            formula!("clamp", |x, min, max| clamped(x, min, max))
        } else {
            formula!("clamp", |x, min, max| clamped_by_tensors(x, min, max))
        };
        formula.try_op([self.argument(), min, max]).or_panic()
    }

    /// As [`clamp`](Self::clamp), with no upper bound.
    #[track_caller]
    pub fn clamp_min(&self, min: impl Operand) -> Self {
        let formula = match min.argument().is_scalar() {
            true => formula!("clamp_min", |x, min| at_least(x, min)),
            false => formula!("clamp_min", |x, min| x.maximum(min)),
        };
        formula.try_op([self.argument(), min.argument()]).or_panic()
    }

    /// As [`clamp`](Self::clamp), with no lower bound.
    #[track_caller]
    pub fn clamp_max(&self, max: impl Operand) -> Self {
        let formula = match max.argument().is_scalar() {
            true => formula!("clamp_max", |x, max| x.lt(max).select(x, x.minimum(max).detach())),
            false => formula!("clamp_max", |x, max| x.minimum(max)),
        };
        formula.try_op([self.argument(), max.argument()]).or_panic()
    }
}
