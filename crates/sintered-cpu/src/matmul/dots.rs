//! The micro-kernel for results too thin to fill a register tile: dot products, with vectors along the summed axis.

use super::view::{MatrixView, ResultView};
use crate::simd::{Isa, Simd, Vector, prefetch};

/// How many vectors of the larger factor are read at once.
const STREAMS: usize = 4;

/// `target = left · right + addend`, for `m` contiguous rows and `n` contiguous columns of `k` elements.
///
/// # Safety
/// The views must be valid at those sizes, and nothing else may use the target.
pub(crate) unsafe fn multiply(
    isa: Isa,
    [m, k, n]: [usize; 3],
    left: MatrixView,
    right: MatrixView,
    target: ResultView,
) {
    let (right, tall) = (right.transposed(), m >= n);
    let (long, short, many, few) = if tall { (left, right, m, n) } else { (right, left, n, m) };
    let store = |i: usize, j: usize, sum: f32| {
        let to = if tall { target.at(i, j) } else { target.at(j, i) };
        // SAFETY: the element lies in the target.
        unsafe { *to.data = if to.addend.is_null() { sum } else { sum + *to.addend } };
    };
    with_simd!(isa, |s| s.enter(
        #[inline(always)]
        || {
            // Each stream has a run of neighbouring vectors, which is one run of memory if they are short.
            let run = many.div_ceil(STREAMS);
            for first in 0..run {
                // Past the end, the last vector is read again and its sums are dropped.
                let streams = std::array::from_fn(|i| long.at((first + i * run).min(many - 1), 0).data);
                for other in (0..few).step_by(3) {
                    let (short, count) = (short.at(other, 0), (few - other).min(3));
                    // Later passes find their streams in cache, so each pass fetches two of the next ones to keep memory
                    // busy.
                    let next = [0, 1].map(|i| long.at(first + 1 + (other / 3 * 2 + i) % STREAMS * run, 0).data);
                    // SAFETY: these are rows and columns of the factors.
                    let sums = unsafe {
                        match count {
                            1 => dots::<_, 1>(s, k, streams, short, next),
                            2 => dots::<_, 2>(s, k, streams, short, next),
                            _ => dots::<_, 3>(s, k, streams, short, next),
                        }
                    };
                    for (j, sums) in sums[..count].iter().enumerate() {
                        for (stream, &sum) in sums.iter().enumerate() {
                            if first + stream * run < many {
                                store(first + stream * run, other + j, sum);
                            }
                        }
                    }
                }
            }
        }
    ));
}

/// As [`multiply`], for a product that is just one dot product. Its terms are dealt to several sums, which hides the
/// latency of each.
///
/// # Safety
/// As for that.
pub(super) unsafe fn multiply_vectors(isa: Isa, k: usize, [a, b]: [*const f32; 2], target: ResultView) {
    #[inline(always)]
    unsafe fn dot<S: Simd>(s: S, k: usize, a: *const f32, b: *const f32) -> f32 {
        let (mut sums, whole) = ([s.zero(); STREAMS], k - k % (STREAMS * S::LANES));
        // SAFETY: both vectors have `k` elements.
        unsafe {
            for first in (0..whole).step_by(STREAMS * S::LANES) {
                for (i, sum) in sums.iter_mut().enumerate() {
                    *sum = s.read(a.add(first + i * S::LANES)).mul_add(s.read(b.add(first + i * S::LANES)), *sum);
                }
            }
            for at in (whole..k).step_by(S::LANES) {
                sums[0] = s.read_up_to(a.add(at), k - at).mul_add(s.read_up_to(b.add(at), k - at), sums[0]);
            }
        }
        s.sum((sums[0] + sums[1]) + (sums[2] + sums[3]))
    }
    let sum = with_simd!(isa, |s| s.enter(
        #[inline(always)]
        // SAFETY: the caller's promise.
        || unsafe { dot(s, k, a, b) }
    ));
    // SAFETY: the target has one element.
    unsafe { *target.data = if target.addend.is_null() { sum } else { sum + *target.addend } };
}

#[inline(always)]
unsafe fn dots<S: Simd, const N: usize>(
    s: S,
    k: usize,
    long: [*const f32; STREAMS],
    short: MatrixView,
    next: [*const f32; 2],
) -> [[f32; STREAMS]; 3] {
    let mut sums = [[s.zero(); STREAMS]; N];
    let whole = k - k % S::LANES;
    // SAFETY: each of the caller's vectors has `k` elements.
    unsafe {
        for at in 0..k / S::LANES {
            for next in next {
                prefetch(next.wrapping_add(at * S::LANES));
            }
            step(s, &mut sums, long, short, at * S::LANES, S::LANES);
        }
        if whole < k {
            step(s, &mut sums, long, short, whole, k - whole);
        }
    }
    let mut totals = [[0.0; STREAMS]; 3];
    for j in 0..N {
        for i in 0..STREAMS {
            totals[j][i] = s.sum(sums[j][i]);
        }
    }
    totals
}

#[inline(always)]
unsafe fn step<S: Simd, const N: usize>(
    s: S,
    sums: &mut [[S::V; STREAMS]; N],
    long: [*const f32; STREAMS],
    short: MatrixView,
    at: usize,
    len: usize,
) {
    let mut others = [s.zero(); N];
    for (j, other) in others.iter_mut().enumerate() {
        // SAFETY: the caller's vectors have `len` elements from `at`.
        *other = unsafe { s.read_up_to(short.at(j, 0).data.add(at), len) };
    }
    for i in 0..STREAMS {
        // SAFETY: as above.
        let x = unsafe { s.read_up_to(long[i].add(at), len) };
        for j in 0..N {
            sums[j][i] = x.mul_add(others[j], sums[j][i]);
        }
    }
}
