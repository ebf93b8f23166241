//! The negative log-probability of a class, straight from logits. The loss in `sintered` has the options and reductions.

use sintered_ir::op::{CrossEntropy, CrossEntropyGrad};
use smallvec::smallvec;

use super::softmax::row_statistics;
use crate::autograd::{Gradients, Rules, Saves, Step};
use crate::dispatch::{Outputs, apply, try_apply};
use crate::formula::formula;
use crate::{DType, Result, Tensor};

impl Tensor {
    /// `-log softmax(line)[class]` for each line of logits along the last axis, as a vector. `classes` holds one
    /// integer for each line. The class `ignore` gives 0.
    #[doc(hidden)]
    pub fn try_class_losses(&self, classes: &Self, ignore: i64) -> Result<Self> {
        let classes = classes.cast(DType::I64).flatten().contiguous();
        let op = CrossEntropy { ignore: Some(ignore) };
        Ok(try_apply("cross_entropy", op, &[&self.try_rows()?, &classes])?.swap_remove(0))
    }
}

fn is_ignored(loss: &CrossEntropy, classes: &Tensor) -> Tensor {
    loss.ignore.map_or_else(|| classes.ne(classes), |ignore| classes.eq(ignore))
}

impl Rules for CrossEntropy {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING.input(0).input(1).output(1))
    }

    fn differentiable_outputs(&self) -> usize {
        1
    }

    fn vjp(&self, step: Step<'_>) -> Gradients {
        let inputs = [step.g(), step.input(0), step.input(1), step.output(1)];
        smallvec![Some(apply("backward", CrossEntropyGrad { loss: self.clone() }, &inputs)), None]
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let (logits, classes) = (inputs[0], inputs[1].unsqueeze(1));
        let ignored = is_ignored(self, &classes);
        let chosen = logits.try_gather(1, &classes.masked_fill(&ignored, 0))?;
        let [largest, sum] = row_statistics(logits);
        let log_sum = sum.log();
        let losses = (&log_sum - (chosen - &largest)).masked_fill(&ignored, 0);
        Ok(smallvec![losses.squeeze(1), Tensor::try_cat(&[largest, log_sum], 1)?])
    }
}

impl Rules for CrossEntropyGrad {
    /// `∂logits = g · (softmax - one_hot)`. The softmax is found anew, since the saved statistics have no derivative.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let (g, logits, classes) = (inputs[0].unsqueeze(1), inputs[1], inputs[2].unsqueeze(1));
        let column = Tensor::arange(logits.shape()[1]).try_to(logits.device())?;
        let slope = formula!("cross_entropy", |g, p, column, class, ignored| {
            ignored.select(0.0, g * column.eq(class).select(p - 1.0, p))
        });
        slope.try_apply_all(&[&g, &logits.softmax(1), &column, &classes, &is_ignored(&self.loss, &classes)])
    }
}
