//! Softmax and its logarithm.

use sintered_ir::AxisSet;
use sintered_ir::op::{Fold, Reduction, Softmax, SoftmaxGrad, SoftmaxGradInputs};
use smallvec::smallvec;

use super::map::into_array;
use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, apply_named, try_apply};
use crate::error::{InOp, OrPanic};
use crate::formula::formula;
use crate::sorting;
use crate::tensor::axis_index;
use crate::{Integer, Keep, Result, Tensor};

impl Tensor {
    /// `exp(x) / sum(exp(x))` along `axis`, without overflow.
    ///
    /// An element of -∞ gives 0. As in PyTorch, a line of nothing else gives NaN.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let logits = Tensor::new([1000.0, 1000.0, f32::NEG_INFINITY]);
    /// assert_eq!(logits.softmax(-1).to_vec::<f32>(), [0.5, 0.5, 0.0]);
    /// ```
    #[track_caller]
    pub fn softmax(&self, axis: impl Integer) -> Self {
        self.try_softmax(axis.wide(), Softmax { log: false }).in_op("softmax").or_panic()
    }

    /// The logarithm of [`softmax`](Self::softmax), which stays accurate where that is too small to hold.
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Integer) -> Self {
        self.try_softmax(axis.wide(), Softmax { log: true }).in_op("log_softmax").or_panic()
    }

    fn try_softmax(&self, axis: i64, op: Softmax) -> Result<Self> {
        let axis = axis_index("softmax", axis, self.shape())?;
        // The other axes keep their order in memory, so nothing is copied if `axis` is the innermost there.
        let mut order = self.preferred_order();
        let inner: usize =
            order.iter().skip_while(|&&other| other != axis).skip(1).map(|&at| self.shape()[at]).product();
        let width = self.shape().get(axis).copied().unwrap_or(1);
        // Short lines that are not innermost stay where they are, and a CPU's vectors run across them.
        let stays = inner >= 16 && (1..64).contains(&width) && self.device().is_cpu() && !crate::trace::is_verbatim();
        if !stays {
            sorting::sort_by_key(&mut order, |&other| other == axis);
        }
        let moved = if order.is_sorted() { self.clone() } else { self.permute(&order[..]) };
        let lines = if stays {
            moved.try_reshape([self.numel() / (width * inner), width, inner])?.contiguous()
        } else {
            moved.try_rows()?
        };
        let y = try_apply("softmax", op, &[&lines])?[0].try_reshape(moved.shape())?;
        let back = sintered_ir::inverse(&order);
        Ok(if order.is_sorted() { y } else { y.permute(&back[..]) })
    }

    /// A contiguous matrix with a row for each line along the last axis.
    pub(super) fn try_rows(&self) -> Result<Self> {
        let (&width, leading) = self.shape().split_last().unwrap_or((&1, &[]));
        self.try_reshape([leading.iter().product(), width])?.try_ordered(&[0, 1])
    }
}

/// The maximum of each row, as a column through which no gradient flows.
fn row_maxima(x: &Tensor) -> Tensor {
    if x.shape()[1] == 0 { x.detach().sum_axis(Keep(1)) } else { x.detach().max_axis(Keep(1)) }
}

fn row_sum() -> Option<Fold> {
    Some(Fold { reduction: Reduction::Sum, axes: AxisSet::from_iter([1]) })
}

/// The [`row_maxima`], and the sum of `exp(x - maximum)`. Both are columns.
pub(super) fn row_statistics(x: &Tensor) -> [Tensor; 2] {
    let largest = row_maxima(x);
    let sum = formula!("softmax", |x, largest| (x - largest).exp()).try_fold(&[x, &largest], &[row_sum()]);
    [largest, sum.or_panic().swap_remove(0)]
}

impl Rules for Softmax {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING.output(0))
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let op = SoftmaxGrad { softmax: self.clone() };
        let inputs = SoftmaxGradInputs { gradient: &step.g().contiguous(), y: step.output(0) };
        smallvec![Some(apply_named("backward", op, inputs))]
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let x = inputs[0];
        if self.log {
            let [largest, sum] = row_statistics(x);
            formula!("log_softmax", |x, largest, log_sum| x - largest - log_sum).try_apply_all(&[
                x,
                &largest,
                &sum.log(),
            ])
        } else {
            let terms = formula!("softmax", |x, largest| => [(x - largest).exp(); 2]);
            let [terms, sum] = into_array(terms.try_fold(&[x, &row_maxima(x)], &[None, row_sum()])?);
            formula!("softmax", |term, scale| term * scale).try_apply_all(&[&terms, &sum.reciprocal()])
        }
    }
}

impl Rules for SoftmaxGrad {
    /// `∂x = y · (g - Σ g·y)`, and for the logarithm `∂x = g - eʸ · Σ g`.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let SoftmaxGradInputs { gradient: g, y } = SoftmaxGradInputs::of(inputs.iter().copied());
        if self.softmax.log {
            formula!("log_softmax", |g, y, sum| g - y.exp() * sum).try_apply_all(&[g, y, &g.sum_axis(Keep(1))])
        } else {
            formula!("softmax", |g, y, dot| y * (g - dot)).try_apply_all(&[g, y, &(g * y).sum_axis(Keep(1))])
        }
    }
}
