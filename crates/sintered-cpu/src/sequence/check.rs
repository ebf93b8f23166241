//! Finds the first value that breaks a rule.

use sintered_ir::{Fault, Number, Spec};

use crate::kernel::{Inputs, Kernel, Outputs};

pub(super) struct Checking {
    pub rule: &'static str,
    pub x: Spec,
}

impl Kernel for Checking {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let holds = inputs.get::<u8>(0);
        outputs.take::<u8>(0)[0] = 1;
        if !holds.contains(&0) {
            return Ok(());
        }
        let (offset, _) = self.x.offsets().zip(holds).find(|&(_, &holds)| holds == 0).expect("one was just seen");
        let value = Number::read(self.x.dtype, &inputs.get::<u8>(1)[offset * self.x.dtype.size()..]);
        Err(Fault::Value { rule: self.rule, value })
    }
}
