//! The categorical distribution, which chooses one of several classes.

use sintered_core::internal::{InOp, OrPanic, formula};
use sintered_ir::broadcast_shapes;

use super::{assert_float, safe_log, times_probability};
use crate::{Keep, Tensor};

const OP: &str = "Categorical";

/// A batch of categorical distributions over the classes `0..n`. The parameters are `[.., n]`, and each result is
/// `[..]`.
#[derive(Clone, Debug)]
pub struct Categorical {
    log_probs: Tensor,
}

impl Categorical {
    /// Distributions with probabilities `softmax(logits)`. A logit of -∞ rules a class out. Panics if a row has no
    /// finite logit, or has NaN or +∞.
    #[track_caller]
    pub fn from_logits(logits: &Tensor) -> Self {
        assert_float(OP, logits);
        assert!(logits.shape().last().is_some_and(|&n| n > 0), "{OP}: shape {:?} has no classes", logits.shape());
        let largest = logits.detach().max_axis(Keep(-1));
        let rule = "each row needs a class that can be drawn, so its largest logit must be finite";
        largest.check_values(OP, &largest.is_finite(), rule).or_panic();
        Self { log_probs: logits.log_softmax(-1) }
    }

    /// Distributions with probabilities in proportion to `probs`, which must not be negative.
    #[track_caller]
    pub fn from_probs(probs: &Tensor) -> Self {
        assert_float(OP, probs);
        probs.check_values(OP, &probs.ge(0), "probabilities must not be negative").or_panic();
        Self::from_logits(&formula!(OP, |p| safe_log(p)).apply(&[probs]))
    }

    /// Keeps only the classes where the `bool` tensor `allowed` is true, such as the legal moves. The others are never
    /// drawn, add nothing to the entropy and get no gradient. Panics if a row has none left.
    #[must_use]
    #[track_caller]
    pub fn masked(&self, allowed: &Tensor) -> Self {
        Self::from_logits(&allowed.where_cond(&self.log_probs, f64::NEG_INFINITY))
    }

    /// The logarithm of each class's probability.
    pub fn logits(&self) -> Tensor {
        self.log_probs.clone()
    }

    /// Each class's probability.
    pub fn probs(&self) -> Tensor {
        self.log_probs.exp()
    }

    /// The likeliest class, as `i64`.
    pub fn mode(&self) -> Tensor {
        self.log_probs.argmax(-1)
    }

    /// A class drawn from each distribution, as `i64`.
    #[track_caller]
    pub fn sample(&self) -> Tensor {
        self.log_probs.detach().exp().multinomial(1, true).squeeze(-1)
    }

    /// The log-probability of integer `classes`, which broadcast with the batch.
    #[track_caller]
    pub fn log_prob(&self, classes: &Tensor) -> Tensor {
        let (batch, count) = self.log_probs.shape().split_at(self.log_probs.rank() - 1);
        let batch = broadcast_shapes(batch, classes.shape()).in_op(OP).or_panic();
        let table = self.log_probs.broadcast_to(&[&batch, count].concat());
        table.try_gather(-1, &classes.broadcast_to(&batch).unsqueeze(-1)).in_op(OP).or_panic().squeeze(-1)
    }

    /// The entropy, in nats.
    pub fn entropy(&self) -> Tensor {
        formula!(OP, |log_p| times_probability(log_p, -log_p)).apply(&[&self.log_probs]).sum_axis(-1)
    }

    /// The Kullback–Leibler divergence `KL(self ‖ other)`. It is ∞ if only `other` rules a class out.
    #[track_caller]
    pub fn kl(&self, other: &Self) -> Tensor {
        let (p, q) = (&self.log_probs, &other.log_probs);
        assert!(p.size(-1) == q.size(-1), "{OP}: cannot compare {} classes with {}", p.size(-1), q.size(-1));
        formula!(OP, |log_p, log_q| times_probability(log_p, log_p - log_q)).apply(&[p, q]).sum_axis(-1)
    }
}
