//! The loader: which items go in which batch, and with what randomness.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::FusedIterator;
use std::ops::Range;
use std::sync::Arc;

use sintered_core::internal::sorting::by_name;

use super::cursor::{Cursor, Pass};
use super::fingerprint::{checksum, flattened, spread};
use super::order::{Cuts, Weights, share};
use super::prefetch::Prefetch;
use super::{BatchContext, BatchOrder, Dataset};
use crate::container::Flat;
use crate::module::{BatchSource, Detail, Visitor};
use crate::{Buffer, Device, Generator, Hyper, Result, Stateful, Tensors};

/// Cuts a [`Dataset`] into batches, which worker threads prepare while the model trains.
///
/// Each call of [`iter`](Self::iter) is the next epoch. The batches, and all randomness in them, depend only on the
/// seed and the epoch, never on the number of workers or their timing.
///
/// A loader is [`Stateful`]. Its position is after the last batch that it handed over, and moves to the next epoch when
/// the iterator ends. So a run that is [resumed](crate::train::Checkpoints) sees the batches of an unbroken one.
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
    weights: Option<Weights>,
    order: Option<Box<dyn BatchOrder>>,
    cursor: Cursor,
}

#[derive(Clone, Copy, Debug)]
struct Options {
    batch_size: usize,
    shuffle: bool,
    drop_last: bool,
    workers: usize,
    prefetch: usize,
    device: Option<Device>,
    shard: usize,
    shards: usize,
}

