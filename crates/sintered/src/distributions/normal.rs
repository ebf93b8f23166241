//! The normal distribution.

use std::f64::consts::TAU;

use sintered_core::internal::{InOp, OrPanic, formula};
use sintered_ir::broadcast_shapes;
use sintered_ir::mixed_dtypes;

use super::assert_float;
use crate::{Tensor, no_grad};

const OP: &str = "Normal";

/// Normal distributions, one for each element of the parameters. Sum over the last axis for a diagonal Gaussian.
#[derive(Clone, Debug)]
pub struct Normal {
    mean: Tensor,
    std: Tensor,
}

impl Normal {
    /// Distributions with these means and standard deviations, which broadcast. Panics unless each deviation is above
    /// 0.
    #[track_caller]
    pub fn new(mean: &Tensor, std: &Tensor) -> Self {
        assert_float(OP, mean);
        assert!(mean.dtype() == std.dtype(), "{OP}: {}", mixed_dtypes(mean.dtype(), std.dtype()));
        let shape = broadcast_shapes(mean.shape(), std.shape()).in_op(OP).or_panic();
        mean.check_values(OP, &mean.eq(mean), "means must be numbers").or_panic();
        std.check_values(OP, &std.gt(0), "standard deviations must be above 0").or_panic();
        Self { mean: mean.broadcast_to(&shape), std: std.broadcast_to(&shape) }
    }

    /// The means.
    pub fn mean(&self) -> Tensor {
        self.mean.clone()
    }

    /// The standard deviations.
    pub fn std(&self) -> Tensor {
        self.std.clone()
    }

    /// A draw from each distribution, through which no gradient flows.
    pub fn sample(&self) -> Tensor {
        no_grad(|| self.rsample())
    }

    /// A draw as `mean + std · noise`, so that gradients flow to both. This is the reparameterisation trick of Kingma
    /// and Welling, "Auto-Encoding Variational Bayes" (2013).
    pub fn rsample(&self) -> Tensor {
        formula!(OP, |mean, std, noise| mean + std * noise).apply(&[&self.mean, &self.std, &self.mean.randn_like()])
    }

    /// The logarithm of the density at `values`, which broadcast with the parameters.
    #[track_caller]
    pub fn log_prob(&self, values: &Tensor) -> Tensor {
        values.check_values(OP, &values.eq(values), "values must be numbers").or_panic();
        let density = formula!(OP, |x, mean, std| {
            let z = (x - mean) / std;
            z * z * -0.5 - std.log() - TAU.ln() / 2.0
        });
        density.apply(&[values, &self.mean, &self.std])
    }

    /// The differential entropy, in nats.
    pub fn entropy(&self) -> Tensor {
        formula!(OP, |std| std.log() + (1.0 + TAU.ln()) / 2.0).apply(&[&self.std])
    }

    /// The Kullback–Leibler divergence `KL(self ‖ other)`.
    #[track_caller]
    pub fn kl(&self, other: &Self) -> Tensor {
        let divergence = formula!(OP, |mean, std, other_mean, other_std| {
            let (ratio, z) = (std / other_std, (mean - other_mean) / other_std);
            (ratio * ratio + z * z - 1.0) * 0.5 - ratio.log()
        });
        divergence.apply(&[&self.mean, &self.std, &other.mean, &other.std])
    }
}
