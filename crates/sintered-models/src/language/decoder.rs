//! What a decoder-only transformer has to implement, so that the rest of this module can run it and generate with it.

use sintered::Result;
use sintered::prelude::*;

use super::generation_config::GenerationConfig;
use crate::config::Config;
use crate::keys;
use crate::layers::with_key_mask;

/// The parts of a language model that depend on its architecture. Users cannot name this trait, which seals
/// [`LanguageModel`](super::LanguageModel).
pub trait Decoder: Send + Sync {
    /// The normalised output of the last layer.
    #[track_caller]
    fn decode(&self, ids: &Tensor, context: &AttentionContext<'_>) -> Tensor;

    /// The layer that turns that output into logits.
    fn head(&self) -> &Linear;

    fn info(&self) -> &DecoderInfo;

    /// The dtype and device of the activations.
    fn dtype_and_device(&self) -> (DType, Device);
}

/// A model's sizes and settings.
#[derive(Clone, Debug)]
pub struct DecoderInfo {
    pub(super) vocab: usize,
    pub(super) max_len: usize,
    pub(super) layers: usize,
    pub(super) kv_heads: usize,
    pub(super) head_width: usize,
    pub(super) generation_config: GenerationConfig,
    pub(super) config: Config,
}

/// The positions of the tokens of one forward pass, and what they can attend to.
#[derive(Debug)]
pub struct AttentionContext<'a> {
    /// `[1, length]` or `[batch, length]`.
    pub(super) positions: Tensor,
    /// `[batch, keys]`, and false for padding. With a cache, it spans the cache's capacity.
    pub(super) key_mask: Option<Tensor>,
    pub(super) cache: Option<&'a KvCache>,
}

impl AttentionContext<'_> {
    /// Causal attention in one layer, over `[batch, heads, length, head_width]`.
    #[track_caller]
    pub(super) fn attend(&self, layer: usize, [q, k, v]: [Tensor; 3], options: AttentionOptions) -> Tensor {
        let options = with_key_mask(options, self.key_mask.as_ref());
        match self.cache {
            Some(cache) => cache.attend(layer, &q, &k, &v, options),
            None => q.scaled_dot_product_attention(&k, &v, options.grouped_keys(true).causal()),
        }
    }
}

/// Checks that `config` is that of a model of this type with full causal attention in every layer.
pub(super) fn check_decoder(config: &Config, model_type: &str) -> Result<()> {
    config.check_model_type(model_type)?;
    config.check_keys(&keys::LANGUAGE_MODEL)?;
    config.allow_only("is_causal", true)?;
    if config.is_null("is_causal") {
        return Err(config.error("is_causal", "or rather `null`, which turns causal attention off; take the key out"));
    }
    if let Some(window) = ["sliding_window", "attention_chunk_size"].iter().find(|key| config.value(key).is_some()) {
        return Err(config.error(window, "which is not implemented"));
    }
    let kinds: Vec<String> = config.get("layer_types")?.unwrap_or_default();
    if kinds.iter().any(|kind| kind != "full_attention") {
        return Err(config.error("layer_types", "but only \"full_attention\" is implemented"));
    }
    Ok(())
}