impl<D: Dataset + 'static> DataLoader<D> {
    /// A loader that keeps the items in order and has one worker. Its seed comes from this thread's generator.
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn new(dataset: D, batch_size: usize) -> Self {
        assert!(batch_size > 0, "DataLoader: the batch size must be at least 1");
        let options = Options {
            batch_size,
            shuffle: false,
            drop_last: false,
            workers: 1,
            prefetch: 2,
            device: None,
            shard: 0,
            shards: 1,
        };
        let (dataset, generator) = (Arc::new(dataset), Generator::fork());
        Self { dataset, options, generator, weights: None, order: None, cursor: Cursor::new() }
    }

    /// Whether each epoch has its own random order.
    #[must_use]
    pub fn shuffle(mut self, shuffle: bool) -> Self {
        self.options.shuffle = shuffle;
        self
    }

    /// Fills each epoch by drawing items with replacement, each with a probability in proportion to its weight. An
    /// epoch has as many draws as there are items.
    ///
    /// # Errors
    /// Unless there is a weight for each item, all are finite and at least 0, and one is above 0.
    pub fn weighted(self, weights: impl IntoIterator<Item = f64>) -> Result<Self> {
        Ok(Self { weights: Some(Weights::new(weights, self.dataset.len())?), ..self })
    }

    /// Lets `order` choose which items of an epoch share a batch, and the order of the batches.
    #[must_use]
    pub fn order(self, order: impl BatchOrder + 'static) -> Self {
        Self { order: Some(Box::new(order)), ..self }
    }

    /// Gives only part `index` of `count` of each batch, so that `count` loaders with one seed together see what one
    /// would. The batch size stays that of the whole batch.
    ///
    /// Parts differ in size by at most one item, and every loader gives the same number of batches. Where a batch has
    /// too few items to go round, its first item stands in, with a [`weight`](Self::weight) of 0.
    ///
    /// The shards must agree on the order, so in a program that has set no seed they all have seed 0.
    ///
    /// # Panics
    /// Unless `index < count`.
    #[must_use]
    #[track_caller]
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        assert!(index < count, "DataLoader: there is no shard {index} of {count}; they are counted from 0");
        (self.options.shard, self.options.shards) = (index, count);
        if count > 1 {
            self.generator = self.generator.or_common();
        }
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

    /// The index and the count that [`shard`](Self::shard) was given.
    pub(crate) fn sharding(&self) -> (usize, usize) {
        (self.options.shard, self.options.shards)
    }

    /// The data set.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// How many batches an epoch has. With an [`order`](Self::order), it is the next epoch's that are counted.
    pub fn len(&self) -> usize {
        match self.order {
            Some(_) => self.cuts(self.next_epoch()).len(),
            None => Cuts::even(None, self.dataset.len(), self.options.batch_size, self.options.drop_last).len(),
        }
    }

    /// Whether an epoch has no batches.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The epoch, counted from 0, that the next [`iter`](Self::iter) gives or goes on with.
    pub fn next_epoch(&self) -> u64 {
        self.cursor.next_epoch()
    }

    /// Makes `epoch`, counted from 0, the one that the next [`iter`](Self::iter) gives, from its start.
    pub fn set_epoch(&self, epoch: u64) {
        self.cursor.set_epoch(epoch);
    }

    /// How many items the latest batch counts for: its size, or 0 if it only stands in for an empty
    /// [`shard`](Self::shard). A compiled step can use it as a number.
    pub fn weight(&self) -> &Hyper {
        self.cursor.weight()
    }

    /// Starts the next epoch or, after a position from the middle of one has been loaded, goes on with that.
    pub fn iter(&self) -> Batches<D> {
        self.iter_from(&self.cursor)
    }

    /// The batches of epoch 0, which leave the loader's position alone.
    pub(crate) fn first_epoch(&self) -> Batches<D> {
        self.iter_from(&self.cursor.detached())
    }

    fn iter_from(&self, cursor: &Cursor) -> Batches<D> {
        let (pass, done) = cursor.begin();
        let (number, options) = (pass.epoch(), self.options);
        let (cuts, generator) = (self.cuts(number), self.generator.substream(number).substream(1));
        let positions = done.first().map_or(0, |&done| cuts.len().min(done as usize))..cuts.len();
        let epoch = Arc::new(Epoch { dataset: Arc::clone(&self.dataset), options, number, cuts, generator });
        let first = positions.start;
        let prefetch = Prefetch::start(positions.len(), options.workers, options.prefetch, || {
            let (epoch, mut context) = (Arc::clone(&epoch), epoch.context());
            move |later| epoch.batch(first + later, &mut context)
        });
        Batches { first, positions, prefetch, context: epoch.context(), epoch, pass }
    }

    fn cuts(&self, epoch: u64) -> Cuts {
        let (count, streams) = (self.dataset.len(), self.generator.substream(epoch));
        let Options { batch_size, shuffle, drop_last, .. } = self.options;
        let items = match &self.weights {
            Some(weights) => Some(weights.draw(count, &streams.substream(0))),
            None => shuffle.then(|| {
                let mut items: Vec<_> = (0..count).collect();
                streams.substream(0).shuffle(&mut items);
                items
            }),
        };
        let Some(order) = &self.order else { return Cuts::even(items, count, batch_size, drop_last) };
        let batches = order.batches(items.unwrap_or_else(|| (0..count).collect()), batch_size, &streams.substream(2));
        Cuts::listed(batches, count, if drop_last { batch_size } else { 1 })
    }
}

/// Saves the `seed` and the `position`. A file from a loader with other `items` or another `batch_size` is refused.
/// [`Checkpoints`](crate::train::Checkpoints) also refuse other contents, or another way of drawing the items.
impl<D: Dataset> Stateful for DataLoader<D> {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        visitor.child("seed", &self.generator);
        visitor.child("position", &self.cursor);
        visitor.child("items", &Buffer::fixed(self.dataset.len()));
        visitor.child("batch_size", &Buffer::fixed(self.options.batch_size));
        visitor.show(Detail::Data { source: self, order_matters: true });
    }
}

impl<D: Dataset> BatchSource for DataLoader<D> {
    fn items(&self) -> Option<usize> {
        Some(self.dataset.len())
    }

    fn sample_batch_size(&self) -> usize {
        // Other data sets may rely on the size of batch that they are usually asked for.
        if self.is_in_memory() { self.dataset.len().div_ceil(64).clamp(16, 1 << 16) } else { self.options.batch_size }
    }

