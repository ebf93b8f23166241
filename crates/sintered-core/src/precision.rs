//! Mixed precision: the scoped mode, and the rounding of operands for a device that has no kernel in that precision.
//!
//! The *factors* of an op are the inputs that it multiplies, such as both matrices of a matmul but not its bias.

use std::fmt;
use std::str::FromStr;

use sintered_ir::op;

use crate::context::Modes;
use crate::formula::formula;
use crate::{DType, Error, Result, Tensor, Term};

/// What matmul, convolution, attention and recurrent layers round their `f32` operands to. See [`with_precision`].
///
/// It parses from, and prints as, `f32`, `tf32`, `bf16` or `f16`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// No rounding.
    #[default]
    F32,
    /// 10 mantissa bits, with the range of `f32`.
    TF32,
    /// 7 mantissa bits, with the range of `f32`.
    BF16,
    /// 10 mantissa bits, from 6e-8 to 65504. Small gradients underflow unless you use a `LossScaler`.
    F16,
}

/// Runs `f` in mixed precision, as PyTorch's `autocast` does. On this thread, matmul, convolution, attention and
/// recurrent layers round their `f32` operands to `precision`, which lets a GPU use its tensor cores.
///
/// No dtype changes: sums, results, weights and gradients stay `f32`. An op's backward pass rounds as its forward pass
/// did, wherever `backward` is called. Tensors of other dtypes are not affected.
///
/// ```
/// # use sintered::prelude::*;
/// let (a, b) = (Tensor::new([[257.0f32]]), Tensor::new([[3.0f32]]));
/// let y = with_precision(Precision::BF16, || a.matmul(&b));
/// assert_eq!((y.dtype(), y.item()), (DType::F32, 256.0 * 3.0));
/// ```
pub fn with_precision<R>(precision: Precision, f: impl FnOnce() -> R) -> R {
    Modes { precision, ..Modes::current() }.scope(f)
}

impl Precision {
    const ALL: [Self; 4] = [Self::F32, Self::TF32, Self::BF16, Self::F16];

    /// The precision of the innermost [`with_precision`] on this thread.
    pub fn current() -> Self {
        Modes::current().precision
    }

    /// The dtypes in which a product of `dtype` tensors is rounded, accumulated and stored under this mode.
    pub(crate) fn formats(self, dtype: DType) -> op::Precision {
        let plain = op::Precision::of(dtype);
        match (self, dtype) {
            (Self::TF32, DType::F32) => op::Precision { tf32: true, ..plain },
            (Self::BF16, DType::F32) => op::Precision { operands: DType::BF16, ..plain },
            (Self::F16, DType::F32) => op::Precision { operands: DType::F16, ..plain },
            _ => plain,
        }
    }

    /// The mode that gives these formats.
    pub(crate) fn giving(formats: op::Precision) -> Self {
        Self::ALL.into_iter().find(|mode| mode.formats(formats.output) == formats).unwrap_or_default()
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::TF32 => "tf32",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
        })
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|mode| mode.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| Error::invalid("precision", format_args!("{name:?} is none of f32, tf32, bf16 and f16")))
    }
}

/// A factor that is rounded as `formats` says, but stored in the accumulator's dtype.
pub(crate) fn rounded(x: &Tensor, formats: op::Precision) -> Tensor {
    let round = match (x.dtype(), formats.operands) {
        (DType::F32, DType::F32) if formats.tf32 => formula!("round_to_tf32", |x| to_tf32(x)),
        (DType::F32, DType::BF16) => formula!("round_to_bf16", |x| x.cast(DType::BF16).cast(DType::F32)),
        (DType::F32, DType::F16) => formula!("round_to_f16", |x| x.cast(DType::F16).cast(DType::F32)),
        _ => return x.cast(formats.accumulator),
    };
    map_in_memory_order(x, |x| round.apply(&[x]))
}

/// A factor that is converted to the 16-bit `dtype`.
pub(crate) fn narrowed(x: &Tensor, dtype: DType) -> Tensor {
    map_in_memory_order(x, |x| x.cast(dtype))
}

/// Applies an elementwise function to the elements that `x` stores, in memory order, and restores the view afterwards.
///
/// So a broadcast is not materialised, and a plan sees that `f(x)` in the forward pass and `f(xᵀ)` in the backward pass
/// are the same value.
fn map_in_memory_order(x: &Tensor, f: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    let repeated = x.spec().axes().enumerate().filter(|&(_, (size, stride))| size > 1 && stride == 0);
    let stored = repeated.fold(x.clone(), |x, (axis, _)| x.narrow(axis, 0, 1));
    let order = stored.spec().order();
    let back = sintered_ir::inverse(&order);
    f(&stored.permute(&order[..])).permute(&back[..]).broadcast_to(x.shape())
}

/// [`op::Precision::round`] for TF32, in arithmetic alone. Every product is by a power of two, so fusing one with a sum
/// changes nothing.
fn to_tf32(x: Term<'_>) -> Term<'_> {
    /// Veltkamp's splitting: the nearest number with 13 fewer bits.
    fn nearest(x: Term<'_>) -> Term<'_> {
        let wide = x * 8192.0 + x;
        wide - (wide - x)
    }
    // Scaling moves the value away from both ends of the range, so that nothing below overflows or is flushed to zero.
    let large = x.abs().gt(1.0);
    let scaled = large.select(x * 2f64.powi(-32), x * 2f64.powi(32));
    let near = nearest(scaled);
    // If the mirror image of `near` is a TF32 number too, `scaled` is a tie, and ties round away from zero.
    let other = scaled * 2.0 - near;
    let result = (nearest(other).eq(other) & other.abs().gt(near.abs())).select(other, near);

    x.abs().lt(f64::INFINITY).select(large.select(result * 2f64.powi(32), result * 2f64.powi(-32)), x)
}
