//! Runs several short rows as one long one, where each operand either carries on from row to row, or is the same in every
//! row. That is the usual case for channels-last images:
//!
//! ```text
//! x [pixels, 24] · scale [24]      =>      x [pixels / 16, 384] · scale, repeated 16 times [384]
//! ```
//!
//! The vectors are then full, and the routine steps its pointers on less often.

use smallvec::SmallVec;

use super::key::OperandRole;
use super::routine::RowPointer;
use super::{JitKernel, SUMMED};
use crate::map::call::{MapCall, MapTile};
use crate::map::copy::copy;
use crate::map::feeder::period;
use crate::map::interpreter::STRIP;
use crate::map::loops::LoopNest;
use crate::map::totals::Reductions;
use crate::map::view::TileView;
use crate::scratch::ThreadScratch;
use crate::simd::MAX_LANES;

/// A joined row has at least this many elements. It has up to twice as many if that makes whole strips.
const JOINED_LEN: usize = 256;
/// A tile has at least this many joined rows, which repay repeating the operands.
const LEAST_LINES: usize = 4;

/// How many rows are joined, in a tile that has enough. It is 1 if they cannot be.
pub(super) fn rows_to_join(streams: &[(usize, OperandRole)], loops: &LoopNest, has_sums: bool) -> usize {
    let columns = loops.columns().size.max(1);
    let can_join = |&(operand, _): &(usize, OperandRole)| {
        let [down, across] = loops.tile_strides(operand);
        across <= 1 && (down == 0 || down == columns * across)
    };
    // Longer rows of sums may be cut for the threads, and their terms must be grouped alike whether they are or not.
    let longest = if has_sums { STRIP } else { JOINED_LEN / 2 };
    if columns > longest || !streams.iter().all(can_join) {
        return 1;
    }
    let (fewest, whole_strips) = (JOINED_LEN.div_ceil(columns), period(columns));
    let rounded = fewest.next_multiple_of(whole_strips);
    if rounded * columns <= 2 * JOINED_LEN { rounded } else { fewest }
}

impl JitKernel {
    /// How many rows of this tile are joined.
    #[inline]
    pub(super) fn joined_rows_of(&self, loops: &LoopNest, tile: &MapTile) -> usize {
        let has_whole_rows = tile.columns.len() == loops.columns().size;
        if has_whole_rows { self.joined_rows.min(tile.rows.len() / LEAST_LINES) } else { 1 }
    }

    /// # Safety
    /// As for [`JitKernel::run_tile`], and some of the tile's rows must be joined.
    pub(super) unsafe fn run_joined_rows(
        &self,
        loops: &LoopNest,
        reductions: &Reductions,
        call: &MapCall<'_>,
        tile: MapTile,
    ) {
        let (joined, columns) = (self.joined_rows_of(loops, &tile), loops.columns().size);
        let MapTile { slot, outer, mut rows, .. } = tile;
        let room = ((joined * columns).max(SUMMED[0]) + MAX_LANES).next_multiple_of(MAX_LANES);
        let floats = (reductions.len() + self.operands.len()) * room + self.routine.scratch;
        let mut local = ThreadScratch::new::<f32>(floats);
        let (sums, scratch) = local.slice::<f32>(floats).split_at_mut(reductions.len() * room);
        let (repeats, scratch) = scratch.split_at_mut(self.operands.len() * room);

        let mut views = SmallVec::<[TileView; 40]>::new();
        for (operand, repeats) in self.operands.iter().zip(repeats.chunks_exact_mut(room)) {
            let mut view = operand.view(loops, call, outer, [rows.start, 0]);
            if view.strides == [0, 1] {
                let start = repeats.as_mut_ptr().cast();
                // SAFETY: the row lies in the tile, and the buffer has room for the joined rows of any dtype that is used.
                unsafe { copy(self.isa, view, TileView { start, strides: [columns, 1], ..view }, [joined, columns]) };
                view.start = start;
            }
            views.push(view);
        }

        let first_row = rows.start;
        while !rows.is_empty() {
            // The rows that are left over make one shorter line.
            let (lines, rows_in_line) = ((rows.len() / joined).clamp(1, SUMMED[0]), joined.min(rows.len()));
            let mut streams = SmallVec::<[RowPointer; 40]>::new();
            streams.extend(views.iter().map(|view| RowPointer {
                start: view.at([rows.start - first_row, 0]).start,
                step: joined * view.strides[0] * view.dtype.size(),
            }));
            for (operand, sums) in reductions.operands().zip(sums.chunks_exact_mut(room)) {
                let has_one_total = loops.columns().strides[operand] == 0;
                sums.fill(0.0);
                streams.push(RowPointer { start: sums.as_mut_ptr().cast(), step: if has_one_total { 4 } else { 0 } });
            }
            // SAFETY: the lines lie in the tile, and the sums have room for a line, or for each line and a vector more.
            unsafe {
                self.routine.run(&mut streams, call.splats, [lines, rows_in_line * columns], scratch.as_mut_ptr())
            };

            for (reducer, sums) in reductions.iter().zip(sums.chunks_exact(room)) {
                let stride = loops.columns().strides[reducer.operand];
                let totals = reductions.totals_of(reducer, call.totals, slot);
                let totals = totals.wrapping_add(loops.offset(reducer.operand, outer, [0, 0]));
                let [count, len] = if stride == 0 { [1, lines] } else { [rows_in_line, columns] };
                for sums in sums.chunks_exact(len).take(count) {
                    // SAFETY: these are the totals of the tile's columns, or its one total, in the caller's slot.
                    unsafe { reducer.add_sums(self.isa, sums, totals, stride) };
                }
            }
            rows.start += lines * rows_in_line;
        }
    }
}
