//! One layer of a transformer's encoder or decoder.

use super::{AttentionMask, KvCache, MultiheadAttention, TransformerConfig};
use crate::nn::{Dropout, Layer, LayerNorm, Linear};
use crate::{Module, Tensor};

/// What both kinds of layer have: the feed-forward part, and the way that parts are joined.
#[derive(Debug, Module)]
struct Frame {
    linear1: Linear,
    linear2: Linear,
    dropout: Dropout,
    #[module(skip)]
    activation: fn(&Tensor) -> Tensor,
    norm_first: bool,
}

impl Frame {
    fn new(config: &TransformerConfig) -> Self {
        let ([linear1, linear2], dropout) = (config.linears(), Dropout::new(config.dropout));
        Self { linear1, linear2, dropout, activation: config.activation, norm_first: config.norm_first }
    }

    /// What a part reads of `x`.
    #[track_caller]
    fn before(&self, norm: &LayerNorm, x: &Tensor) -> Tensor {
        if self.norm_first { norm.forward(x) } else { x.clone() }
    }

    /// `x` with a part's result added.
    #[track_caller]
    fn after(&self, norm: &LayerNorm, x: &Tensor, result: &Tensor) -> Tensor {
        let sum = x + self.dropout.forward(result);
        if self.norm_first { sum } else { norm.forward(&sum) }
    }

    #[track_caller]
    fn attend(&self, attention: &MultiheadAttention, norm: &LayerNorm, x: &Tensor, context: Context<'_>) -> Tensor {
        let input = self.before(norm, x);
        let result = match context.cache {
            Some((cache, layer)) => attention.forward_cached(&input, cache, layer, context.mask),
            None => attention.forward_masked(&input, context.mask),
        };
        self.after(norm, x, &result)
    }

    #[track_caller]
    fn feed_forward(&self, norm: &LayerNorm, x: &Tensor) -> Tensor {
        let hidden = (self.activation)(&self.linear1.forward(&self.before(norm, x)));
        self.after(norm, x, &self.linear2.forward(&self.dropout.forward(&hidden)))
    }
}

/// What a layer's self-attention sees.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub mask: &'a AttentionMask,
    /// With the layer's index in it.
    pub cache: Option<(&'a KvCache, usize)>,
}

/// Self-attention and then a feed-forward part, over `[batch, length, width]`. With a causal mask it is a GPT's block.
///
/// Its parts have PyTorch's names: `self_attn`, `linear1`, `linear2`, `norm1` and `norm2`.
#[derive(Debug, Module)]
pub struct TransformerEncoderLayer {
    self_attn: MultiheadAttention,
    #[module(flatten)]
    frame: Frame,
    norm1: LayerNorm,
    norm2: LayerNorm,
}

impl TransformerEncoderLayer {
    /// A layer with these settings.
    pub fn new(config: &TransformerConfig) -> Self {
        Self {
            self_attn: config.self_attention(),
            frame: Frame::new(config),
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
        self.run(x, Context { mask, cache: None })
    }

    /// The layer's output for the next tokens. See [`MultiheadAttention::forward_cached`].
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor, cache: &KvCache, layer: usize, mask: &AttentionMask) -> Tensor {
        self.run(x, Context { mask, cache: Some((cache, layer)) })
    }

    #[track_caller]
    fn run(&self, x: &Tensor, context: Context<'_>) -> Tensor {
        self.frame.feed_forward(&self.norm2, &self.frame.attend(&self.self_attn, &self.norm1, x, context))
    }
}

impl Layer for TransformerEncoderLayer {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_masked(x, &AttentionMask::none())
    }
}

/// Self-attention, attention to an encoder's output, and then a feed-forward part.
///
/// Its parts have PyTorch's names: `self_attn`, `multihead_attn`, `linear1`, `linear2`, and `norm1` to `norm3`.
#[derive(Debug, Module)]
pub struct TransformerDecoderLayer {
    self_attn: MultiheadAttention,
    multihead_attn: MultiheadAttention,
    #[module(flatten)]
    frame: Frame,
    norm1: LayerNorm,
    norm2: LayerNorm,
    norm3: LayerNorm,
}

impl TransformerDecoderLayer {
    /// A layer with these settings.
    pub fn new(config: &TransformerConfig) -> Self {
        let (self_attn, multihead_attn) = (config.self_attention(), config.cross_attention());
        let [norm1, norm2, norm3] = [(); 3].map(|()| config.norm());
        Self { self_attn, multihead_attn, frame: Frame::new(config), norm1, norm2, norm3 }
    }

    /// The self-attention.
    pub fn self_attn(&self) -> &MultiheadAttention {
        &self.self_attn
    }

    /// The attention to the encoder's output.
    pub fn cross_attn(&self) -> &MultiheadAttention {
        &self.multihead_attn
    }

    /// The output for `x`, `[batch, length, width]`, given the encoder's output `memory`. `mask`, which is usually
    /// [causal](AttentionMask::causal), hides positions of `x`, and `memory_mask` those of `memory`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, memory: &Tensor, mask: &AttentionMask, memory_mask: &AttentionMask) -> Tensor {
        self.run(x, &self.multihead_attn.remember(memory, memory), Context { mask, cache: None }, memory_mask)
    }

    /// `memory` is the keys and values of the encoder's output.
    #[track_caller]
    pub(super) fn run(
        &self,
        x: &Tensor,
        memory: &[Tensor; 2],
        context: Context<'_>,
        memory_mask: &AttentionMask,
    ) -> Tensor {
        let x = self.frame.attend(&self.self_attn, &self.norm1, x, context);
        let recalled = self.multihead_attn.forward_remembered(&self.frame.before(&self.norm2, &x), memory, memory_mask);
        self.frame.feed_forward(&self.norm3, &self.frame.after(&self.norm2, &x, &recalled))
    }
}
