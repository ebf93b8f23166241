//! Converts between the general trainer's steps and bullet's superbatches.

use serde::{Deserialize, Serialize};
use sintered::Result;

use super::curve::{Curve, Time};
use crate::error::ensure;

const MAX_SUPERBATCHES: u64 = 1_000_000;
const MAX_BATCHES: u64 = 1 << 32;

/// Which superbatches a run has, counted from 1, and how many batches each of them has.
///
/// A step is one batch. The superbatches before the first count as steps that have been taken.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Timeline {
    pub first: u64,
    pub last: u64,
    pub batches: u64,
}

/// The moment after `batches` batches of a superbatch, as bullet's logs give it.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub superbatch: u64,
    pub batches: u64,
}

impl Timeline {
    pub fn check(self) -> Result<()> {
        let Self { first, last, batches } = self;
        ensure!((1..=MAX_SUPERBATCHES).contains(&last), "a run has 1 to {MAX_SUPERBATCHES} superbatches, not {last}");
        ensure!((1..=last).contains(&first), "the first superbatch must be from 1 to {last}, not {first}");
        ensure!((1..=MAX_BATCHES).contains(&batches), "a superbatch has 1 to {MAX_BATCHES} batches, not {batches}");
        Ok(())
    }

    /// The step count at the start of the run.
    pub fn first_step(self) -> u64 {
        (self.first - 1) * self.batches
    }

    /// The step count at its end.
    pub fn total_steps(self) -> u64 {
        self.last * self.batches
    }

    /// The time of the batch that follows `step` steps. Outside the run it is that of the nearest batch, so that a curve
    /// is asked only about the run.
    pub fn time(self, step: u64) -> Time {
        let step = step.clamp(self.first_step(), self.total_steps() - 1);
        Time { superbatch: step / self.batches + 1, batch: step % self.batches, last: self.last }
    }

    /// `curve` as a [`Schedule`](sintered::optim::Schedule), which counts steps.
    pub fn schedule(self, curve: &Curve) -> impl Fn(usize) -> f64 + Send + Sync + use<> {
        let curve = curve.clone();
        move |step| curve.at(self.time(step as u64))
    }

    /// The moment after `step` steps.
    pub fn moment(self, step: u64) -> Moment {
        let finished_superbatches = step.saturating_sub(1) / self.batches;
        Moment { superbatch: finished_superbatches + 1, batches: step - finished_superbatches * self.batches }
    }

    /// The step count at `moment`.
    pub fn step(self, moment: Moment) -> u64 {
        moment.superbatch.saturating_sub(1).saturating_mul(self.batches).saturating_add(moment.batches)
    }
}
