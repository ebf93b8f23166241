//! The arithmetic operators, and the other functions of two operands.

use std::ops;

use sintered_ir::Number;
use sintered_ir::expr::{self, Term, TermType};
use sintered_ir::op::Map;

use crate::dispatch::try_apply_reusing;
use crate::error::{InOp, OrPanic};
use crate::formula::formula;
use crate::tensor::Argument;
use crate::tensor::sealed::Operand as _;
use crate::{DType, Operand, Result, Tensor};

/// `a + b` for tensors of one dtype, in the memory of either if nobody else holds it.
pub(crate) fn add_reusing(a: Tensor, b: Tensor) -> Tensor {
    thread_local! {
        static ADD_F32: Map = adder(DType::F32);
    }
    fn adder(dtype: DType) -> Map {
        let expr = expr::write(&[TermType { dtype, scalar: false }; 2], |terms| vec![terms[0] + terms[1]]);
        Map::new(expr.in_op("add").or_panic())
    }
    let map = if a.dtype() == DType::F32 { ADD_F32.with(Map::clone) } else { adder(a.dtype()) };
    try_apply_reusing("add", map, &mut [a, b]).or_panic().swap_remove(0)
}

/// As in PyTorch, dividing integers gives `f32`.
fn true_divide<'a>(a: Term<'a>, b: Term<'a>, divisor_is_tensor: bool, dividend_is_tensor: bool) -> Term<'a> {
    let exact = |x: Term<'a>, is_tensor: bool| !is_tensor || !x.dtype().is_float();
    let alike = a.dtype() == b.dtype() || !(divisor_is_tensor && dividend_is_tensor);
    if alike && exact(a, dividend_is_tensor) && exact(b, divisor_is_tensor) {
        a.cast(DType::F32) / b.cast(DType::F32)
    } else {
        a / b
    }
}

fn add(a: Argument<'_>, b: Argument<'_>) -> Result<Tensor> {
    formula!("add", |a, b| a + b).try_op([a, b])
}

fn sub(a: Argument<'_>, b: Argument<'_>) -> Result<Tensor> {
    formula!("sub", |a, b| a - b).try_op([a, b])
}

fn mul(a: Argument<'_>, b: Argument<'_>) -> Result<Tensor> {
    formula!("mul", |a, b| a * b).try_op([a, b])
}

fn div(a: Argument<'_>, b: Argument<'_>) -> Result<Tensor> {
    let formula = match (a.is_scalar(), b.is_scalar()) {
        (false, false) => formula!("div", |a, b| true_divide(a, b, true, true)),
        (false, true) => formula!("div", |a, b| true_divide(a, b, false, true)),
        (true, _) => formula!("div", |a, b| true_divide(a, b, true, false)),
    };
    formula.try_op([a, b])
}

macro_rules! operators {
    ($($operator:ident $method:ident $assign_operator:ident $assign:ident $checked:ident $symbol:literal,)*) => {$(
        operators!(@tensor $operator $method Tensor);
        operators!(@tensor $operator $method &Tensor);

        /// Rebinds this handle to the result. Other handles keep the old value.
        impl<R: Operand> ops::$assign_operator<R> for Tensor {
            #[track_caller]
            fn $assign(&mut self, other: R) {
                *self = self.$checked(other).or_panic();
            }
        }

        impl Tensor {
            #[doc = concat!("`self ", $symbol, " other`, with an error in place of a panic.")]
            pub fn $checked(&self, other: impl Operand) -> Result<Self> {
                $method(Argument::Tensor(self), other.argument())
            }
        }
    )*};
    (@tensor $operator:ident $method:ident $tensor:ty) => {
        impl<R: Operand> ops::$operator<R> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: R) -> Tensor {
                $method(self.argument(), other.argument()).or_panic()
            }
        }

        // With `f32` here too, `(2.0 * &x).relu()` would not infer.
        operators!(@left $operator $method $tensor: f64, i64, crate::Hyper, &crate::Hyper);
    };
    (@left $operator:ident $method:ident $tensor:ty: $($scalar:ty),*) => {$(
        impl ops::$operator<$tensor> for $scalar {
            type Output = Tensor;

            #[inline]
            #[track_caller]
            fn $method(self, other: $tensor) -> Tensor {
                $method(self.argument(), other.argument()).or_panic()
            }
        }
    )*};
}

operators! {
    Add add AddAssign add_assign try_add "+",
    Sub sub SubAssign sub_assign try_sub "-",
    Mul mul MulAssign mul_assign try_mul "*",
    Div div DivAssign div_assign try_div "/",
}

