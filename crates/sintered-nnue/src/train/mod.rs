//! Training in bullet's terms, on [`sintered::train::Trainer`].
//!
//! The loop, validation, checkpoints, logs and ranks are all that trainer's. A batch is one of its steps, and a
//! superbatch is its validation interval. This module adds what is particular to NNUE:
//!
//! | Module | Job |
//! |---|---|
//! | `trainer`, `settings`, `output` | the builders and what they hold |
//! | `fit` | sets up the general trainer and its callbacks |
//! | `curve`, `timeline`, `optimizer` | bullet's schedules, its way of counting time, and its optimisers |
//! | `validation`, `status` | the validation data, and the line after each superbatch |
//! | `run_files`, `bullet_logs`, `folders` | exports and logs in bullet's formats, and moving earlier ones aside |
//! | `run_record`, `format_1` | recognising the run in a checkpoint, and migrating a checkpoint of format 1 |

mod bullet_logs;
mod curve;
mod fit;
mod folders;
mod format_1;
mod optimizer;
mod output;
mod run_files;
mod run_record;
mod settings;
mod status;
mod timeline;
mod trainer;
mod validation;

pub use self::curve::{Curve, Time};
pub use self::optimizer::{BulletOptimizer, Tuning};
pub use self::output::Output;
pub use self::status::Status;
pub use self::trainer::Trainer;
