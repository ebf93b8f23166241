//! `f32` softmax and cross-entropy with their gradients. A chunk is a run of rows, and a row is finished while it is in
//! cache, so memory is read once.

mod row;
#[cfg(test)]
mod tests;

use sintered_ir::op::{
    CrossEntropy, CrossEntropyGrad, CrossEntropyGradInputs, CrossEntropyInputs, CrossEntropyOutputs, Softmax,
    SoftmaxGrad, SoftmaxGradInputs,
};
use sintered_ir::{Fault, Spec};

use crate::kernel::{Input, Inputs, Kernel, Outputs, Selection, accept, require_f32};
use crate::pool::{for_each_chunk, for_each_chunk_pair};
use crate::simd::{Isa, Simd};

/// Elements in one chunk: some 10 µs of work.
const CHUNK: usize = 1 << 14;
/// The fixed cost of a row, in elements.
const ROW_COST: usize = 32;

#[derive(Clone, Copy)]
enum SoftmaxKind {
    Softmax { log: bool },
    SoftmaxGrad { log: bool },
    Loss { ignore: Option<i64> },
    LossGrad { ignore: Option<i64>, gradient_stride: usize },
}

struct SoftmaxKernel {
    isa: Isa,
    kind: SoftmaxKind,
    width: usize,
    per_chunk: usize,
}

pub(crate) fn select_softmax<'a>(isa: Isa, op: &Softmax, x: &Spec) -> Selection<'a> {
    select(isa, SoftmaxKind::Softmax { log: op.log }, x)
}

pub(crate) fn select_softmax_grad<'a>(isa: Isa, op: &SoftmaxGrad, inputs: &[Spec]) -> Selection<'a> {
    select(isa, SoftmaxKind::SoftmaxGrad { log: op.softmax.log }, SoftmaxGradInputs::of(inputs).y)
}

pub(crate) fn select_cross_entropy<'a>(isa: Isa, op: &CrossEntropy, inputs: &[Spec]) -> Selection<'a> {
    select(isa, SoftmaxKind::Loss { ignore: op.ignore }, CrossEntropyInputs::of(inputs).logits)
}

pub(crate) fn select_cross_entropy_grad<'a>(isa: Isa, op: &CrossEntropyGrad, inputs: &[Spec]) -> Selection<'a> {
    let CrossEntropyGradInputs { gradient, logits, .. } = CrossEntropyGradInputs::of(inputs);
    select(isa, SoftmaxKind::LossGrad { ignore: op.loss.ignore, gradient_stride: gradient.strides()[0] }, logits)
}

fn select<'a>(isa: Isa, kind: SoftmaxKind, matrix: &Spec) -> Selection<'a> {
    require_f32(matrix)?;
    let width = matrix.shape()[1];
    accept(move || Box::new(SoftmaxKernel { isa, kind, width, per_chunk: CHUNK.div_ceil(width + ROW_COST) }))
}

impl SoftmaxKernel {
    /// Calls `fill`, which must be `#[inline(always)]`, with the index of each row of `out` and that row.
    fn fill<S: Simd>(&self, s: S, out: &mut [f32], fill: impl Fn(usize, &mut [f32]) + Sync) {
        for_each_chunk(out, self.per_chunk * self.width, |chunk, out| {
            s.enter(
                #[inline(always)]
                || {
                    for (at, out) in out.chunks_exact_mut(self.width).enumerate() {
                        fill(chunk * self.per_chunk + at, out);
                    }
                },
            );
        });
    }

    #[inline(always)]
    fn row<'a>(&self, matrix: &'a [f32], index: usize) -> &'a [f32] {
        &matrix[index * self.width..][..self.width]
    }

    fn softmax<S: Simd>(&self, s: S, log: bool, x: &[f32], out: &mut [f32]) {
        self.fill(
            s,
            out,
            #[inline(always)]
            |at, out| {
                if log { row::log_softmax(s, self.row(x, at), out) } else { row::softmax(s, self.row(x, at), out) }
            },
        );
    }

    fn softmax_grad<S: Simd>(&self, s: S, log: bool, inputs: Inputs<'_>, out: &mut [f32]) {
        let SoftmaxGradInputs { gradient, y } = SoftmaxGradInputs::of(inputs.into_iter().map(Input::get::<f32>));
        self.fill(
            s,
            out,
            #[inline(always)]
            |at, out| {
                let (gradient, y) = (self.row(gradient, at), self.row(y, at));
                if log { row::log_softmax_grad(s, gradient, y, out) } else { row::softmax_grad(s, gradient, y, out) }
            },
        );
    }

    fn loss<S: Simd>(&self, s: S, ignore: Option<i64>, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) {
        let (inputs, outputs) = (CrossEntropyInputs::of(inputs), CrossEntropyOutputs::of(outputs));
        let (logits, classes) = (inputs.logits.get(), inputs.classes.get::<i64>());
        let (losses, statistics) = (outputs.losses.take::<f32>(), outputs.statistics.take::<[f32; 2]>());
        for_each_chunk_pair((losses, self.per_chunk), (statistics, self.per_chunk), |chunk, losses, statistics| {
            s.enter(
                #[inline(always)]
                || {
                    for ((loss, statistics), at) in losses.iter_mut().zip(statistics).zip(chunk * self.per_chunk..) {
                        let (x, class) = (self.row(logits, at), classes[at]);
                        let [largest, log_sum] = row::statistics(s, x);
                        *statistics = [largest, log_sum];
                        *loss = if Some(class) == ignore { 0.0 } else { log_sum - (x[class as usize] - largest) };
                    }
                },
            );
        });
    }

    fn loss_grad<S: Simd>(&self, s: S, ignore: Option<i64>, stride: usize, inputs: Inputs<'_>, out: &mut [f32]) {
        let inputs = CrossEntropyGradInputs::of(inputs);
        let (gradient, logits) = (inputs.gradient.get::<f32>(), inputs.logits.unless_overwritten());
        let (classes, statistics) = (inputs.classes.get::<i64>(), inputs.statistics.get::<[f32; 2]>());
        self.fill(
            s,
            out,
            #[inline(always)]
            |at, out| {
                if Some(classes[at]) == ignore {
                    return out.fill(0.0);
                }
                row::scaled_softmax(
                    s,
                    logits.map(|logits| self.row(logits, at)),
                    statistics[at],
                    gradient[at * stride],
                    out,
                );
                if let Some(chosen) = out.get_mut(classes[at] as usize) {
                    *chosen -= gradient[at * stride];
                }
            },
        );
    }
}

impl Kernel for SoftmaxKernel {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        if let SoftmaxKind::Loss { ignore } = self.kind {
            let outside = |&&class: &&i64| class as u64 >= self.width as u64 && Some(class) != ignore;
            if let Some(&value) = CrossEntropyInputs::of(inputs).classes.get::<i64>().iter().find(outside) {
                return Err(Fault::Index { value, limit: self.width });
            }
        }
        with_simd!(self.isa, |s| match self.kind {
            SoftmaxKind::Softmax { log } => self.softmax(s, log, inputs.get(0), outputs.take(0)),
            SoftmaxKind::SoftmaxGrad { log } => self.softmax_grad(s, log, inputs, outputs.take(0)),
            SoftmaxKind::Loss { ignore } => self.loss(s, ignore, inputs, outputs),
            SoftmaxKind::LossGrad { ignore, gradient_stride } => {
                self.loss_grad(s, ignore, gradient_stride, inputs, outputs.take(0));
            }
        });
        Ok(())
    }
}
