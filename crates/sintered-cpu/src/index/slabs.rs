//! Shares a scatter of whole rows among the threads, with no atomics.
//!
//! The result is cut into *slabs* of neighbouring rows. One pass of a counting sort lists the values that land in each
//! slab, in their logical order, and a thread then does a whole slab while that stays in its cache. So the result does not
//! depend on the cut. This is propagation blocking (Beamer, Asanović and Patterson, 2017, "Reducing PageRank Communication
//! via Propagation Blocking").

use sintered_ir::Fault;
use smallvec::SmallVec;

use super::combiner::BATCH;
use crate::partition::{AxisSplit, for_each_slice_pair, subranges, tasks_to_fill_threads};
use crate::pool;
use crate::scratch::Workspace;

/// What sorting one value costs, in multiply-adds.
const SORTING_COST: f64 = 150.0;
/// With this many slabs for each thread, the threads finish together although some slabs get more values than others.
const SLABS_PER_THREAD: usize = 4;

/// The integers of a vector, whatever its stride.
#[derive(Clone, Copy)]
pub(super) struct Ids<'a> {
    pub elements: &'a [i64],
    pub step: usize,
}

impl Ids<'_> {
    #[inline(always)]
    pub fn get(self, position: usize) -> usize {
        self.elements[position * self.step] as usize
    }
}

pub(super) struct Slabs {
    count: usize,
    /// Each has two to this power rows.
    shift: u32,
    /// The values, cut into the pieces that are sorted apart.
    pieces: AxisSplit,
}

impl Slabs {
    /// The most values that can be sorted.
    pub const MAX_VALUES: usize = u32::MAX as usize;

    /// For scattering so many values into so many rows, where each takes `value_cost` multiply-adds.
    pub fn new(values: usize, rows: usize, value_cost: f64) -> Self {
        let threads = tasks_to_fill_threads(values as f64 * value_cost);
        let gains_from_sorting = (value_cost + SORTING_COST) / (threads as f64) < 0.8 * value_cost;
        let wanted = if gains_from_sorting { SLABS_PER_THREAD * threads } else { 1 };
        let shift = rows.div_ceil(wanted).next_power_of_two().ilog2();
        let pieces = AxisSplit::by_count(values, tasks_to_fill_threads(SORTING_COST * values as f64), 16);
        Self { count: rows.div_ceil(1 << shift), shift, pieces }
    }

    /// Whether the work is shared at all.
    pub fn are_several(&self) -> bool {
        self.count > 1 && self.pieces.len > 0
    }

    /// Gives `visit` the positions of all the values, up to `batch` at a time. Those that land on one row come in order,
    /// and on one thread. Every id must be in range.
    pub fn for_each_batch(&self, ids: Ids<'_>, batch: usize, visit: &(dyn Fn(&[u32]) + Sync)) -> Result<(), Fault> {
        if !self.are_several() {
            let mut positions = SmallVec::<[u32; BATCH]>::new();
            for range in subranges(0..self.pieces.len, batch).filter(|range| !range.is_empty()) {
                positions.clear();
                positions.extend(range.start as u32..range.end as u32);
                visit(&positions);
            }
            return Ok(());
        }
        // The counters of two pieces do not share a cache line.
        let counters = self.count.next_multiple_of(32);
        let mut sorted = Workspace::new::<u32>(self.pieces.len)?;
        let mut ends = Workspace::new::<u32>(self.pieces.count * counters)?;
        let work = SORTING_COST * self.pieces.len as f64;
        for_each_slice_pair(
            (sorted.slice(), self.pieces.piece_len),
            (ends.slice(), counters),
            work,
            &|first, sorted, ends| {
                let pieces = sorted.chunks_mut(self.pieces.piece_len).zip(ends.chunks_mut(counters));
                for (piece, (sorted, ends)) in (first..).zip(pieces) {
                    self.sort(ids, self.pieces.piece(piece).start, sorted, ends);
                }
            },
        );

        let (sorted, ends) = (sorted.get::<u32>(), ends.get::<u32>());
        pool::run(self.count, &|slab| {
            let mut pending = SmallVec::<[u32; BATCH]>::new();
            for (sorted, ends) in sorted.chunks(self.pieces.piece_len).zip(ends.chunks(counters)) {
                let start = slab.checked_sub(1).map_or(0, |previous| ends[previous]);
                let mut rest = &sorted[start as usize..ends[slab] as usize];
                while let Some(more) = rest.split_off(..batch - pending.len()) {
                    pending.extend_from_slice(more);
                    visit(&pending);
                    pending.clear();
                }
                pending.extend_from_slice(rest);
            }
            if !pending.is_empty() {
                visit(&pending);
            }
        });
        Ok(())
    }

    /// Fills `sorted` with the positions from `first` on, by slab, and `ends` with where each slab's list ends.
    fn sort(&self, ids: Ids<'_>, first: usize, sorted: &mut [u32], ends: &mut [u32]) {
        let (positions, shift) = (first..first + sorted.len(), self.shift);
        ends.fill(0);
        positions.clone().for_each(|position| ends[ids.get(position) >> shift] += 1);
        crate::sparse::counts_to_starts(ends);
        for position in positions {
            let next = &mut ends[ids.get(position) >> shift];
            sorted[*next as usize] = position as u32;
            *next += 1;
        }
    }
}
