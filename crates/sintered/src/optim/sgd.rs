//! Stochastic gradient descent.

use std::sync::LazyLock;

use sintered_core::internal::trace;

use super::ParamGroups;
use super::builders::{group_builders, impl_optimizer};
use crate::module::Parameters;
use crate::{Formula, Stateful};

static PLAIN: LazyLock<Formula> =
    LazyLock::new(|| Formula::new("sgd", |[p, g, _step, lr, scale, decay]| [p - lr * scale * (g + decay * p)]));
static MOMENTUM: LazyLock<Formula> = LazyLock::new(|| momentum_rule(false));
static NESTEROV: LazyLock<Formula> = LazyLock::new(|| momentum_rule(true));

fn momentum_rule(nesterov: bool) -> Formula {
    Formula::new("sgd", move |[p, velocity, g, step, lr, scale, decay, momentum, dampening]| {
        let g = g + decay * p;
        let grad_weight = (step.eq(1.0) | momentum.eq(0.0)).select(1.0, 1.0 - dampening);
        let velocity = momentum * velocity + grad_weight * g;
        let direction = if nesterov { g + momentum * velocity } else { velocity };
        [p - lr * scale * direction, velocity]
    })
}

/// Stochastic gradient descent, like `torch.optim.SGD`. Weight decay is added to the gradient.
///
/// Its setting is `weight_decay`. With momentum it also has `momentum` and `dampening`, and the state
/// `momentum_buffer`.
/// For both kinds of momentum, see Sutskever et al., "On the importance of initialization and momentum in deep
/// learning" (2013).
///
/// ```
/// use sintered::prelude::*;
///
/// let w = Param::new(Tensor::ones([1]));
/// let opt = Sgd::new([&w], 0.25).momentum(0.9);
/// (w.tensor() * 2.0).sum().backward();
/// opt.step();
/// assert_eq!(w.tensor().item(), 0.5);
/// ```
#[derive(Debug, Stateful)]
pub struct Sgd {
    #[module(flatten)]
    groups: ParamGroups,
    has_momentum: bool,
    nesterov: bool,
}

impl Sgd {
    /// An optimiser with no momentum and no weight decay.
    ///
    /// # Panics
    /// If there are no parameters. This and the builder methods panic on a number that is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        Self { groups: ParamGroups::new(params, lr), has_momentum: false, nesterov: false }.weight_decay(0.0)
    }

    group_builders!();

    /// The momentum factor of the latest group: `velocity = momentum · velocity + (1 - dampening) · gradient`.
    #[must_use]
    #[track_caller]
    pub fn momentum(self, momentum: f64) -> Self {
        self.momentum_setting("momentum", momentum)
    }

    /// The dampening of the latest group's momentum. It does not apply to the first gradient.
    #[must_use]
    #[track_caller]
    pub fn dampening(self, dampening: f64) -> Self {
        self.momentum_setting("dampening", dampening)
    }

    /// Whether every group uses Nesterov momentum. If so, `step` panics unless there is momentum and no dampening.
    #[must_use]
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// The velocity doubles the memory that is read and written, so it exists only once something needs it.
    #[track_caller]
    fn momentum_setting(mut self, name: &'static str, value: f64) -> Self {
        if !self.has_momentum && value != 0.0 {
            self.groups =
                self.groups.with_state("momentum_buffer").with_setting("momentum", 0.0).with_setting("dampening", 0.0);
            self.has_momentum = true;
        }
        if self.has_momentum { self.setting(name, value) } else { self }
    }

    /// The builder methods can be called in any order, so only a step can check that the settings are compatible.
    #[track_caller]
    fn rule(&self) -> &'static Formula {
        if !self.nesterov {
            return if self.has_momentum { &MOMENTUM } else { &PLAIN };
        }
        let is_set = |name| {
            let mut settings = self.groups.iter().filter_map(|group| group.setting(name));
            trace::suspended(|| settings.any(|setting| setting.get() != 0.0))
        };
        assert!(self.has_momentum, "Sgd: Nesterov momentum needs a momentum; call `momentum` too");
        assert!(!is_set("dampening"), "Sgd: Nesterov momentum allows no dampening; leave one of the two out");
        &NESTEROV
    }
}

impl_optimizer!(Sgd, |sgd| sgd.rule());
