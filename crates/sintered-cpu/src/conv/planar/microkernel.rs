//! The sums over planes, for a few of one group's written channels at a time.

#![expect(clippy::needless_range_loop, reason = "each tile shape would compile iterators of its own")]

use std::array::from_fn;
use std::hint::black_box;

use crate::conv::addend::Addend;
use crate::matmul::view::{TILE_ROWS, tile_vectors};
use crate::simd::{Isa, Simd, Vector};

/// The most vectors across a register tile. Planes are a multiple of this many long.
pub(super) const MAX_TILE_VECTORS: usize = 4;

/// One tap of one source channel.
#[derive(Clone, Copy)]
pub(super) struct Term {
    /// Where it starts reading the group's source planes.
    pub source: usize,
    /// Where its weight for the group's first written channel is.
    pub weight: usize,
}

/// Some terms, for up to [`TILE_ROWS`] channels of the result.
#[derive(Clone, Copy)]
pub(super) struct PlaneBlock<'a> {
    pub terms: &'a [Term],
    pub channels: usize,
    /// The places of each plane that are summed.
    pub places: usize,
    pub source: *const f32,
    /// The first channel's plane and weights, and the distance to the next channel's.
    pub result: (*mut f32, usize),
    pub weights: (*mut f32, usize),
}

/// Calls `$tile` with the shape of the register tile for so many channels. A short tile has the registers to be wide.
macro_rules! with_tile_shape {
    ($set:ty, $channels:expr, $tile:ident $arguments:tt) => {
        match ($channels, const { tile_vectors::<$set>() == MAX_TILE_VECTORS }) {
            (1, _) => $tile::<$set, 1, MAX_TILE_VECTORS> $arguments,
            (2, _) => $tile::<$set, 2, MAX_TILE_VECTORS> $arguments,
            (3, true) => $tile::<$set, 3, MAX_TILE_VECTORS> $arguments,
            (4, true) => $tile::<$set, 4, MAX_TILE_VECTORS> $arguments,
            (5, true) => $tile::<$set, 5, MAX_TILE_VECTORS> $arguments,
            (_, true) => $tile::<$set, TILE_ROWS, MAX_TILE_VECTORS> $arguments,
            (3, false) => $tile::<$set, 3, 2> $arguments,
            (4, false) => $tile::<$set, 4, 2> $arguments,
            (5, false) => $tile::<$set, 5, 2> $arguments,
            (_, false) => $tile::<$set, TILE_ROWS, 2> $arguments,
        }
    };
}

/// `result[place] = addend + Σ weight · source[place]` over the terms, in each channel.
///
/// # Safety
/// The block's planes and weights and any bias must be valid, and nothing else may use the result's planes.
pub(super) unsafe fn convolve(isa: Isa, block: &PlaneBlock<'_>, addend: Addend) {
    unsafe fn on<S: Simd>(s: S, block: &PlaneBlock<'_>, addend: Addend) {
        // SAFETY: the caller's promise.
        unsafe { with_tile_shape!(S, block.channels, convolve_tiles(s, block, addend)) }
    }
    // SAFETY: the caller's promise.
    with_simd!(isa, |s| unsafe { on(s, block, addend) })
}

/// `weight += Σ result[place] · source[place]` over the places, for each term and channel.
///
/// # Safety
/// The block's planes and weights must be valid, and nothing else may use the weights.
pub(super) unsafe fn correlate(isa: Isa, block: &PlaneBlock<'_>) {
    unsafe fn on<S: Simd>(s: S, block: &PlaneBlock<'_>) {
        // SAFETY: the caller's promise.
        unsafe { with_tile_shape!(S, block.channels, correlate_tiles(s, block)) }
    }
    // SAFETY: the caller's promise.
    with_simd!(isa, |s| unsafe { on(s, block) })
}

/// A tile is `R` channels by `V` vectors of places.
unsafe fn convolve_tiles<S: Simd, const R: usize, const V: usize>(s: S, block: &PlaneBlock<'_>, addend: Addend) {
    let PlaneBlock { terms, places, source, result: (result, stride), .. } = *block;
    let weights: [*mut f32; R] = black_box(from_fn(|i| block.weights.0.wrapping_add(i * block.weights.1)));
    s.enter(
        #[inline(always)]
        // SAFETY: the caller's promise.
        || unsafe {
            for at in (0..places).step_by(V * S::LANES) {
                let mut sums = [[s.zero(); V]; R];
                for term in terms {
                    let mut xs = [s.zero(); V];
                    for j in 0..V {
                        xs[j] = s.read(source.add(at + term.source + j * S::LANES));
                    }
                    for i in 0..R {
                        let weight = s.splat(*weights[i].add(term.weight));
                        for j in 0..V {
                            sums[i][j] = weight.mul_add(xs[j], sums[i][j]);
                        }
                    }
                }
                for i in 0..R {
                    let bias = s.splat(if let Addend::Bias(bias) = addend { *bias.add(i) } else { 0.0 });
                    for j in 0..V {
                        let to = result.add(i * stride + at + j * S::LANES);
                        s.write(to, sums[i][j] + if let Addend::Earlier = addend { s.read(to) } else { bias });
                    }
                }
            }
        },
    );
}

/// A tile is `R` channels by `V` terms. Past the last term, that one is read again and its sums are dropped.
unsafe fn correlate_tiles<S: Simd, const R: usize, const V: usize>(s: S, block: &PlaneBlock<'_>) {
    let PlaneBlock { terms, places, source, weights: (weights, weight_stride), .. } = *block;
    let planes: [*mut f32; R] = black_box(from_fn(|i| block.result.0.wrapping_add(i * block.result.1)));
    s.enter(
        #[inline(always)]
        // SAFETY: the caller's promise.
        || unsafe {
            for terms in terms.chunks(V) {
                let sources: [*const f32; V] = from_fn(|j| source.add(terms[j.min(terms.len() - 1)].source));
                let mut sums = [[s.zero(); V]; R];
                for vector in 0..places / S::LANES {
                    let mut xs = [s.zero(); V];
                    for j in 0..V {
                        xs[j] = s.read(sources[j].add(vector * S::LANES));
                    }
                    for i in 0..R {
                        let g = s.read(planes[i].add(vector * S::LANES));
                        for j in 0..V {
                            sums[i][j] = g.mul_add(xs[j], sums[i][j]);
                        }
                    }
                }
                for j in 0..V {
                    if let Some(term) = terms.get(j) {
                        for i in 0..R {
                            *weights.add(term.weight + i * weight_stride) += s.sum(sums[i][j]);
                        }
                    }
                }
            }
        },
    );
}
