//! The settings that a program gives the trainer, kept in each checkpoint so that another program's run is refused.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Checkpoint, RunState};
use crate::module::{Detail, Entry, Visitor};
use crate::optim::{Optimizer, Scheduler};

/// The name of the record in a checkpoint.
pub(super) const RECORD: &str = "recipe";

/// Plain numbers beyond these are a table rather than settings.
const MOST_SETTINGS: usize = 10_000;
const FROZEN: &str = "frozen";
const TRAINING: &str = "training";
const EVALUATING: &str = "evaluating";

type Values = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
struct Record {
    /// The values that the run started with.
    start: Values,
    /// Those that it has changed since, as they were at this checkpoint.
    changed: Values,
    rates: Option<Rates>,
}

impl Record {
    fn parse(json: Option<&str>) -> Option<Self> {
        serde_json::from_str(json?).ok()
    }

    fn latest(&self, name: &str) -> Option<&String> {
        self.changed.get(name).or(self.start.get(name))
    }

    /// What the run started with, if `value` is neither that nor the latest.
    fn other_than(&self, name: &str, value: &String) -> Option<&str> {
        let was = self.start.get(name)?;
        (value != was && Some(value) != self.latest(name)).then_some(was)
    }
}

/// What the parts of a run show besides their state.
#[derive(Default)]
struct Details {
    values: Values,
    /// For each of those that is an enum's variant, all the variants of that enum.
    variants: BTreeMap<String, &'static [&'static str]>,
}

impl Details {
    fn of(parts: &RunState<'_>) -> Self {
        let Self { mut values, mut variants } = Self::default();
        Visitor::details(parts, |name, detail| match detail {
            _ if values.len() >= MOST_SETTINGS => {}
            Detail::Setting(value) => _ = values.insert(name.into(), format!("{value:?}")),
            // A layer that is made of another shares its name, and comes first.
            Detail::Kind(kind) => _ = values.entry(format!("the layer {name}")).or_insert_with(|| kind.into()),
            Detail::Variant { held, all } => {
                let mut name = format!("the variant of {name}");
                // So does an enum that holds another, but there both count.
                while variants.contains_key(&name) {
                    name.insert_str(0, "the variant in ");
                }
                values.insert(name.clone(), held.into());
                variants.insert(name, all);
            }
            Detail::Data { .. } | Detail::Scores => {}
        });
        Self { values, variants }
    }
}

/// The settings of the program that is running.
pub(super) struct Recipe<'a> {
    /// Each `Hyper`, detail, frozen flag and mode in these is a setting, under the name that checkpoints give it.
    parts: RunState<'a>,
    optimizer: &'a dyn Optimizer,
    scheduler: Option<&'a Scheduler>,
    /// The trainer's own.
    options: Values,
    start: Values,
    first_rate: Option<f64>,
}

impl<'a> Recipe<'a> {
    pub fn new(
        parts: RunState<'a>,
        optimizer: &'a dyn Optimizer,
        scheduler: Option<&'a Scheduler>,
        options: Values,
    ) -> Self {
        let first_rate = scheduler.map(|scheduler| scheduler.rate_at(0));
        let mut recipe = Self { parts, optimizer, scheduler, options, start: Values::new(), first_rate };
        recipe.start = recipe.values();
        recipe
    }

    fn values(&self) -> Values {
        let mut values = Details::of(&self.parts).values;
        let scheduled_rate = self.scheduler.map(|_| self.optimizer.groups().lr().id());
        Visitor::walk(&self.parts, |name, entry| {
            let value = match entry {
                Entry::Hyper(hyper) if Some(hyper.id()) != scheduled_rate => hyper.get().to_string(),
                Entry::Param(param) => if param.is_frozen() { FROZEN } else { "trainable" }.to_owned(),
                Entry::Mode(mode) => if mode.is_training() { TRAINING } else { EVALUATING }.to_owned(),
                _ => return,
            };
            values.insert(name.to_owned(), value);
        });
        values.extend(self.options.clone());
        values
    }

    /// The record for a checkpoint that is saved now.
    pub fn record(&self) -> String {
        let mut changed = self.values();
        changed.retain(|name, value| self.start.get(name) != Some(value));
        // A schedule whose past rates change as the run goes cannot be recognised by them.
        let steady = self.scheduler.filter(|scheduler| Some(scheduler.rate_at(0)) == self.first_rate);
        let rates = steady.map(|scheduler| Rates::of(scheduler, scheduler.position()));
        serde_json::to_string(&Record { start: self.start.clone(), changed, rates }).expect("maps have text as keys")
    }

