//! Kernels that go through elements in order: running sums, sorting, and checks of values.

mod check;
mod scan;
mod sort;
#[cfg(test)]
mod tests;

use sintered_ir::Spec;
use sintered_ir::op::Op;

use crate::kernel::Kernel;

pub(crate) fn prepare(op: &Op, inputs: &[Spec]) -> Option<Box<dyn Kernel>> {
    match op {
        Op::Scan(op) => scan::prepare(op, &inputs[0]),
        Op::ArgSort(op) => sort::prepare(op, &inputs[0]),
        Op::Check(op) => Some(Box::new(check::Checking { rule: op.rule, x: inputs[1].clone() })),
        _ => None,
    }
}
