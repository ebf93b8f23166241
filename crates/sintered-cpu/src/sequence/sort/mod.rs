//! Finds the positions of the elements that have given ranks in each row: all for a sort, the first for a top-k, or
//! those in the middle for a median. Equal elements rank by position, so every method gives the same result.
//!
//! | Rows | Method |
//! |---|---|
//! | many short ones | [`counting`]: vectors compare every pair, for several rows at once |
//! | of which the first few are wanted | [`selection`] drops most elements, and the rest are sorted |
//! | of which a median or a quantile is wanted | [`selection`] finds it without sorting |
//! | any other | [`radix`] |

mod counting;
mod radix;
mod selection;

use std::ops::Range;

use sintered_ir::op::{ArgSort, OrderStatistics};
use sintered_ir::{Fault, Spec};

use super::keys::{AnyKeyReader, Key, KeyReader, Order};
use crate::kernel::{FirstFault, Inputs, Kernel, Outputs, Selection, accept};
use crate::partition::{AxisSplit, for_each_range, for_each_slice, for_each_slice_pair, tasks_to_fill_threads};
use crate::pool::Disjoint;
use crate::scratch::Workspace;
use crate::simd::Isa;

/// What an element costs to sort, and to pass over in a top-k, in multiply-adds.
const SORTING_COST: f64 = 500.0;
const FILTERING_COST: f64 = 50.0;
/// A top-k filters its row if that is this many times as long as what it keeps.
const FILTERED_RATIO: usize = 4;

/// What is wanted of each row.
struct Ranks {
    len: usize,
    wanted: Range<usize>,
    /// Whether they are [`OrderStatistics`].
    are_statistics: bool,
    /// Whether a row that has the greatest key, which is that of NaN, gives its last such element for every rank.
    nan_wins: bool,
}

struct SortKernel<K> {
    reader: KeyReader<K>,
    rows: usize,
    ranks: Ranks,
}

pub(crate) fn select<'a>(isa: Isa, op: &ArgSort, x: &'a Spec) -> Selection<'a> {
    let ranks = Ranks { len: x.shape()[1], wanted: 0..op.keep, are_statistics: false, nan_wins: false };
    select_ranks(isa, x, op.descending, ranks)
}

pub(crate) fn select_statistics<'a>(isa: Isa, op: &OrderStatistics, x: &'a Spec) -> Selection<'a> {
    let wanted = op.first..op.first + op.count;
    select_ranks(isa, x, false, Ranks { len: x.shape()[1], wanted, are_statistics: true, nan_wins: x.dtype.is_float() })
}

fn select_ranks(isa: Isa, x: &Spec, descending: bool, ranks: Ranks) -> Selection<'_> {
    let reader = AnyKeyReader::new(isa, x.dtype, Order { largest_first: descending, nan_first: descending })?;
    let rows = x.shape()[0];
    accept(move || match reader {
        AnyKeyReader::Narrow(reader) => Box::new(SortKernel { reader, rows, ranks }),
        AnyKeyReader::Wide(reader) => Box::new(SortKernel { reader, rows, ranks }),
    })
}

/// The memory that one row needs, which the next uses again.
struct RowBuffers {
    keys: Workspace,
    /// Where the keys that a filter keeps came from.
    positions: Workspace,
    /// Two words for each key.
    sorting: Workspace,
}

impl RowBuffers {
    fn new<K>(len: usize, is_filtered: bool) -> Result<Self, Fault> {
        let positions = Workspace::new::<i64>(if is_filtered { len } else { 0 })?;
        Ok(Self { keys: Workspace::new::<K>(len)?, positions, sorting: Workspace::new::<[u64; 2]>(len)? })
    }
}

impl<K: Key> SortKernel<K> {
    fn is_filtered(&self) -> bool {
        !self.ranks.are_statistics && self.ranks.wanted.len() * FILTERED_RATIO <= self.ranks.len
    }

