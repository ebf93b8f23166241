//! Weights in eight bits.

use sintered_core::internal::{InOp, OrPanic, dequantize, expand_scales, formula, narrow_multiply};
use sintered_ir::op::NarrowMatmul;

use crate::{Buffer, DType, Module, PadMode, Tensor};

const BLOCK: usize = NarrowMatmul::BLOCK;
/// How many weights are converted at a time, which bounds the memory that it takes.
const PIECE: usize = 1 << 19;

/// A fixed matrix in 8.5 bits a weight: a signed byte each, and an `f32` scale for every 64 weights of a row.
///
/// A weight is off by at most 1/254 of the largest in its block. Activations stay `f32`, and gradients pass through to
/// them. A clone shares the storage, which is how a table is tied to a head. Its state is `bytes` and `scales`.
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
    /// Two's complement.
    bytes: Buffer,
    scales: Buffer,
}

impl QuantizedWeight {
    /// Rounds `weight`.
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
        let height = PIECE.div_ceil(columns);
        for (index, piece) in weight.detach().split(height, 0).iter().enumerate() {
            let piece = piece.cast(DType::F32);
            let padded = piece.pad([0, blocks * BLOCK - columns], PadMode::Constant(0.0));
            let scale = padded.unflatten(1, [blocks, BLOCK]).abs().max_axis(2) / 127.0;
            let start = Tensor::new((index * height) as i64).to(weight.device());
            bytes.set_slice(0, &start, &round.apply(&[&piece, &expand_scales(&scale, columns)]));
            scales.set_slice(0, &start, &scale);
        }
        Self { bytes, scales }
    }

    /// The rows and columns.
    pub fn shape(&self) -> Vec<usize> {
        self.bytes.shape()
    }

    /// The rounded weights, as `f32`.
    pub fn dequantize(&self) -> Tensor {
        dequantize(&self.bytes.tensor(), &self.scales())
    }

    /// The rows that the integers `ids` name, as `f32`: `[..]` gives `[.., columns]`.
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

    /// `Module::cast` may have converted them.
    fn scales(&self) -> Tensor {
        self.scales.tensor().cast(DType::F32)
    }
}
