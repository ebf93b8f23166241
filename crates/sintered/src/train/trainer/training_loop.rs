//! The training loop. It asks [`next_state`](TrainingLoop::next_state) what to do, does it, and asks again:
//!
//! | State | When, in order of priority | What happens |
//! |---|---|---|
//! | `Finish` | a limit or early stopping has been reached, and the last step has been validated | The loop ends. |
//! | `Interrupt` | a signal or a callback asks for a stop | A checkpoint is saved, and the loop ends. |
//! | `Checkpoint` | `checkpoint_every` steps have passed, and that step has not scheduled a validation | A checkpoint is saved. |
//! | `Validate` | `validate_every` steps have passed (or, if that is unset, an epoch has ended), or the run is about to finish | The model is scored and compared with the best so far, and a checkpoint is saved. |
//! | `Train` | otherwise | One train step is taken, and now and then logged. |
//!
//! A run without a folder saves no checkpoints and catches no signals, so Ctrl-C ends its process at once.
//!
//! Each pass through the loop is one state, so a stop is noticed between any two steps. Before the loop,
//! [`setup`](super::setup) has given all ranks the weights of rank 0 and loaded any run that is to be resumed. After it,
//! [`conclude`](TrainingLoop::conclude) may restore the best weights.
//!
//! `options.conventions` differ from their defaults only for a [front end](super::frontend) such as NNUE's trainer.
//!
//! # What the ranks agree on
//!
//! Every rank runs this loop and goes through the same states, so that their collectives match. The state follows from
//! the counts of steps, epochs and validations, which are the same on all ranks. Whatever only one rank can know is
//! all-reduced before it is used:
//!
//! | When | What is all-reduced |
//! |---|---|
//! | before each state | whether any rank has been asked to stop |
//! | before each batch of a stream | whether any rank still has a batch (see [`epochs`](super::epochs)) |
//! | in each train step | the gradients |
//! | at each log and checkpoint | the training metrics, so that all ranks see a loss that is not finite |
//! | after validation's last batch | whether a signal cut it short on any rank, and then its metrics |
//! | at the end | whether a signal has come late |
//!
//! Before validating, the ranks also take the batch norm statistics of rank 0, by a broadcast. Only rank 0 prints and
//! writes files, and the others wait to learn whether a checkpoint was written. If any rank fails, the others get its
//! error from their next collective.

use std::cell::Cell;
use std::sync::Arc;

use sintered_core::internal::require;

use super::callbacks::{Callbacks, Event, Status};
use super::console::Console;
use super::counters::{Count, Counters};
use super::epochs::{StepResult, TrainingEpochs};
use super::fit::{Ending, Fit};
use super::options::Options;
use super::run_folder::{RunFolder, SaveReason};
use super::validator::Validator;
use crate::distributed::Group;
use crate::train::metrics::Sums;
use crate::train::signal::{self, DeferredSignal};
use crate::train::{Scores, finite};
use crate::{Error, Result};

enum State {
    Train,
    Validate,
    Checkpoint,
    Interrupt,
    Finish(Ending),
}

pub(super) struct TrainingLoop<'r, 'a> {
    pub options: &'r Options<'r>,
    pub group: &'r Group,
    pub callbacks: &'r mut Callbacks<'a>,
    pub counters: &'r Counters,
    /// Takes the train steps.
    pub epochs: TrainingEpochs<'r>,
    /// `None` without validation data. The `Validate` state then has only the training scores to go by.
    pub validator: Option<Validator<'r>>,
    /// The name of the score that decides which validation is the best.
    pub monitor: &'r str,
    /// `None` if the run saves nothing.
    pub folder: Option<RunFolder<'r>>,
    pub console: Console,
    /// Set by a callback on this rank.
    pub stop_requested: Cell<bool>,
    /// Set by the step that reaches a multiple of `checkpoint_every` and schedules no validation. Any save clears it.
    pub is_checkpoint_due: bool,
    /// The scores of the last validation since `fit` was called.
    pub last_scores: Option<Scores>,
    /// The learning rate that the last step used. The optimiser's own is already that of the next.
    pub last_lr: f64,
}

