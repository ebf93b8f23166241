//! Activation functions. Each is one formula, written so that neither it nor its derivative overflows.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use sintered_ir::expr::{IntoTerm, Term};

use super::pointwise::pointwise;
use crate::error::OrPanic;
use crate::formula::formula;
use crate::tensor::sealed::Operand as _;
use crate::{Integer, Scalar, Tensor};

/// `log(1 + eˣ)`, taken as `x` itself above `threshold`.
fn softplus<'a>(x: Term<'a>, threshold: impl IntoTerm<'a>) -> Term<'a> {
    let linear = x.gt(threshold);
    linear.select(x, linear.select(0.0, x).exp().log1p())
}

/// `x` within `0..=cap`, as [`Tensor::clamp`] gives it, in half the instructions.
fn capped_relu(x: Term<'_>, cap: f64) -> Term<'_> {
    let fixed = x.detach();
    x.lt(cap).select(x.relu(), fixed.ge(cap).select(cap, fixed))
}

fn relu6(x: Term<'_>) -> Term<'_> {
    capped_relu(x, 6.0)
}

fn clipped_relu(x: Term<'_>) -> Term<'_> {
    capped_relu(x, 1.0)
}

impl Tensor {
    pointwise! {
        /// `max(x, 0)`.
        relu() |x| x.relu();
        /// `min(max(x, 0), 6)`.
        relu6() |x| relu6(x);
        /// `min(max(x, 0), 1)`.
        clipped_relu() |x| clipped_relu(x);
        /// `min(max(x, 0), 1)²`.
        squared_clipped_relu() |x| clipped_relu(x) * clipped_relu(x);
        /// `x` where it is positive, else `slope · x`. PyTorch's default slope is 0.01.
        leaky_relu(slope: Scalar) |x| x.gt(0.0).select(x, x * slope);
        /// `x` where it is positive, else `alpha · (eˣ - 1)`. PyTorch's default is 1.
        elu(alpha: Scalar) |x| x.gt(0.0).select(x, x.gt(0.0).select(0.0, x).expm1() * alpha);
        /// `1 / (1 + e⁻ˣ)`.
        sigmoid() |x| x.sigmoid();
        /// `log(sigmoid(x))`, finite for any finite `x`.
        log_sigmoid() |x| x.minimum(0.0) - (-x.abs()).exp().log1p();
        /// `x · sigmoid(x)`, also called swish.
        silu() |x| x * x.sigmoid();
        /// `x · Φ(x)`, where `Φ` is the normal distribution function.
        gelu() |x| x * 0.5 * (1.0 + (x * FRAC_1_SQRT_2).erf());
        /// GELU with the `tanh` approximation of `Φ`, as in GPT-2.
        gelu_tanh() |x| {
            // (1 + tanh u) / 2 is sigmoid(2u), which is cheaper and does not cancel.
            let scale = FRAC_2_SQRT_PI * SQRT_2;
            x * (x * (x * x * (0.044715 * scale) + scale)).sigmoid()
        };
        /// `log(1 + eˣ)`, taken as `x` above 20.
        softplus() |x| softplus(x, 20.0);
        /// `log(1 + e^(beta · x)) / beta`, taken as `x` where `beta · x` is above `threshold`.
        softplus_with(beta: Scalar, threshold: Scalar) |x| {
            (x * beta).gt(threshold).select(x, softplus(x * beta, threshold) / beta)
        };
        /// `x · tanh(softplus(x))`.
        mish() |x| x * softplus(x, 20.0).tanh();
        /// `relu6(x + 3) / 6`.
        hardsigmoid() |x| relu6(x + 3.0) / 6.0;
        /// `x · relu6(x + 3) / 6`.
        hardswish() |x| x * relu6(x + 3.0) / 6.0;
    }

    /// `x` within `min..=max`. Unlike [`clamp`](Self::clamp), it refuses bounds in the wrong order.
    #[track_caller]
    pub fn hardtanh(&self, min: f64, max: f64) -> Self {
        assert!(min <= max, "hardtanh: the lower bound {min} is above the upper bound {max}");
        self.clamp(min, max)
    }

    /// The first half of `axis` times the sigmoid of the second.
    #[track_caller]
    pub fn glu(&self, axis: impl Integer) -> Self {
        let halves = self.halves("glu", axis);
        let operands = [halves[0].argument(), halves[1].argument()];
        formula!("glu", |value, gate| value * gate.sigmoid()).try_op(operands).or_panic()
    }

    /// The first half of the last axis times the second: `[.., 2 · n]` gives `[.., n]`.
    #[track_caller]
    pub fn pairwise_product(&self) -> Self {
        let halves = self.halves("pairwise_product", -1);
        &halves[0] * &halves[1]
    }

    #[track_caller]
    fn halves(&self, op: &str, axis: impl Integer) -> Vec<Self> {
        let index = crate::tensor::existing_axis(op, axis, self.shape()).or_panic();
        let size = self.shape()[index];
        assert!(size.is_multiple_of(2), "{op}: axis {index} of shape {:?} cannot be halved", self.shape());
        self.split_sizes([size / 2; 2], index)
    }
}
