//! Reading and writing adapters in the files of PEFT, Hugging Face's library for parameter-efficient fine-tuning.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Value, json};
use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

use super::names::{FileNames, split};
use super::selection::TargetSelection;
use super::{Lora, LoraAdapter, LoraConfig, endings, is_inside, matches};
use crate::config::{Config, WIDTH};
use crate::origin::{ModelTask, Origin};
use crate::pretrained::write_weights;
use crate::source::{ADAPTER_CONFIG as CONFIG, ADAPTER_WEIGHTS as WEIGHTS};
use crate::{Source, keys};

const PREFIX: &str = "base_model.model.";
/// The head that PEFT saves in full for the task `SEQ_CLS`, whatever the config lists.
const CLASSIFIER: &str = "classifier";
/// The only modules for which PEFT obeys `ensure_weight_tying`.
const TIED_MODULES: [&str; 2] = ["embed_tokens", "lm_head"];
/// The keys that say which model an adapter is for.
const ABOUT: [&str; 4] = ["auto_mapping", "base_model_name_or_path", "revision", "task_type"];
/// All the keys that Sintered 0.1 wrote. Its adapters keep ties, and have the names and layouts of the model in memory.
const FIRST_RELEASE: [&str; 9] = [
    "bias",
    "inference_mode",
    "lora_alpha",
    "lora_dropout",
    "modules_to_save",
    "peft_type",
    "r",
    "target_modules",
    "use_rslora",
];

/// Everything in an adapter's file of weights.
#[derive(Module)]
struct AdapterFileContents {
    #[module(flatten)]
    adapters: BTreeMap<String, std::sync::Arc<LoraAdapter>>,
    #[module(flatten)]
    params: BTreeMap<String, Param>,
    #[module(flatten)]
    buffers: BTreeMap<String, Buffer>,
}

/// What an adapter's config says of the model that it is for.
pub(super) fn describe(origin: Option<&Origin>, adapts: impl Fn(&str) -> bool) -> Config {
    let Some(origin) = origin else { return Config::empty(CONFIG) };
    let base_model_info =
        Config::empty(CONFIG).with("base_model_name_or_path", &origin.name).with("revision", &origin.revision);
    let of_class = |class| json!({ "base_model_class": class, "parent_library": "transformers" });
    match origin.task {
        ModelTask::LanguageModel => base_model_info.with("task_type", "CAUSAL_LM"),
        ModelTask::Features => base_model_info.with("task_type", "FEATURE_EXTRACTION"),
        ModelTask::TextClassification if !adapts(CLASSIFIER) => base_model_info.with("task_type", "SEQ_CLS"),
        // PEFT's `SEQ_CLS` does not allow an adapter on the head.
        ModelTask::TextClassification => {
            base_model_info.with("auto_mapping", of_class("BertForSequenceClassification"))
        }
        // PEFT has no task for images. A model without other names in its files is from `timm`, which PEFT cannot load
        // by itself.
        ModelTask::ImageClassification if origin.file_name.is_none() => base_model_info,
        ModelTask::ImageClassification => {
            base_model_info.with("auto_mapping", of_class("ResNetForImageClassification"))
        }
    }
}

fn is_of_first_release(file: &Config) -> bool {
    file.keys().collect::<BTreeSet<_>>() == FIRST_RELEASE.into()
}

/// The options, without the targets.
fn read_options(file: &Config) -> Result<LoraConfig> {
    file.choice("peft_type", None, &[("LORA", ())])?;
    file.allow_only("bias", "none")?;
    file.check_keys(&keys::ADAPTER)?;
    // The other initialisations, such as PiSSA, change the base model's weights too.
    if file.value("init_lora_weights").is_some_and(Value::is_string) {
        file.choice("init_lora_weights", None, &[("gaussian", ()), ("eva", ()), ("orthogonal", ())])?;
    }
    let mut whole: Vec<String> = file.get("modules_to_save")?.unwrap_or_default();
    let is_sequence_classifier = file.value("task_type").is_some_and(|task| task == "SEQ_CLS");
    if is_sequence_classifier && !whole.iter().any(|name| name == CLASSIFIER) {
        whole.push(CLASSIFIER.into());
    }
    let saves_tied_module = whole.iter().any(|name| TIED_MODULES.iter().any(|tied| matches(name, tied)));
    let keeps_ties = file.flag("ensure_weight_tying", false)? && saves_tied_module;
    Ok(LoraConfig::new(file.in_range("r", 8, WIDTH)?)
        .alpha(file.in_range("lora_alpha", 8.0, -1e9..=1e9)?)
        .dropout(file.fraction("lora_dropout", 0.0)?)
        .rank_stabilized(file.flag("use_rslora", false)?)
        .ensure_weight_tying(keeps_ties || is_of_first_release(file))
        .also_train(whole))
}

