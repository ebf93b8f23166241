//! Pooling: the largest or the mean of each window of an image.

use std::sync::LazyLock;

use sintered_ir::op::{AvgPool, MaxPool, Op, PoolAxis};
use sintered_ir::{Dims, Number};
use smallvec::smallvec;

use super::window::extent;
use crate::dispatch::try_apply;
use crate::error::{InOp, OrPanic, require};
use crate::{Formula, Keep, Operand, Pair, PerAxis, Result, Tensor};

/// The windows of a pooling over `N` axes. Each size is one number for all of them, or one for each.
///
/// A plain size converts to windows that do not overlap: `x.max_pool2d(2)` is `x.max_pool2d(Window::new(2))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Window<const N: usize = 2> {
    size: [usize; N],
    stride: [usize; N],
    padding: [usize; N],
    dilation: [usize; N],
    ceil_mode: bool,
    count_include_pad: bool,
}

impl<const N: usize> Window<N> {
    /// Windows of this size, side by side, without padding.
    pub fn new(size: impl PerAxis<N>) -> Self {
        let size = size.sizes();
        Self { size, stride: size, padding: [0; N], dilation: [1; N], ceil_mode: false, count_include_pad: true }
    }

    /// The distance between windows. By default it is their size.
    pub fn stride(self, stride: impl PerAxis<N>) -> Self {
        Self { stride: stride.sizes(), ..self }
    }

    /// The places added on each side, at most half the size. They never win a maximum.
    pub fn padding(self, padding: impl PerAxis<N>) -> Self {
        Self { padding: padding.sizes(), ..self }
    }

    /// The distance between the taps of a window.
    pub fn dilation(self, dilation: impl PerAxis<N>) -> Self {
        Self { dilation: dilation.sizes(), ..self }
    }

    /// Whether to keep a last window that hangs over the edge. By default it is dropped.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether padding counts as zeros in a mean, as it does by default, or not at all.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }

    /// The sizes that pooling gives axes of these sizes.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Window::new(3).stride(2).padding(1).output_size([28, 15]), [14, 8]);
    /// ```
    #[track_caller]
    pub fn output_size(&self, input: impl PerAxis<N>) -> [usize; N] {
        let mut sizes = input.sizes();
        for (size, axis) in sizes.iter_mut().zip(self.axes()) {
            *size = axis.windows(*size).in_op("output_size").or_panic();
        }
        sizes
    }

    /// Refuses settings that fit no input, naming `op`.
    #[track_caller]
    #[doc(hidden)]
    pub fn checked(self, op: &str) -> Self {
        for axis in self.axes() {
            axis.windows(usize::MAX / 2).in_op(op).or_panic();
        }
        self
    }

    fn axes(&self) -> [PoolAxis; N] {
        std::array::from_fn(|axis| PoolAxis::Sliding {
            size: self.size[axis],
            stride: self.stride[axis],
            padding: self.padding[axis],
            dilation: self.dilation[axis],
            ceil: self.ceil_mode,
        })
    }
}

impl<const N: usize, S: PerAxis<N>> From<S> for Window<N> {
    fn from(size: S) -> Self {
        Self::new(size)
    }
}

/// The height of a sequence that is pooled as an image.
const ONE_ROW: PoolAxis = PoolAxis::Sliding { size: 1, stride: 1, padding: 0, dilation: 1, ceil: false };

impl Tensor {
    /// The largest element of each window of `[batch, channels, height, width]`. The batch axis may be left out.
    ///
    /// NaN wins. Among equal elements, the first gets the gradient.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let x = Tensor::arange(16.0).reshape([1, 1, 4, 4]);
    /// assert_eq!(x.max_pool2d(2).to_vec::<f32>(), [5.0, 7.0, 13.0, 15.0]);
    /// assert_eq!(x.max_pool2d(Window::new(3).stride(1).padding(1)).shape(), [1, 1, 4, 4]);
    /// ```
    #[track_caller]
    pub fn max_pool2d(&self, window: impl Into<Window>) -> Self {
        self.slide("max_pool2d", MaxPool { axes: window.into().axes() }).or_panic()
    }

    /// As [`max_pool2d`](Self::max_pool2d), with the mean of each window.
    #[track_caller]
    pub fn avg_pool2d(&self, window: impl Into<Window>) -> Self {
        let window = window.into();
        self.slide("avg_pool2d", AvgPool { axes: window.axes(), count_padding: window.count_include_pad }).or_panic()
    }

    /// Max pooling to this height and width, over windows that together cover the image.
    #[track_caller]
    pub fn adaptive_max_pool2d(&self, size: impl Pair) -> Self {
        let size = size.pair();
        let pool = || self.pool("adaptive_max_pool2d", MaxPool { axes: size.map(PoolAxis::Adaptive) });
        self.global_max(size).map_or_else(pool, Ok).or_panic()
    }

