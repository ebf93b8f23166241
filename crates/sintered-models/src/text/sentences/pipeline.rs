//! The files of `sentence-transformers`, which say what is done before the encoder and after it.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use sintered::{Error, Result};

use crate::config::{COUNT, Config};
use crate::source::ModelFiles;
use crate::{Pooling, json, keys};

const MODULES: &str = "modules.json";
const MODEL: &str = "config_sentence_transformers.json";
/// What the names of the transformer's settings may have after `sentence_`. The first that is there counts.
const FAMILIES: [&str; 7] = ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];
/// Each pooling's name, and the flag that older files have for it.
const POOLINGS: [(&str, &str, Pooling); 3] = [
    ("cls", "pooling_mode_cls_token", Pooling::First),
    ("mean", "pooling_mode_mean_tokens", Pooling::Mean),
    ("max", "pooling_mode_max_tokens", Pooling::Max),
];

#[derive(Clone, Debug)]
pub(super) struct SentencePipeline {
    /// What goes before each text.
    pub prompt: String,
    pub lower_case: bool,
    pub max_len: Option<usize>,
    pub pooling: Pooling,
    pub pools_prompt: bool,
    pub normalize: bool,
    /// How many features of a vector are kept.
    pub max_width: usize,
    model: Config,
    transformer: Config,
}

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct ModuleEntry {
    #[serde(rename = "type")]
    class: String,
    #[serde(default)]
    path: String,
}

impl ModuleEntry {
    /// The class without its module if it is one of the library's own, which move between its versions.
    fn kind(&self) -> &str {
        let own = self.class.strip_prefix("sentence_transformers.");
        own.and_then(|class| class.rsplit('.').next()).unwrap_or(&self.class)
    }

    fn config_name(&self) -> String {
        format!("{}/config.json", self.path)
    }
}

fn settings_name(family: &str) -> String {
    format!("sentence_{family}_config.json")
}

fn read_transformer(files: &ModelFiles) -> Result<Config> {
    let mut found = FAMILIES.iter().filter_map(|family| files.optional_config(&settings_name(family)).transpose());
    let is_empty = |config: &Result<Config>| config.as_ref().is_ok_and(|config| config.keys().next().is_none());
    let config = found.find(|config| !is_empty(config)).unwrap_or_else(|| Ok(Config::empty("")))?;
    config.check_keys(&keys::SENTENCE_TRANSFORMER)?;
    config.allow_only("transformer_task", "feature-extraction")?;
    config.allow_only(
        "modality_config",
        json!({ "text": { "method": "forward", "method_output_name": "last_hidden_state" } }),
    )?;
    config.allow_only("module_output_name", "token_embeddings")?;
    Ok(config)
}

fn pooling_of(config: &Config) -> Result<Pooling> {
    config.check_keys(&keys::POOLING)?;
    let (mut key, mut modes) = ("pooling_mode", Vec::new());
    if let Some(named) = config.one_or_many::<String>(key)? {
        modes = named;
    } else {
        for (name, flag, _) in POOLINGS {
            if config.flag(flag, false)? {
                key = flag;
                modes.push(name.into());
            }
        }
    }
    if modes.len() > 1 {
        return Err(config.error(key, "but only one pooling at a time is implemented"));
    }
    let choices = POOLINGS.map(|(name, _, pooling)| (name, pooling));
    config.clone().with("pooling_mode", modes.first()).choice("pooling_mode", Some("mean"), &choices)
}

fn default_prompt(model: &Config) -> Result<String> {
    let mut prompts: BTreeMap<String, Option<String>> = model.get("prompts")?.unwrap_or_default();
    let Some(name) = model.get::<String>("default_prompt_name")? else { return Ok(String::new()) };
    match prompts.remove(&name) {
        Some(prompt) => Ok(prompt.unwrap_or_default()),
        // Every model has these two, which are empty unless it says otherwise.
        None if ["query", "document"].contains(&&*name) => Ok(String::new()),
        None => Err(model.error("default_prompt_name", format!("but the prompts are {:?}", prompts.keys()))),
    }
}

