//! Layers that only change a tensor's shape.

use super::Layer;
use crate::{Module, Shape, Tensor};

/// Merges every axis after the first: `[n, c, h, w]` gives `[n, c·h·w]`.
#[derive(Debug, Default, Module)]
#[layer_kind]
pub struct Flatten;

impl Layer for Flatten {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        x.flatten_from(1)
    }
}

/// [`Tensor::flatten_axes`] as a layer.
///
/// ```
/// use sintered::prelude::*;
///
/// assert_eq!(FlattenAxes::new(2, -1).forward(&Tensor::ones([8, 3, 4, 5])).shape(), [8, 3, 20]);
/// ```
#[derive(Debug, Module)]
#[layer_kind]
pub struct FlattenAxes(isize, isize);

impl FlattenAxes {
    /// Merges the axes from `first` to `last`, both included.
    pub fn new(first: isize, last: isize) -> Self {
        Self(first, last)
    }
}

impl Layer for FlattenAxes {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        x.flatten_axes(self.0, self.1)
    }
}

/// Gives each sample another shape, and keeps the first axis. It undoes [`Flatten`].
///
/// ```
/// use sintered::prelude::*;
///
/// assert_eq!(Reshape::new((-1, 7, 7)).forward(&Tensor::ones([8, 98])).shape(), [8, 2, 7, 7]);
/// ```
#[derive(Debug, Module)]
#[layer_kind]
pub struct Reshape(Vec<i64>);

impl Reshape {
    /// A layer that gives each sample `shape`, in which one size may be -1.
    ///
    /// # Panics
    /// If any other size is negative.
    #[track_caller]
    pub fn new(shape: impl Shape) -> Self {
        let shape = shape.list().to_vec();
        let negative: Vec<i64> = shape.iter().copied().filter(|&size| size < 0).collect();
        assert!(matches!(negative[..], [] | [-1]), "Reshape: {shape:?} may have one size of -1, and no other below 0");
        Self(shape)
    }
}

impl Layer for Reshape {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let batch = x.size(0) as i64;
        let mut shape = [&[batch], &self.0[..]].concat();
        // With an empty batch, `reshape` cannot infer a size of -1, so it is inferred here from one sample.
        if batch == 0
            && let Some(inferred) = shape.iter_mut().find(|size| **size < 0)
        {
            let sample_numel = x.shape()[1..].iter().product::<usize>() as i64;
            let given_numel = self.0.iter().fold(1i64, |numel, size| numel.saturating_mul(size.abs()));
            *inferred = sample_numel.checked_div(given_numel).unwrap_or(-1);
        }
        x.reshape(shape)
    }
}
