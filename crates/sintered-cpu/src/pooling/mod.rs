//! Pooling and its gradients, over channels-last images.
//!
//! All four kernels make each pixel of their result from a rectangle of source pixels: a window going forward, and the
//! windows that hold the pixel going back. So each writes its result once, in order, and no two chunks share a sum.

mod doubles;
mod loops;
mod rules;
#[cfg(test)]
mod tests;

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{
    AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad, MaxPoolGradInputs, MaxPoolOutputs, PoolAxis, WindowSpan,
};
use sintered_ir::{DType, Fault, Spec};

use crate::kernel::{Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept, require_elements};
use crate::simd::Isa;
use loops::{PoolingLoops, most_taps};

/// A mean over more elements than this is left to the decomposition, whose sums are pairwise.
const LONGEST_SUM: usize = 1 << 12;

enum PoolingKind {
    Max,
    MaxGrad,
    /// With what each window's sum is divided by, as one factor for its row and one for its column.
    Avg([Vec<f32>; 2]),
    /// With the same.
    AvgGrad([Vec<f32>; 2]),
}

struct PoolingKernel {
    loops: PoolingLoops,
    kind: PoolingKind,
    dtype: DType,
}

/// A list for each of the two axes of an image.
type AxisSpans = [Vec<WindowSpan>; 2];

pub(crate) fn select_max<'a>(isa: Isa, op: &'a MaxPool, x: &'a Spec, outputs: &'a [Spec]) -> Selection<'a> {
    let pooled = MaxPoolOutputs::of(outputs).values;
    check_output(pooled)?;
    accept(move || prepare(isa, PoolingKind::Max, windows(op.axes, x, pooled), x))
}

pub(crate) fn select_max_grad<'a>(isa: Isa, op: &MaxPoolGrad, inputs: &'a [Spec], images: &Spec) -> Selection<'a> {
    let gradient = MaxPoolGradInputs::of(inputs).gradient;
    check_output(images)?;
    let covering = covering_windows(&windows(op.pool.axes, images, gradient), images);
    check_sums(&covering)?;
    accept(move || prepare(isa, PoolingKind::MaxGrad, covering, gradient))
}

pub(crate) fn select_avg<'a>(isa: Isa, op: &'a AvgPool, x: &'a Spec, pooled: &Spec) -> Selection<'a> {
    check_output(pooled)?;
    let windows = windows(op.axes, x, pooled);
    check_sums(&windows)?;
    accept(move || prepare(isa, PoolingKind::Avg(divisors(op, &windows)), windows, x))
}

pub(crate) fn select_avg_grad<'a>(isa: Isa, op: &'a AvgPoolGrad, gradient: &'a Spec, images: &Spec) -> Selection<'a> {
    check_output(images)?;
    let windows = windows(op.pool.axes, images, gradient);
    let covering = covering_windows(&windows, images);
    check_sums(&covering)?;
    accept(move || prepare(isa, PoolingKind::AvgGrad(divisors(&op.pool, &windows)), covering, gradient))
}

fn check_output(output: &Spec) -> Result<(), NoKernel> {
    matches!(output.dtype, DType::F32 | DType::F64).then_some(()).ok_or(OTHER_DTYPE)?;
    require_elements(output)
}

fn check_sums(spans: &AxisSpans) -> Result<(), NoKernel> {
    NoKernel::unless(most_taps(spans) <= LONGEST_SUM, "a sum has more than 4096 terms, which maps add more accurately")
}

fn prepare(isa: Isa, kind: PoolingKind, spans: AxisSpans, source: &Spec) -> Box<dyn Kernel> {
    Box::new(PoolingKernel { loops: PoolingLoops::new(isa, spans, source.shape()), kind, dtype: source.dtype })
}

/// The number of elements that each window's mean counts.
fn divisors(pool: &AvgPool, windows: &AxisSpans) -> [Vec<f32>; 2] {
    let divisor = |span: &WindowSpan| if pool.count_padding { span.padded } else { span.count } as f32;
    windows.each_ref().map(|windows| windows.iter().map(divisor).collect())
}

/// The elements of `images` that each window covers.
fn windows(axes: [PoolAxis; 2], images: &Spec, pooled: &Spec) -> AxisSpans {
    [0, 1].map(|axis| {
        (0..pooled.shape()[2 + axis]).map(|index| axes[axis].span(index, images.shape()[2 + axis])).collect()
    })
}

/// The windows that hold each element of `images`.
fn covering_windows(windows: &AxisSpans, images: &Spec) -> AxisSpans {
    [0, 1].map(|axis| covering_windows_along(&windows[axis], images.shape()[2 + axis]))
}

/// For each of `len` elements, the windows that hold it. They are always evenly spaced.
fn covering_windows_along(windows: &[WindowSpan], len: usize) -> Vec<WindowSpan> {
    let mut covering = vec![WindowSpan { start: 0, count: 0, step: 1, padded: 0 }; len];
    for (index, window) in windows.iter().enumerate() {
        for span in covering[window.start..].iter_mut().step_by(window.step).take(window.count) {
            match span.count {
                0 => span.start = index,
                1 => span.step = index - span.start,
                _ => {}
            }
            span.count += 1;
        }
    }
    covering
}

impl Kernel for PoolingKernel {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        if self.dtype == DType::F64 {
            doubles::run(&self.loops, &self.kind, inputs, outputs);
            return Ok(());
        }
        match &self.kind {
            PoolingKind::Max => {
                let MaxPoolOutputs { values, indices } = MaxPoolOutputs::of(outputs);
                self.loops.run(rules::Max { x: inputs.get(0) }, values.take(), indices.take());
            }
            PoolingKind::MaxGrad => {
                let MaxPoolGradInputs { gradient, indices } = MaxPoolGradInputs::of(inputs);
                let rule = rules::MaxGrad { gradient: gradient.get(), indices: indices.get() };
                self.loops.run(rule, outputs.take(0), &mut []);
            }
            PoolingKind::Avg([down, across]) => {
                self.loops.run(rules::Avg { x: inputs.get(0), down, across }, outputs.take(0), &mut [])
            }
            PoolingKind::AvgGrad([down, across]) => {
                self.loops.run(rules::AvgGrad { gradient: inputs.get(0), down, across }, outputs.take(0), &mut []);
            }
        }
        Ok(())
    }
}
