//! Migrates a run of format 1, whose checkpoints the general trainer did not write.
//!
//! | In format 1 | In format 2 |
//! |---|---|
//! | the tensors `network.*`, `optimizer.*` and `sintered.random` | the same |
//! | the tensor `position.place` | the stream loader's state, under `loader.` |
//! | the tensor `position.sums` | the trainer's sums of the loss, under `trainer.` |
//! | `fingerprints.json`, beside the checkpoints | the checkpoint's settings and its [record](super::run_record) |
//! | `log.txt` and `validation.txt` | `log.csv`, from which those two are then written |
//!
//! The old checkpoints stay as they are, and the next one that is saved has format 2.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use sintered::train::Checkpoint;
use sintered::train::frontend::{History, LossSum, Migration, write_history};
use sintered::{DType, Result, Tensor};

use super::bullet_logs::{self, BATCHES_PER_LINE};
use super::curve::{Curve, Time};
use super::folders::{FINGERPRINTS, LOG, VALIDATION_LOG};
use super::run_record::DataChecksums;
use super::settings::Settings;
use super::timeline::Timeline;
use crate::data::Checksum;
use crate::error::in_file;
use crate::{Architecture, json};

/// The setting that has the version of a run's format.
pub(super) const VERSION_SETTING: &str = "the version of the run's format";
/// Another system's `cos` or `powf` may round differently.
const RATE_TOLERANCE: f64 = 1e-9;

/// Gives the loader's state for a number of steps and the tensor `position.place`.
pub(super) type ConvertPosition<'a> = &'a dyn Fn(u64, &Tensor) -> Result<BTreeMap<String, Tensor>>;

/// The program that is about to resume the run.
pub(super) struct Program<'a> {
    pub settings: &'a Settings<'a>,
    pub data: &'a DataChecksums,
    pub target: &'a str,
    /// The settings that format 2 has and that format 1 lacked, or kept in `fingerprints.json`.
    pub new_settings: &'a [(String, String)],
    pub convert_position: ConvertPosition<'a>,
}

/// Gives a checkpoint of format 1 the tensors and settings of format 2. `None` if it has another format.
pub(super) fn migrate(checkpoint: &mut Checkpoint, folder: &Path, program: &Program<'_>) -> Result<Option<Migration>> {
    if checkpoint.setting(VERSION_SETTING) != Some("1") {
        return Ok(None);
    }
    let settings = checkpoint.settings_mut();
    settings.remove(VERSION_SETTING);
    for (name, value) in program.new_settings {
        settings.entry(name.clone()).or_insert_with(|| value.clone());
    }

    let (step, tensors) = (checkpoint.step(), checkpoint.tensors_mut());
    let damaged = || in_file(folder, format!("the checkpoint of step {step} lacks the run's position"));
    let place = tensors.remove("position.place").ok_or_else(damaged)?;
    let sums = tensors.remove("position.sums").filter(|sums| sums.dtype() == DType::F64).ok_or_else(damaged)?;
    let sums = <[f64; 2]>::try_from(sums.try_to_vec::<f64>()?).map_err(|_| damaged())?;

    let mut migration = split_losses(step, sums, program.settings);
    match (program.convert_position)(step, &place) {
        Ok(state) => tensors.extend(state.into_iter().map(|(name, value)| (format!("loader.{name}"), value))),
        // The run had another number of files, which the refusal will list among the other differences.
        Err(error) => migration.differences.push(error.to_string()),
    }
    // A run that has no such file resumes without these checks.
    let fingerprints = folder.join(FINGERPRINTS);
    if fingerprints.exists() {
        migration.differences.extend(json::read_versioned::<Fingerprints>(&fingerprints, 1)?.differences(program));
    }
    Ok(Some(migration))
}

/// Format 1 has two sums of the batches' mean losses: since the superbatch began, and since the last line of the log.
fn split_losses(step: u64, [superbatch_sum, unlogged_sum]: [f64; 2], settings: &Settings<'_>) -> Migration {
    let batch_size = settings.batch_size as f64;
    let loss_sum = |sum: f64, batches: u64| LossSum { sum: sum * batch_size, items: batches as f64 * batch_size };
    let (none, differences) = (LossSum::default(), Vec::new());
    match step % settings.timeline.batches {
        // A superbatch that had ended had always been logged and validated before it was saved.
        0 => {
            let last_interval = loss_sum(superbatch_sum, settings.timeline.batches);
            Migration { validated_step: step, last_interval, logged: none, unlogged: none, differences }
        }
        batches => {
            let unlogged_batches = batches % BATCHES_PER_LINE;
            Migration {
                validated_step: step - batches,
                last_interval: none,
                logged: loss_sum(superbatch_sum - unlogged_sum, batches - unlogged_batches),
                unlogged: loss_sum(unlogged_sum, unlogged_batches),
                differences,
            }
        }
    }
}

/// Writes the general trainer's log from the two logs of format 1, up to the `step` that has been resumed.
pub(super) fn migrate_logs(folder: &Path, timeline: Timeline, step: u64) -> Result<()> {
    let training = bullet_logs::read(&folder.join(LOG), timeline, step)?;
    let validation = bullet_logs::read(&folder.join(VALIDATION_LOG), timeline, step)?;
    write_history(folder, &History { training, validation })
}

/// The contents of `fingerprints.json`.
#[derive(Deserialize)]
struct Fingerprints {
    data: Vec<Checksum>,
    validation: Option<u32>,
    target: String,
    network: Option<Architecture>,
    /// The run's last superbatch when the schedules were sampled.
    last_superbatch: u64,
    rates: Vec<SampledRates>,
}

#[derive(Deserialize)]
struct SampledRates {
    superbatch: u64,
    batch: u64,
    lr: f64,
    wdl: f64,
}

impl Fingerprints {
    fn differences(&self, program: &Program<'_>) -> Vec<String> {
        let data = DataChecksums { training: self.data.clone(), validation: self.validation };
        let mut differences = data.differences(program.data);
        if self.target != program.target {
            differences.push(format!("the target was {}, but is now {}", self.target, program.target));
        }
        if let (Some(trained), Some(network)) = (&self.network, Architecture::of(program.settings.network)) {
            differences.extend(network.check_trained_as(trained).err().map(|cause| cause.to_string()));
        }
        differences.extend(self.first_change("learning rate", &program.settings.lr, |rates| rates.lr));
        differences.extend(self.first_change("wdl blend", &program.settings.wdl, |rates| rates.wdl));
        differences
    }

    /// Describes the first sample that `curve` does not give.
    fn first_change(&self, name: &str, curve: &Curve, saved: fn(&SampledRates) -> f64) -> Option<String> {
        self.rates.iter().find_map(|rates @ &SampledRates { superbatch, batch, .. }| {
            let (was, is) = (saved(rates), curve.at(Time { superbatch, batch, last: self.last_superbatch }));
            let is_same = (was - is).abs() <= RATE_TOLERANCE * was.abs() + f64::EPSILON;
            let moment = format!("batch {} of superbatch {superbatch}", batch + 1);
            (!is_same).then(|| format!("the {name} of {moment} was {}, but is now {}", was as f32, is as f32))
        })
    }
}
