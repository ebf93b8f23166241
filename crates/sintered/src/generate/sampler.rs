//! Sampling the next token from a model's logits.

use sintered_core::internal::formula;

use crate::{DType, Keep, Tensor};

/// The result for a row of logits that is not a valid distribution.
const NO_TOKEN: i64 = -1;

/// How the next token is chosen from logits `[.., vocab]`.
///
/// The repetition penalty, the temperature, top-k, top-p, min-p, typical-p and the epsilon and eta cut-offs apply in
/// that order, each to what the one before has left. All are tensor ops, so a sampler can be part of a compiled step,
/// and [`manual_seed`](crate::manual_seed) fixes its draws.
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
    min_p: f64,
    typical_p: f64,
    epsilon_cutoff: f64,
    eta_cutoff: f64,
    repetition_penalty: f64,
}

impl Sampler {
    /// A sampler that draws from the softmax of the logits.
    pub fn new() -> Self {
        Self {
            temperature: 1.0,
            top_k: usize::MAX,
            top_p: 1.0,
            min_p: 0.0,
            typical_p: 1.0,
            epsilon_cutoff: 0.0,
            eta_cutoff: 0.0,
            repetition_penalty: 1.0,
        }
    }

    /// Greedy decoding, which always takes the most likely token. It is the same as a temperature of 0.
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

    /// Keeps only the `k` most likely tokens. See Fan, Lewis and Dauphin, "Hierarchical Neural Story Generation"
    /// (2018).
    ///
    /// # Panics
    /// If `k` is 0.
    #[track_caller]
    pub fn top_k(self, k: usize) -> Self {
        assert!(k > 0, "Sampler: top_k must be at least 1");
        Self { top_k: k, ..self }
    }

    /// Nucleus sampling: keeps the smallest set of most likely tokens whose probabilities add up to `p`. See Holtzman
    /// et al., "The Curious Case of Neural Text Degeneration" (2019).
    ///
    /// # Panics
    /// If `p` is not above 0 and at most 1.
    #[track_caller]
    pub fn top_p(self, p: f64) -> Self {
        assert!(p > 0.0 && p <= 1.0, "Sampler: top_p must be above 0 and at most 1, not {p}");
        Self { top_p: p, ..self }
    }

    /// Keeps only the tokens that are at least `p` times as likely as the most likely one. See Nguyen et al., "Turning
    /// Up the Heat: Min-p Sampling for Creative and Coherent LLM Outputs" (2024).
    ///
    /// # Panics
    /// If `p` is not from 0 to 1.
    #[track_caller]
    pub fn min_p(self, p: f64) -> Self {
        Self { min_p: probability("min_p", p), ..self }
    }

    /// Keeps the smallest set of tokens whose probabilities add up to `p`, starting with those whose `-ln(probability)`
    /// is nearest to the entropy. See Meister et al., "Locally Typical Sampling" (2022).
    ///
    /// # Panics
    /// If `p` is not above 0 and at most 1.
    #[track_caller]
    pub fn typical_p(self, p: f64) -> Self {
        assert!(p > 0.0 && p <= 1.0, "Sampler: typical_p must be above 0 and at most 1, not {p}");
        Self { typical_p: p, ..self }
    }

    /// Epsilon sampling: keeps only the most likely token, and those with a probability of at least `epsilon`. For this
    /// and eta sampling, see Hewitt, Manning and Liang, "Truncation Sampling as Language Model Desmoothing" (2022).
    ///
    /// # Panics
    /// If `epsilon` is not from 0 to 1.
    #[track_caller]
    pub fn epsilon_cutoff(self, epsilon: f64) -> Self {
        Self { epsilon_cutoff: probability("epsilon_cutoff", epsilon), ..self }
    }