/// [`Tensor::logical_not`].
impl ops::Not for &Tensor {
    type Output = Tensor;

    #[track_caller]
    fn not(self) -> Tensor {
        self.logical_not()
    }
}

/// [`Tensor::logical_not`].
impl ops::Not for Tensor {
    type Output = Tensor;

    #[track_caller]
    fn not(self) -> Tensor {
        self.logical_not()
    }
}

impl ops::Neg for &Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        formula!("neg", |x| -x).try_op([self.argument()]).or_panic()
    }
}

impl ops::Neg for Tensor {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        -&self
    }
}

/// Rounds a number to the dtype of the 16-bit tensor that it is compared with, so that `x.eq(0.1)` can hold.
fn comparable<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    let narrow = matches!(a.dtype(), DType::F16 | DType::BF16);
    // Selecting checks that the dtypes agree, which a cast would hide. Beside NaN, `b` makes no difference.
    if narrow { a.eq(a).select(b, a).cast(a.dtype()) } else { b }
}

/// `1 / √x` with the gradient `-x^-1.5 / 2`, as in PyTorch. That differs from the root's own: it is 0 at -∞, and -∞ at
/// both zeros.
fn inverse_root(x: Term<'_>) -> Term<'_> {
    let x = x.eq(f64::NEG_INFINITY).select(x.detach(), x);
    let is_negative_zero = x.eq(0.0) & (1.0 / x).lt(0.0);
    1.0 / is_negative_zero.select(-(x + 0.0), x).sqrt()
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident |$a:ident, $b:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Self {
            fn run(a: Argument<'_>, b: Argument<'_>) -> Result<Tensor> {
                formula!(stringify!($name), |$a, $b| $body).try_op([a, b])
            }
            run(self.argument(), other.argument()).or_panic()
        }
    )*};
}

impl Tensor {
    binary! {
        /// The quotient rounded down, as Python's `//`. An integer divisor of zero panics.
        div_floor |a, b| a.floor_divide(b);
        /// The quotient rounded towards zero, as Rust's integer `/`.
        div_trunc |a, b| (a / b).trunc();
        /// What [`div_floor`](Self::div_floor) leaves. It has the sign of `other`.
        remainder |a, b| a.remainder(b);
        /// The larger of each pair. NaN wins, and a tie shares the gradient.
        maximum |a, b| a.maximum(b);
        /// The smaller of each pair. NaN wins, and a tie shares the gradient.
        minimum |a, b| a.minimum(b);
        /// Where `self < other`.
        lt |a, b| a.lt(comparable(a, b));
        /// Where `self <= other`.
        le |a, b| a.le(comparable(a, b));
        /// Where `self > other`.
        gt |a, b| a.gt(comparable(a, b));
        /// Where `self >= other`.
        ge |a, b| a.ge(comparable(a, b));
        /// Where `self == other`.
        eq |a, b| a.eq(comparable(a, b));
        /// Where `self != other`.
        ne |a, b| a.ne(comparable(a, b));
        /// Where neither is zero.
        logical_and |a, b| a & b;
        /// Where either is not zero.
        logical_or |a, b| a | b;
        /// Where exactly one is not zero.
        logical_xor |a, b| a.cast(DType::Bool).ne(b.cast(DType::Bool));
    }

    /// Each element to the power `exponent`.
    #[track_caller]
    pub fn pow(&self, exponent: impl Operand) -> Self {
        let known = match exponent.argument() {
            Argument::Number(number @ (Number::F64(_) | Number::I64(_))) => number.to_f64(),
            _ => f64::NAN,
        };
        let float = self.dtype().is_float();
        assert!(float || known.is_nan() || known >= 0.0, "pow: integers cannot be raised to the power {known}");
        let shortcut = match known {
            2.0 => formula!("pow", |x| x * x),
            3.0 => formula!("pow", |x| x * x * x),
            0.5 if float => formula!("pow", |x| x.sqrt()),
            -0.5 => formula!("pow", |x| inverse_root(x)),
            -1.0 => formula!("pow", |x| 1.0 / x),
            -2.0 => formula!("pow", |x| (1.0 / x) * (1.0 / x)),
            _ => return formula!("pow", |x, y| x.pow(y)).try_op([self.argument(), exponent.argument()]).or_panic(),
        };
        shortcut.try_op([self.argument()]).or_panic()
    }
}
