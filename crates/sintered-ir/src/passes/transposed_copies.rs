//! Has a matmul write its result by columns, where a copy would transpose it. It uses `(a·b)ᵀ = bᵀ·aᵀ`.
//!
//! ```text
//! p = matmul(a, b)          =>       y = matmul(bᵀ, aᵀ)
//! y = copy(pᵀ)
//! ```
//!
//! The copy must be the only reader of the product. The terms of a sum may be grouped differently. Maps need no such
//! pass, because fusing one with the copy has the same effect.

use super::rewriter::rewrite;
use crate::expr::Expr;
use crate::graph::{Graph, Node};
use crate::op::Op;

pub(super) fn fold_transposed_copies(graph: Graph) -> Graph {
    let uses = graph.uses();
    rewrite(graph, &mut |rewriter, mut node| {
        if let [input] = &node.inputs[..]
            && uses[input.value] == 1
            && let Some(producer) = rewriter.producer(input.value)
            && let Some(swapped) = swapped_product(producer, &node)
        {
            node = swapped;
        }
        rewriter.keep(node);
    })
}

/// The matmul that writes the output of `copy`, if that is the result of `product` stored by columns.
fn swapped_product(product: &Node, copy: &Node) -> Option<Node> {
    let (Op::Matmul(_), [a, b], [result]) = (&product.op, &product.inputs[..], &product.outputs[..]) else {
        return None;
    };
    let (Op::Map(map), [from], [to]) = (&copy.op, &copy.inputs[..], &copy.outputs[..]) else { return None };
    let dtype = result.spec.dtype;
    if map.folds[0].is_some() || map.expr != Expr::convert(dtype, dtype) {
        return None;
    }
    // The copy may see the product either way round. This is its output, seen as the transpose of the product.
    let transposed_result = result.transposed()?;
    let output = if from == result {
        to.transposed()?
    } else if *from == transposed_result {
        to.clone()
    } else {
        return None;
    };
    if !output.spec.is_contiguous() || output.spec.shape() != transposed_result.spec.shape() {
        return None;
    }
    Some(Node::new(product.op.clone(), vec![b.transposed()?, a.transposed()?], vec![output]))
}
