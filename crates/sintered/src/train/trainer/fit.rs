//! The result of a run.

use std::sync::Arc;

use crate::train::Scores;
use crate::train::signal::{self, DeferredSignal};

/// Why a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It has had all its epochs or steps.
    Finished,
    /// Early stopping ended it, because the monitored score had not improved within its patience.
    StoppedEarly,
    /// A signal or a callback asked it to stop. It can be resumed.
    Interrupted,
}

/// How a run ended.
///
/// After Ctrl-C or SIGTERM, a program that asks for the [`ending`](Self::ending) is trusted to stop by itself. If it
/// drops this without asking, the signal ends the process then, so that a half-trained model does not pass for a
/// finished one.
#[derive(Clone, Debug)]
pub struct Fit {
    pub(super) ending: Ending,
    pub(super) steps: u64,
    pub(super) epochs: u64,
    pub(super) scores: Scores,
    pub(super) _signal: Option<Arc<DeferredSignal>>,
}

impl Fit {
    /// Why it ended.
    pub fn ending(&self) -> Ending {
        if self.ending == Ending::Interrupted {
            signal::acknowledge();
        }
        self.ending
    }

    /// How many steps it has had, including those before it was resumed.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// How many epochs it has finished.
    pub fn epochs(&self) -> u64 {
        self.epochs
    }

    /// The scores of the last validation, or of the best one if that was restored. An interrupted run may have none.
    pub fn scores(&self) -> &Scores {
        &self.scores
    }

    /// How it ended, as the console and the report say it.
    pub(super) fn describe(&self) -> String {
        let ending = match self.ending {
            Ending::Finished => "finished",
            Ending::StoppedEarly => "stopped early",
            Ending::Interrupted => "interrupted",
        };
        format!("{ending} after step {}", self.steps)
    }
}
