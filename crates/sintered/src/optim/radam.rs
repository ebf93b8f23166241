//! Rectified Adam, alone and with lookahead.

use std::sync::LazyLock;

use sintered_core::internal::formula;

use super::adam::{Decay, moments};
use super::builders::{betas, group_builders, settings, steps_by};
use super::lookahead::look_back;
use super::{ParamGroups, at_least_one};
use crate::module::Parameters;
use crate::{Formula, Stateful, Term};

static COUPLED: LazyLock<Formula> = LazyLock::new(|| Formula::new("radam", |terms| rectified(terms, Decay::Coupled)));
static DECOUPLED: LazyLock<Formula> =
    LazyLock::new(|| Formula::new("radam", |terms| rectified(terms, Decay::Decoupled)));

fn rectified(terms: [Term<'_>; 11], kind: Decay) -> [Term<'_>; 3] {
    let [p, m, v, g, step, lr, scale, decay, beta1, beta2, eps] = terms;
    let lr = lr * scale;
    let [p, g] = kind.apply([p, g], lr, decay);
    let [m, v] = moments([m, v], g, [beta1, beta2]);

    // The second moment is in effect a mean of `length` squares, and is used only once that is above 5.
    let (fading, limit) = (beta2.pow(step), 2.0 / (1.0 - beta2) - 1.0);
    let length = limit - 2.0 * fading * step / (1.0 - fading);
    let trusted = length.gt(5.0);
    let shrink = (length - 4.0) * (length - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * length);
    let rate = lr / (1.0 - beta1.pow(step)) * trusted.select((shrink * (1.0 - fading)).sqrt(), 1.0);
    [p - rate * m / trusted.select(v.sqrt() + eps, 1.0), m, v]
}

/// Adam with a built-in warm-up, as `torch.optim.RAdam`: its first steps use momentum alone. Weight decay is added to
/// the gradient unless it is [decoupled](Self::decoupled_weight_decay).
///
/// Its settings are `weight_decay`, `beta1`, `beta2` and `eps`. Its state is `exp_avg` and `exp_avg_sq`.
#[derive(Debug, Stateful)]
pub struct RAdam {
    #[module(flatten)]
    groups: ParamGroups,
    decoupled: bool,
}

impl RAdam {
    /// With betas of 0.9 and 0.999, an `eps` of 1e-8 and no weight decay.
    ///
    /// # Panics
    /// If there are no parameters. This and the builder methods panic on a number that is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        let groups = ParamGroups::new(params, lr).with_state("exp_avg").with_state("exp_avg_sq");
        Self { groups, decoupled: false }.weight_decay(0.0).betas(0.9, 0.999).eps(1e-8)
    }

    group_builders!();
    betas!("the averages of the gradient and of its square");
    settings! {
        /// What the group adds to the denominator.
        eps: non_negative,
    }

    /// Makes every group take its weight decay from the parameter, as [`AdamW`](super::AdamW) does.
    #[must_use]
    pub fn decoupled_weight_decay(self, decoupled: bool) -> Self {
        Self { decoupled, ..self }
    }
}

steps_by!(RAdam, |this| if this.decoupled { &DECOUPLED } else { &COUPLED });

/// [`Lookahead`](super::Lookahead) round a [`RAdam`] with decoupled weight decay, in one pass over memory.
///
/// It has the settings and state of `RAdam`, with the settings `period` and `alpha` and the state `slow`.
#[derive(Debug, Stateful)]
pub struct Ranger {
    #[module(flatten)]
    groups: ParamGroups,
}

impl Ranger {
    /// With betas of 0.95 and 0.999, an `eps` of 1e-5, no weight decay, a period of 6 and an `alpha` of 0.5.
    ///
    /// # Panics
    /// If there are no parameters. This and the builder methods panic on a number that is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        let groups = RAdam::new(params, lr).groups.with_state("slow");
        Self { groups }.betas(0.95, 0.999).eps(1e-5).period(6).alpha(0.5)
    }

    group_builders!();
    betas!("the averages of the gradient and of its square");
    settings! {
        /// What the group adds to the denominator.
        eps: non_negative,
        /// The share of the way that the group's slow weights move after each period, from 0 to 1.
        alpha: fraction,
    }

    /// How many steps the group takes between moves of its slow weights; at least 1.
    #[must_use]
    #[track_caller]
    pub fn period(self, steps: usize) -> Self {
        self.setting("period", at_least_one("the period", steps) as f64)
    }
}

steps_by!(
    Ranger,
    |_| formula!("ranger", |p, m, v, slow, g, step, lr, scale, decay, beta1, beta2, eps, period, alpha| => {
        let [fast, m, v] = rectified([p, m, v, g, step, lr, scale, decay, beta1, beta2, eps], Decay::Decoupled);
        let [p, slow] = look_back([fast, step.eq(1.0).select(p, slow), step, period, alpha]);
        [p, m, v, slow]
    })
);
