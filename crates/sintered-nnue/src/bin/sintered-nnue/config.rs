//! The config file, and the library's objects that it stands for. `example.toml` explains each key.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sintered::{Error, Result};
use sintered_nnue::SelfPlay;
use sintered_nnue::chess::{KingBuckets, Position};
use sintered_nnue::export::{Number, Quantisation, SaveList, Saved};
use sintered_nnue::formats::{Filter, Format};
use sintered_nnue::{Architecture, BulletOptimizer, ChessNetwork, Data, Encoder, Output, Target, Tuning};

use crate::files::{self, read_toml};
use crate::report::{fail, say};
use crate::schedule::ScheduleSection;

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
    validation: ValidationSection,
    pub network: Architecture,
    pub training: TrainingSection,
    pub lr: Option<ScheduleSection>,
    pub wdl: Option<ScheduleSection>,
    optimizer: OptimizerSection,
    export: ExportSection,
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
struct ValidationSection {
    files: Vec<PathBuf>,
    positions: Option<usize>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrainingSection {
    pub superbatches: u64,
    pub batches_per_superbatch: u64,
    pub batch_size: usize,
    pub loss_power: f64,
    win_rate: Option<WinRate>,
    pub start_from: Option<PathBuf>,
    pub fresh_optimizer: bool,
    pub first_superbatch: u64,
}

impl Default for TrainingSection {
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
struct ExportSection {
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

impl ListEntry {
    fn to_saved(&self, quantisation: &Quantisation, folds_factoriser: bool) -> Result<Saved> {
        let has_options = self.r#type.is_some() || self.scale.is_some() || self.transpose.is_some();
        match (&self.tensor, &self.text, &self.bytes) {
            (Some(name), None, None) => {
                let mut saved =
                    Saved::tensor(name).quantise(self.r#type.unwrap_or(Number::F32), self.scale.unwrap_or(1));
                if folds_factoriser && name == "l0w" {
                    saved = saved.fold_factoriser();
                }
                if self.transpose == Some(true) {
                    saved = saved.transpose();
                }
                Ok(saved.round(quantisation.round).saturate(quantisation.saturate))
            }
            (None, Some(text), None) if !has_options => Ok(Saved::bytes(text.clone().into_bytes())),
            (None, None, Some(bytes)) if !has_options => Ok(Saved::bytes(bytes.clone())),
            _ => fail("an entry of `list` is `text` alone, `bytes` alone, or a `tensor` with its options"),
        }
    }
}

impl Config {
    /// Without a path, the built-in one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return toml::from_str(DEMO).map_err(Error::other) };
        let config = Self { path: path.into(), ..read_toml(path)? };
        config.in_section("network", config.network.check())?;
        Ok(config)
    }

    /// Adds the config's path and the name of a section to an error.
    pub fn in_section<T>(&self, section: &str, outcome: Result<T>) -> Result<T> {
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
        let TrainingSection { loss_power, win_rate, start_from, .. } = &self.training;
        // A resumed run must have the same values for these.
        let fixed = serde_json::json!({
            "data.filter": self.data.filter, "network": self.network, "training.loss_power": loss_power,
            "training.win_rate": win_rate, "training.start_from": start_from, "lr": self.lr, "wdl": self.wdl,
            "optimizer": self.optimizer,
        });
        Ok(output.save_list(self.save_list()?).settings_from_json(&fixed))
    }

    /// The positions to train on, and those to validate with.
    pub fn positions(&self) -> Result<(Data<Position>, Vec<Position>)> {
        let mut data = self.training_data()?;
        let validation = match &self.validation {
            ValidationSection { files, positions } if files.is_empty() => data.hold_out(positions.unwrap_or(0))?,
            ValidationSection { files, positions } => match self.open(files)?.first(positions.unwrap_or(1_000_000))? {
                none if none.is_empty() => self.in_section("validation", fail("no position passes the filter"))?,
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
                say(format!("playing {games} games to learn from"));
                SelfPlay::new(games, self.seed).positions(&filter.or(Filter::usual(Format::Viri)))?.into()
            }
            (true, Some(games)) => {
                self.in_section("data", fail(format!("`generate` must be from 1 to {MAX_GAMES}, not {games}")))?
            }
            _ => self.in_section("data", fail("give one of `files` and `generate`"))?,
        };
        Ok(if let Some(positions) = *shuffle_buffer { data.shuffle_buffer(positions) } else { data })
    }

    /// Whether it names files, and they are all there.
    pub fn has_files(&self) -> bool {
        !self.data.files.is_empty() && self.data.files.iter().all(|path| self.resolve(path).exists())
    }

    fn open(&self, paths: &[PathBuf]) -> Result<Data<Position>> {
        let format = self.in_section("data", self.data.format.as_deref().map(str::parse).transpose())?;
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
            Some(_) => self.in_section("training", fail("`win_rate` needs a finite `offset` and a `scale` above 0")),
        }
    }

    pub fn optimizer(&self, network: &ChessNetwork) -> Result<BulletOptimizer> {
        let OptimizerSection { kind, corrected, settings, tensors } = &self.optimizer;
        let optimizer = match kind {
            OptimizerKind::AdamW => BulletOptimizer::adamw(network),
            OptimizerKind::RAdam => BulletOptimizer::radam(network),
            OptimizerKind::Ranger => BulletOptimizer::ranger(network),
        };
        self.in_section("optimizer.settings", optimizer.tune_all(*settings))?;
        for (name, tuning) in tensors {
            self.in_section(&format!("optimizer.tensors.{name}"), optimizer.tune(name, *tuning))?;
        }
        Ok(optimizer.corrected(*corrected))
    }

    pub fn save_list(&self) -> Result<SaveList> {
        let ExportSection { qa, qb, round, saturate, ref list, .. } = self.export;
        let mut usual = Quantisation::default();
        (usual.qa, usual.qb) = (qa.unwrap_or(usual.qa), qb.unwrap_or(usual.qb));
        (usual.round, usual.saturate) = (round.unwrap_or(usual.round), saturate);
        if list.is_empty() {
            return Ok(usual.save_list(&self.network));
        }
        // The factoriser is folded into the first layer, unless the list saves it as a tensor of its own.
        let folds_factoriser =
            self.network.factoriser && list.iter().all(|entry| entry.tensor.as_deref() != Some("l0f"));
        let entry = |entry: &ListEntry| entry.to_saved(&usual, folds_factoriser);
        let entries: Vec<_> = self.in_section("export", list.iter().map(entry).collect())?;
        Ok(SaveList::new(entries).describing(&self.network))
    }
}
