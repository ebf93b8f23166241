impl crate::autograd::Rules for sintered_ir::op::CrossEntropy {}
impl crate::autograd::Rules for sintered_ir::op::CrossEntropyGrad {}
