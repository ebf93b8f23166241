//! `f32` pooling and its gradients, over channels-last images.
//!
//! All four kernels make each pixel of their result from a rectangle of source pixels: a window going forward, and the
//! windows that hold the pixel going back. So each writes its result once, in order, and no two chunks share a sum.

mod rules;
mod sweep;
#[cfg(test)]
mod tests;

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{
    AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad, MaxPoolGradInputs, MaxPoolOutputs, PoolAxis, WindowSpan,
};
use sintered_ir::{Fault, Spec};

use crate::kernel::{Inputs, Kernel, Outputs, Selection, accept, require_elements, require_f32};
use crate::simd::Isa;
use sweep::{Sweep, most_taps};

/// A mean over more elements than this is left to the decomposition, whose sums are pairwise.
const LONGEST_SUM: usize = 1 << 12;

enum Task {
    Max,
    MaxGrad,
    /// With what each window's sum is divided by, as one factor for its row and one for its column.
    Avg([Vec<f32>; 2]),
    /// With the reciprocals of those.
    AvgGrad([Vec<f32>; 2]),
}

struct Pooling {
    sweep: Sweep,
    task: Task,
}

/// A list for each of the two axes of an image.
type Spans = [Vec<WindowSpan>; 2];

pub(crate) fn select_max<'a>(isa: Isa, op: &'a MaxPool, x: &'a Spec, outputs: &'a [Spec]) -> Selection<'a> {
    let pooled = MaxPoolOutputs::of(outputs).values;
    check_output(pooled)?;
    accept(move || prepare(isa, Task::Max, windows(op.axes, x, pooled), x))
}

pub(crate) fn select_max_grad<'a>(isa: Isa, op: &MaxPoolGrad, inputs: &'a [Spec], images: &Spec) -> Selection<'a> {
    let gradient = MaxPoolGradInputs::of(inputs).gradient;
    check_output(images)?;
    let holders = holders(&windows(op.pool.axes, images, gradient), images);
    check_sums(&holders)?;
    accept(move || prepare(isa, Task::MaxGrad, holders, gradient))
}

pub(crate) fn select_avg<'a>(isa: Isa, op: &'a AvgPool, x: &'a Spec, pooled: &Spec) -> Selection<'a> {
    check_output(pooled)?;
    let windows = windows(op.axes, x, pooled);
    check_sums(&windows)?;
    accept(move || prepare(isa, Task::Avg(divisors(op, &windows, |count| count)), windows, x))
}

pub(crate) fn select_avg_grad<'a>(isa: Isa, op: &'a AvgPoolGrad, gradient: &'a Spec, images: &Spec) -> Selection<'a> {
    check_output(images)?;
    let windows = windows(op.pool.axes, images, gradient);
    let holders = holders(&windows, images);
    check_sums(&holders)?;
    accept(move || prepare(isa, Task::AvgGrad(divisors(&op.pool, &windows, f32::recip)), holders, gradient))
}

fn check_output(output: &Spec) -> Result<(), NoKernel> {
    require_f32(output)?;
    require_elements(output)
}

fn check_sums(spans: &Spans) -> Result<(), NoKernel> {
    NoKernel::unless(most_taps(spans) <= LONGEST_SUM, "a sum has more than 4096 terms, which maps add more accurately")
}

fn prepare(isa: Isa, task: Task, spans: Spans, source: &Spec) -> Box<dyn Kernel> {
    Box::new(Pooling { sweep: Sweep::new(isa, spans, source.shape()), task })
}

/// `form` of the number of elements that each window's mean counts.
fn divisors(pool: &AvgPool, windows: &Spans, form: fn(f32) -> f32) -> [Vec<f32>; 2] {
    let divisor = |span: &WindowSpan| form(if pool.count_padding { span.padded } else { span.count } as f32);
    windows.each_ref().map(|windows| windows.iter().map(divisor).collect())
}

/// The elements of `images` that each window covers.
fn windows(axes: [PoolAxis; 2], images: &Spec, pooled: &Spec) -> Spans {
    [0, 1].map(|axis| {
        (0..pooled.shape()[2 + axis]).map(|index| axes[axis].span(index, images.shape()[2 + axis])).collect()
    })
}

/// The windows that hold each element of `images`.
fn holders(windows: &Spans, images: &Spec) -> Spans {
    [0, 1].map(|axis| holders_along(&windows[axis], images.shape()[2 + axis]))
}

/// For each of `len` elements, the windows that hold it. They are always evenly spaced.
fn holders_along(windows: &[WindowSpan], len: usize) -> Vec<WindowSpan> {
    let mut holders = vec![WindowSpan { start: 0, count: 0, step: 1, padded: 0 }; len];
    for (index, window) in windows.iter().enumerate() {
        for holder in holders[window.start..].iter_mut().step_by(window.step).take(window.count) {
            match holder.count {
                0 => holder.start = index,
                1 => holder.step = index - holder.start,
                _ => {}
            }
            holder.count += 1;
        }
    }
    holders
}

impl Kernel for Pooling {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        match &self.task {
            Task::Max => {
                let MaxPoolOutputs { values, indices } = MaxPoolOutputs::of(outputs);
                self.sweep.run(rules::Max { x: inputs.get(0) }, values.take(), indices.take());
            }
            Task::MaxGrad => {
                let MaxPoolGradInputs { gradient, indices } = MaxPoolGradInputs::of(inputs);
                let rule = rules::MaxGrad { gradient: gradient.get(), places: indices.get() };
                self.sweep.run(rule, outputs.take(0), &mut []);
            }
            Task::Avg([down, across]) => {
                self.sweep.run(rules::Avg { x: inputs.get(0), down, across }, outputs.take(0), &mut [])
            }
            Task::AvgGrad([down, across]) => {
                self.sweep.run(rules::AvgGrad { gradient: inputs.get(0), down, across }, outputs.take(0), &mut []);
            }
        }
        Ok(())
    }
}
