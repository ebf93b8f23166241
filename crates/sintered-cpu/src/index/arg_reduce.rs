//! Finds the first largest or smallest element along an axis, as the first least [key](crate::sequence::keys).
//!
//! Vectors run along the axis if it is long and the innermost. Otherwise each lane has a search of its own, and they run
//! across the axis, along a *line* of searches.

use std::ops::Range;

use sintered_ir::op::ArgReduce;
use sintered_ir::{Fault, Spec};

use crate::kernel::{Inputs, Kernel, Outputs, Selection, accept};
use crate::partition::{AxisSplit, for_each_range, tasks_to_fill_threads};
use crate::pool::Disjoint;
use crate::scratch::Workspace;
use crate::sequence::keys::{AnyKeyReader, GROUP, Key, KeyReader, Order, least, position_of};
use crate::sequence::vectorised;
use crate::simd::Isa;

/// What comparing an element and finishing a search cost, in multiply-adds.
const ELEMENT_COST: f64 = 12.0;
const SEARCH_COST: f64 = 100.0;
/// The keys that are read at once.
const STRIP: usize = 512;
/// An axis that is shorter than this is not worth vectors, if another is longer.
const MIN_VECTORISED: usize = 24;
/// Searches count positions in 32 bits, so a longer axis is cut into segments.
const MAX_SEGMENT: usize = 1 << 30;

/// An axis that is not searched.
#[derive(Clone, Copy)]
struct OtherAxis {
    size: usize,
    stride: usize,
    out_stride: usize,
}

struct ArgReduceKernel<K> {
    reader: KeyReader<K>,
    len: usize,
    stride: usize,
    line: OtherAxis,
    outer: Vec<OtherAxis>,
    vectors_run_along: bool,
}

pub(crate) fn select<'a>(isa: Isa, op: &'a ArgReduce, x: &'a Spec) -> Selection<'a> {
    let reader = AnyKeyReader::new(isa, x.dtype, Order { largest_first: op.largest, nan_first: true })?;
    accept(move || match reader {
        AnyKeyReader::Narrow(reader) => Box::new(ArgReduceKernel::new(reader, x, op.axis)),
        AnyKeyReader::Wide(reader) => Box::new(ArgReduceKernel::new(reader, x, op.axis)),
    })
}

/// The axes but `searched`, from the last. Neighbours that the input crosses evenly become one.
fn other_axes(x: &Spec, searched: usize) -> Vec<OtherAxis> {
    let (mut axes, mut out_stride) = (Vec::<OtherAxis>::new(), 1);
    for axis in (0..x.rank()).rev().filter(|&axis| axis != searched && x.shape()[axis] != 1) {
        let (size, stride) = (x.shape()[axis], x.strides()[axis]);
        match axes.last_mut() {
            Some(inner) if inner.stride * inner.size == stride => inner.size *= size,
            _ => axes.push(OtherAxis { size, stride, out_stride }),
        }
        out_stride *= size;
    }
    axes
}

/// Less is better for vectors: an axis that is long enough and has a small stride, or else the longest.
fn unfitness(size: usize, stride: usize) -> (usize, usize) {
    (MIN_VECTORISED.saturating_sub(size), stride)
}

impl<K: Key> ArgReduceKernel<K> {
    fn new(reader: KeyReader<K>, x: &Spec, axis: usize) -> Self {
        let (len, stride, mut outer) = (x.shape()[axis], x.strides()[axis], other_axes(x, axis));
        let best = (0..outer.len()).min_by_key(|&index| unfitness(outer[index].size, outer[index].stride));
        let line = best.map_or(OtherAxis { size: 1, stride: 0, out_stride: 0 }, |index| outer.remove(index));
        let vectors_run_along = unfitness(len, stride) < unfitness(line.size, line.stride);
        Self { reader, len, stride, line, outer, vectors_run_along }
    }

    /// The offsets in the input and in the result of the start of a line.
    fn line_start(&self, mut line: usize) -> (usize, usize) {
        self.outer.iter().fold((0, 0), |(from, to), axis| {
            let index = line % axis.size;
            line /= axis.size;
            (from + index * axis.stride, to + index * axis.out_stride)
        })
    }

    /// For each search of a line from `first` on, its least key among `len` and that one's position.
    #[inline(always)]
    fn search_along(&self, x: &[u8], first: usize, len: usize, [strip, best, winners]: [&mut [K]; 3]) {
        for (search, (best, winner)) in best.iter_mut().zip(winners).enumerate() {
            (*best, *winner) = (K::MAX, 0.into());
            for start in (0..len).step_by(STRIP) {
                // Padding to whole groups spares the loops below their scalar ends.
                let count = STRIP.min(len - start);
                let strip = &mut strip[..count.next_multiple_of(2 * GROUP)];
                strip.last_chunk_mut::<{ 2 * GROUP }>().expect("it has whole groups").fill(K::MAX);
                let from = first + search * self.line.stride + start * self.stride;
                self.reader.read(x, from, self.stride, &mut strip[..count]);
                let key = least(strip);
                if key < *best {
                    (*best, *winner) = (key, ((start + position_of(strip, key, 0)) as i32).into());
                }
            }
        }
    }

