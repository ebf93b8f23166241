//! The RMSprop optimiser.

use std::sync::LazyLock;

use super::ParamGroups;
use super::builders::{group_builders, impl_optimizer, settings};
use crate::module::Parameters;
use crate::{Formula, Stateful};

static PLAIN: LazyLock<Formula> = LazyLock::new(|| rule(false));
static CENTERED: LazyLock<Formula> = LazyLock::new(|| rule(true));

/// The update rule. Its state is the mean square, then the mean gradient if it is centred, and then the velocity if it
/// has momentum.
fn rule(centered: bool) -> Formula {
    Formula::variadic("rmsprop", move |terms| {
        let &[p, squares, ref optional @ .., g, _step, lr, scale, decay, alpha, eps, momentum] = terms else {
            unreachable!("RMSprop has an average and four settings")
        };
        let (mean, velocity) = optional.split_at(usize::from(centered));
        let g = g + decay * p;
        let squares = alpha * squares + (1.0 - alpha) * g * g;
        let mean = mean.first().map(|&mean| mean + (1.0 - alpha) * (g - mean));
        // Under a steady gradient, rounding can take the difference below zero.
        let variance = mean.map_or(squares, |mean| (squares - mean * mean).relu());
        let direction = g / (variance.sqrt() + eps);
        let velocity = velocity.first().map(|&velocity| momentum * velocity + direction);
        [p - lr * scale * velocity.unwrap_or(direction), squares].into_iter().chain(mean).chain(velocity).collect()
    })
}

/// RMSprop, like `torch.optim.RMSprop`. It divides each gradient by its recent root mean square. Weight decay is added
/// to the gradient.
///
/// Its settings are `weight_decay`, `alpha`, `eps` and `momentum`. Its state is `square_avg`, with `grad_avg` if it is
/// centred and `momentum_buffer` if it has momentum. It comes from Tieleman and Hinton's lecture 6.5 of "Neural
/// Networks for Machine Learning" (2012), and the centred form from Graves, "Generating Sequences With Recurrent Neural
/// Networks" (2013).
#[derive(Debug, Stateful)]
pub struct RmsProp {
    #[module(flatten)]
    groups: ParamGroups,
    centered: bool,
}

impl RmsProp {
    /// An optimiser with an `alpha` of 0.99, an `eps` of 1e-8, no momentum and no weight decay.
    ///
    /// # Panics
    /// If there are no parameters. This and the builder methods panic on a number that is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        let groups = ParamGroups::new(params, lr).with_state("square_avg");
        Self { groups, centered: false }.weight_decay(0.0).alpha(0.99).eps(1e-8).momentum(0.0)
    }

    group_builders!();
    settings! {
        /// The decay rate of the moving averages, from 0 to 1, for the latest group.
        alpha: fraction,
        /// The small number that is added to the denominator, for the latest group.
        eps: non_negative,
    }

    /// The momentum factor of the latest group.
    #[must_use]
    #[track_caller]
    pub fn momentum(mut self, momentum: f64) -> Self {
        if momentum != 0.0 {
            self.groups = self.groups.with_state("momentum_buffer");
        }
        self.setting("momentum", momentum)
    }

    /// Makes every group divide by the gradient's standard deviation, not by its root mean square.
    #[must_use]
    pub fn centered(self, centered: bool) -> Self {
        let groups = self.groups.without_state("grad_avg");
        Self { groups: if centered { groups.with_state_at(1, "grad_avg") } else { groups }, centered }
    }
}

impl_optimizer!(RmsProp, |this| if this.centered { &CENTERED } else { &PLAIN });
