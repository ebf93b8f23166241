//! The data set that is two tensors in memory.

use super::{Batch, BatchContext, Dataset};
use crate::{Error, Result, Tensor};

/// Inputs and targets held in memory, with the items along the first axis of each.
#[derive(Clone, Debug)]
pub struct TensorDataset {
    inputs: Tensor,
    targets: Tensor,
}

impl TensorDataset {
    /// A data set of these tensors' values. No gradient flows back to them.
    ///
    /// # Errors
    /// Unless both have a first axis, of the same length.
    pub fn new(inputs: Tensor, targets: Tensor) -> Result<Self> {
        let (ours, theirs) = (inputs.shape(), targets.shape());
        if ours.is_empty() || ours.first() != theirs.first() {
            let message = format!("inputs {ours:?} and targets {theirs:?} need a first axis of the same length");
            return Err(Error::invalid("TensorDataset", message));
        }
        Ok(Self { inputs: inputs.detach(), targets: targets.detach() })
    }

    /// All the inputs.
    pub fn inputs(&self) -> &Tensor {
        &self.inputs
    }

    /// All the targets.
    pub fn targets(&self) -> &Tensor {
        &self.targets
    }
}

impl Dataset for TensorDataset {
    type Batch = Batch;

    fn len(&self) -> usize {
        self.inputs.shape()[0]
    }

    fn batch(&self, indices: &[usize], _: &mut BatchContext) -> Result<Batch> {
        Ok(Batch {
            inputs: self.inputs.try_index_select(0, indices)?,
            targets: self.targets.try_index_select(0, indices)?,
        })
    }
}
