//! 2-D pooling over channels-last images without gaps, and its gradients.

use super::operands::operands;
use super::{Cut, MAX_WINDOW, Operands, Primitive, common_float, exactly, images, new_images};
use crate::{DType, Invalid, Spec, ensure};

/// How windows are laid along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolAxis {
    /// Windows of one size at even distances.
    Sliding {
        /// Taps in a window.
        size: usize,
        /// The distance between windows.
        stride: usize,
        /// Places added at each end.
        padding: usize,
        /// The distance between taps.
        dilation: usize,
        /// Whether a last window that overhangs the padding is kept.
        ceil: bool,
    },
    /// This many windows, which together cover the axis.
    Adaptive(usize),
}

/// The elements of one axis that one window covers: `start + i · step` for `i` in `0..count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowSpan {
    /// The first element.
    pub start: usize,
    /// How many there are. A dilated window may have none.
    pub count: usize,
    /// The distance between them.
    pub step: usize,
    /// `count`, and the taps that fall on padding.
    pub padded: usize,
}

impl PoolAxis {
    /// The number of windows on an axis of `len` elements.
    pub fn windows(self, len: usize) -> Result<usize, Invalid> {
        ensure!(len > 0, "cannot pool an empty axis");
        match self {
            Self::Adaptive(count) => Ok(count),
            Self::Sliding { size, stride, padding, dilation, ceil } => {
                for (name, value) in [("window size", size), ("stride", stride), ("dilation", dilation)] {
                    ensure!((1..=MAX_WINDOW).contains(&value), "the {name} must be from 1 to 2^30, not {value}");
                }
                ensure!(padding <= size / 2, "the padding {padding} is more than half the window size {size}");
                let (extent, padded) = (dilation * (size - 1) + 1, len + 2 * padding);
                let room = padded + if ceil { stride - 1 } else { 0 };
                ensure!(
                    extent <= room,
                    "a window that spans {extent} does not fit an axis of {len}, padded to {padded}"
                );
                let last = (room - extent) / stride;
                Ok(last + usize::from(!ceil || last * stride < len + padding))
            }
        }
    }

    /// What window `index` covers on an axis of `len` elements.
    pub fn span(self, index: usize, len: usize) -> WindowSpan {
        match self {
            Self::Adaptive(windows) => {
                let (index, len, windows) = (index as u128, len as u128, windows as u128);
                let (start, end) = ((index * len / windows) as usize, ((index + 1) * len).div_ceil(windows) as usize);
                WindowSpan { start, count: end - start, step: 1, padded: end - start }
            }
            Self::Sliding { size, stride, padding, dilation, .. } => {
                let origin = index * stride;
                let taps_before = |place: usize| place.saturating_sub(origin).div_ceil(dilation).min(size);
                let first = taps_before(padding);
                let count = taps_before(padding + len) - first;
                let start = if count == 0 { 0 } else { origin + first * dilation - padding };
                WindowSpan { start, count, step: dilation, padded: taps_before(len + 2 * padding) }
            }
        }
    }
}

fn pooled(axes: [PoolAxis; 2], [n, c, h, w]: [usize; 4]) -> Result<[usize; 4], Invalid> {
    let explain = |Invalid(why)| Invalid(format!("{why} (the input has shape {:?})", [n, c, h, w]));
    Ok([n, c, axes[0].windows(h).map_err(explain)?, axes[1].windows(w).map_err(explain)?])
}

/// The gradient's own spec, for images of `size` that pooled to `gradient`.
fn unpooled(axes: [PoolAxis; 2], gradient: &Spec, size: [usize; 2]) -> Result<Spec, Invalid> {
    let got = images(gradient)?;
    let shape = [got[0], got[1], size[0], size[1]];
    let output = new_images(common_float([gradient])?, shape)?;
    ensure!(pooled(axes, shape)? == got, "pooling {shape:?} does not give {got:?}");
    Ok(output)
}

/// The largest element of each window, and its index.
///
/// The first of equal elements wins, and so does NaN. A window without elements gives -∞ and index -1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MaxPool {
    /// The windows, down and across.
    pub axes: [PoolAxis; 2],
}

operands! {
    /// The outputs of a [`MaxPool`].
    pub struct MaxPoolOutputs {
        /// The largest element of each window.
        values,
        /// Where that is in its image, as the `i32` `y · width + x`.
        indices,
    }
}

impl Primitive for MaxPool {
    fn name(&self) -> &'static str {
        "max_pool"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [x] = exactly(inputs)?;
        let input = images(x)?;
        ensure!(input[2] * input[3] <= i32::MAX as usize, "an image of shape {input:?} has 2^31 pixels or more");
        let shape = pooled(self.axes, input)?;
        let (values, indices) = (new_images(common_float([x])?, shape)?, new_images(DType::I32, shape)?);
        Ok(MaxPoolOutputs { values, indices }.in_order().collect())
    }

    fn cuts(&self, _: &[Spec]) -> Vec<Cut> {
        Cut::rows(1, 2)
    }
}

/// The gradient of a [`MaxPool`]'s input, from [`MaxPoolGradInputs`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MaxPoolGrad {
    /// The forward op.
    pub pool: MaxPool,
    /// The height and width of its input.
    pub size: [usize; 2],
}

operands! {
    /// The inputs of a [`MaxPoolGrad`].
    pub struct MaxPoolGradInputs {
        /// The gradient of the forward op's values.
        gradient,
        /// The indices that the forward op gave.
        indices,
    }
}

impl Primitive for MaxPoolGrad {
    fn name(&self) -> &'static str {
        "max_pool_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let MaxPoolGradInputs { gradient, indices } = MaxPoolGradInputs::checked(inputs)?;
        ensure!(*indices == Spec::new(DType::I32, gradient.layout.clone()), "indices {indices} do not fit {gradient}");
        Ok(vec![unpooled(self.pool.axes, gradient, self.size)?])
    }

    fn cuts(&self, _: &[Spec]) -> Vec<Cut> {
        Cut::rows(2, 1)
    }
}

/// The mean of each window.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AvgPool {
    /// The windows, down and across.
    pub axes: [PoolAxis; 2],
    /// Whether padding counts as zeros, or not at all.
    pub count_padding: bool,
}

impl Primitive for AvgPool {
    fn name(&self) -> &'static str {
        "avg_pool"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [x] = exactly(inputs)?;
        Ok(vec![new_images(common_float([x])?, pooled(self.axes, images(x)?)?)?])
    }

    fn cuts(&self, _: &[Spec]) -> Vec<Cut> {
        Cut::rows(1, 1)
    }
}

/// The gradient of an [`AvgPool`]'s input, from the gradient of its result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AvgPoolGrad {
    /// The forward op.
    pub pool: AvgPool,
    /// The height and width of its input.
    pub size: [usize; 2],
}

impl Primitive for AvgPoolGrad {
    fn name(&self) -> &'static str {
        "avg_pool_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [gradient] = exactly(inputs)?;
        Ok(vec![unpooled(self.pool.axes, gradient, self.size)?])
    }

    fn cuts(&self, _: &[Spec]) -> Vec<Cut> {
        Cut::rows(1, 1)
    }
}
