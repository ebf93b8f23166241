//! Cuts work into pieces for the thread pool, from sizes alone.
//!
//! A kernel describes its work as numbered *tasks*, often one for each combination of the pieces of a few axes
//! ([`AxisSplit`]). It then groups neighbouring tasks into *chunks* ([`chunks_for`], [`tasks_of_chunk`]), which are
//! what threads claim. Nothing here asks how many threads there are, so every sum has the same order on any number of
//! them.

use std::ops::Range;

/// The most chunks that [`chunks_for`] gives. A fused reduction keeps partial sums for each, so they must be few.
pub(crate) const MAX_CHUNKS: usize = 64;

/// The multiply-adds that are worth a chunk: about 9 µs on a Zen 3 core.
const MULTIPLY_ADDS_PER_CHUNK: f64 = 400e3;

/// How many chunks so many multiply-adds are worth. It is rounded down to a power of two, which divides evenly among
/// the usual numbers of threads.
pub(crate) fn chunks_for(multiply_adds: f64) -> usize {
    let worthwhile = (multiply_adds / MULTIPLY_ADDS_PER_CHUNK) as usize;
    1 << worthwhile.clamp(1, MAX_CHUNKS).ilog2()
}

/// The consecutive tasks that fall to chunk number `chunk`, when `tasks` are shared evenly among `chunks`.
pub(crate) fn tasks_of_chunk(tasks: usize, chunks: usize, chunk: usize) -> Range<usize> {
    let first_task = |chunk: usize| (tasks as u64 * chunk as u64 / chunks as u64) as usize;
    // A small op has one chunk, and would notice the divisions.
    if chunks == 1 { 0..tasks } else { first_task(chunk)..first_task(chunk + 1) }
}

/// An axis of `len` elements, cut into `count` pieces. All have `piece_len` elements but the last, which takes the
/// rest. An empty axis has one empty piece.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AxisSplit {
    pub len: usize,
    pub piece_len: usize,
    pub count: usize,
}

impl AxisSplit {
    /// About `pieces` even pieces that start at multiples of `unit`. Rounding up to the unit may leave fewer: 100
    /// elements in 8 pieces with a unit of 16 become six pieces of 16 and one of 4.
    pub fn by_count(len: usize, pieces: usize, unit: usize) -> Self {
        let piece_len = len.div_ceil(pieces.max(1)).max(1).next_multiple_of(unit);
        Self { len, piece_len: piece_len.min(len), count: len.div_ceil(piece_len).max(1) }
    }

    /// The fewest even pieces of at most `limit` elements, before they are rounded up to a multiple of `unit`. So 300
    /// elements with a limit of 256 and a unit of 16 become 160 and 140, not 256 and 44.
    pub fn by_len(len: usize, limit: usize, unit: usize) -> Self {
        Self::by_count(len, len.div_ceil(limit.max(1)), unit)
    }

    pub fn piece(self, index: usize) -> Range<usize> {
        let is_last = index + 1 == self.count;
        index * self.piece_len..if is_last { self.len } else { (index + 1) * self.piece_len }
    }

    /// The length of the longest piece. That can be the last, if the caller has lowered `count`.
    pub fn longest(self) -> usize {
        self.piece_len.max(self.piece(self.count - 1).len())
    }

    pub fn pieces(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |index| self.piece(index))
    }
}

/// `range` in pieces of `len`, the last perhaps shorter. An empty range has one empty piece, so that a product over an
/// empty axis still writes its zeros.
pub(crate) fn subranges(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let piece = move |start: usize| start..range.end.min(start + len);
    std::iter::successors(Some(piece(range.start)), move |last| (last.end < range.end).then(|| piece(last.end)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_even_and_start_at_multiples_of_the_unit() {
        let lens = |split: AxisSplit| split.pieces().map(|piece| piece.len()).collect::<Vec<_>>();
        assert_eq!(lens(AxisSplit::by_count(100, 8, 16)), [16, 16, 16, 16, 16, 16, 4]);
        assert_eq!(lens(AxisSplit::by_len(300, 256, 16)), [160, 140]);
        assert_eq!(lens(AxisSplit::by_len(0, 256, 16)), [0]);
    }

    #[test]
    fn the_chunks_cover_each_task_once() {
        for (tasks, chunks) in itertools::iproduct!(0..20, 1..9) {
            assert!((0..chunks).flat_map(|chunk| tasks_of_chunk(tasks, chunks, chunk)).eq(0..tasks));
        }
    }
}
