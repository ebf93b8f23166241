//! The micro-kernel: multiplies blocks that are in cache, one register tile at a time.
//!
//! A register tile is up to 6 rows by 2 or 4 vectors of the result. Its sums stay in registers for the whole depth of
//! the block. Each step along `k` loads one row of a panel, broadcasts one element from each row of the left factor,
//! and adds their outer product. This is the micro-kernel of BLIS (Van Zee and van de Geijn, 2015, "BLIS: A Framework
//! for Rapidly Instantiating BLAS Functionality").

#![expect(clippy::needless_range_loop, reason = "each tile shape would compile iterators of its own")]

use std::hint::black_box;

use super::prefetch::PrefetchRegion;
use super::view::{MatrixView, Panels, ResultView, TILE_ROWS, tile_vectors};
use crate::simd::{Isa, Multiplier, Simd, Splat};

/// About how many lines are fetched at a time. A whole tile's share at once fills the buffers that the panel streams
/// through, which costs a transformer 1% on a Zen 4.
const BURST: usize = 8;
/// A tile's depth is cut into stretches that are multiples of this.
const STRETCH: usize = 16;
/// The rows of a tile in a block that is one vector wide. Two FMA units with a latency of four need this many sums.
const NARROW_TILE_ROWS: usize = 8;

/// `target = left · right + addend`, for `m` by `k` and `k` by `n` factors.
#[derive(Clone, Copy)]
pub(crate) struct BlockProduct {
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub left: MatrixView,
    pub right: Panels,
    pub target: ResultView,
}

/// Multiplies, and meanwhile fetches a block's share of each of `ahead`.
///
/// # Safety
/// The views must be valid at the block's sizes, and nothing else may use the target.
pub(crate) unsafe fn multiply(isa: Isa, block: &BlockProduct, ahead: &mut [PrefetchRegion]) {
    // SAFETY: the caller's promise.
    with_simd!(isa, |s| unsafe { multiply_block(s, block, ahead) })
}

/// As [`multiply`], where each element is two `bf16`s and the products of both are summed.
///
/// # Safety
/// As for that.
pub(super) unsafe fn multiply_pairs(isa: Isa, block: &BlockProduct, ahead: &mut [PrefetchRegion]) {
    let dots = isa.bf16_dots().expect("factors are paired only where the processor multiplies pairs");
    // SAFETY: the caller's promise.
    unsafe { multiply_block(dots, block, ahead) }
}

/// The rows of the left factor stay in L1 while the panels of the right one stream past.
unsafe fn multiply_block<M: Multiplier>(multiplier: M, block: &BlockProduct, ahead: &mut [PrefetchRegion]) {
    let width = M::Set::LANES * tile_vectors::<M::Set>();
    let (whole, rest) = (block.n / width, block.n % width);
    let is_narrow = M::Set::TUNED && block.n <= M::Set::LANES;
    let tiles = block.m.div_ceil(if is_narrow { NARROW_TILE_ROWS } else { TILE_ROWS }) * block.n.div_ceil(width);
    // The prefetches are spread evenly over the tiles: a burst before each stretch of their depth.
    let lines = ahead.iter().map(PrefetchRegion::per_block).sum::<usize>();
    let stretch = (block.k * tiles * BURST).checked_div(lines).unwrap_or(block.k);
    let stretch = stretch.min(block.k).max(1).next_multiple_of(STRETCH);
    let fetches = if lines == 0 { 0 } else { tiles * block.k.div_ceil(stretch) };
    let mut active = 0;
    for (at, region) in ahead.iter_mut().enumerate() {
        if region.begin(fetches) {
            active = at + 1;
        }
    }
    let ahead = &mut ahead[..active];
    let mut done = 0;
    while done < block.m {
        // Fewer than four rows have too few sums to hide the latency of an FMA, so the last two tiles share theirs.
        let m = match block.m - done {
            remaining if !M::Set::TUNED && remaining < TILE_ROWS => 1,
            remaining @ (NARROW_TILE_ROWS | 12..) if is_narrow => remaining.min(NARROW_TILE_ROWS),
            remaining @ 7..=9 if M::Set::TUNED => remaining.div_ceil(2),
            remaining => remaining.min(TILE_ROWS),
        };
        let mut row = BlockProduct { m, left: block.left.at(done, 0), target: block.target.at(done, 0), ..*block };
        if whole > 0 {
            row.n = whole * width;
            // SAFETY: these are rows and columns of the block.
            unsafe { routine::<M>(m, tile_vectors::<M::Set>())(multiplier, &row, ahead, stretch) };
        }
        if rest > 0 {
            row.n = rest;
            row.right.data = block.right.data.wrapping_add(whole * block.right.panel);
            row.target = row.target.at(0, whole * width);
            // SAFETY: as above.
            unsafe { routine::<M>(m, rest.div_ceil(M::Set::LANES))(multiplier, &row, ahead, stretch) };
        }
        done += m;
    }
}

