//! `fingerprints.json`: what shapes a run but is neither in a checkpoint's tensors nor in its settings.
//!
//! A run that has no such file resumes without these checks.

use std::path::Path;

use serde::{Deserialize, Serialize};
use sintered::Result;

use super::{Time, Trainer};
use crate::data::{Checksum, checksum_of_labels};
use crate::error::in_file;
use crate::{Architecture, Data, Inputs, draft, json};

const VERSION: u32 = 1;
/// The schedules are sampled at the start of about this many superbatches at most.
const MAX_SUPERBATCHES: u64 = 256;
/// Another system's `cos` or `powf` may round differently.
const RATE_TOLERANCE: f64 = 1e-9;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Fingerprints {
    version: u32,
    /// Empty if the data has to be mended before the run can go on.
    pub data: Vec<Checksum>,
    validation: Option<u32>,
    target: String,
    network: Option<Architecture>,
    /// The run's last superbatch when the schedules were sampled. It may be raised, which stretches some of them.
    last_superbatch: u64,
    rates: Vec<Rates>,
}

/// The schedules' values at one moment.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Rates {
    superbatch: u64,
    batch: u64,
    lr: f64,
    wdl: f64,
}

impl Fingerprints {
    pub fn of<I: Inputs>(trainer: &Trainer<'_, I>, data: &Data<I::Position>) -> Result<Self> {
        let length = trainer.length;
        let stride = (length.last - length.first + 1).div_ceil(MAX_SUPERBATCHES) as usize;
        let starts = (length.first - 1..length.last).step_by(stride).map(|done| done * length.batches);
        let powers_of_two = (0..u64::BITS).map(|power| 1 << power).take_while(|&batch| batch < length.batches);
        let warm_up = powers_of_two.map(|batch| (length.first - 1) * length.batches + batch);
        let sample = |step| {
            let Time { superbatch, batch, .. } = length.time(step);
            trainer.rates(step).map(|(lr, wdl)| Rates { superbatch, batch, lr, wdl })
        };
        Ok(Self {
            version: VERSION,
            data: data.checksums()?,
            validation: (!trainer.validation.is_empty()).then(|| checksum_of_labels(&trainer.validation)),
            target: format!("{:?}", trainer.encoder.target),
            network: Architecture::of(trainer.network),
            last_superbatch: length.last,
            rates: starts.chain(warm_up).map(sample).collect::<Result<_>>()?,
        })
    }

    /// Writes them for a run that is about to train on the batch at `next`. What its schedules do from there on may
    /// still change.
    pub fn write(&self, path: &Path, next: Time) -> Result<()> {
        let mut so_far = self.clone();
        so_far.rates.retain(|rates| (rates.superbatch, rates.batch) < (next.superbatch, next.batch));
        draft::replace(path, &json::to_bytes(&so_far))
    }

    /// Refuses, naming each difference, if the run that wrote `path` was another.
    pub fn check<I: Inputs>(&self, path: &Path, trainer: &Trainer<'_, I>) -> Result<()> {
        if !path.exists() {
            return Ok(());
        }
        let (saved, mut faults): (Self, _) = (json::read_versioned(path, VERSION)?, Vec::new());

        // Another list of files is named by the checkpoint's own settings.
        if saved.data.iter().map(|part| &part.name).eq(self.data.iter().map(|part| &part.name)) {
            let changed = saved.data.iter().zip(&self.data).filter(|(was, is)| was.crc32c != is.crc32c);
            faults.extend(changed.map(|(part, _)| format!("the contents of {} have changed", part.name)));
        }
        // The best checkpoint would be chosen among losses that cannot be compared.
        if saved.validation.zip(self.validation).is_some_and(|(was, is)| was != is) {
            faults.push("the validation positions have changed".into());
        }
        if saved.target != self.target {
            faults.push(format!("the target was {}, but is now {}", saved.target, self.target));
        }
        if let Some((trained, network)) = saved.network.as_ref().zip(self.network.as_ref()) {
            faults.extend(network.check_trained_as(trained).err().map(|cause| cause.to_string()));
        }
        faults.extend(saved.changed_schedules(trainer));
        match faults.is_empty() {
            true => Ok(()),
            false => Err(in_file(draft::parent(path), format!("it is of another run: {}", faults.join("; ")))),
        }
    }

    /// For each schedule, the first sample that the trainer's does not give.
    fn changed_schedules<I: Inputs>(&self, trainer: &Trainer<'_, I>) -> impl Iterator<Item = String> {
        let first_change = |name: &str, curve: &super::Curve, saved: fn(&Rates) -> f64| {
            self.rates.iter().filter(|rates| rates.superbatch <= trainer.length.last).find_map(|rates| {
                let Rates { superbatch, batch, .. } = *rates;
                let (was, is) = (saved(rates), curve.at(Time { superbatch, batch, last: self.last_superbatch }));
                let is_same = (was - is).abs() <= RATE_TOLERANCE * was.abs() + f64::EPSILON;
                let moment = format!("batch {} of superbatch {superbatch}", batch + 1);
                (!is_same).then(|| format!("the {name} of {moment} was {}, but is now {}", was as f32, is as f32))
            })
        };
        let lr = first_change("learning rate", &trainer.lr, |rates| rates.lr);
        lr.into_iter().chain(first_change("wdl blend", &trainer.wdl, |rates| rates.wdl))
    }
}
