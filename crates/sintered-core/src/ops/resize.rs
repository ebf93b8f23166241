//! Changing the size of axes: padding their ends, and resampling them.

use sintered_ir::op::{ResampledAxis, Sampling};
use sintered_ir::{Dims, Kind, MAX_ELEMENTS, Number};
use smallvec::smallvec;

use crate::error::{InOp, OrPanic, require};
use crate::tensor::sealed::Operand as _;
use crate::tensor::sizes;
use crate::{Result, Shape, Tensor};

/// What [`Tensor::pad`] fills new places with. The examples add two on each side of `a b c`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// One value: `0 0 a b c 0 0`.
    Constant(f64),
    /// A mirror image about the edge: `c b a b c b a`. Each amount must be less than the size.
    Reflect,
    /// The edge itself: `a a a b c c c`.
    Replicate,
    /// The other end: `b c a b c a b`. Each amount may be at most the size.
    Circular,
}

/// How [`Tensor::interpolate`] finds values between the given ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// Place `i` copies place `i · old / new`, rounded down.
    #[default]
    Nearest,
    /// Linear along each axis: PyTorch's `linear`, `bilinear` and `trilinear`.
    Bilinear {
        /// Whether the centres of the corner pixels coincide, rather than their outer edges.
        align_corners: bool,
    },
    /// Cubic convolution along each axis, with PyTorch's coefficient of -0.75. It can overshoot.
    Bicubic {
        /// As for `Bilinear`.
        align_corners: bool,
    },
}

impl Tensor {
    /// Adds places before and after the last axes. `amounts` holds a pair for each, **the last axis first**, as in
    /// PyTorch. A negative amount crops.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let x = Tensor::new([1i64, 2, 3]);
    /// assert_eq!(x.pad([2, 1], PadMode::Reflect).to_vec::<i64>(), [3, 2, 1, 2, 3, 2]);
    /// assert_eq!(x.pad([1, -1], PadMode::Constant(0.0)).to_vec::<i64>(), [0, 1, 2]);
    /// ```
    #[track_caller]
    pub fn pad(&self, amounts: impl Shape, mode: PadMode) -> Self {
        self.try_pad(&amounts.list(), mode).in_op("pad").or_panic()
    }

    /// Resamples the axes after `[batch, channels]` to these sizes, one for each. Only `Nearest` takes integers.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let x = Tensor::new([[[0.0f32, 2.0]]]);
    /// let y = x.interpolate([3], Interpolation::Bilinear { align_corners: true });
    /// assert_eq!(y.to_vec::<f32>(), [0.0, 1.0, 2.0]);
    /// ```
    #[track_caller]
    pub fn interpolate(&self, size: impl Shape, mode: Interpolation) -> Self {
        self.try_interpolate(&size.list(), mode).in_op("interpolate").or_panic()
    }

    /// Turns channels into finer pixels: `[.., c · r², h, w]` gives `[.., c, h · r, w · r]` for a `factor` of `r`.
    #[track_caller]
    pub fn pixel_shuffle(&self, factor: usize) -> Self {
        let (shape, block) = (self.shape(), factor.saturating_mul(factor));
        let split = shape.split_last_chunk::<3>().filter(|(_, [channels, ..])| block > 0 && channels % block == 0);
        let Some((leading, &[channels, height, width])) = split else {
            panic!("pixel_shuffle: shape {shape:?} must end in channels that {factor}² divides, a height and a width");
        };
        let images = leading.iter().product::<usize>();
        let mut pixels =
            self.reshape([images, channels / block, factor, factor, height, width]).permute([0, 1, 4, 2, 5, 3]);
        if self.preferred_order().last() == Some(&leading.len()) {
            // Channels-last images stay so.
            pixels = pixels.try_ordered(&[0, 2, 3, 4, 5, 1]).in_op("pixel_shuffle").or_panic();
        }
        pixels.reshape([leading, &[channels / block, height * factor, width * factor]].concat())
    }

