//! Adagrad.

use sintered_core::internal::formula;

use super::ParamGroups;
use super::builders::{group_builders, settings, steps_by};
use crate::Stateful;
use crate::module::Parameters;

/// Divides each gradient by the root of the sum of all its squares so far, as `torch.optim.Adagrad`. Weight decay is
/// added to the gradient.
///
/// Its settings are `weight_decay`, `lr_decay`, `initial_accumulator_value` and `eps`. Its state is `sum`.
#[derive(Debug, Stateful)]
pub struct Adagrad {
    #[module(flatten)]
    groups: ParamGroups,
}

impl Adagrad {
    /// With an `eps` of 1e-10, and 0 for the other settings.
    ///
    /// # Panics
    /// If there are no parameters. This and the builder methods panic on a number that is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        let groups = ParamGroups::new(params, lr).with_state("sum");
        Self { groups }.weight_decay(0.0).lr_decay(0.0).initial_accumulator_value(0.0).eps(1e-10)
    }

    group_builders!();
    settings! {
        /// Divides the group's rate by `1 + lr_decay · n` after `n` steps.
        lr_decay: non_negative,
        /// What the group's sums start from.
        initial_accumulator_value: non_negative,
        /// What the group adds to the denominator.
        eps: non_negative,
    }
}

steps_by!(Adagrad, |_| formula!("adagrad", |p, sum, g, step, lr, scale, decay, lr_decay, initial, eps| => {
    let g = g + decay * p;
    // A sum is 0 until its first step, which for a row of a table need not be the first of all.
    let sum = sum.maximum(initial) + g * g;
    let rate = lr * scale / (1.0 + lr_decay * (step - 1.0));
    [p - rate * g / (sum.sqrt() + eps), sum]
}));
