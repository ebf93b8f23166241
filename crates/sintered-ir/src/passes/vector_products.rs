//! Turns a matmul with an axis of size 1 into a map. Such a product is limited by memory and not by arithmetic, so what
//! counts is that it can then be fused with the maps around it.
//!
//! ```text
//! y = matmul(a: [m, 1], b: [1, n])       =>       y = map { a * b }
//!
//! h = map(x)                             =>       h = map(x)
//! y = matmul(h: [m, k], v: [k, 1])                y = map { sum(h * vᵀ) along each row }
//! ```
//!
//! A matrix-vector product is lowered only if a map writes the matrix. The terms of a sum may be grouped differently,
//! and a zero may change its sign.

use super::rewriter::{Rewriter, rewrite};
use crate::expr::{Binary, Expr};
use crate::graph::{Graph, Node, Operand};
use crate::op::{Fold, Map, Op, Precision, ProductInputs, Reduction};
use crate::pipeline::Costs;
use crate::{AxisSet, DType};

pub(super) fn lower_vector_products(graph: Graph, costs: &Costs) -> Graph {
    rewrite(graph, &mut |rewriter, node| {
        let Some((product, factors)) = as_map(rewriter, &node, costs) else { return rewriter.keep(node) };
        let lowered = match ProductInputs::of(&node.inputs).bias {
            None => Node::new(product, factors, node.outputs),
            Some(bias) => {
                let unbiased = rewriter.push(product.into(), factors, &node.outputs[0].spec);
                let sum = Map::new(Expr::binary(Binary::Add, DType::F32));
                Node::new(sum, vec![unbiased, bias.clone()], node.outputs)
            }
        };
        rewriter.keep(lowered);
    })
}

/// The map that computes the product of `node` without its bias, and the inputs of that map.
fn as_map(rewriter: &Rewriter, node: &Node, costs: &Costs) -> Option<(Map, Vec<Operand>)> {
    let (Op::Matmul(matmul), [a, b, ..]) = (&node.op, &node.inputs[..]) else { return None };
    let (&[m, k], &[_, n]) = (a.spec.shape(), b.spec.shape()) else { return None };
    let is_f32 = matmul.precision == Precision::of(DType::F32) && a.spec.dtype == DType::F32;
    if !is_f32 || m * k * n < costs.min_lowered_product_elements {
        return None;
    }
    let comes_from_map =
        |matrix: &Operand| matches!(rewriter.producer(matrix.value), Some(Node { op: Op::Map(_), .. }));
    let (factors, summed_axis) = if k == 1 {
        ([a.clone(), b.clone()], None)
    } else if n == 1 && comes_from_map(a) {
        ([a.clone(), b.transposed()?], Some(1))
    } else if m == 1 && comes_from_map(b) {
        ([b.clone(), a.transposed()?], Some(0))
    } else {
        return None;
    };
    let mut product = Map::new(Expr::binary(Binary::Mul, DType::F32));
    product.folds[0] = summed_axis.map(|axis| Fold { reduction: Reduction::Sum, axes: AxisSet::from_iter([axis]) });
    Some((product, factors.into()))
}
