//! The tokens that a model's settings force, forbid or favour: `transformers`' logits processors, in its order.
//!
//! They depend on the text so far, so they run on the host, and only if the settings have any.

use std::collections::BTreeMap;

use sintered::Result;
use sintered::prelude::*;

use super::defaults::one_or_many;
use crate::config::Config;

pub(super) const KEYS: [&str; 14] = [
    "bad_words_ids",
    "begin_suppress_tokens",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "exponential_decay_length_penalty",
    "force_bos_token_to_be_generated",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "remove_invalid_values",
    "sequence_bias",
    "suppress_tokens",
];

/// One text of a batch.
#[derive(Clone, Copy)]
pub(super) struct Text<'a> {
    /// The prompt and what has followed it, without padding.
    pub tokens: &'a [u32],
    /// How many have followed.
    pub step: usize,
}

/// A change to one text's logits. Steps count the new tokens from 0.
enum Rule {
    /// Adds to the logit of a sequence's last token, where the text ends with the others.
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
    /// Makes every logit finite.
    Finite,
    /// Raises the logits of the stop tokens by a share that grows with each step after `start`.
    Hurry {
        tokens: Vec<u32>,
        start: usize,
        factor: f64,
    },
}

pub(super) struct Constraints {
    before_penalties: Vec<Rule>,
    /// Favours the tokens of the prompt, as the inverse of a repetition penalty.
    prompt_penalty: Sampler,
    after_penalties: Vec<Rule>,
}

impl Constraints {
    /// Lengths count the padding of the prompts, as they do in Python.
    pub fn read(file: &Config, prompt_len: usize, max_tokens: usize, stops: &[u32], vocab: usize) -> Result<Self> {
        let known = |key: &str, tokens: Vec<u32>| match tokens.iter().all(|&token| (token as usize) < vocab) {
            true => Ok(tokens),
            false => Err(file.fault(key, format!("but the model knows only {vocab} tokens"))),
        };
        let bias = |key: &str, entries: Vec<(Vec<u32>, f32)>| -> Result<Option<Rule>> {
            known(key, entries.iter().flat_map(|(tokens, _)| tokens).copied().collect())?;
            Ok((!entries.is_empty()).then(|| Rule::Bias(entries.into_iter().collect())))
        };
        let forbid = |tokens: Vec<u32>, steps: std::ops::Range<usize>| {
            (!tokens.is_empty() && !steps.is_empty()).then_some(Rule::Forbid { tokens, steps })
        };
        let forced = |key: &str| known(key, one_or_many(file, key)?);
        let force = |tokens: Vec<u32>, step: usize| (!tokens.is_empty()).then_some(Rule::Force { tokens, step });
        let mut rules = Vec::new();

        for (key, of_prompt) in [("no_repeat_ngram_size", false), ("encoder_no_repeat_ngram_size", true)] {
            rules.extend(file.get(key)?.filter(|&size| size > 0).map(|size| Rule::NoRepeat { size, of_prompt }));
        }
        // A stop token is never a bad word by itself.
        let bad_words = file.get::<Vec<Vec<u32>>>("bad_words_ids")?.unwrap_or_default().into_iter();
        let bad_words = bad_words.filter(|word| !matches!(word[..], [token] if stops.contains(&token)));
        rules.extend(bias("bad_words_ids", bad_words.map(|word| (word, f32::NEG_INFINITY)).collect())?);

        let min_length = file.get::<usize>("min_length")?.unwrap_or(0);
        let min_tokens = file.get("min_new_tokens")?.unwrap_or(min_length.saturating_sub(prompt_len));
        rules.extend(forbid(stops.into(), 0..min_tokens));

        // The forced first token is the second of the whole text, so it follows only a prompt of one.
        let forces_bos =
            file.flag("_from_model_config", false)? && file.flag("force_bos_token_to_be_generated", false)?;
        let first = forced(if forces_bos { "bos_token_id" } else { "forced_bos_token_id" })?;
        let first = force(first, 0).filter(|_| prompt_len == 1);
        let first_free_step = usize::from(first.is_some());
        rules.extend(first);
        rules.extend(force(forced("forced_eos_token_id")?, max_tokens.saturating_sub(1)));

        rules.extend(file.flag("remove_invalid_values", false)?.then_some(Rule::Finite));
        let hurry = file.get("exponential_decay_length_penalty")?;
        rules.extend(hurry.map(|(start, factor)| Rule::Hurry { tokens: stops.into(), start, factor }));
        rules.extend(forbid(one_or_many(file, "suppress_tokens")?, 0..usize::MAX));
        rules.extend(forbid(one_or_many(file, "begin_suppress_tokens")?, first_free_step..first_free_step + 1));

        let favour = file.within("encoder_repetition_penalty", 1.0, 1e-3..=1e3)?;
        Ok(Self {
            before_penalties: Vec::from_iter(bias("sequence_bias", file.get("sequence_bias")?.unwrap_or_default())?),
            prompt_penalty: Sampler::greedy().repetition_penalty(1.0 / favour),
            after_penalties: rules,
        })
    }

