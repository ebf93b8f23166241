//! The usual features and output buckets of chess networks, numbered as bullet numbers them.

use sintered::Result;

use super::Position;
use crate::error::ensure;
use crate::{Inputs, OutputBuckets};

/// For each piece's code, where its 64 features start for the mover and for the opponent.
const STARTS: [[u16; 2]; 16] = {
    let (mut starts, mut kind) = ([[0; 2]; 16], 0);
    while kind < 6 {
        let start = 64 * kind as u16;
        (starts[kind], starts[kind + 8]) = ([start, 384 + start], [384 + start, start]);
        kind += 1;
    }
    starts
};

/// A feature for each side, kind and square: `384 * is_opponents + 64 * kind + square`.
///
/// The opponent sees the board with the ranks reversed and the sides swapped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chess768;

impl Inputs for Chess768 {
    type Position = Position;

    fn features(&self) -> usize {
        768
    }

    fn max_active(&self) -> usize {
        32
    }

    #[inline]
    fn for_each(&self, position: &Position, mut feature: impl FnMut(usize, usize)) {
        for piece in position.pieces() {
            let [mover, opponent] = STARTS[usize::from(piece.code & 15)].map(usize::from);
            feature(mover + piece.square(), opponent + (piece.square() ^ 56));
        }
    }
}

/// Several copies of [`Chess768`], of which each side uses the one that its own king's square picks.
#[derive(Clone, Debug)]
pub struct KingBuckets {
    /// One for each square of the king.
    views: [KingView; 64],
    count: usize,
}

/// How a side whose king is on some square numbers its features.
#[derive(Clone, Copy, Debug)]
struct KingView {
    first_feature: usize,
    /// 7 to mirror the files of each square by `^`, or else 0.
    file_flip: usize,
}

impl KingView {
    #[inline]
    fn feature(self, plain: usize) -> usize {
        self.first_feature + (plain ^ self.file_flip)
    }
}

impl KingBuckets {
    /// From the bucket of each of the 64 squares, a1 first.
    ///
    /// # Errors
    /// If the table has another length, or a bucket's number is above 63.
    pub fn new(table: &[usize]) -> Result<Self> {
        ensure!(table.len() == 64, "king buckets without mirroring need 64 entries, not {}", table.len());
        Self::of(std::array::from_fn(|king| (table[king], 0)))
    }

    /// From the bucket of each of the 32 squares on files a to d, a1 first. A side whose king is on files e to h sees
    /// the board mirrored. A table of zeros gives mirroring alone.
    ///
    /// # Errors
    /// If the table has another length, or a bucket's number is above 63.
    pub fn mirrored(table: &[usize]) -> Result<Self> {
        ensure!(table.len() == 32, "mirrored king buckets need 32 entries, for files a to d, not {}", table.len());
        Self::of(std::array::from_fn(|king| {
            let flip = if king % 8 > 3 { 7 } else { 0 };
            (table[4 * (king / 8) + ((king % 8) ^ flip)], flip)
        }))
    }

    /// From the bucket and the flip for each square of the king.
    fn of(table: [(usize, usize); 64]) -> Result<Self> {
        let last = table.iter().fold(0, |last, &(bucket, _)| bucket.max(last));
        ensure!(last < 64, "king buckets are numbered from 0 to at most 63, not {last}");
        let views = table.map(|(bucket, file_flip)| KingView { first_feature: 768 * bucket, file_flip });
        Ok(Self { views, count: last + 1 })
    }

    /// How many buckets there are: one more than the highest in the table.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The mover's bucket and the opponent's.
    pub fn buckets(&self, position: &Position) -> [usize; 2] {
        position.kings().map(|king| self.views[king].first_feature / 768)
    }
}

impl Inputs for KingBuckets {
    type Position = Position;

    fn features(&self) -> usize {
        768 * self.count
    }

    fn max_active(&self) -> usize {
        32
    }

    #[inline]
    fn for_each(&self, position: &Position, mut feature: impl FnMut(usize, usize)) {
        let [movers, opponents] = position.kings().map(|king| self.views[king]);
        Chess768.for_each(position, |mover, opponent| feature(movers.feature(mover), opponents.feature(opponent)));
    }
}

/// Output buckets by the number of pieces: `(pieces - 2) / ceil(32 / count)`.
#[derive(Clone, Copy, Debug)]
pub struct MaterialBuckets {
    count: u8,
}

impl MaterialBuckets {
    /// This many buckets.
    ///
    /// # Errors
    /// Unless `count` is from 1 to 32.
    pub fn new(count: usize) -> Result<Self> {
        ensure!((1..=32).contains(&count), "there can be 1 to 32 output buckets, not {count}");
        Ok(Self { count: count as u8 })
    }
}

impl OutputBuckets<Position> for MaterialBuckets {
    fn count(&self) -> usize {
        self.count.into()
    }

    #[inline]
    fn bucket(&self, position: &Position) -> usize {
        ((position.piece_count() as u8 - 2) / 32u8.div_ceil(self.count)).into()
    }
}
