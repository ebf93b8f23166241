//! The data set that is tensors in memory.

use super::{Batch, BatchContext, Dataset};
use crate::{Error, Result, Tensor, Tensors};

/// Inputs and targets held in memory. Each is a tensor or any [`Tensors`], with the items along every first axis.
///
/// ```
/// use sintered::prelude::*;
///
/// let (users, films) = (Tensor::new([0i64, 0, 1]), Tensor::new([5i64, 7, 5]));
/// let ratings = TensorDataset::new((users, films), Tensor::new([4.0f32, 1.0, 3.5]))?;
/// let Batch { inputs: (_, films), .. } = DataLoader::new(ratings, 2).iter().next().unwrap()?;
/// assert_eq!(films.to_vec::<i64>(), [5, 7]);
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TensorDataset<I = Tensor, T = Tensor> {
    all: Batch<I, T>,
    len: usize,
}

impl<I: Tensors, T: Tensors> TensorDataset<I, T> {
    /// A data set of these tensors' values. No gradient flows back to them.
    ///
    /// # Errors
    /// Unless all have a first axis, of the same length.
    pub fn new(inputs: I, targets: T) -> Result<Self> {
        let (mut all, mut shapes) = (Batch { inputs, targets }, Vec::new());
        all.for_each_tensor(&mut |tensor| {
            shapes.push(tensor.shape().to_vec());
            *tensor = tensor.detach();
        });
        Ok(Self { all, len: common_len(&shapes)? })
    }

    /// All the inputs.
    pub fn inputs(&self) -> &I {
        &self.all.inputs
    }

    /// All the targets.
    pub fn targets(&self) -> &T {
        &self.all.targets
    }
}

/// The size of the first axis, which all the shapes must share.
fn common_len(shapes: &[Vec<usize>]) -> Result<usize> {
    match shapes.first().and_then(|shape| shape.first()) {
        Some(&len) if shapes.iter().all(|shape| shape.first() == Some(&len)) => Ok(len),
        _ => {
            let message = format!("inputs and targets need a first axis of the same length, but are {shapes:?}");
            Err(Error::invalid("TensorDataset", message))
        }
    }
}

impl<I: Tensors + Clone + Send + Sync, T: Tensors + Clone + Send + Sync> Dataset for TensorDataset<I, T> {
    type Batch = Batch<I, T>;

    fn len(&self) -> usize {
        self.len
    }

    fn is_in_memory(&self) -> bool {
        true
    }

    fn batch(&self, indices: &[usize], _: &mut BatchContext) -> Result<Batch<I, T>> {
        let (mut batch, mut outcome) = (self.all.clone(), Ok(()));
        batch.for_each_tensor(&mut |tensor| {
            if outcome.is_ok() {
                outcome = tensor.try_index_select(0, indices).map(|rows| *tensor = rows);
            }
        });
        outcome.map(|()| batch)
    }
}
