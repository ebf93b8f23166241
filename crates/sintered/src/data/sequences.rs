//! Sequences of uneven length: padding them into one tensor, and choosing batches that need little of it.

use std::borrow::Borrow;

use sintered_core::internal::{require, sorting};

use super::{Batch, BatchContext, BatchOrder, Dataset};
use crate::{Generator, Result, Tensor, Tensors};

/// Sequences in one tensor, each followed by padding.
#[derive(Clone, Debug, Tensors)]
#[non_exhaustive]
pub struct Padded {
    /// `[batch, length, ..]`.
    pub values: Tensor,
    /// `[batch, length]`, true where there is a value. An attention's `key_padding` is its `logical_not`.
    pub mask: Tensor,
    /// `[batch]`, as `i64`.
    pub lengths: Tensor,
}

impl Padded {
    /// Fills sequences `[length, ..]` up with `padding`, to the first multiple of `multiple` that holds the longest.
    /// A multiple such as 16 leaves a compiled step few shapes to plan for.
    ///
    /// ```
    /// use sintered::data::Padded;
    /// use sintered::prelude::*;
    ///
    /// let padded = Padded::new(&[Tensor::new([7i64]), Tensor::new([8i64, 9, 9])], 0.0, 4)?;
    /// assert_eq!(padded.values.to_vec::<i64>(), [7, 0, 0, 0, 8, 9, 9, 0]);
    /// # Ok::<(), sintered::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there are no sequences, they differ in more than their length, or `multiple` is 0.
    pub fn new(sequences: &[impl Borrow<Tensor>], padding: f64, multiple: usize) -> Result<Self> {
        Self::of(&sequences.iter().map(Borrow::borrow).collect::<Vec<_>>(), padding, multiple)
    }

    fn of(sequences: &[&Tensor], padding: f64, multiple: usize) -> Result<Self> {
        require!(multiple > 0, "Padded", "the multiple must be at least 1");
        check_alike("Padded", sequences)?;
        let longest = sequences.iter().fold(1, |longest, sequence| sequence.shape()[0].max(longest));
        let padded_length = longest.next_multiple_of(multiple);

        let (dtype, element_shape) = (sequences[0].dtype(), &sequences[0].shape()[1..]);
        let shape = [&[sequences.len(), padded_length], element_shape].concat();
        let padding_row = Tensor::new(padding).cast(dtype).to_bytes().repeat(shape[1..].iter().product());
        let values = Tensor::from_fill_bytes(dtype, shape, |bytes| {
            for (row, sequence) in bytes.chunks_mut(padding_row.len().max(1)).zip(sequences) {
                let own = sequence.to_bytes();
                row[..own.len()].copy_from_slice(&own);
                row[own.len()..].copy_from_slice(&padding_row[own.len()..]);
            }
            Ok(())
        })?;
        let lengths = sequences.iter().map(|sequence| sequence.shape()[0] as i64).collect();
        let lengths = Tensor::from_vec(lengths, sequences.len());
        Ok(Self { values, mask: Tensor::arange(padded_length).lt(lengths.unsqueeze(1)), lengths })
    }
}

/// Refuses sequences that differ in more than their length, or none at all.
fn check_alike(op: &str, sequences: &[&Tensor]) -> Result<()> {
    require!(!sequences.is_empty(), op, "there are no sequences");
    let first = sequences[0];
    for (index, x) in sequences.iter().enumerate() {
        let alike = x.rank() > 0 && x.dtype() == first.dtype() && x.shape().get(1..) == first.shape().get(1..);
        require!(alike, op, "sequence {index} is {x:?}, but all need a first axis and the rest like {first:?}");
    }
    Ok(())
}