/// Refuses an adapter for token classification, whose head has the same name and shape as one for whole texts.
fn check_task(file: &Config, origin: Option<&Origin>) -> Result<()> {
    if origin.is_none_or(|origin| origin.task != ModelTask::TextClassification) {
        return Ok(());
    }
    let why = "so its head is not one for whole texts; load it with PEFT";
    let class: Option<String> = file.section("auto_mapping")?.get("base_model_class")?;
    match file.get::<String>("task_type")?.as_deref() {
        Some("TOKEN_CLS") => Err(file.error("task_type", why)),
        None if class.is_some_and(|class| crate::bert::has_other_head(&class)) => Err(file.error("auto_mapping", why)),
        _ => Ok(()),
    }
}

impl Lora {
    /// Freezes `model` and gives it the adapters that PEFT or [`save_pretrained`](Self::save_pretrained) wrote. Their
    /// dropout starts in evaluation mode. Any of the model's own weights that the file holds are loaded too, and those
    /// of its `modules_to_save` are untied as by [`LoraConfig::also_train`].
    ///
    /// # Errors
    /// If a file is missing or damaged, holds a variant such as DoRA, or does not fit the model, which is then as it
    /// was.
    pub fn from_pretrained(model: &impl Module, source: impl Into<Source>) -> Result<Self> {
        let (files, origin) = (source.into().open()?, Origin::of(model));
        let file = files.config(CONFIG)?;
        let (mut config, selection) = (read_options(&file)?, TargetSelection::read(&file)?);
        check_task(&file, origin.as_ref())?;

        let mut weights =
            files.weights_among(&WEIGHTS)?.strip_prefix(PREFIX).rename(|it| it.replace(".base_layer.", "."));
        let origin = origin.filter(|_| !is_of_first_release(&file));
        let file_names = FileNames::of(origin.as_ref());
        weights = file_names.import(model, weights, &mut config.also_train);
        if let Some(origin) = origin {
            weights = crate::layers::transposed(weights, origin.is_transposed);
        }
        config.targets =
            weights.names().filter_map(|name| name.strip_suffix(".lora_A.weight")).map(Into::into).collect();
        config.also_train.retain(|kept| weights.names().any(|name| is_inside(name, kept)));
        if config.targets.is_empty() {
            return Err(files.error("its weights hold no adapter of a `Linear`"));
        }
        let (mut lora, mut state) = config.prepare(model).map_err(|cause| files.error(cause))?;
        lora.adapters.retain(|name, _| config.targets.contains(name));
        lora.check_selection(&file, &selection, file_names)?;
        let is_tied = |name: &str| {
            let shared = state.params.get(name).map(Param::id);
            state.params.values().filter(|param| Some(param.id()) == shared).count() > 1
        };
        if file.flag("ensure_weight_tying", false)?
            && lora.adapters.contains_key("lm_head")
            && is_tied("lm_head.weight")
        {
            return Err(file.error("ensure_weight_tying", "but adapters on embeddings are not implemented"));
        }

        state.params.retain(|name, _| weights.shape(name).is_some() && !lora.fully_trained.contains_key(name));
        lora.buffers.retain(|name, _| weights.shape(name).is_some());
        // The model's new modules go into the next save, even if this file lacks them.
        let new_modules = std::mem::replace(&mut *lora.frozen(), state.params);
        load_unrounded(&weights, &lora.contents())?;
        lora.frozen().extend(new_modules);
        if file.value("base_model_name_or_path").is_some_and(|name| name != "") {
            lora.base_model_info = ABOUT
                .iter()
                .fold(Config::empty(CONFIG), |base_model_info, key| base_model_info.with(key, file.value(key)));
        }
        lora.eval();
        lora.install(model, state.untied);
        Ok(lora)
    }

