//! The Adam and AdamW optimisers.

use std::sync::LazyLock;

use super::ParamGroups;
use super::builders::{betas, group_builders, impl_optimizer, settings};
use crate::module::Parameters;
use crate::{Formula, Stateful, Term};

#[derive(Clone, Copy)]
pub(super) enum WeightDecay {
    /// It is added to the gradient, which is L2 regularisation.
    Coupled,
    /// It shrinks the parameter directly, as in AdamW.
    Decoupled,
}

impl WeightDecay {
    /// The parameter and its gradient after the decay.
    pub fn apply<'a>(self, [p, g]: [Term<'a>; 2], lr: Term<'a>, decay: Term<'a>) -> [Term<'a>; 2] {
        match self {
            Self::Coupled => [p, g + decay * p],
            Self::Decoupled => [(1.0 - lr * decay) * p, g],
        }
    }
}

/// Updates `m` and `v`, the moving averages of the gradient and of its square.
pub(super) fn moments<'a>([m, v]: [Term<'a>; 2], g: Term<'a>, [beta1, beta2]: [Term<'a>; 2]) -> [Term<'a>; 2] {
    [beta1 * m + (1.0 - beta1) * g, beta2 * v + (1.0 - beta2) * g * g]
}

/// The update rule, with the terms that [`ParamGroups::update`] describes. With AMSGrad, the largest `v` so far is a
/// third state.
fn rule(name: &'static str, kind: WeightDecay) -> Formula {
    Formula::variadic(name, move |terms| {
        let &[p, m, v, ref max_v @ .., g, step, lr, scale, decay, beta1, beta2, eps] = terms else {
            unreachable!("Adam has two moments and four settings")
        };
        let lr = lr * scale;
        let [p, g] = kind.apply([p, g], lr, decay);
        let [m, v] = moments([m, v], g, [beta1, beta2]);
        let max_v = max_v.first().map(|max_v| max_v.maximum(v));

        // Both bias corrections are folded into scalars, which leaves one square root and one division for each
        // element.
        let v_correction = (1.0 - beta2.pow(step)).sqrt();
        let rate = lr * v_correction / (1.0 - beta1.pow(step));
        let p = p - rate * m / (max_v.unwrap_or(v).sqrt() + eps * v_correction);
        [p, m, v].into_iter().chain(max_v).collect()
    })
}

macro_rules! adam {
    ($(#[$doc:meta])* $name:ident, $op:literal, $kind:ident, $decay:literal) => {
        $(#[$doc])*
        ///
        /// Its settings are `weight_decay`, `beta1`, `beta2` and `eps`. Its state is `exp_avg`, `exp_avg_sq` and, with
        /// AMSGrad, `max_exp_avg_sq`.
        #[derive(Debug, Stateful)]
        pub struct $name {
            #[module(flatten)]
            groups: ParamGroups,
            /// This lets a checkpoint tell `Adam` from `AdamW`, whose state is the same.
            decoupled: bool,
        }

        impl $name {
            #[doc = concat!("An optimiser with betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of ", $decay, ".")]
            ///
            /// # Panics
            /// If there are no parameters. This and the builder methods panic on a number that is negative or not
            /// finite.
            #[track_caller]
            pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
                let groups = ParamGroups::new(params, lr).with_state("exp_avg").with_state("exp_avg_sq");
                let decoupled = matches!(WeightDecay::$kind, WeightDecay::Decoupled);
                Self { groups, decoupled }.weight_decay($decay).betas(0.9, 0.999).eps(1e-8)
            }

            group_builders!();

            betas!("The decay rates of the moving averages of the gradient and of its square, for the latest group.");
            settings! {
                /// The small number that is added to the denominator, for the latest group.
                eps: non_negative,
            }

            /// AMSGrad: every group divides by the largest second moment so far, and not by the latest. See Reddi, Kale
            /// and Kumar, "On the Convergence of Adam and Beyond" (2018).
            #[must_use]
            #[inline]
            pub fn amsgrad(self, amsgrad: bool) -> Self {
                let groups = self.groups.without_state("max_exp_avg_sq");
                Self { groups: if amsgrad { groups.with_state("max_exp_avg_sq") } else { groups }, ..self }
            }
        }

        impl_optimizer!($name, |_| {
            static RULE: LazyLock<Formula> = LazyLock::new(|| rule($op, WeightDecay::$kind));
            &RULE
        });
    };
}

adam!(
    /// Adam, like `torch.optim.Adam`. Weight decay is added to the gradient.
    ///
    /// See Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2014).
    Adam, "adam", Coupled, 0.0
);
adam!(
    /// Adam with decoupled weight decay, like `torch.optim.AdamW`. The [module's page](super) has an example.
    ///
    /// See Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2017).
    AdamW, "adamw", Decoupled, 0.01
);
