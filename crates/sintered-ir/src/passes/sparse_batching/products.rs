//! Batches the forward products: `S₁·T + b, …, Sₙ·T + b` become the column blocks of `interleave(S₁, …, Sₙ)·T + b`.

use super::interleave::{are_alike, can_interleave, interleave};
use crate::Layout;
use crate::graph::{Graph, Node, Operand, ValueId};
use crate::op::{Op, ProductInputs, SparseMatmulInputs};

/// Where the result of one product lies in the result of its batch.
#[derive(Clone, Copy)]
struct ColumnBlock {
    batch: ValueId,
    index: usize,
    /// How many blocks there are.
    count: usize,
}

pub(super) fn batch_products(mut graph: Graph) -> Graph {
    let batches = find_batches(&graph);
    let mut batches = batches.iter().peekable();
    let mut blocks: Vec<Option<ColumnBlock>> = graph.table(None);
    for (position, mut node) in std::mem::take(&mut graph.nodes).into_iter().enumerate() {
        if let Some(batch) = batches.next_if(|batch| batch.position == position) {
            let value = push_batched(&mut graph, &batch.products);
            for (index, product) in batch.products.iter().enumerate() {
                blocks[product.outputs[0].value] =
                    Some(ColumnBlock { batch: value, index, count: batch.products.len() });
            }
        }
        if node.outputs.first().is_some_and(|result| blocks[result.value].is_some()) {
            continue;
        }
        node.fix_map_domain();
        for input in &mut node.inputs {
            if let Some(block) = blocks[input.value] {
                let layout = in_column_block(&graph, input, block.count).expect("every reader was checked");
                let offset = input.offset + block.index * graph[input.value].shape()[1];
                *input = Operand { value: block.batch, offset, ..input.with_layout(layout) };
            }
        }
        graph.nodes.push(node);
    }
    graph
}

/// Adds the one product that does the work of all these, and gives its result.
fn push_batched(graph: &mut Graph, products: &[Node]) -> ValueId {
    let mut batched = products[0].clone();
    let sparse = input_positions(&batched).sparse;
    batched.inputs[sparse.ids] = interleave(graph, products, sparse.ids);
    if let Some(values) = sparse.values {
        batched.inputs[values] = interleave(graph, products, values);
    }
    let result = batched.op.infer(&batched.input_specs()).expect("each of the products fitted");
    graph.push_single(batched.op, batched.inputs, &result[0]).value
}

/// Where each input stands in the list of a sparse product.
fn input_positions(product: &Node) -> SparseMatmulInputs<usize> {
    let Op::SparseMatmul(op) = &product.op else { unreachable!("only sparse products are batched") };
    op.inputs(0..product.inputs.len())
}

/// Products that can run as one.
struct Batch {
    /// The position of the first of them, which is where the batch runs.
    position: usize,
    products: Vec<Node>,
    /// Whether later products may still join.
    is_open: bool,
}

/// The batches of two or more products, in the order in which they run.
fn find_batches(graph: &Graph) -> Vec<Batch> {
    let (writers, is_movable) = (graph.writers(), movable_results(graph));
    let mut batches: Vec<Batch> = Vec::new();
    for (position, node) in graph.nodes.iter().enumerate() {
        match node.op {
            Op::SparseMatmul(_) if is_movable[node.outputs[0].value] && can_interleave(node) => {
                let accepts = |batch: &&mut Batch| {
                    let first = &batch.products[0];
                    batch.is_open
                        && are_alike(first, node, batch.products.len() + 1)
                        && shares_weights(first, node)
                        && node.inputs.iter().all(|input| writers[input.value] < Some(batch.position))
                };
                match batches.iter_mut().rfind(accepts) {
                    Some(batch) => batch.products.push(node.clone()),
                    None => batches.push(Batch { position, products: vec![node.clone()], is_open: true }),
                }
            }
            // A concatenation copies nothing only if it joins the whole batch, so no product may be added after it.
            Op::Concat(_) => {
                for batch in &mut batches {
                    if batch.products.len() > 1 && batch.products[0].writes_any(&node.inputs) {
                        batch.is_open = false;
                    }
                }
            }
            _ => {}
        }
    }
    batches.retain(|batch| batch.products.len() > 1);
    batches
}

/// Whether two products that are alike have the same table and the same bias.
fn shares_weights(a: &Node, b: &Node) -> bool {
    let SparseMatmulInputs { table, bias, .. } = input_positions(a);
    a.inputs[table] == b.inputs[table] && bias.is_none_or(|bias| a.inputs[bias] == b.inputs[bias])
}

/// For each value, whether it is the result of a sparse product that all its readers could read with wider rows.
fn movable_results(graph: &Graph) -> Vec<bool> {
    let (mut is_movable, is_output) = (graph.table(false), graph.output_flags(|_| true));
    for node in &graph.nodes {
        for (index, input) in node.inputs.iter().enumerate() {
            let takes_any_strides = match node.op {
                Op::Map(_) | Op::Concat(_) => true,
                // The factors may be strided, but not the bias.
                Op::Matmul(_) => Some(index) != ProductInputs::positions().bias,
                _ => false,
            };
            if is_movable[input.value] {
                is_movable[input.value] = takes_any_strides && in_column_block(graph, input, 1).is_some();
            }
        }
        if let Op::SparseMatmul(_) = node.op {
            let result = node.outputs[0].value;
            is_movable[result] = !is_output[result];
        }
    }
    is_movable
}

/// The layout of a view of a product's result, once that result is one of `count` column blocks of a wider matrix.
///
/// `None` unless one axis of the view steps through all the rows. Its other axes then stay within a row, so only the
/// stride of that one changes.
fn in_column_block(graph: &Graph, view: &Operand, count: usize) -> Option<Layout> {
    let &[rows, width] = graph[view.value].shape() else { return None };
    let row_axis = view.spec.axes().position(|axis| axis == (rows, width))?;
    let mut strides = view.spec.strides().to_vec();
    strides[row_axis] *= count;
    Layout::strided(view.spec.shape(), &strides).ok()
}
