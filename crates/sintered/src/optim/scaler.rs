//! Dynamic loss scaling, which keeps small gradients from underflowing in `f16`.

use sintered_core::internal::formula;

use super::{Optimizer, ParamGroup, at_least_one, grads_are_finite};
use crate::module::Parameters;
use crate::{Buffer, DType, Hyper, Stateful, Tensor};

/// The scale stays between this and its reciprocal, so that it never becomes 0 or infinite and can always recover.
const MAX_SCALE: f64 = (1u64 << 60) as f64;

/// Dynamic loss scaling for [`Precision::F16`](crate::Precision::F16), like `torch.amp.GradScaler`. It multiplies the
/// loss by a large number before the backward pass, and divides the gradients by it afterwards.
///
/// A step whose gradients are not all finite is skipped, and lowers the scale. A run of good steps raises it. Nothing
/// is read on the host, so all of this can be part of a compiled step. Save the scaler with the optimiser.
///
/// See Micikevicius et al., "Mixed Precision Training" (2017).
///
/// ```
/// use sintered::prelude::*;
///
/// let model = Linear::new(4, 2);
/// let (opt, scaler) = (AdamW::new(model.parameters(), 1e-3), LossScaler::new());
/// let step = compile(|x: &Tensor| {
///     let loss = with_precision(Precision::F16, || model.forward(x).square().mean());
///     opt.zero_grad();
///     scaler.scale(&loss).backward();
///     scaler.step(&opt);
///     loss
/// });
/// step.call(&Tensor::randn([8, 4]));
/// ```
#[derive(Debug, Stateful)]
pub struct LossScaler {
    scale: Buffer,
    /// The number of steps with finite gradients since the scale last changed.
    good_steps: Buffer,
    growth_factor: Hyper,
    backoff_factor: Hyper,
    growth_interval: Hyper,
}

impl LossScaler {
    /// A scaler that starts at 65536, halves after each skipped step, and doubles after 2000 good steps in a row.
    pub fn new() -> Self {
        Self {
            scale: Buffer::new(Tensor::new(65536.0f64)),
            good_steps: Buffer::new(Tensor::new(0i64)),
            growth_factor: Hyper::new(2.0),
            backoff_factor: Hyper::new(0.5),
            growth_interval: Hyper::new(2000.0),
        }
    }

    /// The scale of the first step.
    ///
    /// # Panics
    /// Unless it is from 2⁻⁶⁰ to 2⁶⁰.
    #[must_use]
    #[track_caller]
    pub fn initial_scale(self, scale: f64) -> Self {
        assert!(
            (1.0 / MAX_SCALE..=MAX_SCALE).contains(&scale),
            "LossScaler: the scale must be from 2^-60 to 2^60, not {scale}"
        );
        self.scale.set(Tensor::new(scale));
        self
    }

    /// Multiplies the scale by `factor` after each `interval` good steps in a row.
    ///
    /// # Panics
    /// If `factor` is below 1 or not finite, or `interval` is 0.
    #[must_use]
    #[track_caller]
    pub fn growth(self, factor: f64, interval: usize) -> Self {
        assert!(
            (1.0..f64::INFINITY).contains(&factor),
            "LossScaler: growth must be finite and at least 1, not {factor}"
        );
        self.growth_factor.set(factor);
        self.growth_interval.set(at_least_one("the growth interval", interval) as f64);
        self
    }

    /// Multiplies the scale by `factor` after a step that is skipped.
    ///
    /// # Panics
    /// Unless it is above 0 and at most 1.
    #[must_use]
    #[track_caller]
    pub fn backoff(self, factor: f64) -> Self {
        assert!(factor > 0.0 && factor <= 1.0, "LossScaler: backoff must be above 0 and at most 1, not {factor}");
        self.backoff_factor.set(factor);
        self
    }

    /// The scale of the next step, as an `f64` tensor of rank 0.
    pub fn current_scale(&self) -> Tensor {
        self.scale.tensor()
    }

    /// The loss times the scale. Call `backward` on this.
    #[track_caller]
    pub fn scale(&self, loss: &Tensor) -> Tensor {
        formula!("scale_loss", |loss, scale| loss * scale).apply(&[loss, &self.scale.tensor()])
    }

    /// Divides the optimiser's gradients by the scale, steps if they are all finite, and adjusts the scale.
    ///
    /// Returns whether it stepped, as a `bool` tensor of rank 0. A step that is skipped changes no weight, moment or
    /// step count.
    #[track_caller]
    pub fn step(&self, optimizer: &(impl Optimizer + ?Sized)) -> Tensor {
        let params: Vec<_> = optimizer.groups().iter().flat_map(ParamGroup::params).cloned().collect();
        self.step_with(params, || optimizer.step())
    }

    /// As [`step`](Self::step), for an update that does more: clipping gradients, several optimisers, or a moving
    /// average.
    ///
    /// `update` sees the unscaled gradients of `params`. It always runs, but unless they are all finite, every
    /// parameter and buffer that it changes keeps its value.
    #[track_caller]
    pub fn step_with(&self, params: impl Into<Parameters>, update: impl FnOnce()) -> Tensor {
        let (params, scale) = (params.into(), self.scale.tensor());
        super::gradients::multiply(params.clone(), &formula!("unscale", |scale| 1.0 / scale).apply(&[&scale]));
        let finite = grads_are_finite(params);
        sintered_core::internal::update_only_if(&finite, update);

        let adjust = formula!("adjust_scale", |scale, good, finite, growth, backoff, interval| => {
            let good = (good + 1.0).cast(DType::F64);
            let should_grow = good.ge(interval);
            let factor = finite.select(should_grow.select(growth, 1.0), backoff);
            [(scale * factor).maximum(1.0 / MAX_SCALE).minimum(MAX_SCALE), (finite & !should_grow).select(good, 0.0)]
        });
        let (growth, backoff, interval) = (&self.growth_factor, &self.backoff_factor, &self.growth_interval);
        adjust.update(&[&self.scale, &self.good_steps], &[&finite, growth, backoff, interval]);
        finite
    }
}

impl Default for LossScaler {
    fn default() -> Self {
        Self::new()
    }
}
