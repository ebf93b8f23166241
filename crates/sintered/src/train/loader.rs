//! What the trainer needs of either kind of loader.

use crate::data::{DataLoader, Dataset, Stream, StreamLoader, StreamReader};
use crate::{Hyper, Result, Stateful};

pub(super) type Batches<B> = Box<dyn Iterator<Item = Result<B>>>;

pub(super) mod sealed {
    use super::{Batches, Hyper, Stateful};

    pub trait Loader<B>: Stateful {
        fn batches(&self) -> Batches<B>;
        /// Those of epoch 0, whatever the position.
        fn first_batches(&self) -> Batches<B>;
        /// How many batches an epoch has, if that is known ahead. It is then the same on every rank.
        fn count(&self) -> Option<usize>;
        fn items(&self) -> &Hyper;
        fn epoch_ahead(&self) -> u64;
        fn go_to(&self, epoch: u64);
        fn part(&self) -> (usize, usize);
    }
}

/// A [`DataLoader`] or a [`StreamLoader`] whose batches are `B`.
pub trait Loader<B>: sealed::Loader<B> {}

macro_rules! loader {
    ($loader:ident<$source:ident: $bound:ident>, $batch:ty, $count:expr) => {
        impl<$source: $bound + 'static> Loader<$batch> for $loader<$source> {}

        impl<$source: $bound + 'static> sealed::Loader<$batch> for $loader<$source> {
            fn batches(&self) -> Batches<$batch> {
                Box::new(self.iter())
            }

            fn first_batches(&self) -> Batches<$batch> {
                Box::new(self.first_epoch())
            }

            fn count(&self) -> Option<usize> {
                $count(self)
            }

            fn items(&self) -> &Hyper {
                self.weight()
            }

            fn epoch_ahead(&self) -> u64 {
                self.next_epoch()
            }

            fn go_to(&self, epoch: u64) {
                self.set_epoch(epoch);
            }

            fn part(&self) -> (usize, usize) {
                self.sharding()
            }
        }
    };
}

loader!(DataLoader<D: Dataset>, D::Batch, |loader: &Self| Some(loader.len()));
loader!(StreamLoader<S: Stream>, <S::Reader as StreamReader>::Batch, |_| None);
