//! How a crate that is built on the trainer, such as `sintered-nnue`, keeps file names and older formats of its own.

use std::path::{Path, PathBuf};

use crate::train::{Checkpoint, files};
use crate::{Error, Result};

/// The names and habits in which a front end may differ from the plain trainer, whose own are the default.
#[derive(Clone, Debug)]
pub struct Conventions {
    /// How many steps a new run counts as already taken. The schedule starts there too.
    pub first_step: u64,
    /// The name of the model in a checkpoint.
    pub model_name: &'static str,
    /// Where the checkpoints are, inside the run's folder.
    pub checkpoints_folder: &'static str,
    /// The monitored score of a run that has no validation data. If there is no such score, no checkpoint is the best.
    pub monitor_without_validation: &'static str,
    /// Whether `log_every` counts from the last validation, and not from step 0.
    pub counts_logs_from_validation: bool,
    /// Whether the trainer prints a line when it resumes, validates and ends. The progress bar is shown either way.
    pub prints_lines: bool,
    /// Whether steps run as a plain compiled function does. They are then not traced on every call, and the host does
    /// not wait to learn whether a GPU's kernel has failed.
    pub queues_steps: bool,
    /// Whether the schedule's past rates may change with the length of the run. The trainer then leaves it to
    /// [`Frontend::differences`] to recognise the schedule.
    pub schedule_stretches: bool,
    /// Whether a run is saved when its data fails between two steps, before the error is returned.
    pub saves_when_data_fails: bool,
    /// The last line of a refusal to resume, which says how to start a new run.
    pub restart_advice: &'static str,
}

impl Default for Conventions {
    fn default() -> Self {
        Self {
            first_step: 0,
            model_name: "model",
            checkpoints_folder: files::CHECKPOINTS,
            monitor_without_validation: "loss",
            counts_logs_from_validation: false,
            prints_lines: true,
            queues_steps: false,
            schedule_stretches: false,
            saves_when_data_fails: false,
            restart_advice: "To start a new run, choose another folder or call `resume(false)`, which moves this one aside.",
        }
    }
}

/// A front end's part in resuming and replacing the run in a folder. Only rank 0 calls these methods.
pub trait Frontend {
    /// What to keep in the checkpoint of `step`, so that [`differences`](Self::differences) can recognise the run.
    fn record(&self, _step: u64, _data_has_failed: bool) -> Option<String> {
        None
    }

    /// A line for each way in which this program differs from the one that wrote `record`.
    fn differences(&self, _record: &str) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Gives `checkpoint` the tensors and settings that the front end uses today. Only the copy in memory changes. If
    /// the front end wrote it without the trainer, the result tells the trainer how to add its own.
    fn migrate(&self, _checkpoint: &mut Checkpoint) -> Result<Option<Migration>> {
        Ok(None)
    }

    /// Whether an earlier run has left files of the front end's own, which a new run would write over.
    fn has_earlier_files(&self) -> bool {
        false
    }

    /// Moves those files aside, and says where the trainer is to move the log and the checkpoints that are in `folder`.
    fn move_earlier_files(&self, folder: &Path) -> Result<PathBuf> {
        files::make_earlier(folder).map_err(|cause| Error::file(folder, cause))
    }
}

/// What the trainer needs to know to go on from a checkpoint that it did not write.
#[derive(Debug)]
pub struct Migration {
    /// The step of the last validation.
    pub validated_step: u64,
    /// The training losses between the last two validations.
    pub last_interval: LossSum,
    /// The training losses from the last validation to the last log.
    pub logged: LossSum,
    /// The training losses since the last log.
    pub unlogged: LossSum,
    /// A line for each way in which this program differs from the one that wrote the checkpoint.
    pub differences: Vec<String>,
}

/// The losses of some items, added up.
#[derive(Clone, Copy, Debug, Default)]
pub struct LossSum {
    /// The sum of the items' losses.
    pub sum: f64,
    /// How many items there were.
    pub items: f64,
}

pub(super) struct NoFrontend;

impl Frontend for NoFrontend {}
