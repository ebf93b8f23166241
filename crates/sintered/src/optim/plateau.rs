//! Lowering the rate when a measure stops improving.

use super::{Optimizer, fraction, non_negative};
use crate::{Hyper, Stateful};

/// Cuts an optimiser's base rate when a measure has not improved for a while, as PyTorch's `ReduceLROnPlateau`.
///
/// It saves `best`, `num_bad_epochs` and `cooldown_counter`.
///
/// ```
/// use sintered::prelude::*;
///
/// let opt = Sgd::new(Linear::new(2, 2).parameters(), 1.0);
/// let plateau = ReduceOnPlateau::new(&opt).factor(0.5).patience(1);
/// assert_eq!([3.0, 2.0, 2.0, 2.5].map(|loss| plateau.step(loss)), [false, false, false, true]);
/// assert_eq!(opt.lr(), 0.5);
/// ```
#[derive(Debug, Stateful)]
pub struct ReduceOnPlateau {
    best: Hyper,
    num_bad_epochs: Hyper,
    cooldown_counter: Hyper,
    /// Saved with the optimiser, whose state it is.
    #[module(skip)]
    lr: Hyper,
    maximize: bool,
    factor: f64,
    patience: usize,
    threshold: f64,
    cooldown: usize,
    min_lr: f64,
}

impl ReduceOnPlateau {
    /// For a measure that should fall, with a factor of 0.1, a patience of 10 and a threshold of 1e-4.
    pub fn new(optimizer: &dyn Optimizer) -> Self {
        Self {
            best: Hyper::new(f64::INFINITY),
            num_bad_epochs: Hyper::new(0.0),
            cooldown_counter: Hyper::new(0.0),
            lr: optimizer.groups().lr().clone(),
            maximize: false,
            factor: 0.1,
            patience: 10,
            threshold: 1e-4,
            cooldown: 0,
            min_lr: 0.0,
        }
    }

    /// For a measure that should rise, such as accuracy.
    #[must_use]
    pub fn maximize(self) -> Self {
        Self { best: Hyper::new(f64::NEG_INFINITY), maximize: true, ..self }
    }

    /// What a cut multiplies the rate by.
    ///
    /// # Panics
    /// Unless it is at least 0 and below 1.
    #[must_use]
    #[track_caller]
    pub fn factor(self, factor: f64) -> Self {
        assert!((0.0..1.0).contains(&factor), "optim: the factor must be at least 0 and below 1, not {factor}");
        Self { factor, ..self }
    }

    /// How many steps without improvement it bears; the next one cuts the rate.
    #[must_use]
    pub fn patience(self, patience: usize) -> Self {
        Self { patience, ..self }
    }

    /// The share of the best value's size by which another must beat it to count as an improvement.
    ///
    /// # Panics
    /// Unless it is from 0 to 1.
    #[must_use]
    #[track_caller]
    pub fn threshold(self, threshold: f64) -> Self {
        Self { threshold: fraction("the threshold", threshold), ..self }
    }

    /// How many steps after a cut do not count against its patience.
    #[must_use]
    pub fn cooldown(self, cooldown: usize) -> Self {
        Self { cooldown, ..self }
    }

    /// The rate below which it does not cut.
    ///
    /// # Panics
    /// If it is negative or not finite.
    #[must_use]
    #[track_caller]
    pub fn min_lr(self, min_lr: f64) -> Self {
        Self { min_lr: non_negative("min_lr", min_lr), ..self }
    }

    /// Takes the latest value of the measure, and says whether it cut the rate. NaN is no improvement.
    #[track_caller]
    pub fn step(&self, measure: f64) -> bool {
        let (best, cooling) = (self.best.get(), self.cooldown_counter.get());
        let gain = if self.maximize { measure - best } else { best - measure };
        let improved = gain > if best.is_finite() { self.threshold * best.abs() } else { 0.0 };
        let bad = if improved || cooling > 0.0 { 0.0 } else { self.num_bad_epochs.get() + 1.0 };
        let exhausted = bad > self.patience as f64;

        self.best.set(if improved { measure } else { best });
        self.num_bad_epochs.set(if exhausted { 0.0 } else { bad });
        self.cooldown_counter.set(if exhausted { self.cooldown as f64 } else { (cooling - 1.0).max(0.0) });
        let lower = (self.lr.get() * self.factor).max(self.min_lr);
        let cut = exhausted && lower < self.lr.get();
        if cut {
            self.lr.set(lower);
        }
        cut
    }
}
