impl crate::autograd::Rules for sintered_ir::op::Conv {}
impl crate::autograd::Rules for sintered_ir::op::ConvInputGrad {}
impl crate::autograd::Rules for sintered_ir::op::ConvWeightGrad {}
