//! Long runs: checkpoints that resume exactly, metrics, progress and logs, and a [`Trainer`] that puts them together.
//! Each part also works in a loop of your own.

mod checkpoint;
mod checkpoints;
mod classes;
mod curve;
mod data_fingerprint;
mod files;
mod finite;
mod fit;
mod loader;
mod log;
mod metrics;
mod outcome;
mod progress;
mod ranks;
mod recipe;
mod report;
mod run_folder;
mod run_state;
mod scores;
mod signal;
mod step;
mod tensorboard;
mod trainer;
mod watch;

pub use self::checkpoint::Checkpoint;
pub use self::checkpoints::{Checkpoints, Resumed};
pub use self::classes::{Accuracy, Confusion, Perplexity};
pub use self::fit::{Ending, Fit, Status};
pub use self::loader::Loader;
pub use self::log::RunLog;
pub use self::metrics::{MeanAbsoluteError, Metric, Metrics};
pub use self::outcome::Outcome;
pub use self::progress::Progress;
pub use self::run_state::RunState;
pub use self::scores::{ConfusionMatrix, Scores};
pub use self::signal::StopSignal;
pub use self::trainer::Trainer;
