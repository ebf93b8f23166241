//! Text generation for a batch of prompts, one token at a time.
//!
//! Prompts are padded on the left, so that all end at the same position in the KV cache. The *prefill*, which runs the
//! model on the prompts, is eager, since their lengths vary. One compiled step then serves every later token.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use sintered::prelude::*;
use sintered::{Error, Result};

use super::GenerateOptions;
use super::decoder::{AttentionContext, Decoder};
use super::generation_config::{DEFAULT_MAX_TOKENS, GenerationSettings};
use super::logits_processors::TextSoFar;

/// How many tokens of the prompts are run at once, which limits the memory of the activations.
const PREFILL_TOKENS: usize = 1024;

/// Which positions of a KV cache hold padding.
pub(super) struct LeftPadding {
    /// `[batch, 1]`: how many tokens of padding each text starts with.
    counts: Tensor,
    /// `[batch, capacity]`, and false for that padding.
    key_mask: Tensor,
}

pub(super) fn new_cache(model: &dyn Decoder, batch: usize, capacity: usize) -> Result<KvCache> {
    let (info, (dtype, device)) = (model.info(), model.dtype_and_device());
    let cache = KvCache::new(info.layers, [batch, info.kv_heads, capacity, info.head_width]);
    cache.cast(dtype);
    cache.to_device(device).map(|()| cache)
}

/// Runs the model on `ids`, which follow the tokens in `cache`, and adds them to it. It returns their hidden states.
#[track_caller]
pub(super) fn extend(model: &dyn Decoder, ids: &Tensor, cache: &KvCache, padding: Option<&LeftPadding>) -> Tensor {
    let cache_positions = cache.positions(ids.size(1)).unsqueeze(0);
    let positions = padding.map_or(cache_positions.clone(), |padding| (cache_positions - &padding.counts).clamp_min(0));
    let key_mask = padding.map(|padding| padding.key_mask.clone());
    let hidden = model.decode(ids, &AttentionContext { positions, key_mask, cache: Some(cache) });
    cache.advance(ids.size(1));
    hidden
}

struct PaddedCache {
    cache: KvCache,
    padding: Option<LeftPadding>,
}

/// A KV cache, and the compiled step that adds one token of each text to it.
struct CachedDecoder<'a> {
    state: Arc<PaddedCache>,
    step: Compiled<'a, Tensor, Tensor>,
    /// How many tokens of each text the cache holds.
    cached_len: usize,
}

impl<'a> CachedDecoder<'a> {
    /// For texts that start with these amounts of padding.
    fn new(model: &'a dyn Decoder, padding: &[usize], capacity: usize) -> Result<Self> {
        let (cache, device) = (new_cache(model, padding.len(), capacity)?, model.dtype_and_device().1);
        let padding = padding.iter().any(|&count| count > 0).then(|| {
            let counts = padding.iter().map(|&count| count as i64).collect();
            let counts = Tensor::from_vec(counts, [padding.len(), 1]).to(device);
            LeftPadding { key_mask: Tensor::arange(capacity).to(device).ge(&counts), counts }
        });
        let state = Arc::new(PaddedCache { cache, padding });
        let shared = state.clone();
        let step = compile(move |ids: &Tensor| {
            last_logits(model, &extend(model, ids, &shared.cache, shared.padding.as_ref()))
        });
        Ok(Self { state, step, cached_len: 0 })
    }
}

/// Texts being generated, from [`LanguageModel::generate`](super::LanguageModel::generate).
///
/// Each item has the next token of every prompt, or `None` for those whose text has ended. The iterator ends when all
/// have. Nothing is computed before it is asked for.
pub struct Generation<'a> {
    model: &'a dyn Decoder,
    decoder: CachedDecoder<'a>,
    settings: GenerationSettings,
    /// Each padded prompt and what has followed it.
    history: Vec<Vec<u32>>,
    /// How much padding each starts with.
    padding: Vec<usize>,
    steps_taken: usize,
    steps_left: usize,
    ended: Vec<bool>,
    started: Instant,
}

impl<'a> Generation<'a> {
    pub(super) fn new(model: &'a dyn Decoder, prompts: &[&[u32]], options: &GenerateOptions) -> Result<Self> {
        let info = model.info();
        let longest = check_prompts(prompts, info.vocab, info.max_len);
        let longest = longest.map_err(|cause| Error::other(format!("generate: {cause}")))?;
        let settings = info.generation_config.settings(options, longest, info.vocab)?;

        let steps_left = settings.max_tokens.min(info.max_len - longest);
        // A model's own limit is often its whole context, which few texts fill. So the cache starts small, and grows.
        let room = if options.max_tokens.is_some() { steps_left } else { steps_left.min(DEFAULT_MAX_TOKENS) };
        let padding: Vec<_> = prompts.iter().map(|prompt| longest - prompt.len()).collect();
        let padded = |prompt: &&[u32]| [&vec![prompt[0]; longest - prompt.len()], *prompt].concat();
        Ok(Self {
            model,
            decoder: CachedDecoder::new(model, &padding, longest + room)?,
            settings,
            history: prompts.iter().map(padded).collect(),
            padding,
            steps_taken: 0,
            steps_left,
            ended: vec![false; prompts.len()],
            started: Instant::now(),
        })
    }

