//! Reduces contiguous rows of `f32` where they lie, for a map that computes nothing else.
//!
//! Each row is reduced to one vector. The vectors of several rows are then transposed, so that the last steps also work on
//! whole vectors, and give a result in each lane.

use sintered_ir::op::Reduction;

use super::totals::{Partial, Reducer};
use super::view::TileView;
use crate::partition::subranges;
use crate::simd::{Isa, MAX_LANES, Simd, Vector, math};

/// The most values that are reduced in `f32`, before they join a 64-bit total.
const PIECE: usize = 4096;
/// From this length on, the last steps are a small part of a row.
const LONG_ROW: usize = 512;

impl Reducer {
    /// Adds each row of `values` to its one total.
    ///
    /// # Safety
    /// Both views must be valid for `size`, the rows of the values must be contiguous `f32`, and no other thread may use
    /// the totals.
    pub unsafe fn add_contiguous_rows(&self, isa: Isa, values: TileView, size: [usize; 2], totals: TileView) {
        let is_one_row = totals.strides[0] == 0 && values.is_dense(size);
        let size @ [rows, columns] = if is_one_row { [1, size[0] * size[1]] } else { size };
        let has_many_short_rows = |lanes: usize| columns < LONG_ROW && rows >= lanes / 2;
        with_simd!(isa, |s| s.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            move || unsafe {
                match self.reduction {
                    _ if !has_many_short_rows(isa.lanes()) => self.add_each_row(s, values, size, totals),
                    Reduction::Sum | Reduction::Mean => {
                        self.add_squares(s, values, size, totals, 0.0, std::ops::Add::add)
                    }
                    Reduction::Max => self.add_squares(s, values, size, totals, f32::NEG_INFINITY, math::maximum),
                    Reduction::Min => self.add_squares(s, values, size, totals, f32::INFINITY, math::minimum),
                    Reduction::Prod | Reduction::Variance => self.add_each_row(s, values, size, totals),
                }
            }
        ));
    }

    #[inline(always)]
    unsafe fn add_each_row<S: Simd>(&self, s: S, values: TileView, [rows, columns]: [usize; 2], totals: TileView) {
        for row in 0..rows {
            for piece in subranges(0..columns, PIECE) {
                // SAFETY: the piece lies within a row, which has this total.
                unsafe {
                    let piece = std::slice::from_raw_parts(values.element(row, piece.start), piece.len());
                    let partial = self.reduce_along(s, piece);
                    self.merge_floats(totals.element(row, 0), 1, 1, |_| partial);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add_squares<S: Simd>(
        &self,
        s: S,
        values: TileView,
        [rows, columns]: [usize; 2],
        totals: TileView,
        identity: f32,
        combine: impl Fn(S::V, S::V) -> S::V,
    ) {
        let (identity, whole) = (s.splat(identity), columns - columns % S::LANES);
        let in_tail = s.first(columns - whole);
        for group in subranges(0..rows, S::LANES) {
            let mut square = [identity; MAX_LANES];
            // Past the last row, that one is read again and its results are dropped.
            let start = |lane: usize| values.element::<f32>((group.start + lane).min(rows - 1), 0);
            for (lane, vector) in square[..S::LANES].iter_mut().enumerate() {
                let (start, mut total) = (start(lane), identity);
                // SAFETY: each read lies within the row.
                unsafe {
                    if whole < columns {
                        total = in_tail.select(s.read_up_to(start.add(whole), columns - whole), identity);
                    }
                    for at in 0..whole / S::LANES {
                        total = combine(total, s.read(start.add(at * S::LANES)));
                    }
                }
                *vector = total;
            }
            s.transpose(&mut square);
            let mut half = S::LANES / 2;
            while half > 0 {
                for at in 0..half {
                    square[at] = combine(square[at], square[at + half]);
                }
                half /= 2;
            }
            let results = s.lanes(square[0]);
            let partial = |lane: usize| Partial::single(results[lane].into());
            // SAFETY: these are the totals of the group's rows.
            unsafe { self.merge_floats(totals.element(group.start, 0), totals.strides[0], group.len(), partial) };
        }
    }
}