impl TrainingLoop<'_, '_> {
    /// Runs the loop, and tells the console and the log how it ended.
    pub fn run(mut self) -> Result<Fit> {
        let outcome = self.run_states().and_then(|ending| self.conclude(ending));
        if let Some(fit) = outcome.as_ref().ok().filter(|fit| fit.ending != Ending::Finished) {
            self.console.println(&fit.describe());
        }
        let closed = self.folder.map_or(Ok(()), |folder| folder.close(&outcome));
        let fit = outcome?;
        closed.map(|()| fit)
    }

    fn run_states(&mut self) -> Result<Ending> {
        self.start()?;
        loop {
            match self.next_state()? {
                State::Train => self.train()?,
                State::Validate => self.validate()?,
                State::Checkpoint => self.save_progress()?,
                State::Interrupt => {
                    self.save_progress()?;
                    return Ok(Ending::Interrupted);
                }
                State::Finish(ending) => return Ok(ending),
            }
        }
    }

    fn start(&mut self) -> Result<()> {
        self.call_back(Event::Start, None)?;
        // Running a finished program again leaves its log as it is. A folder is *occupied* if it holds an earlier run
        // that this one replaces. That run is moved aside only by the first `prepare_to_write`.
        let has_work = self.ending().is_none() || self.is_validation_due();
        match &mut self.folder {
            Some(folder) if has_work => folder.open_log_unless_occupied(),
            _ => Ok(()),
        }
    }

    /// Gives the same state on every rank.
    fn next_state(&self) -> Result<State> {
        let asked_to_stop = self.stop_requested.get() || signal::caught().is_some();
        let any_rank_asked_to_stop = self.group.any(asked_to_stop)?;
        let is_validation_due = self.is_validation_due();

        // A run that has nothing left to do finishes even if it was asked to stop. `conclude` still reports a signal.
        if let Some(ending) = self.ending()
            && !is_validation_due
        {
            Ok(State::Finish(ending))
        } else if any_rank_asked_to_stop {
            Ok(State::Interrupt)
        } else if self.is_checkpoint_due {
            Ok(State::Checkpoint)
        } else if is_validation_due {
            Ok(State::Validate)
        } else {
            Ok(State::Train)
        }
    }

    /// Why no more steps are to be taken, if that is so.
    fn ending(&self) -> Option<Ending> {
        let (options, counters) = (self.options, self.counters);
        let has_reached = |count: &Count, limit: Option<u64>| limit.is_some_and(|limit| count.get() >= limit);
        if has_reached(&counters.step, options.steps) || has_reached(&counters.epochs, options.epoch_limit()) {
            Some(Ending::Finished)
        } else if has_reached(&counters.validations_since_best, options.patience) {
            Some(Ending::StoppedEarly)
        } else {
            None
        }
    }

    fn is_validation_due(&self) -> bool {
        let is_wanted = self.counters.is_validation_scheduled() || self.ending().is_some();
        // The last step and the end of its epoch may each call for a validation, but the same weights need only one.
        is_wanted && self.counters.steps_since_validation() > 0
    }

    /// The `Train` state: tries to take one step, and notes whether a validation or a checkpoint is now due.
    fn train(&mut self) -> Result<()> {
        let (has_stepped, has_epoch_ended) = match self.epochs.train_step()? {
            StepResult::Stepped => (true, false),
            StepResult::SteppedAndEpochEnded => (true, true),
            StepResult::EpochEnded => (false, true),
            StepResult::DataFailed(error) => {
                self.save_after_data_failure()?;
                return Err(error);
            }
        };
        if has_stepped {
            self.counters.step.increment();
        }
        if has_epoch_ended {
            self.count_epoch()?;
        }
        if has_stepped {
            self.after_step()?;
        }

        let step = self.counters.step.get();
        let has_just_passed = |interval: u64| has_stepped && step.is_multiple_of(interval);
        let calls_for_validation = match self.options.validate_every {
            Some(interval) => has_just_passed(interval),
            None => has_epoch_ended,
        };
        self.counters.set_validation_scheduled(calls_for_validation);
        // A scheduled validation saves a checkpoint anyway.
        self.is_checkpoint_due = has_just_passed(self.options.checkpoint_every) && !calls_for_validation;
        Ok(())
    }

