//! The loader and its iterator, whatever the source of the batches.

use std::fmt;
use std::iter::FusedIterator;
use std::marker::PhantomData;

use super::dataset_epoch::{self, DatasetEpoch};
use super::options::LoaderOptions;
use super::position::LoaderPosition;
use super::sample::LoaderData;
use super::stream_epoch::StreamEpoch;
use super::untyped::{BoxedBatch, UntypedSource, unbox};
use crate::module::{Detail, Visitor};
use crate::{Buffer, Device, Generator, Hyper, Result, Stateful};

/// Prepares batches on other threads while the model trains. Make one as a [`DataLoader`](super::DataLoader), for a
/// data set, or as a [`StreamLoader`](super::StreamLoader), for a stream.
///
/// Each call of [`iter`](Self::iter) is the next epoch. The batches, and all randomness in them, depend on the seed and
/// the epoch, never on the number of workers or their timing.
///
/// A loader is [`Stateful`]. Its position is after the last batch that it handed over, and moves to the next epoch when
/// the iterator ends. So a run that is resumed from a checkpoint sees the batches of an unbroken one.
pub struct BatchLoader<S> {
    pub(super) source: S,
    pub(super) untyped: UntypedLoader,
}

/// What a [`BatchLoader`] reads: a [`DatasetSource`](super::DatasetSource) or a [`StreamSource`](super::StreamSource).
pub trait BatchSource: Send + Sync + 'static {
    /// What a batch is made of.
    type Batch: Send + 'static;
}

impl<S: BatchSource> BatchLoader<S> {
    /// How many threads prepare batches. It never changes them.
    ///
    /// A data set has 1 by default. With 0, each of its batches is made on the calling thread when it is asked for.
    ///
    /// A stream has this many for each reader, and they run its [`collate`](super::StreamLoader::with_collate)
    /// function. With 0, the reader's own thread does that.
    #[must_use]
    pub fn workers(mut self, workers: usize) -> Self {
        self.untyped.options.workers = workers;
        self
    }

    /// How many batches each worker or reader keeps ready; 2 by default.
    ///
    /// # Panics
    /// If it is 0.
    #[must_use]
    #[track_caller]
    pub fn prefetch(mut self, batches: usize) -> Self {
        self.untyped.set_prefetch(batches);
        self
    }

    /// Moves every batch to `device`, on the thread that prepares it.
    #[must_use]
    pub fn device(mut self, device: Device) -> Self {
        self.untyped.options.device = Some(device);
        self
    }

    /// Gives the loader a seed of its own, in place of the one that follows [`manual_seed`](crate::manual_seed).
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.untyped.options.seed = Generator::new(seed);
        self
    }

    /// Makes this loader number `index` of `count` that share the data, such as one for each rank. The batch size stays
    /// that of all of them together. They must agree on the order, so in a program that has set no seed they all have
    /// seed 0.
    ///
    /// With a data set, each gives its part of every batch, so together they see what one loader would. Parts differ in
    /// size by at most one item, and every loader gives the same number of batches. Where a batch has too few items to
    /// go round, its first item stands in, with a [`weight`](Self::weight) of 0.
    ///
    /// With a stream, each reads its own shards, in batches of its even part of the batch size, and at least one item.
    ///
    /// # Panics
    /// Unless `index < count`.
    #[must_use]
    #[track_caller]
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        self.untyped.set_shard(index, count);
        self
    }

    /// Keeps checkpoints from taking a sample of the data, for a caller that recognises its data in another way.
    #[doc(hidden)]
    #[must_use]
    pub fn without_fingerprint(mut self) -> Self {
        self.untyped.options.is_fingerprinted = false;
        self
    }

    /// The epoch, counted from 0, that the next [`iter`](Self::iter) gives or goes on with.
    pub fn next_epoch(&self) -> u64 {
        self.untyped.position.next_epoch()
    }

    /// Makes `epoch`, counted from 0, the one that the next [`iter`](Self::iter) gives, from its start.
    pub fn set_epoch(&self, epoch: u64) {
        self.untyped.position.set(epoch, &[]);
    }

    /// How many items the latest batch counts for: its size, or 0 if it only stands in for an empty
    /// [`shard`](Self::shard). A compiled step can use it as a number.
    pub fn weight(&self) -> &Hyper {
        self.untyped.position.weight()
    }

    /// Starts the next epoch or, after a position from the middle of one has been loaded, goes on with that.
    pub fn iter(&self) -> Batches<S> {
        Batches { boxed: self.untyped.start_epoch(&self.untyped.position), source: PhantomData }
    }

    /// The batches of epoch 0, which leave the loader's position alone.
    pub(crate) fn iter_first_epoch(&self) -> Batches<S> {
        Batches { boxed: self.untyped.start_epoch(&self.untyped.position.detached()), source: PhantomData }
    }

    /// How many batches the next epoch has, which a stream does not know.
    pub(crate) fn known_len(&self) -> Option<usize> {
        self.untyped.batch_count()
    }

    /// The index and the count that [`shard`](Self::shard) was given.
    pub(crate) fn shard_index_and_count(&self) -> (usize, usize) {
        (self.untyped.options.shard_index, self.untyped.options.shard_count)
    }
}