impl SentencePipeline {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let Some(path) = files.find(MODULES)? else { return Self::of_plain_encoder(files) };
        let steps: Vec<ModuleEntry> = json::read(&path)?;
        let kinds: Vec<_> = steps.iter().map(ModuleEntry::kind).collect();
        let is_known = matches!(kinds[..], ["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"]);
        if !is_known || !steps[0].path.is_empty() {
            let known = "a Transformer in the folder itself, a Pooling and perhaps a Normalize";
            return Err(Error::file(&path, format!("it lists {kinds:?}, but only {known} are implemented")));
        }
        let pooling = files.config(&steps[1].config_name())?;
        let normalize = steps.get(2);
        if let Some(step) = normalize.filter(|step| !step.path.is_empty())
            && let Some(config) = files.optional_config(&step.config_name())?
        {
            config.check_keys(&keys::NORMALIZE)?;
            config.allow_only("module_input_name", "sentence_embedding")?;
            config.allow_only("module_output_name", "sentence_embedding")?;
        }
        let model = files.optional_config(MODEL)?.unwrap_or_else(|| Config::empty(MODEL));
        Self::new(model, read_transformer(files)?, &pooling, normalize.is_some())
    }

    /// Without a list of modules, `sentence-transformers` reads none of its files.
    fn of_plain_encoder(files: &ModelFiles) -> Result<Self> {
        let encoder = files.config("config.json")?;
        if encoder.architectures()?.first().is_some_and(|class| class.ends_with("ForCausalLM")) {
            return Err(encoder.error("architectures", "which asks for last-token pooling; that is not implemented"));
        }
        Self::new(Config::empty(""), Config::empty(""), &Config::empty(""), false)
    }

    fn new(model: Config, transformer: Config, pooling: &Config, normalize: bool) -> Result<Self> {
        model.check_keys(&keys::SENTENCE_MODEL)?;
        let kind = "SentenceTransformer";
        model.choice("model_type", (!model.is_null("model_type")).then_some(kind), &[(kind, ())])?;
        let max_len = transformer.value("max_seq_length").map(|_| transformer.in_range("max_seq_length", 0, COUNT));
        Ok(Self {
            prompt: default_prompt(&model)?,
            lower_case: transformer.flag("do_lower_case", false)?,
            max_len: max_len.transpose()?,
            pooling: pooling_of(pooling)?,
            pools_prompt: pooling.flag_on_by_default("include_prompt")?,
            normalize,
            max_width: model.in_range("truncate_dim", *COUNT.end(), COUNT)?,
            model,
            transformer,
        })
    }

    /// Writes each of the files, so that none of an earlier model stays in force. `width` is the encoder's.
    pub fn write(&self, folder: &Path, width: usize) -> Result<()> {
        self.model.write(&folder.join(MODEL))?;
        let transformer = self.transformer.clone().with("max_seq_length", self.max_len);
        transformer.with("do_lower_case", self.lower_case).write(&folder.join(settings_name(FAMILIES[0])))?;

        // These are the names that all versions of the library read.
        let mut pooling = Config::empty("").with("word_embedding_dimension", width);
        for (_, flag, kind) in POOLINGS {
            pooling = pooling.with(flag, kind == self.pooling);
        }
        pooling
            .with("include_prompt", (!self.pools_prompt).then_some(false))
            .write(&folder.join("1_Pooling/config.json"))?;

        let steps = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")];
        let entry = |(index, (kind, path)): (usize, &(&str, &str))| {
            let class = format!("sentence_transformers.models.{kind}");
            json!({ "idx": index, "name": index.to_string(), "path": path, "type": class })
        };
        let steps: Value = steps[..2 + usize::from(self.normalize)].iter().enumerate().map(entry).collect();
        json::write(&folder.join(MODULES), &steps)
    }
}
