//! `f32` pooling and its gradients, over channels-last images.
//!
//! All four kernels make each pixel of their result from a rectangle of source pixels: a window going forward, and the
//! windows that hold the pixel going back. So each writes its result once, in order, and no two chunks share a sum.

mod rules;
mod sweep;
#[cfg(test)]
mod tests;

use sintered_ir::op::{AvgPool, Op, PoolAxis, Reach};
use sintered_ir::{DType, Fault, Spec};

use crate::kernel::{Inputs, Kernel, Outputs};
use crate::simd::Isa;
use sweep::Sweep;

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

pub(crate) fn prepare(isa: Isa, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Option<Box<dyn Kernel>> {
    let (source, result) = (inputs[0].shape(), outputs[0].shape());
    let (axes, forward) = match op {
        _ if inputs[0].dtype != DType::F32 || outputs[0].numel() == 0 => return None,
        Op::MaxPool(op) => (op.axes, true),
        Op::AvgPool(op) => (op.axes, true),
        Op::MaxPoolGrad(op) => (op.pool.axes, false),
        Op::AvgPoolGrad(op) => (op.pool.axes, false),
        _ => return None,
    };
    let (images, pooled) = if forward { (source, result) } else { (result, source) };
    let windows = [0, 1].map(|axis| windows(axes[axis], pooled[2 + axis], images[2 + axis]));
    let divisors = |pool: &AvgPool, form: fn(f32) -> f32| {
        let divisor = |reach: &Reach| form(if pool.count_padding { reach.padded } else { reach.count } as f32);
        windows.each_ref().map(|windows| windows.iter().map(divisor).collect())
    };
    let task = match op {
        Op::MaxPool(_) => Task::Max,
        Op::AvgPool(pool) => Task::Avg(divisors(pool, |count| count)),
        Op::AvgPoolGrad(op) => Task::AvgGrad(divisors(&op.pool, f32::recip)),
        _ => Task::MaxGrad,
    };
    let reaches = if forward { windows } else { [0, 1].map(|axis| holders(&windows[axis], images[2 + axis])) };
    let sweep = Sweep::new(isa, reaches, source);
    (matches!(task, Task::Max) || sweep.most_taps() <= LONGEST_SUM).then(|| Box::new(Pooling { sweep, task }) as _)
}

fn windows(axis: PoolAxis, count: usize, len: usize) -> Vec<Reach> {
    (0..count).map(|index| axis.reach(index, len)).collect()
}

/// For each of `len` elements, the windows that hold it. They are always evenly spaced.
fn holders(windows: &[Reach], len: usize) -> Vec<Reach> {
    let mut holders = vec![Reach { start: 0, count: 0, step: 1, padded: 0 }; len];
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
        let (source, out) = (inputs.get::<f32>(0), outputs.take::<f32>(0));
        match &self.task {
            Task::Max => self.sweep.run(rules::Max { x: source }, out, outputs.take(1)),
            Task::MaxGrad => self.sweep.run(rules::MaxGrad { gradient: source, places: inputs.get(1) }, out, &mut []),
            Task::Avg([down, across]) => self.sweep.run(rules::Avg { x: source, down, across }, out, &mut []),
            Task::AvgGrad([down, across]) => {
                self.sweep.run(rules::AvgGrad { gradient: source, down, across }, out, &mut []);
            }
        }
        Ok(())
    }
}
