//! One epoch of a data set. Its batches are planned at the start, so the workers can make them in any order.
//!
//! The position within the epoch is one number: how many batches have been handed over.

use std::ops::Range;
use std::sync::Arc;

use super::options::LoaderOptions;
use super::position::{EpochProgress, EpochStart};
use super::prefetch::{PrefetchQueue, Prefetcher};
use super::untyped::{BoxedBatch, UntypedDataset};
use crate::data::BatchContext;
use crate::data::order::EpochPlan;
use crate::{Generator, Result};

/// The batches of one epoch. One that fails is an `Err` in its place, and the others still follow.
pub(super) struct DatasetEpoch {
    /// The numbers of the batches that have not been handed over.
    remaining: Range<usize>,
    /// `None` if there are no workers, or the system refused their threads.
    prefetcher: Option<Prefetcher<Result<BoxedBatch>>>,
    maker: Arc<BatchMaker>,
    /// For making batches on the calling thread, if there is no prefetcher.
    context: BatchContext,
    progress: EpochProgress,
}

impl DatasetEpoch {
    pub fn start(
        dataset: &Arc<dyn UntypedDataset>,
        options: &LoaderOptions,
        start: &EpochStart,
        progress: EpochProgress,
    ) -> Self {
        let maker = Arc::new(BatchMaker {
            dataset: Arc::clone(dataset),
            options: options.clone(),
            epoch: start.epoch,
            plan: plan_epoch(&**dataset, options, start.epoch),
            generator: options.batch_generator(start.epoch),
        });
        let batch_count = maker.plan.batch_count();
        let handed_over = start.within_epoch.first().map_or(0, |&batches| batches as usize);
        let remaining = handed_over.min(batch_count)..batch_count;

        let workers = options.workers.min(remaining.len());
        let mut prefetcher = None;
        if workers > 0 {
            let maker = Arc::clone(&maker);
            let work = move |queue: &PrefetchQueue<_>| maker.work(queue);
            prefetcher = Prefetcher::start(remaining.start as u64, workers, options.workers_capacity(), work).ok();
        }
        Self { remaining, prefetcher, context: maker.new_context(), maker, progress }
    }
}

impl Iterator for DatasetEpoch {
    type Item = Result<BoxedBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(number) = self.remaining.next() else {
            self.progress.finish();
            return None;
        };
        self.progress.advance(&[self.remaining.start as u64], self.maker.own_slots(number).len());
        let prefetched = self.prefetcher.as_ref().and_then(|prefetcher| prefetcher.take(number as u64));
        Some(prefetched.unwrap_or_else(|| self.maker.make(number, &mut self.context)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.remaining.size_hint()
    }
}

fn plan_epoch(dataset: &dyn UntypedDataset, options: &LoaderOptions, epoch: u64) -> EpochPlan {
    options.item_order.plan(dataset.item_count(), options.batch_size, &options.seed.substream(epoch))
}

/// How many batches `epoch` has.
pub(super) fn batch_count(dataset: &dyn UntypedDataset, options: &LoaderOptions, epoch: u64) -> usize {
    let order = &options.item_order;
    let plan = match order.batch_order {
        Some(_) => plan_epoch(dataset, options, epoch),
        // Batches of equal size can be counted without shuffling the items.
        None => EpochPlan::in_order(dataset.item_count(), options.batch_size, order.drop_last),
    };
    plan.batch_count()
}

/// All that fixes the batches of one epoch.
struct BatchMaker {
    dataset: Arc<dyn UntypedDataset>,
    options: LoaderOptions,
    epoch: u64,
    plan: EpochPlan,
    /// Each batch draws from the substream of its number.
    generator: Generator,
}

impl BatchMaker {
    fn new_context(&self) -> BatchContext {
        BatchContext::new(self.epoch, self.generator.clone())
    }

    /// A worker's loop.
    fn work(&self, queue: &PrefetchQueue<Result<BoxedBatch>>) {
        let mut context = self.new_context();
        while let Some(number) = queue.claim().filter(|&number| number < self.plan.batch_count() as u64) {
            queue.put(number, self.make(number as usize, &mut context));
        }
    }

    /// The slots of the plan that are this shard's part of a batch.
    fn own_slots(&self, number: usize) -> Range<usize> {
        self.options.shard_part(self.plan.slots(number))
    }

    fn make(&self, number: usize, context: &mut BatchContext) -> Result<BoxedBatch> {
        let mut slots = self.own_slots(number);
        if slots.is_empty() {
            // Every rank must take part in every step, so the batch's first item stands in, with a weight of 0.
            let first = self.plan.slots(number).start;
            slots = first..first + 1;
        }
        let indices: Vec<usize> = slots.map(|slot| self.plan.item(slot)).collect();

        let mut generator = self.generator.substream(number as u64);
        if self.options.shard_index > 0 {
            generator = generator.substream(self.options.shard_index as u64);
        }
        context.begin_batch(number as u64, generator);
        context.run(&format_args!("batch {number}"), |context| {
            self.dataset.boxed_batch(&indices, context)?.moved_to(self.options.device)
        })
    }
}
