//! What the trainer needs of a loader, with only the type of its batches showing.

use crate::data::{BatchLoader, BatchSource};
use crate::{Hyper, Result, Stateful};

pub(super) type Batches<B> = Box<dyn Iterator<Item = Result<B>>>;

/// A [`DataLoader`](crate::data::DataLoader) or a [`StreamLoader`](crate::data::StreamLoader) whose batches are `B`.
pub trait Loader<B>: sealed::Loader<B> {}

impl<S: BatchSource> Loader<S::Batch> for BatchLoader<S> {}

pub(super) mod sealed {
    use super::{Batches, Hyper, Stateful};

    pub trait Loader<B>: AnyLoader {
        /// The next epoch, or the rest of the one whose position was loaded.
        fn batches(&self) -> Batches<B>;
        /// The batches of epoch 0, which leave the position alone.
        fn first_epoch(&self) -> Batches<B>;
    }

    /// The part that does not depend on the type of the batches.
    pub trait AnyLoader: Stateful {
        /// How many batches an epoch has, if that is known ahead. It is then the same on every rank.
        fn batch_count(&self) -> Option<usize>;
        /// How many items the latest batch counts for.
        fn weight(&self) -> &Hyper;
        fn next_epoch(&self) -> u64;
        fn set_epoch(&self, epoch: u64);
        /// The index of the loader's shard, and the count of shards.
        fn sharding(&self) -> (usize, usize);
    }
}

impl<S: BatchSource> sealed::Loader<S::Batch> for BatchLoader<S> {
    fn batches(&self) -> Batches<S::Batch> {
        Box::new(self.iter())
    }

    fn first_epoch(&self) -> Batches<S::Batch> {
        Box::new(self.iter_first_epoch())
    }
}

impl<S: BatchSource> sealed::AnyLoader for BatchLoader<S> {
    fn batch_count(&self) -> Option<usize> {
        self.known_len()
    }

    fn weight(&self) -> &Hyper {
        Self::weight(self)
    }

    fn next_epoch(&self) -> u64 {
        Self::next_epoch(self)
    }

    fn set_epoch(&self, epoch: u64) {
        Self::set_epoch(self, epoch);
    }

    fn sharding(&self) -> (usize, usize) {
        self.shard_index_and_count()
    }
}
