//! The scalar functions that every back end must have. Each one's name, reference value and derivative stand together;
//! all other pointwise ops are written in these.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::Term;
use crate::{Fault, Kind, Number};

/// Declares the functions of one argument. `derivative` gets the argument, the result and the result's gradient.
macro_rules! unary {
    ($($(#[$doc:meta])* $variant:ident $name:literal {
        float: $float:expr, integer: $integer:expr, derivative: $derivative:expr $(,)?
    })*) => {
        /// A function of one value, with a result of the same kind.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Unary { $($(#[$doc])* $variant),* }

        impl Unary {
            /// Every function.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that errors and printed expressions use.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// The reference form for floats.
            #[inline]
            pub fn float(self) -> fn(f64) -> f64 {
                match self { $(Self::$variant => $float),* }
            }

            /// The reference form for integers, if there is one.
            #[inline]
            pub fn integer(self) -> Option<fn(i64) -> i64> {
                match self { $(Self::$variant => $integer),* }
            }

            /// `None` where no gradient flows.
            pub(super) fn derivative<'a>(self) -> Option<fn(Term<'a>, Term<'a>, Term<'a>) -> Term<'a>> {
                match self { $(Self::$variant => $derivative),* }
            }
        }
    };
}

unary! {
    /// `-x`.
    Neg "neg" { float: |x| -x, integer: Some(i64::wrapping_neg), derivative: Some(|_, _, g| -g) }
    /// `|x|`, whose derivative at 0 is 0.
    Abs "abs" { float: f64::abs, integer: Some(i64::wrapping_abs), derivative: Some(|x, _, g| g * x.sign()) }
    /// -1, 0 or 1; 0 for NaN.
    Sign "sign" { float: |x| f64::from(x > 0.0) - f64::from(x < 0.0), integer: Some(i64::signum), derivative: None }
    /// Rounds down.
    Floor "floor" { float: f64::floor, integer: Some(|x| x), derivative: None }
    /// Rounds up.
    Ceil "ceil" { float: f64::ceil, integer: Some(|x| x), derivative: None }
    /// Rounds to the nearest integer, and ties to the even one.
    Round "round" { float: f64::round_ties_even, integer: Some(|x| x), derivative: None }
    /// Rounds towards zero.
    Trunc "trunc" { float: f64::trunc, integer: Some(|x| x), derivative: None }
    /// `x`, with no gradient.
    Detach "detach" { float: |x| x, integer: Some(|x| x), derivative: None }
    /// `max(x, 0)`. Its derivative reads the result, which the next layer keeps anyway.
    Relu "relu" {
        float: |x| if x < 0.0 { 0.0 } else { x },
        integer: Some(|x| x.max(0)),
        derivative: Some(|_, y, g| y.le(0.0).select(0.0, g)),
    }
    /// `√x`.
    Sqrt "sqrt" { float: f64::sqrt, integer: None, derivative: Some(|_, y, g| g / (y * 2.0)) }
    /// `eˣ`.
    Exp "exp" { float: f64::exp, integer: None, derivative: Some(|_, y, g| g * y) }
    /// `eˣ - 1`, accurate near 0.
    Expm1 "expm1" { float: f64::exp_m1, integer: None, derivative: Some(|_, y, g| g * (y + 1.0)) }
    /// The natural logarithm.
    Log "log" { float: f64::ln, integer: None, derivative: Some(|x, _, g| g / x) }
    /// `log(1 + x)`, accurate near 0.
    Log1p "log1p" { float: f64::ln_1p, integer: None, derivative: Some(|x, _, g| g / (x + 1.0)) }
    /// The sine.
    Sin "sin" { float: f64::sin, integer: None, derivative: Some(|x, _, g| g * x.cos()) }
    /// The cosine.
    Cos "cos" { float: f64::cos, integer: None, derivative: Some(|x, _, g| -g * x.sin()) }
    /// The hyperbolic tangent.
    Tanh "tanh" { float: f64::tanh, integer: None, derivative: Some(|_, y, g| g * (1.0 - y * y)) }
    /// `1 / (1 + e⁻ˣ)`. Written out, its derivative would be ∞/∞ far to the left.
    Sigmoid "sigmoid" { float: |x| 1.0 / (1.0 + (-x).exp()), integer: None, derivative: Some(|_, y, g| g * (1.0 - y) * y) }
    /// The error function.
    Erf "erf" { float: libm::erf, integer: None, derivative: Some(|x, _, g| g * (-x * x).exp() * FRAC_2_SQRT_PI) }
}

