//! The negative log-probability of a class, straight from logits. The loss in `sintered` has the options and
//! reductions.

use sintered_ir::op::{
    CrossEntropy, CrossEntropyGrad, CrossEntropyGradInputs, CrossEntropyInputs, CrossEntropyOutputs, Operands,
};

use super::softmax::row_statistics;
use crate::autograd::{BackwardStep, Gradients, RecordedInput, Rules, Saves};
use crate::dispatch::{Outputs, apply_named, try_apply_named};
use crate::formula::formula;
use crate::{DType, Result, Tensor};

impl Tensor {
    /// `-log softmax(line)[class]` for each line of logits along the last axis, as a vector. `classes` holds one
    /// integer for each line. The class `ignore` gives 0.
    #[doc(hidden)]
    pub fn try_class_losses(&self, classes: &Self, ignore: i64) -> Result<Self> {
        let classes = classes.cast(DType::I64).flatten().contiguous();
        let op = CrossEntropy { ignore: Some(ignore) };
        let inputs = CrossEntropyInputs { logits: &self.try_rows()?, classes: &classes };
        Ok(CrossEntropyOutputs::of(try_apply_named("cross_entropy", op, inputs)?).losses)
    }
}

fn is_ignored(loss: &CrossEntropy, classes: &Tensor) -> Tensor {
    loss.ignore.map_or_else(|| classes.ne(classes), |ignore| classes.eq(ignore))
}

impl Rules for CrossEntropy {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        let inputs = Saves::inputs(CrossEntropyInputs { logits: true, classes: true });
        Some(inputs.and_outputs(CrossEntropyOutputs { losses: false, statistics: true }))
    }

    fn differentiable_outputs(&self) -> usize {
        1
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let CrossEntropyInputs { logits, classes } = CrossEntropyInputs::of(step.inputs().map(RecordedInput::tensor));
        let statistics = CrossEntropyOutputs::of(step.outputs()).statistics.tensor();
        let inputs = CrossEntropyGradInputs { gradient: step.g(), logits, classes, statistics };
        let d_logits = apply_named("backward", CrossEntropyGrad { loss: self.clone() }, inputs);
        CrossEntropyInputs { logits: Some(d_logits), classes: None }.in_order().collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let CrossEntropyInputs { logits, classes } = CrossEntropyInputs::of(inputs.iter().copied());
        let classes = classes.unsqueeze(1);
        let ignored = is_ignored(self, &classes);
        let chosen = logits.try_gather(1, &classes.masked_fill(&ignored, 0))?;
        let [largest, sum] = row_statistics(logits);
        let log_sum = sum.log();
        let losses = (&log_sum - (chosen - &largest)).masked_fill(&ignored, 0).squeeze(1);
        Ok(CrossEntropyOutputs { losses, statistics: Tensor::try_cat(&[largest, log_sum], 1)? }.in_order().collect())
    }
}

impl Rules for CrossEntropyGrad {
    /// `∂logits = g · (softmax - one_hot)`. The softmax is found anew, since the saved statistics have no derivative.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let CrossEntropyGradInputs { gradient, logits, classes, .. } =
            CrossEntropyGradInputs::of(inputs.iter().copied());
        let (g, classes) = (gradient.unsqueeze(1), classes.unsqueeze(1));
        let column = Tensor::arange(logits.shape()[1]).try_to(logits.device())?;
        let d_logits = formula!("cross_entropy", |g, p, column, class, ignored| {
            ignored.select(0.0, g * column.eq(class).select(p - 1.0, p))
        });
        d_logits.try_apply_all(&[&g, &logits.softmax(1), &column, &classes, &is_ignored(&self.loss, &classes)])
    }
}
