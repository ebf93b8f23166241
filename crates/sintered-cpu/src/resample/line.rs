//! The axis of a line, cut into pieces that stay in cache, and those into segments that are each written in one way.

use std::ops::Range;

use sintered_ir::op::Tap;

use super::taps::Taps;
use crate::partition::AxisSplit;

/// The most elements of a piece, in the result and in the input.
pub(super) const PIECE: usize = 4096;
/// Shorter runs are quicker to list than to copy.
const MIN_RUN: usize = 12;
/// Blocks of fewer elements than a vector has are treated as single elements, unless the line is so long that their taps
/// would crowd the cache.
const MIN_BLOCK: usize = 16;
const MAX_LISTED: usize = 4 * PIECE;

pub(super) struct Line {
    /// The elements of a line of the result.
    pub len: usize,
    /// The contiguous elements of one entry of the axis.
    pub block: usize,
    pub pieces: Vec<Piece>,
    /// How many taps an entry has on average, where runs count as none.
    pub listed_taps: f64,
}

pub(super) struct Piece {
    /// The elements that it writes in a line of the result, and those that it may read in a line of the input.
    pub written: Range<usize>,
    pub read: Range<usize>,
    pub segments: Vec<Segment>,
}

/// Its places are counted in elements, from the first that its piece writes or reads.
pub(super) struct Segment {
    pub written: Range<usize>,
    pub source: Source,
}

pub(super) enum Source {
    /// No entry has a tap.
    Nothing,
    /// A copy of the elements from here on.
    Forward(usize),
    /// A copy of the elements from here on, reversed.
    Backward(usize),
    Listed(List),
}

/// The taps of some entries, each of which has one at least.
#[derive(Default)]
pub(super) struct List {
    pub counts: Vec<usize>,
    pub sources: Vec<usize>,
    pub weights: Vec<f64>,
}

impl Line {
    /// A line that is only copied.
    pub fn unchanged(len: usize) -> Self {
        let piece = |range: Range<usize>| Piece {
            segments: vec![Segment { written: 0..range.len(), source: Source::Forward(0) }],
            written: range.clone(),
            read: range,
        };
        Self {
            len,
            block: 1,
            pieces: AxisSplit::by_len(len, PIECE, 16).pieces().map(piece).collect(),
            listed_taps: 0.0,
        }
    }

    pub fn resampled(taps: &Taps, block: usize) -> Self {
        if (2..MIN_BLOCK).contains(&block) && taps.len() * block <= MAX_LISTED {
            return Self::resampled(&taps.for_each_element(block), 1);
        }
        let elements_per_entry = block * taps.sources.div_ceil(taps.len());
        let split = AxisSplit::by_len(taps.len(), PIECE / elements_per_entry, 1);
        let pieces: Vec<Piece> = split.pieces().map(|entries| Piece::new(taps, entries, block)).collect();
        let listed =
            |segment: &Segment| if let Source::Listed(list) = &segment.source { list.sources.len() } else { 0 };
        let listed_taps = pieces.iter().flat_map(|piece| &piece.segments).map(listed).sum::<usize>() as f64;
        Self { len: taps.len() * block, block, pieces, listed_taps: listed_taps / taps.len() as f64 }
    }
}

impl Piece {
    /// Whether it is a copy of all that it reads.
    #[inline]
    pub fn is_unchanged(&self) -> bool {
        matches!(self.segments[..], [Segment { source: Source::Forward(0), .. }])
    }

    fn new(taps: &Taps, entries: Range<usize>, block: usize) -> Self {
        let sources = || entries.clone().flat_map(|entry| taps.at(entry)).map(|tap| tap.source);
        let (first, end) = (sources().min().unwrap_or(0), sources().max().map_or(0, |last| last + 1));
        // The place of the entry that an entry copies, if it is a copy.
        let copied = |entry: usize| match taps.at(entry) {
            &[Tap { source, weight: 1.0 }] => Some(source - first),
            _ => None,
        };
        let run_len = |start: usize, step: isize| {
            let expected = |entry: usize| copied(start)?.checked_add_signed((entry - start) as isize * step);
            (start..entries.end)
                .take_while(|&entry| copied(entry).is_some_and(|own| Some(own) == expected(entry)))
                .count()
        };

        let (mut segments, mut entry) = (Vec::<Segment>::new(), entries.start);
        while entry < entries.end {
            let (forward, backward) = (run_len(entry, 1), if block == 1 { run_len(entry, -1) } else { 0 });
            let (len, source) = match copied(entry) {
                Some(source) if forward >= 2 && forward * block >= MIN_RUN => {
                    (forward, Source::Forward(source * block))
                }
                Some(source) if backward >= MIN_RUN => (backward, Source::Backward(source + 1 - backward)),
                _ if taps.at(entry).is_empty() => (1, Source::Nothing),
                _ => (1, Source::Listed(List::default())),
            };
            let written = (entry - entries.start) * block..(entry + len - entries.start) * block;
            match (segments.last_mut(), source) {
                (Some(Segment { written: last, source: Source::Nothing }), Source::Nothing)
                | (Some(Segment { written: last, source: Source::Listed(_) }), Source::Listed(_)) => {
                    last.end = written.end
                }
                (_, source) => segments.push(Segment { written, source }),
            }
            if let Some(Segment { source: Source::Listed(list), .. }) = segments.last_mut() {
                list.counts.push(taps.at(entry).len());
                list.sources.extend(taps.at(entry).iter().map(|tap| (tap.source - first) * block));
                list.weights.extend(taps.at(entry).iter().map(|tap| tap.weight));
            }
            entry += len;
        }
        Self { written: entries.start * block..entries.end * block, read: first * block..end * block, segments }
    }
}
