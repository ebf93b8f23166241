//! Loads, stores and loops over slices that need not be whole vectors, at full speed where they are.

use std::ops::Range;

use super::vector::{Simd, Vector};

/// The first `LANES` elements, with zeros for those that `from` lacks.
#[inline(always)]
pub(crate) fn load<S: Simd>(s: S, from: &[f32]) -> S::V {
    if from.len() >= S::LANES { s.load(from) } else { s.load_partial(from) }
}

/// Writes as many lanes as `to` has room for.
#[inline(always)]
pub(crate) fn store<S: Simd>(s: S, to: &mut [f32], v: S::V) {
    if to.len() >= S::LANES { s.store(to, v) } else { s.store_partial(to, v) }
}

/// Elements that are summed in `f32` lanes before their sum joins an `f64` total.
const BLOCK: usize = 1024;

/// The sum of `term` over the vectors of a row. It is given their ranges, and lanes beyond a range do not count.
#[inline(always)]
pub(crate) fn sum_vectors<S: Simd>(s: S, len: usize, mut term: impl FnMut(Range<usize>) -> S::V) -> f32 {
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
pub(crate) fn fill_vectors<S: Simd>(s: S, out: &mut [f32], value: impl Fn(Range<usize>) -> S::V) {
    let whole = out.len() / S::LANES * S::LANES;
    let (body, tail) = out.split_at_mut(whole);
    for (index, out) in body.chunks_exact_mut(S::LANES).enumerate() {
        s.store(out, value(index * S::LANES..(index + 1) * S::LANES));
    }
    if !tail.is_empty() {
        s.store_partial(tail, value(whole..whole + tail.len()));
    }
}
