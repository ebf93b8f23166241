//! Divides the axes into a line and those outside it, and shares the lines among the threads.

use std::ops::Range;

use sintered_ir::Spec;
use sintered_ir::op::Tap;
use smallvec::{SmallVec, smallvec};

use super::line::{Line, PIECE, Piece};
use super::taps::Taps;
use crate::partition::{for_each_range, subranges};

/// Short lines are written this many at a time, so that each segment is looked at once for all of them.
pub(super) const MAX_LINES: usize = 64;

/// One axis of the result, or several unchanged ones that are merged.
struct Axis {
    size: usize,
    /// In the input.
    stride: usize,
    /// `None` if it is unchanged.
    taps: Option<Taps>,
}

pub(super) struct LineLoops {
    /// Outermost first. There is one at least.
    outer: Vec<Axis>,
    pub line: Line,
}

/// Lines of the input, each by the place of its first element, with their weights.
pub(super) type LineTaps = SmallVec<[Tap; 16]>;

impl LineLoops {
    /// `None` if the lines of `x` are not contiguous.
    pub fn new(x: &Spec, out: &Spec, taps: &dyn Fn(usize) -> Option<Taps>) -> Option<Self> {
        let mut outer = Vec::<Axis>::new();
        for axis in x.order() {
            let inner = Axis { size: out.shape()[axis], stride: x.strides()[axis], taps: taps(axis) };
            match outer.last_mut() {
                _ if inner.size == 1 && inner.taps.is_none() => {}
                Some(last @ Axis { taps: None, .. })
                    if inner.taps.is_none() && last.stride == inner.size * inner.stride =>
                {
                    *last = Axis { size: last.size * inner.size, ..inner };
                }
                _ => outer.push(inner),
            }
        }
        let block = match outer.pop_if(|axis| axis.taps.is_none()) {
            Some(Axis { size, stride: 1, .. }) => size,
            Some(_) => return None,
            None => 1,
        };
        let is_contiguous =
            |axis: &Axis| axis.taps.as_ref().is_some_and(|taps| axis.stride == block || taps.sources == 1);
        let line = match outer.pop_if(|axis| is_contiguous(axis) && block <= PIECE / 8) {
            Some(Axis { taps: Some(taps), .. }) => Line::resampled(&taps, block),
            _ if block < 8 && !x.is_dense() => return None,
            _ => Line::unchanged(block),
        };
        if outer.is_empty() {
            outer.push(Axis { size: 1, stride: 0, taps: None });
        }
        Some(Self { outer, line })
    }

    /// Whether any axis outside the line is resampled.
    pub fn resamples_outer_axes(&self) -> bool {
        self.outer.iter().any(|axis| axis.taps.is_some())
    }

    /// How many lines of the input make one of the result, on average.
    pub fn lines_per_line(&self) -> f64 {
        self.outer.iter().filter_map(|axis| axis.taps.as_ref()).map(Taps::mean_count).product()
    }

    /// The most elements that the lines of one batch read.
    pub fn most_read(&self) -> usize {
        self.line.pieces.iter().map(|piece| piece.read.len() * Self::batch_len(piece)).max().unwrap_or(0)
    }

    fn batch_len(piece: &Piece) -> usize {
        (PIECE / piece.read.len().max(piece.written.len())).clamp(4, MAX_LINES)
    }

    /// Shares the result among the threads, where an element takes so many multiply-adds. `run` gets each chunk.
    pub fn for_each_chunk(&self, element_cost: f64, run: &(dyn Fn(Chunk<'_>) + Sync)) {
        /// Starting a line.
        const LINE_COST: f64 = 300.0;
        let lines: usize = self.outer.iter().map(|axis| axis.size).product();
        let work = lines as f64 * (LINE_COST + element_cost * self.line.len as f64);
        for_each_range(lines * self.line.pieces.len(), work, &|tasks| run(Chunk { loops: self, tasks }));
    }

    /// Calls `visit` with the number of each of these lines, and with the lines of the input that make it.
    #[inline(always)]
    pub fn for_each_line(&self, lines: Range<usize>, mut visit: impl FnMut(usize, &[Tap])) {
        let (last, mut line, mut taps) = (&self.outer[self.outer.len() - 1], lines.start, LineTaps::new());
        while line < lines.end {
            let (outer_taps, first) = (self.outer_taps(line / last.size), line % last.size);
            for at in first..last.size.min(first + lines.end - line) {
                taps.clear();
                last.extend_product(&outer_taps, at, &mut taps);
                visit(line, &taps);
                line += 1;
            }
        }
    }

    /// The taps of one step of all the outer axes but the last.
    #[inline(never)]
    fn outer_taps(&self, mut step: usize) -> LineTaps {
        let mut taps: LineTaps = smallvec![Tap { source: 0, weight: 1.0 }];
        for axis in self.outer.iter().rev().skip(1) {
            let inner = std::mem::take(&mut taps);
            axis.extend_product(&inner, step % axis.size, &mut taps);
            step /= axis.size;
        }
        taps
    }
}

impl Axis {
    /// Adds each of `others` combined with each tap of entry `at`.
    #[inline(always)]
    fn extend_product(&self, others: &[Tap], at: usize, product: &mut LineTaps) {
        let unchanged = [Tap { source: at, weight: 1.0 }];
        for other in others {
            for own in self.taps.as_ref().map_or(&unchanged[..], |taps| taps.at(at)) {
                product
                    .push(Tap { source: other.source + own.source * self.stride, weight: other.weight * own.weight });
            }
        }
    }
}

/// Some tasks, each of which is one piece of one line.
pub(super) struct Chunk<'a> {
    loops: &'a LineLoops,
    tasks: Range<usize>,
}

impl Chunk<'_> {
    /// Calls `visit` with a piece and at most [`MAX_LINES`] lines, until it has had each task.
    pub fn for_each_batch(&self, visit: &mut dyn FnMut(&Piece, Range<usize>)) {
        let (pieces, tasks) = (&self.loops.line.pieces, &self.tasks);
        let batch_len = pieces.iter().map(LineLoops::batch_len).min().unwrap_or(1);
        for batch in subranges(tasks.start / pieces.len()..tasks.end.div_ceil(pieces.len()), batch_len) {
            for (number, piece) in pieces.iter().enumerate() {
                let first_line = |task: usize| task.saturating_sub(number).div_ceil(pieces.len());
                let lines = batch.start.max(first_line(tasks.start))..batch.end.min(first_line(tasks.end));
                if !lines.is_empty() {
                    visit(piece, lines);
                }
            }
        }
    }
}
