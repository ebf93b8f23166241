//! The one-cycle schedule.

use super::curves::half_cosine;
use super::{Schedule, non_negative};

/// The curve on which a rate goes from one value to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Anneal {
    /// Half a cosine wave.
    #[default]
    Cosine,
    /// A straight line.
    Linear,
}

/// Rises from a low rate to a peak, then falls to a far lower one, with the rates of PyTorch's `OneCycleLR`.
///
/// Unlike PyTorch's, it leaves momentum alone, and stays at its last rate after `total_steps`.
///
/// ```
/// use sintered::prelude::*;
///
/// let cycle = OneCycle::new(1.0, 100);
/// assert!((cycle.lr(0) - 0.04).abs() < 1e-12);
/// assert_eq!(cycle.lr(29), 1.0);
/// assert!(cycle.lr(99) < 1e-5);
/// ```
#[derive(Clone, Debug)]
pub struct OneCycle {
    max_lr: f64,
    total_steps: usize,
    pct_start: f64,
    div_factor: f64,
    final_div_factor: f64,
    anneal: Anneal,
}

impl OneCycle {
    /// A cycle over `total_steps` that peaks at `max_lr`.
    ///
    /// # Panics
    /// If `total_steps` is 0, or `max_lr` is negative or not finite.
    #[track_caller]
    pub fn new(max_lr: f64, total_steps: usize) -> Self {
        assert!(total_steps > 0, "OneCycle: total_steps must be at least 1");
        let max_lr = non_negative("max_lr", max_lr);
        Self { max_lr, total_steps, pct_start: 0.3, div_factor: 25.0, final_div_factor: 1e4, anneal: Anneal::Cosine }
    }

    /// The share of the steps over which the rate rises, from 0 to 1; 0.3 by default.
    #[must_use]
    #[track_caller]
    pub fn pct_start(self, pct_start: f64) -> Self {
        assert!((0.0..=1.0).contains(&pct_start), "OneCycle: pct_start must be between 0 and 1, not {pct_start}");
        Self { pct_start, ..self }
    }

    /// The peak divided by the first rate; 25 by default.
    #[must_use]
    #[track_caller]
    pub fn div_factor(self, div_factor: f64) -> Self {
        assert!(div_factor > 0.0, "OneCycle: div_factor must be above 0, not {div_factor}");
        Self { div_factor, ..self }
    }

    /// The first rate divided by the last; 10,000 by default.
    #[must_use]
    #[track_caller]
    pub fn final_div_factor(self, final_div_factor: f64) -> Self {
        assert!(final_div_factor > 0.0, "OneCycle: final_div_factor must be above 0, not {final_div_factor}");
        Self { final_div_factor, ..self }
    }

    /// The curve of both phases; a cosine by default.
    #[must_use]
    pub fn anneal(self, anneal: Anneal) -> Self {
        Self { anneal, ..self }
    }
}

impl Schedule for OneCycle {
    fn lr(&self, step: usize) -> f64 {
        let last = (self.total_steps - 1) as f64;
        let (step, peak) = (last.min(step as f64), self.pct_start * self.total_steps as f64 - 1.0);
        let first_lr = self.max_lr / self.div_factor;
        let (from, to, done) = if step <= peak {
            (first_lr, self.max_lr, if peak > 0.0 { step / peak } else { 1.0 })
        } else {
            (self.max_lr, first_lr / self.final_div_factor, (step - peak) / (last - peak))
        };
        let left = match self.anneal {
            Anneal::Cosine => half_cosine(done),
            Anneal::Linear => 1.0 - done,
        };
        to + (from - to) * left
    }
}
