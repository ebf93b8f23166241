//! Where a model's files come from: a folder, or a repository of the Hugging Face Hub.

#[cfg(feature = "hub")]
mod hub;

use std::path::{Component, Path, PathBuf};

use sintered::io::Weights;
use sintered::{Error, Result};

use crate::config::Config;
use crate::origin::{ModelTask, Origin};

/// The files that may hold a model's weights, in order of preference.
const WEIGHT_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// The optional files that most models of their kind have, and that change results. One of these is never taken to be
/// absent just because it is not in the hub's cache.
const USUAL_FILES: [&str; 7] = [
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "modules.json",
    "preprocessor_config.json",
    "sentence_bert_config.json",
    "tokenizer_config.json",
];

/// What to do about a file of which the hub's cache knows nothing, when the hub cannot be asked.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfUnknown {
    Fail,
    AssumeAbsent,
}

/// How a model holds the matrices of its linear layers and embeddings. Everything else is `f32`, and so is all
/// arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WeightFormat {
    /// `bf16` or `f16` if the file stores them in that dtype, and otherwise `f32`.
    #[default]
    Stored,
    /// `f32`. The optimiser then needs no master weights.
    F32,
    /// `bf16`.
    BF16,
    /// `f16`.
    F16,
    /// 8-bit quantisation, as [`QuantizedWeight`](sintered::nn::QuantizedWeight)s. It is for language models only.
    Int8,
}

/// A model's folder or, with the feature `hub`, its name, and how to load it.
///
/// A plain path or name converts to a source. If a folder of that name exists, it is used instead of the hub.
///
/// ```
/// use sintered_models::prelude::*;
///
/// let source = Source::new("HuggingFaceTB/SmolLM2-135M-Instruct").revision("main").weights(WeightFormat::Int8);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Source {
    location: PathBuf,
    revision: Option<String>,
    pub(crate) format: WeightFormat,
    pub(crate) ignores_adapter: bool,
}

impl Source {
    /// The folder or the model's name on the hub.
    pub fn new(location: impl AsRef<Path>) -> Self {
        Self {
            location: location.as_ref().into(),
            revision: None,
            format: WeightFormat::Stored,
            ignores_adapter: false,
        }
    }

    /// The branch, tag or commit of a model that is given by name. By default it is `main`.
    pub fn revision(self, revision: impl Into<String>) -> Self {
        Self { revision: Some(revision.into()), ..self }
    }

    /// How to hold the weights.
    pub fn weights(self, format: WeightFormat) -> Self {
        Self { format, ..self }
    }

    /// Loads only the model from a source that also holds an adapter of PEFT's. Such a source is otherwise refused,
    /// since its files do not say whether the adapter has been merged.
    pub fn without_adapter(self) -> Self {
        Self { ignores_adapter: true, ..self }
    }

    pub(crate) fn open(&self) -> Result<ModelFiles> {
        let refuse = |cause: &str| Err(Error::file(&self.location, cause));
        if self.location.is_dir() {
            return match self.revision {
                Some(_) => refuse("it is a folder, which has no revisions"),
                None => Ok(ModelFiles::in_folder(&self.location)),
            };
        }
        if self.location.exists() {
            return refuse("it is a file; give the folder that holds the model's files");
        }
        match self.location.to_str().filter(|name| is_model_name(name)) {
            None => refuse("there is no such folder"),
            #[cfg(not(feature = "hub"))]
            Some(_) => refuse("there is no such folder; to download a model by name, turn on the feature `hub`"),
            #[cfg(feature = "hub")]
            Some(name) => {
                let repository = hub::Repository::new(name, self.revision.as_deref())?;
                Ok(ModelFiles {
                    location: self.location.clone(),
                    revision: self.revision.clone(),
                    repository: Some(repository),
                })
            }
        }
    }
}

impl<P: AsRef<Path>> From<P> for Source {
    fn from(location: P) -> Self {
        Self::new(location)
    }
}

impl From<&Self> for Source {
    fn from(source: &Self) -> Self {
        source.clone()
    }
}

