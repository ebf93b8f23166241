//! Expressions written as ordinary arithmetic, with dtypes checked as they are written.

use std::cell::RefCell;
use std::{fmt, ops};

use super::{Binary, Builder, Expr, Instr, Unary, Var};
use crate::{DType, Invalid, Kind, Number};

/// The type of a [`Term`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TermType {
    /// What it would be stored as.
    pub dtype: DType,
    /// Whether it stands for a plain number, which takes the dtype of whatever it meets.
    pub scalar: bool,
}

/// Records the arithmetic on terms as instructions. Operators cannot return an error, so it also keeps the first one.
#[derive(Default)]
pub(super) struct Recorder {
    pub builder: RefCell<Builder>,
    first_error: RefCell<Option<Invalid>>,
}

impl Recorder {
    pub fn term(&self, var: Var) -> Term<'_> {
        Term { recorder: self, var, ty: TermType { dtype: self.builder.borrow().kind(var).dtype(), scalar: false } }
    }

    fn inputs(&self, types: &[TermType]) -> Vec<Term<'_>> {
        let mut terms = Vec::with_capacity(types.len());
        for &ty in types {
            terms.push(Term { recorder: self, var: self.builder.borrow_mut().input(ty.dtype), ty });
        }
        terms
    }

    fn finish(&self, results: &[Term<'_>]) -> Result<Expr, Invalid> {
        if let Some(error) = self.first_error.take() {
            return Err(error);
        }
        let mut outputs = Vec::with_capacity(results.len());
        for term in results {
            outputs.push((term.var, term.ty.dtype));
        }
        Ok(self.builder.take().finish(&outputs))
    }

    #[inline(never)]
    fn push(&self, instr: Instr, ty: TermType) -> Term<'_> {
        Term { recorder: self, var: self.builder.borrow_mut().push(instr), ty }
    }

    /// Keeps the error and gives a placeholder, so that the formula can run to its end.
    fn record_error(&self, message: String, ty: TermType) -> Term<'_> {
        self.first_error.borrow_mut().get_or_insert(Invalid(message));
        self.push(Instr::Const(Number::I64(0).cast(ty.dtype)), ty)
    }
}

/// Runs `body` on one term for each input, and returns the expression for the terms that it gives back.
pub fn write(inputs: &[TermType], body: impl for<'a> FnOnce(&[Term<'a>]) -> Vec<Term<'a>>) -> Result<Expr, Invalid> {
    let recorder = Recorder::default();
    recorder.finish(&body(&recorder.inputs(inputs)))
}

/// One element of a tensor inside a formula, or a value computed from such elements.
///
/// Terms have the arithmetic operators, and `&`, `|` and `!` for `bool`s. Two terms must share a dtype, except that a
/// plain number takes the dtype of the term that it meets. Arithmetic on 16-bit floats is done in `f32`, and rounded
/// when the result is stored.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    recorder: &'a Recorder,
    var: Var,
    ty: TermType,
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for f64 {}
    impl Sealed for super::Term<'_> {}
}

/// A [`Term`], or an `f64` constant.
pub trait IntoTerm<'a>: sealed::Sealed {
    /// This as a term of the same expression as `other`.
    #[doc(hidden)]
    fn into_term(self, other: Term<'a>) -> Term<'a>;
}

impl<'a> IntoTerm<'a> for Term<'a> {
    fn into_term(self, _: Term<'a>) -> Term<'a> {
        self
    }
}

impl<'a> IntoTerm<'a> for f64 {
    fn into_term(self, other: Term<'a>) -> Term<'a> {
        let is_integral = !other.ty.dtype.is_float() && self.fract() == 0.0;
        let number = if is_integral { Number::I64(self as i64) } else { Number::F64(self) };
        other.recorder.push(Instr::Const(number), TermType { dtype: number.kind().dtype(), scalar: true })
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident => $function:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(self) -> Self {
            self.unary(Unary::$function)
        }
    )*};
    ($($(#[$doc:meta])* $name:ident(other) => $function:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(self, other: impl IntoTerm<'a>) -> Self {
            self.binary(Binary::$function, other.into_term(self))
        }
    )*};
}

impl<'a> Term<'a> {
    pub(super) fn var(self) -> Var {
        self.var
    }

    /// The dtype that this term is stored as if it is a result.
    pub fn dtype(self) -> DType {
        self.ty.dtype
    }

    /// Converts to `dtype`, rounding as storing would.
    pub fn cast(self, dtype: DType) -> Self {
        self.recorder.push(Instr::Cast(self.var, dtype), TermType { dtype, scalar: false })
    }

    functions! {
        /// The absolute value.
        abs => Abs,
        /// -1, 0 or 1.
        sign => Sign,
        /// Rounds down.
        floor => Floor,
        /// Rounds up.
        ceil => Ceil,
        /// Rounds to the nearest integer, and ties to the even one.
        round => Round,
        /// Rounds towards zero.
        trunc => Trunc,
        /// The same value, through which no gradient flows.
        detach => Detach,
        /// The value, or 0 if it is negative.
        relu => Relu,
        /// The square root.
        sqrt => Sqrt,
        /// `eˣ`.
        exp => Exp,
        /// `eˣ - 1`, accurate near 0.
        expm1 => Expm1,
        /// The natural logarithm.
        log => Log,
        /// `log(1 + x)`, accurate near 0.
        log1p => Log1p,
        /// The sine.
        sin => Sin,
        /// The cosine.
        cos => Cos,
        /// The hyperbolic tangent.
        tanh => Tanh,
        /// `1 / (1 + e⁻ˣ)`.
        sigmoid => Sigmoid,
        /// The error function.
        erf => Erf,
    }

