//! Data sets that write one item at a time straight into the batch.

use super::{Batch, BatchContext, Dataset};
use crate::{Element, Result, Tensor};

/// A [`Dataset`] whose items all have one shape, and are written into the batch with no tensor of their own.
///
/// ```
/// use sintered::prelude::*;
///
/// struct Parity;
///
/// impl ItemDataset for Parity {
///     type Input = f32;
///     type Target = i64;
///
///     fn count(&self) -> usize {
///         256
///     }
///
///     fn shapes(&self) -> (Vec<usize>, Vec<usize>) {
///         (vec![8], vec![])
///     }
///
///     fn write(&self, index: usize, input: &mut [f32], target: &mut [i64]) -> sintered::Result<()> {
///         input.iter_mut().enumerate().for_each(|(bit, x)| *x = (index >> bit & 1) as f32);
///         target[0] = (index.count_ones() % 2).into();
///         Ok(())
///     }
/// }
///
/// let batch = DataLoader::new(Parity, 4).iter().next().unwrap()?;
/// assert_eq!(batch.inputs.shape(), [4, 8]);
/// assert_eq!(batch.targets.to_vec::<i64>(), [0, 1, 1, 0]);
/// # Ok::<(), sintered::Error>(())
/// ```
pub trait ItemDataset: Send + Sync {
    /// The element type of the inputs.
    type Input: Element;
    /// The element type of the targets.
    type Target: Element;

    /// How many items there are.
    fn count(&self) -> usize;

    /// The shapes of one input and of one target. A single number has the empty shape.
    fn shapes(&self) -> (Vec<usize>, Vec<usize>);

    /// Writes item `index` in row-major order. Both slices start as zeros.
    ///
    /// Under a loader, [`Generator::fork`](crate::Generator::fork) gives randomness that is repeatable.
    ///
    /// # Errors
    /// If the item cannot be read.
    fn write(&self, index: usize, input: &mut [Self::Input], target: &mut [Self::Target]) -> Result<()>;
}

impl<D: ItemDataset> Dataset for D {
    type Batch = Batch;

    fn len(&self) -> usize {
        self.count()
    }

    fn batch(&self, indices: &[usize], _: &mut BatchContext) -> Result<Batch> {
        let (input_shape, target_shape) = self.shapes();
        let count = indices.len();
        let input_shape = [vec![count], input_shape].concat();
        let target_shape = [vec![count], target_shape].concat();
        let mut targets = None;
        let inputs = Tensor::from_fill(input_shape.as_slice(), |inputs| {
            targets = Some(Tensor::from_fill(target_shape.as_slice(), |targets| {
                for (row, &index) in indices.iter().enumerate() {
                    self.write(index, row_of(inputs, row, count), row_of(targets, row, count))?;
                }
                Ok(())
            })?);
            Ok(())
        })?;
        Ok(Batch { inputs, targets: targets.expect("filling the inputs made the targets") })
    }
}

/// The part of `batch` for one of `count` items.
fn row_of<T>(batch: &mut [T], row: usize, count: usize) -> &mut [T] {
    let len = batch.len() / count;
    &mut batch[row * len..][..len]
}
