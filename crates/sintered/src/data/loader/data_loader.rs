//! The loader of a data set: its constructor, and the options that choose which items share a batch.

use std::sync::Arc;

use super::batch_loader::{BatchLoader, BatchSource, Batches, UntypedLoader};
use super::untyped::UntypedSource;
use crate::Result;
use crate::data::order::SamplingWeights;
use crate::data::{BatchOrder, Dataset};

/// Cuts a [`Dataset`] into batches, which worker threads prepare while the model trains. [`BatchLoader`] describes its
/// epochs and its saved position, and lists all its methods.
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
pub type DataLoader<D> = BatchLoader<DatasetSource<D>>;

/// The data set of a [`DataLoader`].
#[derive(Debug)]
pub struct DatasetSource<D>(Arc<D>);

impl<D: Dataset + 'static> BatchSource for DatasetSource<D> {
    type Batch = D::Batch;
}

impl<D: Dataset + 'static> DataLoader<D> {
    /// A loader that keeps the items in order and has one worker. Its seed comes from this thread's generator.
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn new(dataset: D, batch_size: usize) -> Self {
        let dataset = Arc::new(dataset);
        let untyped = UntypedLoader::new(UntypedSource::Dataset(dataset.clone()), batch_size);
        Self { source: DatasetSource(dataset), untyped }
    }

    /// Whether each epoch has its own random order.
    #[must_use]
    pub fn shuffle(mut self, shuffle: bool) -> Self {
        self.untyped.options.item_order.shuffle = shuffle;
        self
    }

    /// Fills each epoch by drawing items with replacement, each with a probability in proportion to its weight. An
    /// epoch has as many draws as there are items.
    ///
    /// # Errors
    /// Unless there is a weight for each item, all are finite and at least 0, and one is above 0.
    pub fn weighted(mut self, weights: impl IntoIterator<Item = f64>) -> Result<Self> {
        let weights = SamplingWeights::new(&mut weights.into_iter(), self.dataset().len())?;
        self.untyped.options.item_order.weights = Some(weights);
        Ok(self)
    }

    /// Lets `order` choose which items of an epoch share a batch, and the order of the batches.
    #[must_use]
    pub fn order(mut self, order: impl BatchOrder + 'static) -> Self {
        self.untyped.options.item_order.batch_order = Some(Arc::new(order));
        self
    }

    /// Whether a last batch that is not full is left out.
    #[must_use]
    pub fn drop_last(mut self, drop_last: bool) -> Self {
        self.untyped.options.item_order.drop_last = drop_last;
        self
    }

    /// The data set.
    pub fn dataset(&self) -> &D {
        &self.source.0
    }

    /// How many batches an epoch has. With an [`order`](Self::order), it is the next epoch's that are counted.
    pub fn len(&self) -> usize {
        self.known_len().expect("a data set has a length")
    }

    /// Whether an epoch has no batches.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<D: Dataset + 'static> ExactSizeIterator for Batches<DatasetSource<D>> {}