    /// Eta sampling: as [`epsilon_cutoff`](Self::epsilon_cutoff), at `min(eta, √eta · exp(-entropy))`.
    ///
    /// # Panics
    /// If `eta` is not from 0 to 1.
    #[track_caller]
    pub fn eta_cutoff(self, eta: f64) -> Self {
        Self { eta_cutoff: probability("eta_cutoff", eta), ..self }
    }

    /// Divides the positive logits of earlier tokens by this, and multiplies the negative ones. It needs
    /// [`sample_after`](Self::sample_after). See Keskar et al., "CTRL: A Conditional Transformer Language Model for
    /// Controllable Generation" (2019).
    ///
    /// # Panics
    /// If it is not positive and finite.
    #[track_caller]
    pub fn repetition_penalty(self, penalty: f64) -> Self {
        let allowed = penalty > 0.0 && penalty.is_finite();
        assert!(allowed, "Sampler: the repetition_penalty must be positive and finite, not {penalty}");
        Self { repetition_penalty: penalty, ..self }
    }

    /// Chooses a token for each row: `[.., vocab]` gives `i64[..]`. A logit of -∞ forbids its token.
    ///
    /// A row gives -1 if it holds NaN, if it forbids every token, or if it holds +∞ and the sampler is not greedy. An
    /// embedding refuses that id. The sampler does not panic on such a row, since a compiled step that can fail here
    /// would have to copy its KV cache.
    ///
    /// # Panics
    /// If the sampler has a repetition penalty.
    #[track_caller]
    pub fn sample(&self, logits: &Tensor) -> Tensor {
        assert!(self.repetition_penalty == 1.0, "Sampler: a repetition_penalty needs `sample_after` and the history");
        self.choose(checked_logits(logits))
    }

    /// As [`sample`](Self::sample), with the repetition penalty on the tokens in `history`, `[.., length]`.
    #[track_caller]
    pub fn sample_after(&self, logits: &Tensor, history: &Tensor) -> Tensor {
        self.choose(self.penalize(logits, history))
    }

    /// The logits after the repetition penalty alone, for a loop that changes them further before it samples.
    #[track_caller]
    pub fn penalize(&self, logits: &Tensor, history: &Tensor) -> Tensor {
        let logits = checked_logits(logits);
        let fits = history.shape().split_last().is_some_and(|(_, rows)| rows == &logits.shape()[..logits.rank() - 1]);
        assert!(fits, "Sampler: the history {history:?} needs a row for each of the logits {logits:?}");
        let mark = Tensor::new(true).to(logits.device());
        let seen = mark.logical_not().expand(logits.shape()).scatter(-1, history, &mark.expand(history.shape()));
        let penalise = formula!("Sampler", |logit, seen, penalty| {
            seen.select(logit.lt(0.0).select(logit * penalty, logit / penalty), logit)
        });
        penalise.apply(&[&logits, &seen, &self.repetition_penalty])
    }

    /// No op that reads the logits may be one that can fail. Otherwise a compiled step would have to keep a copy of its
    /// KV cache until the token is known.
    #[track_caller]
    fn choose(&self, logits: Tensor) -> Tensor {
        // The maximum of a row that holds NaN is NaN, which fails both tests below.
        let largest = logits.max_axis(-1);
        if self.temperature == 0.0 {
            return largest.gt(f64::NEG_INFINITY).where_cond(logits.argmax(-1), NO_TOKEN);
        }
        largest.is_finite().where_cond(self.draw(logits), NO_TOKEN)
    }

