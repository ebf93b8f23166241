//! Stacks of transformer layers, and the encoder-decoder that joins two.

use super::layers::SelfAttentionInputs;
use super::{AttentionMask, KvCache, TransformerConfig, TransformerDecoderLayer, TransformerEncoderLayer};
use crate::nn::{Layer, LayerNorm};
use crate::{Buffer, Module, Tensor};

macro_rules! stack {
    ($(#[$doc:meta])* $name:ident of $layer:ident) => {
        $(#[$doc])*
        ///
        /// Its parts are `layers` and, after [`final_norm`](Self::final_norm), `norm`. Each layer draws its own
        /// weights.
        #[derive(Debug, Module)]
        pub struct $name {
            layers: Vec<$layer>,
            norm: Option<LayerNorm>,
            #[module(skip)]
            config: TransformerConfig,
        }

        impl $name {
            /// A stack of `layers` layers.
            ///
            /// # Panics
            /// If that is 0.
            #[track_caller]
            #[inline]
            pub fn new(config: &TransformerConfig, layers: usize) -> Self {
                assert!(layers > 0, "{}: the number of layers must be at least 1", stringify!($name));
                Self { layers: (0..layers).map(|_| $layer::new(config)).collect(), norm: None, config: config.clone() }
            }

            /// Adds a layer norm after the last layer, which a pre-norm stack needs.
            #[must_use]
            #[inline]
            pub fn final_norm(self, final_norm: bool) -> Self {
                Self { norm: final_norm.then(|| self.config.norm()), ..self }
            }

            /// The layers, in order.
            #[inline]
            pub fn layers(&self) -> &[$layer] {
                &self.layers
            }

            #[track_caller]
            #[inline]
            fn apply_final_norm(&self, x: Tensor) -> Tensor {
                match &self.norm {
                    Some(norm) => norm.forward(&x),
                    None => x,
                }
            }
        }
    };
}

stack! {
    /// Layers of self-attention over `[batch, length, width]`: an encoder or, with a causal mask, the body of a GPT.
    TransformerEncoder of TransformerEncoderLayer
}

impl TransformerEncoder {
    /// As `forward`, with a mask in every layer.
    #[track_caller]
    pub fn forward_masked(&self, x: &Tensor, mask: &AttentionMask) -> Tensor {
        let mut x = x.clone();
        for layer in &self.layers {
            x = layer.forward_masked(&x, mask);
        }
        self.apply_final_norm(x)
    }

    /// An empty cache for `batch` sequences of up to `capacity` tokens.
    #[track_caller]
    pub fn new_cache(&self, batch: usize, capacity: usize) -> KvCache {
        self.layers[0].self_attn().new_cache(self.layers.len(), batch, capacity)
    }

    /// Runs the new tokens `x` and adds them to the KV cache. The result is what a causal pass over all tokens so far
    /// would give for them. Any tensors in `mask` must span the cache's capacity.
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor, cache: &KvCache, mask: &AttentionMask) -> Tensor {
        let mut x = x.clone();
        for (index, layer) in self.layers.iter().enumerate() {
            x = layer.forward_cached(&x, cache, index, mask);
        }
        cache.advance(x.size(-2));
        self.apply_final_norm(x)
    }
}

impl Layer for TransformerEncoder {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_masked(x, &AttentionMask::none())
    }
}

stack! {
    /// Layers that attend to their own input and to an encoder's output.
    TransformerDecoder of TransformerDecoderLayer
}

impl TransformerDecoder {
    /// See [`TransformerDecoderLayer::forward`].
    #[track_caller]
    pub fn forward(&self, x: &Tensor, memory: &Tensor, mask: &AttentionMask, memory_mask: &AttentionMask) -> Tensor {
        let mut x = x.clone();
        for layer in &self.layers {
            x = layer.forward(&x, memory, mask, memory_mask);
        }
        self.apply_final_norm(x)
    }