    functions! {
        /// The quotient, rounded down.
        floor_divide(other) => DivFloor,
        /// The remainder, with the sign of `other`.
        remainder(other) => Rem,
        /// This term to the power `other`.
        pow(other) => Pow,
        /// The larger of the two; NaN wins.
        maximum(other) => Max,
        /// The smaller of the two; NaN wins.
        minimum(other) => Min,
        /// Whether `self < other`.
        lt(other) => Lt,
        /// Whether `self <= other`.
        le(other) => Le,
        /// Whether `self == other`.
        eq(other) => Eq,
        /// Whether `self != other`.
        ne(other) => Ne,
    }

    /// Whether `self > other`.
    pub fn gt(self, other: impl IntoTerm<'a>) -> Self {
        other.into_term(self).lt(self)
    }

    /// Whether `self >= other`.
    pub fn ge(self, other: impl IntoTerm<'a>) -> Self {
        other.into_term(self).le(self)
    }

    /// `yes` where this `bool` term is true, else `no`.
    ///
    /// Both sides are evaluated, and the side not chosen gets a gradient of 0. If its derivative there is infinite,
    /// that gives NaN, so select its argument into a safe range too.
    pub fn select(self, yes: impl IntoTerm<'a>, no: impl IntoTerm<'a>) -> Self {
        let float = self.recorder.push(Instr::Const(Number::F64(0.0)), TermType { dtype: DType::F64, scalar: true });
        let (yes, no) = yes.into_term(float).unify(no.into_term(float));
        if self.ty.dtype != DType::Bool {
            return self.recorder.record_error(format!("a condition must be bool, not {}", self.ty.dtype), yes.ty);
        }
        self.recorder.push(Instr::Select(self.var, yes.var, no.var), yes.ty)
    }

    fn unary(self, f: Unary) -> Self {
        let x = if self.ty.scalar && f.integer().is_none() { self.retype(DType::F64, true) } else { self };
        if !f.accepts(Kind::of(x.ty.dtype)) {
            return self
                .recorder
                .record_error(format!("{} is not defined for {}; cast to a float", f.name(), x.ty.dtype), x.ty);
        }
        self.recorder.push(Instr::Unary(f, x.var), x.ty)
    }

    fn binary(self, f: Binary, other: Self) -> Self {
        // As in Python, the quotient of two plain numbers is a float even if both are integers.
        let is_true_division = f == Binary::Div && self.ty.scalar && other.ty.scalar;
        let (a, b) = if is_true_division { self.retype(DType::F64, true) } else { self }.unify(other);
        let ty = if f.compares() { TermType { dtype: DType::Bool, scalar: false } } else { a.ty };
        if !f.accepts(Kind::of(a.ty.dtype)) {
            return self.recorder.record_error(format!("{} is not defined for {}", f.name(), a.ty.dtype), ty);
        }
        self.recorder.push(Instr::Binary(f, a.var, b.var), ty)
    }

    /// This term with the type that it meets. A float can become an integer only if it is an integral constant.
    fn retype(self, dtype: DType, scalar: bool) -> Self {
        let ty = TermType { dtype, scalar };
        let is_integral =
            self.recorder.builder.borrow().constant(self.var).is_some_and(|number| number.to_f64().fract() == 0.0);
        if self.ty.dtype.is_float() && !dtype.is_float() && !is_integral {
            return self.recorder.record_error(
                format!("this float cannot take the tensor's dtype, {dtype}; cast the tensor to a float"),
                ty,
            );
        }
        self.recorder.push(Instr::Cast(self.var, Kind::of(dtype).dtype()), ty)
    }

    /// Gives both terms one type. A plain number takes that of the other term, and of two plain numbers a float wins.
    fn unify(self, other: Self) -> (Self, Self) {
        let (a, b) = (self.ty, other.ty);
        let ty = match (a.scalar, b.scalar) {
            (true, true) if a.dtype.is_float() => a,
            (true, _) => b,
            (false, true) => a,
            (false, false) if a == b => a,
            (false, false) => return (self, self.recorder.record_error(crate::mixed_dtypes(a.dtype, b.dtype).0, a)),
        };
        (self.retype(ty.dtype, ty.scalar), other.retype(ty.dtype, ty.scalar))
    }

    fn to_bool(self) -> Self {
        if self.ty.dtype == DType::Bool { self } else { self.ne(0.0) }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<'a, T: IntoTerm<'a>> ops::$operator<T> for Term<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$operator, other.into_term(self))
            }
        }

        impl<'a> ops::$operator<Term<'a>> for f64 {
            type Output = Term<'a>;

            fn $method(self, other: Term<'a>) -> Term<'a> {
                self.into_term(other).binary(Binary::$operator, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl ops::Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl ops::BitAnd for Term<'_> {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.to_bool().minimum(other.to_bool())
    }
}

impl ops::BitOr for Term<'_> {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.to_bool().maximum(other.to_bool())
    }
}

impl ops::Not for Term<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.eq(0.0)
    }
}

impl fmt::Debug for Term<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Term({})", self.ty.dtype)
    }
}
