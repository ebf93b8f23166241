//! Long runs: checkpoints that resume exactly, metrics, progress and logs, and a [`Trainer`] that puts them together.
//! Each part also works in a loop of your own.

mod checkpoint;
mod checkpoints;
mod classes;
mod data_fingerprint;
mod files;
mod finite;
mod loader;
mod log;
mod metrics;
mod outcome;
mod plot;
mod progress;
mod rank_state;
mod report;
mod run_state;
mod scores;
mod series;
mod signal;
mod tensorboard;
mod trainer;

pub use self::checkpoint::Checkpoint;
pub use self::checkpoints::{Checkpoints, Resumed};
pub use self::classes::{Accuracy, Confusion, Perplexity};
pub use self::loader::Loader;
pub use self::log::RunLog;
pub use self::metrics::{MeanAbsoluteError, Metric, Metrics};
pub use self::outcome::Outcome;
pub use self::progress::Progress;
pub use self::run_state::RunState;
pub use self::scores::{ConfusionMatrix, Scores};
#[cfg(feature = "signals")]
pub use self::signal::StopSignal;
pub use self::trainer::{Ending, Fit, Status, Trainer};

/// What a crate that is built on the trainer needs besides the public items. It may change in any release.
#[doc(hidden)]
pub mod frontend {
    pub use super::log::{History, read_history, write_history};
    pub use super::plot::plot_losses;
    pub use super::progress::time_left;
    pub use super::trainer::{Conventions, Frontend, LossSum, Migration, ScheduleSamples};
}
