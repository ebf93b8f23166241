//! Running sums and products.

use sintered_ir::op::Scan;
use smallvec::smallvec;

use super::reduce::counting;
use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::apply;
use crate::error::OrPanic;
use crate::tensor::axis_index;
use crate::{Integer, Tensor};

impl Tensor {
    /// At each place of `axis`, the sum of the elements up to and including it. Integers and `bool`s give `i64`.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([1i64, 2, 3]).cumsum(0).to_vec::<i64>(), [1, 3, 6]);
    /// ```
    #[track_caller]
    pub fn cumsum(&self, axis: impl Integer) -> Self {
        let axis = axis_index("cumsum", axis, self.shape()).or_panic();
        let x = self.cast(counting(self.dtype())).with_an_axis().contiguous();
        apply("cumsum", Scan { axis, reverse: false }, &[&x]).reshape(self.shape())
    }

    /// As [`cumsum`](Self::cumsum), with products.
    #[track_caller]
    pub fn cumprod(&self, axis: impl Integer) -> Self {
        let axis = axis_index("cumprod", axis, self.shape()).or_panic();
        let x = self.cast(counting(self.dtype())).with_an_axis();
        x.doubling_scan(axis, |earlier, later, _| earlier * later).reshape(self.shape())
    }

    /// A scan in `log₂ len` passes of ordinary ops, which divides by nothing and so can be differentiated at zeros.
    /// `combine` gets the elements without the last `gap`, those without the first `gap`, and `gap`.
    pub(super) fn doubling_scan(&self, axis: usize, combine: impl Fn(Self, Self, usize) -> Self) -> Self {
        let len = self.shape()[axis];
        let gaps = std::iter::successors(Some(1), |gap| Some(gap * 2)).take_while(|&gap| gap < len);
        gaps.fold(self.clone(), |x, gap| {
            let combined = combine(x.narrow(axis, 0, len - gap), x.narrow(axis, gap, len - gap), gap);
            Self::cat(&[x.narrow(axis, 0, gap), combined], axis)
        })
    }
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
