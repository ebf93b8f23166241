//! The recipe of a run: the hyperparameters, layer settings, frozen flags, modes and schedule that its program gives.
//!
//! Loading a checkpoint would silently replace some of those and ignore the others. So each checkpoint keeps the recipe
//! as text, and a program with another one is refused before anything is loaded.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sintered_core::internal::OnExit;
use sintered_core::internal::sorting::{self, by_name};

use super::options::{Options, StepOptions};
use super::schedule_samples::ScheduleSamples;
use crate::module::{Detail, Entry, Visitor};
use crate::optim::Scheduler;
use crate::train::{Checkpoint, RunState};

/// The name of the record in a checkpoint.
pub(super) const RECIPE_RECORD: &str = "recipe";

/// A model with more plain numbers than this holds a table of data, whose rest is not compared.
const MAX_SETTINGS: usize = 10_000;
const FROZEN: &str = "frozen";
const TRAINABLE: &str = "trainable";
const TRAINING: &str = "training";
const EVALUATING: &str = "evaluating";

/// The value of each setting as text, by its name.
type Settings = BTreeMap<String, String>;

/// The recipe as a checkpoint keeps it.
#[derive(Serialize, Deserialize)]
struct SavedRecipe {
    /// The settings that the run started with.
    start: Settings,
    /// Those that it has changed since, as they were at this checkpoint.
    changed: Settings,
    rates: Option<ScheduleSamples>,
}

impl SavedRecipe {
    /// Checkpoints of version 1 have no record.
    fn parse(record: Option<&str>) -> Option<Self> {
        serde_json::from_slice(record?.as_bytes()).ok()
    }

    fn latest(&self, name: &str) -> Option<&String> {
        self.changed.get(name).or(self.start.get(name))
    }

    /// The setting's first value, if `value` is neither that nor its latest. A program that is run again gives the first
    /// value, and one that calls `fit` again gives the latest.
    fn conflict(&self, name: &str, value: &String) -> Option<&str> {
        let first = self.start.get(name)?;
        let is_accepted = value == first || Some(value) == self.latest(name);
        if is_accepted { None } else { Some(first) }
    }
}

/// What the parts of a run show besides their state: plain fields, kinds of layer and variants of enums.
#[derive(Default)]
struct Structure {
    settings: Settings,
    /// For each setting that is an enum's variant, all the variants of that enum.
    variants: Vec<(String, &'static [&'static str])>,
}

impl Structure {
    fn of(parts: &RunState<'_>) -> Self {
        let Self { mut settings, mut variants } = Self::default();
        Visitor::details(parts, |name, detail| match detail {
            _ if settings.len() >= MAX_SETTINGS => {}
            Detail::Setting(value) => _ = settings.insert(name.into(), format!("{value:?}")),
            // A layer that wraps another has the same name. The outer one comes first, and is the one that counts.
            Detail::Kind(kind) => _ = settings.entry(format!("the layer {name}")).or_insert_with(|| kind.into()),
            Detail::Variant { held, all } => {
                // An enum inside another has the same name too, but both variants count.
                let mut name = format!("the variant of {name}");
                while settings.contains_key(&name) {
                    name.insert_str(0, "the variant in ");
                }
                settings.insert(name.clone(), held.into());
                variants.push((name, all));
            }
            Detail::Data { .. } | Detail::Scores => {}
        });
        Self { settings, variants }
    }
}

/// The recipe of the program that is running.
pub(super) struct Recipe<'r> {
    options: &'r Options<'r>,
    /// Each `Hyper`, detail, frozen flag and mode in these is a setting, under the name that checkpoints give it.
    parts: RunState<'r>,
    /// The settings of the train step that are in no state.
    step_settings: Settings,
    /// All settings as the run started with them.
    start: Settings,
    /// What the schedule gave for step 0 when this process started or resumed.
    first_rate: Option<f64>,
}

impl<'r> Recipe<'r> {
    pub fn new(options: &'r Options<'r>) -> Self {
        let parts = options.model_and_state().with("optimizer", options.step.optimizer).with("ema", &options.step.ema);
        let step_settings = step_settings(&options.step);
        let mut recipe = Self { options, parts, step_settings, start: Settings::new(), first_rate: None };
        recipe.start = recipe.current_settings();
        recipe.first_rate = recipe.current_first_rate();
        recipe
    }

    fn current_first_rate(&self) -> Option<f64> {
        self.options.scheduler.as_ref().map(|scheduler| scheduler.rate_at(0))
    }

    fn current_settings(&self) -> Settings {
        let mut settings = Structure::of(&self.parts).settings;
        // A rate that follows a schedule is no setting. The schedule is compared instead.
        let scheduled_rate = self.options.scheduler.as_ref().map(|_| self.options.step.optimizer.groups().lr().id());
        Visitor::walk(&self.parts, |name, entry| {
            let value = match entry {
                Entry::Hyper(hyper) if Some(hyper.id()) != scheduled_rate => hyper.get().to_string(),
                Entry::Param(param) => if param.is_frozen() { FROZEN } else { TRAINABLE }.to_owned(),
                Entry::Mode(mode) => if mode.is_training() { TRAINING } else { EVALUATING }.to_owned(),
                _ => return,
            };
            settings.insert(name.to_owned(), value);
        });
        settings.extend(self.step_settings.clone());
        settings
    }

