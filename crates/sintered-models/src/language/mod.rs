//! Models that predict the next token, and all that they share.

mod any;
mod constraints;
mod defaults;
mod ends;
mod generation;
mod gpt2;
mod llama;
mod options;
mod rotary;
mod stop_strings;
mod ties;

pub use any::CausalLm;
use ends::Outline;
pub use generation::Generation;
pub use gpt2::Gpt2;
pub use llama::Llama;
pub use options::GenerateOptions;
use sintered::Result;
use sintered::prelude::*;

use crate::config::Config;
use crate::layers::seeing;
use crate::{Pretrained, Tokens, keys};

/// The label of a token that [`LanguageModel::loss`] leaves out.
pub const IGNORED_LABEL: i64 = -100;

/// Checks that this is the config of a model of this type, in which each token sees all those before it and no other.
fn check_decoder(config: &Config, model_type: &str) -> Result<()> {
    config.of_type(model_type)?;
    config.check(&keys::LANGUAGE_MODEL)?;
    config.only("is_causal", true)?;
    if config.is_null("is_causal") {
        return Err(config.fault("is_causal", "or rather `null`, which turns causal attention off; take the key out"));
    }
    if let Some(window) = ["sliding_window", "attention_chunk_size"].iter().find(|key| config.value(key).is_some()) {
        return Err(config.fault(window, "which is not implemented"));
    }
    let kinds: Vec<String> = config.get("layer_types")?.unwrap_or_default();
    if kinds.iter().any(|kind| kind != "full_attention") {
        return Err(config.fault("layer_types", "but only \"full_attention\" is implemented"));
    }
    Ok(())
}

/// Where the tokens of one pass stand, and what they can see.
#[derive(Debug)]
pub struct Context<'a> {
    /// `[1, length]` or `[batch, length]`.
    positions: Tensor,
    /// `[batch, keys]`: false for padding. With a cache it spans the capacity.
    present: Option<Tensor>,
    cache: Option<&'a KvCache>,
}

impl Context<'_> {
    /// Causal attention in one layer, over `[batch, heads, length, head_width]`.
    #[track_caller]
    fn attend(&self, layer: usize, [q, k, v]: [Tensor; 3], options: AttentionOptions) -> Tensor {
        let options = seeing(options, self.present.as_ref());
        match self.cache {
            Some(cache) => cache.attend(layer, &q, &k, &v, options),
            None => q.scaled_dot_product_attention(&k, &v, options.grouped_keys(true).causal()),
        }
    }
}

/// What is particular to one language model. Being out of reach, it seals [`LanguageModel`].
pub trait Decoder: Send + Sync {
    /// The normalised output of the last layer.
    #[track_caller]
    fn decode(&self, ids: &Tensor, context: &Context<'_>) -> Tensor;

    /// The layer that turns that into logits.
    fn head(&self) -> &Linear;

    fn outline(&self) -> &Outline;

    /// The dtype and device of the activations.
    fn activations(&self) -> (DType, Device);
}

/// A model that predicts each next token from those before it.
pub trait LanguageModel: Pretrained + Decoder {
    /// The logits of the token after each of `tokens`: `[batch, length]` gives `[batch, length, vocab]`.
    ///
    /// Padding may be on either side. It takes no position, so each text gets the logits that it would get alone.
    ///
    /// # Panics
    /// If there are more tokens than [`max_len`](Self::max_len), or an id is outside the vocabulary.
    #[track_caller]
    fn forward(&self, tokens: impl Into<Tokens>) -> Tensor {
        self.head().forward(&self.hidden(tokens))
    }

    /// What the head reads in [`forward`](Self::forward): `[batch, length, width]`.
    #[track_caller]
    fn hidden(&self, tokens: impl Into<Tokens>) -> Tensor {
        let tokens = tokens.into();
        let (len, present) = (tokens.checked_len(self.max_len()), tokens.present());
        let positions = match &present {
            Some(present) => (present.cast(DType::I64).cumsum(1) - 1).clamp_min(0),
            None => Tensor::arange(len).to(tokens.ids.device()).unsqueeze(0),
        };
        self.decode(&tokens.ids, &Context { positions, present, cache: None })
    }

    /// The mean cross-entropy of each of `labels` given the tokens before it.
    ///
    /// As in `transformers`, `labels` are the ids themselves, with [`IGNORED_LABEL`] where a token is not to be learned.
    /// Padding is left out in any case.
    #[track_caller]
    fn loss(&self, tokens: impl Into<Tokens>, labels: &Tensor) -> Tensor {
        let tokens = tokens.into();
        let (shape, pairs) = (tokens.ids.shape(), tokens.checked_len(self.max_len()) - 1);
        assert!(labels.shape() == shape, "loss: the labels {labels:?} do not have the shape of the ids, {shape:?}");
        let mut next = labels.narrow(1, 1, pairs);
        if let Some(present) = tokens.present() {
            next = present.narrow(1, 0, pairs).logical_and(present.narrow(1, 1, pairs)).where_cond(next, IGNORED_LABEL);
        }
        let logits = self.head().forward(&self.hidden(&tokens).narrow(1, 0, pairs).flatten_axes(0, 1));
        CrossEntropyLoss::new().ignore_index(IGNORED_LABEL).forward(&logits, &next.flatten())
    }

    /// An empty cache with room for `capacity` tokens of each of `batch` texts.
    ///
    /// # Panics
    /// If `capacity` is above [`max_len`](Self::max_len).
    #[track_caller]
    fn new_cache(&self, batch: usize, capacity: usize) -> KvCache {
        let limit = self.max_len();
        assert!(capacity <= limit, "new_cache: the capacity is {capacity}, but the model takes up to {limit} tokens");
        generation::new_cache(self, batch, capacity).unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`forward`](Self::forward), for the tokens that follow those in `cache`, which takes them in. This serves
    /// decoding loops of your own, such as a beam search.
    #[track_caller]
    fn forward_cached(&self, ids: &Tensor, cache: &KvCache) -> Tensor {
        Tokens::from(ids).checked_len(cache.capacity());
        self.head().forward(&generation::extend(self, ids, cache, None))
    }

    /// Starts to continue each of `prompts`. The result is an iterator that computes one token of each for every step.
    ///
    /// Dropout is off, and no gradient is recorded.
    ///
    /// # Errors
    /// If there is no prompt, or one is empty, leaves no room within [`max_len`](Self::max_len), or has an id outside
    /// the vocabulary; or if a setting of the model that `options` leave in force is wrong or not implemented.
    ///
    /// # Panics
    /// The iterator does, if a text's logits hold NaN or forbid every token.
    fn generate(&self, prompts: &[impl AsRef<[u32]>], options: &GenerateOptions) -> Result<Generation<'_>> {
        Generation::new(self, &prompts.iter().map(AsRef::as_ref).collect::<Vec<_>>(), options)
    }

    /// The most tokens that a text may have, prompt and continuation together.
    fn max_len(&self) -> usize {
        self.outline().max_len
    }

    /// How many different tokens there are.
    fn vocab_size(&self) -> usize {
        self.outline().vocab
    }
}
