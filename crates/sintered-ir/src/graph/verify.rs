//! Checks that a graph is well formed. Debug builds do so after every pass.

use super::{Destination, Graph, Operand, ValueId};
use crate::op::Op;
use crate::{Invalid, ensure};

impl Graph {
    /// Checks the order of the nodes, each one's shape rule, and that every view lies within its value.
    pub fn verify(&self) -> Result<(), Invalid> {
        let mut written = self.table(false);
        for &input in &self.inputs {
            write_once(&mut written, input)?;
        }
        for node in &self.nodes {
            for input in &node.inputs {
                self.verify_read(&written, input)?;
            }
            node.op.check(&node.input_specs(), &node.output_specs())?;
            let only_renames = matches!(node.op, Op::View(_) | Op::Barrier(_));
            for output in &node.outputs {
                self.verify_bounds(output)?;
                ensure!(only_renames || self.covers(output), "{output:?} does not cover its value");
                write_once(&mut written, output.value)?;
            }
        }
        for output in &self.outputs {
            self.verify_read(&written, &output.operand)?;
            if let Destination::Replaces(input) = output.destination {
                let fits = self.inputs.get(input).is_some_and(|&input| self[input] == output.operand.spec);
                ensure!(fits, "{output:?} is not like the input that it replaces");
            }
        }
        Ok(())
    }

    fn verify_read(&self, written: &[bool], operand: &Operand) -> Result<(), Invalid> {
        ensure!(written[operand.value], "{operand:?} is read before it is written");
        self.verify_bounds(operand)
    }

    fn verify_bounds(&self, operand: &Operand) -> Result<(), Invalid> {
        let whole = &self[operand.value];
        let is_inside = operand.numel() == 0 || operand.offset + operand.span() <= whole.span();
        ensure!(operand.spec.dtype == whole.dtype && is_inside, "{operand:?} lies outside its value {whole}");
        Ok(())
    }
}

fn write_once(written: &mut [bool], value: ValueId) -> Result<(), Invalid> {
    ensure!(!written[value], "{value:?} is written twice");
    written[value] = true;
    Ok(())
}
