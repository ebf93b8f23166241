//! Removes the nodes that only give memory another name: views and barriers. Both passes are bit-exact.
//!
//! ```text
//! a = view(x) { transpose }
//! b = view(a) { rows 2..6 }        =>       y = map(x+2 as [4, 8] by [1, 16])
//! y = map(b)
//! ```

use super::rewriter::rewrite;
use crate::graph::Graph;
use crate::op::Op;

/// Has each reader of a view read the viewed value through strides and an offset.
pub(super) fn fold_views(graph: Graph) -> Graph {
    rewrite(graph, &mut |rewriter, node| {
        let Op::View(view) = &node.op else { return rewriter.keep(node) };
        let (_, offset) = view.of(&node.inputs[0].spec).expect("the view passed its shape rule");
        rewriter.alias(node.outputs[0].value, &node.inputs[0], offset);
    })
}

/// Has each reader of `barrier(x)` read `x`.
pub(super) fn remove_barriers(graph: Graph) -> Graph {
    rewrite(graph, &mut |rewriter, node| match node.op {
        Op::Barrier(_) => rewriter.alias(node.outputs[0].value, &node.inputs[0], 0),
        _ => rewriter.keep(node),
    })
}
