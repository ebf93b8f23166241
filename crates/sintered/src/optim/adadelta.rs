//! Adadelta.

use sintered_core::internal::formula;

use super::ParamGroups;
use super::builders::{group_builders, settings, steps_by};
use crate::Stateful;
use crate::module::Parameters;

/// Scales each gradient by the size of recent steps over that of recent gradients, as `torch.optim.Adadelta`. Its usual
/// rate is 1. Weight decay is added to the gradient.
///
/// Its settings are `weight_decay`, `rho` and `eps`. Its state is `square_avg` and `acc_delta`.
#[derive(Debug, Stateful)]
pub struct Adadelta {
    #[module(flatten)]
    groups: ParamGroups,
}

impl Adadelta {
    /// With a `rho` of 0.9, an `eps` of 1e-6 and no weight decay.
    ///
    /// # Panics
    /// If there are no parameters. This and the builder methods panic on a number that is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        let groups = ParamGroups::new(params, lr).with_state("square_avg").with_state("acc_delta");
        Self { groups }.weight_decay(0.0).rho(0.9).eps(1e-6)
    }

    group_builders!();
    settings! {
        /// The share of both averages that the group keeps at each step, from 0 to 1.
        rho: fraction,
        /// What the group adds to both averages before it takes their roots.
        eps: non_negative,
    }
}

steps_by!(Adadelta, |_| formula!("adadelta", |p, squares, deltas, g, _step, lr, scale, decay, rho, eps| => {
    let g = g + decay * p;
    let squares = rho * squares + (1.0 - rho) * g * g;
    let delta = ((deltas + eps) / (squares + eps)).sqrt() * g;
    [p - lr * scale * delta, squares, rho * deltas + (1.0 - rho) * delta * delta]
}));
