//! The derivatives and decompositions of pooling.

use sintered_ir::op::{
    AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad, MaxPoolGradInputs, MaxPoolOutputs, Operands, PoolAxis, WindowSpan,
};
use smallvec::smallvec;

use super::window::{Taps, extent};
use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, apply, apply_named};
use crate::error::{InOp, OrPanic};
use crate::{DType, Keep, Result, Tensor};

impl Rules for MaxPool {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING.and_outputs(MaxPoolOutputs { values: false, indices: true }))
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let op = MaxPoolGrad { pool: self.clone(), size: extent(step.input_specs[0].shape()) };
        let gradient = &step.g().channels_last().or_panic();
        let indices = MaxPoolOutputs::of(step.outputs()).indices.tensor();
        smallvec![Some(apply_named("backward", op, MaxPoolGradInputs { gradient, indices }))]
    }

    /// Cuts the same windows out of the image and out of a grid of indices, and reads both at each window's `argmax`.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let x = inputs[0];
        let [height, width] = extent(x.shape());
        let [down, across] = [Windows::new(self.axes[0], height)?, Windows::new(self.axes[1], width)?];
        let cut = |x: &Tensor| {
            Ok::<_, crate::Error>(down.taps.unfold(&across.taps.unfold(x, 3)?, 2)?.transpose(3, 4).flatten_from(4))
        };
        let windows = cut(x)?;
        let grid = cut(&Tensor::arange(height * width).try_to(x.device())?.reshape([1, 1, height, width]))?;
        let winner = windows.argmax(Keep(4));
        let is_empty = |windows: &Windows| windows.each(x, |span| span.count).eq(0);
        let empty = is_empty(&down).unsqueeze(1).logical_or(is_empty(&across));
        let read = |from: &Tensor| from.broadcast_to(windows.shape()).gather(4, &winner).squeeze(4);
        let values = read(&windows).masked_fill(&empty, f64::NEG_INFINITY);
        Ok(MaxPoolOutputs { values, indices: read(&grid).masked_fill(&empty, -1) }.in_order().collect())
    }
}

impl Rules for MaxPoolGrad {
    /// Each gradient is added at its index.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let MaxPoolGradInputs { gradient, indices } = MaxPoolGradInputs::of(inputs);
        let (g, indices) = (gradient.flatten_from(2), indices.cast(DType::I64).flatten_from(2));
        let ([height, width], n, channels) = (self.size, g.shape()[0], g.shape()[1]);
        let zeros = g.new_zeros(()).broadcast_to(&[n, channels, height * width]);
        let sums = zeros.try_scatter_add(2, &indices.clamp_min(0), &g.masked_fill(indices.lt(0), 0))?;
        Ok(smallvec![sums.try_reshape([n, channels, height, width])?])
    }
}

impl Rules for AvgPool {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING)
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let op = AvgPoolGrad { pool: self.clone(), size: extent(step.input_specs[0].shape()) };
        smallvec![Some(apply("backward", op, &[&step.g().channels_last().or_panic()]))]
    }

    /// The mean along one axis and then along the other. Each is done as the last axis, and then the two are swapped.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let mut x = inputs[0].clone();
        for axis in [1, 0] {
            let windows = Windows::new(self.axes[axis], x.shape()[3])?;
            let sums = windows.without_repeats(&windows.taps.unfold(&x, 3)?).sum_axis(4);
            x = sums.try_div(windows.divisors(self, &x))?.t();
        }
        Ok(smallvec![x])
    }
}

impl Rules for AvgPoolGrad {
    /// The steps of [`AvgPool`]'s decomposition, each reversed.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let mut g = inputs[0].clone();
        for axis in [1, 0] {
            let windows = Windows::new(self.pool.axes[axis], self.size[axis])?;
            let shares = g.try_div(windows.divisors(&self.pool, &g))?.unsqueeze(4);
            g = windows.taps.fold(&windows.without_repeats(&shares), 3, self.size[axis])?.t();
        }
        Ok(smallvec![g])
    }
}

/// The windows along one axis. One that is short of the longest repeats its last element.
struct Windows {
    spans: Vec<WindowSpan>,
    taps: Taps,
}

impl Windows {
    fn new(axis: PoolAxis, len: usize) -> Result<Self> {
        let spans: Vec<WindowSpan> = (0..axis.windows(len).in_op("pool")?).map(|index| axis.span(index, len)).collect();
        let longest = spans.iter().map(|span| span.count).fold(1, usize::max);
        let place = |window: usize, tap: usize| {
            let WindowSpan { start, count, step, .. } = spans[window];
            start + tap.min(count.saturating_sub(1)) * step
        };
        Ok(Self { taps: Taps::new([spans.len(), longest], place), spans })
    }

    /// A number for each window, on the device of `like`.
    fn each(&self, like: &Tensor, number: impl Fn(&WindowSpan) -> usize) -> Tensor {
        let numbers = self.spans.iter().map(|span| number(span) as i64).collect();
        Tensor::from_vec(numbers, self.spans.len()).to(like.device())
    }

    fn divisors(&self, pool: &AvgPool, like: &Tensor) -> Tensor {
        self.each(like, |span| if pool.count_padding { span.padded } else { span.count }).cast(like.dtype())
    }

    /// Zeroes the repeated elements of `[.., windows, taps]`.
    fn without_repeats(&self, x: &Tensor) -> Tensor {
        let tap = Tensor::arange(self.taps.shape[1]).to(x.device());
        tap.lt(self.each(x, |span| span.count).unsqueeze(1)).where_cond(x, 0)
    }
}