impl Unary {
    /// Whether the function takes values of this kind.
    pub fn accepts(self, kind: Kind) -> bool {
        kind.is_float() || (kind == Kind::I64 && self.integer().is_some())
    }

    /// The reference value, for an argument of an accepted kind.
    #[inline]
    pub fn eval(self, x: Number) -> Number {
        match (x, self.integer()) {
            (Number::I64(x), Some(f)) => Number::I64(f(x)),
            _ => Number::F64(self.float()(x.to_f64())).cast(x.kind().dtype()),
        }
    }
}

type Partials<'a> = fn(Term<'a>, Term<'a>, Term<'a>, Term<'a>) -> [Term<'a>; 2];

/// Declares the functions of two arguments. `derivative` gets both, the result and the result's gradient.
macro_rules! binary {
    ($($(#[$doc:meta])* $variant:ident $name:literal {
        float: $float:expr, integer: $integer:expr, derivative: $derivative:expr $(,)?
    })*) => {
        /// A function of two values of one kind. Comparisons give a `bool`, and the rest that same kind.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Binary { $($(#[$doc])* $variant),* }

        impl Binary {
            /// Every function.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that errors and printed expressions use.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// The reference form for floats. Comparisons give 0 or 1.
            #[inline]
            pub fn float(self) -> fn(f64, f64) -> f64 {
                match self { $(Self::$variant => $float),* }
            }

            /// The reference form for integers, and for `bool`s as 0 and 1. A divisor must not be 0.
            #[inline]
            pub fn integer(self) -> fn(i64, i64) -> i64 {
                match self { $(Self::$variant => $integer),* }
            }

            /// `None` where no gradient flows.
            pub(super) fn derivative<'a>(self) -> Option<Partials<'a>> {
                match self { $(Self::$variant => $derivative),* }
            }
        }
    };
}

binary! {
    /// `a + b`; "or" for `bool`s.
    Add "add" { float: |a, b| a + b, integer: i64::wrapping_add, derivative: Some(|_, _, _, g| [g, g]) }
    /// `a - b`.
    Sub "sub" { float: |a, b| a - b, integer: i64::wrapping_sub, derivative: Some(|_, _, _, g| [g, -g]) }
    /// `a · b`; "and" for `bool`s.
    Mul "mul" { float: |a, b| a * b, integer: i64::wrapping_mul, derivative: Some(|a, b, _, g| [g * b, g * a]) }
    /// `a / b`; for integers, rounded towards zero.
    Div "div" { float: |a, b| a / b, integer: i64::wrapping_div, derivative: Some(|_, b, y, g| [g / b, -g * (y / b)]) }
    /// `a / b` rounded down, as Python's `//`.
    DivFloor "floor_divide" { float: floor_divide, integer: floor_divide_integers, derivative: None }
    /// What `DivFloor` leaves; it has the sign of `b`.
    Rem "remainder" {
        float: remainder,
        integer: |a, b| a.wrapping_sub(floor_divide_integers(a, b).wrapping_mul(b)),
        derivative: Some(|a, b, _, g| [g, -g * a.floor_divide(b)]),
    }
    /// `aᵇ`.
    Pow "pow" {
        float: f64::powf,
        integer: power_of_integers,
        derivative: Some(|a, b, y, g| [
            b.eq(0.0).select(0.0, g * (b * a.pow(b - 1.0))),
            (a.eq(0.0) & b.ge(0.0)).select(0.0, g * (y * a.log())),
        ]),
    }
    /// The larger; NaN wins. A tie shares the gradient.
    Max "maximum" {
        float: |a, b| if a >= b || a.is_nan() { a } else { b },
        integer: i64::max,
        derivative: Some(|a, b, _, g| gradient_to_larger(a, b, g)),
    }
    /// The smaller; NaN wins. A tie shares the gradient.
    Min "minimum" {
        float: |a, b| if a <= b || a.is_nan() { a } else { b },
        integer: i64::min,
        derivative: Some(|a, b, _, g| gradient_to_larger(-a, -b, g)),
    }
    /// `a < b`.
    Lt "lt" { float: |a, b| (a < b).into(), integer: |a, b| (a < b).into(), derivative: None }
    /// `a ≤ b`.
    Le "le" { float: |a, b| (a <= b).into(), integer: |a, b| (a <= b).into(), derivative: None }
    /// `a = b`.
    Eq "eq" { float: |a, b| (a == b).into(), integer: |a, b| (a == b).into(), derivative: None }
    /// `a ≠ b`.
    Ne "ne" { float: |a, b| (a != b).into(), integer: |a, b| (a != b).into(), derivative: None }
}

