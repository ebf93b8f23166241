impl crate::autograd::Rules for sintered_ir::op::MaxPool {}
impl crate::autograd::Rules for sintered_ir::op::MaxPoolGrad {}
impl crate::autograd::Rules for sintered_ir::op::AvgPool {}
impl crate::autograd::Rules for sintered_ir::op::AvgPoolGrad {}
