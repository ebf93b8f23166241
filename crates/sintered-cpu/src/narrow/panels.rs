//! Products of many rows of activations. A task widens one cache-sized block of weights at a time into the panels that
//! the `f32` micro-kernel reads, so no wide copy of the whole ever exists.

use std::ops::Range;

use super::arguments::{NarrowArguments, ResultRectangle};
use super::weights::{BLOCK, NarrowElement};
use crate::matmul::microkernel::{self, BlockProduct};
use crate::matmul::prefetch::PrefetchRegion;
use crate::matmul::view::{MatrixView, Panels, ResultView, tile_vectors};
use crate::partition::{AxisSplit, subranges};
use crate::scratch::ThreadScratch;
use crate::simd::{Isa, MAX_LANES, Simd};

/// The most columns of a task.
pub(super) const WIDTH: usize = 2 * BLOCK;
/// The most rows of a widened block, which then takes 288 KB of the second-level cache.
const DEPTH: usize = 9 * BLOCK;

/// Fills a rectangle of the result. Its columns start at a multiple of a block, and are at most [`WIDTH`].
pub(super) fn multiply<N: NarrowElement>(
    isa: Isa,
    call: &NarrowArguments<'_, N>,
    [rows, columns]: [Range<usize>; 2],
    out: &mut ResultRectangle<'_>,
) {
    let depth = AxisSplit::by_len(call.k, DEPTH, BLOCK).piece_len;
    let mut scratch = ThreadScratch::new::<f32>(DEPTH * WIDTH);
    let scratch = scratch.slice::<f32>(DEPTH * WIDTH);
    let target =
        ResultView::new(out.corner(&rows, &columns), call.n).biased(call.bias.map(|bias| &bias[columns.clone()]));
    let x = &call.x[rows.start * call.k..rows.end * call.k];
    for inner in subranges(0..call.k, depth) {
        let right = with_simd!(isa, |s| widen(s, call, [inner.clone(), columns.clone()], scratch));
        // A thread usually goes on to the next columns.
        let next = if inner.end < call.k { [inner.end, columns.start] } else { [0, columns.end] };
        let mut ahead = [weights_ahead(call, next, [depth, columns.len()])];
        let (left, target) =
            (MatrixView::row_major(x[inner.start..].as_ptr(), call.k), target.accumulating(inner.start > 0));
        let block = BlockProduct { m: rows.len(), k: inner.len(), n: columns.len(), left, right, target };
        // SAFETY: `x` was cut to these rows, the panels were just made at this size, and the rectangle is `out`'s.
        unsafe { microkernel::multiply(isa, &block, &mut ahead) };
    }
}

/// The memory of the block of the second factor that has this corner and size.
fn weights_ahead<N: NarrowElement>(
    call: &NarrowArguments<'_, N>,
    mut corner: [usize; 2],
    mut size: [usize; 2],
) -> PrefetchRegion {
    if call.transposed {
        corner.reverse();
        size.reverse();
    }
    let floats = |count: usize| (count * size_of::<N>()).div_ceil(size_of::<f32>());
    let start = call.weights.values.as_ptr().wrapping_add(corner[0] * call.weights.columns + corner[1]);
    PrefetchRegion::block(MatrixView::row_major(start.cast(), floats(call.weights.columns)), size[0], floats(size[1]))
}

/// Writes a block of the second factor to `to` as panels.
fn widen<S: Simd, N: NarrowElement>(
    s: S,
    call: &NarrowArguments<'_, N>,
    [inner, columns]: [Range<usize>; 2],
    to: &mut [f32],
) -> Panels {
    let (width, weights) = (S::LANES * tile_vectors::<S>(), call.weights);
    // Squares are written whole, so each panel has room for a whole number of them.
    let height = inner.len().next_multiple_of(S::LANES);
    let offset = |i: usize, j: usize| j / width * height * width + i * width + j % width;
    s.enter(
        #[inline(always)]
        || {
            if !call.transposed {
                for i in 0..inner.len() {
                    let row = weights.row(inner.start + i);
                    for j in (0..columns.len()).step_by(S::LANES) {
                        s.store(&mut to[offset(i, j)..], row.vector(s, columns.start + j));
                    }
                }
                return;
            }
            for j in (0..columns.len()).step_by(S::LANES) {
                let rows = weights.rows::<MAX_LANES>(columns.start + j, columns.end - 1);
                for i in (0..inner.len()).step_by(S::LANES) {
                    let mut square = [s.zero(); MAX_LANES];
                    for lane in 0..S::LANES {
                        square[lane] = rows[lane].vector(s, inner.start + i);
                    }
                    s.transpose(&mut square);
                    let to = &mut to[offset(i, j)..][..(S::LANES - 1) * width + S::LANES];
                    for lane in 0..S::LANES {
                        s.store(&mut to[lane * width..], square[lane]);
                    }
                }
            }
        },
    );
    Panels::packed(to.as_ptr(), height, width)
}
