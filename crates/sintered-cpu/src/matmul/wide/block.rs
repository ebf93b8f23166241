//! Multiplies one block of 64-bit elements, which stays in cache, by the method that suits its shape and strides.

use std::array::from_fn;

use super::lanes::{Element, Lanes};
use super::microkernel::{self, STREAMS, Tile, store_elements};
use crate::matmul::view::{MatrixView, ResultView, TILE_ROWS};
use crate::partition::subranges;
use crate::scratch::ThreadScratch;
use crate::simd::Isa;

/// A packed block of the right factor is at most this deep and this wide, which takes 256 KB of the L2 cache.
pub(crate) const BLOCK_DEPTH: usize = 256;
pub(crate) const BLOCK_COLUMNS: usize = 128;
/// The most terms of a dot product in one block.
pub(super) const DOT_DEPTH: usize = 4 * BLOCK_DEPTH;
/// A result of up to this many rows or columns is found by dot products, if the strides suit them.
const THIN: usize = 3;
/// The elements of scratch memory for any block: its panels, and a copy of a tile's rows.
pub(super) const SCRATCH_LEN: usize = BLOCK_DEPTH * (BLOCK_COLUMNS + TILE_ROWS);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// One element at a time, for a matrix or for sums so small that setting up anything else would take longer.
    Scalars,
    /// Register tiles, from packed panels.
    PackedTiles,
    /// Register tiles, straight from the right factor's contiguous rows. Only a ragged last panel is packed.
    TilesInPlace,
    /// Dot products of the left factor's contiguous rows with copies of a few columns.
    DotsByRows,
    /// Dot products of the right factor's contiguous columns with copies of a few rows.
    DotsByColumns,
}

impl Method {
    /// From the sizes, the left factor's stride along `k`, and the right factor's strides along `k` and `n`.
    pub fn choose([m, k, n]: [usize; 3], left_step: usize, [right_step, right_column]: [usize; 2]) -> Self {
        let has_long_sums = k >= 16;
        // Packing gains nothing if few rows read a block, or if it is nearly contiguous already.
        let is_packing_wasted = m <= 2 * TILE_ROWS || right_step <= BLOCK_COLUMNS / 2;
        // Transposing a block costs about as much as multiplying it by this many rows.
        let is_transposing_wasted = m <= 4 * TILE_ROWS && k >= 8 * m && right_column != 1;
        let is_short_dots = n == 1 && !has_long_sums;
        if ((m * n).saturating_mul(k) <= 64 || is_short_dots) && k > 0 {
            Self::Scalars
        } else if n <= THIN && n <= m && left_step == 1 && has_long_sums {
            Self::DotsByRows
        } else if (m <= THIN || is_transposing_wasted) && right_step == 1 && has_long_sums {
            Self::DotsByColumns
        } else if right_column == 1 && is_packing_wasted {
            Self::TilesInPlace
        } else {
            Self::PackedTiles
        }
    }
}

/// `target = left · right + addend`, for `sizes` of `[m, k, n]`.
#[derive(Clone, Copy)]
pub(crate) struct Block<T> {
    pub sizes: [usize; 3],
    pub left: MatrixView<T>,
    pub right: MatrixView<T>,
    pub target: ResultView<T>,
}

impl<T: Element> Block<T> {
    /// # Safety
    /// The views must be valid at the block's sizes and have the strides that the method was chosen for. Nothing else may
    /// use the target.
    pub(super) unsafe fn multiply(self, lanes: impl Lanes<T>, method: Method, scratch: &mut [T]) {
        // SAFETY: the caller's promise.
        unsafe {
            match method {
                Method::Scalars => by_scalars(self),
                Method::PackedTiles | Method::TilesInPlace => by_tiles(lanes, method, self, scratch),
                Method::DotsByRows | Method::DotsByColumns => by_dots(lanes, method, self, scratch),
            }
        }
    }
}

/// Multiplies blocks of `f64` for another kernel, on one thread.
pub(crate) struct BlockMultiplier {
    isa: Isa,
    scratch: ThreadScratch,
}

impl BlockMultiplier {
    pub fn new(isa: Isa) -> Self {
        Self { isa, scratch: ThreadScratch::new::<f64>(SCRATCH_LEN) }
    }

    /// Panics if the block is too deep or too wide.
    ///
    /// # Safety
    /// The views must be valid at the block's sizes, and nothing else may use the target.
    pub unsafe fn multiply(&mut self, block: Block<f64>) {
        let method = Method::choose(block.sizes, block.left.column, [block.right.row, block.right.column]);
        // SAFETY: the caller's promise.
        with_f64_lanes!(self.isa, |lanes| unsafe { block.multiply(lanes, method, self.scratch.slice(SCRATCH_LEN)) })
    }
}

