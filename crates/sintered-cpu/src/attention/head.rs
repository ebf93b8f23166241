//! One head: which keys its queries see, and the way from one query's dot products with a block of keys to its
//! weights, and to their gradients.
//!
//! Rows have room for whole vectors. Only their first `seen` elements count, and the caller zeroes what follows those.

use std::ops::Range;

use sintered_ir::op::Distribution;

use crate::matmul::view::MatrixView;
use crate::random::draw;
use crate::simd::{Simd, Vector, math};

/// The most keys in a block.
pub(super) const MAX_KEYS: usize = 256;

/// One head of one sample.
pub(super) struct AttentionHead<'a, T = f32> {
    pub q: MatrixView<T>,
    pub k: MatrixView<T>,
    pub v: MatrixView<T>,
    /// How many keys are in use.
    pub keys: usize,
    /// The index of its first query among those of all heads.
    pub first_row: usize,
    /// Query `i` sees the keys before `i + causal_offset`.
    pub causal_offset: isize,
    pub scale: f32,
    pub mask: Option<AttentionMask<'a, T>>,
    pub dropout: Option<DropoutMask>,
}

impl<T> AttentionHead<'_, T> {
    /// How many of `keys` a query sees, from their first.
    #[inline(always)]
    pub fn seen(&self, query: usize, keys: &Range<usize>) -> usize {
        query.saturating_add_signed(self.causal_offset).saturating_sub(keys.start).min(keys.len())
    }

    /// The first query that sees a key.
    pub fn first_seeing(&self, key: usize) -> usize {
        (key + 1).saturating_add_signed(-self.causal_offset)
    }
}

pub(super) enum MaskValues<'a, T> {
    /// Whether each key is seen.
    Seen(&'a [u8]),
    /// What is added to each score.
    Added(&'a [T]),
}

pub(super) struct AttentionMask<'a, T> {
    pub values: MaskValues<'a, T>,
    pub row: usize,
    pub column: usize,
}

pub(super) struct DropoutMask {
    rate: f32,
    /// What the kept weights are multiplied by.
    gain: f32,
    seed: u64,
    /// The counter of the head's first block of random numbers, and how many blocks each query has.
    counter: u64,
    per_query: u64,
}

impl DropoutMask {
    pub fn new(rate: f64, key: &[u64], first_row: usize, keys: usize) -> Self {
        let (gain, per_query) = (if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 }, keys.div_ceil(4) as u64);
        let counter = key[1].wrapping_add(per_query.wrapping_mul(first_row as u64));
        Self { rate: rate as f32, gain: gain as f32, seed: key[0], counter, per_query }
    }

    /// What each weight of a row is multiplied by.
    #[inline(always)]
    pub fn factors<S: Simd>(&self, s: S, row: QueryRow) -> [f32; MAX_KEYS] {
        let mut all = [0.0f32; MAX_KEYS];
        let factors = &mut all[..row.seen.next_multiple_of(S::LANES)];
        let first = self.counter.wrapping_add(row.query as u64 * self.per_query + row.first_key as u64 / 4);
        draw(s, Distribution::Uniform, self.seed, first, bytemuck::cast_slice_mut(factors));
        for factors in factors.chunks_exact_mut(S::LANES) {
            s.store(factors, s.splat(self.rate).le(s.load(factors)).and(s.splat(self.gain)));
        }
        all
    }
}

/// A query, and the keys of a block that it sees.
#[derive(Clone, Copy)]
pub(super) struct QueryRow {
    pub query: usize,
    pub first_key: usize,
    pub seen: usize,
}

#[inline(always)]
pub(super) fn combine<X: Copy, T: Copy>(scores: &mut [X], mask: &[T], step: usize, score: impl Fn(X, T) -> X) {
    if step == 1 {
        scores.iter_mut().zip(mask).for_each(|(x, &mask)| *x = score(*x, mask));
    } else {
        scores.iter_mut().enumerate().for_each(|(at, x)| *x = score(*x, mask[at * step]));
    }
}

