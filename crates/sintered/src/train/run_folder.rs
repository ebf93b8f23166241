//! The trainer's folder: resuming the run that it holds, or making room for a new one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sintered_core::internal::sorting::by_name;

use super::files::{self, CHECKPOINTS};
use super::recipe::{RECORD, Recipe};
use super::step::Learner;
use super::trainer::Options;
use super::{Checkpoint, Checkpoints, RunState, log};
use crate::distributed::Group;
use crate::{Error, Result};

const REMEDY: &str = "To start a new run, choose another folder or call `resume(false)`, which moves this one aside.";
const MODE_REMEDY: &str = "To go on with this run after `model.eval()`, call `model.train()` before `fit`.";

pub(super) struct RunFolder<'s> {
    path: &'s Path,
    group: &'s Group,
    checkpoints: Checkpoints,
    recipe: Recipe<'s>,
    /// Whether an earlier run is still in place. It stays until this one has something to write.
    occupied: bool,
}

impl<'s> RunFolder<'s> {
    /// Takes the folder, and resumes `state` from it if that is wanted. The best review is that by the score `monitor`,
    /// which is one of `scores`.
    pub fn open<B>(
        path: &'s Path,
        learner: &'s Learner<'_, B>,
        options: &'s Options<'_>,
        (monitor, scores): (&str, &[&str]),
        state: &RunState<'_>,
    ) -> Result<Self> {
        let group = learner.group;
        let opened = Checkpoints::open_in_group(path.join(CHECKPOINTS), group)?.keep_last(options.keep_last);
        let (opened, goal) = if options.maximize { (opened.maximize(), "highest") } else { (opened, "lowest") };
        let opened = opened.setting("the best review", format_args!("{goal} {monitor}"));
        let trained = scores.iter().filter(|name| !name.starts_with("val_"));
        let opened = opened.setting("the metrics", trained.copied().collect::<Vec<_>>().join(", "));
        let mut checkpoints = options.settings.iter().fold(opened, |opened, (name, value)| opened.setting(name, value));
        checkpoints.lock()?;
        let has_log = group.agree((group.rank() == 0).then(|| log::has_earlier_run(path)).transpose())?;

        let parts = (RunState::new().with("model", learner.model).with("state", &options.state))
            .with("optimizer", learner.optimizer)
            .with("ema", &learner.ema);
        let mut recipe = Recipe::new(parts, learner.optimizer, options.scheduler.as_ref(), step_settings(learner));
        let has_checkpoints = checkpoints.latest().is_some();
        if !(options.resume && has_checkpoints) {
            checkpoints.begin(state)?;
            let occupied = group.link.broadcast::<bool>("find an earlier log", &has_log)? || has_checkpoints;
            return Ok(Self { path, group, checkpoints, recipe, occupied });
        }
        // A schedule need not reach beyond the end that this program has in mind.
        let differences =
            |saved: &_| overshoot(options, saved).map_or_else(|| recipe.differences(saved), |line| vec![line]);
        let remedies =
            |saved: &_| if recipe.is_left_evaluating(saved) { vec![MODE_REMEDY, REMEDY] } else { vec![REMEDY] };
        checkpoints.resume_unless(state, &differences, &remedies)?;
        let notes = recipe.resume(checkpoints.record(RECORD));
        notes.iter().filter(|_| group.rank() == 0).for_each(|note| eprintln!("note: {note}"));
        Ok(Self { path, group, checkpoints, recipe, occupied: false })
    }

    pub fn is_occupied(&self) -> bool {
        self.occupied
    }

    /// Moves the earlier run's log and checkpoints to a folder of their own, which it gives on rank 0.
    pub fn make_room(&mut self) -> Result<Option<PathBuf>> {
        let move_log = || {
            let earlier = files::make_earlier(self.path)?;
            log::move_to(self.path, &earlier).map(|()| earlier)
        };
        let moved = (self.group.rank() == 0).then(move_log).transpose();
        let earlier = self.group.agree(moved.map_err(|cause| Error::file(self.path, cause)))?;
        self.checkpoints.move_to(earlier.as_ref().map(|earlier| earlier.join(CHECKPOINTS)).as_deref())?;
        self.occupied = false;
        Ok(earlier)
    }

    pub fn save(&mut self, step: u64, state: &RunState<'_>, score: f64) -> Result<()> {
        self.checkpoints.set_record(RECORD, self.recipe.record());
        self.checkpoints.save_scored(step, state, score).map(drop)
    }

    /// This run's latest checkpoint.
    pub fn latest(&self) -> Option<PathBuf> {
        self.checkpoints.latest().filter(|_| !self.occupied)
    }

    /// On rank 0, the checkpoint of the best review. There must have been one.
    pub fn read_best(&self) -> Result<Option<Checkpoint>> {
        let missing =
            || Error::file(self.path, "its best checkpoint has been removed; `restore_best(false)` gives the last");
        (self.group.rank() == 0).then(|| Checkpoint::read(self.checkpoints.best().ok_or_else(missing)?)).transpose()
    }
}

/// What shapes a step, and is in no state.
fn step_settings<B>(learner: &Learner<'_, B>) -> BTreeMap<String, String> {
    let limit = |limit: Option<f64>| limit.map_or("not set".to_owned(), |limit| limit.to_string());
    let dtypes = by_name(learner.model.parameters().iter().map(|(_, param)| (param.dtype().to_string(), ())));
    let settings = [
        ("clip_grad_norm", limit(learner.clip_norm)),
        ("clip_grad_value", limit(learner.clip_value)),
        ("precision", format!("{:?}", learner.precision)),
        ("the model's dtype", dtypes.into_keys().collect::<Vec<_>>().join(" and ")),
    ];
    by_name(settings.into_iter().map(|(name, value)| (name.to_owned(), value)))
}

/// Says so if the saved run is past the end that `options` give, since its model is then not the one asked for.
fn overshoot(options: &Options<'_>, saved: &Checkpoint) -> Option<String> {
    let [step, finished, epoch_began] =
        ["step", "epochs", "epoch_began"].map(|name| saved.number(&format!("trainer.{name}")).unwrap_or(0.0) as u64);
    let begun = finished + u64::from(step > epoch_began);
    [("step", step, options.steps), ("epoch", begun, options.epochs())].into_iter().find_map(
        |(unit, reached, limit)| {
            let limit = limit.filter(|&limit| reached > limit)?;
            Some(format!("it has come to {unit} {reached}, which is more than the {limit} asked for"))
        },
    )
}