type TileRowFn<M> = unsafe fn(M, &BlockProduct, &mut [PrefetchRegion], usize);

/// The routine for a row of tiles of this shape.
#[inline(always)]
fn routine<M: Multiplier>(rows: usize, vectors: usize) -> TileRowFn<M> {
    const fn of_width<M: Multiplier, const V: usize>() -> [TileRowFn<M>; TILE_ROWS] {
        [
            tile_row::<M, 1, V>,
            tile_row::<M, 2, V>,
            tile_row::<M, 3, V>,
            tile_row::<M, 4, V>,
            tile_row::<M, 5, V>,
            tile_row::<M, 6, V>,
        ]
    }
    const fn tallest_or_one<M: Multiplier, const V: usize>() -> [TileRowFn<M>; TILE_ROWS] {
        let mut routines = [tile_row::<M, 1, V> as TileRowFn<M>; TILE_ROWS];
        routines[TILE_ROWS - 1] = tile_row::<M, TILE_ROWS, V>;
        routines
    }
    if const { M::Set::TUNED } && rows == NARROW_TILE_ROWS {
        return tile_row::<M, NARROW_TILE_ROWS, 1>;
    }
    let table: &[[TileRowFn<M>; TILE_ROWS]] = const {
        if !M::Set::TUNED {
            &[tallest_or_one::<M, 1>(), tallest_or_one::<M, 2>()]
        } else if tile_vectors::<M::Set>() == 2 {
            &[of_width::<M, 1>(), of_width::<M, 2>()]
        } else {
            &[of_width::<M, 1>(), of_width::<M, 2>(), of_width::<M, 3>(), of_width::<M, 4>()]
        }
    };
    table[vectors - 1][rows - 1]
}

/// A row of tiles of `R` rows and `V` vectors. Only the last vector of a tile may be partial. It fetches before each
/// `stretch` of a tile's depth.
unsafe fn tile_row<M: Multiplier, const R: usize, const V: usize>(
    multiplier: M,
    block: &BlockProduct,
    ahead: &mut [PrefetchRegion],
    stretch: usize,
) {
    multiplier.enter_multiplier(
        #[inline(always)]
        || {
            let rows = row_pointers::<R>(block);
            let (mut panel, mut column) = (block.right.data, 0);
            while column < block.n {
                let last = block.n - column - (V - 1) * M::Set::LANES;
                // SAFETY: the tile lies in the block, and panels are padded to whole vectors.
                unsafe {
                    store_tile(
                        multiplier.set(),
                        tile_sums::<M, R, V>(multiplier, block, rows, panel, ahead, stretch),
                        block.target.at(0, column),
                        last,
                    )
                };
                (panel, column) = (panel.wrapping_add(block.right.panel), column + V * M::Set::LANES);
            }
        },
    );
}

/// Where LLVM sees that the rows are evenly spaced, it finds each from the one before, in a chain of additions that is
/// as slow as the FMAs.
#[inline(always)]
fn row_pointers<const R: usize>(block: &BlockProduct) -> [*const f32; R] {
    black_box(std::array::from_fn(|i| block.left.at(i, 0).data))
}

