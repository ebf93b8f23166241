use crate::simd::Isa;
use sintered_ir::{Spec, op::Op};
pub(crate) fn concat(_: Isa, _: &sintered_ir::op::Concat, _: &[Spec], _: &[Spec]) -> Box<dyn crate::kernel::Kernel> {
    unreachable!()
}
pub(crate) fn pad(_: Isa, _: &sintered_ir::op::Pad, _: &[Spec], _: &[Spec]) -> Box<dyn crate::kernel::Kernel> {
    unreachable!()
}
