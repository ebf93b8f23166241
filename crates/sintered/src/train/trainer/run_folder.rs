//! The trainer's folder, with its checkpoints and its log: resuming the run that it holds, or making room for a new one.
//!
//! Every rank has a `RunFolder` and makes the same calls on it, but only rank 0 touches the files.

use std::path::{Path, PathBuf};

use super::console::Console;
use super::counters::{COUNTERS, Counters, LAST_INTERVAL};
use super::fit::Fit;
use super::options::Options;
use super::recipe::{RECIPE_RECORD, Recipe};
use crate::module::Parameters;
use crate::train::checkpoints::{MONITOR_SETTING, Objections};
use crate::train::{Checkpoint, Checkpoints, RunLog, RunState, Scores, log};
use crate::{Error, Hyper, Result, Stateful, no_grad};

/// The name of a [front end's record](super::Frontend::record) in a checkpoint.
const FRONTEND_RECORD: &str = "frontend";
const MODE_ADVICE: &str = "To go on with this run after `model.eval()`, call `model.train()` before `fit`.";

#[derive(Clone, Copy)]
pub(super) enum SaveReason {
    /// A checkpoint between two validations, which cannot be the best.
    Progress,
    Validation {
        monitored: f64,
    },
    DataFailure,
}

pub(super) struct RunFolder<'r> {
    path: &'r Path,
    options: &'r Options<'r>,
    /// All that a checkpoint holds.
    state: RunState<'r>,
    checkpoints: Checkpoints,
    recipe: Recipe<'r>,
    /// The step that this process starts from. The log drops what it has of later steps.
    start_step: u64,
    /// Whether an earlier run is still in place. It stays there until this run has something to write, so that a run
    /// which cannot start changes nothing.
    is_occupied: bool,
    is_log_open: bool,
    /// Only rank 0 has it.
    log: Option<RunLog>,
}

impl<'r> RunFolder<'r> {
    /// Locks the folder and, if it holds a run that is to be resumed, loads `state` from its latest checkpoint.
    pub fn open(path: &'r Path, options: &'r Options<'r>, monitor: &str, state: RunState<'r>) -> Result<Self> {
        let group = options.step.group;
        let checkpoints = Checkpoints::open_in_group(path.join(options.conventions.checkpoints_folder), group)?;
        let mut checkpoints = checkpoints.keep_last(options.keep_last);
        if options.maximize {
            checkpoints = checkpoints.maximize();
        }
        let trainer_settings = trainer_settings(options, monitor)?;
        for (name, value) in trainer_settings.iter().chain(&options.settings) {
            checkpoints = checkpoints.setting(name, value);
        }
        checkpoints.lock()?;

        let find_earlier_files = || Ok(log::has_earlier_run(path)? || options.frontend.has_earlier_files());
        let has_earlier_files = group.communicator.on_rank_0(find_earlier_files)? == Some(true);
        let has_checkpoints = checkpoints.latest().is_some();
        let mut folder = Self {
            path,
            options,
            state,
            checkpoints,
            recipe: Recipe::new(options),
            start_step: options.conventions.first_step,
            is_occupied: false,
            is_log_open: false,
            log: None,
        };
        if options.resume && has_checkpoints {
            folder.resume(&trainer_settings)?;
        } else {
            folder.checkpoints.begin(&folder.state)?;
            folder.is_occupied = group.any(has_earlier_files || has_checkpoints)?;
        }
        Ok(folder)
    }

    fn resume(&mut self, trainer_settings: &[(String, String)]) -> Result<()> {
        let (options, recipe) = (self.options, &self.recipe);
        let inspect = |checkpoint: &mut Checkpoint| {
            let mut differences = migrate(checkpoint, options, trainer_settings)?;
            if let Some(record) = checkpoint.record(FRONTEND_RECORD) {
                differences.extend(options.frontend.differences(record)?);
            }
            match overshoot(options, checkpoint) {
                // The recipe is not compared then, since the schedule need not reach past this program's last step.
                Some(line) => differences.push(line),
                None => differences.extend(recipe.differences(checkpoint)),
            }
            let mut advice = vec![options.conventions.restart_advice.to_owned()];
            if recipe.is_left_evaluating(checkpoint) {
                advice.insert(0, MODE_ADVICE.to_owned());
            }
            Ok(Objections { differences, advice })
        };
        if let Some(resumed) = self.checkpoints.resume_unless(&self.state, &inspect)? {
            self.start_step = resumed.step();
        }
        let notes = self.recipe.resume(self.checkpoints.record(RECIPE_RECORD));
        if options.step.group.rank() == 0 {
            notes.iter().for_each(|note| eprintln!("note: {note}"));
        }
        Ok(())
    }

    /// Opens the log, so that the report can be watched from the start, unless that would displace an earlier run.
    pub fn open_log_unless_occupied(&mut self) -> Result<()> {
        if self.is_occupied || self.is_log_open {
            return Ok(());
        }
        let open = || Ok(RunLog::open(self.path, self.start_step)?.summary(self.options.step.model.summary()));
        self.log = self.options.step.group.communicator.on_rank_0(open)?;
        self.is_log_open = true;
        Ok(())
    }

    /// Moves an earlier run aside and opens the log, if that has not been done yet.
    pub fn prepare_to_write(&mut self, console: &Console) -> Result<()> {
        if self.is_occupied {
            self.move_earlier_run_aside(console)?;
        }
        self.open_log_unless_occupied()
    }

