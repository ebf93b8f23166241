//! The config file, and the library's objects that it stands for. `example.toml` explains each key.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sintered::{Error, Result};
use sintered_nnue::SelfPlay;
use sintered_nnue::chess::{KingBuckets, Position};
use sintered_nnue::export::{Number, Quantisation, SaveList, Saved};
use sintered_nnue::formats::{Filter, Format};
use sintered_nnue::{Architecture, BulletOptimizer, ChessNetwork, Data, Encoder, Output, Target, Tuning};

use crate::fail;
use crate::files::{self, read_toml};
use crate::schedule::Schedule;

pub const EXAMPLE: &str = include_str!("example.toml");
const DEMO: &str = include_str!("demo.toml");
const MAX_GAMES: usize = 1_000_000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    name: Option<String>,
    output: Option<PathBuf>,
    pub seed: u64,
    pub data: DataSection,
    validation: Validation,
    pub network: Architecture,
    pub training: Training,
    pub lr: Option<Schedule>,
    pub wdl: Option<Schedule>,
    optimizer: OptimizerSection,
    export: Export,
    /// Empty for the built-in config.
    #[serde(skip)]
    path: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DataSection {
    files: Vec<PathBuf>,
    format: Option<String>,
    generate: Option<usize>,
    shuffle_buffer: Option<usize>,
    pub workers: Option<usize>,
    pub filter: Filter,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Validation {
    files: Vec<PathBuf>,
    positions: Option<usize>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Training {
    pub superbatches: u64,
    pub batches_per_superbatch: u64,
    pub batch_size: usize,
    pub loss_power: f64,
    win_rate: Option<WinRate>,
    pub start_from: Option<PathBuf>,
    pub fresh_optimizer: bool,
    pub first_superbatch: u64,
}

impl Default for Training {
    fn default() -> Self {
        Self {
            superbatches: 40,
            batches_per_superbatch: 6104,
            batch_size: 16_384,
            loss_power: 2.0,
            win_rate: None,
            start_from: None,
            fresh_optimizer: false,
            first_superbatch: 1,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WinRate {
    offset: f32,
    scale: f32,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OptimizerSection {
    #[serde(deserialize_with = "sintered_nnue::any_case")]
    kind: OptimizerKind,
    corrected: bool,
    settings: Tuning,
    tensors: BTreeMap<String, Tuning>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum OptimizerKind {
    #[default]
    AdamW,
    RAdam,
    Ranger,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Export {
    every: Option<u64>,
    qa: Option<u16>,
    qb: Option<u16>,
    round: Option<bool>,
    saturate: bool,
    list: Vec<ListEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListEntry {
    text: Option<String>,
    bytes: Option<Vec<u8>>,
    tensor: Option<String>,
    r#type: Option<Number>,
    scale: Option<u32>,
    transpose: Option<bool>,
}

impl Config {
    /// Without a path, the built-in one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return toml::from_str(DEMO).map_err(Error::other) };
        let config = Self { path: path.into(), ..read_toml(path)? };
        config.blame("network", config.network.check())?;
        Ok(config)
    }

    /// Names the file and the section that an error is about.
    pub fn blame<T>(&self, section: &str, outcome: Result<T>) -> Result<T> {
        outcome.or_else(|cause| fail(format!("{}: in [{section}], {cause}", self.path.display())))
    }

    /// Where a path of the config leads.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("net")
    }

    pub fn output(&self) -> Result<Output> {
        let folder = self.resolve(self.output.as_deref().unwrap_or(Path::new("checkpoints")));
        let output = Output::new(folder, self.name()).export_every(self.export.every.unwrap_or(10));
        let Training { loss_power, win_rate, start_from, .. } = &self.training;
        let fixed = serde_json::json!({
            "data.filter": self.data.filter, "network": self.network, "training.loss_power": loss_power,
            "training.win_rate": win_rate, "training.start_from": start_from, "lr": self.lr, "wdl": self.wdl,
            "optimizer": self.optimizer,
        });
        let output = output.save_list(self.save_list()?);
        Ok(settings("", &fixed).into_iter().fold(output, |output, (key, value)| output.setting(key, value)))
    }

    /// The positions to train on, and those to validate with.
    pub fn positions(&self) -> Result<(Data<Position>, Vec<Position>)> {
        let mut data = self.training_data()?;
        let validation = match &self.validation {
            Validation { files, positions } if files.is_empty() => data.hold_out(positions.unwrap_or(0))?,
            Validation { files, positions } => match self.open(files)?.first(positions.unwrap_or(1_000_000))? {
                none if none.is_empty() => self.blame("validation", fail("no position passes the filter"))?,
                some => some,
            },
        };
        Ok((data, validation))
    }

    pub fn training_data(&self) -> Result<Data<Position>> {
        let DataSection { files, generate, filter, shuffle_buffer, .. } = &self.data;
        let data = match (files.is_empty(), *generate) {
            (false, None) => self.open(files)?,
            (true, Some(games @ 1..=MAX_GAMES)) => {
                crate::say(format!("playing {games} games to learn from"));
                SelfPlay::new(games, self.seed).positions(&filter.or(Filter::usual(Format::Viri)))?.into()
            }
            (true, Some(games)) => {
                self.blame("data", fail(format!("`generate` must be from 1 to {MAX_GAMES}, not {games}")))?
            }
            _ => self.blame("data", fail("give one of `files` and `generate`"))?,
        };
        Ok(if let Some(positions) = *shuffle_buffer { data.shuffle_buffer(positions) } else { data })
    }

    /// Whether it names files, and they are all there.
    pub fn has_files(&self) -> bool {
        !self.data.files.is_empty() && self.data.files.iter().all(|path| self.resolve(path).exists())
    }

    fn open(&self, paths: &[PathBuf]) -> Result<Data<Position>> {
        let format = self.blame("data", self.data.format.as_deref().map(str::parse).transpose())?;
        let paths: Vec<_> = paths.iter().map(|path| self.resolve(path)).collect();
        files::open_data(files::list(&paths, format, "`format` in [data]")?, self.data.filter)
    }

    pub fn encoder(&self) -> Result<Encoder<KingBuckets>> {
        let encoder = self.network.encoder()?;
        match self.training.win_rate {
            None => Ok(encoder),
            Some(WinRate { offset, scale }) if scale > 0.0 && (offset + scale).is_finite() => {
                Ok(encoder.target(Target::WinRate { offset, scale }))
            }
            Some(_) => self.blame("training", fail("`win_rate` needs a finite `offset` and a `scale` above 0")),
        }
    }

    pub fn optimizer(&self, network: &ChessNetwork) -> Result<BulletOptimizer> {
        let OptimizerSection { kind, corrected, settings, tensors } = &self.optimizer;
        let optimizer = match kind {
            OptimizerKind::AdamW => BulletOptimizer::adamw(network),
            OptimizerKind::RAdam => BulletOptimizer::radam(network),
            OptimizerKind::Ranger => BulletOptimizer::ranger(network),
        };
        self.blame("optimizer.settings", optimizer.tune_all(*settings))?;
        for (name, tuning) in tensors {
            self.blame(&format!("optimizer.tensors.{name}"), optimizer.tune(name, *tuning))?;
        }
        Ok(optimizer.corrected(*corrected))
    }

    pub fn save_list(&self) -> Result<SaveList> {
        let Export { qa, qb, round, saturate, ref list, .. } = self.export;
        let mut usual = Quantisation::default();
        (usual.qa, usual.qb) = (qa.unwrap_or(usual.qa), qb.unwrap_or(usual.qb));
        (usual.round, usual.saturate) = (round.unwrap_or(usual.round), saturate);
        if list.is_empty() {
            return Ok(usual.save_list(&self.network));
        }
        let fold = self.network.factoriser && list.iter().all(|entry| entry.tensor.as_deref() != Some("l0f"));
        let entry = |entry: &ListEntry| match entry {
            ListEntry { text: None, bytes: None, tensor: Some(name), r#type, scale, transpose } => {
                let saved = Saved::tensor(name).quantise(r#type.unwrap_or(Number::F32), scale.unwrap_or(1));
                let saved = if fold && name == "l0w" { saved.fold_factoriser() } else { saved };
                let saved = if *transpose == Some(true) { saved.transpose() } else { saved };
                Ok(saved.round(usual.round).saturate(saturate))
            }
            ListEntry { text, bytes, tensor: None, r#type: None, scale: None, transpose: None }
                if text.is_some() != bytes.is_some() =>
            {
                Ok(Saved::bytes(text.clone().map(String::into_bytes).or(bytes.clone()).unwrap_or_default()))
            }
            _ => fail("an entry of `list` is `text` alone, `bytes` alone, or a `tensor` with its options"),
        };
        let entries: Vec<_> = self.blame("export", list.iter().map(entry).collect())?;
        Ok(SaveList::new(entries).describing(&self.network))
    }
}

/// Each value under its dotted key, so that a refusal to resume names just those that differ.
fn settings(key: &str, value: &Value) -> Vec<(String, String)> {
    let inside = |name: &dyn std::fmt::Display, part| settings(format!("{key}.{name}").trim_start_matches('.'), part);
    match value {
        Value::Null => Vec::new(),
        Value::Object(fields) => fields.iter().flat_map(|(name, field)| inside(name, field)).collect(),
        Value::Array(stages) if stages.iter().any(Value::is_object) => {
            (1..).zip(stages).flat_map(|(number, stage)| inside(&number, stage)).collect()
        }
        Value::String(text) => vec![(key.into(), text.clone())],
        _ => vec![(key.into(), value.to_string())],
    }
}
