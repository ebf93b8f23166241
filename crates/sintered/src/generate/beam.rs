//! Beam search, which finds likely continuations of a prompt by keeping several candidates at each step.

use sintered_core::internal::sorting;

use crate::{DType, Tensor, no_grad};

/// Beam search for the sequences that a model finds most likely.
///
/// ```
/// use sintered::prelude::*;
///
/// // The probability of each token after each other. Token 1 is the likelier start, but has no likely successor.
/// let next = Tensor::new([[0.0f32, 0.6, 0.4, 0.0], [0.3, 0.2, 0.1, 0.4], [0.0, 0.0, 0.0, 1.0], [0.25; 4]]).log();
/// let found = BeamSearch::new(2, 5).end_token(3).search(&[0], |beams| next.index_select(0, &beams.new_tokens.flatten()));
/// assert_eq!(found[0].tokens, [2, 3]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct BeamSearch {
    width: usize,
    max_len: usize,
    end_token: Option<i64>,
    length_penalty: f64,
}

/// What [`BeamSearch::search`] asks a model to continue. There is a row for each beam at every step, so shapes that
/// depend on the batch never change.
#[derive(Debug)]
#[non_exhaustive]
pub struct Beams {
    /// The sequences so far, with the prompt: `i64[width, length]`.
    pub tokens: Tensor,
    /// The tokens that the model has not seen yet: the prompt at the first step, and then one token for each beam.
    pub new_tokens: Tensor,
    /// For each beam, the row of the previous step that it continues, `i64[width]`. Pass it to
    /// [`KvCache::reorder`](crate::nn::KvCache::reorder).
    pub parents: Tensor,
}

/// A sequence that a search found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hypothesis {
    /// The tokens after the prompt, including the end token if the sequence has one.
    pub tokens: Vec<i64>,
    /// The logarithm of its probability.
    pub log_prob: f64,
    /// What it is ranked by: `log_prob / length^length_penalty`.
    pub score: f64,
}

/// One way to extend a beam.
struct Candidate {
    /// The log-probability of the whole extended sequence.
    log_prob: f64,
    parent: usize,
    token: i64,
}

impl BeamSearch {
    /// A search with `width` beams that adds at most `max_len` tokens to the prompt.
    ///
    /// # Panics
    /// If either is 0.
    #[track_caller]
    pub fn new(width: usize, max_len: usize) -> Self {
        assert!(width > 0 && max_len > 0, "BeamSearch: the width {width} and max_len {max_len} must be at least 1");
        Self { width, max_len, end_token: None, length_penalty: 1.0 }
    }

    /// The end-of-sequence (EOS) token.
    pub fn end_token(self, token: i64) -> Self {
        Self { end_token: Some(token), ..self }
    }

    /// A sequence's score is its log-probability divided by its length to this power. The default of 1 ranks by the
    /// mean log-probability of a token. A power of 0 ranks by probability, which favours short sequences.
    ///
    /// # Panics
    /// If it is not finite.
    #[track_caller]
    pub fn length_penalty(self, power: f64) -> Self {
        assert!(power.is_finite(), "BeamSearch: the length_penalty must be finite, not {power}");
        Self { length_penalty: power, ..self }
    }

    /// Up to `width` continuations of `prompt`, the best first.
    ///
    /// `model` gives the logits of each beam's next token, `[width, vocab]`, and runs without gradients. The search
    /// reads the logits on the host, so compile the model's step and not the whole search. It stops once no beam can
    /// beat the sequences that have ended.
    ///
    /// # Panics
    /// If the logits have another shape or hold NaN or +∞, or the end token is not among them.
    #[track_caller]
    pub fn search(&self, prompt: &[i64], mut model: impl FnMut(&Beams) -> Tensor) -> Vec<Hypothesis> {
        self.run(prompt, &mut model)
    }

