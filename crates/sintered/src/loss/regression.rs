//! Losses between predicted and observed numbers, element by element. Gradients flow to the target too.

use std::f64::consts::TAU;

use sintered_core::internal::{formula, require};

use super::builder::{OP, loss, require_comparable, require_floats};
use crate::{Result, Tensor, Term};

loss! {
    /// `(input - target)²`.
    ///
    /// Either may be broadcast to the shape of the other. Unlike PyTorch, this refuses to broadcast both, because
    /// comparing `[n, 1]` with `[n]` would pair every input with every target.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(mse_loss(&Tensor::new([1.0f32, 5.0]), &Tensor::new([2.0f32, 2.0])).item(), 5.0);
    /// ```
    fn mse_loss(input, target);
    struct MseLoss {}
}

impl MseLoss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        require_comparable(input, target)?;
        self.reduction.reduce_formula(formula!(OP, |x, y| (x - y) * (x - y)), &[input, target], &[])
    }
}

loss! {
    /// `|input - target|`, for shapes as in [`mse_loss`].
    fn l1_loss(input, target);
    struct L1Loss {}
}

impl L1Loss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        require_comparable(input, target)?;
        self.reduction.reduce_formula(formula!(OP, |x, y| (x - y).abs()), &[input, target], &[])
    }
}

loss! {
    /// `|input - target|` to a power, for shapes as in [`mse_loss`].
    fn power_error_loss(input, target);
    struct PowerErrorLoss {
        /// The exponent. Chess networks are often trained with about 2.5.
        power: f64 = 2.5 where power >= 1.0, "at least 1";
    }
}

impl PowerErrorLoss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        require_comparable(input, target)?;
        self.reduction.reduce_formula(
            formula!(OP, |x, y, power| (x - y).abs().pow(power)),
            &[input, target],
            &[&self.power],
        )
    }
}

loss! {
    /// Half the squared error up to `delta`, and a straight line beyond it, for shapes as in [`mse_loss`].
    ///
    /// See Huber, "Robust Estimation of a Location Parameter" (1964).
    fn huber_loss(input, target);
    struct HuberLoss {
        /// The error at which the loss changes from quadratic to linear.
        delta: f64 = 1.0 where delta > 0.0, "above 0";
    }
}

/// Whether `|error|` is at least `limit`, and the error's square if it is not. A large error is never squared, so that
/// even an infinite one has a finite gradient.
fn square_below<'a>(error: Term<'a>, limit: Term<'a>) -> (Term<'a>, Term<'a>) {
    let is_far = error.abs().ge(limit);
    let near = is_far.select(0.0, error);
    (is_far, near * near)
}

impl HuberLoss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        require_comparable(input, target)?;
        let huber = formula!(OP, |x, y, delta| {
            let (is_far, square) = square_below(x - y, delta);
            is_far.select(((x - y).abs() - delta * 0.5) * delta, square * 0.5)
        });
        self.reduction.reduce_formula(huber, &[input, target], &[&self.delta])
    }
}

loss! {
    /// [`huber_loss`] divided by its threshold `beta`, so that the line has a slope of 1.
    fn smooth_l1_loss(input, target);
    struct SmoothL1Loss {
        /// The error at which the loss changes from quadratic to linear. At 0 this is [`l1_loss`].
        beta: f64 = 1.0 where beta >= 0.0, "at least 0";
    }
}

impl SmoothL1Loss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        if self.beta == 0.0 {
            return L1Loss::new().reduction(self.reduction).compute(input, target);
        }
        require_comparable(input, target)?;
        let smooth = formula!(OP, |x, y, beta| {
            let (is_far, square) = square_below(x - y, beta);
            is_far.select((x - y).abs() - beta * 0.5, square * (0.5 / beta))
        });
        self.reduction.reduce_formula(smooth, &[input, target], &[&self.beta])
    }
}

loss! {
    /// `(log variance + (input - target)² / variance) / 2`: the negative log-likelihood of `target` under a normal
    /// distribution.
    ///
    /// `variance` must not be negative. It has the input's shape, in which any size may be 1, or that shape
    /// without its last axis. It may also be a single number.
    fn gaussian_nll_loss(input, target, variance);
    struct GaussianNllLoss {
        /// Whether to add the constant `log(2π) / 2`.
        full: bool = false;
        /// The smallest variance. One that is clamped to this still gets a gradient.
        eps: f64 = 1e-6 where eps >= 0.0, "at least 0";
    }
}

impl GaussianNllLoss {
    fn compute(&self, input: &Tensor, target: &Tensor, variance: &Tensor) -> Result<Tensor> {
        require_comparable(input, target)?;
        require_floats(&[input, variance])?;
        let (shape, given) = (input.shape(), variance.shape());
        let per_row = shape.split_last().is_some_and(|(_, rows)| rows == given);
        let broadcasts = given.len() == shape.len() && variance.spec().expand(shape).is_ok();
        let fits = per_row || broadcasts || given.is_empty();
        require!(fits, OP, "the input has shape {shape:?}, but the variance has {given:?}");
        variance.check_values(OP, &variance.lt(0).logical_not(), "variances must not be negative")?;
        let nll = formula!(OP, |x, y, variance, eps, constant| {
            let variance = variance.lt(eps).select(variance - variance.detach() + eps, variance);
            (variance.log() + (x - y) * (x - y) / variance + constant) * 0.5
        });
        let variance = if per_row { &variance.unsqueeze(-1) } else { variance };
        let constant = if self.full { TAU.ln() } else { 0.0 };
        self.reduction.reduce_formula(nll, &[input, target, variance], &[&self.eps, &constant])
    }
}

loss! {
    /// `rate - target · log rate`: the negative log-likelihood of the counts `target` under a Poisson distribution,
    /// whose log rate is `input`. Shapes are as in [`mse_loss`].
    fn poisson_nll_loss(input, target);
    struct PoissonNllLoss {
        /// Whether the input is the logarithm of the rate, and not the rate itself.
        log_input: bool = true;
        /// Whether to add Stirling's approximation of `log(target!)`.
        full: bool = false;
        /// What is added to a rate before its logarithm is taken.
        eps: f64 = 1e-8 where eps >= 0.0, "at least 0";
    }
}

impl PoissonNllLoss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        fn stirling(count: Term<'_>) -> Term<'_> {
            let n = count.gt(1.0).select(count, 1.0);
            count.gt(1.0).select(n * n.log() - n + (n * TAU).log() * 0.5, 0.0)
        }
        require_comparable(input, target)?;
        let nll = match (self.log_input, self.full) {
            (true, false) => formula!(OP, |x, y, _eps| x.exp() - y * x),
            (true, true) => formula!(OP, |x, y, _eps| x.exp() - y * x + stirling(y)),
            (false, false) => formula!(OP, |x, y, eps| x - y * (x + eps).log()),
            (false, true) => formula!(OP, |x, y, eps| x - y * (x + eps).log() + stirling(y)),
        };
        self.reduction.reduce_formula(nll, &[input, target], &[&self.eps])
    }
}
