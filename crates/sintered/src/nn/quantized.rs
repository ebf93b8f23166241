//! 8-bit weight-only quantisation.

use sintered_core::internal::{InOp, OrPanic, dequantize, expand_scales, formula, narrow_multiply};
use sintered_ir::op::NarrowMatmul;

use crate::{Buffer, DType, Module, PadMode, Tensor};

const BLOCK: usize = NarrowMatmul::BLOCK;
/// How many weights are quantised at a time, which limits the temporary memory.
const CHUNK_ELEMENTS: usize = 1 << 19;

/// A matrix that is quantised to 8 bits, symmetrically and in blocks. It is not trained.
///
/// Each weight is a signed byte, and every 64 weights of a row share an `f32` scale, which makes 8.5 bits a weight. The
/// error of a weight is at most 1/254 of the largest in its block. Activations stay `f32`, and gradients flow to them.
///
/// A clone shares the storage, which is how an embedding is tied to an output layer. Its state is `bytes` and `scales`.
///
/// ```
/// use sintered::prelude::*;
///
/// let (layer, x) = (Linear::new(256, 8), Tensor::randn([3, 256]));
/// let exact = layer.forward(&x);
/// let weight = QuantizedWeight::new(&layer.weight().tensor());
/// assert!((layer.with_quantized_weight(weight).forward(&x) - exact).abs().max().item() < 0.02);
/// ```
#[derive(Clone, Debug, Module)]
pub struct QuantizedWeight {
    /// Signed bytes, stored as `u8` in two's complement.
    bytes: Buffer,
    scales: Buffer,
}

impl QuantizedWeight {
    /// Quantises `weight`, rounding each element to the nearest step.
    ///
    /// # Panics
    /// If it is not a matrix of floats with at least one element.
    #[track_caller]
    pub fn new(weight: &Tensor) -> Self {
        let fits = weight.rank() == 2 && weight.numel() > 0 && weight.dtype().is_float();
        assert!(fits, "QuantizedWeight: expected a matrix of floats, not {weight:?}");
        let (rows, columns) = (weight.size(0), weight.size(1));
        let blocks = columns.div_ceil(BLOCK);
        let zeros = |zero: Tensor, columns| Buffer::new(zero.to(weight.device()).expand([rows, columns]).contiguous());
        let (bytes, scales) = (zeros(Tensor::new(0u8), columns), zeros(Tensor::new(0f32), blocks));
        let round = formula!("quantize", |weight, scale| {
            let steps = scale.gt(0.0).select((weight / scale).round(), 0.0);
            steps.lt(0.0).select(steps + 256.0, steps).cast(DType::U8)
        });
        let chunk_rows = CHUNK_ELEMENTS.div_ceil(columns);
        for (index, chunk) in weight.detach().split(chunk_rows, 0).iter().enumerate() {
            let chunk = chunk.cast(DType::F32);
            let padded = chunk.pad([0, blocks * BLOCK - columns], PadMode::Constant(0.0));
            let scale = padded.unflatten(1, [blocks, BLOCK]).abs().max_axis(2) / 127.0;
            let start = Tensor::new((index * chunk_rows) as i64).to(weight.device());
            bytes.set_slice(0, &start, &round.apply(&[&chunk, &expand_scales(&scale, columns)]));
            scales.set_slice(0, &start, &scale);
        }
        Self { bytes, scales }
    }

    /// The rows and columns.
    pub fn shape(&self) -> Vec<usize> {
        self.bytes.shape()
    }

    /// The quantised weights, converted back to `f32`.
    pub fn dequantize(&self) -> Tensor {
        dequantize(&self.bytes.tensor(), &self.scales())
    }

    /// Looks up the rows with the integer `ids`, as `f32`: `[..]` gives `[.., columns]`.
    ///
    /// # Panics
    /// If there is no such row.
    #[track_caller]
    pub fn embedding(&self, ids: &Tensor) -> Tensor {
        let (list, bytes) = (ids.flatten(), self.bytes.tensor());
        let rows = dequantize(&bytes.embedding(&list, None), &self.scales().embedding(&list, None));
        rows.reshape([ids.shape(), &[bytes.size(1)]].concat())
    }

    /// `x·selfᵀ + bias`.
    #[track_caller]
    pub(super) fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Tensor {
        let (bytes, scales) = (self.bytes.tensor(), self.scales());
        let Some((&inputs, leading)) = x.shape().split_last().filter(|(inputs, _)| **inputs == bytes.size(1)) else {
            panic!("linear: the weight {:?} does not fit the input {:?}", bytes.shape(), x.shape());
        };
        let (rows, bias) = (x.reshape([leading.iter().product(), inputs]), bias.map(|bias| bias.cast(DType::F32)));
        let y = narrow_multiply(true, &rows, &bytes, Some(&scales), bias.as_ref());
        y.in_op("linear").or_panic().reshape([leading, &[bytes.size(0)]].concat())
    }

    /// The scales as `f32`, even if `Module::cast` has converted them.
    fn scales(&self) -> Tensor {
        self.scales.tensor().cast(DType::F32)
    }
}
