//! Loads and stores for slices that may be shorter than a vector, at full speed where they are not.

use super::Simd;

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
