//! Matrix products.

family! { |a|
    "matmul" => a.input().matmul(a.tensor("other")),
    "F.linear" => a.input().linear(a.tensor("weight"), a.optional("bias")),
    "outer" => a.input().outer(a.tensor("vec2")),
    "einsum" => sintered::Tensor::einsum(a.text("equation"), a.list("operands")),
}
