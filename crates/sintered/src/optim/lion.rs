//! The Lion optimiser.

use sintered_core::internal::formula;

use super::ParamGroups;
use super::builders::{betas, group_builders, impl_optimizer};
use crate::Stateful;
use crate::module::Parameters;

/// Lion. It moves every weight by exactly the learning rate, against the sign of a blend of its gradient and its
/// momentum. Weight decay is decoupled, as in [`AdamW`](super::AdamW). Its learning rate should be three to ten times
/// smaller than AdamW's.
///
/// Its settings are `weight_decay`, `beta1` and `beta2`. Its state is `exp_avg`. See Chen et al., "Symbolic Discovery
/// of Optimization Algorithms" (2023).
#[derive(Debug, Stateful)]
pub struct Lion {
    #[module(flatten)]
    groups: ParamGroups,
}

impl Lion {
    /// An optimiser with betas of 0.9 and 0.99, and no weight decay.
    ///
    /// # Panics
    /// If there are no parameters. This and the builder methods panic on a number that is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        Self { groups: ParamGroups::new(params, lr).with_state("exp_avg") }.weight_decay(0.0).betas(0.9, 0.99)
    }

    group_builders!();
    betas!("The weight of the momentum in the blend, and the decay rate of the momentum, for the latest group.");
}

impl_optimizer!(Lion, |_| formula!("lion", |p, m, g, _step, lr, scale, decay, beta1, beta2| => {
    let (lr, blend) = (lr * scale, beta1 * m + (1.0 - beta1) * g);
    [(1.0 - lr * decay) * p - lr * blend.sign(), beta2 * m + (1.0 - beta2) * g]
}));