#[inline(always)]
unsafe fn tile_sums<M: Multiplier, const R: usize, const V: usize>(
    multiplier: M,
    block: &BlockProduct,
    rows: [*const f32; R],
    mut panel: *const f32,
    ahead: &mut [PrefetchRegion],
    stretch: usize,
) -> [[<M::Set as Splat>::V; V]; R] {
    const UNROLL: usize = 4;
    let (mut sums, mut at, mut rest) = ([[multiplier.set().zero(); V]; R], 0usize, block.k);
    while rest > 0 {
        let mut steps = rest.min(stretch);
        rest -= steps;
        for ahead in &mut *ahead {
            ahead.fetch();
        }
        // SAFETY: the caller's rows have `k` elements, and its panel `k` rows of `V` vectors.
        unsafe {
            // The usual strides are constants here, which leaves almost no instructions but loads and FMAs.
            if const { R >= 4 && V == tile_vectors::<M::Set>() || R == NARROW_TILE_ROWS }
                && block.left.column == 1
                && block.right.row == V * M::Set::LANES
            {
                for _ in 0..steps / UNROLL {
                    for step in 0..UNROLL {
                        add_outer_product(
                            multiplier,
                            &mut sums,
                            rows,
                            at.wrapping_add(step),
                            panel.wrapping_add(step * V * M::Set::LANES),
                        );
                    }
                    (at, panel) = (at.wrapping_add(UNROLL), panel.wrapping_add(UNROLL * V * M::Set::LANES));
                }
                steps %= UNROLL;
            }
            for _ in 0..steps {
                add_outer_product(multiplier, &mut sums, rows, at, panel);
                (at, panel) = (at.wrapping_add(block.left.column), panel.wrapping_add(block.right.row));
            }
        }
    }
    sums
}

#[inline(always)]
unsafe fn add_outer_product<M: Multiplier, const R: usize, const V: usize>(
    multiplier: M,
    sums: &mut [[<M::Set as Splat>::V; V]; R],
    rows: [*const f32; R],
    at: usize,
    panel: *const f32,
) {
    let mut right = [multiplier.set().zero(); V];
    for j in 0..V {
        // SAFETY: the caller's panel has `V` vectors here.
        right[j] = unsafe { multiplier.set().read(panel.wrapping_add(j * M::Set::LANES)) };
    }
    for i in 0..R {
        // SAFETY: the caller's rows have this element.
        let left = multiplier.set().splat(unsafe { *rows[i].wrapping_add(at) });
        for j in 0..V {
            sums[i][j] = multiplier.multiply_add(left, right[j], sums[i][j]);
        }
    }
}

/// The addend comes last, so that a long sum is a sum of short ones.
#[inline(always)]
unsafe fn store_tile<S: Simd, const R: usize, const V: usize>(
    s: S,
    mut sums: [[S::V; V]; R],
    to: ResultView,
    last: usize,
) {
    // SAFETY: the caller's target has `R` rows, each of `V - 1` vectors and `last` elements.
    unsafe {
        if last < S::LANES {
            return store_ragged(s, &{ sums }, to, last);
        }
        if !to.addend.is_null() {
            for i in 0..R {
                for j in 0..V {
                    sums[i][j] = sums[i][j] + s.read(to.addend.add(i * to.addend_row + j * S::LANES));
                }
            }
        }
        for i in 0..R {
            for j in 0..V {
                s.write(to.data.add(i * to.row + j * S::LANES), sums[i][j]);
            }
        }
    }
}

#[inline(never)]
unsafe fn store_ragged<S: Simd, const V: usize>(s: S, sums: &[[S::V; V]], to: ResultView, last: usize) {
    s.enter(
        #[inline(always)]
        || {
            for (i, sums) in sums.iter().enumerate() {
                for (j, &(mut sum)) in sums.iter().enumerate() {
                    let (to, len) = (to.at(i, j * S::LANES), if j + 1 == V { last } else { S::LANES });
                    // SAFETY: these `len` elements lie in the caller's target.
                    unsafe {
                        if !to.addend.is_null() {
                            sum = sum + s.read_up_to(to.addend, len);
                        }
                        s.write_up_to(to.data, len, sum);
                    }
                }
            }
        },
    );
}