    /// A line for each setting that is neither as the saved run started with it, nor as that left it. The second is what
    /// a program has when it calls `fit` again.
    pub fn differences(&self, checkpoint: &Checkpoint) -> Vec<String> {
        let Some(saved) = Record::parse(checkpoint.record(RECORD)) else { return Vec::new() };
        let variants = Details::of(&self.parts).variants;
        let difference = |(name, is): (&String, &String)| {
            let was = saved.other_than(name, is)?;
            let may_be_renamed = variants.get(name).is_some_and(|all| !all.contains(&was));
            (!may_be_renamed).then(|| format!("{name} was {was}, but is now {is}"))
        };
        let mut found: Vec<_> = self.start.iter().filter_map(difference).collect();
        if let Some((scheduler, was)) = self.scheduler.zip(saved.rates) {
            found.extend(was.difference(&self.with_hypers_of(checkpoint, || Rates::of(scheduler, was.steps))));
        }
        found
    }

    /// Whether one of the [`differences`](Self::differences) is a layer that trained and is in evaluation mode.
    pub fn is_left_evaluating(&self, checkpoint: &Checkpoint) -> bool {
        let Some(saved) = Record::parse(checkpoint.record(RECORD)) else { return false };
        self.start.iter().any(|(name, is)| is == EVALUATING && saved.other_than(name, is) == Some(TRAINING))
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
        let _restore =
            sintered_core::internal::OnExit(|| given.iter().rev().for_each(|(hyper, value)| hyper.set(*value)));
        f()
    }

    /// Goes on from a checkpoint whose tensors have been loaded, and which had this `record`. It gives a line for each
    /// of the optimiser's settings that was replaced unchecked, for lack of one.
    pub fn resume(&mut self, record: Option<&str>) -> Vec<String> {
        self.first_rate = self.scheduler.map(|scheduler| scheduler.rate_at(0));
        let Some(saved) = Record::parse(record) else { return self.replaced_settings() };
        Visitor::walk(&self.parts, |name, entry| match (entry, saved.latest(name)) {
            (Entry::Param(param), Some(flag)) if flag == FROZEN => param.freeze(),
            (Entry::Param(param), Some(_)) if param.is_frozen() => param.unfreeze(),
            (Entry::Mode(mode), Some(flag)) => mode.set_training(flag == TRAINING),
            _ => {}
        });
        // The next step's rate is that of this program's schedule, unless a callback has set another.
        if let Some((scheduler, rates)) = self.scheduler.zip(saved.rates)
            && is_near(self.optimizer.lr(), rates.next)
        {
            self.optimizer.set_lr(scheduler.rate_at(scheduler.position()));
        }
        self.start.extend(saved.start);
        Vec::new()
    }

    fn replaced_settings(&self) -> Vec<String> {
        let replaced = |(name, saved): (String, String)| {
            let given = self.start.get(&name).filter(|&given| name.starts_with("optimizer.") && *given != saved)?;
            Some(format!("{name} is the checkpoint's {saved}, not the {given} that was given"))
        };
        self.values().into_iter().filter_map(replaced).collect()
    }
}

/// The rates that a schedule gives the steps that have been taken. Later ones are free to differ.
#[derive(Serialize, Deserialize)]
struct Rates {
    steps: usize,
    /// A few steps with their rates, to name in an error.
    samples: Vec<(usize, f64)>,
    /// A sum over many more, weighted by their place so that a change of order shows.
    sum: f64,
    /// The rate of the step to come.
    next: f64,
}

impl Rates {
    fn of(scheduler: &Scheduler, steps: usize) -> Self {
        let at_most =
            |count: usize| (0..steps).step_by(steps.div_ceil(count).max(1)).map(|step| (step, scheduler.rate_at(step)));
        let sum = at_most(4096).map(|(step, rate)| rate * (steps + step) as f64).sum();
        Self { steps, samples: at_most(16).collect(), sum, next: scheduler.rate_at(steps) }
    }

    fn difference(&self, now: &Self) -> Option<String> {
        let mut pairs = self.samples.iter().zip(&now.samples);
        if let Some(((step, was), (_, is))) = pairs.find(|((_, was), (_, is))| !is_near(*was, *is)) {
            return Some(format!("the schedule's rate at step {step} was {was}, but is now {is}"));
        }
        (!is_near(self.sum, now.sum)).then(|| format!("the schedule has other rates before step {}", self.steps))
    }
}

/// Another system's `cos` or `powf` may round differently.
fn is_near(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-9 * a.abs().max(b.abs()) + 1e-16
}
