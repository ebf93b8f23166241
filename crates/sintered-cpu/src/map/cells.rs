//! The fixed grid of *cells* in which an epilogue with reductions runs.
//!
//! A product finishes its result in blocks that differ with the number of threads, and the bits of a sum depend on how
//! its terms are grouped. So such an epilogue waits until a whole cell is finished, and whichever thread finishes it
//! runs the map on it. Cells that add to the same totals have different slots, which are merged at the end.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::AcqRel;

use super::feeder::{least_reduced_area, period};
use super::interpreter::STRIP;
use super::loops::{LoopNest, MapLoop};
use super::totals::{Reductions, Slots};
use crate::partition::AxisSplit;

/// The elements of a cell. Small ones spread a small result over the threads, and large ones need fewer slots.
const CELL_ELEMENTS: Range<usize> = 2048..16384;
/// A cell may grow to this many elements to save memory for totals. A larger one would not be in cache any more.
const MAX_CELL_ELEMENTS: usize = 1 << 16;

pub(super) struct CellGrid {
    rows: AxisSplit,
    columns: AxisSplit,
    /// Whether cells above each other, and cells beside each other, add to the same totals.
    shares_totals: [bool; 2],
    /// Whether each reduction has one result for each column, so that a cell has totals of its own in its slot.
    sums_columns: bool,
}

impl CellGrid {
    /// The grid for a result whose columns are the innermost of `loops`. `None` if its slots would take too much memory.
    pub fn new(loops: &LoopNest, reductions: &Reductions, elements: usize) -> Option<Self> {
        let is_reduced = |axis: &MapLoop| axis.size > 1 && reductions.operands().any(|total| axis.strides[total] == 0);
        let shares_totals = [loops.outer().iter().chain([loops.rows()]).any(is_reduced), is_reduced(loops.columns())];
        let width = loops.columns().size;
        let sums_columns = shares_totals == [true, false] && reductions.iter().all(|reducer| reducer.len == width);

        let row_unit = if width < STRIP { period(width) } else { 1 };
        let mut area = (elements / 128).clamp(CELL_ELEMENTS.start, CELL_ELEMENTS.end).max(least_reduced_area(width));
        while area <= MAX_CELL_ELEMENTS {
            // Totals that run along the rows want wide cells, and those that run down the columns tall ones.
            let widest = if shares_totals[0] { (area / 64).max(STRIP) } else { area / 4 };
            let columns = AxisSplit::by_len(width, widest, STRIP);
            let rows = AxisSplit::by_len(elements / width, area / columns.piece_len, row_unit);
            let grid = Self { rows, columns, shares_totals, sums_columns };
            if reductions.totals() * grid.slots().count <= (elements / 8).max(4096) {
                return Some(grid);
            }
            area *= 2;
        }
        None
    }

    pub fn cells(&self) -> usize {
        self.rows.count * self.columns.count
    }

    /// The slots along the rows and along the columns.
    fn slot_counts(&self) -> [usize; 2] {
        let count = |axis: usize, split: AxisSplit| if self.shares_totals[axis] { split.count } else { 1 };
        [count(0, self.rows), count(1, self.columns)]
    }

    pub fn slots(&self) -> Slots {
        Slots { count: self.slot_counts().iter().product(), are_cleared_by_tasks: self.sums_columns }
    }

    /// Counts a finished rectangle, and calls `run` with the slot, rows and columns of each cell that it completes.
    /// `finished` has a count of elements for each cell.
    pub fn complete(
        &self,
        [rows, columns]: [Range<usize>; 2],
        finished: &[AtomicU32],
        run: &dyn Fn(usize, [Range<usize>; 2]),
    ) {
        let touched =
            |split: AxisSplit, range: &Range<usize>| split.locate(range.start).0..=split.locate(range.end - 1).0;
        let overlap = |a: &Range<usize>, b: &Range<usize>| a.end.min(b.end) - a.start.max(b.start);
        let [down, across] = self.slot_counts();
        for i in touched(self.rows, &rows) {
            for j in touched(self.columns, &columns) {
                let cell = [self.rows.piece(i), self.columns.piece(j)];
                let (whole, new) =
                    (cell[0].len() * cell[1].len(), overlap(&cell[0], &rows) * overlap(&cell[1], &columns));
                let count = || finished[i * self.columns.count + j].fetch_add(new as u32, AcqRel) as usize + new;
                if new == whole || count() == whole {
                    run(i.min(down - 1) * across + j.min(across - 1), cell);
                }
            }
        }
    }
}
