//! A model's own settings for generation, from its `generation_config.json`.
//!
//! Only the stop tokens are checked when the model is loaded. The rest are checked by a call of `generate` that uses
//! them, so a setting that is not implemented does not stop anybody from training the model.

use std::path::Path;
use std::time::Duration;

use sintered::prelude::*;
use sintered::{Error, Result};

use super::GenerateOptions;
use super::logits_processors::LogitsProcessors;
use super::stop_strings::StopStrings;
use crate::config::{COUNT, Config};
use crate::keys;
use crate::source::ModelFiles;

const FILE: &str = "generation_config.json";
/// How many tokens are generated if neither the caller nor the model gives a limit.
pub(super) const DEFAULT_MAX_TOKENS: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct GenerationConfig {
    /// `generation_config.json` or, if the model has none, the generation keys of its `config.json`.
    file: Config,
    stop_tokens: Vec<u32>,
    /// They need the model's tokenizer, so they are read when the model is loaded. An error waits until they are used.
    stop_strings: Result<Option<StopStrings>, String>,
}

/// The settings of one call of `generate`.
pub(super) struct GenerationSettings {
    pub max_tokens: usize,
    pub max_time: Option<Duration>,
    pub sampler: Sampler,
    pub stop_tokens: Vec<u32>,
    pub stop_strings: Option<StopStrings>,
    pub processors: LogitsProcessors,
}

impl GenerationConfig {
    pub fn read(files: &ModelFiles, config: &Config) -> Result<Self> {
        let file = files.optional_config(FILE)?.unwrap_or_else(|| generation_keys_of(config));
        let stop_strings = StopStrings::read(&file, files).map_err(|cause| cause.to_string());
        Ok(Self { stop_tokens: file.one_or_many("eos_token_id")?.unwrap_or_default(), stop_strings, file })
    }

    /// Writes the file even if the model came without one, so that an older file in the folder does not stay in force.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.file.write(&folder.join(FILE))
    }

    /// Combines the caller's options with the model's settings, for prompts that are padded to `prompt_len`.
    pub fn settings(&self, options: &GenerateOptions, prompt_len: usize, vocab: usize) -> Result<GenerationSettings> {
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
        Ok(GenerationSettings {
            max_tokens,
            max_time: seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok()),
            sampler: sampler.map_err(|cause| with_remedy(cause, "give `generate` a sampler"))?,
            stop_strings: stop_strings.map_err(|cause| or_ignore(Error::other(cause)))?,
            processors: LogitsProcessors::read(file, prompt_len, max_tokens, &stop_tokens, vocab).map_err(or_ignore)?,
            stop_tokens,
        })
    }
}

fn generation_keys_of(config: &Config) -> Config {
    config.clone().retain(|key| keys::GENERATION.is_listed(key)).with("_from_model_config", true)
}

fn refuse_what_is_not_implemented(file: &Config) -> Result<()> {
    file.check_keys(&keys::GENERATION)?;
    file.allow_only("guidance_scale", 1)?;
    let quantizes_the_cache = file.value("cache_implementation").is_some_and(|kind| kind == "quantized");
    if quantizes_the_cache { file.refuse_if_set(&["cache_implementation"]) } else { Ok(()) }
}

fn max_tokens(file: &Config, prompt_len: usize) -> Result<usize> {
    if file.value("max_new_tokens").is_some() {
        return file.in_range("max_new_tokens", 1, 1..=usize::MAX);
    }
    match file.get::<usize>("max_length")? {
        None => Ok(DEFAULT_MAX_TOKENS),
        Some(len) if len > prompt_len => Ok(len - prompt_len),
        Some(_) => Err(file.error("max_length", format!("which leaves no room after a prompt of {prompt_len} tokens"))),
    }
}

fn sampler(file: &Config) -> Result<Sampler> {
    file.allow_only("num_beams", 1)?;
    file.allow_only("num_return_sequences", 1)?;
    let sampler = Sampler::greedy().repetition_penalty(file.in_range("repetition_penalty", 1.0, 1e-3..=1e3)?);
    // As in `transformers`, sampling keeps 50 tokens unless it is told otherwise, and 0 keeps all.
    let top_k = || file.in_range("top_k", 50, 0..=*COUNT.end());
    if !file.flag("do_sample", false)? {
        let is_contrastive_search = file.get("penalty_alpha")?.is_some_and(|alpha: f64| alpha > 0.0) && top_k()? > 1;
        return if is_contrastive_search { file.allow_only("penalty_alpha", 0).map(|()| sampler) } else { Ok(sampler) };
    }
    file.refuse_if_set(&["top_h"])?;
    // Python treats a probability mass above 1 as 1, and ignores a cut-off that is not between 0 and 1.
    let mass = |key| file.in_range(key, 1.0, 0.0..=f64::MAX).map(|mass| mass.clamp(f64::MIN_POSITIVE, 1.0));
    let cutoff = |key| file.get(key).map(|cutoff| cutoff.filter(|cutoff| (0.0..1.0).contains(cutoff)).unwrap_or(0.0));
    Ok(sampler
        .temperature(file.in_range("temperature", 1.0, 0.0..=1e6)?)
        .top_k(if top_k()? == 0 { usize::MAX } else { top_k()? })
        .top_p(mass("top_p")?)
        .min_p(file.fraction("min_p", 0.0)?)
        .typical_p(mass("typical_p")?)
        .epsilon_cutoff(cutoff("epsilon_cutoff")?)
        .eta_cutoff(cutoff("eta_cutoff")?))
}
