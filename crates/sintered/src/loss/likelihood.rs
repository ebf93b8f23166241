//! Losses on log-probabilities.

use sintered_core::internal::{formula, require};
use sintered_ir::op::{self, Fold};
use sintered_ir::{AxisSet, Kind};

use super::Reduction;
use super::builder::{OP, loss, require_comparable, require_floats};
use crate::{DType, Operand, Result, Tensor};

loss! {
    /// `-input[class]`: [`cross_entropy`](crate::cross_entropy) with integer classes, for an input that has been
    /// through `log_softmax` already.
    fn nll_loss(input, classes);
    struct NllLoss {
        /// The class whose samples have no loss and no gradient, and do not count in the mean.
        ignore_index: i64 = -100;
        [
            /// A weight for each class. The mean divides by the sum of the samples' weights.
            weight
        ]
    }
}

impl NllLoss {
    fn compute(&self, input: &Tensor, classes: &Tensor) -> Result<Tensor> {
        require_floats(&[input, self.weight.as_ref().unwrap_or(input)])?;
        let (shape, axis) = (input.shape(), usize::from(input.rank() > 1));
        let fits = !shape.is_empty() && classes.shape() == [&shape[..axis], &shape[axis + 1..]].concat();
        require!(classes.dtype().is_integer(), OP, "the classes must be integers, not {}", classes.dtype());
        require!(
            fits,
            OP,
            "{classes:?} is not a class for each sample of {shape:?}; it must lack only the axis of classes"
        );
        let (classes, wide) = (classes.cast(DType::I64), Kind::of(input.dtype()).dtype());
        let choose = formula!(OP, |class, ignored| => [class.ne(ignored), class * class.ne(ignored).cast(DType::I64)]);
        let [kept, classes] = &choose.try_apply_all(&[&classes, &self.ignore_index])?[..] else { unreachable!() };
        let picked = input.try_gather(axis, &classes.unsqueeze(axis))?.squeeze(axis).cast(wide);
        let factors = match &self.weight {
            Some(weight) => {
                let count = shape[axis];
                require!(weight.shape() == [count], OP, "there are {count} classes, but the weight is {weight:?}");
                weight.try_index_select(0, &classes.flatten())?.reshape(classes.shape()).cast(wide)
            }
            None => picked.new_ones(()),
        };
        let terms = formula!(OP, |kept, picked, factor| => {
            [kept.select(-picked * factor, 0.0), kept.select(factor, 0.0)]
        });
        let operands: [&dyn Operand; 3] = [kept, &picked, &factors];
        let loss = if self.reduction == Reduction::Mean {
            let sum = Some(Fold { reduction: op::Reduction::Sum, axes: AxisSet::all(kept.rank()) });
            let sums = terms.try_fold(&operands, &[sum, sum])?;
            (&sums[0] / &sums[1]).reshape(())
        } else {
            self.reduction.reduce(terms.apply(&operands))
        };
        Ok(loss.cast(input.dtype()))
    }
}

loss! {
    /// `target · (log target - input)`, for log-probabilities `input` and probabilities `target`. A target of 0 adds
    /// nothing. For the mean Kullback–Leibler divergence of the samples, choose [`Reduction::BatchMean`].
    fn kl_div(input, target);
    struct KlDivLoss {
        /// Whether the target holds log-probabilities too.
        log_target: bool = false;
    }
}

impl KlDivLoss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        require_comparable(input, target)?;
        let term = match self.log_target {
            true => formula!(OP, |x, y| y.exp() * (y - x)),
            false => formula!(OP, |x, y| y.eq(0.0).select(0.0, y * y.log()) - y * x),
        };
        self.reduction.reduce_formula(term, &[input, target], &[])
    }
}