/// Sequences of any length with a target for each. The inputs of a batch are [`Padded`].
///
/// ```
/// use sintered::data::SequenceDataset;
/// use sintered::prelude::*;
///
/// let sentences = [3, 30, 5, 28].map(|length| Tensor::randint(1, 100, [length]));
/// let data = SequenceDataset::new(sentences, Tensor::new([0i64, 1, 1, 0]))?.multiple_of(8);
/// let order = data.by_length();
/// let loader = DataLoader::new(data, 2).order(order);
/// assert_eq!(loader.iter().next().unwrap()?.inputs.values.shape(), [2, 8]);
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SequenceDataset {
    sequences: Vec<Tensor>,
    targets: Tensor,
    padding: f64,
    multiple: usize,
}

impl SequenceDataset {
    /// A data set of sequences `[length, ..]`, such as token ids, which are padded with zeros.
    ///
    /// # Errors
    /// If the sequences differ in more than their length, or the first axis of `targets` does not count them.
    pub fn new(sequences: impl IntoIterator<Item = Tensor>, targets: Tensor) -> Result<Self> {
        let sequences: Vec<_> = sequences.into_iter().map(|sequence| sequence.detach()).collect();
        check_alike("SequenceDataset", &sequences.iter().collect::<Vec<_>>())?;
        let (count, shape) = (sequences.len(), targets.shape());
        require!(shape.first() == Some(&count), "SequenceDataset", "targets {shape:?} do not fit {count} sequences");
        Ok(Self { sequences, targets: targets.detach(), padding: 0.0, multiple: 1 })
    }

    /// The value to pad with, such as a tokenizer's padding id.
    #[must_use]
    pub fn padding(self, padding: f64) -> Self {
        Self { padding, ..self }
    }

    /// Pads each batch to a multiple of this length.
    ///
    /// # Panics
    /// If it is 0.
    #[must_use]
    #[track_caller]
    pub fn multiple_of(self, multiple: usize) -> Self {
        assert!(multiple > 0, "SequenceDataset: the multiple must be at least 1");
        Self { multiple, ..self }
    }

    /// The order for a loader of this data set that puts sequences of like length together.
    pub fn by_length(&self) -> ByLength {
        ByLength::new(self.sequences.iter().map(|sequence| sequence.shape()[0]))
    }
}

impl Dataset for SequenceDataset {
    type Batch = Batch<Padded>;

    fn len(&self) -> usize {
        self.sequences.len()
    }

    fn batch(&self, indices: &[usize], _: &mut BatchContext) -> Result<Self::Batch> {
        let chosen: Vec<_> = indices.iter().map(|&index| &self.sequences[index]).collect();
        let inputs = Padded::of(&chosen, self.padding, self.multiple)?;
        Ok(Batch { inputs, targets: self.targets.try_index_select(0, indices)? })
    }
}

/// A [`BatchOrder`] that puts items of like length in one batch, so that little padding is needed.
///
/// It sorts 50 batches' worth of the epoch at a time, so batches still differ from epoch to epoch. If the loader
/// shuffles the items, the batches are shuffled too.
#[derive(Clone, Debug)]
pub struct ByLength(Vec<usize>);

impl ByLength {
    /// How many batches' items are sorted together.
    const POOL_BATCHES: usize = 50;

    /// From the length of each item of the loader's data set.
    pub fn new(lengths: impl IntoIterator<Item = usize>) -> Self {
        Self(lengths.into_iter().collect())
    }
}

impl BatchOrder for ByLength {
    fn batches(&self, mut items: Vec<usize>, batch_size: usize, generator: &Generator) -> Vec<Vec<usize>> {
        let (lengths, count) = (self.0.len(), items.len());
        let is_shuffled = !items.is_sorted();
        assert!(lengths == count, "ByLength: there are {lengths} lengths, but the data set has {count} items");
        // The items of a short last batch stay out of the sorting, or `drop_last` would always drop the longest.
        let in_full_batches = &mut items[..count - count % batch_size];
        for pool in in_full_batches.chunks_mut(batch_size.saturating_mul(Self::POOL_BATCHES)) {
            sorting::sort_by_key(pool, |&item| self.0[item]);
        }
        let mut batches: Vec<_> = items.chunks(batch_size).map(<[usize]>::to_vec).collect();
        if is_shuffled {
            generator.shuffle(&mut batches);
        }
        batches
    }
}
