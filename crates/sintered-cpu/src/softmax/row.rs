//! Softmax and its gradients on one row.

use std::ops::Range;

use crate::simd::ragged::{load, store};
use crate::simd::{Simd, Vector, math};

/// Elements that are summed in `f32` lanes before their sum joins an `f64` total.
const BLOCK: usize = 1024;

/// The sum of `term` over the vectors of a row. It is given their ranges, and lanes beyond a range do not count.
#[inline(always)]
pub(crate) fn total<S: Simd>(s: S, len: usize, mut term: impl FnMut(Range<usize>) -> S::V) -> f32 {
    let (mut at, mut sum, mut earlier) = (0, s.zero(), 0.0);
    while at + S::LANES <= len {
        sum = sum + term(at..at + S::LANES);
        at += S::LANES;
        if at % BLOCK == 0 {
            (earlier, sum) = (earlier + f64::from(s.sum(sum)), s.zero());
        }
    }
    if at < len {
        sum = sum + term(at..len).and(s.first(len - at));
    }
    s.sum(sum) + earlier as f32
}

/// Sets each vector of `out` to what `value` gives for its range.
#[inline(always)]
pub(crate) fn fill<S: Simd>(s: S, out: &mut [f32], value: impl Fn(Range<usize>) -> S::V) {
    let whole = out.len() / S::LANES * S::LANES;
    let (body, tail) = out.split_at_mut(whole);
    for (index, out) in body.chunks_exact_mut(S::LANES).enumerate() {
        s.store(out, value(index * S::LANES..(index + 1) * S::LANES));
    }
    if !tail.is_empty() {
        s.store_partial(tail, value(whole..whole + tail.len()));
    }
}

/// The largest element. A NaN is passed over, since it reaches every result through the sum.
#[inline(always)]
fn largest<S: Simd>(s: S, x: &[f32]) -> f32 {
    let mut best = s.splat(f32::NEG_INFINITY);
    if x.len() < S::LANES {
        best = s.first(x.len()).select(s.load_partial(x), best).max(best);
    } else {
        let mut other = s.load(&x[x.len() - S::LANES..]).max(best);
        for vector in x.chunks_exact(S::LANES) {
            // Two chains, to hide the latency.
            (best, other) = (other, s.load(vector).max(best));
        }
        best = best.max(other);
    }
    s.largest(best)
}

/// The largest element, and the logarithm of the sum of `exp(x - largest)`.
#[inline(always)]
pub(super) fn statistics<S: Simd>(s: S, x: &[f32]) -> [f32; 2] {
    let largest = largest(s, x);
    let sum = total(
        s,
        x.len(),
        #[inline(always)]
        |range| math::exp(s, load(s, &x[range]) - s.splat(largest)),
    );
    [largest, s.lanes(math::log(s, s.splat(sum)))[0]]
}

#[inline(always)]
pub(super) fn softmax<S: Simd>(s: S, x: &[f32], out: &mut [f32]) {
    let (largest, whole) = (s.splat(largest(s, x)), x.len() / S::LANES * S::LANES);
    // A ragged tail stays in a register: reading back what was stored in pieces would stall.
    let mut tail = s.zero();
    let sum = total(
        s,
        x.len(),
        #[inline(always)]
        |range| {
            tail = math::exp(s, load(s, &x[range.clone()]) - largest);
            if range.len() == S::LANES {
                s.store(&mut out[range], tail);
            }
            tail
        },
    );
    let scale = s.splat(sum.recip());
    for vector in out.chunks_exact_mut(S::LANES) {
        s.store(vector, s.load(vector) * scale);
    }
    store(s, &mut out[whole..], tail * scale);
}

#[inline(always)]
pub(super) fn log_softmax<S: Simd>(s: S, x: &[f32], out: &mut [f32]) {
    let [largest, log_sum] = statistics(s, x);
    fill(
        s,
        out,
        #[inline(always)]
        |range| load(s, &x[range]) - s.splat(largest) - s.splat(log_sum),
    );
}

/// `scale · softmax(x)`, from the [`statistics`] of `x`. If `x` is not given, `out` holds it.
#[inline(always)]
pub(super) fn scaled_softmax<S: Simd>(
    s: S,
    x: Option<&[f32]>,
    [largest, log_sum]: [f32; 2],
    scale: f32,
    out: &mut [f32],
) {
    for (at, out) in (0..).step_by(S::LANES).zip(out.chunks_mut(S::LANES)) {
        let x = load(s, x.map_or(&*out, |x| &x[at..]));
        store(s, out, math::exp(s, x - s.splat(largest) - s.splat(log_sum)) * s.splat(scale));
    }
}

/// `y · (g - Σ g·y)`.
#[inline(always)]
pub(super) fn softmax_grad<S: Simd>(s: S, g: &[f32], y: &[f32], out: &mut [f32]) {
    let dot = total(
        s,
        g.len(),
        #[inline(always)]
        |range| load(s, &g[range.clone()]) * load(s, &y[range]),
    );
    fill(
        s,
        out,
        #[inline(always)]
        |range| (load(s, &g[range.clone()]) - s.splat(dot)) * load(s, &y[range]),
    );
}

/// `g - eʸ · Σ g`.
#[inline(always)]
pub(super) fn log_softmax_grad<S: Simd>(s: S, g: &[f32], y: &[f32], out: &mut [f32]) {
    let sum = total(
        s,
        g.len(),
        #[inline(always)]
        |range| load(s, &g[range]),
    );
    fill(
        s,
        out,
        #[inline(always)]
        |range| math::exp(s, load(s, &y[range.clone()])).neg_mul_add(s.splat(sum), load(s, &g[range])),
    );
}
