impl crate::autograd::Rules for sintered_ir::op::ArgReduce {}
impl crate::autograd::Rules for sintered_ir::op::Gather {}
impl crate::autograd::Rules for sintered_ir::op::Scatter {}