    /// Ranks the rows from `first` on. Threads share each of them if its `work` is worth that.
    fn rank_rows(&self, x: &[u8], first: usize, out: &mut [i64], work: f64) -> Result<(), Fault> {
        let (isa, len) = (self.reader.isa, self.ranks.len);
        let mut buffers = RowBuffers::new::<K>(len, self.is_filtered())?;
        let (keys, positions) = (buffers.keys.slice::<K>(), buffers.positions.slice::<i64>());
        for (row, out) in (first..).zip(out.chunks_mut(self.ranks.wanted.len())) {
            if self.is_filtered() {
                let kept = self.filter(x, row, keys, positions, work);
                let order = radix::stable_order(isa, &keys[..kept], buffers.sorting.slice(), 0.0);
                out.iter_mut().zip(order).for_each(|(out, &mut at)| *out = positions[at as usize]);
                continue;
            }
            for_each_slice(keys, 1, work, &|start, keys| self.reader.read(x, row * len + start, 1, keys));
            if self.ranks.are_statistics {
                selection::order_statistics(isa, keys, &self.ranks, &mut buffers.sorting.slice()[..len], out);
            } else {
                let order = radix::stable_order(isa, keys, buffers.sorting.slice(), work);
                out.copy_from_slice(bytemuck::cast_slice(&order[..out.len()]));
            }
        }
        Ok(())
    }

    /// Gathers the keys of a row that may be among the wanted ones, in order and with their positions, and counts them.
    fn filter(&self, x: &[u8], row: usize, keys: &mut [K], positions: &mut [i64], work: f64) -> usize {
        const MAX_SEGMENTS: usize = 64;
        let (len, keep) = (self.ranks.len, self.ranks.wanted.len());
        let filter_from = |start: usize, keys: &mut [K], positions: &mut [i64]| {
            self.reader.read(x, row * len + start, 1, keys);
            selection::keep_least(self.reader.isa, keys, keep, start, positions)
        };
        let threads = tasks_to_fill_threads(work).min(MAX_SEGMENTS).min(len / (keep * FILTERED_RATIO));
        if threads <= 1 {
            return filter_from(0, keys, positions);
        }
        // The least keys of the row are among the least of its segments.
        let (segments, mut counts) = (AxisSplit::by_count(len, threads, 1), [0; MAX_SEGMENTS]);
        let shared_positions = Disjoint::new(positions);
        for_each_slice_pair((keys, segments.piece_len), (&mut counts, 1), work, &|first, keys, counts| {
            for ((segment, keys), count) in (first..).zip(keys.chunks_mut(segments.piece_len)).zip(counts) {
                let piece = segments.piece(segment);
                // SAFETY: each segment is in one task.
                *count = filter_from(piece.start, keys, unsafe { shared_positions.slice(piece) });
            }
        });
        let mut kept = 0;
        for (piece, count) in segments.pieces().zip(counts) {
            keys.copy_within(piece.start..piece.start + count, kept);
            positions.copy_within(piece.start..piece.start + count, kept);
            kept += count;
        }
        kept
    }
}

impl<K: Key> Kernel for SortKernel<K> {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let (x, out) = (inputs.get::<u8>(0), outputs.take::<i64>(0));
        if out.is_empty() {
            return Ok(());
        }
        let (len, keep) = (self.ranks.len, self.ranks.wanted.len());
        let row_work = FILTERING_COST * len as f64 + SORTING_COST * if self.is_filtered() { keep } else { len } as f64;
        let work = row_work * self.rows as f64;
        if counting::is_faster::<K>(self.reader.isa, self.rows, len, self.is_filtered()) {
            for_each_slice(out, counting::ROWS * keep, work, &|block, out| {
                counting::rank_rows(&self.reader, x, block * counting::ROWS, &self.ranks, out);
            });
            return Ok(());
        }
        if tasks_to_fill_threads(row_work) > self.rows && !self.ranks.are_statistics {
            return self.rank_rows(x, 0, out, row_work);
        }
        let (out, fault) = (Disjoint::new(out), FirstFault::default());
        for_each_range(self.rows, work, &|rows| {
            // SAFETY: each row is in one range.
            let out = unsafe { out.slice(rows.start * keep..rows.end * keep) };
            fault.note(rows.start, self.rank_rows(x, rows.start, out, 0.0));
        });
        fault.into_result().map_err(|(_, fault)| fault)
    }
}
