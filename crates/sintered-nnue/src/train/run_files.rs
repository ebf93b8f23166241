//! The files that a run writes besides the general trainer's: bullet's logs, the loss plot and the exports. Only rank 0
//! has a [`RunFiles`].

use std::cell::Cell;
use std::path::{Path, PathBuf};

use sintered::train::Checkpoint;
use sintered::train::frontend::{Frontend, History, Migration, plot_losses, read_history};
use sintered::{Error, Result, Tensor, atomic};

use super::bullet_logs;
use super::folders::{LOG, PLOT, VALIDATION_LOG, holds_another_export};
use super::format_1::{self, ConvertPosition, Program, VERSION_SETTING};
use super::output::{Output, flatten_settings};
use super::run_record::{DataChecksums, RunRecord};
use super::settings::Settings;
use crate::Architecture;
use crate::data::Checksum;
use crate::error::InFile;
use crate::export::{Weights, state_files};

/// The version of what a run's checkpoints hold, and of the order of the data that their position points into.
const FORMAT_VERSION: u32 = 2;

/// What a run's files need to know of its data, without the type of the positions.
pub(super) struct DataDescription<'r> {
    /// The files with their sizes, and the size of the shuffle buffer.
    pub files: String,
    /// How the encoder turns scores and results into targets.
    pub target: String,
    pub read_checksums: &'r dyn Fn() -> Result<Vec<Checksum>>,
    pub validation_checksum: Option<u32>,
    pub convert_position: ConvertPosition<'r>,
}

pub(super) struct RunFiles<'r> {
    settings: &'r Settings<'r>,
    output: &'r Output,
    data: &'r DataDescription<'r>,
    /// As they were when this process started.
    checksums: DataChecksums,
    /// Whether the run goes on from a checkpoint.
    pub is_resumed: bool,
    /// Whether that checkpoint has format 1.
    is_migrated: Cell<bool>,
    /// For a resumed run, the first superbatch that it trains, until any exports from there on have been moved aside.
    stale_exports_from: Cell<Option<u64>>,
}

impl<'r> RunFiles<'r> {
    /// Checks that the run may use `output`. It writes nothing.
    pub fn new(settings: &'r Settings<'r>, output: &'r Output, data: &'r DataDescription<'r>) -> Result<Self> {
        // A mistake in the save list should not wait for the first export to show.
        if let Some(list) = &output.save_list {
            list.layout(&Weights::of(settings.network))?;
        }
        let checksums = DataChecksums { training: (data.read_checksums)()?, validation: data.validation_checksum };
        output.check_room(settings.timeline)?;
        let (is_resumed, is_migrated, stale_exports_from) = (output.resumes(), Cell::new(false), Cell::new(None));
        Ok(Self { settings, output, data, checksums, is_resumed, is_migrated, stale_exports_from })
    }

    pub fn run_folder(&self) -> PathBuf {
        self.output.run_folder()
    }

    /// The settings that a resumed run must repeat.
    pub fn checkpoint_settings(&self) -> Vec<(String, String)> {
        let own = [
            ("the data", self.data.files.clone()),
            ("the seed", self.settings.seed.to_string()),
            ("the batch size", self.settings.batch_size.to_string()),
            ("the batches in a superbatch", self.settings.timeline.batches.to_string()),
        ];
        let own = own.map(|(name, value)| (name.to_owned(), value));
        [&own[..], &self.settings_since_format_2(), &self.output.settings].concat()
    }

    fn settings_since_format_2(&self) -> Vec<(String, String)> {
        let mut settings =
            vec![(VERSION_SETTING.into(), FORMAT_VERSION.to_string()), ("the target".into(), self.data.target.clone())];
        if let Some(mut network) = Architecture::of(self.settings.network) {
            // This shapes only the first weights, which a checkpoint replaces.
            network.init_inputs = None;
            flatten_settings("network", &serde_json::json!(network), &mut settings);
        }
        settings
    }

    /// Is called once a checkpoint of `step` has been loaded. It gives the losses so far.
    pub fn after_resume(&self, step: u64) -> Result<History> {
        if self.is_migrated.get() {
            format_1::migrate_logs(&self.run_folder(), self.settings.timeline, step)?;
        }
        self.stale_exports_from.set(Some(step / self.settings.timeline.batches + 1));
        read_history(&self.run_folder(), step)
    }

    /// Is called once the checkpoint of `step` has been saved. It writes bullet's logs and the plot from the general
    /// trainer's log, and gives the losses so far.
    pub fn after_checkpoint(&self, step: u64) -> Result<History> {
        // This waits until now so that a run which cannot go on changes nothing.
        let stale_exports = self.stale_exports_from.take().map(|first| self.output.exports_from(first));
        if let Some(exports) = stale_exports.filter(|exports| !exports.is_empty()) {
            self.move_aside(&exports)?;
        }
        let history = read_history(&self.run_folder(), step)?;
        self.write_logs(&history)?;
        Ok(history)
    }

