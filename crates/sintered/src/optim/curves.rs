//! Schedules that are one curve. Their constructors and builder methods panic on a rate or a factor that is negative or
//! not finite, and on a length of 0.

use std::f64::consts::PI;

use super::{Schedule, at_least_one, non_negative};

/// Falls from 1 to 0 as `done` goes from 0 to 1.
pub(super) fn half_cosine(done: f64) -> f64 {
    (1.0 + (PI * done).cos()) / 2.0
}

#[track_caller]
fn rate(lr: f64) -> f64 {
    non_negative("the learning rate", lr)
}

/// The share of `steps` that is still to come.
fn left(step: usize, steps: usize) -> f64 {
    steps.saturating_sub(step) as f64 / steps as f64
}

/// The builder method of a schedule that falls towards its field `min_lr`.
macro_rules! min_lr {
    () => {
        /// The rate that it falls to; 0 by default.
        #[must_use]
        #[track_caller]
        #[inline]
        pub fn min_lr(self, min_lr: f64) -> Self {
            Self { min_lr: non_negative("min_lr", min_lr), ..self }
        }
    };
}

/// One rate for ever.
#[derive(Clone, Debug)]
pub struct ConstantLr(f64);

impl ConstantLr {
    /// Always `lr`.
    #[track_caller]
    pub fn new(lr: f64) -> Self {
        Self(rate(lr))
    }
}

impl Schedule for ConstantLr {
    fn lr(&self, _: usize) -> f64 {
        self.0
    }
}

/// Multiplies the rate by a factor at regular intervals, as PyTorch's `StepLR`.
#[derive(Clone, Debug)]
pub struct StepLr {
    curve: ExponentialLr,
    step_size: usize,
}

impl StepLr {
    /// Starts at `lr`, and multiplies it by `gamma` after every `step_size` steps.
    #[track_caller]
    pub fn new(lr: f64, step_size: usize, gamma: f64) -> Self {
        Self { curve: ExponentialLr::new(lr, gamma), step_size: at_least_one("step_size", step_size) }
    }
}

impl Schedule for StepLr {
    fn lr(&self, step: usize) -> f64 {
        self.curve.lr(step / self.step_size)
    }
}

/// Multiplies the rate by a factor at chosen steps, as PyTorch's `MultiStepLR`.
#[derive(Clone, Debug)]
pub struct MultiStepLr {
    curve: ExponentialLr,
    milestones: Vec<usize>,
}

impl MultiStepLr {
    /// Starts at `lr`, and multiplies it by `gamma` on reaching each of `milestones`.
    #[track_caller]
    pub fn new(lr: f64, milestones: impl IntoIterator<Item = usize>, gamma: f64) -> Self {
        Self { curve: ExponentialLr::new(lr, gamma), milestones: milestones.into_iter().collect() }
    }
}

impl Schedule for MultiStepLr {
    fn lr(&self, step: usize) -> f64 {
        self.curve.lr(self.milestones.iter().filter(|&&milestone| milestone <= step).count())
    }
}

/// Multiplies the rate by a factor at every step, as PyTorch's `ExponentialLR`.
#[derive(Clone, Debug)]
pub struct ExponentialLr {
    lr: f64,
    gamma: f64,
}

impl ExponentialLr {
    /// Gives `lr · gamma^step`.
    #[track_caller]
    pub fn new(lr: f64, gamma: f64) -> Self {
        Self { lr: rate(lr), gamma: non_negative("gamma", gamma) }
    }
}

impl Schedule for ExponentialLr {
    fn lr(&self, step: usize) -> f64 {
        self.lr * self.gamma.powf(step as f64)
    }
}

/// Goes from one rate to another in a straight line, and stays there.
#[derive(Clone, Debug)]
pub struct LinearLr {
    from: f64,
    to: f64,
    steps: usize,
}

impl LinearLr {
    /// Starts at `from`, and reaches `to` after `steps`.
    #[track_caller]
    pub fn new(from: f64, to: f64, steps: usize) -> Self {
        Self { from: rate(from), to: rate(to), steps: at_least_one("steps", steps) }
    }
}

impl Schedule for LinearLr {
    fn lr(&self, step: usize) -> f64 {
        self.to + (self.from - self.to) * left(step, self.steps)
    }
}

/// Falls as a power of the share of the steps that is left, and stays at the bottom, as PyTorch's `PolynomialLR`.
#[derive(Clone, Debug)]
pub struct PolynomialLr {
    lr: f64,
    min_lr: f64,
    steps: usize,
    power: f64,
}

impl PolynomialLr {
    /// Gives `lr · (1 - step / steps)^power`.
    #[track_caller]
    pub fn new(lr: f64, steps: usize, power: f64) -> Self {
        Self { lr: rate(lr), min_lr: 0.0, steps: at_least_one("steps", steps), power: non_negative("power", power) }
    }

    min_lr!();
}

impl Schedule for PolynomialLr {
    fn lr(&self, step: usize) -> f64 {
        self.min_lr + (self.lr - self.min_lr) * left(step, self.steps).powf(self.power)
    }
}

/// Falls along half a cosine wave, as PyTorch's `CosineAnnealingLR`. Like that, it rises again if it is stepped
/// further.
///
/// ```
/// use sintered::prelude::*;
///
/// let rates = CosineLr::new(1.0, 100).min_lr(0.5);
/// assert_eq!([0, 50, 100].map(|step| rates.lr(step)), [1.0, 0.75, 0.5]);
/// ```
#[derive(Clone, Debug)]
pub struct CosineLr {
    lr: f64,
    min_lr: f64,
    steps: usize,
}

impl CosineLr {
    /// Starts at `lr`, and reaches the bottom after `steps`.
    #[track_caller]
    pub fn new(lr: f64, steps: usize) -> Self {
        Self { lr: rate(lr), min_lr: 0.0, steps: at_least_one("steps", steps) }
    }

    min_lr!();
}

impl Schedule for CosineLr {
    fn lr(&self, step: usize) -> f64 {
        self.min_lr + (self.lr - self.min_lr) * half_cosine(step as f64 / self.steps as f64)
    }
}

/// Falls along half a cosine wave and jumps back to the top, again and again, as PyTorch's
/// `CosineAnnealingWarmRestarts`.
#[derive(Clone, Debug)]
pub struct CosineRestarts {
    lr: f64,
    min_lr: f64,
    period: usize,
    growth: usize,
}

impl CosineRestarts {
    /// Starts at `lr`, and restarts after every `period` steps.
    #[track_caller]
    pub fn new(lr: f64, period: usize) -> Self {
        Self { lr: rate(lr), min_lr: 0.0, period: at_least_one("the period", period), growth: 1 }
    }

    /// Makes each period this many times as long as the last: PyTorch's `T_mult`.
    #[must_use]
    #[track_caller]
    pub fn growth(self, growth: usize) -> Self {
        Self { growth: at_least_one("growth", growth), ..self }
    }

    min_lr!();
}

impl Schedule for CosineRestarts {
    fn lr(&self, step: usize) -> f64 {
        let (mut step, mut steps) = (if self.growth == 1 { step % self.period } else { step }, self.period);
        while step >= steps {
            (step, steps) = (step - steps, steps.saturating_mul(self.growth));
        }
        CosineLr { lr: self.lr, min_lr: self.min_lr, steps }.lr(step)
    }
}
