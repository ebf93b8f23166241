//! What can be passed as a shape, an axis or an operand, and how each is checked.

use std::borrow::Cow;

use sintered_ir::{AxisSet, DType, Dims, MAX_ELEMENTS, Number};
use smallvec::SmallVec;

use crate::error::require;
use crate::{Error, Result, Tensor};

/// Seals the traits here, and holds the methods that only this crate calls.
pub(crate) mod sealed {
    use super::{Argument, SmallVec};

    pub type List = SmallVec<[i64; 6]>;

    pub trait Integer: Copy {
        /// Saturates, which leaves it out of range for any tensor.
        fn wide(self) -> i64;
    }

    pub trait Shape {
        fn list(&self) -> List;
    }

    pub trait Axes {
        /// The axes, and whether they are kept.
        fn axes(&self) -> (List, bool);
    }

    pub trait Operand {
        fn argument(&self) -> Argument<'_>;
    }
}

/// A size, an axis or an index: `usize`, `isize`, `i32`, `u32` or `i64`. A negative axis counts from the end.
pub trait Integer: sealed::Integer {}

/// A list of [`Integer`]s: one alone, an array, a slice, a `Vec`, or a tuple of up to six. The empty list is `()`.
pub trait Shape: sealed::Shape {}

/// The axes of a reduction: any [`Shape`], alone or inside [`Keep`]. The empty list reduces nothing.
pub trait Axes: sealed::Axes {}

/// Asks a reduction to keep the axes that it reduces, with size 1: `x.sum_axis(Keep(-1))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keep<A>(pub A);

/// A [`Tensor`] or a [`Scalar`], owned or borrowed.
pub trait Operand: sealed::Operand {}

/// A Rust number, a `bool` or a [`Hyper`](crate::Hyper). It takes the dtype of the tensor that it is combined with.
pub trait Scalar: Operand {}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Integer for $integer {}
        impl sealed::Integer for $integer {
            #[inline]
            fn wide(self) -> i64 {
                i64::try_from(self).unwrap_or(i64::MAX)
            }
        }
    )*};
}

integers!(usize, isize, i32, u32, i64);

/// The integers as `i64`. It is compiled once for each type of integer, and not for each type of shape.
#[inline(never)]
fn widen<I: Integer>(integers: &[I]) -> sealed::List {
    integers.iter().map(|integer| integer.wide()).collect()
}

macro_rules! shapes {
    ($([$($generics:tt)*] $shape:ty: |$this:pat_param| $list:expr;)*) => {$(
        impl<$($generics)*> Shape for $shape {}
        impl<$($generics)*> sealed::Shape for $shape {
            fn list(&self) -> sealed::List {
                let $this = self;
                widen($list)
            }
        }
    )*};
}

shapes! {
    [I: Integer] I: |size| &[size.wide()];
    [I: Integer, const N: usize] [I; N]: |sizes| sizes;
    [I: Integer, const N: usize] &[I; N]: |sizes| *sizes;
    [I: Integer] &[I]: |sizes| sizes;
    [I: Integer] Vec<I>: |sizes| sizes;
    [I: Integer] &Vec<I>: |sizes| sizes;
    [] (): |()| &[0i64; 0];
    [A: Integer] (A,): |(a,)| &[a.wide()];
    [A: Integer, B: Integer] (A, B): |(a, b)| &[a.wide(), b.wide()];
    [A: Integer, B: Integer, C: Integer] (A, B, C): |(a, b, c)| &[a.wide(), b.wide(), c.wide()];
    [A: Integer, B: Integer, C: Integer, D: Integer] (A, B, C, D): |(a, b, c, d)| &[a.wide(), b.wide(), c.wide(), d.wide()];
    [A: Integer, B: Integer, C: Integer, D: Integer, E: Integer] (A, B, C, D, E):
        |(a, b, c, d, e)| &[a.wide(), b.wide(), c.wide(), d.wide(), e.wide()];
    [A: Integer, B: Integer, C: Integer, D: Integer, E: Integer, F: Integer] (A, B, C, D, E, F):
        |(a, b, c, d, e, f)| &[a.wide(), b.wide(), c.wide(), d.wide(), e.wide(), f.wide()];
}

impl<S: Shape> Axes for S {}
impl<S: Shape> sealed::Axes for S {
    fn axes(&self) -> (sealed::List, bool) {
        (self.list(), false)
    }
}

impl<S: Shape> Axes for Keep<S> {}
impl<S: Shape> sealed::Axes for Keep<S> {
    fn axes(&self) -> (sealed::List, bool) {
        (self.0.list(), true)
    }
}