    fn is_in_memory(&self) -> bool {
        self.dataset.is_in_memory()
    }

    fn sample(&self, batch_size: usize, first: usize) -> Box<dyn Iterator<Item = Option<Flat>> + '_> {
        let drop_last = self.options.drop_last && !self.is_in_memory();
        let cuts = Cuts::even(None, self.dataset.len(), batch_size, false);
        let mut context = BatchContext::new(0, Generator::new(0));
        Box::new(spread(cuts.len()).skip(first).map(move |position| {
            let indices: Vec<_> = cuts.places(position).collect();
            if drop_last && indices.len() < batch_size {
                return None;
            }
            let make = |context: &mut _| self.dataset.batch(&indices, context);
            context.run(Generator::new(position as u64), "a sample", make).ok().map(|batch| flattened(&batch))
        }))
    }

    fn order(&self) -> BTreeMap<String, String> {
        let Options { batch_size, shuffle, drop_last, .. } = self.options;
        let drawn = self.weights.as_ref().map(|weights| weights.draw(4096, &Generator::new(0)));
        let cut = self.order.as_ref().map(|order| {
            let batches = order.batches((0..self.dataset.len()).collect(), batch_size, &Generator::new(0));
            batches.join(&usize::MAX)
        });
        let shown = |items: Option<Vec<usize>>| match items {
            Some(items) => format!("{:08x}", checksum(items.into_iter().map(|item| item as u64))),
            None => "not set".to_owned(),
        };
        let settings = [
            ("shuffle", shuffle.to_string()),
            ("drop_last", drop_last.to_string()),
            ("weights", shown(drawn)),
            ("order", shown(cut)),
        ];
        by_name(settings.into_iter().map(|(name, value)| (name.to_owned(), value)))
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
    cuts: Cuts,
    /// Each batch draws from the substream of its position.
    generator: Generator,
}

impl<D: Dataset> Epoch<D> {
    fn context(&self) -> BatchContext {
        BatchContext::new(self.number, self.generator.clone())
    }

    /// The places in the epoch's order that are this shard's part of a batch.
    fn part(&self, position: usize) -> Range<usize> {
        share(self.cuts.places(position), self.options.shard, self.options.shards)
    }

    fn batch(&self, position: usize, context: &mut BatchContext) -> Result<D::Batch> {
        let part = self.part(position);
        let first = self.cuts.places(position).start;
        let places = if part.is_empty() { first..first + 1 } else { part };
        let indices: Vec<_> = places.map(|place| self.cuts.item(place)).collect();
        let generator = match (self.generator.substream(position as u64), self.options.shard) {
            (generator, 0) => generator,
            (generator, shard) => generator.substream(shard as u64),
        };
        context.run(generator, format_args!("batch {position}"), |context| {
            let batch = self.dataset.batch(&indices, context)?;
            self.options.device.into_iter().try_fold(batch, Tensors::into_device)
        })
    }
}

/// The batches of one epoch, from [`DataLoader::iter`].
///
/// A batch whose making fails or panics is an `Err` with the cause, in its place; the others still follow. Dropping
/// this stops the workers as soon as they have finished the batches that they are making.
pub struct Batches<D: Dataset> {
    /// The position that the workers started from, and those that are left.
    first: usize,
    positions: Range<usize>,
    prefetch: Prefetch<Result<D::Batch>>,
    epoch: Arc<Epoch<D>>,
    /// For the batches that no worker makes.
    context: BatchContext,
    pass: Pass,
}

impl<D: Dataset + 'static> Iterator for Batches<D> {
    type Item = Result<D::Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(position) = self.positions.next() else {
            self.pass.finish();
            return None;
        };
        self.pass.advance(&[self.positions.start as u64], self.epoch.part(position).len());
        let made = self.prefetch.take(position - self.first);
        Some(made.unwrap_or_else(|| self.epoch.batch(position, &mut self.context)))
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
