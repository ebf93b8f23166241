//! The settings that transformer layers and stacks share, and the sublayers that are built from them.

use super::MultiheadAttention;
use super::attention::xavier;
use crate::Tensor;
use crate::nn::{LayerNorm, Linear, RotaryPositions};

/// The sizes and settings of a transformer's layers. The defaults are PyTorch's.
///
/// ```
/// use sintered::prelude::*;
///
/// let config = TransformerConfig::new(64, 4).feedforward(256).dropout(0.0).activation(Tensor::gelu).norm_first(true);
/// let gpt = TransformerEncoder::new(&config, 2).final_norm(true);
/// assert_eq!(gpt.forward_masked(&Tensor::randn([3, 10, 64]), &AttentionMask::causal()).shape(), [3, 10, 64]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TransformerConfig {
    width: usize,
    heads: usize,
    kv_heads: usize,
    feedforward: usize,
    eps: f64,
    bias: bool,
    rotary: Option<RotaryPositions>,
    /// Whether every matrix gets Xavier's initialisation, as in PyTorch's whole `Transformer`.
    xavier: bool,
    pub(super) dropout: f64,
    pub(super) activation: fn(&Tensor) -> Tensor,
    pub(super) norm_first: bool,
}

impl TransformerConfig {
    /// Post-norm layers with a feed-forward width of 2048, ReLU, biases, and dropout of 0.1.
    ///
    /// # Panics
    /// If `heads` does not divide `width`.
    #[track_caller]
    pub fn new(width: usize, heads: usize) -> Self {
        let divides = width > 0 && width.is_multiple_of(heads);
        assert!(divides, "TransformerConfig: {heads} heads do not divide the width {width}");
        Self {
            width,
            heads,
            kv_heads: heads,
            feedforward: 2048,
            eps: 1e-5,
            bias: true,
            rotary: None,
            xavier: false,
            dropout: 0.1,
            activation: Tensor::relu,
            norm_first: false,
        }
    }

    /// The hidden width of the feed-forward network.
    pub fn feedforward(self, feedforward: usize) -> Self {
        Self { feedforward, ..self }
    }

    /// The feed-forward network's activation, such as [`Tensor::gelu`].
    pub fn activation(self, activation: fn(&Tensor) -> Tensor) -> Self {
        Self { activation, ..self }
    }

    /// The dropout probability of the attention weights, of the hidden features and of each sublayer's output.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[track_caller]
    pub fn dropout(self, p: f64) -> Self {
        assert!((0.0..=1.0).contains(&p), "TransformerConfig: dropout must be between 0 and 1, not {p}");
        Self { dropout: p, ..self }
    }

    /// Pre-norm: `x + sublayer(norm(x))` instead of `norm(x + sublayer(x))`. See Xiong et al., "On Layer Normalization
    /// in the Transformer Architecture" (2020).
    pub fn norm_first(self, norm_first: bool) -> Self {
        Self { norm_first, ..self }
    }

    /// The `eps` of the layer norms.
    ///
    /// # Panics
    /// If it is negative.
    #[track_caller]
    pub fn eps(self, eps: f64) -> Self {
        assert!(eps >= 0.0, "TransformerConfig: eps must not be negative, but is {eps}");
        Self { eps, ..self }
    }

    /// Leaves out every bias, those of the norms too.
    pub fn without_bias(self) -> Self {
        Self { bias: false, ..self }
    }

    /// See [`MultiheadAttention::kv_heads`].
    ///
    /// # Panics
    /// If it does not divide the number of heads.
    #[track_caller]
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        let heads = self.heads;
        assert!(heads.is_multiple_of(kv_heads), "TransformerConfig: {kv_heads} kv_heads do not divide {heads} heads");
        Self { kv_heads, ..self }
    }

    /// Applies rotary position embedding (RoPE) in self-attention.
    ///
    /// # Panics
    /// If `rotary` is not as wide as a head.
    #[track_caller]
    pub fn rotary(self, rotary: RotaryPositions) -> Self {
        let (got, want) = (rotary.width, self.width / self.heads);
        assert!(got == want, "TransformerConfig: the rotary positions have width {got}, but a head has {want}");
        Self { rotary: Some(rotary), ..self }
    }

    pub(super) fn xavier(self) -> Self {
        Self { xavier: true, ..self }
    }

    pub(super) fn cross_attention(&self) -> MultiheadAttention {
        let layer = MultiheadAttention::new(self.width, self.heads).kv_heads(self.kv_heads).dropout(self.dropout);
        let layer = if self.xavier { layer.xavier() } else { layer };
        if self.bias { layer } else { layer.without_bias() }
    }

    pub(super) fn self_attention(&self) -> MultiheadAttention {
        match &self.rotary {
            Some(rotary) => self.cross_attention().rotary(rotary.clone()),
            None => self.cross_attention(),
        }
    }

    /// The two layers of the feed-forward network.
    pub(super) fn linears(&self) -> [Linear; 2] {
        [[self.feedforward, self.width], [self.width, self.feedforward]].map(|shape @ [outputs, inputs]| {
            let layer = Linear::new(inputs, outputs);
            let layer = if self.xavier { layer.with_weight(xavier(shape)) } else { layer };
            if self.bias { layer } else { layer.without_bias() }
        })
    }

    pub(super) fn norm(&self) -> LayerNorm {
        let norm = LayerNorm::new(self.width).eps(self.eps);
        if self.bias { norm } else { norm.without_bias() }
    }
}
