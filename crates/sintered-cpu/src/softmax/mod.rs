//! `f32` softmax and cross-entropy with their gradients. A chunk is a run of rows, and a row is finished while it is in
//! cache, so memory is read once. Threads share the [`long_rows`] of a small batch, and [`short_rows`] share
//! vectors. [`doubles`] has softmax for `f64`.

mod doubles;
mod long_rows;
mod row;
mod short_rows;
#[cfg(test)]
mod tests;

use doubles::DoubleSoftmax;
use long_rows::LongRows;
use short_rows::Square;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{
    CrossEntropy, CrossEntropyGrad, CrossEntropyGradInputs, CrossEntropyInputs, CrossEntropyOutputs, Softmax,
    SoftmaxGrad, SoftmaxGradInputs,
};
use sintered_ir::{DType, Fault, Spec};

use crate::kernel::{Input, Inputs, Kernel, Outputs, Selection, accept, require_f32};
use crate::partition::{for_each_slice, for_each_slice_pair};
use crate::simd::{Isa, Simd};

/// What one element costs, in multiply-adds.
const ELEMENT_COST: f64 = 25.0;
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
    work: f64,
    long_rows: Option<LongRows>,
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
    NoKernel::unless(matrix.rank() == 2, "the CPU kernel takes only rows, since maps are as fast for other axes")?;
    let (rows, width) = (matrix.shape()[0], matrix.shape()[1]);
    let work = ELEMENT_COST * (rows * (width + ROW_COST)) as f64;
    // Maps take several short rows at once.
    if let SoftmaxKind::Softmax { log } | SoftmaxKind::SoftmaxGrad { log } = kind
        && matrix.dtype == DType::F64
        && width >= ROW_COST
    {
        let is_gradient = matches!(kind, SoftmaxKind::SoftmaxGrad { .. });
        return accept(move || Box::new(DoubleSoftmax { isa, log, is_gradient, width, work: 3.0 * work }));
    }
    require_f32(matrix)?;
    accept(move || Box::new(SoftmaxKernel { isa, kind, width, work, long_rows: LongRows::new(isa, rows, width) }))
}

impl SoftmaxKernel {
    /// Calls `fill`, which must be `#[inline(always)]`, with the index of each row of `out` and that row.
    fn fill<S: Simd>(&self, s: S, out: &mut [f32], fill: impl Fn(usize, &mut [f32]) + Sync) {
        for_each_slice(out, self.width, self.work, &|first, out| {
            s.enter(
                #[inline(always)]
                || {
                    for (at, out) in out.chunks_exact_mut(self.width).enumerate() {
                        fill(first + at, out);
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
        if self.width <= S::LANES {
            return for_each_slice(out, S::LANES * self.width, self.work, &|first, out| {
                s.enter(
                    #[inline(always)]
                    || {
                        for (out, square) in out.chunks_mut(S::LANES * self.width).zip(first..) {
                            Square::load(s, &x[square * S::LANES * self.width..], self.width).softmax(log, out);
                        }
                    },
                );
            });
        }
        self.fill(
            s,
            out,
            #[inline(always)]
            |at, out| {
                let x = self.row(x, at);
                if log { row::shift(s, x, row::statistics(s, x), out) } else { row::softmax(s, x, out) }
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
                let rows = [self.row(gradient, at), self.row(y, at)];
                row::gradient(s, log, rows, row::gradient_sum(s, log, rows), out);
            },
        );
    }

    fn loss<S: Simd>(&self, s: S, ignore: Option<i64>, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) {
        let (inputs, outputs) = (CrossEntropyInputs::of(inputs), CrossEntropyOutputs::of(outputs));
        let (logits, classes) = (inputs.logits.get(), inputs.classes.get::<i64>());
        let (losses, statistics) = (outputs.losses.take::<f32>(), outputs.statistics.take::<[f32; 2]>());
        for_each_slice_pair((losses, 1), (statistics, 1), self.work, &|first, losses, statistics| {
            s.enter(
                #[inline(always)]
                || {
                    let has_short_rows = self.width <= S::LANES;
                    if has_short_rows {
                        for (statistics, at) in statistics.chunks_mut(S::LANES).zip((first..).step_by(S::LANES)) {
                            let mut square = Square::load(s, &logits[at * self.width..], self.width);
                            let (largest, log_sum) = (s.lanes(square.subtract_largest()), s.lanes(square.log_sum()));
                            for (row, statistics) in statistics.iter_mut().enumerate() {
                                *statistics = [largest[row], log_sum[row]];
                            }
                        }
                    }
                    for ((loss, statistics), at) in losses.iter_mut().zip(statistics).zip(first..) {
                        if !has_short_rows {
                            *statistics = row::statistics(s, self.row(logits, at));
                        }
                        *loss = row::loss(self.row(logits, at), *statistics, classes[at], ignore);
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
                let class = (Some(classes[at]) != ignore).then_some(classes[at] as usize);
                let logits = logits.map(|logits| self.row(logits, at));
                row::loss_grad(s, logits, statistics[at], class, gradient[at * stride], out);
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
        if let Some(long_rows) = &self.long_rows {
            return long_rows.run(self.kind, inputs, outputs);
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