    /// Checks that the config and the weights adapt the same layers. Where they disagree, PEFT silently follows the
    /// config.
    fn check_selection(&self, file: &Config, selection: &TargetSelection, file_names: FileNames) -> Result<()> {
        let starts_random = file.value("init_lora_weights").is_some_and(|start| start == false);
        for name in &self.layers {
            let is_whole = self.config.also_train.iter().any(|kept| is_inside(name, kept));
            match (self.adapters.contains_key(name), selection.excluding_key(&file_names.module(name))) {
                (true, Some(key)) => {
                    return Err(file.error(key, format!("which leaves out {name:?}, but the weights adapt that too")));
                }
                (false, None) if starts_random && !is_whole => {
                    return Err(file.error("target_modules", format!("but the weights have no adapter for {name:?}")));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn contents(&self) -> AdapterFileContents {
        let mut params = self.frozen().clone();
        params.extend(self.fully_trained.clone());
        AdapterFileContents { adapters: self.adapters.clone(), params, buffers: self.buffers.clone() }
    }

    /// Writes the adapters into `folder`, which is made if need be. PEFT's `PeftModel.from_pretrained` loads it, and so
    /// does each `AutoPeftModel` class if the model came from this crate. The head of a
    /// [`BertClassifier`](crate::BertClassifier) is saved with them, trained or not, and so is a new head of a
    /// [`ResNet`](crate::ResNet).
    ///
    /// # Errors
    /// If a file cannot be written. Each is replaced atomically, the weights first.
    pub fn save_pretrained(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, config, names) = (folder.as_ref(), &self.config, self.file_names);
        let export = |(name, tensor): (String, Tensor)| {
            let tensor = if (self.is_transposed)(&name) { tensor.t() } else { tensor };
            match name.rsplit_once('.').filter(|(layer, _)| self.adapters.contains_key(*layer)) {
                Some((layer, part)) => (format!("{PREFIX}{}.base_layer.{part}", names.module(layer)), tensor),
                None => (format!("{PREFIX}{}", names.tensor(&name)), tensor),
            }
        };
        write_weights(self.contents().state_dict().into_iter().map(export).collect(), folder, WEIGHTS[0])?;

        // Servers look for the short names, so those are written unless they would match other layers too.
        let short = endings(self.adapters.keys());
        let matched = self.layers.iter().filter(|name| short.iter().any(|ending| matches(name, ending))).count();
        let targets =
            if matched == self.adapters.len() { short } else { self.adapters.keys().map(|name| &**name).collect() };
        let targets = names.export_patterns(targets, self.adapters.keys().map(String::as_str));
        // A tie is saved under each of its names, so that a reader who unties it gets the same results.
        let is_listed = |name: &&String| config.also_train.iter().any(|kept| is_inside(name, kept));
        let tied = self.fully_trained.keys().filter(|name| !is_listed(name)).filter_map(|name| name.rsplit_once('.'));
        let tied: BTreeSet<_> = tied.map(|(module, _)| module).collect();
        let whole = config.also_train.iter().map(String::as_str).chain(tied).collect();
        let whole = names.export_patterns(whole, self.fully_trained.keys().map(|name| split(name).0));
        let has_tie =
            self.fully_trained.values().map(Param::id).collect::<BTreeSet<_>>().len() < self.fully_trained.len();
        let alpha = if config.alpha.fract() == 0.0 { Value::from(config.alpha as i64) } else { config.alpha.into() };
        self.base_model_info
            .clone()
            .with("peft_type", "LORA")
            .with("r", config.rank)
            .with("lora_alpha", alpha)
            .with("lora_dropout", config.dropout)
            .with("use_rslora", config.rank_stabilized)
            .with("bias", "none")
            .with("fan_in_fan_out", self.adapters.keys().any(|name| (self.is_transposed)(&format!("{name}.weight"))))
            .with("inference_mode", true)
            .with("target_modules", targets)
            .with("modules_to_save", (!whole.is_empty()).then_some(whole))
            .with("ensure_weight_tying", has_tie.then_some(true))
            .write(&folder.join(CONFIG))
    }
}

/// Loads `weights`, and first widens each 16-bit parameter that would have to round its new values.
fn load_unrounded(weights: &Weights, contents: &AdapterFileContents) -> Result<()> {
    let mut widened = Vec::new();
    for (name, param) in &contents.params {
        let dtype = param.dtype();
        if matches!(dtype, DType::BF16 | DType::F16) && weights.dtype(name).is_some_and(|stored| stored != dtype) {
            param.cast(DType::F32);
            widened.push((param, dtype));
        }
    }
    weights.load_into(contents).inspect_err(|_| widened.iter().for_each(|(param, dtype)| param.cast(*dtype)))
}
