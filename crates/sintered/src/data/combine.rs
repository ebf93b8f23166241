//! Data sets that are made of other data sets.

use std::fmt;
use std::sync::Arc;

use sintered_core::internal::{InOp, require};

use super::order::shuffled_indices;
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
        let len = dataset.len();
        if let Some(largest) = indices.iter().max() {
            require!(*largest < len, "subset", "there is no item {largest} of {len}");
        }
        Ok(Self { dataset: Arc::new(dataset), indices })
    }

    #[track_caller]
    pub(super) fn parts<const N: usize>(dataset: D, shares: [f64; N], seed: u64) -> [Self; N] {
        let mut parts = deal_indices(dataset.len(), &shares, seed);
        let dataset = Arc::new(dataset);
        std::array::from_fn(|part| Self { dataset: dataset.clone(), indices: std::mem::take(&mut parts[part]) })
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

/// Deals the numbers below `len` out at random into a sorted list for each share.
#[track_caller]
fn deal_indices(len: usize, shares: &[f64], seed: u64) -> Vec<Vec<usize>> {
    let add_up_to_one = (shares.iter().sum::<f64>() - 1.0).abs() < 1e-6;
    let none_is_negative = shares.iter().all(|&share| share >= 0.0);
    assert!(add_up_to_one && none_is_negative, "split: the shares {shares:?} must be at least 0 and add up to 1");

    let shuffled = shuffled_indices(len, &Generator::new(seed));
    let mut part_of_item = vec![0; len];
    let (mut start, mut share_so_far) = (0, 0.0);
    for (part, share) in shares.iter().enumerate() {
        share_so_far += share;
        let is_last = part + 1 == shares.len();
        let end = if is_last { len } else { len.min((share_so_far * len as f64).round() as usize) };
        for &item in &shuffled[start..end] {
            part_of_item[item] = part;
        }
        start = end;
    }
    let mut parts = vec![Vec::new(); shares.len()];
    for (item, &part) in part_of_item.iter().enumerate() {
        parts[part].push(item);
    }
    parts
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
        let first_len = self.0.len();
        let (in_first, mut in_second): (Vec<_>, Vec<_>) = indices.iter().partition(|&&index| index < first_len);
        in_second.iter_mut().for_each(|index| *index -= first_len);
        if in_second.is_empty() {
            return self.0.batch(&in_first, context);
        }
        if in_first.is_empty() {
            return self.1.batch(&in_second, context);
        }
        let (mut first, mut second) = (Flat::default(), Flat::default());
        self.0.batch(&in_first, context)?.flatten(&mut first);
        self.1.batch(&in_second, context)?.flatten(&mut second);
        let merged = merge_batches(first, &second, indices, first_len)?;
        Ok(A::Batch::rebuild(&mut merged.reader()))
    }
}

/// Joins a batch of each data set into one with the items in the order of `indices`. Those below `first_len` are the
/// first data set's.
fn merge_batches(mut first: Flat, second: &Flat, indices: &[usize], first_len: usize) -> Result<Flat> {
    require!(first.words == second.words, "concat", "the batches of the two data sets differ in structure");
    let first_rows = indices.iter().filter(|&&index| index < first_len).count();
    let second_rows = indices.len() - first_rows;

    // The row of each item once the second batch is put below the first.
    let (mut next_of_first, mut next_of_second) = (0, first_rows);
    let mut rows = Vec::with_capacity(indices.len());
    for &index in indices {
        let next = if index < first_len { &mut next_of_first } else { &mut next_of_second };
        rows.push(*next);
        *next += 1;
    }

    for (a, b) in first.tensors.iter_mut().zip(&second.tensors) {
        let (a_shape, b_shape) = (a.shape(), b.shape());
        let has_item_rows = a_shape.first() == Some(&first_rows) && b_shape.first() == Some(&second_rows);
        require!(has_item_rows, "concat", "{a_shape:?} and {b_shape:?} do not have the items on their first axis");
        *a = Tensor::try_cat(&[&*a, b], 0).and_then(|both| both.try_index_select(0, &rows)).in_op("concat")?;
    }
    Ok(first)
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
