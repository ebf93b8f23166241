//! AdamW, RAdam and Ranger with bullet's update rules, and settings for each tensor.
//!
//! - AdamW: Loshchilov and Hutter, 2019, "Decoupled Weight Decay Regularization".
//! - RAdam: Liu et al., 2020, "On the Variance of the Adaptive Learning Rate and Beyond".
//! - Ranger is RAdam with Lookahead: Zhang et al., 2019, "Lookahead Optimizer: k steps forward, 1 step back".

use serde::{Deserialize, Serialize};
use sintered::optim::ParamGroups;
use sintered::prelude::*;
use sintered::{Result, Term};

use crate::error::ensure;
use crate::export::{bullet_params, unknown_tensor};

const EPS: f64 = 1e-8;

/// Changes to a tensor's settings. What is `None` stays. It is read from TOML with the names of its fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Tuning {
    /// The weight decay; at first 0.01.
    pub decay: Option<f64>,
    /// The share of the gradient's average that a step keeps; at first 0.9, or 0.99 for Ranger.
    pub beta1: Option<f64>,
    /// The same for the squared gradient; at first 0.999.
    pub beta2: Option<f64>,
    /// The least weight; at first -1.98, or -0.99 for a factoriser and the weight that it is added to.
    pub min_weight: Option<f64>,
    /// The greatest weight; at first 1.98 or 0.99.
    pub max_weight: Option<f64>,
    /// A factor on the learning rate; at first 1. With 0, AdamW and RAdam leave the tensor as it is.
    pub lr_scale: Option<f64>,
    /// A factor on the gradient; at first 1.
    pub gradient_scale: Option<f64>,
    /// For Ranger, the share of the way that the slow weights move; at first 0.5.
    pub alpha: Option<f64>,
    /// For Ranger, the steps between their moves; at first 6.
    pub period: Option<u32>,
}

impl Tuning {
    /// Sets the weight decay.
    #[must_use]
    pub fn decay(self, decay: f64) -> Self {
        Self { decay: Some(decay), ..self }
    }

    /// Keeps the weights within `-limit..=limit`.
    #[must_use]
    pub fn clip(self, limit: f64) -> Self {
        Self { min_weight: Some(-limit), max_weight: Some(limit), ..self }
    }

    fn bullets_defaults(algorithm: Algorithm) -> Self {
        Self {
            decay: Some(0.01),
            beta1: Some(if algorithm == Algorithm::Ranger { 0.99 } else { 0.9 }),
            beta2: Some(0.999),
            min_weight: Some(-1.98),
            max_weight: Some(1.98),
            lr_scale: Some(1.0),
            gradient_scale: Some(1.0),
            alpha: Some(0.5),
            period: Some(6),
        }
    }

