//! The settings for generation in a model's own files.
//!
//! Only the stop tokens are checked when the model is loaded. The rest matter only to a call of `generate` that leaves
//! them in force, so a setting that is not implemented keeps nobody from training the model.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;
use sintered::prelude::*;
use sintered::{Error, Result};

use super::GenerateOptions;
use super::constraints::{self, Constraints};
use super::stop_strings::StopStrings;
use crate::config::{COUNT, Config};
use crate::source::Files;

const FILE: &str = "generation_config.json";
/// How many tokens are added if nobody says.
pub(super) const DEFAULT_MAX_TOKENS: usize = 256;

// These lists and that of the constraints have every key of `transformers`' `GenerationConfig`, which ignores any other.
// `tools/pretrained/generation_keys.py` checks them against it.

/// The keys that say when to stop.
const ENDING: [&str; 5] = ["eos_token_id", "max_length", "max_new_tokens", "max_time", "stop_strings"];
/// The keys that a caller's sampler replaces.
const SAMPLING: [&str; 13] = [
    "do_sample",
    "epsilon_cutoff",
    "eta_cutoff",
    "min_p",
    "num_beams",
    "num_return_sequences",
    "penalty_alpha",
    "repetition_penalty",
    "temperature",
    "top_h",
    "top_k",
    "top_p",
    "typical_p",
];
/// The keys that are refused unless they are off.
const NOT_IMPLEMENTED: [&str; 7] = [
    "assistant_ensemble_weight",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "is_assistant",
    "token_healing",
    "watermarking_config",
];
/// The keys that are refused at some values.
const PARTLY_IMPLEMENTED: [&str; 2] = ["cache_implementation", "guidance_scale"];
/// The keys that change only the speed or what else Python returns, or that mean nothing without beams or an encoder.
const HARMLESS: [&str; 31] = [
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_lookbehind",
    "bos_token_id",
    "cache_config",
    "compile_config",
    "continuous_batching_config",
    "decoder_start_token_id",
    "disable_compile",
    "diversity_penalty",
    "early_stopping",
    "length_penalty",
    "low_memory",
    "max_cache_len",
    "max_matching_ngram_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "num_beam_groups",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "renormalize_logits",
    "return_dict_in_generate",
    "speculation_type",
    "target_lookbehind",
    "use_cache",
    "use_mtp",
];

#[derive(Clone, Debug)]
pub(super) struct Defaults {
    /// `generation_config.json`, or else the keys of `config.json` that would stand in it.
    file: Config,
    stop_tokens: Vec<u32>,
    /// They need the model's tokenizer, so they are read with the model.
    stop_strings: Result<Option<StopStrings>, String>,
}

/// The settings of one call of `generate`.
pub(super) struct Settings {
    pub max_tokens: usize,
    pub max_time: Option<Duration>,
    pub sampler: Sampler,
    pub stop_tokens: Vec<u32>,
    pub stop_strings: Option<StopStrings>,
    pub constraints: Constraints,
}

impl Defaults {
    pub fn read(files: &Files, config: &Config) -> Result<Self> {
        let file = files.optional_config(FILE)?.unwrap_or_else(|| generation_keys_of(config));
        let stop_strings = StopStrings::read(&file, files).map_err(|cause| cause.to_string());
        Ok(Self { stop_tokens: one_or_many(&file, "eos_token_id")?, stop_strings, file })
    }

    /// Writes the file even if the model came without one, so that none that is there already stays in force.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.file.write(&folder.join(FILE))
    }

    /// What holds for prompts that are padded to `prompt_len`.
    pub fn settings(&self, options: &GenerateOptions, prompt_len: usize, vocab: usize) -> Result<Settings> {
        let with_remedy = |cause: Error, remedy: &str| Error::other(format!("{cause}; {remedy}"));
        let or_ignore = |cause| with_remedy(cause, "to do without, use `GenerateOptions::ignore_generation_config`");
        let empty = Config::empty(FILE);
        let (file, stop_strings) =
            if options.ignores_config { (&empty, Ok(None)) } else { (&self.file, self.stop_strings.clone()) };
        refuse_what_is_not_implemented(file).map_err(or_ignore)?;

        let max_tokens = options.max_tokens.map_or_else(|| max_tokens(file, prompt_len), Ok);
        let max_tokens = max_tokens.map_err(|cause| with_remedy(cause, "give `generate` its own `max_tokens`"))?;
        let sampler = options.sampler.map_or_else(|| sampler(file), Ok);
        let seconds = file.get::<f64>("max_time").map_err(or_ignore)?;
        let stop_tokens = options.stop_tokens.as_ref().unwrap_or(&self.stop_tokens).clone();
        Ok(Settings {
            max_tokens,
            max_time: seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok()),
            sampler: sampler.map_err(|cause| with_remedy(cause, "give `generate` a sampler"))?,
            stop_strings: stop_strings.map_err(|cause| or_ignore(Error::other(cause)))?,
            constraints: Constraints::read(file, prompt_len, max_tokens, &stop_tokens, vocab).map_err(or_ignore)?,
            stop_tokens,
        })
    }
}

