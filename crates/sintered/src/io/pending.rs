//! A tensor that has not been read yet: one in a file, or the result of a function of such tensors.

use std::sync::Arc;

use sintered_core::internal::InOp;
use sintered_ir::Spec;

use super::stored::Stored;
use crate::module::Incoming;
use crate::{DType, Device, Result, Tensor};

pub(super) type Function = Arc<dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync>;

#[derive(Clone)]
pub(super) enum Pending {
    /// With its name in the file.
    Stored(String, Stored),
    Ready(Tensor),
    Computed {
        inputs: Vec<Pending>,
        function: Function,
        dtype: DType,
        shape: Vec<usize>,
    },
}

impl Pending {
    /// Learns the dtype and shape of the result by calling `function` on zeros that take no memory.
    pub fn computed(inputs: Vec<Self>, function: Function) -> Result<Self> {
        let zeros = |input: &Self| {
            Ok(Tensor::zero(&Spec::contiguous(input.dtype(), input.shape()).in_op("transform")?, Device::cpu()))
        };
        let sample = function(&inputs.iter().map(zeros).collect::<Result<Vec<_>>>()?)?;
        Ok(Self::Computed { inputs, function, dtype: sample.dtype(), shape: sample.shape().into() })
    }
}

impl Incoming for Pending {
    const IS_COPIED: bool = true;

    fn dtype(&self) -> DType {
        match self {
            Self::Stored(_, stored) => stored.dtype(),
            Self::Ready(tensor) => tensor.dtype(),
            Self::Computed { dtype, .. } => *dtype,
        }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Self::Stored(_, stored) => stored.shape(),
            Self::Ready(tensor) => tensor.shape(),
            Self::Computed { shape, .. } => shape,
        }
    }

    fn read(&self, wanted: DType) -> Result<Tensor> {
        match self {
            Self::Stored(name, stored) => stored.read_as(wanted, name),
            Self::Ready(tensor) => Ok(tensor.clone()),
            Self::Computed { inputs, function, shape, .. } => {
                let inputs: Result<Vec<_>> = inputs.iter().map(|input| input.read(input.dtype())).collect();
                let result = function(&inputs?)?;
                let found = result.shape();
                sintered_core::internal::require!(
                    found == shape,
                    "transform",
                    "it gave the shape {shape:?}, and then {found:?}"
                );
                Ok(result)
            }
        }
    }

    fn is_copy_of(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Stored(_, a), Self::Stored(_, b)) if a.is_copy_of(b))
    }
}
