//! Chat messages, and the Jinja chat templates that turn them into a prompt.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use minijinja::Value;
use serde::Deserialize;
use sintered::{Error, Result};

use super::jinja;
use crate::config::Config;
use crate::disk::{read_text, write_text};
use crate::source::ModelFiles;

/// Where `tokenizer_config.json` keeps templates, if they have no files.
pub(super) const KEY: &str = "chat_template";
const DEFAULT: &str = "default";
const DEFAULT_FILE: &str = "chat_template.jinja";
const OTHERS_FOLDER: &str = "additional_chat_templates";

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: usually `system`, `user` or `assistant`.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// A turn of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// A tokenizer's templates by name. Only the default one is run; the others are kept for saving.
#[derive(Clone)]
pub(super) struct ChatTemplates(BTreeMap<String, String>);

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl ChatTemplates {
    /// Those that have files in `folder`, or else those in the config.
    pub fn read(files: &ModelFiles, config: &Config, folder: &Path) -> Result<Self> {
        let default = files.find(DEFAULT_FILE)?.map(|path| (DEFAULT.to_owned(), path));
        let mut templates = BTreeMap::new();
        for (name, path) in default.into_iter().chain(other_files(folder)?) {
            templates.insert(name, read_text(&path)?);
        }
        if !templates.is_empty() {
            return Ok(Self(templates));
        }
        let named = match config.value(KEY) {
            Some(serde_json::Value::Array(_)) => config.get(KEY)?.unwrap_or_default(),
            _ => Vec::from_iter(config.get(KEY)?.map(|template| NamedTemplate { name: DEFAULT.into(), template })),
        };
        if named.iter().any(|named: &NamedTemplate| named.name.is_empty() || named.name.contains(['/', '\\', ':'])) {
            return Err(config.error(KEY, "but the name of each template must do as that of a file"));
        }
        Ok(Self(named.into_iter().map(|named| (named.name, named.template)).collect()))
    }

    /// Leaves `folder` with these templates and no others.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let path_of = |name: &str| match name {
            DEFAULT => folder.join(DEFAULT_FILE),
            _ => folder.join(OTHERS_FOLDER).join(format!("{name}.jinja")),
        };
        self.0.iter().try_for_each(|(name, template)| write_text(&path_of(name), template))?;
        let there = other_files(folder)?.into_iter().map(|(_, path)| path).chain([path_of(DEFAULT)]);
        let mut stale = there.filter(|path| path.exists() && self.0.keys().all(|name| path_of(name) != *path));
        stale.try_for_each(|path| fs::remove_file(&path).map_err(|cause| Error::file(&path, cause)))
    }

    pub fn default_template(&self) -> Option<&str> {
        self.0.get(DEFAULT).map(String::as_str)
    }
}

/// The names and the paths of the templates that lie in a folder of their own.
fn other_files(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let folder = folder.join(OTHERS_FOLDER);
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let list = || fs::read_dir(&folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
    let named = |path: PathBuf| Some((path.file_name()?.to_str()?.strip_suffix(".jinja")?.to_owned(), path));
    Ok(list().map_err(|cause| Error::file(&folder, cause))?.into_iter().filter_map(named).collect())
}

/// Runs a template with the variables that `transformers` gives it. `special` has the named special tokens, such as
/// `bos_token`.
pub(super) fn render<'a>(
    template: &str,
    special: impl Iterator<Item = (&'a str, &'a str)>,
    messages: &[Message],
) -> Result<String, String> {
    let last = messages.last().ok_or("the conversation has no message")?;
    let turn = |Message { role, content }: &Message| Value::from_iter([("role", role), ("content", content)]);
    let mut variables: BTreeMap<&str, Value> = special.map(|(name, token)| (name, token.into())).collect();
    variables.insert("messages", messages.iter().map(turn).collect());
    variables.insert("add_generation_prompt", (last.role != "assistant").into());
    variables.extend(["tools", "documents"].map(|name| (name, Value::from(()))));
    jinja::render(template, Value::from_iter(variables)).map_err(|cause| cause.to_string())
}
