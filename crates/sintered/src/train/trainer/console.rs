//! What the trainer prints. Only rank 0 prints, and only if the run is not quiet.

use std::fmt::Display;

use super::counters::Counters;
use super::options::Options;
use crate::train::{Progress, Scores};

pub(super) struct Console {
    progress: Option<Progress>,
    prints_lines: bool,
    total_epochs: Option<u64>,
}

impl Console {
    /// For a run that has had `step` steps, of `total_steps` if that is known.
    pub fn new(options: &Options<'_>, step: u64, total_steps: Option<u64>) -> Self {
        let is_shown = options.step.group.rank() == 0 && !options.quiet;
        Self {
            progress: is_shown.then(|| Progress::new(step, total_steps)),
            prints_lines: options.conventions.prints_lines,
            total_epochs: options.epochs,
        }
    }

    pub fn println(&self, line: &dyn Display) {
        if let Some(progress) = self.progress.as_ref().filter(|_| self.prints_lines) {
            progress.println(line);
        }
    }

    /// Hides the progress bar while `work` runs, so that it may print.
    pub fn suspend<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.progress {
            Some(progress) => progress.suspend(work),
            None => work(),
        }
    }

    pub fn advance_to(&mut self, step: u64) {
        if let Some(progress) = &mut self.progress {
            progress.advance_to(step);
        }
    }

    /// Shows the latest training scores beside the progress bar.
    pub fn show(&mut self, scores: &Scores) {
        if let Some(progress) = &mut self.progress {
            progress.show(scores);
        }
    }

    pub fn print_validation(&self, counters: &Counters, scores: &Scores) {
        let (step, epochs) = (counters.step.get(), counters.epochs.get());
        let has_epoch_just_ended = counters.epoch_start_step.get() == step;
        let epoch = match (has_epoch_just_ended, self.total_epochs) {
            (true, Some(total)) => format!("epoch {epochs}/{total}  "),
            (true, None) => format!("epoch {epochs}  "),
            (false, _) => String::new(),
        };
        self.println(&format_args!("{epoch}step {step}  {scores}"));
    }
}
