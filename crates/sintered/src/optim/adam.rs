//! Adam and AdamW.

use std::sync::LazyLock;

use super::ParamGroups;
use super::builders::{betas, group_builders, settings, steps_by};
use crate::module::Parameters;
use crate::{Formula, Stateful, Term};

#[derive(Clone, Copy)]
pub(super) enum Decay {
    /// Added to the gradient.
    Coupled,
    /// Taken from the parameter.
    Decoupled,
}

impl Decay {
    /// The parameter and its gradient after the decay.
    pub fn apply<'a>(self, [p, g]: [Term<'a>; 2], lr: Term<'a>, decay: Term<'a>) -> [Term<'a>; 2] {
        match self {
            Self::Coupled => [p, g + decay * p],
            Self::Decoupled => [(1.0 - lr * decay) * p, g],
        }
    }
}

/// The running averages of the gradient and of its square, after `g`.
pub(super) fn moments<'a>([m, v]: [Term<'a>; 2], g: Term<'a>, [beta1, beta2]: [Term<'a>; 2]) -> [Term<'a>; 2] {
    [beta1 * m + (1.0 - beta1) * g, beta2 * v + (1.0 - beta2) * g * g]
}

/// The terms are those of [`ParamGroups::update`]. AMSGrad's running maximum is a third state, if there is one.
fn rule(name: &'static str, kind: Decay) -> Formula {
    Formula::variadic(name, move |terms| {
        let &[p, m, v, ref peak @ .., g, step, lr, scale, decay, beta1, beta2, eps] = terms else {
            unreachable!("Adam has two moments and four settings")
        };
        let lr = lr * scale;
        let [p, g] = kind.apply([p, g], lr, decay);
        let [m, v] = moments([m, v], g, [beta1, beta2]);
        let peak = peak.first().map(|peak| peak.maximum(v));

        // Both bias corrections are folded into plain numbers, which leaves one root and one division an element.
        let root = (1.0 - beta2.pow(step)).sqrt();
        let rate = lr * root / (1.0 - beta1.pow(step));
        let p = p - rate * m / (peak.unwrap_or(v).sqrt() + eps * root);
        [p, m, v].into_iter().chain(peak).collect()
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
            /// It tells a run of `Adam` from one of `AdamW`, whose state is the same.
            decoupled: bool,
        }

        impl $name {
            #[doc = concat!("With betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of ", $decay, ".")]
            ///
            /// # Panics
            /// If there are no parameters. This and the builder methods panic on a number that is negative or not
            /// finite.
            #[track_caller]
            pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
                let groups = ParamGroups::new(params, lr).with_state("exp_avg").with_state("exp_avg_sq");
                let decoupled = matches!(Decay::$kind, Decay::Decoupled);
                Self { groups, decoupled }.weight_decay($decay).betas(0.9, 0.999).eps(1e-8)
            }

            group_builders!();

            betas!("the averages of the gradient and of its square");
            settings! {
                /// What the group adds to the denominator.
                eps: non_negative,
            }

            /// Makes every group divide by the largest second moment so far, not by the latest.
            #[must_use]
            pub fn amsgrad(self, amsgrad: bool) -> Self {
                let groups = self.groups.without_state("max_exp_avg_sq");
                Self { groups: if amsgrad { groups.with_state("max_exp_avg_sq") } else { groups }, ..self }
            }
        }

        steps_by!($name, |_| {
            static RULE: LazyLock<Formula> = LazyLock::new(|| rule($op, Decay::$kind));
            &RULE
        });
    };
}

adam!(
    /// Adam, as `torch.optim.Adam`. Weight decay is added to the gradient.
    Adam, "adam", Coupled, 0.0
);
adam!(
    /// Adam with decoupled weight decay, as `torch.optim.AdamW`. The [module's page](super) has an example.
    AdamW, "adamw", Decoupled, 0.01
);
