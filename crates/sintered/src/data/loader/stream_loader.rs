//! The loader of a stream: its constructors, and the options for its readers.

use std::marker::PhantomData;
use std::sync::Arc;

use super::batch_loader::{BatchLoader, BatchSource, UntypedLoader};
use super::stream_epoch::{ReaderPosition, StreamPosition};
use super::untyped::{BoxedBatch, CollatedStream, RawBatch, UntypedSource, unbox};
use crate::data::{BatchContext, Stream, StreamReader};
use crate::{Result, Tensors};

/// Reads a [`Stream`] on threads of its own, holding only a few batches at a time. [`BatchLoader`] describes its epochs
/// and its saved position, and lists all its methods.
///
/// The batches depend on the number of readers and shards too. It goes on from a loaded position without reading what
/// came before.
///
/// `B` is the type of its batches. That is the reader's, unless it has a [`collate`](Self::with_collate) function.
pub type StreamLoader<S, B = <<S as Stream>::Reader as StreamReader>::Batch> = BatchLoader<StreamSource<S, B>>;

/// The stream of a [`StreamLoader`].
#[derive(Debug)]
pub struct StreamSource<S, B> {
    stream: Arc<S>,
    batch: PhantomData<fn() -> B>,
}

impl<S: Stream + 'static, B: Send + 'static> BatchSource for StreamSource<S, B> {
    type Batch = B;
}

impl<S: Stream + 'static, B: Tensors + Send + 'static> StreamLoader<S, B> {
    /// A loader with one reader, whose batches are those that the reader gives. Its seed comes from this thread's
    /// generator.
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn new(stream: S, batch_size: usize) -> Self
    where
        S::Reader: StreamReader<Batch = B>,
    {
        Self::with_collate(stream, batch_size, |batch, _| Ok(batch)).workers(0)
    }

    /// A loader whose reader gives plain values, such as records, of which `collate` makes a batch of tensors.
    ///
    /// It has one reader and one worker. Reading a shard is serial, but any number of [`workers`](Self::workers) can
    /// collate side by side, and the batches keep their order.
    ///
    /// ```
    /// use std::ops::Range;
    ///
    /// use sintered::data::{Shard, Stream, StreamLoader, StreamReader};
    /// use sintered::prelude::*;
    ///
    /// struct Numbers;
    /// struct Reader(Range<u64>);
    ///
    /// impl Stream for Numbers {
    ///     type Reader = Reader;
    ///
    ///     fn open(&self, shard: &Shard, position: Option<&[u64]>) -> sintered::Result<Reader> {
    ///         let part = shard.part_of(5);
    ///         Ok(Reader(position.map_or(part.start, |position| position[0])..part.end))
    ///     }
    /// }
    ///
    /// impl StreamReader for Reader {
    ///     type Batch = Vec<u64>;
    ///
    ///     fn read(&mut self, size: usize, _: &mut BatchContext) -> sintered::Result<Option<(Vec<u64>, usize)>> {
    ///         let numbers: Vec<u64> = self.0.by_ref().take(size).collect();
    ///         let count = numbers.len();
    ///         Ok((count > 0).then_some((numbers, count)))
    ///     }
    ///
    ///     fn position(&self) -> Vec<u64> {
    ///         vec![self.0.start]
    ///     }
    /// }
    ///
    /// let loader = StreamLoader::with_collate(Numbers, 2, |numbers, _| {
    ///     Ok(Tensor::from_vec(numbers.iter().map(|&n| (n * n) as i64).collect(), [numbers.len()]))
    /// });
    /// let squares: Vec<Vec<i64>> = loader.workers(3).iter().map(|batch| batch.unwrap().to_vec()).collect();
    /// assert_eq!(squares, [vec![0, 1], vec![4, 9], vec![16]]);
    /// ```
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn with_collate(
        stream: S,
        batch_size: usize,
        collate: impl Fn(<S::Reader as StreamReader>::Batch, &mut BatchContext) -> Result<B> + Send + Sync + 'static,
    ) -> Self {
        let stream = Arc::new(stream);
        let collate = Arc::new(move |raw: RawBatch, context: &mut BatchContext| -> Result<BoxedBatch> {
            Ok(Box::new(collate(unbox(raw), context)?))
        });
        let source = UntypedSource::Stream(CollatedStream { stream: stream.clone(), collate });
        Self { source: StreamSource { stream, batch: PhantomData }, untyped: UntypedLoader::new(source, batch_size) }
    }

    /// How many threads read, each a shard of its own. Unlike the number of workers, this changes the batches.
    ///
    /// # Panics
    /// If it is 0.
    #[must_use]
    #[track_caller]
    pub fn readers(mut self, readers: usize) -> Self {
        assert!(readers > 0, "StreamLoader: there must be at least 1 reader");
        self.untyped.options.readers = readers;
        self
    }

    /// The stream.
    pub fn stream(&self) -> &S {
        &self.source.stream
    }

    /// Makes the next [`iter`](Self::iter) go on with epoch 0 as if its only reader had given `batches_given` batches,
    /// and then this [`position`](StreamReader::position). After 0 batches, that is the start of the stream.
    #[doc(hidden)]
    pub fn seek(&self, batches_given: u64, position: Vec<u64>) {
        let readers = vec![ReaderPosition { batches_given, words: position }];
        self.untyped.position.set(0, &StreamPosition { turn: 0, readers }.to_words());
    }
}