    /// A cache for up to `capacity` tokens that holds each layer's keys and values of the encoder's output `memory`.
    #[track_caller]
    pub fn new_cache(&self, memory: &Tensor, capacity: usize) -> KvCache {
        let batch = if memory.rank() == 3 { memory.size(0) } else { 1 };
        let mut cache = self.layers[0].self_attn().new_cache(self.layers.len(), batch, capacity);
        for layer in &self.layers {
            cache.memory.push(layer.cross_attn().project_memory(memory, memory).map(Buffer::unsaved));
        }
        cache
    }

    /// Empties a cache of this decoder and gives it another `memory`, so that a compiled step can go on using it.
    #[track_caller]
    pub fn reset_cache(&self, cache: &KvCache, memory: &Tensor) {
        for (layer, buffers) in self.layers.iter().zip(self.cached_memory(cache)) {
            buffers
                .iter()
                .zip(layer.cross_attn().project_memory(memory, memory))
                .for_each(|(buffer, new)| buffer.set(new));
        }
        cache.clear();
    }

    /// Runs the new tokens `x` and adds them to the KV cache. The result is what a causal pass over all tokens so far
    /// would give for them.
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor, cache: &KvCache, memory_mask: &AttentionMask) -> Tensor {
        let (mut x, mask) = (x.clone(), &AttentionMask::causal());
        for (index, (layer, memory)) in self.layers.iter().zip(self.cached_memory(cache)).enumerate() {
            let inputs = SelfAttentionInputs { mask, cache: Some((cache, index)) };
            x = layer.run(&x, &memory.each_ref().map(Buffer::tensor), inputs, memory_mask);
        }
        cache.advance(x.size(-2));
        self.apply_final_norm(x)
    }

    #[track_caller]
    fn cached_memory<'a>(&self, cache: &'a KvCache) -> &'a [[Buffer; 2]] {
        assert!(cache.memory.len() == self.layers.len(), "TransformerDecoder: the cache is not from its `new_cache`");
        &cache.memory
    }
}

/// The encoder-decoder of Vaswani et al., "Attention Is All You Need" (2017).
///
/// Its `encoder` and `decoder` each end in a layer norm. Every matrix starts with Xavier's initialisation.
///
/// ```
/// use sintered::prelude::*;
///
/// let model = Transformer::new(&TransformerConfig::new(16, 2).feedforward(32), 2, 2);
/// let (source, target) = (Tensor::randn([4, 9, 16]), Tensor::randn([4, 6, 16]));
/// assert_eq!(model.forward(&source, &target, None).shape(), [4, 6, 16]);
/// ```
#[derive(Debug, Module)]
pub struct Transformer {
    encoder: TransformerEncoder,
    decoder: TransformerDecoder,
}

impl Transformer {
    /// A model with so many layers in its encoder and in its decoder.
    #[track_caller]
    pub fn new(config: &TransformerConfig, encoder_layers: usize, decoder_layers: usize) -> Self {
        let config = config.clone().xavier();
        Self {
            encoder: TransformerEncoder::new(&config, encoder_layers).final_norm(true),
            decoder: TransformerDecoder::new(&config, decoder_layers).final_norm(true),
        }
    }

    /// The encoder.
    pub fn encoder(&self) -> &TransformerEncoder {
        &self.encoder
    }

    /// The decoder.
    pub fn decoder(&self) -> &TransformerDecoder {
        &self.decoder
    }

    /// Encodes `source` and decodes `target` causally. `source_padding`, `[batch, source length]`, is true where the
    /// source is to be ignored. For other masks, call the two stacks.
    #[track_caller]
    pub fn forward(&self, source: &Tensor, target: &Tensor, source_padding: Option<&Tensor>) -> Tensor {
        let mask =
            source_padding.map_or_else(AttentionMask::none, |padding| AttentionMask::none().key_padding(padding));
        self.decoder.forward(target, &self.encoder.forward_masked(source, &mask), &AttentionMask::causal(), &mask)
    }
}
