//! Drawing the next token from a model's logits.

use crate::formula::formula;
use crate::{DType, Keep, Tensor};

/// How the next token is chosen from logits `[.., vocab]`.
///
/// The repetition penalty, the temperature, top-k and top-p apply in that order. All are tensor ops, so a sampler can
/// be part of a compiled step, and [`manual_seed`](crate::manual_seed) fixes its draws.
///
/// ```
/// use sintered::prelude::*;
///
/// let logits = Tensor::new([[0.0f32, 2.0, 1.9, -1.0]]);
/// assert_eq!(Sampler::greedy().sample(&logits).to_vec::<i64>(), [1]);
/// assert!([1.0, 2.0].contains(&Sampler::new().temperature(0.8).top_k(2).sample(&logits).item()));
/// assert_eq!(Sampler::greedy().repetition_penalty(1.2).sample_after(&logits, &Tensor::new([[1i64]])).item(), 2.0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    repetition_penalty: f64,
}

impl Sampler {
    /// Draws from the softmax of the logits.
    pub fn new() -> Self {
        Self { temperature: 1.0, top_k: usize::MAX, top_p: 1.0, repetition_penalty: 1.0 }
    }

    /// Takes the likeliest token: a temperature of 0.
    pub fn greedy() -> Self {
        Self::new().temperature(0.0)
    }

    /// Divides the logits by this.
    ///
    /// # Panics
    /// If it is negative or not finite.
    #[track_caller]
    pub fn temperature(self, temperature: f64) -> Self {
        let allowed = (0.0..f64::INFINITY).contains(&temperature);
        assert!(allowed, "Sampler: the temperature must be finite and not negative, but is {temperature}");
        Self { temperature, ..self }
    }

    /// Keeps only the `k` likeliest tokens.
    ///
    /// # Panics
    /// If `k` is 0.
    #[track_caller]
    pub fn top_k(self, k: usize) -> Self {
        assert!(k > 0, "Sampler: top_k must be at least 1");
        Self { top_k: k, ..self }
    }

    /// Keeps only the fewest likeliest tokens whose probabilities add up to `p`.
    ///
    /// # Panics
    /// If `p` is not above 0 and at most 1.
    #[track_caller]
    pub fn top_p(self, p: f64) -> Self {
        assert!(p > 0.0 && p <= 1.0, "Sampler: top_p must be above 0 and at most 1, not {p}");
        Self { top_p: p, ..self }
    }

    /// Divides the positive logits of earlier tokens by this, and multiplies the negative ones. It needs
    /// [`sample_after`](Self::sample_after).
    ///
    /// # Panics
    /// If it is not positive and finite.
    #[track_caller]
    pub fn repetition_penalty(self, penalty: f64) -> Self {
        let allowed = penalty > 0.0 && penalty.is_finite();
        assert!(allowed, "Sampler: the repetition_penalty must be positive and finite, not {penalty}");
        Self { repetition_penalty: penalty, ..self }
    }

    /// A token for each row: `[.., vocab]` gives `i64[..]`. A logit of -∞ forbids its token. Logits are not checked, so
    /// a row that holds NaN or +∞, or forbids everything, gives an arbitrary token.
    ///
    /// # Panics
    /// If the sampler has a repetition penalty.
    #[track_caller]
    pub fn sample(&self, logits: &Tensor) -> Tensor {
        assert!(self.repetition_penalty == 1.0, "Sampler: a repetition_penalty needs `sample_after` and the history");
        self.choose(widened(logits))
    }

    /// As [`sample`](Self::sample), with the repetition penalty on the tokens in `history`, `[.., length]`.
    #[track_caller]
    pub fn sample_after(&self, logits: &Tensor, history: &Tensor) -> Tensor {
        let logits = widened(logits);
        let fits = history.shape().split_last().is_some_and(|(_, rows)| rows == &logits.shape()[..logits.rank() - 1]);
        assert!(fits, "Sampler: the history {history:?} needs a row for each of the logits {logits:?}");
        let mark = Tensor::new(true).to(logits.device());
        let seen = mark.logical_not().expand(logits.shape()).scatter(-1, history, &mark.expand(history.shape()));
        let penalise = formula!("Sampler", |logit, seen, penalty| {
            seen.select(logit.lt(0.0).select(logit * penalty, logit / penalty), logit)
        });
        self.choose(penalise.apply(&[&logits, &seen, &self.repetition_penalty]))
    }

    /// No op that reads the logits may be one that can fail, or a compiled step would have to keep a copy of its
    /// key-value cache until the token is known.
    #[track_caller]
    fn choose(&self, logits: Tensor) -> Tensor {
        if self.temperature == 0.0 {
            return logits.argmax(-1);
        }
        let (vocab, mut candidates) = (logits.size(-1), logits);
        let mut tokens = None;
        if self.top_k < vocab || self.top_p < 1.0 {
            let (best, ids) = candidates.topk(self.top_k.min(vocab), -1);
            (candidates, tokens) = (best, Some(ids));
        }
        // With the largest at 0, no temperature is so low that it overflows.
        let scaled = (&candidates - candidates.max_axis(Keep(-1))) / self.temperature.max(f32::MIN_POSITIVE.into());
        let mut weights = scaled.softmax(-1);
        if self.top_p < 1.0 {
            let before = weights.cumsum(-1) - &weights;
            weights = weights.masked_fill(before.ge(self.top_p.max(f32::MIN_POSITIVE.into())), 0.0);
        }
        // A race of exponential clocks, each as fast as its weight. Half a step keeps a draw of 0 from stopping one.
        let speed = formula!("Sampler", |weight, u| weight / -u.maximum(0.5f64.powi(25)).log());
        let drawn = speed.apply(&[&weights, &weights.rand_like()]).argmax(Keep(-1));
        tokens.map_or(drawn.clone(), |tokens| tokens.gather(-1, &drawn)).squeeze(-1)
    }
}

impl Default for Sampler {
    fn default() -> Self {
        Self::new()
    }
}

/// Untracked, and at least `f32`.
#[track_caller]
fn widened(logits: &Tensor) -> Tensor {
    let fits = logits.dtype().is_float() && logits.shape().last().is_some_and(|&vocab| vocab > 0);
    assert!(fits, "Sampler: expected float logits [.., vocab], not {logits:?}");
    logits.detach().cast(if logits.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
}