    fn write_logs(&self, history: &History) -> Result<()> {
        let timeline = self.settings.timeline;
        let write = |name: &str, bytes: &[u8]| {
            let path = self.run_folder().join(name);
            atomic::replace(&path, |out| out.write_all(bytes)).in_file(&path)
        };
        write(LOG, &bullet_logs::format(&history.training, timeline))?;
        write(VALIDATION_LOG, &bullet_logs::format(&history.validation, timeline))?;

        let by_superbatch = |losses: &[(u64, f64)]| -> Vec<_> {
            losses.iter().map(|&(step, loss)| (step as f64 / timeline.batches as f64, loss)).collect()
        };
        // There is no plot before the log has its first line.
        let plot = plot_losses("superbatch", &by_superbatch(&history.training), &by_superbatch(&history.validation));
        plot.map_or(Ok(()), |svg| write(PLOT, svg.as_bytes()))
    }

    /// Exports the network after `superbatch` if that is due, and gives the export's folder.
    pub fn export_if_due(&self, superbatch: u64, history: &History) -> Result<Option<PathBuf>> {
        let Settings { network, optimizer, timeline, .. } = *self.settings;
        if !self.output.is_due(superbatch, timeline.last) {
            return Ok(None);
        }
        let mut files = state_files(network, optimizer);
        files.push((LOG, bullet_logs::format(&history.training, timeline)));
        if let Some(list) = &self.output.save_list {
            let advice = "The run is saved, and goes on from here once that is mended.";
            files
                .extend(list.files(&Weights::of(network)).map_err(|cause| Error::other(format!("{cause}\n{advice}")))?);
        }

        let folder = self.output.export_folder(superbatch);
        if holds_another_export(&folder, &files) {
            self.move_aside(std::slice::from_ref(&folder))?;
        }
        // What is still there is the same export, perhaps cut short when the run was killed.
        files.retain(|(name, _)| !folder.join(name).exists());
        atomic::write_folder(&folder, &files)?;
        if !files.is_empty() {
            self.settings.println(format_args!("exported {}", folder.display()));
        }
        Ok(Some(folder))
    }

    /// The files of an earlier run that a new one would write over or be mixed up with.
    fn earlier_files(&self) -> Vec<PathBuf> {
        [self.output.exports_from(self.settings.timeline.first), self.output.bullet_files()].concat()
    }

    fn move_aside(&self, paths: &[PathBuf]) -> Result<PathBuf> {
        let aside = self.output.move_aside(paths)?;
        self.settings.println(format_args!("moved earlier work of this name to {}", aside.display()));
        Ok(aside)
    }
}

impl Frontend for RunFiles<'_> {
    fn record(&self, step: u64, data_has_failed: bool) -> Option<String> {
        let mut checksums = self.checksums.clone();
        // Data that was damaged from the start must change before the run can go on, so its checksums are dropped. Data
        // that was damaged meanwhile gets its old checksums back when it is restored.
        if data_has_failed && (self.data.read_checksums)().is_ok_and(|now| now == checksums.training) {
            checksums.training.clear();
        }
        Some(serde_json::json!(RunRecord::new(self.settings, checksums, step)).to_string())
    }

    fn differences(&self, record: &str) -> Result<Vec<String>> {
        let record: RunRecord = serde_json::from_str(record).in_file(&self.run_folder())?;
        Ok(record.differences(self.settings, &self.checksums))
    }

    fn migrate(&self, checkpoint: &mut Checkpoint) -> Result<Option<Migration>> {
        // Every rank reads all the data, so its position means the same with any number of ranks.
        if let Some(shards) = checkpoint.tensors_mut().get_mut("loader.shards") {
            *shards = Tensor::new(self.settings.group.size() as i64);
        }
        let program = Program {
            settings: self.settings,
            data: &self.checksums,
            target: &self.data.target,
            new_settings: &self.settings_since_format_2(),
            convert_position: self.data.convert_position,
        };
        let migration = format_1::migrate(checkpoint, &self.run_folder(), &program)?;
        self.is_migrated.set(migration.is_some());
        Ok(migration)
    }

    fn has_earlier_files(&self) -> bool {
        !self.earlier_files().is_empty()
    }

    fn move_earlier_files(&self, _run_folder: &Path) -> Result<PathBuf> {
        Ok(self.move_aside(&self.earlier_files())?.join(&self.output.name))
    }
}
