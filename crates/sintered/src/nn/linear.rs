//! The fully connected layer.

use super::Layer;
use super::init::{Stream, replacement};
use crate::{Module, Param, Tensor};

/// `x·weightᵀ + bias`: maps `[.., inputs]` to `[.., outputs]`.
///
/// `weight` is `[outputs, inputs]` and `bias` is `[outputs]`. Both start uniform within `±1/√inputs`.
///
/// ```
/// use sintered::prelude::*;
///
/// let first = Linear::new(4, 4);
/// let tied = Linear::new(4, 4).without_bias().with_weight(first.weight().clone());
/// assert_eq!(tied.forward(&Tensor::ones([2, 3, 4])).shape(), [2, 3, 4]);
/// assert_eq!((first, tied).parameters().len(), 2);
/// ```
#[derive(Debug, Module)]
pub struct Linear {
    weight: Param,
    bias: Option<Param>,
}

impl Linear {
    /// A layer with a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> Self {
        let stream = Stream::reserve();
        Self {
            weight: stream.uniform(0, &[outputs, inputs], inputs),
            bias: Some(stream.uniform(1, &[outputs], inputs)),
        }
    }

    /// Leaves the bias out.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Uses `weight`, which may be shared with another layer.
    ///
    /// # Panics
    /// If its shape is not `[outputs, inputs]`.
    #[must_use]
    #[track_caller]
    pub fn with_weight(self, weight: Param) -> Self {
        Self { weight: replacement("Linear::with_weight", weight, &self.weight.shape()), ..self }
    }

    /// Uses `bias`, which may be shared with another layer.
    ///
    /// # Panics
    /// If its shape is not `[outputs]`.
    #[must_use]
    #[track_caller]
    pub fn with_bias(self, bias: Param) -> Self {
        Self { bias: Some(replacement("Linear::with_bias", bias, &self.weight.shape()[..1])), ..self }
    }

    /// The weight, `[outputs, inputs]`.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The bias, `[outputs]`, if there is one.
    pub fn bias(&self) -> Option<&Param> {
        self.bias.as_ref()
    }
}

impl Layer for Linear {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.linear(&self.weight.tensor(), self.bias.as_ref().map(Param::tensor).as_ref())
    }
}
