//! A choice between 0 and 1.

use sintered_core::internal::{OrPanic, formula};

use super::{assert_float, expected, log_of};
use crate::Tensor;
use crate::loss::softplus;

const OP: &str = "Bernoulli";

/// Distributions over 0 and 1, one for each element of the parameter.
#[derive(Clone, Debug)]
pub struct Bernoulli {
    /// The log-probabilities of 0 and of 1. With both, neither is ever found as a difference from 1.
    logs: Vec<Tensor>,
}

impl Bernoulli {
    /// With 1 as likely as `sigmoid(logits)`.
    #[track_caller]
    pub fn from_logits(logits: &Tensor) -> Self {
        assert_float(OP, logits);
        logits.check_values(OP, &logits.eq(logits), "logits must be numbers").or_panic();
        Self { logs: formula!(OP, |x| => [-softplus(x), -softplus(-x)]).apply_all(&[logits]) }
    }

    /// With 1 as likely as `probs`, which must be from 0 to 1.
    #[track_caller]
    pub fn from_probs(probs: &Tensor) -> Self {
        assert_float(OP, probs);
        probs.check_probabilities(OP).or_panic();
        Self { logs: formula!(OP, |p| => [log_of(1.0 - p), log_of(p)]).apply_all(&[probs]) }
    }

    /// The probability of 1.
    pub fn probs(&self) -> Tensor {
        self.logs[1].exp()
    }

    /// 0 or 1 for each element, in the parameter's dtype.
    #[track_caller]
    pub fn sample(&self) -> Tensor {
        self.logs[1].detach().exp().bernoulli()
    }

    /// The log-probability of `values`, each 0 or 1 in any dtype. They broadcast with the parameter.
    #[track_caller]
    pub fn log_prob(&self, values: &Tensor) -> Tensor {
        let is_one = values.cast(crate::DType::Bool);
        values.check_values(OP, &values.eq(is_one.cast(values.dtype())), "values must be 0 or 1").or_panic();
        is_one.where_cond(&self.logs[1], &self.logs[0])
    }

    /// The entropy, in nats.
    pub fn entropy(&self) -> Tensor {
        formula!(OP, |no, yes| expected(no, -no) + expected(yes, -yes)).apply(&[&self.logs[0], &self.logs[1]])
    }

    /// The Kullback–Leibler divergence `KL(self ‖ other)`.
    #[track_caller]
    pub fn kl(&self, other: &Self) -> Tensor {
        let divergence = formula!(OP, |p0, p1, q0, q1| expected(p0, p0 - q0) + expected(p1, p1 - q1));
        divergence.apply(&[&self.logs[0], &self.logs[1], &other.logs[0], &other.logs[1]])
    }
}
