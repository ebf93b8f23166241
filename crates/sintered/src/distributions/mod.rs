//! Probability distributions whose parameters are tensors, for policies and latent variables.
//!
//! Each holds a batch of independent distributions. Gradients flow to the parameters through `log_prob`, `entropy`,
//! `kl` and `rsample`, but not through `sample`. For several draws from each, `expand` the parameters first.
//!
//! ```
//! # use sintered::prelude::*;
//! let logits = Param::new(Tensor::zeros([8, 4]));
//! let policy = Categorical::from_logits(&logits.tensor());
//! let actions = policy.sample();
//! let rewards = actions.eq(2).cast(DType::F32);
//! (-policy.log_prob(&actions) * rewards).mean().backward();
//! ```

mod bernoulli;
mod categorical;
mod normal;

pub use bernoulli::Bernoulli;
pub use categorical::Categorical;
pub use normal::Normal;

use crate::{Tensor, Term};

#[track_caller]
fn assert_float(op: &str, x: &Tensor) {
    assert!(x.dtype().is_float(), "{op}: needs a float tensor, not {}; convert it with `cast`", x.dtype());
}

/// `log p`. At 0 it is -∞ with no gradient, where the plain logarithm's would be NaN.
fn safe_log(p: Term<'_>) -> Term<'_> {
    p.eq(0.0).select(f64::NEG_INFINITY, p.eq(0.0).select(1.0, p).log())
}

/// `p · x`, given `log p`: one term of an expected value. An impossible outcome adds nothing, even if its `x` is not
/// finite.
fn times_probability<'a>(log_p: Term<'a>, x: Term<'a>) -> Term<'a> {
    let weighted = log_p.exp() * x.abs().eq(f64::INFINITY).select(0.0, log_p.eq(f64::NEG_INFINITY).select(0.0, x));
    (log_p.gt(f64::NEG_INFINITY) & x.eq(f64::INFINITY)).select(f64::INFINITY, weighted)
}
