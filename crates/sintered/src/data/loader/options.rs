//! A loader's settings.

use std::ops::Range;

use crate::data::order::ItemOrder;
use crate::{Device, Generator};

#[derive(Clone, Debug)]
pub(super) struct LoaderOptions {
    /// The size of a batch over all the shards together.
    pub batch_size: usize,
    pub workers: usize,
    /// How many batches each thread keeps ready.
    pub prefetch: usize,
    pub device: Option<Device>,
    pub shard_index: usize,
    pub shard_count: usize,
    /// Nothing draws from it directly, so only its seed matters.
    pub seed: Generator,
    /// Whether checkpoints take a sample of the data, to recognise it by.
    pub is_fingerprinted: bool,
    /// Only a data set has this.
    pub item_order: ItemOrder,
    /// Only a stream has these.
    pub readers: usize,
}

impl LoaderOptions {
    /// The defaults. The seed comes from this thread's generator.
    #[track_caller]
    pub fn new(batch_size: usize) -> Self {
        Self {
            batch_size,
            workers: 1,
            prefetch: 2,
            device: None,
            shard_index: 0,
            shard_count: 1,
            seed: Generator::fork(),
            is_fingerprinted: true,
            item_order: ItemOrder::default(),
            readers: 1,
        }
    }

    /// The generator whose substreams give the batches of `epoch` their randomness.
    pub fn batch_generator(&self, epoch: u64) -> Generator {
        // `ItemOrder` and `Shard` use the other keys under the epoch.
        self.seed.substream(epoch).substream(1)
    }

    /// How many batches the workers together keep ready.
    pub fn workers_capacity(&self) -> usize {
        self.workers.saturating_mul(self.prefetch)
    }

    /// This shard's part of `whole`. The parts differ in length by at most one, and the longer ones come first.
    pub fn shard_part(&self, whole: Range<usize>) -> Range<usize> {
        let (shorter_len, longer_parts) = (whole.len() / self.shard_count, whole.len() % self.shard_count);
        let start = |index: usize| whole.start + shorter_len * index + index.min(longer_parts);
        start(self.shard_index)..start(self.shard_index + 1)
    }
}
