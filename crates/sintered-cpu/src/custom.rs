//! Runs a user's kernel.

use sintered_ir::op::Custom;
use sintered_ir::{Fault, Spec};
use smallvec::SmallVec;

use crate::kernel::{Inputs, Kernel, Outputs};

pub(crate) struct CustomCall {
    pub op: Custom,
    pub inputs: Vec<Spec>,
    pub outputs: Vec<Spec>,
}

impl Kernel for CustomCall {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let inputs: SmallVec<[_; 8]> =
            self.inputs.iter().zip(0..).map(|(spec, index)| (spec, inputs.get(index))).collect();
        outputs.0.iter_mut().for_each(|output| output.fill(0));
        let mut outputs: SmallVec<[_; 8]> =
            self.outputs.iter().zip(outputs.0.iter_mut().map(|output| &mut **output)).collect();
        self.op.0.run_on_host(&inputs, &mut outputs)
    }
}
