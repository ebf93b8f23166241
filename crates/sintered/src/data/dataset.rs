//! The trait of data whose items are numbered, and the usual batch.

use std::sync::Arc;

use super::{BatchContext, Concat, Mapped, Subset};
use crate::{Result, Tensor, Tensors};

/// The usual batch: inputs and targets, with the items along the first axis.
#[derive(Clone, Debug, Tensors)]
pub struct Batch<I = Tensor, T = Tensor> {
    /// What the model is given.
    pub inputs: I,
    /// What it should answer.
    pub targets: T,
}

/// Numbered items that can be gathered into batches. For items of one fixed shape,
/// [`ItemDataset`](super::ItemDataset) is less work.
///
/// ```
/// use sintered::prelude::*;
///
/// /// Sentences of any length, padded to the longest in each batch.
/// struct Sentences(Vec<Vec<i64>>);
///
/// impl Dataset for Sentences {
///     type Batch = Tensor;
///
///     fn len(&self) -> usize {
///         self.0.len()
///     }
///
///     fn batch(&self, indices: &[usize], _: &mut BatchContext) -> sintered::Result<Tensor> {
///         let longest = indices.iter().map(|&i| self.0[i].len()).max().unwrap_or(0);
///         let padded = indices.iter().flat_map(|&i| (0..longest).map(move |k| *self.0[i].get(k).unwrap_or(&0)));
///         Ok(Tensor::from_vec(padded.collect(), [indices.len(), longest]))
///     }
/// }
///
/// let loader = DataLoader::new(Sentences(vec![vec![7], vec![8, 9]]), 2);
/// assert_eq!(loader.iter().next().unwrap()?.to_vec::<i64>(), [7, 0, 8, 9]);
/// # Ok::<(), sintered::Error>(())
/// ```
pub trait Dataset: Send + Sync {
    /// What a batch is made of. Shapes may differ from one batch to the next.
    type Batch: Tensors + Send;

    /// How many items there are.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The batch of these items, in this order. A loader calls it on its worker threads, with indices below `len`.
    ///
    /// # Errors
    /// If an item cannot be read. [`Error::other`](crate::Error::other) wraps an error of your own.
    fn batch(&self, indices: &[usize], context: &mut BatchContext) -> Result<Self::Batch>;

    /// Whether a batch is only a copy of rows in memory, so that a checkpoint can afford to look at all the items.
    #[doc(hidden)]
    fn is_in_memory(&self) -> bool {
        false
    }

    /// These items, in this order.
    ///
    /// # Errors
    /// If an index is not below `len`.
    fn subset(self, indices: impl IntoIterator<Item = usize>) -> Result<Subset<Self>>
    where
        Self: Sized,
    {
        Subset::new(self, indices.into_iter().collect())
    }

    /// Deals the items out at random into parts with these shares: `let [train, test] = data.split([0.8, 0.2], 0)`.
    ///
    /// The parts depend only on the seed and the number of items, so every run and every process has the same.
    ///
    /// # Panics
    /// Unless the shares add up to 1.
    #[track_caller]
    fn split<const N: usize>(self, shares: [f64; N], seed: u64) -> [Subset<Self>; N]
    where
        Self: Sized,
    {
        Subset::parts(self, shares, seed)
    }

    /// These items, and then those of `other`.
    ///
    /// A batch with items of both is joined tensor by tensor. So each tensor must have the items on its first axis and
    /// the same other sizes in both, and a `#[tensors(skip)]` field comes out as its default.
    fn concat<D: Dataset<Batch = Self::Batch>>(self, other: D) -> Concat<Self, D>
    where
        Self: Sized,
    {
        Concat(self, other)
    }

    /// Puts each batch through `f`, on the loader's workers.
    fn map<B: Tensors + Send, F: Fn(Self::Batch) -> Result<B> + Send + Sync>(self, f: F) -> Mapped<Self, F>
    where
        Self: Sized,
    {
        Mapped(self, f)
    }
}

/// Lets several loaders share one data set.
impl<D: Dataset + ?Sized> Dataset for Arc<D> {
    type Batch = D::Batch;

    fn len(&self) -> usize {
        D::len(self)
    }

    fn batch(&self, indices: &[usize], context: &mut BatchContext) -> Result<Self::Batch> {
        D::batch(self, indices, context)
    }

    fn is_in_memory(&self) -> bool {
        D::is_in_memory(self)
    }
}