    /// Each setting's name and value, in the order of the update rule's terms.
    fn settings(&self) -> [(&'static str, Option<f64>); 8] {
        [
            ("decay", self.decay),
            ("beta1", self.beta1),
            ("beta2", self.beta2),
            ("min_weight", self.min_weight),
            ("max_weight", self.max_weight),
            ("gradient_scale", self.gradient_scale),
            ("alpha", self.alpha),
            ("period", self.period.map(f64::from)),
        ]
    }

    fn check(&self) -> Result<()> {
        for (name, value) in self.settings().into_iter().chain([("lr_scale", self.lr_scale)]) {
            let Some(value) = value else { continue };
            let (fits, range) = match name {
                "beta1" | "beta2" => ((0.0..1.0).contains(&value), "at least 0 and below 1"),
                "min_weight" | "max_weight" => (!value.is_nan(), "a number"),
                "alpha" => ((0.0..=1.0).contains(&value), "from 0 to 1"),
                "period" => (value >= 1.0, "at least 1"),
                _ => (value >= 0.0 && value.is_finite(), "finite and at least 0"),
            };
            ensure!(fits, "`{name}` must be {range}, not {value}");
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Algorithm {
    AdamW,
    RAdam,
    Ranger,
}

/// An optimiser that takes the steps that bullet's does, so that its recipes carry over. A step decays each weight,
/// moves it, and clips it.
///
/// | | Unlike the textbook's, unless it is [`corrected`](Self::corrected) |
/// |---|---|
/// | AdamW | It has no bias correction, so its first thousand steps are up to 6.6 times as long. |
/// | RAdam | The decay is scaled as the step is. |
/// | Ranger | As RAdam. Also, the slow weights start at zero, so that the sixth step halves every weight. |
///
/// [`Trainer`](crate::Trainer) takes any other [`Optimizer`] too.
#[derive(Debug, Stateful)]
pub struct BulletOptimizer {
    #[module(flatten)]
    groups: ParamGroups,
    /// The tensor of each group.
    #[module(skip)]
    names: Vec<String>,
    #[module(skip)]
    algorithm: Algorithm,
    rule: Formula,
}

impl BulletOptimizer {
    /// AdamW, for every parameter of `module`.
    ///
    /// # Panics
    /// If it has none.
    #[track_caller]
    pub fn adamw(module: &(impl Module + ?Sized)) -> Self {
        Self::new(module, Algorithm::AdamW)
    }

    /// Rectified Adam. It panics as [`adamw`](Self::adamw) does.
    #[track_caller]
    pub fn radam(module: &(impl Module + ?Sized)) -> Self {
        Self::new(module, Algorithm::RAdam)
    }

    /// Rectified Adam with lookahead. It panics as [`adamw`](Self::adamw) does.
    #[track_caller]
    pub fn ranger(module: &(impl Module + ?Sized)) -> Self {
        Self::new(module, Algorithm::Ranger)
    }

    /// Uses the textbook's rule, which is PyTorch's, with the same settings.
    #[must_use]
    pub fn corrected(self, corrected: bool) -> Self {
        Self { rule: rule(self.algorithm, corrected), ..self }
    }

    /// Changes the settings of one tensor, by [its name](crate::export). It may be called in mid-run.
    ///
    /// # Errors
    /// If there is no such tensor, or a setting is out of range. Nothing has changed then.
    pub fn tune(&self, tensor: &str, tuning: Tuning) -> Result<()> {
        let known = || self.names.iter().map(String::as_str);
        known().find(|&name| name == tensor).ok_or_else(|| unknown_tensor(tensor, known()))?;
        self.apply(|name| name == tensor, tuning)
    }

    /// As [`tune`](Self::tune), for every tensor.
    pub fn tune_all(&self, tuning: Tuning) -> Result<()> {
        self.apply(|_| true, tuning)
    }

    #[track_caller]
    fn new(module: &(impl Module + ?Sized), algorithm: Algorithm) -> Self {
        let params = bullet_params(module);
        assert!(!params.is_empty(), "BulletOptimizer: there are no parameters to optimise");
        let alone = |index: usize| module.parameters().filter(|_, param| param.id() == params[index].param.id());
        let mut groups = ParamGroups::new(alone(0), 0.001).with_state("exp_avg").with_state("exp_avg_sq");
        if algorithm == Algorithm::Ranger {
            groups = groups.with_state("slow");
        }
        for (name, value) in Tuning::bullets_defaults(algorithm).settings() {
            groups = groups.with_setting(name, value.expect("each setting has a default"));
        }
        // Each tensor is a group of its own, so that it can be tuned alone.
        for index in 1..params.len() {
            groups = groups.with_group(alone(index));
        }

        let names = params.iter().map(|named| named.name.clone()).collect();
        let optimizer = Self { groups, names, algorithm, rule: rule(algorithm, false) };
        // A factoriser is added to its layer's weight on export, and their sum must fit where one weight would.
        for factoriser in params.iter().filter(|named| named.path.ends_with("factoriser")) {
            let layer = &factoriser.name[..factoriser.name.len() - 1];
            let is_summand = |name: &str| matches!(name.strip_prefix(layer), Some("w" | "f"));
            optimizer.apply(is_summand, Tuning::default().clip(0.99)).expect("the bounds are in order");
        }
        optimizer
    }

    fn apply(&self, chosen: impl Fn(&str) -> bool, tuning: Tuning) -> Result<()> {
        tuning.check()?;
        let groups = || self.names.iter().zip(self.groups.iter()).filter(|(name, _)| chosen(name));
        for (name, group) in groups() {
            let bound = |new: Option<f64>, setting| new.or(group.setting(setting).map(Hyper::get)).unwrap_or(0.0);
            let (min, max) = (bound(tuning.min_weight, "min_weight"), bound(tuning.max_weight, "max_weight"));
            ensure!(min <= max, "`{name}` cannot be clipped to {min}..={max}, which is empty");
        }
        for (_, group) in groups() {
            let settings = tuning.settings().map(|(name, value)| group.setting(name).zip(value));
            let rate = tuning.lr_scale.map(|scale| (group.lr_scale(), scale));
            settings.into_iter().chain([rate]).flatten().for_each(|(setting, value)| setting.set(value));
        }
        Ok(())
    }
}

impl Optimizer for BulletOptimizer {
    fn groups(&self) -> &ParamGroups {
        &self.groups
    }

    fn step(&self) {
        self.groups.update(&self.rule);
    }
}

/// The terms are those of [`ParamGroups::update`]. Ranger's slow weights are a third state.
fn rule(algorithm: Algorithm, corrected: bool) -> Formula {
    Formula::variadic("bullet_optimizer", move |terms| {
        let &[old, m, v, ref slow @ .., g, step, lr, lr_scale, decay, beta1, beta2, min, max, g_scale, alpha, period] =
            terms
        else {
            unreachable!("there are two moments and eight settings")
        };
        let (lr, g) = (lr * lr_scale, g * g_scale);
        let (m, v) = (beta1 * m + (1.0 - beta1) * g, beta2 * v + (1.0 - beta2) * g * g);
        let (rate, divisor) = match algorithm {
            Algorithm::AdamW if corrected => {
                let root = (1.0 - beta2.pow(step)).sqrt();
                (lr * root / (1.0 - beta1.pow(step)), v.sqrt() + EPS * root)
            }
            Algorithm::AdamW => (lr, v.sqrt() + EPS),
            Algorithm::RAdam | Algorithm::Ranger => {
                let (is_rectified, factor) = rectification(step, beta2);
                (
                    lr * is_rectified.select(factor, 1.0) / (1.0 - beta1.pow(step)),
                    is_rectified.select(v.sqrt() + EPS, 1.0),
                )
            }
        };
        let shrink = 1.0 - decay * if corrected { lr } else { rate };
        let fast = (shrink * old - rate * m / divisor).maximum(min).minimum(max);
        let Some(&slow) = slow.first() else { return vec![fast, m, v] };

        let slow = if corrected { step.eq(1.0).select(old, slow) } else { slow };
        let (is_sync_step, synced) = (step.remainder(period).eq(0.0), slow + alpha * (fast - slow));
        vec![is_sync_step.select(synced, fast), m, v, is_sync_step.select(synced, slow)]
    })
}

/// Whether RAdam's `ρₜ`, the effective number of squares in the second moment, is above 5, and its factor on the step if
/// so.
fn rectification<'a>(step: Term<'a>, beta2: Term<'a>) -> (Term<'a>, Term<'a>) {
    let bias_correction = 1.0 - beta2.pow(step);
    let rho_limit = (1.0 + beta2) / (1.0 - beta2);
    let rho = rho_limit - 2.0 * (1.0 - bias_correction) * step / bias_correction;
    let variance_term = |rho: Term<'a>| (rho - 4.0) * (rho - 2.0) / rho;
    (rho.gt(5.0), (bias_correction * variance_term(rho) / variance_term(rho_limit)).sqrt())
}
