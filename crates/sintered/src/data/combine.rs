//! Data sets that are made of other data sets.

use std::fmt;
use std::sync::Arc;

use sintered_core::internal::{InOp, require};

use super::{BatchContext, Dataset};
use crate::container::Flat;
use crate::{Generator, Result, Tensor, Tensors};

/// Some items of a data set, from [`Dataset::subset`] or [`Dataset::split`].
#[derive(Debug)]
pub struct Subset<D> {
    dataset: Arc<D>,
    indices: Vec<usize>,
}

impl<D: Dataset> Subset<D> {
    pub(super) fn new(dataset: D, indices: Vec<usize>) -> Result<Self> {
        let (len, largest) = (dataset.len(), indices.iter().max());
        require!(
            largest.is_none_or(|&index| index < len),
            "subset",
            "there is no item {} of {len}",
            largest.unwrap_or(&0)
        );
        Ok(Self { dataset: Arc::new(dataset), indices })
    }

    #[track_caller]
    pub(super) fn parts<const N: usize>(dataset: D, shares: [f64; N], seed: u64) -> [Self; N] {
        let whole = shares.iter().all(|&share| share >= 0.0) && (shares.iter().sum::<f64>() - 1.0).abs() < 1e-6;
        assert!(whole, "split: the shares {shares:?} must be at least 0 and add up to 1");
        let (len, dataset) = (dataset.len(), Arc::new(dataset));
        let mut order: Vec<_> = (0..len).collect();
        Generator::new(seed).shuffle(&mut order);
        let end = |parts: usize| {
            if parts == N { len } else { len.min((shares[..parts].iter().sum::<f64>() * len as f64).round() as usize) }
        };
        std::array::from_fn(|part| {
            let mut indices = order[end(part)..end(part + 1)].to_vec();
            indices.sort_unstable();
            Self { dataset: dataset.clone(), indices }
        })
    }

    /// The whole data set.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// Each item's index in the whole.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }
}

impl<D> Clone for Subset<D> {
    fn clone(&self) -> Self {
        Self { dataset: self.dataset.clone(), indices: self.indices.clone() }
    }
}

impl<D: Dataset> Dataset for Subset<D> {
    type Batch = D::Batch;

    fn len(&self) -> usize {
        self.indices.len()
    }

    fn is_in_memory(&self) -> bool {
        self.dataset.is_in_memory()
    }

    fn batch(&self, indices: &[usize], context: &mut BatchContext) -> Result<D::Batch> {
        self.dataset.batch(&indices.iter().map(|&index| self.indices[index]).collect::<Vec<_>>(), context)
    }
}

/// The items of one data set and then those of another, from [`Dataset::concat`].
#[derive(Clone, Debug)]
pub struct Concat<A, B>(pub(super) A, pub(super) B);

impl<A: Dataset, B: Dataset<Batch = A::Batch>> Dataset for Concat<A, B> {
    type Batch = A::Batch;

    fn len(&self) -> usize {
        self.0.len() + self.1.len()
    }

    fn is_in_memory(&self) -> bool {
        self.0.is_in_memory() && self.1.is_in_memory()
    }

    fn batch(&self, indices: &[usize], context: &mut BatchContext) -> Result<A::Batch> {
        let border = self.0.len();
        let (first, mut second): (Vec<_>, Vec<_>) = indices.iter().partition(|&&index| index < border);
        second.iter_mut().for_each(|index| *index -= border);
        if first.is_empty() || second.is_empty() {
            return if second.is_empty() { self.0.batch(&first, context) } else { self.1.batch(&second, context) };
        }
        let [mut ours, mut theirs] = [Flat::default(), Flat::default()];
        self.0.batch(&first, context)?.flatten(&mut ours);
        self.1.batch(&second, context)?.flatten(&mut theirs);
        require!(ours.words == theirs.words, "concat", "the batches of the two data sets differ in structure");

        let mut next = [0..first.len(), first.len()..indices.len()];
        let places: Vec<_> = indices.iter().filter_map(|&index| next[usize::from(index >= border)].next()).collect();
        for (a, b) in ours.tensors.iter_mut().zip(&theirs.tensors) {
            let by_item = (a.shape().first(), b.shape().first()) == (Some(&first.len()), Some(&second.len()));
            require!(
                by_item,
                "concat",
                "{:?} and {:?} do not have the items on their first axis",
                a.shape(),
                b.shape()
            );
            *a = Tensor::try_cat(&[&*a, b], 0).and_then(|both| both.try_index_select(0, &places)).in_op("concat")?;
        }
        Ok(A::Batch::rebuild(&mut ours.reader()))
    }
}

/// A data set whose batches go through a function, from [`Dataset::map`].
#[derive(Clone)]
pub struct Mapped<D, F>(pub(super) D, pub(super) F);

impl<D: Dataset, B: Tensors + Send, F: Fn(D::Batch) -> Result<B> + Send + Sync> Dataset for Mapped<D, F> {
    type Batch = B;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn batch(&self, indices: &[usize], context: &mut BatchContext) -> Result<B> {
        self.0.batch(indices, context).and_then(&self.1)
    }
}

impl<D: fmt::Debug, F> fmt::Debug for Mapped<D, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mapped").field(&self.0).finish_non_exhaustive()
    }
}
