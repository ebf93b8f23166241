//! Products of `f32` activations with narrower weights: the one exception to the rule that dtypes never mix.

use sintered_ir::op::NarrowMatmul;
use smallvec::{SmallVec, smallvec};

use crate::autograd::{Gradients, Rules, Saves, Step};
use crate::dispatch::{Outputs, try_apply};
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
    multiply(transposed, a, [&weights].into_iter().chain(&bias))
}

/// The primitive, on `x` and then its other inputs.
pub fn multiply<'a>(transposed: bool, x: &Tensor, rest: impl IntoIterator<Item = &'a Tensor>) -> Result<Tensor> {
    let x = x.contiguous();
    let mut inputs: SmallVec<[&Tensor; 4]> = smallvec![&x];
    rest.into_iter().for_each(|input| inputs.push(input));
    Ok(try_apply("matmul", NarrowMatmul { transposed }, &inputs)?.swap_remove(0))
}

/// The `f32` weights that rows of signed bytes and their blocks' scales stand for.
pub fn dequantize(bytes: &Tensor, scales: &Tensor) -> Tensor {
    let weight = formula!("dequantize", |byte, scale| {
        let byte = byte.cast(DType::F32);
        byte.ge(128.0).select(byte - 256.0, byte) * scale
    });
    weight.apply(&[bytes, &spread(scales, bytes.size(1))])
}

/// The scale of each of a row's `columns` weights.
pub fn spread(scales: &Tensor, columns: usize) -> Tensor {
    let shape = [scales.size(0), scales.size(1), NarrowMatmul::BLOCK];
    scales.unsqueeze(2).expand(shape).flatten_from(1).narrow(1, 0, columns)
}

impl Rules for NarrowMatmul {
    /// The weights and any scales are inputs 1 and 2. A bias in the scales' place is small enough to keep for nothing.
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING.input_if(wanted[1], 0).input_if(wanted[0], 1).input_if(wanted[0] && wanted.len() > 2, 2))
    }

    /// `y = x·w + bias`, so `∂x = g·wᵀ`, `∂w = xᵀ·g` and `∂bias = Σ g`. Scales come from buffers, and have none.
    fn vjp(&self, step: Step<'_>) -> Gradients {
        let (g, dtype) = (step.g(), step.input_specs[1].dtype);
        let bias = Self::bias_input(dtype);
        let slope = |input: usize| match input {
            0 => multiply(!self.transposed, g, (1..bias).map(|input| step.input(input))).or_panic(),
            1 if self.transposed => g.t().matmul(step.input(0)).cast(dtype),
            1 => step.input(0).t().matmul(g).cast(dtype),
            _ if input == bias => g.sum_axis(0),
            _ => unreachable!("scales are never tracked"),
        };
        (0..step.wanted.len()).map(|input| step.wanted[input].then(|| slope(input))).collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let dtype = inputs[1].dtype();
        let weights = if dtype == DType::U8 { dequantize(inputs[1], inputs[2]) } else { inputs[1].cast(DType::F32) };
        let weights = if self.transposed { weights } else { weights.t() };
        Ok(smallvec![inputs[0].try_linear(&weights, inputs.get(Self::bias_input(dtype)).copied())?])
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
        for (transposed, rest) in [
            (true, vec![&bytes, &scales, &bias]),
            (false, vec![&bytes, &scales]),
            (true, vec![&halves]),
            (false, vec![&halves, &bias]),
        ] {
            let got = NarrowMatmul { transposed }.decompose(&[&[&x], &rest[..]].concat()).unwrap();
            assert!(got[0].allclose(&multiply(transposed, &x, rest).unwrap(), 1e-4, 1e-4));
        }
    }
}
