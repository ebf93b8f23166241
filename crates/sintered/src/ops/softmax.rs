impl crate::autograd::Rules for sintered_ir::op::Softmax {}
impl crate::autograd::Rules for sintered_ir::op::SoftmaxGrad {}