impl Binary {
    /// Whether the result is a `bool`.
    pub fn compares(self) -> bool {
        matches!(self, Self::Lt | Self::Le | Self::Eq | Self::Ne)
    }

    /// Whether the second argument is a divisor.
    pub fn divides(self) -> bool {
        matches!(self, Self::Div | Self::DivFloor | Self::Rem)
    }

    /// Whether the function takes values of this kind.
    pub fn accepts(self, kind: Kind) -> bool {
        kind != Kind::Bool || self.compares() || matches!(self, Self::Add | Self::Mul | Self::Max | Self::Min)
    }

    /// The kind of the result, for arguments of `kind`.
    pub fn result(self, kind: Kind) -> Kind {
        if self.compares() { Kind::Bool } else { kind }
    }

    /// The reference value, for arguments of one accepted kind.
    #[inline]
    pub fn eval(self, a: Number, b: Number) -> Result<Number, Fault> {
        let wide = if a.kind().is_float() {
            Number::F64(self.float()(a.to_f64(), b.to_f64()))
        } else if self.divides() && b.to_i64() == 0 {
            return Err(Fault::DivisionByZero);
        } else {
            Number::I64(self.integer()(a.to_i64(), b.to_i64()))
        };
        Ok(wide.cast(self.result(a.kind()).dtype()))
    }
}

/// Gives `g` to the larger of `a` and `b`, or half to each.
fn gradient_to_larger<'a>(a: Term<'a>, b: Term<'a>, g: Term<'a>) -> [Term<'a>; 2] {
    let g = a.eq(b).select(g * 0.5, g);
    [a.lt(b).select(0.0, g), b.lt(a).select(0.0, g)]
}

fn remainder(a: f64, b: f64) -> f64 {
    let rest = a % b;
    if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }
}

/// Works from the exact remainder: `a / b` itself may round up to an integer.
fn floor_divide(a: f64, b: f64) -> f64 {
    if b == 0.0 {
        return a / b;
    }
    let rest = a % b;
    let quotient = ((a - rest) / b).round() - f64::from(rest != 0.0 && (rest < 0.0) != (b < 0.0));
    quotient.copysign(a / b)
}

fn floor_divide_integers(a: i64, b: i64) -> i64 {
    a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0))
}

/// A negative power is rounded towards zero.
fn power_of_integers(base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    let bits = exponent.unsigned_abs();
    (0..64 - bits.leading_zeros())
        .rev()
        .fold(1i64, |power, bit| power.wrapping_mul(power).wrapping_mul(if bits >> bit & 1 == 1 { base } else { 1 }))
}