fn generation_keys_of(config: &Config) -> Config {
    let lists = [&ENDING[..], &SAMPLING, &constraints::KEYS, &NOT_IMPLEMENTED, &PARTLY_IMPLEMENTED, &HARMLESS];
    let others = config.keys().filter(|key| !lists.iter().any(|list| list.contains(key)));
    others.fold(config.clone(), |kept, key| kept.with(key, ())).with("_from_model_config", true)
}

/// A list, which may be written as its only item.
pub(super) fn one_or_many<T: serde::de::DeserializeOwned>(file: &Config, key: &str) -> Result<Vec<T>> {
    Ok(match file.value(key) {
        Some(Value::Array(_)) => file.get(key)?.unwrap_or_default(),
        _ => Vec::from_iter(file.get(key)?),
    })
}

fn refuse_what_is_not_implemented(file: &Config) -> Result<()> {
    file.refuse(&NOT_IMPLEMENTED)?;
    file.only("guidance_scale", 1)?;
    let rounds_the_cache = file.value("cache_implementation").is_some_and(|kind| kind == "quantized");
    if rounds_the_cache { file.refuse(&["cache_implementation"]) } else { Ok(()) }
}

fn max_tokens(file: &Config, prompt_len: usize) -> Result<usize> {
    if file.value("max_new_tokens").is_some() {
        return file.within("max_new_tokens", 1, 1..=usize::MAX);
    }
    match file.get::<usize>("max_length")? {
        None => Ok(DEFAULT_MAX_TOKENS),
        Some(len) if len > prompt_len => Ok(len - prompt_len),
        Some(_) => Err(file.fault("max_length", format!("which leaves no room after a prompt of {prompt_len} tokens"))),
    }
}

fn sampler(file: &Config) -> Result<Sampler> {
    file.only("num_beams", 1)?;
    file.only("num_return_sequences", 1)?;
    let sampler = Sampler::greedy().repetition_penalty(file.within("repetition_penalty", 1.0, 1e-3..=1e3)?);
    // As in `transformers`, sampling keeps 50 tokens unless it is told otherwise, and 0 keeps all.
    let top_k = || file.within("top_k", 50, 0..=*COUNT.end());
    if !file.flag("do_sample", false)? {
        let is_contrastive_search = file.get("penalty_alpha")?.is_some_and(|alpha: f64| alpha > 0.0) && top_k()? > 1;
        return if is_contrastive_search { file.only("penalty_alpha", 0).map(|()| sampler) } else { Ok(sampler) };
    }
    file.refuse(&["top_h"])?;
    // Python takes a share above 1 as 1, and a cut-off that is not between 0 and 1 as none.
    let mass = |key| file.within(key, 1.0, 0.0..=f64::MAX).map(|mass| mass.clamp(f64::MIN_POSITIVE, 1.0));
    let cutoff = |key| file.get(key).map(|cutoff| cutoff.filter(|cutoff| (0.0..1.0).contains(cutoff)).unwrap_or(0.0));
    Ok(sampler
        .temperature(file.within("temperature", 1.0, 0.0..=1e6)?)
        .top_k(if top_k()? == 0 { usize::MAX } else { top_k()? })
        .top_p(mass("top_p")?)
        .min_p(file.share("min_p", 0.0)?)
        .typical_p(mass("typical_p")?)
        .epsilon_cutoff(cutoff("epsilon_cutoff")?)
        .eta_cutoff(cutoff("eta_cutoff")?))
}