    /// Average pooling to this height and width. Size 1 gives the mean of each channel.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, size: impl Pair) -> Self {
        let size = size.pair();
        let pool =
            || self.pool("adaptive_avg_pool2d", AvgPool { axes: size.map(PoolAxis::Adaptive), count_padding: false });
        self.global_mean(size).map_or_else(pool, Ok).or_panic()
    }

    /// As [`max_pool2d`](Self::max_pool2d), for `[batch, channels, length]`.
    #[track_caller]
    pub fn max_pool1d(&self, window: impl Into<Window<1>>) -> Self {
        let window = window.into();
        let pool = || self.pool_row("max_pool1d", Self::slide, MaxPool { axes: [ONE_ROW, window.axes()[0]] }.into());
        self.largest_of_slices(window).unwrap_or_else(pool).or_panic()
    }

    /// As [`avg_pool2d`](Self::avg_pool2d), for `[batch, channels, length]`.
    #[track_caller]
    pub fn avg_pool1d(&self, window: impl Into<Window<1>>) -> Self {
        let window = window.into();
        let pool = AvgPool { axes: [ONE_ROW, window.axes()[0]], count_padding: window.count_include_pad };
        self.pool_row("avg_pool1d", Self::slide, pool.into()).or_panic()
    }

    /// Max pooling to this length, over windows that together cover the sequence.
    #[track_caller]
    pub fn adaptive_max_pool1d(&self, size: impl PerAxis<1>) -> Self {
        let size = size.sizes();
        let pool = MaxPool { axes: [ONE_ROW, PoolAxis::Adaptive(size[0])] };
        self.global_max(size)
            .map_or_else(|| self.pool_row("adaptive_max_pool1d", Self::pool, pool.into()), Ok)
            .or_panic()
    }

    /// Average pooling to this length.
    #[track_caller]
    pub fn adaptive_avg_pool1d(&self, size: impl PerAxis<1>) -> Self {
        let size = size.sizes();
        let pool = AvgPool { axes: [ONE_ROW, PoolAxis::Adaptive(size[0])], count_padding: false };
        self.global_mean(size)
            .map_or_else(|| self.pool_row("adaptive_avg_pool1d", Self::pool, pool.into()), Ok)
            .or_panic()
    }

    /// As [`max_pool2d`](Self::max_pool2d), for `[batch, channels, depth, height, width]`.
    #[track_caller]
    pub fn max_pool3d(&self, window: impl Into<Window<3>>) -> Self {
        self.pool_volume("max_pool3d", window.into().axes(), |axes| MaxPool { axes }.into()).or_panic()
    }

    /// As [`avg_pool2d`](Self::avg_pool2d), for `[batch, channels, depth, height, width]`.
    #[track_caller]
    pub fn avg_pool3d(&self, window: impl Into<Window<3>>) -> Self {
        let window = window.into();
        let count_padding = window.count_include_pad;
        self.pool_volume("avg_pool3d", window.axes(), |axes| AvgPool { axes, count_padding }.into()).or_panic()
    }

    /// Max pooling to this depth, height and width, over windows that together cover the volume.
    #[track_caller]
    pub fn adaptive_max_pool3d(&self, size: impl PerAxis<3>) -> Self {
        let (size, pool) = (size.sizes(), |axes| MaxPool { axes }.into());
        let pool_volume = || self.pool_volume("adaptive_max_pool3d", size.map(PoolAxis::Adaptive), pool);
        self.global_max(size).map_or_else(pool_volume, Ok).or_panic()
    }

    /// Average pooling to this depth, height and width.
    #[track_caller]
    pub fn adaptive_avg_pool3d(&self, size: impl PerAxis<3>) -> Self {
        let (size, pool) = (size.sizes(), |axes| AvgPool { axes, count_padding: false }.into());
        let pool_volume = || self.pool_volume("adaptive_avg_pool3d", size.map(PoolAxis::Adaptive), pool);
        self.global_mean(size).map_or_else(pool_volume, Ok).or_panic()
    }

    /// Whether pooling the last `N` axes of this tensor to `size` is valid, and leaves one value for each channel.
    fn is_pooled_globally<const N: usize>(&self, size: [usize; N]) -> bool {
        size == [1; N] && (N + 1..=N + 2).contains(&self.rank()) && self.numel() > 0 && self.dtype().is_float()
    }

    /// A plain mean takes any layout, and its gradient is a broadcast that fills no memory.
    fn global_mean<const N: usize>(&self, size: [usize; N]) -> Option<Self> {
        let axes: [i64; N] = std::array::from_fn(|axis| axis as i64 - N as i64);
        self.is_pooled_globally(size).then(|| self.mean_axis(Keep(axes)))
    }

    /// Where the channels are not innermost, searching each in place is faster than a copy to channels-last.
    fn global_max<const N: usize>(&self, size: [usize; N]) -> Option<Self> {
        let first = self.rank().checked_sub(N).filter(|_| self.is_pooled_globally(size))?;
        let is_channels_last = self.spec().strides()[first - 1] == 1;
        if is_channels_last || crate::trace::is_verbatim() {
            return None;
        }
        let (largest, _) = self.flatten_from(first).max_with_indices(-1);
        Some(largest.reshape(&[&self.shape()[..first], &size[..]].concat()[..]))
    }

    /// Where no gradient needs the indices and the channels are not innermost, one map over a slice for each tap is faster
    /// than a copy to channels-last.
    fn largest_of_slices(&self, window: Window<1>) -> Option<Result<Self>> {
        const MOST_TAPS: usize = 8;
        static LARGEST: LazyLock<Formula> = LazyLock::new(|| {
            Formula::variadic("max_pool1d", |taps| vec![taps[1..].iter().fold(taps[0], |a, &b| a.maximum(b))])
        });

        let Window { size: [taps], stride: [stride], padding: [padding], dilation: [dilation], .. } = window;
        let last = self.rank().checked_sub(1).filter(|&last| (1..=2).contains(&last))?;
        let (len, is_valid) = (self.size(last), self.numel() > 0 && self.dtype().is_float());
        let count = window.axes()[0].windows(len).ok().filter(|_| is_valid && taps <= MOST_TAPS)?;
        if self.requires_grad() || self.spec().strides()[last - 1] == 1 || crate::trace::is_verbatim() {
            return None;
        }
        let (mut shape, mut starts) = (Dims::from_slice(self.shape()), smallvec![0; self.rank()]);
        (shape[last], starts[last]) = ((padding + len).max((count - 1) * stride + (taps - 1) * dilation + 1), padding);
        let lowest = Number::F64(f64::NEG_INFINITY).cast(self.dtype());
        Some(self.try_embed(&shape, starts, smallvec![1; self.rank()], lowest).and_then(|padded| {
            let slices = (0..taps).map(|tap| padded.try_slice(last, tap * dilation, count, stride));
            let slices = slices.collect::<Result<Vec<_>>>()?;
            Ok(LARGEST.try_apply_all(&slices.iter().map(|x| x as &dyn Operand).collect::<Vec<_>>())?.swap_remove(0))
        }))
    }

    /// Pools each plane as an image of the batch, and then along the depth.
    fn pool_volume(&self, op: &str, axes: [PoolAxis; 3], pool: impl Fn([PoolAxis; 2]) -> Op) -> Result<Self> {
        let both = |x: &Self| {
            // With the channels innermost, both batches of images are views.
            let x = x.try_ordered(&[0, 2, 3, 4, 1])?;
            let planes = x.transpose(1, 2).flatten_axes(0, 1).pool(op, pool([axes[1], axes[2]]))?;
            let columns = planes.unflatten(0, [x.size(0), x.size(2)]).transpose(1, 2).flatten_from(3);
            Ok(columns.pool(op, pool([axes[0], ONE_ROW]))?.unflatten(3, extent(planes.shape())))
        };
        self.on_batch(3, |x| x.with_full_vectors(&both)).in_op(op)
    }

    fn pool_row(&self, op: &str, run: fn(&Self, &str, Op) -> Result<Self>, pool: Op) -> Result<Self> {
        self.on_batch(1, |x| Ok(run(&x.unsqueeze(2), op, pool)?.squeeze(2))).in_op(op)
    }

    fn pool(&self, op: &str, pool: impl Into<Op>) -> Result<Self> {
        let pool = pool.into();
        let apply = |x: &Self| Ok(try_apply(op, pool.clone(), &[&x.channels_last()?])?.swap_remove(0));
        self.on_batch(2, |x| x.with_full_vectors(&apply)).in_op(op)
    }

    /// Runs a pooling, whose vectors lie along the channels. If those are few, and the batch needs a copy to make them
    /// innermost anyway, its samples are pooled as more channels of one.
    fn with_full_vectors(&self, pool: &dyn Fn(&Self) -> Result<Self>) -> Result<Self> {
        const FEW_CHANNELS: usize = 8;
        let (samples, channels) = (self.size(0), self.size(1));
        let has_few = channels < FEW_CHANNELS && samples * channels >= FEW_CHANNELS;
        let needs_copy = channels == 1 || self.spec().strides()[1] != 1;
        if !has_few || !needs_copy || !self.device().is_cpu() || crate::trace::is_verbatim() {
            return pool(self);
        }
        match pool(&self.flatten_axes(0, 1).unsqueeze(0)) {
            Ok(pooled) => Ok(pooled.squeeze(0).unflatten(0, [samples, channels])),
            // The error should name the batch as the caller gave it.
            Err(_) => pool(self),
        }
    }

    /// As in PyTorch, sliding windows refuse an image without channels, though adaptive ones take it.
    fn slide(&self, op: &str, pool: impl Into<Op>) -> Result<Self> {
        require!(self.shape().iter().nth_back(2) != Some(&0), op, "the input {:?} has no channels", self.shape());
        self.pool(op, pool)
    }
}
