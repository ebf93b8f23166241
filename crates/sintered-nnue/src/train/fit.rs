//! Runs NNUE's training on [`sintered::train::Trainer`]: gives it the settings, and turns its callbacks into bullet's
//! lines, logs and exports.

use std::cell::RefCell;
use std::time::Instant;

use sintered::Result;
use sintered::train::frontend::{Conventions, History};
use sintered::train::{self as general, Ending, Fit, Loader, Scores};

use super::bullet_logs::BATCHES_PER_LINE;
use super::run_files::{DataDescription, RunFiles};
use super::settings::{Callbacks, Rates, Settings, is_valid_lr};
use super::status::Status;
use super::timeline::Moment;
use crate::PositionBatch;
use crate::error::ensure;

const RESTART_ADVICE: &str = "Restart the run, or give this one another name.";

pub(super) fn fit(
    settings: &Settings<'_>,
    callbacks: &mut Callbacks<'_>,
    training: &dyn Loader<PositionBatch>,
    validation: Option<&dyn Loader<PositionBatch>>,
    data: &DataDescription<'_>,
) -> Result<Status> {
    let Settings { group, timeline, .. } = *settings;
    let output_on_rank_0 = settings.output.as_ref().filter(|_| group.rank() == 0);
    let files = group.agree(output_on_rank_0.map(|output| RunFiles::new(settings, output, data)).transpose())?;
    let observer = RefCell::new(Observer::new(settings, callbacks, files.as_ref()));

    // A scheduler panics on a rate that is out of range. The observer gives an error instead, before any step uses it.
    let lr = timeline.schedule(&settings.lr);
    let lr = move |step| Some(lr(step)).filter(|&lr| is_valid_lr(lr)).unwrap_or(0.0);

    let mut trainer = general::Trainer::new(settings.network, settings.optimizer, settings.mean_loss())
        .conventions(conventions(settings))
        .group(group)
        .steps(timeline.total_steps() as usize)
        .schedule(lr)
        .review_every(timeline.batches as usize)
        .log_every(BATCHES_PER_LINE as usize)
        .quiet(settings.quiet)
        .on_start(|run| observer.borrow_mut().start(run))
        .on_step(|run| observer.borrow_mut().after_batch(run))
        .on_review(|run| observer.borrow_mut().after_superbatch(run))
        .on_checkpoint(|run| observer.borrow_mut().after_checkpoint(run));
    if let Some(validation) = validation {
        trainer = trainer.validation(validation);
    }
    if let Some(output) = &settings.output {
        // Each superbatch ends with a checkpoint, and there are none in between.
        trainer = trainer.folder(output.run_folder()).resume(!output.restart).keep_last(2).checkpoint_every(usize::MAX);
    }
    if let Some(files) = &files {
        trainer = trainer.frontend(files);
        for (name, value) in files.checkpoint_settings() {
            trainer = trainer.setting(name, value);
        }
    }
    let fit = trainer.fit(training)?;
    Ok(observer.borrow_mut().finish(&fit))
}

fn conventions(settings: &Settings<'_>) -> Conventions {
    Conventions {
        first_step: settings.timeline.first_step(),
        model_name: "network",
        checkpoints_folder: "",
        // The training loss follows the wdl blend, so it cannot tell which checkpoint is the best.
        monitor_without_validation: "val_loss",
        counts_logs_from_validation: true,
        prints_lines: false,
        // A step can take under a millisecond, beside which tracing it anew or waiting for a GPU would show.
        queues_steps: true,
        schedule_stretches: true,
        saves_when_data_fails: true,
        restart_advice: RESTART_ADVICE,
    }
}

/// Follows the general trainer through its callbacks, and keeps the run's [`Status`] up to date.
struct Observer<'r, 'a> {
    settings: &'r Settings<'r>,
    callbacks: &'r mut Callbacks<'a>,
    /// Only rank 0 of a run with an output has them.
    files: Option<&'r RunFiles<'r>>,
    status: Status,
    /// When this superbatch began, or was resumed, and how many batches it has had since.
    timer: Instant,
    timed_batches: u64,
    /// Whether `on_batch` has asked for a stop at a superbatch's last batch.
    stops_after_superbatch: bool,
}

impl<'r, 'a> Observer<'r, 'a> {
    fn new(settings: &'r Settings<'r>, callbacks: &'r mut Callbacks<'a>, files: Option<&'r RunFiles<'r>>) -> Self {
        let status = Status { superbatch: settings.timeline.first, ..Status::default() };
        Self {
            settings,
            callbacks,
            files,
            status,
            timer: Instant::now(),
            timed_batches: 0,
            stops_after_superbatch: false,
        }
    }