    /// Runs to the end, and gives for each prompt the tokens that the iterator has not given yet.
    pub fn finish(self) -> Vec<Vec<u32>> {
        let mut texts = vec![Vec::new(); self.history.len()];
        self.for_each(|tokens| texts.iter_mut().zip(tokens).for_each(|(text, token)| text.extend(token)));
        texts
    }

    /// The history from `start` on.
    fn ids(&self, start: usize) -> Tensor {
        let ids: Vec<i64> = self.history.iter().flat_map(|text| &text[start..]).map(|&id| id.into()).collect();
        Tensor::from_vec(ids, [self.history.len(), self.history[0].len() - start]).to(self.model.dtype_and_device().1)
    }

    /// Runs the model on the tokens that are not in the cache yet, and returns the logits of the next token.
    fn logits(&mut self) -> Tensor {
        let len = self.history[0].len();
        if len > self.decoder.state.cache.capacity() {
            // The new cache is filled by another prefill, which costs little compared with generating those tokens.
            let larger = CachedDecoder::new(self.model, &self.padding, len + self.steps_left.min(len));
            self.decoder = larger.unwrap_or_else(|error| panic!("generate: the cache cannot grow: {error}"));
        }
        let start = std::mem::replace(&mut self.decoder.cached_len, len);
        let (unread, PaddedCache { cache, padding }) = (self.ids(start), &*self.decoder.state);
        if start > 0 {
            return self.decoder.step.call(&unread);
        }
        let mut hidden = None;
        for chunk in unread.split(PREFILL_TOKENS.div_ceil(unread.size(0)), 1) {
            hidden = Some(extend(self.model, &chunk, cache, padding.as_ref()));
        }
        last_logits(self.model, &hidden.expect("no prompt is empty"))
    }

    /// The next token of each text.
    fn choose(&self, logits: Tensor) -> Vec<u32> {
        let GenerationSettings { processors, sampler, .. } = &self.settings;
        let unpadded = self.history.iter().zip(&self.padding).map(|(tokens, &padding)| &tokens[padding..]);
        let texts: Vec<_> = unpadded.map(|tokens| TextSoFar { tokens, step: self.steps_taken }).collect();
        let drawn = sampler.repetition_penalty(1.0).sample(&processors.apply(logits, &texts, *sampler));
        let token = |(row, token): (usize, i64)| match u32::try_from(token) {
            Ok(token) => token,
            // What follows the end of a text is never used.
            Err(_) if self.ended[row] => self.history[row][0],
            Err(_) => panic!(
                "generate: the logits of text {row} are not finite or forbid every token; check that the model's weights \
                 are finite, and that its settings leave some token"
            ),
        };
        drawn.to_vec().into_iter().enumerate().map(token).collect()
    }

    /// Appends a token to one text. It returns the token, unless that is a stop token or the text has already ended.
    fn append(&mut self, row: usize, token: u32) -> Option<u32> {
        self.history[row].push(token);
        self.ended[row] |= self.settings.stop_tokens.contains(&token);
        if self.ended[row] {
            return None;
        }
        let text = &self.history[row][self.padding[row]..];
        self.ended[row] = self.settings.stop_strings.as_ref().is_some_and(|strings| strings.end_in_last(text));
        Some(token)
    }
}

fn last_logits(model: &dyn Decoder, hidden: &Tensor) -> Tensor {
    model.head().forward(&hidden.select(1, -1))
}

/// The length of the longest prompt, if all can be continued.
fn check_prompts(prompts: &[&[u32]], vocab: usize, max_len: usize) -> Result<usize, String> {
    for (index, prompt) in prompts.iter().enumerate() {
        if !(1..max_len).contains(&prompt.len()) {
            return Err(format!("prompt {index} has {} tokens, but needs from 1 to {}", prompt.len(), max_len - 1));
        }
        if let Some(id) = prompt.iter().find(|&&id| id as usize >= vocab) {
            return Err(format!("prompt {index} has the token {id}, but the model knows only {vocab}"));
        }
    }
    prompts.iter().map(|prompt| prompt.len()).max().ok_or_else(|| "there is no prompt".into())
}

impl Iterator for Generation<'_> {
    type Item = Vec<Option<u32>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.steps_left = self.steps_left.checked_sub(1)?;
        let logits = no_grad(|| evaluating(|| self.logits()));
        let drawn = self.choose(logits).into_iter().enumerate();
        let tokens: Vec<_> = drawn.map(|(row, token)| self.append(row, token)).collect();
        self.steps_taken += 1;
        let is_out_of_time = self.settings.max_time.is_some_and(|limit| self.started.elapsed() >= limit);
        if is_out_of_time || !self.ended.contains(&false) {
            self.steps_left = 0;
        }
        tokens.iter().any(Option::is_some).then_some(tokens)
    }
}

impl std::iter::FusedIterator for Generation<'_> {}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation").field("ended", &self.ended).field("left", &self.steps_left).finish_non_exhaustive()
    }
}
