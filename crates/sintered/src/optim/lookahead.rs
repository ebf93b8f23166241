//! Lookahead, which wraps another optimiser.

use sintered_core::internal::formula;

use super::param_state::{ParamState, ParamStates};
use super::{Optimizer, ParamGroups, at_least_one, fraction};
use crate::{Hyper, Stateful, Term};

/// The new fast and slow weights. At the end of each period, both become `slow + alpha · (fast - slow)`.
pub(super) fn lookahead_step([fast, slow, step, period, alpha]: [Term<'_>; 5]) -> [Term<'_>; 2] {
    let (is_period_end, interpolated) = (step.remainder(period).eq(0.0), slow + alpha * (fast - slow));
    [is_period_end.select(interpolated, fast), is_period_end.select(interpolated, slow)]
}

/// Lets another optimiser take a few steps, and then moves the weights back to a point part of the way along them. See
/// Zhang et al., "Lookahead Optimizer: k steps forward, 1 step back" (2019).
///
/// The *slow weights* start as the parameters are before their first step. It saves the inner optimiser as `inner`, its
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
    groups: Vec<ParamStates>,
}

impl<O: Optimizer> Lookahead<O> {
    /// Wraps `inner`, with a period of 5 and an `alpha` of 0.5.
    pub fn new(inner: O) -> Self {
        let named = |state: &ParamState| (state.name.clone(), state.param.clone());
        let groups = inner.groups().iter().map(|group| ParamStates::new(group.states.0.iter().map(named), &["slow"]));
        Self { groups: groups.collect(), inner, period: Hyper::new(5.0), alpha: Hyper::new(0.5) }
    }

    /// The number of steps between updates of the slow weights, which is `k` in the paper.
    ///
    /// # Panics
    /// If `steps` is 0.
    #[must_use]
    #[track_caller]
    pub fn period(self, steps: usize) -> Self {
        self.period.set(at_least_one("the period", steps) as f64);
        self
    }

    /// The fraction of the way to the fast weights that the slow weights move after each period.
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
        for (group, states) in self.groups().iter().zip(&self.groups) {
            // The master weight of a 16-bit parameter is in the inner optimiser's state.
            let pairs = states.0.iter().zip(&group.states.0);
            for (state, inner) in pairs.filter(|(state, _)| state.param.grad_values().is_some()) {
                let step = state.count_step();
                formula!("lookahead", |slow, p, step| step.eq(1.0).select(p, slow))
                    .update(&[state.first_buffer()], &[&inner.weight(), &step]);
                stepped.push((group, state, inner, step));
            }
        }
        self.inner.step();
        for (group, state, inner, step) in stepped {
            inner.update_weight(|weight| {
                formula!("lookahead", |p, slow, step, period, alpha| => lookahead_step([p, slow, step, period, alpha]))
                    .update(&state.weight_and_buffers(weight), &[&step, &self.period, &self.alpha]);
                group.clip(weight);
            });
        }
    }

    fn zero_grad(&self) {
        self.inner.zero_grad();
    }

    fn reset(&self) {
        self.inner.reset();
        self.groups.iter().flat_map(|states| &states.0).for_each(ParamState::reset);
    }
}