    fn try_pad(&self, amounts: &[i64], mode: PadMode) -> Result<Self> {
        let ((pairs, odd), shape) = (amounts.as_chunks::<2>(), self.shape());
        let fits = odd.is_empty() && pairs.len() <= shape.len();
        require!(fits, "pad", "{amounts:?} is not a pair of amounts for each of the last axes of shape {shape:?}");
        let (mut x, mut padded, mut starts) = (self.clone(), Dims::from_slice(shape), smallvec![0; shape.len()]);
        let mut resampled = Vec::new();
        for (axis, &[before, after]) in (0..shape.len()).rev().zip(pairs).filter(|(_, pair)| **pair != [0; 2]) {
            let len = shape[axis] as i64;
            let (new, kept) = (len.saturating_add(before).saturating_add(after), len + before.min(0));
            let (kept, most) = (kept.saturating_add(after.min(0)), before.max(after));
            let possible = match mode {
                PadMode::Constant(_) => kept >= 0,
                PadMode::Reflect => most < len && new > 0,
                PadMode::Replicate => len > 0 && new > 0,
                PadMode::Circular => most.max(0) <= kept,
            };
            let possible = possible && new <= MAX_ELEMENTS as i64;
            require!(
                possible,
                "pad",
                "axis {axis} of shape {shape:?} cannot take {before} and {after} in mode {mode:?}"
            );
            if matches!(mode, PadMode::Constant(_) | PadMode::Circular) {
                x = x.try_slice(axis, -before.min(0) as usize, kept as usize, 1)?;
            }
            (padded[axis], starts[axis]) = (new as usize, before.max(0) as usize);
            let sampling = match mode {
                PadMode::Constant(_) => continue,
                PadMode::Circular if most <= 0 => continue,
                PadMode::Circular => Sampling::Wrap(starts[axis]),
                PadMode::Reflect => Sampling::Reflect(before),
                PadMode::Replicate => Sampling::Replicate(before),
            };
            resampled.push(ResampledAxis { axis, old: x.shape()[axis], new: padded[axis], sampling });
        }
        let PadMode::Constant(value) = mode else { return x.try_resample("pad", resampled) };
        value.argument().check_fits("pad", self.dtype())?;
        x.try_embed(&padded, starts, smallvec![1; shape.len()], Number::F64(value).cast(self.dtype()))
    }

    fn try_interpolate(&self, size: &[i64], mode: Interpolation) -> Result<Self> {
        const OP: &str = "interpolate";
        let (size, shape, dtype) = (sizes(OP, size)?, self.shape(), self.dtype());
        require!(!size.is_empty(), OP, "needs a size for at least one axis");
        let fits = shape.len() == size.len() + 2;
        require!(fits, OP, "{size:?} is not a size for each axis of shape {shape:?} after the batch and channels");
        require!(!size.contains(&0) && !shape[2..].contains(&0), OP, "cannot resample shape {shape:?} to {size:?}");
        let blends = mode != Interpolation::Nearest;
        require!(dtype.is_float() || !blends, OP, "needs a float tensor, not {dtype}; convert it with `cast`");
        let sampling = match mode {
            Interpolation::Nearest => Sampling::Nearest,
            Interpolation::Bilinear { align_corners } => Sampling::Linear(align_corners),
            Interpolation::Bicubic { align_corners } => Sampling::Cubic(align_corners),
        };
        // The last axis first: its entries are the shortest runs in memory, and best moved before the others grow.
        let changed = (2..shape.len()).zip(size).rev().filter(|&(axis, new)| new != shape[axis]);
        let axes = changed.map(|(axis, new)| ResampledAxis { axis, old: shape[axis], new, sampling }).collect();
        let x = if blends { self.cast(Kind::of(dtype).dtype()) } else { self.clone() };
        Ok(x.try_resample(OP, axes)?.cast(dtype))
    }
}
