//! The loader: which items go in which batch, and with what randomness.

use std::fmt;
use std::iter::FusedIterator;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::prefetch::Prefetch;
use super::{BatchContext, Dataset};
use crate::{Device, Error, Generator, Result, Tensors, no_grad, with_generator};

/// Cuts a [`Dataset`] into batches, which worker threads prepare while the model trains.
///
/// Each call of [`iter`](Self::iter) is the next epoch. The batches, and all randomness in them, depend only on the
/// seed and the epoch, never on the number of workers or their timing.
///
/// ```
/// use sintered::prelude::*;
///
/// let data = TensorDataset::new(Tensor::randn([10, 3]), Tensor::zeros([10]))?;
/// let loader = DataLoader::new(data, 4).shuffle(true);
/// let mut sizes = Vec::new();
/// for batch in loader.iter() {
///     sizes.push(batch?.inputs.shape()[0]);
/// }
/// assert_eq!(sizes, [4, 4, 2]);
/// # Ok::<(), sintered::Error>(())
/// ```
pub struct DataLoader<D> {
    dataset: Arc<D>,
    options: Options,
    generator: Generator,
    next_epoch: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
struct Options {
    batch_size: usize,
    shuffle: bool,
    drop_last: bool,
    workers: usize,
    prefetch: usize,
    device: Option<Device>,
}

impl<D: Dataset + 'static> DataLoader<D> {
    /// A loader that keeps the items in order and has one worker. Its seed comes from this thread's generator.
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn new(dataset: D, batch_size: usize) -> Self {
        assert!(batch_size > 0, "DataLoader: the batch size must be at least 1");
        let options = Options { batch_size, shuffle: false, drop_last: false, workers: 1, prefetch: 2, device: None };
        Self { dataset: Arc::new(dataset), options, generator: Generator::fork(), next_epoch: AtomicU64::new(0) }
    }

    /// Whether each epoch has its own random order.
    #[must_use]
    pub fn shuffle(mut self, shuffle: bool) -> Self {
        self.options.shuffle = shuffle;
        self
    }

    /// Whether a last batch that is not full is left out.
    #[must_use]
    pub fn drop_last(mut self, drop_last: bool) -> Self {
        self.options.drop_last = drop_last;
        self
    }

    /// How many threads prepare batches. With 0, each is made on the calling thread when it is asked for.
    #[must_use]
    pub fn workers(mut self, workers: usize) -> Self {
        self.options.workers = workers;
        self
    }

    /// How many batches each worker keeps ready; 2 by default.
    ///
    /// # Panics
    /// If it is 0.
    #[must_use]
    #[track_caller]
    pub fn prefetch(mut self, batches: usize) -> Self {
        assert!(batches > 0, "DataLoader: prefetch must be at least 1; `workers(0)` prepares nothing ahead");
        self.options.prefetch = batches;
        self
    }

    /// Moves every batch to `device`.
    #[must_use]
    pub fn device(mut self, device: Device) -> Self {
        self.options.device = Some(device);
        self
    }

    /// Gives the loader a seed of its own, in place of the one that follows [`manual_seed`](crate::manual_seed).
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { generator: Generator::new(seed), ..self }
    }

    /// The data set.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// How many batches an epoch has.
    pub fn len(&self) -> usize {
        self.options.batches(self.dataset.len())
    }

    /// Whether an epoch has no batches.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Makes `epoch`, counted from 0, the one that the next [`iter`](Self::iter) gives.
    pub fn set_epoch(&self, epoch: u64) {
        self.next_epoch.store(epoch, Relaxed);
    }

    /// Starts the next epoch.
    pub fn iter(&self) -> Batches<D> {
        let epoch = Arc::new(Epoch::new(self, self.next_epoch.fetch_add(1, Relaxed)));
        let Options { workers, prefetch, .. } = self.options;
        let count = self.options.batches(epoch.items);
        let prefetch = Prefetch::start(count, workers, prefetch, || {
            let (epoch, mut context) = (Arc::clone(&epoch), epoch.context());
            move |position| epoch.batch(position, &mut context)
        });
        Batches { positions: 0..count, prefetch, context: epoch.context(), epoch }
    }
}

impl Options {
    fn batches(&self, items: usize) -> usize {
        if self.drop_last { items / self.batch_size } else { items.div_ceil(self.batch_size) }
    }
}

impl<D: Dataset + 'static> IntoIterator for &DataLoader<D> {
    type Item = Result<D::Batch>;
    type IntoIter = Batches<D>;

    fn into_iter(self) -> Batches<D> {
        self.iter()
    }
}

impl<D> fmt::Debug for DataLoader<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataLoader").field("options", &self.options).finish_non_exhaustive()
    }
}

/// All that fixes the batches of one epoch.
struct Epoch<D> {
    dataset: Arc<D>,
    options: Options,
    number: u64,
    items: usize,
    /// The items in their shuffled order, if they are shuffled.
    order: Option<Vec<usize>>,
    /// Each batch draws from the substream of its position.
    generator: Generator,
}

impl<D: Dataset> Epoch<D> {
    fn new(loader: &DataLoader<D>, number: u64) -> Self {
        let (items, streams) = (loader.dataset.len(), loader.generator.substream(number));
        let order = loader.options.shuffle.then(|| {
            let mut order: Vec<_> = (0..items).collect();
            streams.substream(0).shuffle(&mut order);
            order
        });
        let (dataset, generator) = (Arc::clone(&loader.dataset), streams.substream(1));
        Self { dataset, options: loader.options, number, items, order, generator }
    }

    fn context(&self) -> BatchContext {
        BatchContext::new(self.number, self.generator.clone())
    }

    fn batch(&self, position: usize, context: &mut BatchContext) -> Result<D::Batch> {
        let places = (position * self.options.batch_size..self.items).take(self.options.batch_size);
        let indices: Vec<_> = places.map(|place| self.order.as_ref().map_or(place, |order| order[place])).collect();
        let generator = self.generator.substream(position as u64);
        (context.epoch, context.generator) = (self.number, generator.clone());
        let make = || {
            let batch = self.dataset.batch(&indices, context)?;
            self.options.device.into_iter().try_fold(batch, Tensors::into_device)
        };
        catch_unwind(AssertUnwindSafe(|| with_generator(&generator, || no_grad(make)))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
            let (epoch, cause) = (self.number, text.unwrap_or("no message"));
            Err(Error::invalid("DataLoader", format!("batch {position} of epoch {epoch} panicked: {cause}")))
        })
    }
}

/// The batches of one epoch, from [`DataLoader::iter`].
///
/// A batch whose making fails or panics is an `Err` with the cause, in its place; the others still follow. Dropping
/// this stops the workers as soon as they have finished the batches that they are making.
pub struct Batches<D: Dataset> {
    positions: Range<usize>,
    prefetch: Prefetch<Result<D::Batch>>,
    epoch: Arc<Epoch<D>>,
    /// For the batches that no worker makes.
    context: BatchContext,
}

impl<D: Dataset + 'static> Iterator for Batches<D> {
    type Item = Result<D::Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        let position = self.positions.next()?;
        Some(self.prefetch.take(position).unwrap_or_else(|| self.epoch.batch(position, &mut self.context)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.positions.size_hint()
    }
}

impl<D: Dataset + 'static> ExactSizeIterator for Batches<D> {}

impl<D: Dataset + 'static> FusedIterator for Batches<D> {}

impl<D: Dataset> fmt::Debug for Batches<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").field("epoch", &self.epoch.number).field("positions", &self.positions).finish()
    }
}
