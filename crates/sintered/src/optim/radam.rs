//! The RAdam and Ranger optimisers.

use std::sync::LazyLock;

use sintered_core::internal::formula;

use super::adam::{WeightDecay, moments};
use super::builders::{betas, group_builders, impl_optimizer, settings};
use super::lookahead::lookahead_step;
use super::{ParamGroups, at_least_one};
use crate::module::Parameters;
use crate::{Formula, Stateful, Term};

static COUPLED: LazyLock<Formula> =
    LazyLock::new(|| Formula::new("radam", |terms| radam_step(terms, WeightDecay::Coupled)));
static DECOUPLED: LazyLock<Formula> =
    LazyLock::new(|| Formula::new("radam", |terms| radam_step(terms, WeightDecay::Decoupled)));

fn radam_step(terms: [Term<'_>; 11], kind: WeightDecay) -> [Term<'_>; 3] {
    let [p, m, v, g, step, lr, scale, decay, beta1, beta2, eps] = terms;
    let lr = lr * scale;
    let [p, g] = kind.apply([p, g], lr, decay);
    let [m, v] = moments([m, v], g, [beta1, beta2]);

    // The second moment is like a simple moving average of `rho` squares. Its variance is too large to use until that
    // length is above 5.
    let (beta2_power, rho_limit) = (beta2.pow(step), 2.0 / (1.0 - beta2) - 1.0);
    let rho = rho_limit - 2.0 * beta2_power * step / (1.0 - beta2_power);
    let is_rectified = rho.gt(5.0);
    let rectifier_squared = (rho - 4.0) * (rho - 2.0) * rho_limit / ((rho_limit - 4.0) * (rho_limit - 2.0) * rho);
    let rate =
        lr / (1.0 - beta1.pow(step)) * is_rectified.select((rectifier_squared * (1.0 - beta2_power)).sqrt(), 1.0);
    [p - rate * m / is_rectified.select(v.sqrt() + eps, 1.0), m, v]
}

/// Rectified Adam, like `torch.optim.RAdam`. It has a built-in warm-up, in which its first steps use momentum alone.
/// Weight decay is added to the gradient unless it is [decoupled](Self::decoupled_weight_decay).
///
/// Its settings are `weight_decay`, `beta1`, `beta2` and `eps`. Its state is `exp_avg` and `exp_avg_sq`. See Liu et
/// al., "On the Variance of the Adaptive Learning Rate and Beyond" (2019).
#[derive(Debug, Stateful)]
pub struct RAdam {
    #[module(flatten)]
    groups: ParamGroups,
    decoupled: bool,
}

impl RAdam {
    /// An optimiser with betas of 0.9 and 0.999, an `eps` of 1e-8 and no weight decay.
    ///
    /// # Panics
    /// If there are no parameters. This and the builder methods panic on a number that is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        let groups = ParamGroups::new(params, lr).with_state("exp_avg").with_state("exp_avg_sq");
        Self { groups, decoupled: false }.weight_decay(0.0).betas(0.9, 0.999).eps(1e-8)
    }

    group_builders!();
    betas!("The decay rates of the moving averages of the gradient and of its square, for the latest group.");
    settings! {
        /// The small number that is added to the denominator, for the latest group.
        eps: non_negative,
    }

    /// Makes weight decay shrink the parameters directly in every group, as [`AdamW`](super::AdamW) does.
    #[must_use]
    pub fn decoupled_weight_decay(self, decoupled: bool) -> Self {
        Self { decoupled, ..self }
    }
}

impl_optimizer!(RAdam, |this| if this.decoupled { &DECOUPLED } else { &COUPLED });

/// Ranger (Wright, 2019) is [`Lookahead`](super::Lookahead) around a [`RAdam`] with decoupled weight decay, in one pass
/// over memory.
///
/// It has the settings and state of `RAdam`, with the settings `period` and `alpha` and the state `slow`.
#[derive(Debug, Stateful)]
pub struct Ranger {
    #[module(flatten)]
    groups: ParamGroups,
}

impl Ranger {
    /// An optimiser with betas of 0.95 and 0.999, an `eps` of 1e-5, no weight decay, a period of 6 and an `alpha` of
    /// 0.5.
    ///
    /// # Panics
    /// If there are no parameters. This and the builder methods panic on a number that is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        let groups = RAdam::new(params, lr).groups.with_state("slow");
        Self { groups }.betas(0.95, 0.999).eps(1e-5).period(6).alpha(0.5)
    }

    group_builders!();
    betas!("The decay rates of the moving averages of the gradient and of its square, for the latest group.");
    settings! {
        /// The small number that is added to the denominator, for the latest group.
        eps: non_negative,
        /// The fraction of the way that the slow weights move after each period, from 0 to 1, for the latest group.
        alpha: fraction,
    }

    /// The number of steps between updates of the slow weights, for the latest group. It must be at least 1.
    #[must_use]
    #[track_caller]
    pub fn period(self, steps: usize) -> Self {
        self.setting("period", at_least_one("the period", steps) as f64)
    }
}

impl_optimizer!(
    Ranger,
    |_| formula!("ranger", |p, m, v, slow, g, step, lr, scale, decay, beta1, beta2, eps, period, alpha| => {
        let [fast, m, v] = radam_step([p, m, v, g, step, lr, scale, decay, beta1, beta2, eps], WeightDecay::Decoupled);
        let [p, slow] = lookahead_step([fast, step.eq(1.0).select(p, slow), step, period, alpha]);
        [p, m, v, slow]
    })
);
