//! Data that is read from start to end, because it is too large to index or to hold.

use std::ops::Range;
use std::sync::Arc;

use super::BatchContext;
use crate::{Generator, Result};

/// A source of batches that can be cut into shards, and read on from a saved position. A
/// [`StreamLoader`](super::StreamLoader) reads one.
///
/// ```
/// use sintered::data::{Shard, Stream, StreamLoader, StreamReader};
/// use sintered::prelude::*;
///
/// struct Count(u64);
/// struct Reader(std::ops::Range<u64>);
///
/// impl Stream for Count {
///     type Reader = Reader;
///
///     fn open(&self, shard: &Shard, position: Option<&[u64]>) -> sintered::Result<Reader> {
///         let part = shard.part_of(self.0);
///         Ok(Reader(position.map_or(part.start, |position| position[0])..part.end))
///     }
/// }
///
/// impl StreamReader for Reader {
///     type Batch = Tensor;
///
///     fn read(&mut self, batch_size: usize, _: &mut BatchContext) -> sintered::Result<Option<(Tensor, usize)>> {
///         let items: Vec<i64> = self.0.by_ref().take(batch_size).map(|item| item as i64).collect();
///         Ok((!items.is_empty()).then(|| (Tensor::from_slice(&items, items.len()), items.len())))
///     }
///
///     fn position(&self) -> Vec<u64> {
///         vec![self.0.start]
///     }
/// }
///
/// let loader = StreamLoader::new(Count(7), 2).readers(2);
/// let batches: Vec<Vec<i64>> = loader.iter().map(|batch| batch.unwrap().to_vec()).collect();
/// assert_eq!(batches, [vec![0, 1], vec![4, 5], vec![2, 3], vec![6]]);
/// ```
pub trait Stream: Send + Sync {
    /// What reads one shard for one epoch.
    type Reader: StreamReader;

    /// Opens a shard at its start, or at a [`position`](StreamReader::position) that a reader of the same shard gave.
    /// The shards of an epoch must together hold each item once. It is called on the thread that will read.
    /// Checkpoints also open the whole stream as one shard, to recognise its first batches.
    ///
    /// # Errors
    /// If the data cannot be opened, or `position` does not fit it, as when a file has changed since it was saved.
    fn open(&self, shard: &Shard, position: Option<&[u64]>) -> Result<Self::Reader>;
}

/// Lets several loaders share one stream.
impl<S: Stream + ?Sized> Stream for Arc<S> {
    type Reader = S::Reader;

    fn open(&self, shard: &Shard, position: Option<&[u64]>) -> Result<Self::Reader> {
        S::open(self, shard, position)
    }
}

/// One shard of a [`Stream`], being read.
pub trait StreamReader {
    /// What a batch is made of: any [`Tensors`](crate::Tensors) or, for a loader with a
    /// [`collate`](super::StreamLoader::with_collate) function, anything that the function takes.
    type Batch: Send + 'static;

    /// The next batch of at most `batch_size` items, and how many it has. `None` at the end, if the shard has one.
    ///
    /// # Errors
    /// If the data cannot be read. The loader then ends the epoch.
    fn read(&mut self, batch_size: usize, context: &mut BatchContext) -> Result<Option<(Self::Batch, usize)>>;

    /// All that [`Stream::open`] needs to go on with the same batches as this reader would. It is asked after every
    /// batch, so keep it short: for a shuffle buffer, where the buffer was filled from and how much of it is used.
    fn position(&self) -> Vec<u64>;

    /// How many batches the loader should keep ready besides its `prefetch`. It is asked after every batch.
    ///
    /// A reader that pauses to refill a shuffle buffer can give the number of batches in that buffer. The loader then
    /// holds those, and training goes on during the pause.
    fn read_ahead(&self) -> usize {
        0
    }
}

/// Which part of a [`Stream`] to read, and in which epoch.
#[derive(Clone, Debug)]
pub struct Shard {
    index: usize,
    count: usize,
    epoch: u64,
    generator: Generator,
}

impl Shard {
    /// Shard `index` of `count`, for calling [`Stream::open`] without a loader.
    ///
    /// # Panics
    /// Unless `index < count`.
    #[track_caller]
    pub fn new(index: usize, count: usize, epoch: u64, generator: Generator) -> Self {
        assert!(index < count, "there is no shard {index} of {count}; they are counted from 0");
        Self { index, count, epoch, generator }
    }

    /// Its number, counted from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many shards there are, over all threads and processes.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The epoch, counted from 0.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Randomness that depends only on the loader's seed and the epoch, and so is the same for every shard, as an order
    /// of files needs. Key its [`substream`](Generator::substream)s by the index or a position for the shard's own.
    pub fn generator(&self) -> Generator {
        self.generator.substream(0)
    }

    /// This shard's even part of `0..len`, such as bytes, records or files.
    pub fn part_of(&self, len: u64) -> Range<u64> {
        let start = |index: usize| (u128::from(len) * index as u128).div_ceil(self.count as u128) as u64;
        start(self.index)..start(self.index + 1)
    }
}
