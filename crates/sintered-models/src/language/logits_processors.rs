//! Logits processors, which force, forbid or favour tokens as a model's settings ask. They run in `transformers`'
//! order.
//!
//! They depend on the text so far, so they run on the host. With no such settings, the logits stay on their device.

use std::collections::BTreeMap;

use sintered::Result;
use sintered::prelude::*;

use crate::config::Config;

/// One text of a batch.
#[derive(Clone, Copy)]
pub(super) struct TextSoFar<'a> {
    /// The prompt and what has followed it, without padding.
    pub tokens: &'a [u32],
    /// How many of them have been generated.
    pub step: usize,
}

/// A change to one text's logits. Steps count the new tokens from 0.
enum LogitsProcessor {
    /// For each sequence, adds its bias to the logit of its last token, if the text ends with its other tokens.
    Bias(BTreeMap<Vec<u32>, f32>),
    /// Forbids the tokens that would repeat an n-gram of the text, or just of the prompt.
    NoRepeat {
        size: usize,
        of_prompt: bool,
    },
    Forbid {
        tokens: Vec<u32>,
        steps: std::ops::Range<usize>,
    },
    Force {
        tokens: Vec<u32>,
        step: usize,
    },
    /// Makes every logit finite, for `remove_invalid_values`.
    Finite,
    /// Raises the logits of the stop tokens, by a fraction that grows exponentially after step `start`. It is
    /// `exponential_decay_length_penalty`.
    FavourStop {
        tokens: Vec<u32>,
        start: usize,
        factor: f64,
    },
}

pub(super) struct LogitsProcessors {
    before_penalties: Vec<LogitsProcessor>,
    /// Favours the tokens of the prompt, for `encoder_repetition_penalty`. It is a repetition penalty below 1.
    prompt_penalty: Sampler,
    after_penalties: Vec<LogitsProcessor>,
}

impl LogitsProcessors {
    /// Lengths count the padding of the prompts, as they do in Python.
    pub fn read(file: &Config, prompt_len: usize, max_tokens: usize, stops: &[u32], vocab: usize) -> Result<Self> {
        let checked_tokens = |key: &str, tokens: Vec<u32>| match tokens.iter().all(|&token| (token as usize) < vocab) {
            true => Ok(tokens),
            false => Err(file.error(key, format!("but the model knows only {vocab} tokens"))),
        };
        let bias = |key: &str, entries: Vec<(Vec<u32>, f32)>| -> Result<Option<LogitsProcessor>> {
            checked_tokens(key, entries.iter().flat_map(|(tokens, _)| tokens).copied().collect())?;
            Ok((!entries.is_empty()).then(|| LogitsProcessor::Bias(entries.into_iter().collect())))
        };
        let forbid = |tokens: Vec<u32>, steps: std::ops::Range<usize>| {
            (!tokens.is_empty() && !steps.is_empty()).then_some(LogitsProcessor::Forbid { tokens, steps })
        };
        let tokens_under = |key: &str| file.one_or_many::<u32>(key).map(Option::unwrap_or_default);
        let forced = |key: &str| checked_tokens(key, tokens_under(key)?);
        let force =
            |tokens: Vec<u32>, step: usize| (!tokens.is_empty()).then_some(LogitsProcessor::Force { tokens, step });
        let mut processors = Vec::new();

        for (key, of_prompt) in [("no_repeat_ngram_size", false), ("encoder_no_repeat_ngram_size", true)] {
            processors.extend(
                file.get(key)?.filter(|&size| size > 0).map(|size| LogitsProcessor::NoRepeat { size, of_prompt }),
            );
        }
        // A stop token is never a bad word by itself.
        let bad_words = file.get::<Vec<Vec<u32>>>("bad_words_ids")?.unwrap_or_default().into_iter();
        let bad_words = bad_words.filter(|word| !matches!(word[..], [token] if stops.contains(&token)));
        processors.extend(bias("bad_words_ids", bad_words.map(|word| (word, f32::NEG_INFINITY)).collect())?);

        let min_length = file.get::<usize>("min_length")?.unwrap_or(0);
        let min_tokens = file.get("min_new_tokens")?.unwrap_or(min_length.saturating_sub(prompt_len));
        processors.extend(forbid(stops.into(), 0..min_tokens));

        // Python forces this token only at position 1 of the whole text, so it applies only after a prompt of one
        // token.
        let forces_bos =
            file.flag("_from_model_config", false)? && file.flag("force_bos_token_to_be_generated", false)?;
        let first = forced(if forces_bos { "bos_token_id" } else { "forced_bos_token_id" })?;
        let first = force(first, 0).filter(|_| prompt_len == 1);
        let first_free_step = usize::from(first.is_some());
        processors.extend(first);
        processors.extend(force(forced("forced_eos_token_id")?, max_tokens.saturating_sub(1)));

        processors.extend(file.flag("remove_invalid_values", false)?.then_some(LogitsProcessor::Finite));
        let length_penalty = file.get("exponential_decay_length_penalty")?;
        processors.extend(length_penalty.map(|(start, factor)| LogitsProcessor::FavourStop {
            tokens: stops.into(),
            start,
            factor,
        }));
        processors.extend(forbid(tokens_under("suppress_tokens")?, 0..usize::MAX));
        processors.extend(forbid(tokens_under("begin_suppress_tokens")?, first_free_step..first_free_step + 1));

        let favour = file.in_range("encoder_repetition_penalty", 1.0, 1e-3..=1e3)?;
        Ok(Self {
            before_penalties: Vec::from_iter(bias("sequence_bias", file.get("sequence_bias")?.unwrap_or_default())?),
            prompt_penalty: Sampler::greedy().repetition_penalty(1.0 / favour),
            after_penalties: processors,
        })
    }

