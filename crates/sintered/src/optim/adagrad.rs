//! The Adagrad optimiser.

use sintered_core::internal::formula;

use super::ParamGroups;
use super::builders::{group_builders, impl_optimizer, settings};
use crate::Stateful;
use crate::module::Parameters;

/// Adagrad, like `torch.optim.Adagrad`. It divides each gradient by the square root of the sum of all its squares so
/// far. Weight decay is added to the gradient.
///
/// Its settings are `weight_decay`, `lr_decay`, `initial_accumulator_value` and `eps`. Its state is `sum`. See Duchi,
/// Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization" (2011).
#[derive(Debug, Stateful)]
pub struct Adagrad {
    #[module(flatten)]
    groups: ParamGroups,
}

impl Adagrad {
    /// An optimiser with an `eps` of 1e-10, and 0 for the other settings.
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
        /// Divides the latest group's learning rate by `1 + lr_decay · n` after `n` steps.
        lr_decay: non_negative,
        /// The value at which the latest group's sums start.
        initial_accumulator_value: non_negative,
        /// The small number that is added to the denominator, for the latest group.
        eps: non_negative,
    }
}

impl_optimizer!(Adagrad, |_| formula!("adagrad", |p, sum, g, step, lr, scale, decay, lr_decay, initial, eps| => {
    let g = g + decay * p;
    // A stored sum is 0 until its first update. With sparse gradients that can come at any step, so the step count
    // cannot say when to start from `initial`.
    let sum = sum.maximum(initial) + g * g;
    let rate = lr * scale / (1.0 + lr_decay * (step - 1.0));
    [p - rate * g / (sum.sqrt() + eps), sum]
}));
