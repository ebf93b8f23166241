//! Optimisers and learning-rate schedules.
//!
//! An optimiser's builder methods set its latest group of parameters, and `group` starts another with the settings of
//! the first:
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

mod adam;
mod groups;
mod one_cycle;
mod schedule;
mod sgd;

pub use self::adam::{Adam, AdamW};
pub use self::groups::{ParamGroup, ParamGroups};
pub use self::one_cycle::{Anneal, OneCycle};
pub use self::schedule::{Schedule, Scheduler};
pub use self::sgd::Sgd;
use crate::Stateful;
use crate::module::Visitor;

/// Updates parameters from their gradients.
///
/// An optimiser is [`Stateful`], so [`save`](crate::save) and [`load`](crate::load) keep its rate, settings, moments
/// and step counts. One of your own is a [`ParamGroups`] and a [`Formula`](crate::Formula), and runs as fast as ours:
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

    /// Updates every parameter that has a gradient. The others are left whole: no decay, no momentum, no step counted.
    #[track_caller]
    fn step(&self);

    /// Forgets the gradients of its parameters.
    fn zero_grad(&self) {
        self.groups().iter().flat_map(ParamGroup::params).for_each(crate::Param::zero_grad);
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

#[track_caller]
fn non_negative(name: &str, value: f64) -> f64 {
    assert!(value >= 0.0 && value.is_finite(), "optim: {name} must be finite and at least 0, not {value}");
    value
}

/// The builder methods that every optimiser has, for one whose `ParamGroups` is the field `groups`.
macro_rules! group_builders {
    () => {
        /// Adds a group with the settings of the first. The builder methods that follow apply to it alone.
        ///
        /// # Panics
        /// If one of `params` is in another group.
        #[must_use]
        #[track_caller]
        pub fn group(mut self, params: impl Into<$crate::module::Parameters>) -> Self {
            self.groups = self.groups.with_group(params);
            self
        }

        /// Makes the group's rate this multiple of the base rate.
        #[must_use]
        #[track_caller]
        pub fn lr_scale(self, scale: f64) -> Self {
            self.groups.latest().lr_scale().set($crate::optim::non_negative("lr_scale", scale));
            self
        }

        /// Sets the group's weight decay.
        #[must_use]
        #[track_caller]
        pub fn weight_decay(self, decay: f64) -> Self {
            self.setting("weight_decay", decay)
        }

        #[track_caller]
        fn setting(mut self, name: &'static str, value: f64) -> Self {
            self.groups = self.groups.with_setting(name, $crate::optim::non_negative(name, value));
            self
        }
    };
}

use group_builders;
