//! How far a run has come. These counters and the loader's position are saved with each checkpoint,
//! so a run can be resumed after any step.

use super::frontend::{LossSum, Migration};
use super::options::StepOptions;
use crate::distributed::Group;
use crate::train::metrics::Sums;
use crate::train::{Checkpoint, Metrics, Scores};
use crate::{Buffer, Hyper, Result, Stateful};

/// The name of the counters in a checkpoint.
pub(super) const COUNTERS: &str = "trainer";

/// A whole number that is saved.
#[derive(Stateful)]
pub(super) struct Count(Hyper);

impl Count {
    fn new(count: u64) -> Self {
        Self(Hyper::new(count as f64))
    }

    pub fn get(&self) -> u64 {
        self.0.get() as u64
    }

    pub fn set(&self, count: u64) {
        self.0.set(count as f64);
    }

    pub fn increment(&self) {
        self.set(self.get() + 1);
    }
}

/// All ranks have the same counters, apart from `unlogged`. The renamed fields keep the keys of the checkpoint format.
#[derive(Stateful)]
pub(super) struct Counters {
    /// How many steps have been taken.
    pub step: Count,
    /// How many epochs have been finished.
    pub epochs: Count,
    /// The value that `step` had when this epoch began.
    #[module(rename = "epoch_began")]
    pub epoch_start_step: Count,
    /// The value that `step` had at the last validation.
    #[module(rename = "reviewed")]
    pub validated_step: Count,
    /// 1 from the step or the end of an epoch that calls for a validation until that has been done, and else 0.
    #[module(rename = "review_due")]
    validation_scheduled: Count,
    /// The best value of the monitored score, or NaN before there is one.
    #[module(rename = "best")]
    pub best_score: Hyper,
    /// Early stopping ends the run when this reaches the patience.
    #[module(rename = "reviews_since_best")]
    pub validations_since_best: Count,
    /// The training metrics of this rank since the last log. Each train step adds to them, on the model's device.
    pub unlogged: Metrics,
    /// The training metrics of all ranks from the last validation to the last log.
    #[module(rename = "unreviewed")]
    pub logged: Metrics,
    /// The training metrics of all ranks between the last two validations.
    #[module(rename = "last_reviewed")]
    pub last_interval: Metrics,
    /// This never changes. It is saved so that a run with another value is refused.
    accumulate: Buffer,
}

/// The name of [`Counters::last_interval`] in a checkpoint.
pub(super) const LAST_INTERVAL: &str = "trainer.last_reviewed";

impl Counters {
    /// The counters of a run that starts after `step` steps.
    pub fn new(options: &StepOptions<'_>, step: u64) -> Result<Self> {
        Ok(Self {
            step: Count::new(step),
            epochs: Count::new(0),
            epoch_start_step: Count::new(step),
            validated_step: Count::new(step),
            validation_scheduled: Count::new(0),
            best_score: Hyper::new(f64::NAN),
            validations_since_best: Count::new(0),
            unlogged: options.metrics_on_device()?,
            logged: options.metrics.fresh(),
            last_interval: options.metrics.fresh(),
            accumulate: Buffer::fixed(options.accumulate as usize),
        })
    }

    /// The counters for a checkpoint that a front end wrote without the trainer.
    pub fn migrated(options: &StepOptions<'_>, checkpoint: &Checkpoint, migration: &Migration) -> Result<Self> {
        let add = |metrics: &Metrics, LossSum { sum, items }| metrics.add(&Sums::of_loss(sum, items));
        let counters = Self { unlogged: options.metrics.fresh(), ..Self::new(options, checkpoint.step)? };
        counters.epoch_start_step.set(0);
        counters.validated_step.set(migration.validated_step);
        counters.best_score.set(checkpoint.best.map_or(f64::NAN, |best| best.score));
        // Every rank gets a copy of these sums, and the next log adds the copies up.
        let (LossSum { sum, items }, ranks) = (migration.unlogged, options.group.size() as f64);
        add(&counters.unlogged, LossSum { sum: sum / ranks, items: items / ranks });
        add(&counters.logged, migration.logged);
        add(&counters.last_interval, migration.last_interval);
        Ok(counters)
    }

    /// How many epochs the run in `checkpoint` has finished or begun.
    pub fn epochs_begun_in(checkpoint: &Checkpoint) -> u64 {
        let saved = |key: &str| checkpoint.number(&format!("{COUNTERS}.{key}")).unwrap_or(0.0) as u64;
        let is_in_mid_epoch = saved("step") > saved("epoch_began");
        saved("epochs") + u64::from(is_in_mid_epoch)
    }

    pub fn steps_since_validation(&self) -> u64 {
        self.step.get().saturating_sub(self.validated_step.get())
    }

    pub fn is_validation_scheduled(&self) -> bool {
        self.validation_scheduled.get() == 1
    }

    pub fn set_validation_scheduled(&self, is_scheduled: bool) {
        self.validation_scheduled.set(is_scheduled.into());
    }

    /// The training scores of all ranks since the last validation. This waits for the device and is a collective.
    pub fn scores_since_validation(&self, group: &Group) -> Result<Scores> {
        let total = self.logged.fresh();
        total.add(&self.logged.sums(&Group::solo())?);
        total.add(&self.unlogged.sums(group)?);
        total.scores()
    }

    /// Ends the interval between two validations, and gives its training scores. All its steps must have been logged.
    pub fn end_validation_interval(&self) -> Result<Scores> {
        self.last_interval.load_state_dict(self.logged.state_dict())?;
        self.logged.reset();
        self.validated_step.set(self.step.get());
        self.set_validation_scheduled(false);
        self.last_interval.scores()
    }

    /// Compares a validation's monitored score with the best so far. NaN is never an improvement, and nor is a tie.
    pub fn update_best(&self, score: f64, maximize: bool) {
        let best = self.best_score.get();
        let beats_best = if maximize { score > best } else { score < best };
        let is_first_score = best.is_nan() && !score.is_nan();
        if beats_best || is_first_score {
            self.best_score.set(score);
            self.validations_since_best.set(0);
        } else {
            self.validations_since_best.increment();
        }
    }
}
