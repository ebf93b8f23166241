//! Which items of a data set an epoch has, in what order, and how they are cut into batches.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use sintered_core::internal::require;

use crate::{Generator, Result};

/// Cuts an epoch into batches in a way of your own, for [`DataLoader::order`](super::DataLoader::order). Any closure of
/// the same form is one.
///
/// ```
/// use sintered::prelude::*;
///
/// let data = TensorDataset::new(Tensor::zeros([5]), Tensor::arange(5))?;
/// let even_then_odd = |items: Vec<usize>, _batch_size: usize, _: &Generator| {
///     let (even, odd) = items.into_iter().partition(|item| item % 2 == 0);
///     vec![even, odd]
/// };
/// let loader = DataLoader::new(data, 3).order(even_then_odd);
/// assert_eq!(loader.iter().next().unwrap()?.targets.to_vec::<i64>(), [0, 2, 4]);
/// # Ok::<(), sintered::Error>(())
/// ```
pub trait BatchOrder: Send + Sync {
    /// The indices of each batch, given those of the epoch after any shuffling or weighted drawing.
    ///
    /// The result must depend on the arguments alone, or a resumed run would differ. Batches may have any size. The
    /// loader leaves out empty ones and, with `drop_last`, all that are smaller than `batch_size`.
    fn batches(&self, items: Vec<usize>, batch_size: usize, generator: &Generator) -> Vec<Vec<usize>>;
}

impl<F: Fn(Vec<usize>, usize, &Generator) -> Vec<Vec<usize>> + Send + Sync> BatchOrder for F {
    fn batches(&self, items: Vec<usize>, batch_size: usize, generator: &Generator) -> Vec<Vec<usize>> {
        self(items, batch_size, generator)
    }
}

/// A loader's settings that decide which items share a batch.
#[derive(Clone, Default)]
pub(super) struct ItemOrder {
    pub shuffle: bool,
    pub drop_last: bool,
    /// With these, items are drawn and not shuffled.
    pub weights: Option<SamplingWeights>,
    pub batch_order: Option<Arc<dyn BatchOrder>>,
}

impl ItemOrder {
    /// The batches of the epoch that has this generator.
    pub fn plan(&self, item_count: usize, batch_size: usize, epoch_generator: &Generator) -> EpochPlan {
        let items = self.random_items(item_count, &epoch_generator.substream(0));
        let Some(batch_order) = &self.batch_order else {
            return EpochPlan { items, ..EpochPlan::in_order(item_count, batch_size, self.drop_last) };
        };
        let items = items.unwrap_or_else(|| (0..item_count).collect());
        let mut batches = batch_order.batches(items, batch_size, &epoch_generator.substream(2));
        let smallest_kept = if self.drop_last { batch_size } else { 1 };
        batches.retain(|batch| batch.len() >= smallest_kept);
        EpochPlan::of_batches(batches, item_count)
    }

    /// `None` if the items stay in their order.
    fn random_items(&self, item_count: usize, generator: &Generator) -> Option<Vec<usize>> {
        if let Some(weights) = &self.weights {
            return Some(weights.draw(item_count, generator));
        }
        self.shuffle.then(|| shuffled_indices(item_count, generator))
    }
}

impl fmt::Debug for ItemOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shuffle, drop_last, .. } = self;
        f.debug_struct("ItemOrder").field("shuffle", shuffle).field("drop_last", drop_last).finish_non_exhaustive()
    }
}

/// The numbers below `count`, in a random order.
pub(super) fn shuffled_indices(count: usize, generator: &Generator) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..count).collect();
    generator.shuffle(&mut indices);
    indices
}

/// How likely each item is to be drawn.
#[derive(Clone)]
pub(super) struct SamplingWeights {
    running_sums: Arc<Vec<f64>>,
}

impl SamplingWeights {
    pub fn new(weights: &mut dyn Iterator<Item = f64>, items: usize) -> Result<Self> {
        const OP: &str = "DataLoader::weighted";
        let (mut sums, mut total) = (Vec::with_capacity(items), 0.0);
        for (item, weight) in weights.enumerate() {
            require!(item < items, OP, "there are more weights than the {items} items");
            require!(weight >= 0.0 && weight.is_finite(), OP, "weight {item} is {weight}, not finite and at least 0");
            total += weight;
            sums.push(total);
        }
        require!(sums.len() == items, OP, "there are {} weights for {items} items", sums.len());
        require!(total.is_normal(), OP, "the weights add up to {total}, so nothing can be drawn");
        Ok(Self { running_sums: Arc::new(sums) })
    }

    /// Draws `count` items with replacement, by inverse transform sampling.
    pub fn draw(&self, count: usize, generator: &Generator) -> Vec<usize> {
        let total = self.running_sums[self.running_sums.len() - 1];
        let draw_one = |_| {
            // The product may round up to the total, which belongs to no item.
            let point = (generator.uniform() * total).min(total.next_down());
            self.running_sums.partition_point(|&sum| sum <= point)
        };
        (0..count).map(draw_one).collect()
    }
}

/// The batches of an epoch: a row of slots that each hold an item, and the range of slots that each batch has.
pub(super) struct EpochPlan {
    /// The item in each slot, or `None` if slot `i` holds item `i`.
    items: Option<Vec<usize>>,
    bounds: BatchBounds,
}

enum BatchBounds {
    /// All batches but the last have `batch_size` slots.
    Even { batch_size: usize, slot_count: usize },
    /// The start of each batch, and the end of the last.
    Listed(Vec<usize>),
}

impl EpochPlan {
    pub fn in_order(item_count: usize, batch_size: usize, drop_last: bool) -> Self {
        let dropped = if drop_last { item_count % batch_size } else { 0 };
        Self { items: None, bounds: BatchBounds::Even { batch_size, slot_count: item_count - dropped } }
    }

    fn of_batches(batches: Vec<Vec<usize>>, item_count: usize) -> Self {
        let (mut items, mut bounds) = (Vec::new(), vec![0]);
        for batch in batches {
            items.extend(batch);
            bounds.push(items.len());
        }
        if let Some(item) = items.iter().find(|&&item| item >= item_count) {
            panic!("DataLoader: the batch order gave item {item}, but there are {item_count}");
        }
        Self { items: Some(items), bounds: BatchBounds::Listed(bounds) }
    }

    pub fn batch_count(&self) -> usize {
        match &self.bounds {
            BatchBounds::Even { batch_size, slot_count } => slot_count.div_ceil(*batch_size),
            BatchBounds::Listed(bounds) => bounds.len() - 1,
        }
    }

    pub fn slots(&self, batch: usize) -> Range<usize> {
        match self.bounds {
            BatchBounds::Even { batch_size, slot_count } => {
                let start = batch * batch_size;
                start..start.saturating_add(batch_size).min(slot_count)
            }
            BatchBounds::Listed(ref bounds) => bounds[batch]..bounds[batch + 1],
        }
    }

    pub fn item(&self, slot: usize) -> usize {
        self.items.as_ref().map_or(slot, |items| items[slot])
    }
}