impl AttentionHead<'_> {
    /// Scales and masks the dot products, with -∞ to the end of the last vector. Gives the vectors and their maximum.
    #[inline(always)]
    fn scores<'x, S: Simd>(&self, s: S, row: QueryRow, dots: &'x mut [f32]) -> (&'x mut [f32], S::V) {
        let (mut scale, hidden) = (self.scale, s.splat(f32::NEG_INFINITY));
        if let Some(mask) = &self.mask {
            let (dots, start) = (&mut dots[..row.seen], row.query * mask.row + row.first_key * mask.column);
            match mask.values {
                MaskValues::Added(values) => combine(dots, &values[start..], mask.column, |x, bias| x * scale + bias),
                MaskValues::Seen(values) => {
                    combine(
                        dots,
                        &values[start..],
                        mask.column,
                        |x, seen| {
                            if seen != 0 { x * scale } else { f32::NEG_INFINITY }
                        },
                    )
                }
            }
            scale = 1.0;
        }
        let scores = &mut dots[..row.seen.next_multiple_of(S::LANES)];
        let (body, tail) = scores.split_at_mut(row.seen / S::LANES * S::LANES);
        // A NaN is passed over here, since it reaches every result through the sum.
        let mut largest = hidden;
        for vector in body.chunks_exact_mut(S::LANES) {
            let score = s.load(vector) * s.splat(scale);
            s.store(vector, score);
            largest = score.max(largest);
        }
        if !tail.is_empty() {
            let score = s.first(row.seen % S::LANES).select(s.load(tail) * s.splat(scale), hidden);
            s.store(tail, score);
            largest = score.max(largest);
        }
        (scores, largest)
    }

    /// Replaces the dot products by their scores, and gives the largest of those and `earlier`.
    #[inline(always)]
    pub fn score<S: Simd>(&self, s: S, row: QueryRow, dots: &mut [f32], earlier: f32) -> f32 {
        s.largest(self.scores(s, row, dots).1).max(earlier)
    }

    /// Replaces scores by `exp(score - shift)` after dropout, and gives their sum before it.
    #[inline(always)]
    pub fn exponentiate<S: Simd>(&self, s: S, row: QueryRow, scores: &mut [f32], shift: f32) -> f32 {
        let (scores, mut sum) = (&mut scores[..row.seen.next_multiple_of(S::LANES)], s.zero());
        for vector in scores.chunks_exact_mut(S::LANES) {
            let weight = math::exp(s, s.load(vector) - s.splat(shift));
            s.store(vector, weight);
            sum = sum + weight;
        }
        if let Some(dropout) = &self.dropout {
            multiply(scores, &dropout.factors(s, row));
        }
        s.sum(sum)
    }

    /// Replaces the dot products by the weights after dropout, and the gradient of those by that of the dot products.
    /// `row_dot` is the dot product of the query's result with its gradient.
    #[inline(always)]
    pub fn differentiate<S: Simd>(&self, s: S, row: QueryRow, [dots, d_scores]: [&mut [f32]; 2], statistics: [f32; 3]) {
        let [largest, inverse_sum, row_dot] = statistics;
        let (weights, _) = self.scores(s, row, dots);
        let d_scores = &mut d_scores[..weights.len()];
        let factors;
        let factors = match &self.dropout {
            Some(dropout) => {
                factors = dropout.factors(s, row);
                multiply(d_scores, &factors);
                &factors[..]
            }
            None => &[],
        };
        for (weights, d_scores) in weights.chunks_exact_mut(S::LANES).zip(d_scores.chunks_exact_mut(S::LANES)) {
            let weight = math::exp(s, s.load(weights) - s.splat(largest)) * s.splat(inverse_sum);
            s.store(weights, weight);
            s.store(d_scores, (s.load(d_scores) - s.splat(row_dot)) * s.splat(self.scale) * weight);
        }
        multiply(weights, factors);
    }
}

#[inline(always)]
fn multiply(row: &mut [f32], factors: &[f32]) {
    row.iter_mut().zip(factors).for_each(|(x, factor)| *x *= factor);
}
