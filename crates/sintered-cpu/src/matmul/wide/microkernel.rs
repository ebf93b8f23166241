//! The inner routines for 64-bit elements: a register tile, and dot products. They work as those for `f32` do.

#![expect(clippy::needless_range_loop, reason = "each tile shape would compile iterators of its own")]

use std::array::from_fn;
use std::hint::black_box;

use super::lanes::{Element, Lanes};
use crate::matmul::view::{MatrixView, ResultView, TILE_ROWS};

/// The rows of the tile for a result that has no more than these left.
const SHORT_TILE_ROWS: usize = 2;
/// How many rows of the larger factor [`dots`] reads at once.
pub(super) const STREAMS: usize = 4;

/// `target = left · right + addend` for one register tile. The rows of `right` are contiguous and padded to whole
/// vectors.
pub(super) struct Tile<T> {
    pub sizes: [usize; 3],
    pub left: MatrixView<T>,
    pub right: MatrixView<T>,
    pub target: ResultView<T>,
}

type TileFn<T, L> = unsafe fn(L, &Tile<T>);

/// # Safety
/// The views must be valid at the tile's sizes, which a register tile must hold, and nothing else may use the target.
pub(super) unsafe fn multiply<T: Element, L: Lanes<T>>(lanes: L, tile: &Tile<T>) {
    const fn of_width<T: Element, L: Lanes<T>, const V: usize>() -> [TileFn<T, L>; 2] {
        [multiply_tile::<T, L, SHORT_TILE_ROWS, V>, multiply_tile::<T, L, TILE_ROWS, V>]
    }
    let table: &[[TileFn<T, L>; 2]] = const {
        if L::TILE_VECTORS == 2 {
            &[of_width::<T, L, 1>(), of_width::<T, L, 2>()]
        } else {
            &[of_width::<T, L, 1>(), of_width::<T, L, 2>(), of_width::<T, L, 3>(), of_width::<T, L, 4>()]
        }
    };
    let [m, _, n] = tile.sizes;
    // SAFETY: the caller's promise.
    unsafe { table[n.div_ceil(L::COUNT) - 1][usize::from(m > SHORT_TILE_ROWS)](lanes, tile) }
}

unsafe fn multiply_tile<T: Element, L: Lanes<T>, const R: usize, const V: usize>(lanes: L, tile: &Tile<T>) {
    let &Tile { sizes: [m, k, n], left, right, target } = tile;
    // Past the last row, that one is read again and its sums are dropped.
    let rows: [*const T; R] = black_box(from_fn(|i| left.at(i.min(m - 1), 0).data));
    lanes.within(
        #[inline(always)]
        || {
            let mut sums = [[lanes.repeat(T::zeroed()); V]; R];
            // SAFETY: the caller's promise.
            unsafe {
                for p in 0..k {
                    let vectors = right.at(p, 0).data.cast::<[L::Vector; V]>().read_unaligned();
                    for i in 0..R {
                        let x = lanes.repeat(*rows[i].add(p * left.column));
                        for j in 0..V {
                            sums[i][j] = lanes.times_plus(x, vectors[j], sums[i][j]);
                        }
                    }
                }
                for i in 0..R {
                    if i < m {
                        for j in 0..V {
                            let len = if j + 1 < V { L::COUNT } else { n - j * L::COUNT };
                            store(lanes, sums[i][j], target.at(i, j * L::COUNT), len);
                        }
                    }
                }
            }
        },
    );
}

/// Stores the first `len` lanes, with their addends.
#[inline(always)]
unsafe fn store<T: Element, L: Lanes<T>>(lanes: L, mut sum: L::Vector, to: ResultView<T>, len: usize) {
    // SAFETY: the caller's target has `len` elements here.
    unsafe {
        if len < L::COUNT {
            return store_elements(&elements::<T, L>(sum)[..len], to);
        }
        if !to.addend.is_null() {
            sum = lanes.plus(sum, to.addend.cast::<L::Vector>().read_unaligned());
        }
        to.data.cast::<L::Vector>().write_unaligned(sum);
    }
}

/// # Safety
/// The target's first row must have as many elements as `sums`.
#[inline(always)]
pub(super) unsafe fn store_elements<T: Element>(sums: &[T], to: ResultView<T>) {
    for (j, &sum) in sums.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { *to.data.add(j) = if to.addend.is_null() { sum } else { sum.plus(*to.addend.add(j)) } };
    }
}

/// The lanes, followed by zeros.
#[inline(always)]
fn elements<T: Element, L: Lanes<T>>(vector: L::Vector) -> [T; 8] {
    const { assert!(L::COUNT <= 8) };
    let mut elements = [T::zeroed(); 8];
    // SAFETY: the array has room for a vector.
    unsafe { elements.as_mut_ptr().cast::<L::Vector>().write_unaligned(vector) };
    elements
}

/// The dot product of each of `rows` with `other`.
///
/// # Safety
/// Each must have `k` contiguous elements.
pub(super) unsafe fn dots<T: Element, L: Lanes<T>>(
    lanes: L,
    rows: [*const T; STREAMS],
    other: *const T,
    k: usize,
) -> [T; STREAMS] {
    lanes.within(
        #[inline(always)]
        || {
            let (mut sums, mut totals) = ([lanes.repeat(T::zeroed()); STREAMS], [T::zeroed(); STREAMS]);
            // SAFETY: the caller's promise.
            unsafe {
                for at in 0..k / L::COUNT {
                    let x = other.cast::<L::Vector>().add(at).read_unaligned();
                    for i in 0..STREAMS {
                        sums[i] = lanes.times_plus(rows[i].cast::<L::Vector>().add(at).read_unaligned(), x, sums[i]);
                    }
                }
                for i in 0..STREAMS {
                    let [a, b, c, d, e, f, g, h] = elements::<T, L>(sums[i]);
                    totals[i] = a.plus(e).plus(c.plus(g)).plus(b.plus(f).plus(d.plus(h)));
                    for p in k - k % L::COUNT..k {
                        totals[i] = totals[i].plus((*rows[i].add(p)).times(*other.add(p)));
                    }
                }
            }
            totals
        },
    )
}
