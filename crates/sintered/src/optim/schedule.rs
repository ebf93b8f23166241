//! Learning rates as functions of the step, and the counter that applies one to an optimiser.

use std::fmt;

use super::{Optimizer, non_negative};
use crate::{Hyper, Stateful};

/// A learning rate for every step. Any closure from `usize` to `f64` is one.
pub trait Schedule: Send + Sync {
    /// The rate after `step` steps; that of the first step is `lr(0)`.
    fn lr(&self, step: usize) -> f64;

    /// This schedule until step `at`, and from there `next`, which counts its steps from 0.
    ///
    /// ```
    /// use sintered::prelude::*;
    ///
    /// let rates = ConstantLr::new(1.0).then(2, ExponentialLr::new(0.5, 0.5)).then(4, ConstantLr::new(0.1));
    /// assert_eq!([0, 1, 2, 3, 4].map(|step| rates.lr(step)), [1.0, 1.0, 0.5, 0.25, 0.1]);
    /// ```
    fn then(self, at: usize, next: impl Schedule) -> impl Schedule
    where
        Self: Sized,
    {
        move |step| if step < at { self.lr(step) } else { next.lr(step - at) }
    }

    /// Rises in `steps` equal steps to this schedule's first rate, and then starts it.
    ///
    /// ```
    /// use sintered::prelude::*;
    ///
    /// let rates = ExponentialLr::new(1.0, 0.5).warmup(2);
    /// assert_eq!([0, 1, 2, 3].map(|step| rates.lr(step)), [0.5, 1.0, 1.0, 0.5]);
    /// ```
    fn warmup(self, steps: usize) -> impl Schedule
    where
        Self: Sized,
    {
        let peak = self.lr(0);
        (move |step: usize| peak * (step + 1) as f64 / steps as f64).then(steps, self)
    }
}

impl Schedule for Box<dyn Schedule + '_> {
    fn lr(&self, step: usize) -> f64 {
        (**self).lr(step)
    }
}

impl<F: Fn(usize) -> f64 + Send + Sync> Schedule for F {
    fn lr(&self, step: usize) -> f64 {
        self(step)
    }
}

/// Keeps an optimiser's base rate on a [`Schedule`]. Its position is saved as `step`.
///
/// ```
/// use sintered::prelude::*;
///
/// let opt = Sgd::new(Linear::new(2, 2).parameters(), 0.0);
/// let scheduler = Scheduler::new(&opt, |step| 0.5f64.powi(step as i32));
/// assert_eq!(opt.lr(), 1.0);
/// scheduler.step();
/// assert_eq!(opt.lr(), 0.5);
/// ```
#[derive(Stateful)]
pub struct Scheduler {
    step: Hyper,
    /// Saved with the optimiser, whose state it is.
    #[module(skip)]
    lr: Hyper,
    #[module(skip)]
    schedule: Box<dyn Schedule>,
}

impl Scheduler {
    /// Sets the rate of `optimizer` to that of the first step.
    ///
    /// # Panics
    /// This and [`step`](Self::step) panic if the schedule gives a rate that is negative or not finite.
    #[track_caller]
    pub fn new(optimizer: &dyn Optimizer, schedule: impl Schedule + 'static) -> Self {
        let scheduler =
            Self { step: Hyper::new(0.0), lr: optimizer.groups().lr().clone(), schedule: Box::new(schedule) };
        scheduler.go_to(0);
        scheduler
    }

    /// Moves on by one step and sets the rate. Call it after the optimiser's `step`, or after each epoch.
    #[track_caller]
    pub fn step(&self) {
        self.go_to(self.position().saturating_add(1));
    }

    /// How many steps it has taken.
    pub fn position(&self) -> usize {
        self.step.get() as usize
    }

    pub(crate) fn rate_at(&self, step: usize) -> f64 {
        self.schedule.lr(step)
    }

    /// Sets the position, and the rate for it.
    #[track_caller]
    pub(crate) fn go_to(&self, step: usize) {
        self.lr.set(non_negative("a scheduled learning rate", self.schedule.lr(step)));
        self.step.set(step as f64);
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").field("step", &self.step).field("lr", &self.lr).finish_non_exhaustive()
    }
}
