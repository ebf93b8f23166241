//! What the trainer shows and writes, which on any rank but 0 is nothing.

use std::path::Path;

use super::trainer::Options;
use super::{Ending, Progress, RunLog, Scores};
use crate::{Error, Module, Result};

pub(super) struct Watch {
    progress: Option<Progress>,
    log: Option<RunLog>,
    /// How many there will be.
    epochs: Option<u64>,
}

impl Watch {
    /// For a run that has had `step` of `total` steps.
    pub fn new(options: &Options<'_>, rank: usize, step: u64, total: Option<u64>) -> Self {
        let progress = (rank == 0 && !options.quiet).then(|| Progress::new(step, total));
        progress
            .iter()
            .filter(|_| step > 0)
            .for_each(|progress| progress.println(format!("resuming after step {step}")));
        Self { progress, log: None, epochs: options.epochs }
    }

    /// Starts to write the log of a run that has had `step` steps, if this rank is given a `folder`.
    pub fn open_log(&mut self, folder: Option<&Path>, model: &dyn Module, step: u64) -> Result<()> {
        self.log = folder.map(|folder| RunLog::open(folder, step)).transpose()?.map(|log| log.summary(model.summary()));
        Ok(())
    }

    pub fn moved_aside(&self, earlier: &Path) {
        let line = format!("the folder's earlier run is now in {}", earlier.display());
        self.progress.iter().for_each(|progress| progress.println(&line));
    }

    pub fn step(&mut self, step: u64) {
        self.progress.iter_mut().for_each(|progress| progress.advance_to(step));
    }

    pub fn log(&mut self, step: u64, scores: &Scores) -> Result<()> {
        self.progress.iter_mut().for_each(|progress| progress.show(scores));
        self.log.iter_mut().try_for_each(|log| log.record(step, scores))
    }

    /// Prints `all` of a review's scores, and logs those of its validation. It may end an `epoch`.
    pub fn review(&mut self, step: u64, epoch: Option<u64>, all: &Scores, mut validation: Scores) -> Result<()> {
        let of = self.epochs.map(|total| format!("/{total}")).unwrap_or_default();
        let epoch = epoch.map(|epoch| format!("epoch {epoch}{of}  ")).unwrap_or_default();
        self.progress.iter().for_each(|progress| progress.println(format!("{epoch}step {step}  {all}")));
        validation.confusion = all.confusion.clone();
        self.log.iter_mut().try_for_each(|log| log.record(step, &validation))
    }

    pub fn close(self, outcome: Result<(Ending, u64, &Scores), &Error>) -> Result<()> {
        let ending = match outcome {
            Ok((Ending::Finished, steps, _)) => format!("finished after step {steps}"),
            Ok((Ending::StoppedEarly, steps, _)) => format!("stopped early after step {steps}"),
            Ok((Ending::Interrupted, steps, _)) => format!("interrupted after step {steps}"),
            Err(error) => format!("failed: {error}"),
        };
        if let (Some(progress), Ok((Ending::StoppedEarly | Ending::Interrupted, ..))) = (&self.progress, outcome) {
            progress.println(&ending);
        }
        let Some(mut log) = self.log else { return Ok(()) };
        log.show_confusion(outcome.ok().and_then(|(_, _, scores)| scores.confusion()));
        log.finish(ending)
    }
}
