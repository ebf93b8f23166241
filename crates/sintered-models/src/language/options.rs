//! The caller's options for text generation.

use sintered::prelude::*;

/// The settings of [`LanguageModel::generate`](super::LanguageModel::generate).
///
/// Whatever is not set here comes from the model's `generation_config.json`, as in `transformers`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GenerateOptions {
    pub(super) max_tokens: Option<usize>,
    pub(super) sampler: Option<Sampler>,
    pub(super) stop_tokens: Option<Vec<u32>>,
    pub(super) ignores_config: bool,
}

impl GenerateOptions {
    /// The model's own settings. If they have no length, up to 256 tokens are added.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens that are added to each prompt, like `max_new_tokens`. The KV cache is made with room for them
    /// all. Generation also ends when the longest text fills the model's context.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens: Some(max_tokens), ..self }
    }

    /// How each token is chosen, in place of the model's own temperature, cut-offs, repetition penalty and beams. The
    /// model's settings can still force or forbid tokens.
    pub fn sampler(self, sampler: Sampler) -> Self {
        Self { sampler: Some(sampler), ..self }
    }

    /// The tokens that end a text, which may be none. They are not part of the result.
    pub fn stop_tokens(self, tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { stop_tokens: Some(tokens.into_iter().collect()), ..self }
    }

    /// Takes nothing from the model's settings but its stop tokens. Without a [sampler](Self::sampler), generation is
    /// then greedy.
    pub fn ignore_generation_config(self) -> Self {
        Self { ignores_config: true, ..self }
    }
}
