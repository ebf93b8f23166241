//! Optimisers and learning-rate schedules.
//!
//! An optimiser holds parameter groups, as in PyTorch. Its builder methods configure the latest group, and `group`
//! starts another, with the settings of the first:
//!
//! ```
//! use sintered::prelude::*;
//!
//! let model = Linear::new(4, 2);
//! let (biases, weights) = model.parameters().partition(|name, _| name.ends_with("bias"));
//! let opt = AdamW::new(weights, 1e-3).weight_decay(0.1).group(biases).weight_decay(0.0).lr_scale(2.0);
//!
//! let loss = mse_loss(&model.forward(&Tensor::randn([8, 4])), &Tensor::zeros([8, 2]));
//! opt.zero_grad();
//! loss.backward();
//! opt.step();
//! ```

mod adadelta;
mod adagrad;
mod adam;
mod builders;
mod curves;
mod ema;
mod gradients;
mod groups;
mod lion;
mod lookahead;
mod muon;
mod one_cycle;
mod param_state;
mod plateau;
mod radam;
mod rmsprop;
mod scaler;
mod schedule;
mod sgd;

pub use self::adadelta::Adadelta;
pub use self::adagrad::Adagrad;
pub use self::adam::{Adam, AdamW};
pub use self::curves::{
    ConstantLr, CosineLr, CosineRestarts, ExponentialLr, LinearLr, MultiStepLr, PolynomialLr, StepLr,
};
pub use self::ema::Ema;
pub(crate) use self::gradients::multiply as multiply_gradients;
pub use self::gradients::{clip_grad_norm, clip_grad_value, grads_are_finite};
pub use self::groups::{ParamGroup, ParamGroups};
pub use self::lion::Lion;
pub use self::lookahead::Lookahead;
pub use self::muon::Muon;
pub use self::one_cycle::{Anneal, OneCycle};
use self::param_state::ParamState;
pub use self::plateau::ReduceOnPlateau;
pub use self::radam::{RAdam, Ranger};
pub use self::rmsprop::RmsProp;
pub use self::scaler::LossScaler;
pub use self::schedule::{Schedule, Scheduler};
pub use self::sgd::Sgd;
use crate::Stateful;
use crate::module::Visitor;

/// Updates parameters from their gradients.
///
/// An optimiser is [`Stateful`], so `save` and `load` keep its learning rate, settings, moments and step counts. To
/// write your own, combine a [`ParamGroups`] with a [`Formula`](crate::Formula). It runs as fast as the built-in ones:
///
/// ```
/// use sintered::optim::ParamGroups;
/// use sintered::prelude::*;
///
/// #[derive(Stateful)]
/// struct Signum(ParamGroups, Formula);
///
/// impl Optimizer for Signum {
///     fn groups(&self) -> &ParamGroups {
///         &self.0
///     }
///
///     fn step(&self) {
///         self.0.update(&self.1);
///     }
/// }
///
/// let w = Param::new(Tensor::ones([1]));
/// let groups = ParamGroups::new([&w], 0.25).with_state("average").with_setting("beta", 0.9);
/// let rule = Formula::new("signum", |[w, average, grad, _step, lr, lr_scale, beta]| {
///     let average = beta * average + (1.0 - beta) * grad;
///     [w - lr * lr_scale * average.sign(), average]
/// });
/// let opt = Signum(groups, rule);
///
/// (w.tensor() * 3.0).sum().backward();
/// opt.step();
/// assert_eq!(w.tensor().item(), 0.75);
/// ```
pub trait Optimizer: Stateful {
    /// Its parameters, with their settings and state.
    fn groups(&self) -> &ParamGroups;

    /// Updates every parameter that has a gradient. A parameter without one is skipped entirely: it gets no weight
    /// decay and no momentum, and its step count stays.
    #[track_caller]
    fn step(&self);

    /// Whether `step` depends on nothing but state, as it does for the built-in optimisers. The trainer then need not
    /// trace it again to check that its plan is still valid.
    #[doc(hidden)]
    fn reads_only_state(&self) -> bool {
        false
    }

    /// Clears the gradients of its parameters.
    fn zero_grad(&self) {
        self.groups().iter().flat_map(ParamGroup::params).for_each(crate::Param::zero_grad);
    }

    /// Zeroes its moments and step counts, so that the next step is like the first. The learning rate and the settings
    /// stay.
    fn reset(&self) {
        self.groups().iter().flat_map(|group| &group.states.0).for_each(ParamState::reset);
    }

    /// The base learning rate. A group's rate is this times its `lr_scale`.
    fn lr(&self) -> f64 {
        self.groups().lr().get()
    }

    /// Sets the base learning rate.
    ///
    /// # Panics
    /// If it is negative or not finite.
    #[track_caller]
    fn set_lr(&self, lr: f64) {
        self.groups().lr().set(non_negative("the learning rate", lr));
    }
}

impl Stateful for Box<dyn Optimizer + '_> {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        (**self).visit_state(visitor);
    }
}

impl Optimizer for Box<dyn Optimizer + '_> {
    fn groups(&self) -> &ParamGroups {
        (**self).groups()
    }

    fn reads_only_state(&self) -> bool {
        (**self).reads_only_state()
    }

    fn step(&self) {
        (**self).step();
    }

    fn zero_grad(&self) {
        (**self).zero_grad();
    }

    fn reset(&self) {
        (**self).reset();
    }

    fn lr(&self) -> f64 {
        (**self).lr()
    }

    fn set_lr(&self, lr: f64) {
        (**self).set_lr(lr);
    }
}

#[track_caller]
fn non_negative(name: &str, value: f64) -> f64 {
    assert!(value >= 0.0 && value.is_finite(), "optim: {name} must be finite and at least 0, not {value}");
    value
}

#[track_caller]
fn fraction(name: &str, value: f64) -> f64 {
    assert!((0.0..=1.0).contains(&value), "optim: {name} must be from 0 to 1, not {value}");
    value
}

#[track_caller]
fn at_least_one(name: &str, count: usize) -> usize {
    assert!(count > 0, "optim: {name} must be at least 1");
    count
}
