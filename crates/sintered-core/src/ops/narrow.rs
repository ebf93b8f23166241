//! Products of `f32` activations with narrower weights: the one exception to the rule that dtypes never mix.

use sintered_ir::op::{NarrowMatmul, NarrowMatmulInputs, Operands};
use smallvec::smallvec;

use crate::autograd::{BackwardStep, Gradients, RecordedInput, Rules, Saves};
use crate::dispatch::{Outputs, try_apply_named};
use crate::error::OrPanic;
use crate::formula::formula;
use crate::{DType, Precision, Result, Tensor};

/// Whether `a·b` is such a product.
pub(super) fn is_narrow(a: &Tensor, b: &Tensor) -> bool {
    a.dtype() == DType::F32 && matches!(b.dtype(), DType::BF16 | DType::F16)
}

/// `a·b + bias` for `f32` activations and 16-bit weights. The bias may have the dtype of either.
pub(super) fn narrow_product(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let bias = bias.map(|bias| if bias.dtype() == b.dtype() { bias.cast(DType::F32) } else { bias.clone() });
    if Precision::current() != Precision::F32 {
        // The activations are to be rounded too, which the ordinary product does.
        return a.try_linear(&b.cast(DType::F32).t(), bias.as_ref());
    }
    let transposed = b.t().is_contiguous();
    let weights = if transposed { b.t() } else { b.contiguous() };
    multiply(transposed, a, &weights, None, bias.as_ref())
}

/// Applies a [`NarrowMatmul`]. The tensors are those of [`NarrowMatmulInputs`], but `x` may have any layout.
pub fn multiply(
    transposed: bool,
    x: &Tensor,
    weights: &Tensor,
    scales: Option<&Tensor>,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let inputs = NarrowMatmulInputs { x: &x.contiguous(), weights, scales, bias };
    Ok(try_apply_named("matmul", NarrowMatmul { transposed }, inputs)?.swap_remove(0))
}

/// The `f32` weights that rows of signed bytes and their blocks' scales stand for.
pub fn dequantize(bytes: &Tensor, scales: &Tensor) -> Tensor {
    let weight = formula!("dequantize", |byte, scale| {
        let byte = byte.cast(DType::F32);
        byte.ge(128.0).select(byte - 256.0, byte) * scale
    });
    weight.apply(&[bytes, &expand_scales(scales, bytes.size(1))])
}

/// The scale of each of a row's `columns` weights.
pub fn expand_scales(scales: &Tensor, columns: usize) -> Tensor {
    let shape = [scales.size(0), scales.size(1), NarrowMatmul::BLOCK];
    scales.unsqueeze(2).expand(shape).flatten_from(1).narrow(1, 0, columns)
}

impl Rules for NarrowMatmul {
    /// The weights' dtype is not known here, so a bias is taken for scales and kept too. It is small.
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        let wanted = NarrowMatmulInputs::of(wanted.iter().copied(), |_| DType::U8);
        let scales = wanted.scales.map(|_| wanted.x);
        Some(Saves::inputs(NarrowMatmulInputs { x: wanted.weights, weights: wanted.x, scales, bias: None }))
    }

    /// `y = x·w + bias`, so `∂x = g·wᵀ`, `∂w = xᵀ·g` and `∂bias = Σ g`. Scales come from buffers, and have none.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let NarrowMatmulInputs { x, weights, scales, bias } =
            NarrowMatmulInputs::of(step.inputs(), |input| input.spec.dtype);
        let g = step.g();
        let dx = || multiply(!self.transposed, g, weights.tensor(), scales.map(RecordedInput::tensor), None).or_panic();
        let d_weights = || if self.transposed { g.t().matmul(x.tensor()) } else { x.tensor().t().matmul(g) };
        let gradients = NarrowMatmulInputs {
            x: x.gradient(dx),
            weights: weights.gradient(|| d_weights().cast(weights.spec.dtype)),
            scales: scales.map(|_| None),
            bias: bias.map(|bias| bias.gradient(|| g.sum_axis(0))),
        };
        gradients.in_order().collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let NarrowMatmulInputs { x, weights, scales, bias } =
            NarrowMatmulInputs::of(inputs.iter().copied(), |input| input.dtype());
        let weights = scales.map_or_else(|| weights.cast(DType::F32), |scales| dequantize(weights, scales));
        let weights = if self.transposed { weights } else { weights.t() };
        Ok(smallvec![x.try_linear(&weights, bias)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_decomposition_gives_what_the_kernel_does() {
        let (x, bias) = (Tensor::randn([3, 70]), Tensor::randn([70]));
        let (bytes, scales) = (Tensor::randint(0, 256, [70, 70]).cast(DType::U8), Tensor::rand([70, 2]) / 100.0);
        let halves = Tensor::randn([70, 70]).cast(DType::BF16);
        for (transposed, weights, scales, bias) in [
            (true, &bytes, Some(&scales), Some(&bias)),
            (false, &bytes, Some(&scales), None),
            (true, &halves, None, None),
            (false, &halves, None, Some(&bias)),
        ] {
            let inputs: Vec<_> = NarrowMatmulInputs { x: &x, weights, scales, bias }.in_order().collect();
            let got = NarrowMatmul { transposed }.decompose(&inputs).unwrap();
            assert!(got[0].allclose(&multiply(transposed, &x, weights, scales, bias).unwrap(), 1e-4, 1e-4));
        }
    }
}
