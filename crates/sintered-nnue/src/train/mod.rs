//! Training: schedules, bullet's optimisers, the loop, and what it reports and saves.

mod curve;
mod fingerprints;
mod folders;
mod history;
mod optimizer;
mod output;
mod plot;
mod progress;
mod run;
mod trainer;

pub use self::curve::{Curve, Time};
pub use self::optimizer::{BulletOptimizer, Tuning};
pub use self::output::Output;
pub use self::progress::Status;
pub use self::trainer::Trainer;