    fn move_earlier_run_aside(&mut self, console: &Console) -> Result<()> {
        let move_log = || {
            let earlier = console.suspend(|| self.options.frontend.move_earlier_files(self.path))?;
            log::move_to(self.path, &earlier).map_err(|cause| Error::file(self.path, cause))?;
            Ok(earlier)
        };
        let earlier = self.options.step.group.communicator.on_rank_0(move_log)?;
        let earlier_checkpoints = earlier.as_ref().map(|path| path.join(self.options.conventions.checkpoints_folder));
        self.checkpoints.move_to(earlier_checkpoints.as_deref())?;
        self.is_occupied = false;
        if let Some(earlier) = earlier {
            console.println(&format_args!("the folder's earlier run is now in {}", earlier.display()));
        }
        Ok(())
    }

    pub fn log(&mut self, step: u64, scores: &Scores) -> Result<()> {
        self.log.as_mut().map_or(Ok(()), |log| log.record(step, scores))
    }

    pub fn save(&mut self, step: u64, reason: SaveReason) -> Result<()> {
        self.checkpoints.set_record(RECIPE_RECORD, self.recipe.record());
        let data_has_failed = matches!(reason, SaveReason::DataFailure);
        if self.options.step.group.rank() == 0
            && let Some(record) = self.options.frontend.record(step, data_has_failed)
        {
            self.checkpoints.set_record(FRONTEND_RECORD, record);
        }
        match reason {
            SaveReason::Validation { monitored } => self.checkpoints.save_scored(step, &self.state, monitored)?,
            SaveReason::Progress | SaveReason::DataFailure => self.checkpoints.save(step, &self.state)?,
        };
        Ok(())
    }

    /// This run's latest checkpoint. Those of an earlier run do not count.
    pub fn latest_checkpoint(&self) -> Option<PathBuf> {
        self.checkpoints.latest().filter(|_| !self.is_occupied)
    }

    /// Gives every parameter the value that the best validation scored, which is its moving average if there is one.
    /// The training scores of that validation come back too, in `counters`.
    pub fn restore_best(&self, counters: &Counters) -> Result<()> {
        let Options { step, state: user_state, conventions, .. } = self.options;
        let mut restored = RunState::new().with(conventions.model_name, step.model);
        for (name, part) in user_state.parts().filter(|(_, part)| !Parameters::of(*part).is_empty()) {
            restored = restored.with(format!("state.{name}"), part);
        }
        let restored = restored.with("ema", &step.ema).with(LAST_INTERVAL, &counters.last_interval);

        step.group.communicator.on_rank_0(|| {
            let cause = "its best checkpoint has been removed; `restore_best(false)` gives the last";
            let best = Checkpoint::read(self.checkpoints.best().ok_or_else(|| Error::file(self.path, cause))?)?;
            restored.parts().try_for_each(|(name, part)| best.load(name, part))
        })?;
        step.group.broadcast(&restored)?;

        if let Some(ema) = step.ema {
            // The average is copied and not swapped in, so that `Ema::averaged` and `Ema::swap` still give it.
            let params = Parameters::of(&restored);
            let averages: Vec<_> =
                ema.averaged(|| no_grad(|| params.iter().map(|(_, param)| param.tensor()).collect()));
            params.iter().zip(averages).for_each(|((_, param), average)| param.set(average));
        }
        Ok(())
    }

    /// Writes the report a last time, with how the run ended.
    pub fn close(self, outcome: &Result<Fit>) -> Result<()> {
        let Some(mut log) = self.log else { return Ok(()) };
        match outcome {
            Ok(fit) => {
                log.show_confusion(fit.scores.confusion());
                log.finish(fit.describe())
            }
            Err(error) => log.finish(format!("failed: {error}")),
        }
    }
}

/// The settings that give the saved scores their meaning.
fn trainer_settings(options: &Options<'_>, monitor: &str) -> Result<Vec<(String, String)>> {
    let goal = if options.maximize { "highest" } else { "lowest" };
    let scores = options.step.metrics.scores()?;
    let metrics: Vec<_> = scores.iter().map(|(name, _)| name).filter(|name| !name.starts_with("val_")).collect();
    Ok(vec![(MONITOR_SETTING.into(), format!("{goal} {monitor}")), ("the metrics".into(), metrics.join(", "))])
}

/// Completes a checkpoint that the front end wrote without the trainer, and gives the differences that it has found.
fn migrate(
    checkpoint: &mut Checkpoint,
    options: &Options<'_>,
    trainer_settings: &[(String, String)],
) -> Result<Vec<String>> {
    let Some(migration) = options.frontend.migrate(checkpoint)? else { return Ok(Vec::new()) };
    let counters = Counters::migrated(&options.step, checkpoint, &migration)?;
    let scheduler_step = options.scheduler.as_ref().map(|_| Hyper::new(checkpoint.step as f64));
    let added = RunState::new().with(COUNTERS, &counters).with("scheduler.step", &scheduler_step);
    checkpoint.tensors.extend(added.state_dict());
    checkpoint.settings.extend(trainer_settings.iter().cloned());
    Ok(migration.differences)
}

/// Says so if the saved run is past the end that `options` give, since its model is then not the one asked for.
fn overshoot(options: &Options<'_>, checkpoint: &Checkpoint) -> Option<String> {
    let check = |unit: &str, reached: u64, limit: Option<u64>| {
        let limit = limit.filter(|&limit| reached > limit)?;
        Some(format!("it has come to {unit} {reached}, which is more than the {limit} asked for"))
    };
    check("step", checkpoint.step, options.steps)
        .or_else(|| check("epoch", Counters::epochs_begun_in(checkpoint), options.epoch_limit()))
}