/// The sizes of a shape in which none may be negative.
pub fn sizes(op: &str, list: &[i64]) -> Result<Dims> {
    let size = |&size: &i64| match usize::try_from(size) {
        Ok(size) if size <= MAX_ELEMENTS => Ok(size),
        Ok(_) => Err(Error::invalid(op, format_args!("{list:?} is too large: the limit is {MAX_ELEMENTS} elements"))),
        Err(_) => Err(Error::invalid(op, format_args!("{list:?} has a negative size"))),
    };
    list.iter().map(size).collect()
}

/// Turns an axis, which may be negative, into an index below `count`. Errors show `shape`.
pub(crate) fn axis_among(op: &str, axis: i64, count: usize, shape: &[usize]) -> Result<usize> {
    let count = count as i64;
    require!((-count..count).contains(&axis), op, "axis {axis} is out of range for shape {shape:?}");
    Ok(axis.rem_euclid(count) as usize)
}

/// Turns an axis of `shape`, which may be negative, into an index.
pub fn existing_axis(op: &str, axis: impl Integer, shape: &[usize]) -> Result<usize> {
    axis_among(op, axis.wide(), shape.len(), shape)
}

/// As [`existing_axis`], but like PyTorch it lets a tensor of rank 0 have an axis 0.
pub(crate) fn axis_index(op: &str, axis: impl Integer, shape: &[usize]) -> Result<usize> {
    axis_among(op, axis.wide(), shape.len().max(1), shape)
}

/// Resolves distinct axes of `shape`. At rank 0, axis 0 is accepted and stands for no axis.
pub(crate) fn axis_set(op: &str, axes: &[i64], shape: &[usize]) -> Result<AxisSet> {
    let resolved: Dims = axes.iter().map(|&axis| axis_index(op, axis, shape)).collect::<Result<_>>()?;
    let set: AxisSet = resolved.iter().copied().collect();
    require!(set.iter().count() == axes.len(), op, "{axes:?} names an axis of shape {shape:?} twice");
    Ok(set.iter().filter(|&axis| axis < shape.len()).collect())
}

/// An [`Operand`] as ops see it.
#[derive(Clone, Debug)]
pub enum Argument<'a> {
    /// A tensor, as it is.
    Tensor(&'a Tensor),
    /// A Rust number, as `f64`, `i64` or `bool`.
    Number(Number),
    /// The current value of a `Hyper`, as `f64` of rank 0.
    Varying(Tensor),
}

impl<'a> Argument<'a> {
    /// Refuses a Rust number that is beyond the range of `dtype`. As in PyTorch, `u8` takes a negative one as its
    /// two's complement.
    pub(crate) fn check_fits(&self, op: &str, dtype: DType) -> Result<()> {
        let Self::Number(number) = self else { return Ok(()) };
        let value = number.to_f64();
        let fits = match dtype {
            DType::Bool => true,
            DType::U8 => value.abs() <= f64::from(u8::MAX),
            DType::I32 => (f64::from(i32::MIN)..=f64::from(i32::MAX)).contains(&value),
            DType::I64 => value.abs() <= i64::MAX as f64,
            _ => !value.is_finite() || number.cast(dtype).to_f64().is_finite(),
        };
        require!(fits, op, "{number} is beyond the range of {dtype}; use a value that fits, or `cast` the tensor");
        Ok(())
    }

    pub(crate) fn is_scalar(&self) -> bool {
        !matches!(self, Self::Tensor(_))
    }

    #[doc(hidden)]
    pub fn into_tensor(self) -> Cow<'a, Tensor> {
        match self {
            Self::Tensor(tensor) => Cow::Borrowed(tensor),
            Self::Number(number) => Cow::Owned(Tensor::from_number(number)),
            Self::Varying(tensor) => Cow::Owned(tensor),
        }
    }
}

impl Operand for Tensor {}
impl sealed::Operand for Tensor {
    fn argument(&self) -> Argument<'_> {
        Argument::Tensor(self)
    }
}

impl<T: Scalar> Scalar for &T {}
impl<T: Operand + ?Sized> Operand for &T {}
impl<T: Operand + ?Sized> sealed::Operand for &T {
    fn argument(&self) -> Argument<'_> {
        (**self).argument()
    }
}

macro_rules! scalars {
    ($($($scalar:ty),*: |$value:ident| $number:expr;)*) => {$($(
        impl Scalar for $scalar {}
        impl Operand for $scalar {}
        impl sealed::Operand for $scalar {
            fn argument(&self) -> Argument<'_> {
                let $value = *self;
                Argument::Number($number)
            }
        }
    )*)*};
}

scalars! {
    f64: |x| Number::F64(x);
    f32, half::f16, half::bf16: |x| Number::F64(x.into());
    usize, isize, i32, u32, i64: |x| Number::I64(sealed::Integer::wide(x));
    u8: |x| Number::I64(x.into());
    bool: |x| Number::Bool(x);
}
