//! Finds the first value that breaks a rule.

use sintered_ir::op::{Check, CheckInputs};
use sintered_ir::{Fault, Number, Spec};

use crate::kernel::{Inputs, Kernel, Outputs};

struct CheckKernel {
    rule: &'static str,
    x: Spec,
}

pub(crate) fn prepare(op: &Check, inputs: &[Spec]) -> Box<dyn Kernel> {
    Box::new(CheckKernel { rule: op.rule, x: CheckInputs::of(inputs).x.clone() })
}

impl Kernel for CheckKernel {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let CheckInputs { holds, x } = CheckInputs::of(inputs);
        let holds = holds.get::<u8>();
        outputs.take::<u8>(0)[0] = 1;
        if !holds.contains(&0) {
            return Ok(());
        }
        let (offset, _) = self.x.offsets().zip(holds).find(|&(_, &holds)| holds == 0).expect("one was just seen");
        let value = Number::read(self.x.dtype, &x.get::<u8>()[offset * self.x.dtype.size()..]);
        Err(Fault::Value { rule: self.rule, value })
    }
}
