//! One layer of a transformer's encoder or decoder.

use super::{AttentionMask, KvCache, MultiheadAttention, TransformerConfig};
use crate::nn::{Dropout, Layer, LayerNorm, Linear};
use crate::{Module, Tensor};

/// What encoder and decoder layers both have: the feed-forward network, and the residual connection around a sublayer.
#[derive(Debug, Module)]
struct SharedParts {
    linear1: Linear,
    linear2: Linear,
    dropout: Dropout,
    #[module(skip)]
    activation: fn(&Tensor) -> Tensor,
    norm_first: bool,
}

impl SharedParts {
    fn new(config: &TransformerConfig) -> Self {
        let ([linear1, linear2], dropout) = (config.linears(), Dropout::new(config.dropout));
        Self { linear1, linear2, dropout, activation: config.activation, norm_first: config.norm_first }
    }

    /// A pre-norm layer normalises the input of each sublayer.
    #[track_caller]
    fn sublayer_input(&self, norm: &LayerNorm, x: &Tensor) -> Tensor {
        if self.norm_first { norm.forward(x) } else { x.clone() }
    }

    /// Adds a sublayer's `result` to its input `x`. A post-norm layer normalises the sum.
    #[track_caller]
    fn add_residual(&self, norm: &LayerNorm, x: &Tensor, result: &Tensor) -> Tensor {
        let sum = x + self.dropout.forward(result);
        if self.norm_first { sum } else { norm.forward(&sum) }
    }

    #[track_caller]
    fn self_attend(
        &self,
        attention: &MultiheadAttention,
        norm: &LayerNorm,
        x: &Tensor,
        inputs: SelfAttentionInputs<'_>,
    ) -> Tensor {
        let input = self.sublayer_input(norm, x);
        let result = match inputs.cache {
            Some((cache, layer)) => attention.forward_cached(&input, cache, layer, inputs.mask),
            None => attention.forward_masked(&input, inputs.mask),
        };
        self.add_residual(norm, x, &result)
    }

    #[track_caller]
    fn feed_forward(&self, norm: &LayerNorm, x: &Tensor) -> Tensor {
        let hidden = (self.activation)(&self.linear1.forward(&self.sublayer_input(norm, x)));
        self.add_residual(norm, x, &self.linear2.forward(&self.dropout.forward(&hidden)))
    }
}

/// What a layer's self-attention needs besides the tokens.
#[derive(Clone, Copy)]
pub(super) struct SelfAttentionInputs<'a> {
    pub mask: &'a AttentionMask,
    /// The KV cache, with the layer's index in it.
    pub cache: Option<(&'a KvCache, usize)>,
}

/// Self-attention and then a feed-forward network, over `[batch, length, width]`. With a causal mask, it is a GPT
/// block.
///
/// Its parts have PyTorch's names: `self_attn`, `linear1`, `linear2`, `norm1` and `norm2`.
#[derive(Debug, Module)]
pub struct TransformerEncoderLayer {
    self_attn: MultiheadAttention,
    #[module(flatten)]
    shared: SharedParts,
    norm1: LayerNorm,
    norm2: LayerNorm,
}

impl TransformerEncoderLayer {
    /// A layer with these settings.
    pub fn new(config: &TransformerConfig) -> Self {
        Self {
            self_attn: config.self_attention(),
            shared: SharedParts::new(config),
            norm1: config.norm(),
            norm2: config.norm(),
        }
    }

    /// The self-attention.
    pub fn self_attn(&self) -> &MultiheadAttention {
        &self.self_attn
    }

    /// As `forward`, with a mask.
    #[track_caller]
    pub fn forward_masked(&self, x: &Tensor, mask: &AttentionMask) -> Tensor {
        self.run(x, SelfAttentionInputs { mask, cache: None })
    }

    /// The layer's output for the next tokens. See [`MultiheadAttention::forward_cached`].
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor, cache: &KvCache, layer: usize, mask: &AttentionMask) -> Tensor {
        self.run(x, SelfAttentionInputs { mask, cache: Some((cache, layer)) })
    }

    #[track_caller]
    fn run(&self, x: &Tensor, inputs: SelfAttentionInputs<'_>) -> Tensor {
        self.shared.feed_forward(&self.norm2, &self.shared.self_attend(&self.self_attn, &self.norm1, x, inputs))
    }
}

impl Layer for TransformerEncoderLayer {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_masked(x, &AttentionMask::none())
    }
}

/// Self-attention, cross-attention to an encoder's output, and then a feed-forward network.
///
/// Its parts have PyTorch's names: `self_attn`, `multihead_attn`, `linear1`, `linear2`, and `norm1` to `norm3`.
#[derive(Debug, Module)]
pub struct TransformerDecoderLayer {
    self_attn: MultiheadAttention,
    multihead_attn: MultiheadAttention,
    #[module(flatten)]
    shared: SharedParts,
    norm1: LayerNorm,
    norm2: LayerNorm,
    norm3: LayerNorm,
}

impl TransformerDecoderLayer {
    /// A layer with these settings.
    pub fn new(config: &TransformerConfig) -> Self {
        let (self_attn, multihead_attn) = (config.self_attention(), config.cross_attention());
        let [norm1, norm2, norm3] = [(); 3].map(|()| config.norm());
        Self { self_attn, multihead_attn, shared: SharedParts::new(config), norm1, norm2, norm3 }
    }

    /// The self-attention.
    pub fn self_attn(&self) -> &MultiheadAttention {
        &self.self_attn
    }

    /// The cross-attention to the encoder's output.
    pub fn cross_attn(&self) -> &MultiheadAttention {
        &self.multihead_attn
    }

    /// The output for `x`, `[batch, length, width]`, given the encoder's output `memory`. `mask`, which is usually
    /// [causal](AttentionMask::causal), hides positions of `x`, and `memory_mask` those of `memory`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, memory: &Tensor, mask: &AttentionMask, memory_mask: &AttentionMask) -> Tensor {
        self.run(
            x,
            &self.multihead_attn.project_memory(memory, memory),
            SelfAttentionInputs { mask, cache: None },
            memory_mask,
        )
    }

    /// `memory` is the keys and values of the encoder's output.
    #[track_caller]
    pub(super) fn run(
        &self,
        x: &Tensor,
        memory: &[Tensor; 2],
        inputs: SelfAttentionInputs<'_>,
        memory_mask: &AttentionMask,
    ) -> Tensor {
        let x = self.shared.self_attend(&self.self_attn, &self.norm1, x, inputs);
        let attended =
            self.multihead_attn.attend_to_memory(&self.shared.sublayer_input(&self.norm2, &x), memory, memory_mask);
        self.shared.feed_forward(&self.norm3, &self.shared.add_residual(&self.norm2, &x, &attended))
    }
}