    /// The record for a checkpoint that is saved now.
    pub fn record(&self) -> String {
        let has_changed = |(name, value): &(String, String)| self.start.get(name) != Some(value);
        let changed = by_name(self.current_settings().into_iter().filter(has_changed));
        // A schedule whose past rates change cannot be recognised by them.
        let past_rates_change =
            self.options.conventions.schedule_stretches || self.current_first_rate() != self.first_rate;
        let scheduler = self.options.scheduler.as_ref().filter(|_| !past_rates_change);
        let sample = |scheduler: &Scheduler| ScheduleSamples::of(&|step| scheduler.rate_at(step), scheduler.position());
        let saved = SavedRecipe { start: self.start.clone(), changed, rates: scheduler.map(sample) };
        serde_json::to_string(&saved).expect("its maps have text as keys")
    }

    /// A line for each way in which this recipe conflicts with that of `checkpoint`.
    pub fn differences(&self, checkpoint: &Checkpoint) -> Vec<String> {
        let Some(saved) = SavedRecipe::parse(checkpoint.record(RECIPE_RECORD)) else { return Vec::new() };
        let variants = Structure::of(&self.parts).variants;
        let mut differences = Vec::new();
        for (name, is) in &self.start {
            let Some(was) = saved.conflict(name, is) else { continue };
            let is_renamed_variant = variants.iter().any(|(setting, all)| setting == name && !all.contains(&was));
            if !is_renamed_variant {
                differences.push(format!("{name} was {was}, but is now {is}"));
            }
        }
        if let (Some(scheduler), Some(rates)) = (&self.options.scheduler, saved.rates) {
            let compare = || rates.difference("the schedule's rate", &|step| scheduler.rate_at(step));
            differences.extend(self.with_hypers_of(checkpoint, compare));
        }
        differences
    }

    /// Whether one of the [`differences`](Self::differences) is a layer that was trained and is now in evaluation mode.
    pub fn is_left_evaluating(&self, checkpoint: &Checkpoint) -> bool {
        let Some(saved) = SavedRecipe::parse(checkpoint.record(RECIPE_RECORD)) else { return false };
        self.start.iter().any(|(name, is)| is == EVALUATING && saved.conflict(name, is) == Some(TRAINING))
    }

    /// Runs `f` while each `Hyper` has its saved value, since a schedule may read one.
    fn with_hypers_of<R>(&self, checkpoint: &Checkpoint, f: impl FnOnce() -> R) -> R {
        let mut given = Vec::new();
        Visitor::walk(&self.parts, |name, entry| {
            if let (Entry::Hyper(hyper), Some(saved)) = (entry, checkpoint.number(name)) {
                given.push((hyper.clone(), hyper.get()));
                hyper.set(saved);
            }
        });
        let _restore = OnExit(|| given.iter().rev().for_each(|(hyper, value)| hyper.set(*value)));
        f()
    }

    /// Restores the frozen flags and the modes from `record`, once the checkpoint's tensors have been loaded, and sets
    /// the next step's rate. Without a record, it gives a note on each optimiser setting that loading has replaced.
    pub fn resume(&mut self, record: Option<&str>) -> Vec<String> {
        let saved = SavedRecipe::parse(record);
        self.first_rate = self.current_first_rate();
        self.resume_rate(saved.as_ref().and_then(|saved| saved.rates.as_ref()));
        let Some(saved) = saved else { return self.replaced_optimizer_settings() };
        Visitor::walk(&self.parts, |name, entry| match (entry, saved.latest(name)) {
            (Entry::Param(param), Some(flag)) if flag == FROZEN => param.freeze(),
            (Entry::Param(param), Some(_)) if param.is_frozen() => param.unfreeze(),
            (Entry::Mode(mode), Some(flag)) => mode.set_training(flag == TRAINING),
            _ => {}
        });
        self.start.extend(saved.start);
        Vec::new()
    }

    /// The next step takes its rate from this program's schedule, unless a callback had set the rate that was saved.
    fn resume_rate(&self, saved_rates: Option<&ScheduleSamples>) {
        let Some(scheduler) = &self.options.scheduler else { return };
        let optimizer = self.options.step.optimizer;
        let was_on_schedule = saved_rates.is_some_and(|rates| rates.comes_next(optimizer.lr()));
        if was_on_schedule || self.options.conventions.schedule_stretches {
            optimizer.set_lr(scheduler.rate_at(scheduler.position()));
        }
    }

    fn replaced_optimizer_settings(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for (name, loaded) in self.current_settings() {
            if let Some(given) = self.start.get(&name)
                && name.starts_with("optimizer.")
                && *given != loaded
            {
                notes.push(format!("{name} is the checkpoint's {loaded}, not the {given} that was given"));
            }
        }
        notes
    }
}

fn step_settings(options: &StepOptions<'_>) -> Settings {
    let limit = |limit: Option<f64>| limit.map_or("not set".to_owned(), |limit| limit.to_string());
    let mut dtypes: Vec<_> = options.model.parameters().iter().map(|(_, param)| param.dtype().to_string()).collect();
    sorting::sort_by(&mut dtypes, Ord::cmp);
    dtypes.dedup();
    let settings = [
        ("clip_grad_norm", limit(options.clip_norm)),
        ("clip_grad_value", limit(options.clip_value)),
        ("precision", format!("{:?}", options.precision)),
        ("the model's dtype", dtypes.join(" and ")),
    ];
    by_name(settings.into_iter().map(|(name, value)| (name.to_owned(), value)))
}
