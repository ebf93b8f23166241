//! The user's callbacks, and what they are told.

use std::cell::Cell;
use std::fmt;

use super::counters::Counters;
use crate::Result;
use crate::distributed::Group;
use crate::train::Scores;

pub(super) type Callback<'a> = Box<dyn FnMut(&Status<'_>) -> Result<()> + 'a>;

/// The moments at which the training loop calls back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Event {
    Start,
    Step,
    Validation,
    Checkpoint,
}

#[derive(Default)]
pub(super) struct Callbacks<'a>(Vec<(Event, Callback<'a>)>);

impl<'a> Callbacks<'a> {
    pub fn add(&mut self, event: Event, callback: Callback<'a>) {
        self.0.push((event, callback));
    }

    /// Calls those of `event` in the order in which they were added, until one fails.
    pub fn call(&mut self, event: Event, status: &Status<'_>) -> Result<()> {
        let mut callbacks = self.0.iter_mut().filter(|(own_event, _)| *own_event == event);
        callbacks.try_for_each(|(_, callback)| callback(status))
    }
}

/// Tells a callback where the run stands, and lets it stop the run.
pub struct Status<'a> {
    pub(super) counters: &'a Counters,
    pub(super) group: &'a Group,
    pub(super) scores: Option<&'a Scores>,
    pub(super) stop_requested: &'a Cell<bool>,
}

impl Status<'_> {
    /// How many steps have been taken.
    pub fn step(&self) -> u64 {
        self.counters.step.get()
    }

    /// How many epochs have been finished.
    pub fn epochs(&self) -> u64 {
        self.counters.epochs.get()
    }

    /// How many steps have been taken since the last validation, or since the run's first step if it has had none.
    pub fn steps_since_validation(&self) -> u64 {
        self.counters.steps_since_validation()
    }

    /// The scores of the validation that has just been done, or the training scores if this step is logged.
    pub fn scores(&self) -> Option<&Scores> {
        self.scores
    }

    /// The training scores over the steps since the last validation, which are NaN if there have been none.
    ///
    /// This waits for the device. In a group, every rank must call it at the same moment.
    ///
    /// # Errors
    /// If the device or another rank has failed.
    pub fn running_scores(&self) -> Result<Scores> {
        self.counters.scores_since_validation(self.group)
    }

    /// Has the run save and stop, on every rank.
    pub fn stop(&self) {
        self.stop_requested.set(true);
    }
}

impl fmt::Debug for Status<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Status");
        fields.field("step", &self.step()).field("epochs", &self.epochs()).field("scores", &self.scores).finish()
    }
}
