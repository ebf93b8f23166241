//! Batches the sparse products that share a table, as when several views of each sample go through one sparse layer.
//!
//! There may be any number of them. Up to sixteen at a time become one product, whose rows are those of the views
//! *interleaved*: row 0 of each view, then row 1 of each, and so on. The table is then brought into cache once for all
//! those views. Read as a matrix with one row for each sample, the result has the views side by side, so concatenating
//! them copies nothing.
//!
//! ```text
//! a = sparse_matmul(table, ids_a)                 ids = interleave(ids_a, ids_b, ids_c)
//! b = sparse_matmul(table, ids_b)        =>       abc = sparse_matmul(table, ids)
//! c = sparse_matmul(table, ids_c)                 y = map(the three column blocks of abc)
//! y = map(a, b, c)
//! ```
//!
//! That is the first of three steps, in `products`. The other two do the same for the backward pass: `gradients` for
//! the gradient of the table, and `column_reductions` for that of the bias. The forward pass is bit-exact, but the
//! terms of the gradients are grouped differently.

mod column_reductions;
mod gradients;
mod interleave;
mod products;

use crate::graph::Graph;
use crate::op::Op;

pub(super) fn batch_sparse_products(graph: Graph) -> Graph {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::SparseMatmul(_) | Op::SparseMatmulGrad(_))) {
        return graph;
    }
    let graph = products::batch_products(graph);
    let graph = gradients::batch_table_gradients(graph);
    column_reductions::batch_column_reductions(graph)
}
