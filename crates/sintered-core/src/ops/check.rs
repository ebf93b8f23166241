//! Rules about the values in a tensor. A kernel checks them, so they hold in compiled functions too.

use sintered_ir::op::Check;

use crate::autograd::Rules;
use crate::dispatch::try_apply;
use crate::formula::formula;
use crate::{Result, Tensor};

impl Rules for Check {}

impl Tensor {
    /// Fails with `rule` and the first element in memory at which the `bool` tensor `holds`, of this shape, is false.
    #[doc(hidden)]
    pub fn check_values(&self, op: &str, holds: &Self, rule: &'static str) -> Result<()> {
        let order = holds.preferred_order();
        let in_order = |x: &Self| if order.is_sorted() { x.detach() } else { x.detach().permute(&order[..]) };
        try_apply(op, Check { rule }, &[&in_order(holds).contiguous(), &in_order(self)]).map(drop)
    }

    /// Fails unless every element is from 0 to 1.
    #[doc(hidden)]
    pub fn check_probabilities(&self, op: &str) -> Result<()> {
        let holds = formula!("check", |p| p.ge(0.0) & p.le(1.0)).apply(&[self]);
        self.check_values(op, &holds, "probabilities must be from 0 to 1")
    }
}