    fn count_epoch(&self) -> Result<()> {
        let Counters { step, epochs, epoch_start_step, .. } = self.counters;
        require!(step.get() > epoch_start_step.get(), "Trainer", "epoch {} has no batches", epochs.get());
        epochs.increment();
        epoch_start_step.set(step.get());
        Ok(())
    }

    fn after_step(&mut self) -> Result<()> {
        self.last_lr = self.options.step.optimizer.lr();
        let is_log_due = self.steps_counted_for_logs().is_multiple_of(self.options.log_every);
        let scores = if is_log_due { self.log_training_scores()? } else { None };
        if let Some(scheduler) = &self.options.scheduler {
            scheduler.step();
        }
        self.console.advance_to(self.counters.step.get());
        self.call_back(Event::Step, scores.as_ref())
    }

    /// The `Validate` state: scores the model, updates the counters of early stopping, and saves a checkpoint.
    fn validate(&mut self) -> Result<()> {
        self.log_training_scores()?;
        let Some(mut validation_scores) = self.validation_scores(&|| signal::caught().is_some())? else {
            // A signal has cut it short, so the next state is `Interrupt`. It stays due, and is done after a resume.
            return Ok(());
        };
        let mut scores = self.counters.end_validation_interval()?;
        scores.merge("", validation_scores.clone());
        let monitored = scores.get(self.monitor).unwrap_or(f64::NAN);
        self.counters.update_best(monitored, self.options.maximize);

        self.console.print_validation(self.counters, &scores);
        if let Some(folder) = &mut self.folder {
            // The training scores are in the log already, but no confusion matrix is. This one is validation's, or
            // else training's.
            validation_scores.confusion = scores.confusion.clone();
            folder.log(self.counters.step.get(), &validation_scores)?;
        }
        self.call_back(Event::Validation, Some(&scores))?;
        self.last_scores = Some(scores);
        self.save(SaveReason::Validation { monitored })
    }

    /// The scores whose names start with `val_`, which are empty without validation data. `None` if interrupted.
    fn validation_scores(&mut self, is_interrupted: &dyn Fn() -> bool) -> Result<Option<Scores>> {
        // Batch norm's running statistics drift apart between the ranks, so all take those of rank 0.
        self.group.broadcast(&self.options.step.model.named_buffers())?;
        let mut scores = Scores::new();
        if let Some(validator) = &mut self.validator {
            let Some(unprefixed) = validator.run(is_interrupted)? else { return Ok(None) };
            scores.merge("val_", unprefixed);
        }
        Ok(Some(scores))
    }

    /// The `Checkpoint` and `Interrupt` states.
    fn save_progress(&mut self) -> Result<()> {
        // The validation would log these scores, but after a resume it would not know their learning rate.
        if self.is_validation_due() {
            self.log_training_scores()?;
        }
        self.save(SaveReason::Progress)
    }

    /// Saves a checkpoint if the run has a folder. A run whose loss or weights are not finite fails here, unsaved.
    fn save(&mut self, reason: SaveReason) -> Result<()> {
        self.is_checkpoint_due = false;
        self.check_and_sum_unlogged()?;
        let Some(folder) = &mut self.folder else { return Ok(()) };
        folder.prepare_to_write(&self.console)?;
        folder.save(self.counters.step.get(), reason)?;
        let is_validation = matches!(reason, SaveReason::Validation { .. });
        let scores = if is_validation { self.last_scores.clone() } else { None };
        self.call_back(Event::Checkpoint, scores.as_ref())
    }

    /// Saves only if a front end's conventions ask for it. Any other run will resume from its last checkpoint.
    fn save_after_data_failure(&mut self) -> Result<()> {
        let conventions = &self.options.conventions;
        let has_trained = self.counters.step.get() > conventions.first_step;
        if conventions.saves_when_data_fails && has_trained {
            self.save(SaveReason::DataFailure)?;
        }
        Ok(())
    }

