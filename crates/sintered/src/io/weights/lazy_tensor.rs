//! A tensor that is read or computed only when it is needed, but whose dtype and shape are known before.

use std::sync::Arc;

use sintered_core::internal::{InOp, require};
use sintered_ir::Spec;

use crate::io::stored_tensor::StoredTensor;
use crate::module::TensorSource;
use crate::{DType, Device, Result, Tensor};

/// Makes one tensor out of others.
pub(super) type TensorFn = Arc<dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync>;

#[derive(Clone)]
pub(super) enum LazyTensor {
    InFile { name_in_file: String, tensor: StoredTensor },
    InMemory(Tensor),
    Computed { inputs: Vec<LazyTensor>, function: TensorFn, dtype: DType, shape: Vec<usize> },
}

impl LazyTensor {
    /// Learns the dtype and shape of the result by calling `function` on zeros that take no memory.
    pub fn computed(inputs: Vec<Self>, function: TensorFn) -> Result<Self> {
        let mut zeros = Vec::new();
        for input in &inputs {
            let spec = Spec::contiguous(input.dtype(), input.shape()).in_op("transform")?;
            zeros.push(Tensor::zero(&spec, Device::cpu()));
        }
        let sample = function(&zeros)?;
        Ok(Self::Computed { inputs, function, dtype: sample.dtype(), shape: sample.shape().into() })
    }
}

impl TensorSource for LazyTensor {
    const ALLOCATES: bool = true;

    fn dtype(&self) -> DType {
        match self {
            Self::InFile { tensor, .. } => tensor.dtype(),
            Self::InMemory(tensor) => tensor.dtype(),
            Self::Computed { dtype, .. } => *dtype,
        }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Self::InFile { tensor, .. } => tensor.shape(),
            Self::InMemory(tensor) => tensor.shape(),
            Self::Computed { shape, .. } => shape,
        }
    }

    fn read(&self, wanted: DType) -> Result<Tensor> {
        match self {
            Self::InFile { name_in_file, tensor } => tensor.read_as(wanted, name_in_file),
            Self::InMemory(tensor) => Ok(tensor.clone()),
            Self::Computed { inputs, function, shape, .. } => {
                let mut tensors = Vec::new();
                for input in inputs {
                    tensors.push(input.read(input.dtype())?);
                }
                let result = function(&tensors)?;
                let found = result.shape();
                require!(found == shape, "transform", "it gave the shape {shape:?}, and then {found:?}");
                Ok(result)
            }
        }
    }

    fn is_copy_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::InFile { tensor: ours, .. }, Self::InFile { tensor: theirs, .. }) => ours.is_copy_of(theirs),
            _ => false,
        }
    }
}