/// # Safety
/// As for [`Block::multiply`].
unsafe fn by_tiles<T: Element, L: Lanes<T>>(
    lanes: L,
    method: Method,
    Block { sizes: [m, k, n], left, right, target }: Block<T>,
    scratch: &mut [T],
) {
    let (copied_rows, panels) = scratch.split_at_mut(TILE_ROWS * k);
    let in_place = match method {
        Method::TilesInPlace if n.is_multiple_of(L::COUNT) => n,
        Method::TilesInPlace => n - n % L::TILE_WIDTH,
        _ => 0,
    };
    let panel_start = |column: usize| (column - in_place) * k;
    // SAFETY: each copy and each tile is cut to the block.
    unsafe {
        for column in (in_place..n).step_by(L::TILE_WIDTH) {
            let (panel, len) = (&mut panels[panel_start(column)..], L::TILE_WIDTH.min(n - column));
            copy(lanes, right.at(0, column), [k, len], panel, L::TILE_WIDTH);
        }
        for rows in subranges(0..m, TILE_ROWS) {
            let mut left = left.at(rows.start, 0);
            // Columns that lie far apart would evict each other from the L1 cache between two panels.
            if left.column > 1 && n > 2 * L::TILE_WIDTH {
                copy(lanes, left.transposed(), [k, rows.len()], copied_rows, TILE_ROWS);
                left = MatrixView::row_major(copied_rows.as_ptr(), TILE_ROWS).transposed();
            }
            for columns in subranges(0..n, L::TILE_WIDTH) {
                let right = match columns.start < in_place {
                    true => right.at(0, columns.start),
                    false => MatrixView::row_major(panels[panel_start(columns.start)..].as_ptr(), L::TILE_WIDTH),
                };
                let (sizes, target) = ([rows.len(), k, columns.len()], target.at(rows.start, columns.start));
                microkernel::multiply(lanes, &Tile { sizes, left, right, target });
            }
        }
    }
}

/// # Safety
/// As for [`Block::multiply`].
unsafe fn by_dots<T: Element, L: Lanes<T>>(
    lanes: L,
    method: Method,
    Block { sizes: [m, k, n], left, right, target }: Block<T>,
    scratch: &mut [T],
) {
    let is_by_rows = method == Method::DotsByRows;
    let right = right.transposed();
    let (long, mut short, many, few) = if is_by_rows { (left, right, m, n) } else { (right, left, n, m) };
    // SAFETY: these are rows and columns of the block, and the long factor's are contiguous.
    unsafe {
        if short.column != 1 {
            copy(lanes, short, [few, k], scratch, k);
            short = MatrixView::row_major(scratch.as_ptr(), k);
        }
        for streams in subranges(0..many, STREAMS) {
            let rows = from_fn(|i| long.at((streams.start + i).min(many - 1), 0).data);
            for j in 0..few {
                let sums = microkernel::dots(lanes, rows, short.at(j, 0).data, k);
                for (i, sum) in streams.clone().zip(sums) {
                    store_elements(&[sum], if is_by_rows { target.at(i, j) } else { target.at(j, i) });
                }
            }
        }
    }
}

/// Copies a block into rows of `stride`. The rest of each row keeps what it held, whose products are dropped.
///
/// # Safety
/// `from` must be valid at this size.
unsafe fn copy<T: Element, L: Lanes<T>>(
    lanes: L,
    from: MatrixView<T>,
    [rows, columns]: [usize; 2],
    to: &mut [T],
    stride: usize,
) {
    /// The columns of a transposed block that are read side by side.
    const STRIP: usize = 4;

    assert!(columns <= stride && rows * stride <= to.len());
    let to = to.as_mut_ptr();
    // SAFETY: the caller's promise, and the room in `to` has just been checked.
    lanes.within(
        #[inline(always)]
        || unsafe {
            let mut done = 0;
            if from.column == 1 && columns == L::TILE_WIDTH {
                (0..rows).for_each(|i| to.add(i * stride).copy_from_nonoverlapping(from.at(i, 0).data, L::TILE_WIDTH));
                return;
            }
            if from.column == 1 && columns == TILE_ROWS {
                (0..rows).for_each(|i| to.add(i * stride).copy_from_nonoverlapping(from.at(i, 0).data, TILE_ROWS));
                return;
            }
            while done + STRIP <= columns {
                for i in 0..rows {
                    to.add(i * stride + done).cast::<[T; STRIP]>().write(from_fn(|j| *from.at(i, done + j).data));
                }
                done += STRIP;
            }
            for j in done..columns {
                (0..rows).for_each(|i| *to.add(i * stride + j) = *from.at(i, j).data);
            }
        },
    );
}

/// # Safety
/// As for [`Block::multiply`].
unsafe fn by_scalars<T: Element>(Block { sizes: [m, k, n], left, right, target }: Block<T>) {
    for i in 0..m {
        for j in 0..n {
            // SAFETY: the caller's promise.
            unsafe {
                let term = |p: usize| (*left.at(i, p).data).times(*right.at(p, j).data);
                store_elements(&[(1..k).fold(term(0), |sum, p| sum.plus(term(p)))], target.at(i, j));
            }
        }
    }
}