    /// Logs the training scores since the last log, and gives them. `None` if there has been no step since.
    fn log_training_scores(&mut self) -> Result<Option<Scores>> {
        let sums = self.check_and_sum_unlogged()?;
        if let Some(folder) = &mut self.folder {
            folder.prepare_to_write(&self.console)?;
        }
        self.counters.unlogged.reset();
        self.counters.logged.add(&sums);
        if sums.weight() == 0.0 {
            return Ok(None);
        }
        let mut scores = self.counters.unlogged.score(&sums);
        scores.set("lr", self.last_lr);
        // The confusion matrix of a few batches would only hide that of the last validation.
        scores.confusion = None;
        self.console.show(&scores);
        if let Some(folder) = &mut self.folder {
            folder.log(self.counters.step.get(), &scores)?;
        }
        Ok(Some(scores))
    }

    /// The step count that `log_every` divides.
    fn steps_counted_for_logs(&self) -> u64 {
        if self.options.conventions.counts_logs_from_validation {
            self.counters.steps_since_validation()
        } else {
            self.counters.step.get()
        }
    }

    /// The sums of the training metrics since the last log, over all ranks. Reading them waits for the device.
    ///
    /// It fails on every rank if the loss is not finite.
    fn check_and_sum_unlogged(&self) -> Result<Sums> {
        let sums = self.counters.unlogged.sums(self.group)?;
        if sums.loss().is_finite() {
            return Ok(sums);
        }
        // The last log was at a multiple of `log_every` or at the last validation, whichever is later.
        let last = self.counters.step.get();
        let steps_since_multiple = self.steps_counted_for_logs().saturating_sub(1) % self.options.log_every + 1;
        let first = last + 1 - steps_since_multiple.min(self.counters.steps_since_validation());
        let when = if first == last { format!("step {last}") } else { format!("one of steps {first} to {last}") };
        let latest = self.folder.as_ref().and_then(RunFolder::latest_checkpoint);
        let kept = latest.map(|path| format!("; the last good checkpoint is {}", path.display())).unwrap_or_default();
        Err(Error::value("Trainer", format!("the loss was {} in {when}{kept}", sums.loss())))
    }

    fn call_back(&mut self, event: Event, scores: Option<&Scores>) -> Result<()> {
        let status =
            Status { counters: self.counters, group: self.group, scores, stop_requested: &self.stop_requested };
        match event {
            // Hiding and redrawing the bar would cost more than a small step does.
            Event::Step => self.callbacks.call(event, &status),
            _ => self.console.suspend(|| self.callbacks.call(event, &status)),
        }
    }

    /// After the loop: restores the best weights if that is wanted, and gathers the run's result.
    fn conclude(&mut self, ending: Ending) -> Result<Fit> {
        let (steps, epochs) = (self.counters.step.get(), self.counters.epochs.get());
        if self.folder.is_none() {
            // The last update may have made a weight NaN or infinite. No loss shows that, and no save has checked it.
            self.group.agree(finite::check_trained(self.options.step.model, steps))?;
        }
        let scores = match ending {
            Ending::Interrupted => self.last_scores.take().unwrap_or_default(),
            Ending::Finished | Ending::StoppedEarly => self.final_scores()?,
        };

        // The program must learn of a signal even if the run has finished meanwhile, so that it starts nothing more.
        let was_signalled = self.group.any(signal::caught().is_some())?;
        let ending = if was_signalled { Ending::Interrupted } else { ending };
        // If the program drops the `Fit` without asking for its ending, the signal ends the process then.
        let deferred = (was_signalled && self.group.rank() == 0).then(|| Arc::new(DeferredSignal));
        Ok(Fit { ending, steps, epochs, scores, _signal: deferred })
    }

    /// Leaves the model with the weights that the run ends with, and gives their scores.
    fn final_scores(&mut self) -> Result<Scores> {
        let has_best = !self.counters.best_score.get().is_nan();
        if let Some(folder) = &self.folder
            && self.options.restore_best
            && has_best
        {
            folder.restore_best(self.counters)?;
        } else if let Some(scores) = self.last_scores.take() {
            return Ok(scores);
        }
        // The best weights have just been restored, or a finished run has been resumed. Either way they came from a
        // checkpoint, which keeps the training scores but not the validation scores.
        let mut scores = self.counters.last_interval.scores()?;
        scores.merge("", self.validation_scores(&|| false)?.unwrap_or_default());
        Ok(scores)
    }
}
