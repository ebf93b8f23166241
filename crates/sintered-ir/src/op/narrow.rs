//! The product of `f32` activations with weights that are stored in fewer bits.

use super::operands::{OperandList, append, check_count, next};
use super::product::check_bias;
use super::{Operands, Precision, Primitive};
use crate::{DType, Invalid, Spec, ensure};

/// `x·weightsᵀ + bias` or `x·weights + bias` in `f32`, for [`NarrowMatmulInputs`], which are all contiguous.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NarrowMatmul {
    /// Whether the weights are `[outputs, inputs]`, and not `[inputs, outputs]`.
    pub transposed: bool,
}

/// The inputs of a [`NarrowMatmul`].
#[derive(Clone, Copy, Debug)]
pub struct NarrowMatmulInputs<T> {
    /// The `f32` activations, a matrix.
    pub x: T,
    /// A matrix of `bf16`, of `f16`, or of signed bytes held as `u8`.
    pub weights: T,
    /// Only for bytes: an `f32` scale for each [`NarrowMatmul::BLOCK`] weights of a row.
    pub scales: Option<T>,
    /// An `f32` vector.
    pub bias: Option<T>,
}

impl<T> NarrowMatmulInputs<T> {
    /// Names the items that stand for the inputs. `dtype` gives that of an item, since the weights' own decides whether
    /// scales follow.
    #[inline]
    pub fn of(items: impl IntoIterator<Item = T>, dtype: impl FnOnce(&T) -> DType) -> Self {
        let items = &mut items.into_iter();
        let (x, weights) = (next(items), next(items));
        let scales = if dtype(&weights) == DType::U8 { items.next() } else { None };
        Self { x, weights, scales, bias: items.next() }
    }
}

impl<T> Operands<T> for NarrowMatmulInputs<T> {
    fn append_to(self, list: &mut OperandList<T>) {
        append(list, &mut [Some(self.x), Some(self.weights), self.scales, self.bias]);
    }
}

impl NarrowMatmul {
    /// How many neighbouring bytes share a scale, which makes 8.5 bits a weight. A row's last block may be shorter.
    pub const BLOCK: usize = 64;
}

impl Primitive for NarrowMatmul {
    fn name(&self) -> &'static str {
        "narrow_matmul"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        ensure!(inputs.len() >= 2, "needs activations and weights");
        let NarrowMatmulInputs { x, weights: w, scales, bias } = NarrowMatmulInputs::of(inputs, |spec| spec.dtype);
        ensure!(matches!(w.dtype, DType::BF16 | DType::F16 | DType::U8), "{} weights are not narrow", w.dtype);
        let required = if w.dtype == DType::U8 { 3 } else { 2 };
        check_count(inputs, required..=required + 1)?;
        for input in [scales, bias, Some(x)].into_iter().flatten() {
            ensure!(input.dtype == DType::F32, "{} weights go with f32 operands, not {}", w.dtype, input.dtype);
        }
        ensure!(inputs.iter().all(|input| input.is_contiguous()), "the inputs must be contiguous");
        let (&[m, k], &[rows, columns]) = (x.shape(), w.shape()) else {
            return Err(Invalid(format!("cannot multiply {:?} by {:?}: both need two axes", x.shape(), w.shape())));
        };
        let (inner, n) = if self.transposed { (columns, rows) } else { (rows, columns) };
        ensure!(k == inner, "cannot multiply {:?} by {:?}", x.shape(), [inner, n]);
        if let Some(scales) = scales {
            let (got, want) = (scales.shape(), [rows, columns.div_ceil(Self::BLOCK)]);
            ensure!(got == want, "weights of shape {:?} need scales of shape {want:?}, not {got:?}", w.shape());
        }
        check_bias(bias, Precision::of(DType::F32), n)?;
        Ok(vec![Spec::contiguous(DType::F32, &[m, n])?])
    }

    fn flops(&self, inputs: &[Spec], _: &[Spec]) -> f64 {
        let NarrowMatmulInputs { x, weights, .. } = NarrowMatmulInputs::of(inputs, |spec| spec.dtype);
        2.0 * x.shape()[0] as f64 * weights.numel() as f64
    }
}
