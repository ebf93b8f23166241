//! A register tile as in [`crate::matmul::microkernel`], whose depth is a list of runs and whose rows lie anywhere.

#![expect(clippy::needless_range_loop, reason = "each tile shape would compile iterators of its own")]

use crate::conv::addend::Addend;
use crate::matmul::view::{TILE_ROWS, tile_vectors, tile_width};
use crate::partition::AxisSplit;
use crate::simd::{Isa, Simd, Vector};

/// The rows of a tile that is less than the full width.
pub(super) const MAX_ROWS: usize = 8;

/// The rows of a tile with so many columns.
pub(super) fn tile_rows(isa: Isa, columns: usize) -> usize {
    if columns + isa.lanes() > tile_width(isa) { TILE_ROWS } else { MAX_ROWS }
}

/// Cuts a group's written channels into the columns of tiles.
pub(super) fn tile_columns(isa: Isa, channels: usize) -> AxisSplit {
    AxisSplit::by_len(channels, tile_width(isa), isa.lanes())
}

/// Some steps along the summed axis, over which each row of the left factor advances evenly.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub left: [*const f32; MAX_ROWS],
    /// A row of the right factor for each step, padded to whole vectors.
    pub right: *const f32,
    pub steps: usize,
}

pub(super) struct Tile<'a> {
    pub runs: &'a [Run],
    /// Where in each run's rows of the left factor to start, and how far a step moves along them.
    pub left_start: usize,
    pub left_step: usize,
    pub right_step: usize,
    pub columns: usize,
    /// Where each row of the result goes. Null drops it.
    pub targets: [*mut f32; MAX_ROWS],
    pub addend: Addend,
}

/// # Safety
/// The first [`tile_rows`] rows of each run and of the targets must be valid, and so must any bias. Nothing else may use
/// the targets.
pub(super) unsafe fn multiply(isa: Isa, tile: &Tile<'_>) {
    unsafe fn on<S: Simd>(s: S, tile: &Tile<'_>) {
        // SAFETY: the caller's promise.
        unsafe {
            match tile.columns.div_ceil(S::LANES) {
                1 => multiply_tile::<S, MAX_ROWS, 1>(s, tile),
                _ if const { tile_vectors::<S>() == 2 } => multiply_tile::<S, TILE_ROWS, 2>(s, tile),
                2 => multiply_tile::<S, MAX_ROWS, 2>(s, tile),
                3 => multiply_tile::<S, MAX_ROWS, 3>(s, tile),
                _ => multiply_tile::<S, TILE_ROWS, 4>(s, tile),
            }
        }
    }
    // SAFETY: the caller's promise.
    with_simd!(isa, |s| unsafe { on(s, tile) })
}

unsafe fn multiply_tile<S: Simd, const R: usize, const V: usize>(s: S, tile: &Tile<'_>) {
    s.enter(
        #[inline(always)]
        // SAFETY: the caller's promise.
        || unsafe {
            let mut sums = [[s.zero(); V]; R];
            for &Run { left, mut right, steps } in tile.runs {
                let mut at = tile.left_start;
                for _ in 0..steps {
                    let mut vectors = [s.zero(); V];
                    for j in 0..V {
                        vectors[j] = s.read(right.add(j * S::LANES));
                    }
                    for i in 0..R {
                        let x = s.splat(*left[i].add(at));
                        for j in 0..V {
                            sums[i][j] = x.mul_add(vectors[j], sums[i][j]);
                        }
                    }
                    (at, right) = (at + tile.left_step, right.wrapping_add(tile.right_step));
                }
            }
            if tile.columns == V * S::LANES {
                store(s, &sums, tile, S::LANES);
            } else {
                store(s, &{ sums }, tile, tile.columns - (V - 1) * S::LANES);
            }
        },
    );
}

/// The last vector of each row has `last` columns.
#[inline(always)]
unsafe fn store<S: Simd, const R: usize, const V: usize>(s: S, sums: &[[S::V; V]; R], tile: &Tile<'_>, last: usize) {
    let (targets, addend) = (tile.targets, tile.addend);
    for i in 0..R {
        let from = match addend {
            _ if targets[i].is_null() => continue,
            Addend::Nothing => std::ptr::null(),
            Addend::Bias(bias) => bias,
            Addend::Earlier => targets[i],
        };
        for j in 0..V {
            let (at, len) = (j * S::LANES, if j + 1 < V { S::LANES } else { last });
            // SAFETY: the caller's targets and bias have the tile's columns.
            unsafe {
                let sum = if from.is_null() { sums[i][j] } else { sums[i][j] + s.read_up_to(from.add(at), len) };
                s.write_up_to(targets[i].add(at), len, sum);
            }
        }
    }
}