    #[track_caller]
    fn draw(&self, logits: Tensor) -> Tensor {
        let (vocab, mut candidates) = (logits.size(-1), logits);
        let mut tokens = None;
        if self.top_k < vocab || self.top_p < 1.0 {
            let (best, ids) = candidates.topk(self.top_k.min(vocab), -1);
            (candidates, tokens) = (best, Some(ids));
        }
        // The largest logit is shifted to 0, so that dividing by a tiny temperature cannot overflow to +∞.
        let scaled = (&candidates - candidates.max_axis(Keep(-1))) / self.temperature.max(f32::MIN_POSITIVE.into());
        let mut weights = scaled.softmax(-1);
        if self.top_p < 1.0 {
            let mass_before = weights.cumsum(-1) - &weights;
            weights = weights.masked_fill(mass_before.ge(self.top_p.max(f32::MIN_POSITIVE.into())), 0.0);
        }
        let weights = self.cut_off(weights);
        // This is the exponential race, a form of the Gumbel-max trick: the argmax of `weight / Exp(1)` is drawn in
        // proportion to the weights. `u` is kept above 0 by half its spacing, since at 0 even a token that has all the
        // weight would score 0.
        let race_score = formula!("Sampler", |weight, u| weight / -u.maximum(0.5f64.powi(25)).log());
        let drawn = race_score.apply(&[&weights, &weights.rand_like()]).argmax(Keep(-1));
        tokens.map_or(drawn.clone(), |tokens| tokens.gather(-1, &drawn)).squeeze(-1)
    }

    /// Applies the cut-offs that follow top-p, by zeroing weights. The weights are probabilities that need not add up
    /// to 1.
    fn cut_off(&self, mut weights: Tensor) -> Tensor {
        if self.min_p > 0.0 {
            weights = drop_below(&weights, weights.max_axis(Keep(-1)) * self.min_p);
        }
        if self.typical_p < 1.0 {
            weights = typical(&normalized(&weights), self.typical_p);
        }
        if self.epsilon_cutoff > 0.0 {
            weights = drop_below(&weights, weights.sum_axis(Keep(-1)) * self.epsilon_cutoff);
        }
        if self.eta_cutoff > 0.0 {
            let probabilities = normalized(&weights);
            let floor = ((-entropy(&probabilities)).exp() * self.eta_cutoff.sqrt()).clamp_max(self.eta_cutoff);
            weights = drop_below(&probabilities, floor);
        }
        weights
    }
}

#[track_caller]
fn probability(name: &str, value: f64) -> f64 {
    assert!((0.0..=1.0).contains(&value), "Sampler: {name} must be from 0 to 1, not {value}");
    value
}

fn normalized(weights: &Tensor) -> Tensor {
    weights / weights.sum_axis(Keep(-1))
}

fn entropy(probabilities: &Tensor) -> Tensor {
    -(probabilities * probabilities.log()).masked_fill(probabilities.le(0.0), 0.0).sum_axis(Keep(-1))
}

/// Zeroes the weights below `floor`, but never the largest.
fn drop_below(weights: &Tensor, floor: Tensor) -> Tensor {
    weights.masked_fill(weights.lt(floor.minimum(weights.max_axis(Keep(-1)))), 0.0)
}

/// Keeps the most typical tokens, until their probabilities add up to `mass`, and zeroes the rest.
fn typical(probabilities: &Tensor, mass: f64) -> Tensor {
    let typicality = -(probabilities.log() + entropy(probabilities)).abs();
    let (ranked, order) = typicality.topk(typicality.size(-1), -1);
    let in_order = probabilities.gather(-1, &order);
    let is_beyond = (in_order.cumsum(-1) - &in_order).ge(mass.max(f32::MIN_POSITIVE.into()));
    let least_kept = ranked.masked_fill(is_beyond, f64::INFINITY).min_axis(Keep(-1));
    probabilities.masked_fill(typicality.lt(least_kept), 0.0)
}

impl Default for Sampler {
    fn default() -> Self {
        Self::new()
    }
}

/// Checks the logits, and returns them detached and at least as wide as `f32`.
#[track_caller]
fn checked_logits(logits: &Tensor) -> Tensor {
    let fits = logits.dtype().is_float() && logits.shape().last().is_some_and(|&vocab| vocab > 0);
    assert!(fits, "Sampler: expected float logits [.., vocab], not {logits:?}");
    logits.detach().cast(if logits.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
}
