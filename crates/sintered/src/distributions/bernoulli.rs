//! The Bernoulli distribution.

use sintered_core::internal::{OrPanic, formula};

use super::{assert_float, safe_log, times_probability};
use crate::Tensor;
use crate::loss::softplus;

const OP: &str = "Bernoulli";

/// A batch of Bernoulli distributions over 0 and 1, one for each element of the parameter.
#[derive(Clone, Debug)]
pub struct Bernoulli {
    parameter: Parameter,
}

#[derive(Clone, Debug)]
enum Parameter {
    Logits(Tensor),
    Probs(Tensor),
}

impl Bernoulli {
    /// Distributions in which 1 has the probability `sigmoid(logits)`.
    #[track_caller]
    pub fn from_logits(logits: &Tensor) -> Self {
        assert_float(OP, logits);
        logits.check_values(OP, &logits.eq(logits), "logits must be numbers").or_panic();
        Self { parameter: Parameter::Logits(logits.clone()) }
    }

    /// Distributions in which 1 has the probability `probs`, which must be from 0 to 1.
    #[track_caller]
    pub fn from_probs(probs: &Tensor) -> Self {
        assert_float(OP, probs);
        probs.check_probabilities(OP).or_panic();
        Self { parameter: Parameter::Probs(probs.clone()) }
    }

    /// The probability of 1.
    #[track_caller]
    pub fn probs(&self) -> Tensor {
        match &self.parameter {
            Parameter::Logits(logits) => logits.sigmoid(),
            Parameter::Probs(probs) => probs.clone(),
        }
    }

    /// The log-probabilities of 0 and of 1. From logits neither needs `1 - p`, which would lose precision.
    #[track_caller]
    fn logs(&self) -> Vec<Tensor> {
        match &self.parameter {
            Parameter::Logits(logits) => formula!(OP, |x| => [-softplus(x), -softplus(-x)]).apply_all(&[logits]),
            Parameter::Probs(probs) => formula!(OP, |p| => [safe_log(1.0 - p), safe_log(p)]).apply_all(&[probs]),
        }
    }

    /// 0 or 1 for each element, in the parameter's dtype.
    #[track_caller]
    pub fn sample(&self) -> Tensor {
        self.probs().detach().bernoulli()
    }

    /// The log-probability of `values`, each 0 or 1 in any dtype. They broadcast with the parameter.
    #[track_caller]
    pub fn log_prob(&self, values: &Tensor) -> Tensor {
        let is_one = values.cast(crate::DType::Bool);
        values.check_values(OP, &values.eq(is_one.cast(values.dtype())), "values must be 0 or 1").or_panic();
        let logs = self.logs();
        formula!(OP, |is_one, no, yes| is_one.select(yes, no)).apply(&[&is_one, &logs[0], &logs[1]])
    }

    /// The entropy, in nats.
    #[track_caller]
    pub fn entropy(&self) -> Tensor {
        let logs = self.logs();
        formula!(OP, |no, yes| times_probability(no, -no) + times_probability(yes, -yes)).apply(&[&logs[0], &logs[1]])
    }

    /// The Kullback–Leibler divergence `KL(self ‖ other)`.
    #[track_caller]
    pub fn kl(&self, other: &Self) -> Tensor {
        let divergence = formula!(OP, |p0, p1, q0, q1| times_probability(p0, p0 - q0) + times_probability(p1, p1 - q1));
        let (ours, theirs) = (self.logs(), other.logs());
        divergence.apply(&[&ours[0], &ours[1], &theirs[0], &theirs[1]])
    }
}
