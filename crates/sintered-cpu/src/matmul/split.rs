//! How a product is shared among threads, and how its pieces reach the epilogue.

use std::ops::Range;

use sintered_ir::Fault;

use crate::pool::{self, Disjoint};
use crate::product::{Epilogue, Panel};
use crate::scratch::Workspace;

/// Each chunk is a slot of the epilogue, so there are dozens at most.
pub(crate) const MAX_CHUNKS: usize = 64;

/// The multiply-adds that are worth a chunk: about 9 µs on a Zen 3 core.
const CHUNK_WORK: f64 = 400e3;

/// How many chunks so many multiply-adds are worth. A power of two divides evenly among the usual numbers of threads.
pub(crate) fn chunks_for(work: f64) -> usize {
    1 << ((work / CHUNK_WORK) as usize).clamp(1, MAX_CHUNKS).ilog2()
}

/// The run of `tasks` that falls to one of `chunks`.
pub(crate) fn share(tasks: usize, chunks: usize, chunk: usize) -> Range<usize> {
    let bound = |chunk: usize| (tasks as u64 * chunk as u64 / chunks as u64) as usize;
    if chunks == 1 { 0..tasks } else { bound(chunk)..bound(chunk + 1) }
}

/// An axis cut into pieces of `step`, but for the last, which takes the rest. An empty axis has one empty piece.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    pub len: usize,
    pub step: usize,
    pub count: usize,
}

impl Cut {
    /// At most `pieces` pieces, each a multiple of `unit`.
    pub fn among(len: usize, pieces: usize, unit: usize) -> Self {
        let step = len.div_ceil(pieces.max(1)).max(1).next_multiple_of(unit);
        Self { len, step: step.min(len), count: len.div_ceil(step).max(1) }
    }

    /// Even pieces of at most `limit`, rounded up to a multiple of `unit`.
    pub fn up_to(len: usize, limit: usize, unit: usize) -> Self {
        Self::among(len, len.div_ceil(limit.max(1)), unit)
    }

    pub fn piece(self, index: usize) -> Range<usize> {
        index * self.step..if index + 1 == self.count { self.len } else { (index + 1) * self.step }
    }

    pub fn longest(self) -> usize {
        self.step.max(self.piece(self.count - 1).len())
    }

    pub fn pieces(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |index| self.piece(index))
    }
}

/// `range` in pieces of `step`. An empty range has one empty piece.
pub(crate) fn steps(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    let piece = move |start: usize| start..range.end.min(start + step);
    std::iter::successors(Some(piece(range.start)), move |last| (last.end < range.end).then(|| piece(last.end)))
}

/// Hands the finished rectangles of one chunk to the epilogue, joining small ones that lie below each other.
pub(crate) struct Finisher<'a> {
    epilogue: Option<Epilogue<'a>>,
    slot: usize,
    result: *mut f32,
    width: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl<'a> Finisher<'a> {
    /// Elements that are enough to hide the cost of a call.
    const ENOUGH: usize = 4096;

    pub fn new(epilogue: Option<Epilogue<'a>>, slot: usize, result: &Disjoint<'_, f32>, width: usize) -> Self {
        Self { epilogue, slot, result: result.as_ptr(), width, rows: 0..0, columns: 0..0 }
    }

    #[inline]
    pub fn finish(&mut self, rows: Range<usize>, columns: Range<usize>) {
        if self.epilogue.is_none() {
            return;
        }
        if self.rows.end == rows.start && self.columns == columns {
            self.rows.end = rows.end;
        } else {
            self.flush();
            (self.rows, self.columns) = (rows, columns);
        }
        if self.rows.len() * self.columns.len() >= Self::ENOUGH {
            self.flush();
        }
    }

    /// Hands over what is held back. A chunk ends with this.
    pub fn flush(&mut self) {
        if let Some(epilogue) = self.epilogue.filter(|_| !self.rows.is_empty()) {
            let data = self.result.wrapping_add(self.rows.start * self.width + self.columns.start);
            epilogue(Panel { slot: self.slot, rows: self.rows.clone(), columns: self.columns.clone(), data });
            self.rows.start = self.rows.end;
        }
    }
}

/// A result whose summed axis is cut into parts. Each part fills a copy of the result, and these are added in order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts {
    pub count: usize,
    pub rows: usize,
    pub width: usize,
}

impl Parts {
    pub fn len(self) -> usize {
        self.rows * self.width
    }

    /// The epilogue's slots, if `chunks` chunks fill the parts.
    pub fn slots(self, chunks: usize) -> usize {
        if self.count == 1 { chunks } else { chunks_for(8.0 * (self.count * self.len()) as f64).min(self.rows) }
    }

    /// Calls `fill` for each chunk, with the copies one after another. A single part is the result itself.
    pub fn run(
        self,
        chunks: usize,
        result: &mut [f32],
        epilogue: Option<Epilogue<'_>>,
        fill: &(dyn Fn(usize, &Disjoint<'_, f32>, &mut Finisher<'_>) + Sync),
    ) -> Result<(), Fault> {
        assert_eq!(result.len(), self.len());
        let result = Disjoint::new(result);
        let each = |chunks, to: &Disjoint<'_, f32>, epilogue, task: &(dyn Fn(usize, &mut Finisher<'_>) + Sync)| {
            pool::run(chunks, |chunk| {
                let mut finisher = Finisher::new(epilogue, chunk, to, self.width);
                task(chunk, &mut finisher);
                finisher.flush();
            });
        };
        if self.count == 1 {
            each(chunks, &result, epilogue, &|chunk, finisher| fill(chunk, &result, finisher));
            return Ok(());
        }
        let mut workspace = Workspace::new::<f32>(self.count * self.len())?;
        let copies = Disjoint::new(workspace.slice::<f32>());
        each(chunks, &copies, None, &|chunk, finisher| fill(chunk, &copies, finisher));

        let (copies, chunks) = (&*workspace.slice::<f32>(), self.slots(chunks));
        each(chunks, &result, epilogue, &|chunk, finisher| {
            for rows in steps(share(self.rows, chunks, chunk), Finisher::ENOUGH.div_ceil(self.width)) {
                let range = rows.start * self.width..rows.end * self.width;
                // SAFETY: the chunks have different rows.
                let sums = unsafe { result.slice(range.clone()) };
                sums.copy_from_slice(&copies[range.clone()]);
                for copy in copies.chunks_exact(self.len()).skip(1) {
                    sums.iter_mut().zip(&copy[range.clone()]).for_each(|(sum, x)| *sum += x);
                }
                finisher.finish(rows, 0..self.width);
            }
        });
        Ok(())
    }
}
