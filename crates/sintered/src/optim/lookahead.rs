//! Lookahead, which wraps another optimiser.

use sintered_core::internal::formula;

use super::slot::{Slot, Slots};
use super::{Optimizer, ParamGroups, at_least_one, fraction};
use crate::{Hyper, Stateful, Term};

/// The fast and the slow weight. At the end of a period they meet, the share `alpha` of the way from the slow one.
pub(super) fn look_back([fast, slow, step, period, alpha]: [Term<'_>; 5]) -> [Term<'_>; 2] {
    let (due, met) = (step.remainder(period).eq(0.0), slow + alpha * (fast - slow));
    [due.select(met, fast), due.select(met, slow)]
}

/// Lets another optimiser take a few steps, then goes back to part of the way that they came.
///
/// The slow weights start as the parameters are at their first step. It saves the inner optimiser as `inner`, its
/// `period` and `alpha`, and the `slow` weights and `step` count of each parameter.
///
/// ```
/// use sintered::prelude::*;
///
/// let w = Param::new(Tensor::zeros([1]));
/// let opt = Lookahead::new(Sgd::new([&w], 1.0)).period(2).alpha(0.5);
/// let path = [(); 4].map(|()| {
///     w.set_grad(-Tensor::ones([1]));
///     opt.step();
///     w.tensor().item()
/// });
/// assert_eq!(path, [1.0, 1.0, 2.0, 2.0]);
/// ```
#[derive(Debug, Stateful)]
pub struct Lookahead<O> {
    inner: O,
    period: Hyper,
    alpha: Hyper,
    /// In the order of the inner optimiser's groups.
    groups: Vec<Slots>,
}

impl<O: Optimizer> Lookahead<O> {
    /// Wraps `inner`, with a period of 5 and an `alpha` of 0.5.
    pub fn new(inner: O) -> Self {
        let named = |slot: &Slot| (slot.name.clone(), slot.param.clone());
        let groups = inner.groups().iter().map(|group| Slots::new(group.slots.0.iter().map(named), &["slow"]));
        Self { groups: groups.collect(), inner, period: Hyper::new(5.0), alpha: Hyper::new(0.5) }
    }

    /// How many steps it takes between moves of the slow weights.
    ///
    /// # Panics
    /// If `steps` is 0.
    #[must_use]
    #[track_caller]
    pub fn period(self, steps: usize) -> Self {
        self.period.set(at_least_one("the period", steps) as f64);
        self
    }

    /// The share of the way that the slow weights move after each period.
    ///
    /// # Panics
    /// Unless it is from 0 to 1.
    #[must_use]
    #[track_caller]
    pub fn alpha(self, alpha: f64) -> Self {
        self.alpha.set(fraction("alpha", alpha));
        self
    }

    /// The optimiser that takes the steps.
    pub fn inner(&self) -> &O {
        &self.inner
    }
}

impl<O: Optimizer> Optimizer for Lookahead<O> {
    fn groups(&self) -> &ParamGroups {
        self.inner.groups()
    }

    fn reads_only_state(&self) -> bool {
        self.inner.reads_only_state()
    }

    fn step(&self) {
        let mut stepped = Vec::new();
        for (group, slots) in self.groups().iter().zip(&self.groups) {
            // The inner optimiser's slot has the master weight.
            let pairs = slots.0.iter().zip(&group.slots.0);
            for (slot, inner) in pairs.filter(|(slot, _)| slot.param.grad_values().is_some()) {
                let step = slot.count();
                formula!("lookahead", |slow, p, step| step.eq(1.0).select(p, slow))
                    .update(&[&slot.state[0].1], &[&inner.weight(), &step]);
                stepped.push((group, slot, inner, step));
            }
        }
        self.inner.step();
        for (group, slot, inner, step) in stepped {
            inner.update(|weight| {
                formula!("lookahead", |p, slow, step, period, alpha| => look_back([p, slow, step, period, alpha]))
                    .update(&slot.states(weight), &[&step, &self.period, &self.alpha]);
                group.clip(weight);
            });
        }
    }

    fn zero_grad(&self) {
        self.inner.zero_grad();
    }

    fn reset(&self) {
        self.inner.reset();
        self.groups.iter().flat_map(|slots| &slots.0).for_each(Slot::reset);
    }
}