    /// As [`Self::search_along`].
    #[inline(always)]
    fn search_across(&self, x: &[u8], first: usize, len: usize, [strip, best, winners]: [&mut [K]; 3]) {
        let strip = &mut strip[..best.len()];
        self.reader.read(x, first, self.line.stride, best);
        winners.fill(0.into());
        for position in 1..len {
            self.reader.read(x, first + position * self.stride, self.line.stride, strip);
            keep_lesser(strip, (position as i32).into(), best, winners);
        }
    }

    /// Searches these positions of the axis, for each of `tasks`: a line, and one of its `pieces`. It calls `found` with
    /// each search's offset in the result, its least key and that one's position.
    fn search(
        &self,
        x: &[u8],
        tasks: Range<usize>,
        pieces: AxisSplit,
        positions: Range<usize>,
        found: impl Fn(usize, K, i64),
    ) {
        let [mut strip, mut best, mut winners] = [[K::MAX; STRIP]; 3];
        let lines: usize = self.outer.iter().map(|axis| axis.size).product();
        // Lines that are interleaved in memory take turns, so that they share what is in the cache.
        let are_interleaved = self.outer.iter().all(|axis| axis.stride < self.line.stride);
        for task in tasks {
            let (line, piece) =
                if are_interleaved { (task % lines, task / lines) } else { (task / pieces.count, task % pieces.count) };
            let ((from, to), piece) = (self.line_start(line), pieces.piece(piece));
            let first = from + piece.start * self.line.stride + positions.start * self.stride;
            let buffers = [&mut strip[..], &mut best[..piece.len()], &mut winners[..piece.len()]];
            self.search_piece(x, first, positions.len(), buffers);
            for (search, (&key, &winner)) in piece.zip(best.iter().zip(&winners)) {
                found(to + search * self.line.out_stride, key, positions.start as i64 + winner.into());
            }
        }
    }

    #[inline(never)]
    fn search_piece(&self, x: &[u8], first: usize, len: usize, buffers: [&mut [K]; 3]) {
        if self.vectors_run_along {
            vectorised!(self.reader.isa, self.search_along(x, first, len, buffers));
        } else {
            vectorised!(self.reader.isa, self.search_across(x, first, len, buffers));
        }
    }
}

#[inline(always)]
fn keep_lesser<K: Key>(keys: &[K], position: K, best: &mut [K], winners: &mut [K]) {
    for ((&key, best), winner) in keys.iter().zip(best).zip(winners) {
        *winner = std::hint::select_unpredictable(key < *best, position, *winner);
        *best = key.min(*best);
    }
}

impl<K: Key> Kernel for ArgReduceKernel<K> {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let (x, out) = (inputs.get::<u8>(0), outputs.take::<i64>(0));
        if out.is_empty() {
            return Ok(());
        }
        let (searches, lines) = (out.len(), out.len() / self.line.size);
        let work = searches as f64 * (ELEMENT_COST * self.len as f64 + SEARCH_COST);
        let threads = tasks_to_fill_threads(work);
        // Across the axis, a narrower piece would read parts of cache lines and fill few vectors.
        let unit = if self.vectors_run_along { 1 } else { STRIP / 4 };
        let pieces =
            AxisSplit::by_count(self.line.size, self.line.size.div_ceil(STRIP).max(threads.div_ceil(lines)), unit);
        let tasks = lines * pieces.count;
        let segments = AxisSplit::by_count(self.len, (threads / tasks).max(self.len.div_ceil(MAX_SEGMENT)), 1);
        if segments.count == 1 {
            let out = Disjoint::new(out);
            for_each_range(tasks, work, &|tasks| {
                // SAFETY: each search is in one task.
                self.search(x, tasks, pieces, 0..self.len, |at, _, winner| unsafe {
                    out.slice(at..at + 1)[0] = winner
                });
            });
            return Ok(());
        }

        // There are too few searches for the threads, so each takes a segment of the axis.
        let mut workspace = Workspace::new::<[i64; 2]>(segments.count * searches)?;
        let candidates = Disjoint::new(workspace.slice::<[i64; 2]>());
        for_each_range(segments.count * tasks, work, &|indices| {
            for (segment, task) in indices.map(|index| (index / tasks, index % tasks)) {
                self.search(x, task..task + 1, pieces, segments.piece(segment), |at, key, winner| {
                    let at = segment * searches + at;
                    // SAFETY: each segment of each search is in one task.
                    unsafe { candidates.slice(at..at + 1)[0] = [key.into(), winner] };
                });
            }
        });
        for (at, out) in out.iter_mut().enumerate() {
            let best = workspace.get::<[i64; 2]>()[at..].iter().step_by(searches).min();
            *out = best.map_or(0, |&[_, winner]| winner);
        }
        Ok(())
    }
}