    /// `[batch, vocab]` with these constraints and the repetition penalty of `sampler`.
    pub fn apply(&self, logits: Tensor, texts: &[Text<'_>], sampler: Sampler) -> Tensor {
        let logits = apply_rules(&self.before_penalties, logits, texts);
        let logits = penalize(self.prompt_penalty, logits, texts.iter().map(Text::prompt));
        let logits = penalize(sampler, logits, texts.iter().map(|text| text.tokens));
        apply_rules(&self.after_penalties, logits, texts)
    }
}

impl<'a> Text<'a> {
    fn prompt(&self) -> &'a [u32] {
        &self.tokens[..self.tokens.len() - self.step]
    }
}

fn penalize<'a>(sampler: Sampler, logits: Tensor, texts: impl Iterator<Item = &'a [u32]> + Clone) -> Tensor {
    if sampler == sampler.repetition_penalty(1.0) {
        return logits;
    }
    // A token is penalised once however often it occurs, so a short text is filled up with its own.
    let len = texts.clone().map(<[u32]>::len).max().unwrap_or(0);
    let ids = texts.flat_map(|text| text.iter().cycle().take(len)).map(|&id| i64::from(id)).collect();
    sampler.penalize(&logits, &Tensor::from_vec(ids, [logits.size(0), len]).to(logits.device()))
}

fn apply_rules(rules: &[Rule], logits: Tensor, texts: &[Text<'_>]) -> Tensor {
    if rules.is_empty() {
        return logits;
    }
    let mut values = logits.cast(DType::F32).to_vec::<f32>();
    for (row, text) in values.chunks_mut(logits.size(1)).zip(texts) {
        rules.iter().for_each(|rule| rule.apply(row, *text));
    }
    Tensor::from_vec(values, logits.shape()).to(logits.device())
}

/// Changes the logits of `tokens`. One that the model lacks cannot be chosen in any case.
fn change(logits: &mut [f32], tokens: impl IntoIterator<Item = u32>, new: impl Fn(f32) -> f32) {
    for token in tokens {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = new(*logit);
        }
    }
}

impl Rule {
    fn apply(&self, logits: &mut [f32], text: Text<'_>) {
        // The last token of a sequence, if it is all that the text lacks of it.
        let completing = |sequence: &[u32]| {
            sequence.split_last().filter(|(_, start)| text.tokens.ends_with(start)).map(|(last, _)| *last)
        };
        match self {
            Self::Bias(biases) => {
                biases.iter().for_each(|(sequence, bias)| change(logits, completing(sequence), |logit| logit + bias));
            }
            Self::NoRepeat { size, of_prompt } => {
                let earlier = if *of_prompt { text.prompt() } else { text.tokens };
                change(logits, earlier.windows(*size).filter_map(completing), |_| f32::NEG_INFINITY);
            }
            Self::Forbid { tokens, steps } if steps.contains(&text.step) => {
                change(logits, tokens.iter().copied(), |_| f32::NEG_INFINITY);
            }
            Self::Force { tokens, step } if *step == text.step => {
                logits.fill(f32::NEG_INFINITY);
                change(logits, tokens.iter().copied(), |_| 0.0);
            }
            Self::Finite => {
                for logit in logits {
                    *logit = if logit.is_nan() { 0.0 } else { logit.clamp(f32::MIN, f32::MAX) };
                }
            }
            Self::Hurry { tokens, start, factor } if text.step > *start => {
                let share = (factor.powf((text.step - start) as f64) - 1.0) as f32;
                let raise = |logit: f32| if logit.is_finite() { logit + logit.abs() * share } else { logit };
                change(logits, tokens.iter().copied(), raise);
            }
            Self::Forbid { .. } | Self::Force { .. } | Self::Hurry { .. } => {}
        }
    }
}
