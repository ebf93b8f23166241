//! Changing the size of axes: padding their ends, and resampling them.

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
        let planes = leading.iter().product::<usize>() * (channels / block);
        let pixels = self.reshape([planes, factor, factor, height, width]).permute([0, 3, 1, 4, 2]);
        pixels.reshape([leading, &[channels / block, height * factor, width * factor]].concat())
    }

    fn try_pad(&self, amounts: &[i64], mode: PadMode) -> Result<Self> {
        let ((pairs, odd), shape) = (amounts.as_chunks::<2>(), self.shape());
        let fits = odd.is_empty() && pairs.len() <= shape.len();
        require!(fits, "pad", "{amounts:?} is not a pair of amounts for each of the last axes of shape {shape:?}");
        let (mut x, mut padded, mut starts) = (self.clone(), Dims::from_slice(shape), smallvec![0; shape.len()]);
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
            let (new, first) = (new as usize, -before.min(0));
            let pick = |source: &dyn Fn(i64) -> i64| x.try_pick(axis, new, |at| source(at as i64 - before) as usize);
            x = match mode {
                PadMode::Constant(_) => x.try_slice(axis, first as usize, kept as usize, 1),
                PadMode::Reflect => pick(&|at| at.abs().min(2 * (len - 1) - at)),
                PadMode::Replicate => pick(&|at| at.clamp(0, len - 1)),
                PadMode::Circular => pick(&|at| first + (at - first).rem_euclid(kept)),
            }?;
            (padded[axis], starts[axis]) = (new, before.max(0) as usize);
        }
        let PadMode::Constant(value) = mode else { return Ok(x) };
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
        let mut x = if blends { self.cast(Kind::of(dtype).dtype()) } else { self.clone() };
        // The last axis first: its entries are the shortest runs in memory, and best moved before the others grow.
        for (axis, &new) in (2..shape.len()).zip(&size).rev().filter(|&(axis, &new)| new != shape[axis]) {
            let old = shape[axis];
            x = match mode {
                Interpolation::Nearest => x.try_pick(axis, new, |at| (at as u128 * old as u128 / new as u128) as usize),
                Interpolation::Bilinear { align_corners } => x.blend(axis, new, align_corners, 1, |d| 1.0 - d),
                Interpolation::Bicubic { align_corners } => x.blend(axis, new, align_corners, 2, cubic),
            }?;
        }
        Ok(x.cast(dtype))
    }

    /// Resamples an axis as a sum over the `reach` entries on each side, each times the `weight` of its distance.
    fn blend(&self, axis: usize, new: usize, aligned: bool, reach: i32, weight: fn(f64) -> f64) -> Result<Self> {
        let old = self.shape()[axis] as f64;
        let centre = |at: usize| match aligned {
            true => at as f64 * (old - 1.0) / (new.max(2) - 1) as f64,
            false => (at as f64 + 0.5) * old / new as f64 - 0.5,
        };
        let column: Vec<usize> = (axis..self.rank()).map(|other| if other == axis { new } else { 1 }).collect();
        let term = |tap: i32| {
            let source = |at: usize| centre(at).floor() + f64::from(tap);
            let entries = self.try_pick(axis, new, |at| source(at).clamp(0.0, old - 1.0) as usize)?;
            let weights = (0..new).map(|at| weight((centre(at) - source(at)).abs())).collect();
            entries.try_mul(Self::from_vec::<f64>(weights, &column).cast(self.dtype()).try_to(self.device())?)
        };
        (1 - reach..reach).try_fold(term(reach)?, |sum, tap| sum.try_add(term(tap)?))
    }
}

fn cubic(distance: f64) -> f64 {
    const A: f64 = -0.75;
    if distance <= 1.0 {
        ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0
    } else {
        A * (((distance - 5.0) * distance + 8.0) * distance - 4.0)
    }
}