    /// Applies the processors, and the repetition penalty of `sampler`, to logits `[batch, vocab]`.
    pub fn apply(&self, logits: Tensor, texts: &[TextSoFar<'_>], sampler: Sampler) -> Tensor {
        let logits = apply_all(&self.before_penalties, logits, texts);
        let logits = penalize(self.prompt_penalty, logits, texts.iter().map(TextSoFar::prompt));
        let logits = penalize(sampler, logits, texts.iter().map(|text| text.tokens));
        apply_all(&self.after_penalties, logits, texts)
    }
}

impl<'a> TextSoFar<'a> {
    fn prompt(&self) -> &'a [u32] {
        &self.tokens[..self.tokens.len() - self.step]
    }
}

fn penalize<'a>(sampler: Sampler, logits: Tensor, texts: impl Iterator<Item = &'a [u32]> + Clone) -> Tensor {
    if sampler == sampler.repetition_penalty(1.0) {
        return logits;
    }
    // A token is penalised once however often it occurs, so a short text is padded by repeating its own tokens.
    let len = texts.clone().map(<[u32]>::len).max().unwrap_or(0);
    let ids = texts.flat_map(|text| text.iter().cycle().take(len)).map(|&id| i64::from(id)).collect();
    sampler.penalize(&logits, &Tensor::from_vec(ids, [logits.size(0), len]).to(logits.device()))
}

fn apply_all(processors: &[LogitsProcessor], logits: Tensor, texts: &[TextSoFar<'_>]) -> Tensor {
    if processors.is_empty() {
        return logits;
    }
    let mut values = logits.cast(DType::F32).to_vec::<f32>();
    for (row, text) in values.chunks_mut(logits.size(1)).zip(texts) {
        processors.iter().for_each(|processor| processor.apply(row, *text));
    }
    Tensor::from_vec(values, logits.shape()).to(logits.device())
}

/// Changes the logits of `tokens`. A token outside the vocabulary is skipped, since it could never be chosen.
fn change_logits(logits: &mut [f32], tokens: impl IntoIterator<Item = u32>, new: impl Fn(f32) -> f32) {
    for token in tokens {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = new(*logit);
        }
    }
}

impl LogitsProcessor {
    fn apply(&self, logits: &mut [f32], text: TextSoFar<'_>) {
        // The last token of a sequence, if the text ends with all its other tokens.
        let completing_token = |sequence: &[u32]| {
            sequence.split_last().filter(|(_, start)| text.tokens.ends_with(start)).map(|(last, _)| *last)
        };
        match self {
            Self::Bias(biases) => {
                biases.iter().for_each(|(sequence, bias)| {
                    change_logits(logits, completing_token(sequence), |logit| logit + bias)
                });
            }
            Self::NoRepeat { size, of_prompt } => {
                let earlier = if *of_prompt { text.prompt() } else { text.tokens };
                change_logits(logits, earlier.windows(*size).filter_map(completing_token), |_| f32::NEG_INFINITY);
            }
            Self::Forbid { tokens, steps } if steps.contains(&text.step) => {
                change_logits(logits, tokens.iter().copied(), |_| f32::NEG_INFINITY);
            }
            Self::Force { tokens, step } if *step == text.step => {
                logits.fill(f32::NEG_INFINITY);
                change_logits(logits, tokens.iter().copied(), |_| 0.0);
            }
            Self::Finite => {
                for logit in logits {
                    *logit = if logit.is_nan() { 0.0 } else { logit.clamp(f32::MIN, f32::MAX) };
                }
            }
            Self::FavourStop { tokens, start, factor } if text.step > *start => {
                let growth = (factor.powf((text.step - start) as f64) - 1.0) as f32;
                let raise = |logit: f32| if logit.is_finite() { logit + logit.abs() * growth } else { logit };
                change_logits(logits, tokens.iter().copied(), raise);
            }
            Self::Forbid { .. } | Self::Force { .. } | Self::FavourStop { .. } => {}
        }
    }
}
