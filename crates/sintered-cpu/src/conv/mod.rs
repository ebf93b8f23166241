use crate::simd::Isa;
use sintered_ir::{Spec, op::Op};
pub(crate) fn prepare(_: Isa, _: &Op, _: &[Spec], _: &[Spec]) -> Option<Box<dyn crate::product::Product>> {
    None
}
