//! What a checkpoint keeps to recognise a run, where the general trainer's own checks would not do.
//!
//! The data is known by checksums of its files, since sampling its batches would fill the shuffle buffer several times.
//! The schedules are compared at the saved run's length, since raising `superbatches` stretches some of them.

use serde::{Deserialize, Serialize};
use sintered::train::frontend::ScheduleSamples;

use super::settings::Settings;
use super::timeline::Timeline;
use crate::data::Checksum;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct DataChecksums {
    /// One for each file. There are none if the data has to be mended before the run can go on.
    pub training: Vec<Checksum>,
    pub validation: Option<u32>,
}

impl DataChecksums {
    /// A line for each way in which `now` differs from these saved checksums.
    pub fn differences(&self, now: &Self) -> Vec<String> {
        let mut differences = Vec::new();
        // Another list of files is named by the checkpoint's settings.
        let has_same_files = self.training.iter().map(|file| &file.name).eq(now.training.iter().map(|file| &file.name));
        if has_same_files {
            let changed = self.training.iter().zip(&now.training).filter(|(was, is)| was.crc32c != is.crc32c);
            differences.extend(changed.map(|(file, _)| format!("the contents of {} have changed", file.name)));
        }
        // The best checkpoint would be chosen among losses that cannot be compared.
        if self.validation.zip(now.validation).is_some_and(|(was, is)| was != is) {
            differences.push("the validation positions have changed".into());
        }
        differences
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct RunRecord {
    data: DataChecksums,
    timeline: Timeline,
    lr: ScheduleSamples,
    wdl: ScheduleSamples,
}

impl RunRecord {
    /// The record of a run that has had `step` steps.
    pub fn new(settings: &Settings<'_>, data: DataChecksums, step: u64) -> Self {
        let timeline = settings.timeline;
        let sample = |curve| ScheduleSamples::of(&timeline.schedule(curve), step as usize);
        Self { data, timeline, lr: sample(&settings.lr), wdl: sample(&settings.wdl) }
    }

    /// A line for each way in which the program that has these `settings` and this `data` differs from the record.
    pub fn differences(&self, settings: &Settings<'_>, data: &DataChecksums) -> Vec<String> {
        let mut differences = self.data.differences(data);
        differences.extend(self.lr.difference("the learning rate", &self.timeline.schedule(&settings.lr)));
        differences.extend(self.wdl.difference("the wdl blend", &self.timeline.schedule(&settings.wdl)));
        differences
    }
}