/// Saves the `seed` and the `position`. A file is refused if it has another `batch_size`, other `items` (of a data
/// set), or other `readers` or `shards` (of a stream). `Checkpoints` also refuse other contents, or another way of
/// drawing the items.
impl<S: BatchSource> Stateful for BatchLoader<S> {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        self.untyped.visit_state(visitor);
    }
}

impl<S: BatchSource> IntoIterator for &BatchLoader<S> {
    type Item = Result<S::Batch>;
    type IntoIter = Batches<S>;

    fn into_iter(self) -> Batches<S> {
        self.iter()
    }
}

impl<S> fmt::Debug for BatchLoader<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(self.untyped.name()).field("options", &self.untyped.options).finish_non_exhaustive()
    }
}

/// The batches of one epoch, from [`BatchLoader::iter`].
///
/// A batch whose making fails or panics is an `Err` with the cause. A data set's other batches still follow it. For a
/// stream it is the last item, and the position stays before it.
///
/// Dropping this stops the threads as soon as they have finished the batches that they are making.
pub struct Batches<S> {
    boxed: BoxedBatches,
    source: PhantomData<fn() -> S>,
}

type BoxedBatches = Box<dyn Iterator<Item = Result<BoxedBatch>> + Send>;

impl<S: BatchSource> Iterator for Batches<S> {
    type Item = Result<S::Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.boxed.next()?.map(|batch| unbox(batch)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.boxed.size_hint()
    }
}

impl<S: BatchSource> FusedIterator for Batches<S> {}

impl<S> fmt::Debug for Batches<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").field("remaining", &self.boxed.size_hint().1).finish_non_exhaustive()
    }
}

/// All of a [`BatchLoader`] that does not depend on its types.
pub(super) struct UntypedLoader {
    source: UntypedSource,
    pub options: LoaderOptions,
    pub position: LoaderPosition,
}

impl UntypedLoader {
    #[track_caller]
    pub fn new(source: UntypedSource, batch_size: usize) -> Self {
        let loader = Self { source, options: LoaderOptions::new(batch_size), position: LoaderPosition::new() };
        assert!(batch_size > 0, "{}: the batch size must be at least 1", loader.name());
        loader
    }

    /// The name by which users know it.
    fn name(&self) -> &'static str {
        match self.source {
            UntypedSource::Dataset(_) => "DataLoader",
            UntypedSource::Stream(_) => "StreamLoader",
        }
    }

    #[track_caller]
    fn set_prefetch(&mut self, batches: usize) {
        let hint = match self.source {
            UntypedSource::Dataset(_) => "; `workers(0)` prepares nothing ahead",
            UntypedSource::Stream(_) => "",
        };
        assert!(batches > 0, "{}: prefetch must be at least 1{hint}", self.name());
        self.options.prefetch = batches;
    }

    #[track_caller]
    fn set_shard(&mut self, index: usize, count: usize) {
        assert!(index < count, "{}: there is no shard {index} of {count}; they are counted from 0", self.name());
        self.options.shard_index = index;
        self.options.shard_count = count;
        if count > 1 {
            self.options.seed = self.options.seed.or_common();
        }
    }

    fn batch_count(&self) -> Option<usize> {
        let UntypedSource::Dataset(dataset) = &self.source else { return None };
        Some(dataset_epoch::batch_count(&**dataset, &self.options, self.position.next_epoch()))
    }

    fn start_epoch(&self, position: &LoaderPosition) -> BoxedBatches {
        let (start, progress) = position.begin_epoch();
        match &self.source {
            UntypedSource::Dataset(dataset) => Box::new(DatasetEpoch::start(dataset, &self.options, &start, progress)),
            UntypedSource::Stream(stream) => Box::new(StreamEpoch::start(stream, &self.options, &start, progress)),
        }
    }

    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        let options = &self.options;
        visitor.child("seed", &options.seed);
        visitor.child("position", &self.position);
        // The position means something only with these sizes, so a file that has others is refused.
        visitor.child("batch_size", &Buffer::fixed(options.batch_size));
        match &self.source {
            UntypedSource::Dataset(dataset) => visitor.child("items", &Buffer::fixed(dataset.item_count())),
            UntypedSource::Stream(_) => {
                visitor.child("readers", &Buffer::fixed(options.readers));
                visitor.child("shards", &Buffer::fixed(options.shard_count));
            }
        }
        if options.is_fingerprinted {
            let data = LoaderData { source: self.source.clone(), options: options.clone(), order_matters: true };
            visitor.show(Detail::Data(&data));
        }
    }
}
