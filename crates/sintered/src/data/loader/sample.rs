//! A fixed sample of a loader's data, by which a checkpoint recognises that data again.
//!
//! A sample does not depend on the loader's seed, shard or position. Its batches are made with fixed generators, so
//! random augmentation gives the same each time.

use super::options::LoaderOptions;
use super::untyped::{CollatedStream, UntypedDataset, UntypedSource};
use crate::Generator;
use crate::container::Flat;
use crate::data::order::EpochPlan;
use crate::data::{BatchContext, Shard};

/// The data behind a loader. A loader shows it to whatever walks over its state.
#[derive(Clone)]
pub(crate) struct LoaderData {
    pub(super) source: UntypedSource,
    pub(super) options: LoaderOptions,
    /// It is false for data that is only scored.
    pub order_matters: bool,
}

/// What decides which items of a data set share a batch.
pub(crate) struct OrderSample {
    pub shuffle: bool,
    pub drop_last: bool,
    /// Some items that are drawn by the sampling weights, if there are weights.
    pub drawn_items: Option<Vec<usize>>,
    /// The batches of the user's own order, if there is one, with `usize::MAX` between them.
    pub ordered_items: Option<Vec<usize>>,
}

/// The batches of a sample. One that cannot be made is `None`.
type SampleBatches<'a> = Box<dyn Iterator<Item = Option<Flat>> + 'a>;

impl LoaderData {
    fn dataset(&self) -> Option<&dyn UntypedDataset> {
        match &self.source {
            UntypedSource::Dataset(dataset) => Some(&**dataset),
            UntypedSource::Stream(_) => None,
        }
    }

    /// How many items there are, which a stream does not know.
    pub fn item_count(&self) -> Option<usize> {
        self.dataset().map(UntypedDataset::item_count)
    }

    /// Whether a batch costs no more than a copy, so that a sample may be large.
    pub fn is_in_memory(&self) -> bool {
        self.dataset().is_some_and(UntypedDataset::has_items_in_memory)
    }

    /// The batch size to take a sample with.
    pub fn sample_batch_size(&self) -> usize {
        match self.item_count() {
            Some(items) if self.is_in_memory() => items.div_ceil(64).clamp(16, 1 << 16),
            // Other sources may rely on the size of batch that they are usually asked for.
            _ => self.options.batch_size,
        }
    }

    /// The sample's batches, from number `first` on.
    pub fn sample(&self, batch_size: usize, first: usize) -> SampleBatches<'_> {
        match &self.source {
            UntypedSource::Dataset(dataset) => {
                let drop_last = self.options.item_order.drop_last && !self.is_in_memory();
                sample_dataset(&**dataset, batch_size, drop_last, first)
            }
            UntypedSource::Stream(stream) => sample_stream(stream, batch_size, first),
        }
    }

    /// `None` for a stream, which decides its own order.
    pub fn order(&self) -> Option<OrderSample> {
        const DRAWS: usize = 4096;
        let (items, order) = (self.item_count()?, &self.options.item_order);
        let drawn_items = order.weights.as_ref().map(|weights| weights.draw(DRAWS, &Generator::new(0)));
        let ordered_items = order.batch_order.as_ref().map(|order| {
            order.batches((0..items).collect(), self.options.batch_size, &Generator::new(0)).join(&usize::MAX)
        });
        Some(OrderSample { shuffle: order.shuffle, drop_last: order.drop_last, drawn_items, ordered_items })
    }
}

/// Runs of neighbouring items from all over the data set.
fn sample_dataset(dataset: &dyn UntypedDataset, batch_size: usize, drop_last: bool, first: usize) -> SampleBatches<'_> {
    let plan = EpochPlan::in_order(dataset.item_count(), batch_size, false);
    let mut context = BatchContext::new(0, Generator::new(0));
    Box::new(evenly_spread(plan.batch_count()).skip(first).map(move |number| {
        let indices: Vec<usize> = plan.slots(number).collect();
        if drop_last && indices.len() < batch_size {
            return None;
        }
        context.begin_batch(number as u64, Generator::new(number as u64));
        let batch = context.run(&"a sample", |context| dataset.boxed_batch(&indices, context)).ok()?;
        Some(batch.to_flat())
    }))
}

/// The start of the stream, read as one shard. The stream's end counts as an empty batch, so that another length shows.
fn sample_stream(source: &CollatedStream, batch_size: usize, first: usize) -> SampleBatches<'_> {
    let mut context = BatchContext::new(0, Generator::new(0));
    let whole = Shard::new(0, 1, 0, Generator::new(0));
    let mut still_open = context.run(&"opening a sample", |_| source.stream.open_boxed(&whole, None)).ok();
    let batches = (0..).map_while(move |number| {
        let mut reader = still_open.take()?;
        context.begin_batch(number, Generator::new(number + 1));
        let read = context.run(&"a sample", |context| {
            let raw = reader.read(batch_size, context)?;
            raw.map(|(raw, _)| (source.collate)(raw, context)).transpose()
        });
        let Some(batch) = read.ok()? else { return Some(Flat::default()) };
        still_open = Some(reader);
        Some(batch.to_flat())
    });
    Box::new(batches.map(Some).skip(first))
}

/// Each of `0..count` once, starting with the last. Any first few are spread evenly, since the stride between them is
/// near `count` over the golden ratio.
fn evenly_spread(count: usize) -> impl Iterator<Item = usize> {
    let near_golden = (count as f64 * 0.618) as usize;
    // A stride that shares no factor with the count reaches every number.
    let stride = (near_golden..count).find(|&stride| greatest_common_divisor(count, stride) == 1).unwrap_or(1);
    (0..count).map(move |turn| count - 1 - (turn as u128 * stride as u128 % count as u128) as usize)
}

/// Euclid's algorithm.
fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_even_spread_has_each_number_once() {
        for count in 0..100 {
            let mut numbers: Vec<_> = super::evenly_spread(count).collect();
            numbers.sort_unstable();
            assert!(numbers.into_iter().eq(0..count));
        }
    }
}
