//! What happens before the training loop: the settings are checked, the ranks are given the same state, and the run in
//! the folder is resumed.

use std::cell::Cell;

use sintered_core::internal::require;

use super::batch_runner::{RunnerFactory, join_group};
use super::callbacks::Callbacks;
use super::console::Console;
use super::counters::{COUNTERS, Counters};
use super::epochs::TrainingEpochs;
use super::fit::Fit;
use super::options::Options;
use super::run_folder::RunFolder;
use super::training_loop::TrainingLoop;
use super::validator::Validator;
use crate::train::Scores;
use crate::train::data_fingerprint::DataOnly;
use crate::train::signal::StopSignal;
use crate::{Generator, Result};

/// The body of [`Trainer::fit`](super::Trainer::fit).
pub(super) fn fit(
    options: &Options<'_>,
    callbacks: &mut Callbacks<'_>,
    training: &dyn RunnerFactory,
    validation: Option<&dyn RunnerFactory>,
) -> Result<Fit> {
    tell_ranks_of_failure(options, set_up_and_run(options, callbacks, training, validation))
}

/// The body of [`Trainer::evaluate`](super::Trainer::evaluate).
pub(super) fn evaluate(options: &Options<'_>, source: &dyn RunnerFactory) -> Result<Scores> {
    let score = || {
        join_group(source.loader(), options.step.group)?;
        let scores = Validator::new(options, source)?.run(&|| false)?;
        Ok(scores.expect("nothing interrupts it"))
    };
    tell_ranks_of_failure(options, score())
}

/// Has the other ranks get this rank's error from their next collective, so that they do not wait for it.
fn tell_ranks_of_failure<T>(options: &Options<'_>, outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|error| options.step.group.communicator.report_failure(error))
}

fn set_up_and_run(
    options: &Options<'_>,
    callbacks: &mut Callbacks<'_>,
    training: &dyn RunnerFactory,
    validation: Option<&dyn RunnerFactory>,
) -> Result<Fit> {
    let (group, first_step) = (options.step.group, options.conventions.first_step);
    StopSignal::check()?;
    require!(options.folder.is_some() || !options.restore_best, "Trainer", "`restore_best` needs a `folder`");

    // All ranks start with rank 0's weights and order of the data, but each draws dropout masks of its own.
    join_group(training.loader(), group)?;
    if let Some(validation) = validation {
        join_group(validation.loader(), group)?;
    }
    group.broadcast(&options.model_and_state())?;
    Generator::current().branch(group.rank());

    let counters = Counters::new(&options.step, first_step)?;
    if let Some(scheduler) = options.scheduler.as_ref().filter(|_| first_step > 0) {
        scheduler.go_to(first_step as usize);
    }
    let epochs = TrainingEpochs::new(options, training, &counters.unlogged)?;
    let validator = validation.map(|source| Validator::new(options, source)).transpose()?;
    let monitor = monitored_score(options, validation.is_some())?;

    // This is all that a checkpoint holds. Opening the folder loads it, if there is a run to resume.
    let scaler = options.step.scaler();
    let validation_data = validation.map(|source| DataOnly(source.loader()));
    let state = options
        .model_and_state()
        .with("optimizer", options.step.optimizer)
        .with("scheduler", &options.scheduler)
        .with("scaler", &scaler)
        .with("ema", &options.step.ema)
        .with("loader", training.loader())
        .with("validation", &validation_data)
        .with(COUNTERS, &counters);
    let folder = options.folder.as_deref().map(|path| RunFolder::open(path, options, monitor, state)).transpose()?;
    // Without a folder there is nothing to save, so a signal may as well end the process at once.
    let _listening = folder.is_some().then(StopSignal::catch).transpose()?;

    let step = counters.step.get();
    let console = Console::new(options, step, total_steps(options, training.loader().batch_count()));
    if step > first_step {
        console.println(&format_args!("resuming after step {step}"));
    }
    let training_loop = TrainingLoop {
        options,
        group,
        callbacks,
        counters: &counters,
        epochs,
        validator,
        monitor,
        folder,
        console,
        stop_requested: Cell::new(false),
        is_checkpoint_due: false,
        last_scores: None,
        last_lr: options.step.optimizer.lr(),
    };
    training_loop.run()
}

/// The name of the score that decides which validation is the best. One that the user has chosen must exist.
fn monitored_score<'r>(options: &'r Options<'_>, has_validation: bool) -> Result<&'r str> {
    let Some(monitor) = options.monitor.as_deref() else {
        return Ok(if has_validation { "val_loss" } else { options.conventions.monitor_without_validation });
    };
    let mut scores = options.step.metrics.scores()?;
    if has_validation {
        scores.merge("val_", scores.clone());
    }
    let names: Vec<_> = scores.iter().map(|(name, _)| name).collect();
    require!(names.contains(&monitor), "Trainer", "there is no score {monitor:?} to watch, only {names:?}");
    Ok(monitor)
}

/// How many steps the run will have, if that is known ahead.
fn total_steps(options: &Options<'_>, batches_per_epoch: Option<usize>) -> Option<u64> {
    let steps_per_epoch = batches_per_epoch.map(|batches| (batches as u64).div_ceil(options.step.accumulate));
    let by_epochs = steps_per_epoch.zip(options.epoch_limit()).map(|(steps, epochs)| steps.saturating_mul(epochs));
    by_epochs.into_iter().chain(options.steps).min()
}
