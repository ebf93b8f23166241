//! Softmax and its gradients on one row.

use crate::simd::ragged::{fill_vectors, load, store, sum_vectors};
use crate::simd::{Simd, Vector, math};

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
    let sum = sum_vectors(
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
    let sum = sum_vectors(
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
    fill_vectors(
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
    let dot = sum_vectors(
        s,
        g.len(),
        #[inline(always)]
        |range| load(s, &g[range.clone()]) * load(s, &y[range]),
    );
    fill_vectors(
        s,
        out,
        #[inline(always)]
        |range| (load(s, &g[range.clone()]) - s.splat(dot)) * load(s, &y[range]),
    );
}

/// `g - eʸ · Σ g`.
#[inline(always)]
pub(super) fn log_softmax_grad<S: Simd>(s: S, g: &[f32], y: &[f32], out: &mut [f32]) {
    let sum = sum_vectors(
        s,
        g.len(),
        #[inline(always)]
        |range| load(s, &g[range]),
    );
    fill_vectors(
        s,
        out,
        #[inline(always)]
        |range| math::exp(s, load(s, &y[range.clone()])).neg_mul_add(s.splat(sum), load(s, &g[range])),
    );
}