    fn start(&mut self, run: &general::Status<'_>) -> Result<()> {
        let timeline = self.settings.timeline;
        ensure!(
            run.step() >= timeline.first_step(),
            "the saved run has only come to superbatch {}, so it cannot go on with superbatch {}\n{RESTART_ADVICE}",
            timeline.moment(run.step()).superbatch,
            timeline.first
        );
        self.settings.rates(run.step())?;
        if run.step() > timeline.first_step() {
            self.note_step(run.step())?;
        }
        if let Some(files) = self.files.filter(|files| files.is_resumed) {
            self.resume(files, run)?;
        }
        self.restart_timer();
        Ok(())
    }

    fn resume(&mut self, files: &RunFiles<'_>, run: &general::Status<'_>) -> Result<()> {
        let history = files.after_resume(run.step())?;
        self.status.validation_loss = history.validation.last().map(|&(_, loss)| loss);

        let timeline = self.settings.timeline;
        let Status { superbatch, batches, .. } = self.status;
        let has_superbatch_ended = batches == timeline.batches && run.steps_since_validation() == 0;
        let folder = files.run_folder();
        self.settings.println(if has_superbatch_ended && superbatch == timeline.last {
            format!("{} has done its {superbatch} superbatches; raise their number, or restart it", folder.display())
        } else {
            format!("resuming {} after batch {batches} of superbatch {superbatch}", folder.display())
        });
        // The run may have ended between a checkpoint and its export, as it does when a weight overflows its type.
        if has_superbatch_ended {
            self.export(files, superbatch, &history)?;
        }
        Ok(())
    }

    fn after_batch(&mut self, run: &general::Status<'_>) -> Result<()> {
        self.note_step(run.step())?;
        self.timed_batches += 1;
        let positions = self.timed_batches as f64 * self.settings.batch_size as f64;
        self.status.positions_per_second = positions / self.timer.elapsed().as_secs_f64();
        // This checks the rates of the batch to come.
        self.settings.rates(run.step())?;

        // Reading the loss waits for the device, so it is done only for a user who wants it after each batch.
        let Some(on_batch) = &mut self.callbacks.on_batch else { return Ok(()) };
        self.status.loss = training_loss(&run.running_scores()?);
        if on_batch(&self.status).is_break() {
            if self.status.batches == self.settings.timeline.batches {
                self.stops_after_superbatch = true;
            } else {
                run.stop();
            }
        }
        Ok(())
    }

    fn after_superbatch(&mut self, run: &general::Status<'_>) -> Result<()> {
        self.note_losses(run.scores().expect("a validation has scores"));
        self.status.finished = run.step() == self.settings.timeline.total_steps();
        self.settings.println(self.status.summary(self.settings.timeline, self.settings.batch_size));
        if let Some(on_superbatch) = &mut self.callbacks.on_superbatch {
            on_superbatch(&self.status)?;
        }
        if self.stops_after_superbatch {
            run.stop();
        }
        self.restart_timer();
        Ok(())
    }

    fn after_checkpoint(&mut self, run: &general::Status<'_>) -> Result<()> {
        let is_in_mid_superbatch = run.steps_since_validation() > 0;
        if is_in_mid_superbatch {
            self.status.loss = training_loss(&run.running_scores()?);
        }
        if let Some(files) = self.files {
            let history = files.after_checkpoint(run.step())?;
            let has_superbatch_just_ended = run.scores().is_some();
            if has_superbatch_just_ended {
                self.export(files, self.status.superbatch, &history)?;
            }
        }
        self.restart_timer();
        Ok(())
    }

    fn export(&mut self, files: &RunFiles<'_>, superbatch: u64, history: &History) -> Result<()> {
        match (files.export_if_due(superbatch, history)?, &mut self.callbacks.on_export) {
            (Some(folder), Some(on_export)) => on_export(&folder),
            _ => Ok(()),
        }
    }

    fn finish(&mut self, fit: &Fit) -> Status {
        // Asking for the ending also tells the general trainer that this program stops by itself after a signal.
        if fit.ending() == Ending::Finished {
            self.note_losses(fit.scores());
            self.status.finished = true;
        }
        if !self.status.finished {
            let Status { superbatch, batches, .. } = self.status;
            let advice = if self.settings.output.is_some() { "; run it again to go on" } else { "" };
            self.settings.println(format_args!("stopped after batch {batches} of superbatch {superbatch}{advice}"));
        }
        self.status
    }

    /// Notes that `step` steps have been taken, which must be at least one.
    fn note_step(&mut self, step: u64) -> Result<()> {
        let Moment { superbatch, batches } = self.settings.timeline.moment(step);
        let Rates { lr, wdl } = self.settings.rates(step - 1)?;
        self.status = Status { superbatch, batches, lr, wdl, ..self.status };
        Ok(())
    }

    fn note_losses(&mut self, validation: &Scores) {
        self.status.loss = training_loss(validation);
        self.status.validation_loss = validation.get("val_loss");
    }

    fn restart_timer(&mut self) {
        (self.timer, self.timed_batches) = (Instant::now(), 0);
    }
}

fn training_loss(scores: &Scores) -> f64 {
    scores.get("loss").expect("the training scores always have the loss")
}
