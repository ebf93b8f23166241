//! Causal language models, which predict the next token, and text generation with them.

mod auto;
mod decoder;
mod embeddings;
mod generation;
mod generation_config;
mod gpt2;
mod llama;
mod logits_processors;
mod options;
mod rotary;
mod stop_strings;
mod ties;

pub use auto::CausalLm;
use decoder::{AttentionContext, Decoder};
pub use generation::Generation;
pub use gpt2::Gpt2;
pub use llama::Llama;
pub use options::GenerateOptions;
use sintered::Result;
use sintered::prelude::*;

use crate::{Pretrained, Tokens};

/// The label of a token that [`LanguageModel::loss`] leaves out.
pub const IGNORED_LABEL: i64 = -100;

/// A model that predicts each next token from those before it.
pub trait LanguageModel: Pretrained + Decoder {
    /// The logits of the token after each of `tokens`: `[batch, length]` gives `[batch, length, vocab]`.
    ///
    /// Padding may be on either side. It is skipped when positions are counted, so each text gets the logits that it
    /// would get alone.
    ///
    /// # Panics
    /// If there are more tokens than [`max_len`](Self::max_len), or an id is outside the vocabulary.
    #[track_caller]
    fn forward(&self, tokens: impl Into<Tokens>) -> Tensor {
        self.head().forward(&self.hidden(tokens))
    }

    /// The last hidden states, `[batch, length, width]`, from which [`forward`](Self::forward) computes the logits.
    #[track_caller]
    fn hidden(&self, tokens: impl Into<Tokens>) -> Tensor {
        let tokens = tokens.into();
        let (len, key_mask) = (tokens.checked_len(self.max_len()), tokens.bool_mask());
        let positions = match &key_mask {
            Some(key_mask) => (key_mask.cast(DType::I64).cumsum(1) - 1).clamp_min(0),
            None => Tensor::arange(len).to(tokens.ids.device()).unsqueeze(0),
        };
        self.decode(&tokens.ids, &AttentionContext { positions, key_mask, cache: None })
    }

    /// The mean cross-entropy of each of `labels` given the tokens before it.
    ///
    /// As in `transformers`, `labels` are the ids themselves, with [`IGNORED_LABEL`] where a token is not to be
    /// learned. Padding is left out in any case.
    #[track_caller]
    fn loss(&self, tokens: impl Into<Tokens>, labels: &Tensor) -> Tensor {
        let tokens = tokens.into();
        let (shape, pairs) = (tokens.ids.shape(), tokens.checked_len(self.max_len()) - 1);
        assert!(labels.shape() == shape, "loss: the labels {labels:?} do not have the shape of the ids, {shape:?}");
        let mut next = labels.narrow(1, 1, pairs);
        if let Some(key_mask) = tokens.bool_mask() {
            next =
                key_mask.narrow(1, 0, pairs).logical_and(key_mask.narrow(1, 1, pairs)).where_cond(next, IGNORED_LABEL);
        }
        let logits = self.head().forward(&self.hidden(&tokens).narrow(1, 0, pairs).flatten_axes(0, 1));
        CrossEntropyLoss::new().ignore_index(IGNORED_LABEL).forward(&logits, &next.flatten())
    }

    /// An empty KV cache with room for `capacity` tokens of each of `batch` texts.
    ///
    /// # Panics
    /// If `capacity` is above [`max_len`](Self::max_len).
    #[track_caller]
    fn new_cache(&self, batch: usize, capacity: usize) -> KvCache {
        let limit = self.max_len();
        assert!(capacity <= limit, "new_cache: the capacity is {capacity}, but the model takes up to {limit} tokens");
        generation::new_cache(self, batch, capacity).unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`forward`](Self::forward), for the tokens that follow those in the KV cache, to which they are added. Use it
    /// for a decoding loop of your own, such as a beam search.
    #[track_caller]
    fn forward_cached(&self, ids: &Tensor, cache: &KvCache) -> Tensor {
        Tokens::from(ids).checked_len(cache.capacity());
        self.head().forward(&generation::extend(self, ids, cache, None))
    }

    /// Generates a continuation of each of `prompts`. The result is an iterator, which computes one token of each at
    /// every step.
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
        self.info().max_len
    }

    /// The size of the vocabulary.
    fn vocab_size(&self) -> usize {
        self.info().vocab
    }
}
