//! Running sums and products.

use sintered_ir::op::{Op, ProductScan, ProductScanGrad, ProductScanGradInputs, Scan};
use smallvec::smallvec;

use super::reduce::counting;
use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, apply, apply_named};
use crate::error::OrPanic;
use crate::tensor::axis_index;
use crate::{Integer, Result, Tensor};

impl Tensor {
    /// At each place of `axis`, the sum of the elements up to and including it. Integers and `bool`s give `i64`.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([1i64, 2, 3]).cumsum(0).to_vec::<i64>(), [1, 3, 6]);
    /// ```
    #[track_caller]
    pub fn cumsum(&self, axis: impl Integer) -> Self {
        self.scan("cumsum", axis.wide(), |axis| Scan { axis, reverse: false }.into())
    }

    /// As [`cumsum`](Self::cumsum), with products.
    #[track_caller]
    pub fn cumprod(&self, axis: impl Integer) -> Self {
        self.scan("cumprod", axis.wide(), |axis| ProductScan { axis }.into())
    }

    /// A scan takes a contiguous tensor, so it runs on the axes in the order that they have in memory.
    #[track_caller]
    fn scan(&self, name: &str, axis: i64, op: fn(usize) -> Op) -> Self {
        let axis = axis_index(name, axis, self.shape()).or_panic();
        let x = self.cast(counting(self.dtype())).with_an_axis();
        let order = x.preferred_order();
        if x.is_contiguous() || order.is_sorted() {
            return apply(name, op(axis), &[&x.contiguous()]).reshape(self.shape());
        }
        let places = sintered_ir::inverse(&order);
        apply(name, op(places[axis]), &[&x.permute(&order[..]).contiguous()]).permute(&places[..])
    }

    /// A scan in `log₂ len` passes of ordinary ops, which divides by nothing and so can be differentiated at zeros.
    /// `combine` gets the elements without the last `gap`, those without the first `gap`, and `gap`.
    pub(super) fn doubling_scan(&self, axis: usize, combine: impl Fn(Self, Self, usize) -> Self) -> Self {
        let len = self.shape()[axis];
        doubling_gaps(len).fold(self.clone(), |x, gap| {
            let combined = combine(x.narrow(axis, 0, len - gap), x.narrow(axis, gap, len - gap), gap);
            Self::cat(&[x.narrow(axis, 0, gap), combined], axis)
        })
    }
}

/// The powers of two below `len` (Hillis and Steele, 1986, "Data Parallel Algorithms").
fn doubling_gaps(len: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1), |gap| Some(gap * 2)).take_while(move |&gap| gap < len)
}

impl Rules for Scan {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING)
    }

    /// The running sum from the other end.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        smallvec![Some(apply("backward", Self { reverse: !self.reverse, ..*self }, &[&step.g().contiguous()]))]
    }
}

impl Rules for ProductScan {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING.input(0).output(0))
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let inputs = ProductScanGradInputs { gradient: &step.g().contiguous(), x: step.input(0), y: step.output(0) };
        smallvec![Some(apply_named("backward", ProductScanGrad { axis: self.axis }, inputs))]
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        Ok(smallvec![inputs[0].doubling_scan(self.axis, |earlier, later, _| earlier * later)])
    }
}

impl Rules for ProductScanGrad {
    /// The gradient of `x[i]` is `y[i - 1] · s[i]`, where `s[i] = g[i] + x[i + 1] · s[i + 1]`.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let ProductScanGradInputs { gradient, x, y } = ProductScanGradInputs::of(inputs.iter().copied());
        let (axis, len) = (self.axis, x.size(self.axis));
        if len <= 1 {
            return Ok(smallvec![gradient.clone()]);
        }
        // Before each round, `sums[i]` has the first `gap` terms of `s[i]`, and `factors[i]` is `x[i + 1] · .. · x[i + gap]`.
        let (mut sums, mut factors) = (gradient.clone(), x.narrow(axis, 1, len - 1));
        for gap in doubling_gaps(len) {
            let longer = sums.narrow(axis, 0, len - gap) + &factors * sums.narrow(axis, gap, len - gap);
            sums = Tensor::try_cat(&[longer, sums.narrow(axis, len - gap, gap)], axis)?;
            if 2 * gap < len {
                factors = factors.narrow(axis, 0, len - 2 * gap) * factors.narrow(axis, gap, len - 2 * gap);
            }
        }
        let later = y.narrow(axis, 0, len - 1) * sums.narrow(axis, 1, len - 1);
        Ok(smallvec![Tensor::try_cat(&[sums.narrow(axis, 0, 1), later], axis)?])
    }
}
