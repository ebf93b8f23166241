//! Checks that a graph is well formed. Debug builds do so after every pass.

use super::{Destination, Graph, Operand};
use crate::op::Op;
use crate::{Invalid, ensure};

impl Graph {
    /// Checks the order of the nodes, each one's shape rule, and that every view lies within its value.
    pub fn verify(&self) -> Result<(), Invalid> {
        let mut written = self.table(false);
        let within = |operand: &Operand| {
            let (view, whole) = (&operand.spec, &self[operand.value]);
            view.dtype == whole.dtype && (view.numel() == 0 || operand.offset + view.span() <= whole.span())
        };
        let write = |written: &mut [bool], value: super::ValueId| {
            ensure!(!std::mem::replace(&mut written[value.index()], true), "{value:?} is written twice");
            Ok::<_, Invalid>(())
        };
        let read = |written: &[bool], operand: &Operand| {
            ensure!(written[operand.value.index()], "{operand:?} is read before it is written");
            ensure!(within(operand), "{operand:?} lies outside its value {}", self[operand.value]);
            Ok::<_, Invalid>(())
        };

        self.inputs.iter().try_for_each(|&input| write(&mut written, input))?;
        for node in &self.nodes {
            node.inputs.iter().try_for_each(|input| read(&written, input))?;
            node.op.check(&node.input_specs(), &node.output_specs())?;
            for output in &node.outputs {
                let aliases = matches!(node.op, Op::View(_) | Op::Barrier(_));
                ensure!(within(output) && (aliases || self.covers(output)), "{output:?} does not cover its value");
                write(&mut written, output.value)?;
            }
        }
        for output in &self.outputs {
            read(&written, &output.operand)?;
            if let Destination::Replaces(input) = output.destination {
                let fits = self.inputs.get(input).is_some_and(|&input| self[input] == output.operand.spec);
                ensure!(fits, "{output:?} is not like the input that it replaces");
            }
        }
        Ok(())
    }
}
