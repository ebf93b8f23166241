//! Layers that make a tensor's spatial axes longer or shorter.

use sintered_core::internal::{OrPanic, sizes};

use super::Layer;
use crate::{Interpolation, Module, PadMode, Shape, Tensor};

/// [`Tensor::interpolate`] as a layer, for any number of axes after `[batch, channels]`.
///
/// ```
/// use sintered::prelude::*;
///
/// let x = Tensor::ones([8, 3, 7, 5]);
/// assert_eq!(Upsample::by(2).forward(&x).shape(), [8, 3, 14, 10]);
/// let smooth = Upsample::to((9, 9)).mode(Interpolation::Bilinear { align_corners: false });
/// assert_eq!(smooth.forward(&x).shape(), [8, 3, 9, 9]);
/// ```
#[derive(Debug, Module)]
#[layer_kind]
pub struct Upsample {
    /// One number for all axes, or one for each.
    numbers: Vec<usize>,
    are_factors: bool,
    mode: Interpolation,
}

impl Upsample {
    /// Multiplies the sizes by whole `factors`: one for all axes, or one for each.
    ///
    /// # Panics
    /// If one is below 1.
    #[track_caller]
    pub fn by(factors: impl Shape) -> Self {
        Self { are_factors: true, ..Self::to(factors) }
    }

    /// Resamples to `size`: one number for all axes, or one for each.
    ///
    /// # Panics
    /// If one is below 1.
    #[track_caller]
    pub fn to(size: impl Shape) -> Self {
        let numbers = sizes("Upsample", &size.list()).or_panic().to_vec();
        assert!(numbers.iter().min() > Some(&0), "Upsample: sizes and factors must be at least 1, not {numbers:?}");
        Self { numbers, are_factors: false, mode: Interpolation::Nearest }
    }

    /// The interpolation mode. The default is nearest-neighbour.
    #[must_use]
    pub fn mode(self, mode: Interpolation) -> Self {
        Self { mode, ..self }
    }
}

impl Layer for Upsample {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let (old, numbers) = (x.shape().get(2..).unwrap_or_default(), &self.numbers);
        assert!(
            numbers.len() == 1 || numbers.len() == old.len(),
            "Upsample: {numbers:?} is not one number for each axis of {:?} after the first two",
            x.shape()
        );
        let size =
            |(&old, &number): (&usize, &usize)| if self.are_factors { old.saturating_mul(number) } else { number };
        x.interpolate(old.iter().zip(numbers.iter().cycle()).map(size).collect::<Vec<_>>(), self.mode)
    }
}

/// [`Tensor::pad`] as a layer. Before a convolution, it stands in for PyTorch's `padding_mode`.
#[derive(Debug, Module)]
#[layer_kind]
pub struct Pad {
    amounts: Vec<i64>,
    mode: PadMode,
}

impl Pad {
    /// A layer that pads the last axes. `amounts` has a pair `(before, after)` for each, starting with the last axis.
    ///
    /// # Panics
    /// If there is an odd number of them.
    #[track_caller]
    pub fn new(amounts: impl Shape, mode: PadMode) -> Self {
        let amounts = amounts.list().to_vec();
        assert!(amounts.len().is_multiple_of(2), "Pad: {amounts:?} is not a pair of amounts for each axis");
        Self { amounts, mode }
    }
}

impl Layer for Pad {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        x.pad(&self.amounts[..], self.mode)
    }
}
