//! The endless stream of shuffled positions.
//!
//! The data is read pass after pass, one block at a time. A block fills the shuffle buffer, is shuffled with a
//! generator that its number chooses, and is handed out in batches. So a block depends only on where it starts, and a
//! run resumes by reading one block again.
//!
//! Every rank reads the same blocks and keeps its own part of each batch. Files of games cannot be cut into shards
//! without reading them, and this way the ranks together see the batches that one process would.

use sintered::data::{BatchContext, Shard, Stream, StreamReader};
use sintered::{Error, Result};

use super::Data;
use super::interleave::InterleavedReader;
use crate::error::ensure;
use crate::formats::FileCursor;
use crate::{Sample, random};

/// The size of a block when nothing is shuffled.
const UNSHUFFLED_BLOCK: usize = 1 << 16;
/// Each batch that is read ahead has some bookkeeping, so no more than one is kept for this many positions.
const FEWEST_POSITIONS_PER_BATCH_AHEAD: usize = 256;

pub(crate) struct PositionStream<P> {
    pub(super) data: Data<P>,
    /// That of all the ranks together.
    pub(super) batch_size: usize,
    pub(super) seed: u64,
}

/// A point between two batches. Checkpoints hold it as [`to_words`](Self::to_words) gives it.
pub(super) struct BufferOffset {
    pub block_number: u64,
    /// How many of the block's positions have been handed out.
    pub used: usize,
    /// Where the block starts in each part of the data.
    pub block_start: Vec<FileCursor>,
}

impl BufferOffset {
    /// Pairs of numbers: the block and how much of it is used, and then each cursor.
    pub fn to_words(&self) -> Vec<u64> {
        let cursors = self.block_start.iter().flat_map(|cursor| [cursor.offset, cursor.context]);
        [self.block_number, self.used as u64].into_iter().chain(cursors).collect()
    }

    /// Refuses words that are not those of data with this many parts.
    pub fn from_words(words: &[u64], part_count: usize) -> Result<Self> {
        ensure!(words.len() == 2 + 2 * part_count, "the saved position is not one in {part_count} files of data");
        let block_start = words[2..].chunks(2).map(|pair| FileCursor { offset: pair[0], context: pair[1] }).collect();
        Ok(Self { block_number: words[0], used: words[1] as usize, block_start })
    }
}

impl<P: Sample> Stream for PositionStream<P> {
    type Reader = ShuffleBuffer<P>;

    fn open(&self, shard: &Shard, position: Option<&[u64]>) -> Result<ShuffleBuffer<P>> {
        let mut reader = InterleavedReader::open(&self.data.parts)?;
        let offset = match position {
            Some(words) => BufferOffset::from_words(words, self.data.parts.len())?,
            None => BufferOffset { block_number: 0, used: 0, block_start: reader.cursors() },
        };
        reader.seek(&offset.block_start);
        Ok(ShuffleBuffer {
            reader,
            block: Vec::new(),
            offset,
            largest_block: 0,
            buffer_size: self.data.buffer_size,
            batch_size: self.batch_size,
            seed: self.seed,
            shard: shard.clone(),
        })
    }
}

pub(crate) struct ShuffleBuffer<P> {
    reader: InterleavedReader<P>,
    /// It is empty until the block at `offset` has been read.
    block: Vec<P>,
    offset: BufferOffset,
    largest_block: usize,
    /// With 0, nothing is shuffled.
    buffer_size: usize,
    batch_size: usize,
    seed: u64,
    shard: Shard,
}

impl<P: Sample> StreamReader for ShuffleBuffer<P> {
    type Batch = Vec<P>;

    fn read(&mut self, _own_size: usize, context: &mut BatchContext) -> Result<Option<(Vec<P>, usize)>> {
        let mut batch = self.next_whole_batch(context)?;
        if self.shard.count() > 1 {
            batch = batch.into_iter().skip(self.shard.index()).step_by(self.shard.count()).collect();
        }
        let count = batch.len();
        Ok(Some((batch, count)))
    }

    fn position(&self) -> Vec<u64> {
        self.offset.to_words()
    }

    /// The loader holds one block's batches, which are trained on while the next block is read.
    fn read_ahead(&self) -> usize {
        self.largest_block / self.batch_size.max(FEWEST_POSITIONS_PER_BATCH_AHEAD)
    }
}

impl<P: Sample> ShuffleBuffer<P> {
    /// A batch may span several blocks.
    fn next_whole_batch(&mut self, context: &BatchContext) -> Result<Vec<P>> {
        let mut batch = Vec::with_capacity(self.batch_size);
        loop {
            if self.block.is_empty() {
                self.fill_block(context)?;
                self.shuffle_block();
            }
            let Some(unused) = self.block.get(self.offset.used..) else {
                return Err(Error::other("the data is not as it was saved"));
            };
            let count = unused.len().min(self.batch_size - batch.len());
            batch.extend_from_slice(&unused[..count]);
            self.offset.used += count;
            if batch.len() == self.batch_size {
                return Ok(batch);
            }
            self.block.clear();
            let block_number = self.offset.block_number + 1;
            self.offset = BufferOffset { block_number, used: 0, block_start: self.reader.cursors() };
        }
    }

    fn fill_block(&mut self, context: &BatchContext) -> Result<()> {
        let size = if self.buffer_size == 0 { UNSHUFFLED_BLOCK } else { self.buffer_size };
        let mut len_at_last_rewind = None;
        while self.block.len() < size {
            ensure!(!context.is_cancelled(), "the loader has been dropped");
            if self.reader.has_ended() {
                // A block ends with its pass, so that no position is in it twice, unless it cannot fill a batch yet.
                if self.block.len() >= self.batch_size {
                    break;
                }
                if len_at_last_rewind == Some(self.block.len()) {
                    return Err(self.reader.no_positions_error());
                }
                len_at_last_rewind = Some(self.block.len());
                self.reader.rewind();
            }
            reserve_for_a_turn(&mut self.block, size)?;
            self.reader.read_turn(&mut self.block)?;
        }
        self.largest_block = self.largest_block.max(self.block.len());
        Ok(())
    }

    fn shuffle_block(&mut self) {
        if self.buffer_size > 0 {
            random::shuffle(&mut random::fast_generator(self.seed, self.offset.block_number), &mut self.block);
        }
    }
}

/// The room doubles, so that little data needs little memory, but it does not grow far past the block's `size`.
fn reserve_for_a_turn<P>(block: &mut Vec<P>, size: usize) -> Result<()> {
    const SLACK: usize = 4096;
    let len = block.len();
    if block.capacity() - len >= SLACK {
        return Ok(());
    }
    let refused = |_| Error::other(format!("there is not enough memory for a shuffle buffer of {size} positions"));
    block.try_reserve_exact(len.min(size - len) + SLACK).map_err(refused)
}
