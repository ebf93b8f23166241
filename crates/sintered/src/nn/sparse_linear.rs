//! The fully connected layer for sparse inputs.

use sintered_core::internal::OrPanic;

use super::weights::{WeightRng, with_shape_checked};
use crate::{Module, Param, SparseTensor, Tensor};

/// A fully connected layer for sparse inputs, `x·weight + bias`. It maps a [`SparseTensor`] `[rows, features]` to
/// `[rows, outputs]`.
///
/// `weight` is `[features, outputs]`, the transpose of [`Linear`](super::Linear)'s, so that each feature's outputs lie
/// together. It and `bias` start uniform within `±1/√features`.
///
/// ```
/// use sintered::prelude::*;
///
/// let layer = SparseLinear::new(768, 16);
/// let batch = SparseTensor::from_padded([3, 700, -1, 5, 6, 7], 3, 768)?;
/// assert_eq!(layer.forward(&batch).shape(), [2, 16]);
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct SparseLinear {
    weight: Param,
    bias: Option<Param>,
    sparse_grad: bool,
}

impl SparseLinear {
    /// A layer with a bias.
    #[track_caller]
    pub fn new(features: usize, outputs: usize) -> Self {
        let rng = WeightRng::reserve();
        let weight = rng.uniform(0, &[features, outputs], features);
        Self { weight, bias: Some(rng.uniform(1, &[outputs], features)), sparse_grad: false }
    }

    /// Leaves the bias out.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Uses `weight`, which may be shared with another layer.
    ///
    /// # Panics
    /// If its shape is not `[features, outputs]`.
    #[must_use]
    #[track_caller]
    pub fn with_weight(self, weight: Param) -> Self {
        let weight = with_shape_checked("SparseLinear::with_weight", weight, &self.weight.shape());
        Self { weight, ..self }.sparse_grad(self.sparse_grad)
    }

    /// Uses `bias`, which may be shared with another layer.
    ///
    /// # Panics
    /// If its shape is not `[outputs]`.
    #[must_use]
    #[track_caller]
    pub fn with_bias(self, bias: Param) -> Self {
        Self { bias: Some(with_shape_checked("SparseLinear::with_bias", bias, &self.weight.shape()[1..])), ..self }
    }

    /// Whether the weight has a sparse gradient, as [`Embedding::sparse_grad`](super::Embedding::sparse_grad)
    /// describes. That is faster when each batch uses only a small fraction of the features.
    #[must_use]
    pub fn sparse_grad(self, sparse_grad: bool) -> Self {
        if sparse_grad {
            self.weight.allow_sparse_grad();
        }
        Self { sparse_grad, ..self }
    }

    /// The weight, `[features, outputs]`.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The bias, `[outputs]`, if there is one.
    pub fn bias(&self) -> Option<&Param> {
        self.bias.as_ref()
    }

    /// The layer's output.
    #[track_caller]
    pub fn forward(&self, x: &SparseTensor) -> Tensor {
        let (weight, bias) = (self.weight.tensor(), self.bias.as_ref().map(Param::tensor));
        if self.sparse_grad && weight.requires_grad() {
            x.affine_by_rows(&self.weight, bias.as_ref()).or_panic()
        } else {
            x.affine(&weight, bias.as_ref()).or_panic()
        }
    }
}
