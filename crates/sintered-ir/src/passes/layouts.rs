//! Has a product write its result in the order that its reader wants. For maps, fusing with the copy does the same.

use super::views::rewrite;
use crate::expr::Expr;
use crate::graph::{Graph, Node, Operand};
use crate::op::Op;

/// `copy((a·b)ᵀ)` → `bᵀ·aᵀ`, if nothing else reads the product. The terms of a sum may be grouped differently.
pub(super) fn choose_layouts(graph: Graph) -> Graph {
    let uses = graph.uses();
    let mut writers = graph.table(None);
    rewrite(graph, |graph, node, _| {
        let product = node.inputs.first().filter(|input| uses[input.value.index()] == 1);
        let product = product.and_then(|input| writers[input.value.index()]).map(|position| &graph.nodes[position]);
        let node = product.and_then(|product| transposed_product(product, &node)).unwrap_or(node);
        node.outputs.iter().for_each(|output| writers[output.value.index()] = Some(graph.nodes.len()));
        Some(node)
    })
}

fn transposed_product(product: &Node, copy: &Node) -> Option<Node> {
    let (Op::Matmul(_), [a, b], Op::Map(map), [from], [to]) =
        (&product.op, &product.inputs[..], &copy.op, &copy.inputs[..], &copy.outputs[..])
    else {
        return None;
    };
    let transposed = |x: &Operand| Some(x.with_layout(x.spec.permute(&[1, 0]).ok()?));
    let result = &product.outputs[0];
    let plain_copy = map.folds[0].is_none() && map.expr == Expr::convert(result.spec.dtype, result.spec.dtype);
    // The copy may see the product either way round; what counts is that it stores it by columns.
    let by_columns = if from == result {
        transposed(to)?
    } else if *from == transposed(result)? {
        to.clone()
    } else {
        return None;
    };
    let fits =
        plain_copy && by_columns.spec.is_contiguous() && by_columns.spec.shape() == transposed(result)?.spec.shape();
    fits.then_some(Node::new(product.op.clone(), vec![transposed(b)?, transposed(a)?], vec![by_columns]))
}
