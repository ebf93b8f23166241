//! Positional encodings, which tell a transformer where each token is: learned, sinusoidal and rotary (RoPE).

use sintered_core::internal::formula;

use super::{Embedding, Layer};
use crate::{DType, Module, Param, Tensor};

/// The positions `0..length` for an input `[.., length, width]`.
#[track_caller]
fn default_positions(op: &str, x: &Tensor) -> Tensor {
    assert!(x.rank() >= 2, "{op}: expected shape [.., length, width], not {:?}", x.shape());
    Tensor::arange(x.size(-2)).to(x.device())
}

#[track_caller]
fn check_fit(op: &str, x: &Tensor, positions: &Tensor, width: usize) {
    let fits =
        x.shape().split_last().is_some_and(|(&last, rest)| last == width && positions.spec().expand(rest).is_ok());
    assert!(fits, "{op}: an input of shape {:?} does not fit width {width} and positions {positions:?}", x.shape());
}

/// `position / base^(2i / width)` for each pair `i` of features, on a new last axis.
fn angles(positions: &Tensor, width: usize, base: f64, like: &Tensor) -> Tensor {
    let dtype = if like.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let rates: Vec<f64> = (0..width).step_by(2).map(|feature| base.powf(-(feature as f64) / width as f64)).collect();
    positions.cast(dtype).unsqueeze(-1) * Tensor::from_vec(rates, width.div_ceil(2)).cast(dtype).to(like.device())
}

/// Adds a learned vector to each position of `[.., length, width]`.
///
/// `weight` is `[max_len, width]` and starts standard normal, so PyTorch's `Embedding` of positions loads into it.
#[derive(Debug, Module)]
#[layer_kind]
pub struct LearnedPositions {
    #[module(flatten)]
    table: Embedding,
}

impl LearnedPositions {
    /// A layer for sequences of up to `max_len`.
    #[track_caller]
    pub fn new(max_len: usize, width: usize) -> Self {
        Self { table: Embedding::new(max_len, width) }
    }

    /// The vectors, `[max_len, width]`.
    pub fn weight(&self) -> &Param {
        self.table.weight()
    }

    /// As `forward`, at the integer `positions`, which broadcast to `[.., length]`.
    #[track_caller]
    pub fn forward_at(&self, x: &Tensor, positions: &Tensor) -> Tensor {
        check_fit("LearnedPositions", x, positions, self.weight().shape()[1]);
        x + self.table.forward(positions)
    }
}

impl Layer for LearnedPositions {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let (table, shape) = (self.weight().tensor(), x.shape());
        let fits = matches!(*shape, [.., len, width] if len <= table.size(0) && width == table.size(1));
        assert!(fits, "LearnedPositions: the input {shape:?} does not fit [max_len, width] = {:?}", table.shape());
        x + table.narrow(0, 0, x.size(-2))
    }
}

/// Adds a fixed sinusoidal encoding to each position `p` of `[.., length, width]`, at any length.
///
/// Feature `2i` gets `sin(p / 10000^(2i / width))`, and feature `2i + 1` gets the cosine. See Vaswani et al.,
/// "Attention Is All You Need" (2017).
#[derive(Debug, Module)]
#[layer_kind]
pub struct SinusoidalPositions {
    width: usize,
}

impl SinusoidalPositions {
    /// A layer for `width` features.
    pub fn new(width: usize) -> Self {
        Self { width }
    }

    /// As `forward`, at `positions`, which broadcast to `[.., length]`.
    #[track_caller]
    pub fn forward_at(&self, x: &Tensor, positions: &Tensor) -> Tensor {
        check_fit("SinusoidalPositions", x, positions, self.width);
        let angles = angles(positions, self.width, 10_000.0, x);
        let waves = Tensor::stack(&[angles.sin(), angles.cos()], -1).flatten_from(-2);
        x + waves.narrow(-1, 0, self.width).cast(x.dtype())
    }
}

impl Layer for SinusoidalPositions {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_at(x, &default_positions("SinusoidalPositions", x))
    }
}

/// Rotary position embedding (RoPE). It rotates pairs of features of queries or keys `[.., length, width]` by angles
/// that grow with their position. The dot product of a query and a key then depends only on how far apart they are.
///
/// Pair `i` is rotated by `position / base^(2i / width)`. It is features `i` and `i + width / 2`, as in Hugging Face's
/// Llama, unless the layer is [`interleaved`](Self::interleaved).
///
/// See Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding" (2021).
#[derive(Clone, Debug, Module)]
#[layer_kind]
pub struct RotaryPositions {
    pub(super) width: usize,
    base: f64,
    interleaved: bool,
}

impl RotaryPositions {
    /// A layer for heads of `width` features, with a base of 10,000.
    ///
    /// # Panics
    /// If `width` is odd.
    #[track_caller]
    pub fn new(width: usize) -> Self {
        assert!(width.is_multiple_of(2), "RotaryPositions: the width must be even, not {width}");
        Self { width, base: 10_000.0, interleaved: false }
    }

    /// The base of the wavelengths, which Hugging Face calls `rope_theta`.
    ///
    /// # Panics
    /// If it is not positive.
    #[must_use]
    #[track_caller]
    pub fn base(self, base: f64) -> Self {
        assert!(base > 0.0, "RotaryPositions: the base must be positive, not {base}");
        Self { base, ..self }
    }

    /// Pairs features `2i` and `2i + 1`, as GPT-J does.
    #[must_use]
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// As `forward`, at `positions`, which broadcast to `[.., length]`.
    #[track_caller]
    pub fn forward_at(&self, x: &Tensor, positions: &Tensor) -> Tensor {
        check_fit("RotaryPositions", x, positions, self.width);
        let (angles, pairs) = (angles(positions, self.width, self.base, x), self.width / 2);
        let (sizes, axis) = if self.interleaved { ([pairs, 2], -1) } else { ([2, pairs], -2) };
        let parts = x.unflatten(-1, sizes).unbind(axis);
        let rotate = formula!("rotary", |a, b, cos, sin| => {
            let [x, y] = [a, b].map(|part| part.cast(cos.dtype()));
            [x * cos - y * sin, x * sin + y * cos].map(|part| part.cast(a.dtype()))
        });
        Tensor::stack(&rotate.apply_all(&[&parts[0], &parts[1], &angles.cos(), &angles.sin()]), axis).flatten_from(-2)
    }
}

impl Layer for RotaryPositions {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_at(x, &default_positions("RotaryPositions", x))
    }
}
