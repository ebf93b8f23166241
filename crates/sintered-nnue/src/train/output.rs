//! Where a run keeps its checkpoints and its exports.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::export::SaveList;

/// What a [`Trainer`](crate::Trainer) writes, and where.
///
/// | In the folder | Holds |
/// |---|---|
/// | `<name>/` | [checkpoints](sintered::train::Checkpoints), after each superbatch and on a stop; `log.txt`, `validation.txt` and `loss.svg`; and the files of a [`RunLog`](sintered::train::RunLog) |
/// | `<name>-<n>/` | as bullet's: `optimiser_state/`, `log.txt`, and the files of the save list |
/// | `<name>.old-<k>/` | the checkpoints, logs and exports whose place a later run took |
///
/// A run that finds a checkpoint goes on from it, and ends with the weights of one that was never stopped. It refuses
/// to if the data, a schedule, the target or a [`setting`](Self::setting) has changed. In a checkpoint, the network is
/// called `network`.
///
/// An export is never written over. A new run that finds exports from its first superbatch on is refused, unless it is
/// a [`restart`](Self::restart).
#[derive(Clone, Debug)]
pub struct Output {
    pub(super) folder: PathBuf,
    pub(super) name: String,
    every: u64,
    pub(super) save_list: Option<SaveList>,
    pub(super) restart: bool,
    pub(super) settings: Vec<(String, String)>,
}

impl Output {
    /// A run of this name, which exports after every tenth superbatch and after the last.
    pub fn new(folder: impl AsRef<Path>, name: impl Into<String>) -> Self {
        let (folder, name) = (folder.as_ref().into(), name.into());
        Self { folder, name, every: 10, save_list: None, restart: false, settings: Vec::new() }
    }

    /// Exports after this many superbatches and each multiple of it, and after the last. With 0, only then.
    #[must_use]
    pub fn export_every(self, superbatches: u64) -> Self {
        Self { every: superbatches, ..self }
    }

    /// Adds `raw.bin`, `quantised.bin` and `quantised.json` to each export.
    #[must_use]
    pub fn save_list(self, list: SaveList) -> Self {
        Self { save_list: Some(list), ..self }
    }

    /// Whether to start again, and not go on from an earlier run of this name. When the new run first has something
    /// to write, the earlier one's checkpoints and logs, and its exports from the first superbatch on, are moved to
    /// `<name>.old-<k>/`.
    #[must_use]
    pub fn restart(self, restart: bool) -> Self {
        Self { restart, ..self }
    }

    /// Records something that the trainer cannot see, such as a loss, a filter or the activation of a network of your
    /// own. It refuses to resume with another value.
    #[must_use]
    pub fn setting(mut self, name: impl Into<String>, value: impl Display) -> Self {
        self.settings.push((name.into(), value.to_string()));
        self
    }

    /// Records each value in `settings` as a [`setting`](Self::setting), under its dotted key.
    #[doc(hidden)]
    #[must_use]
    pub fn settings_from_json(mut self, settings: &Value) -> Self {
        flatten_settings("", settings, &mut self.settings);
        self
    }

    /// The folder of the checkpoints.
    pub fn run_folder(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    /// The folder of the export after a superbatch.
    pub fn export_folder(&self, superbatch: u64) -> PathBuf {
        self.folder.join(format!("{}-{superbatch}", self.name))
    }

    /// Whether there is an export after this superbatch, in a run that ends with `last`.
    pub(super) fn is_due(&self, superbatch: u64, last: u64) -> bool {
        superbatch >= last || superbatch.is_multiple_of(self.every)
    }
}

/// Adds each value inside `value` to `settings` under its dotted key, so that a refusal to resume names just those that
/// differ. The tables of a list are numbered from 1.
pub(super) fn flatten_settings(key: &str, value: &Value, settings: &mut Vec<(String, String)>) {
    let inner_key = |name: &dyn Display| if key.is_empty() { name.to_string() } else { format!("{key}.{name}") };
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| flatten_settings(&inner_key(name), field, settings))
        }
        Value::Array(tables) if tables.iter().any(Value::is_object) => {
            (1..).zip(tables).for_each(|(number, table)| flatten_settings(&inner_key(&number), table, settings));
        }
        Value::String(text) => settings.push((key.into(), text.clone())),
        _ => settings.push((key.into(), value.to_string())),
    }
}
