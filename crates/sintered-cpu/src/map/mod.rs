use crate::simd::Isa;
use sintered_ir::{Spec, op::Op};
pub(crate) fn prepare(_: Isa, _: &sintered_ir::op::Map, _: &[Spec], _: &[Spec]) -> Box<dyn crate::kernel::Kernel> {
    unreachable!()
}
