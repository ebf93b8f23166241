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
const SORTING_COST: f64 = 200.0;
/// With this many slabs for each thread, the threads finish together although some slabs get more values than others.
const SLABS_PER_THREAD: usize = 4;
/// A slab of this size stays in the second-level cache while the values pass through.
const CACHED_SLAB_BYTES: usize = 128 << 10;
/// The sort writes to a list for each slab, and the ends of more lists would leave the first-level cache.
const MAX_CACHED_SLABS: usize = 256;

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

    /// Whether both read the same memory.
    pub fn is(self, other: Ids<'_>) -> bool {
        self.elements.as_ptr() == other.elements.as_ptr() && self.step == other.step
    }
}

/// One value. It carries its ids, since those of one slab lie far apart.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Entry {
    pub position: u32,
    /// The row that it lands on.
    pub target: u32,
    /// Another id that the caller wants.
    pub source: u32,
}

// SAFETY: it is three `u32`s in C's layout, so it has no padding and any bits are valid.
unsafe impl bytemuck::Zeroable for Entry {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Entry {}

/// The ids that entries carry.
#[derive(Clone, Copy)]
pub(super) struct EntryIds<'a> {
    pub targets: Ids<'a>,
    pub sources: Ids<'a>,
}

impl EntryIds<'_> {
    #[inline(always)]
    fn entry(self, position: usize) -> Entry {
        let [target, source] = [self.targets, self.sources].map(|ids| ids.get(position) as u32);
        Entry { position: position as u32, target, source }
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
    /// The most values, and the most rows, that an [`Entry`] can tell apart.
    pub const LIMIT: usize = u32::MAX as usize;

    /// For scattering so many values into so many rows, where each takes `value_cost` multiply-adds.
    ///
    /// Slabs are made small enough for the cache only if `cached_row_bytes` is given. That does not pay where the values
    /// are stored, since they are then read out of order.
    pub fn new(values: usize, rows: usize, value_cost: f64, cached_row_bytes: Option<usize>) -> Self {
        let threads = tasks_to_fill_threads(values as f64 * value_cost);
        let gains_from_threads = (value_cost + SORTING_COST) / (threads as f64) < 0.8 * value_cost;
        let for_threads = if gains_from_threads { SLABS_PER_THREAD * threads } else { 1 };
        let rows_are_reused = values >= 2 * rows;
        let for_cache =
            cached_row_bytes.filter(|_| rows_are_reused).map_or(1, |bytes| rows * bytes / CACHED_SLAB_BYTES);
        let wanted = if for_cache >= 8 { for_threads.max(for_cache.min(MAX_CACHED_SLABS)) } else { for_threads };
        let shift = rows.div_ceil(wanted).next_power_of_two().ilog2();
        let pieces = AxisSplit::by_count(values, tasks_to_fill_threads(SORTING_COST * values as f64), 16);
        Self { count: rows.div_ceil(1 << shift), shift, pieces }
    }

    /// Whether the values are sorted at all.
    pub fn are_several(&self) -> bool {
        self.count > 1 && self.pieces.len > 0
    }

    /// Gives `visit` all the values, up to `batch` at a time. Those that land on one row come in order, and on one
    /// thread. Every target must be in range.
    pub fn for_each_batch(
        &self,
        ids: EntryIds<'_>,
        batch: usize,
        visit: &(dyn Fn(&[Entry]) + Sync),
    ) -> Result<(), Fault> {
        if !self.are_several() {
            let mut entries = SmallVec::<[Entry; BATCH]>::new();
            for positions in subranges(0..self.pieces.len, batch).filter(|positions| !positions.is_empty()) {
                entries.clear();
                entries.extend(positions.map(|position| ids.entry(position)));
                visit(&entries);
            }
            return Ok(());
        }
        // The counters of two pieces do not share a cache line.
        let (piece_len, counters) = (self.pieces.piece_len, self.count.next_multiple_of(32));
        let mut sorted = Workspace::new::<Entry>(self.pieces.len)?;
        let mut ends = Workspace::new::<u32>(self.pieces.count * counters)?;
        let work = SORTING_COST * self.pieces.len as f64;
        for_each_slice_pair((sorted.slice(), piece_len), (ends.slice(), counters), work, &|first, sorted, ends| {
            for (piece, (sorted, ends)) in (first..).zip(sorted.chunks_mut(piece_len).zip(ends.chunks_mut(counters))) {
                self.sort(ids, piece * piece_len, sorted, ends);
            }
        });

        let (sorted, ends) = (sorted.get::<Entry>(), ends.get::<u32>());
        pool::run(self.count, &|slab| {
            let mut pending = SmallVec::<[Entry; BATCH]>::new();
            for (sorted, ends) in sorted.chunks(piece_len).zip(ends.chunks(counters)) {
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

    /// Fills `sorted` with the values from `first` on, by slab, and `ends` with where each slab's list ends.
    fn sort(&self, ids: EntryIds<'_>, first: usize, sorted: &mut [Entry], ends: &mut [u32]) {
        let (positions, shift) = (first..first + sorted.len(), self.shift);
        ends.fill(0);
        positions.clone().for_each(|position| ends[ids.targets.get(position) >> shift] += 1);
        crate::sparse::counts_to_starts(ends);
        for entry in positions.map(|position| ids.entry(position)) {
            let next = &mut ends[entry.target as usize >> shift];
            sorted[*next as usize] = entry;
            *next += 1;
        }
    }
}