/// Whether this is `name` or `owner/name` by the hub's rules.
fn is_model_name(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split('/').count() <= 2 && text.split('/').all(is_part)
}

/// The files of an open [`Source`].
#[expect(missing_debug_implementations, reason = "users cannot name it")]
pub struct ModelFiles {
    location: PathBuf,
    revision: Option<String>,
    #[cfg(feature = "hub")]
    repository: Option<hub::Repository>,
}

impl ModelFiles {
    fn in_folder(folder: &Path) -> Self {
        Self {
            location: folder.into(),
            revision: None,
            #[cfg(feature = "hub")]
            repository: None,
        }
    }

    /// The origin of a model that is built from these files for `task`.
    pub(crate) fn origin(&self, task: ModelTask) -> Origin {
        let (name, revision) = (self.location.to_string_lossy().into(), self.revision.clone());
        Origin { name, revision, task, new_modules: Vec::new(), is_transposed: |_| false, file_name: None }
    }

    /// An error about the model as a whole.
    pub(crate) fn error(&self, cause: impl Into<String>) -> Error {
        Error::file(&self.location, cause.into())
    }

    /// Where a file is on the disk, once any download has ended. `None` if the model has no such file.
    pub(crate) fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        self.locate(name, if USUAL_FILES.contains(&name) { IfUnknown::Fail } else { IfUnknown::AssumeAbsent })
    }

    #[cfg_attr(not(feature = "hub"), expect(unused_variables, reason = "a folder leaves nothing unknown"))]
    fn locate(&self, name: &str, if_unknown: IfUnknown) -> Result<Option<PathBuf>> {
        if name.contains('\\') || !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(self.error(format!("the file {name:?} is not inside the model's folder")));
        }
        #[cfg(feature = "hub")]
        if let Some(repository) = &self.repository {
            return repository.fetch(name, if_unknown);
        }
        Ok(Some(self.location.join(name)).filter(|path| path.exists()))
    }

    pub(crate) fn require(&self, name: &str) -> Result<PathBuf> {
        self.locate(name, IfUnknown::Fail)?.ok_or_else(|| self.error(format!("it has no {name}")))
    }

    pub(crate) fn config(&self, name: &str) -> Result<Config> {
        Config::read(&self.require(name)?)
    }

    pub(crate) fn optional_config(&self, name: &str) -> Result<Option<Config>> {
        self.find(name)?.map(|path| Config::read(&path)).transpose()
    }

    /// As [`ModelFiles::optional_config`], for a file that seldom matters. Offline, it counts as absent if it is not
    /// cached.
    #[cfg(feature = "text")]
    pub(crate) fn config_if_cached(&self, name: &str) -> Result<Option<Config>> {
        self.locate(name, IfUnknown::AssumeAbsent)?.map(|path| Config::read(&path)).transpose()
    }

    /// The weights in the first of `names` that is there.
    pub(crate) fn weights_among(&self, names: &[&str]) -> Result<Weights> {
        // Offline, a file that is cached is preferred to an error about an earlier one that is not.
        let passes = [IfUnknown::AssumeAbsent, IfUnknown::Fail];
        for (name, if_unknown) in passes.into_iter().flat_map(|pass| names.iter().map(move |name| (name, pass))) {
            let Some(path) = self.locate(name, if_unknown)? else { continue };
            #[cfg(feature = "hub")]
            if self.repository.is_some() && name.ends_with(".index.json") {
                let map = Config::read(&path)?.get::<std::collections::BTreeMap<String, String>>("weight_map")?;
                let shards: std::collections::BTreeSet<_> = map.unwrap_or_default().into_values().collect();
                shards.iter().try_for_each(|shard| self.require(shard).map(drop))?;
            }
            return Weights::open(path);
        }
        Err(self.error(format!("it has no weights: none of {}", names.join(", "))))
    }

    /// The weights of the model whose `config.json` this is.
    pub(crate) fn weights(&self, config: &Config) -> Result<Weights> {
        match config.get::<String>("transformers_weights")? {
            Some(name) => self.weights_among(&[&name]),
            None => self.weights_among(&WEIGHT_FILES),
        }
    }
}
