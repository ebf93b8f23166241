//! The Adadelta optimiser.

use sintered_core::internal::formula;

use super::ParamGroups;
use super::builders::{group_builders, impl_optimizer, settings};
use crate::Stateful;
use crate::module::Parameters;

/// Adadelta, like `torch.optim.Adadelta`. It scales each gradient by the root mean square of recent updates, divided by
/// that of recent gradients. Its usual learning rate is 1, and weight decay is added to the gradient.
///
/// Its settings are `weight_decay`, `rho` and `eps`. Its state is `square_avg` and `acc_delta`. See Zeiler, "ADADELTA:
/// An Adaptive Learning Rate Method" (2012).
#[derive(Debug, Stateful)]
pub struct Adadelta {
    #[module(flatten)]
    groups: ParamGroups,
}

impl Adadelta {
    /// An optimiser with a `rho` of 0.9, an `eps` of 1e-6 and no weight decay.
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
        /// The decay rate of both moving averages, from 0 to 1, for the latest group.
        rho: fraction,
        /// The small number that is added to both averages before their square roots are taken, for the latest group.
        eps: non_negative,
    }
}

impl_optimizer!(Adadelta, |_| formula!("adadelta", |p, squares, deltas, g, _step, lr, scale, decay, rho, eps| => {
    let g = g + decay * p;
    let squares = rho * squares + (1.0 - rho) * g * g;
    let delta = ((deltas + eps) / (squares + eps)).sqrt() * g;
    [p - lr * scale * delta, squares, rho * deltas + (1.0 - rho) * delta * delta]
}));