    #[track_caller]
    fn run(&self, prompt: &[i64], model: &mut dyn FnMut(&Beams) -> Tensor) -> Vec<Hypothesis> {
        let mut alive = vec![self.hypothesis(Vec::new(), 0.0)];
        let (mut parents, mut ended) = (vec![0i64; self.width], Vec::new());
        for len in 0..self.max_len {
            let mut tokens = Vec::new();
            for row in 0..self.width {
                // A row for which there is no beam repeats the first.
                tokens.extend_from_slice(prompt);
                tokens.extend_from_slice(&alive.get(row).unwrap_or(&alive[0]).tokens);
            }
            let tokens = Tensor::from_vec(tokens, [self.width, prompt.len() + len]);
            let new_tokens = if len == 0 { tokens.clone() } else { tokens.narrow(1, -1, 1).contiguous() };
            let beams = Beams { tokens, new_tokens, parents: Tensor::from_slice(&parents, self.width) };
            let candidates = self.candidates(&no_grad(|| model(&beams)), &alive);

            let mut next = Vec::new();
            for (rank, Candidate { log_prob, parent, token }) in candidates.into_iter().enumerate() {
                let beam = || self.hypothesis([&alive[parent].tokens[..], &[token]].concat(), log_prob);
                if Some(token) == self.end_token {
                    // A sequence may end only if it is among the best `width` of this step.
                    if rank < self.width {
                        ended.push(beam());
                    }
                } else if next.len() < self.width {
                    parents[next.len()] = parent as i64;
                    next.push(beam());
                }
            }
            alive = next;
            self.keep_best(&mut ended);
            let to_beat = ended.get(self.width - 1).map_or(f64::NEG_INFINITY, |worst| worst.score);
            if alive.first().is_none_or(|best| self.best_possible(best) <= to_beat) {
                return ended;
            }
        }
        ended.append(&mut alive);
        self.keep_best(&mut ended);
        ended
    }

    /// The most likely ways to extend a beam by one token, the best first.
    #[track_caller]
    fn candidates(&self, logits: &Tensor, alive: &[Hypothesis]) -> Vec<Candidate> {
        let (width, shape) = (self.width, logits.shape());
        let fits = matches!(*shape, [rows, vocab] if rows == width && vocab > 0);
        assert!(fits, "BeamSearch: the model must give logits [{width}, vocab], not {shape:?}");
        if let Some(token) = self.end_token {
            let vocab = shape[1] as i64;
            assert!(
                (0..vocab).contains(&token),
                "BeamSearch: the end_token {token} is out of range for {vocab} tokens"
            );
        }
        let logits = logits.narrow(0, 0, alive.len()).cast(DType::F32);
        assert!(logits.max().item() < f64::INFINITY, "BeamSearch: the model's logits hold NaN or +∞");
        // One of a beam's best tokens may be the end token, so one more is needed to keep `width` beams alive.
        let count = (width + 1).min(shape[1]);
        let (log_probs, tokens) = logits.log_softmax(1).topk(count, 1);
        let tokens = tokens.to_vec::<i64>();
        let mut candidates = Vec::new();
        for (index, token_log_prob) in log_probs.to_vec::<f32>().into_iter().enumerate() {
            let parent = index / count;
            let log_prob = alive[parent].log_prob + f64::from(token_log_prob);
            if log_prob.is_finite() {
                candidates.push(Candidate { log_prob, parent, token: tokens[index] });
            }
        }
        sorting::sort_by(&mut candidates, |a, b| b.log_prob.total_cmp(&a.log_prob));
        candidates
    }

    fn score(&self, log_prob: f64, len: usize) -> f64 {
        log_prob / (len.max(1) as f64).powf(self.length_penalty)
    }

    fn hypothesis(&self, tokens: Vec<i64>, log_prob: f64) -> Hypothesis {
        Hypothesis { score: self.score(log_prob, tokens.len()), tokens, log_prob }
    }

    /// An upper bound on the score that `beam` can reach, since its log-probability can only fall and its length only
    /// grow.
    fn best_possible(&self, beam: &Hypothesis) -> f64 {
        beam.score.max(self.score(beam.log_prob, self.max_len))
    }

    fn keep_best(&self, found: &mut Vec<Hypothesis>) {
        sorting::sort_by(found, |a, b| b.score.total_cmp(&a.score));
        found.truncate(self.width);
    }
}
