//! Merges two ops that do the same to two batches into one op on their interleaved rows, as when two views of each
//! sample go through one sparse layer. The table is then brought into cache once for both, and the results lie side by
//! side, so that joining them copies nothing.

use foldhash::HashMap;

use super::views::rewrite;
use crate::expr::{self, TermType};
use crate::graph::{Graph, Node, Operand, ValueId};
use crate::op::{Concat, Map, Op, Primitive};
use crate::{AxisSet, Layout, Spec};

pub(super) fn merge_twins(graph: Graph) -> Graph {
    let graph = if graph.nodes.iter().any(|node| node.op.looks_up()) { graph } else { return graph };
    merge_column_sums(merge_table_gradients(merge_lookups(graph)))
}

/// `[rows, width]` twice gives `[2 · rows, width]`, whose rows are from the first and the second in turn.
fn interleave(graph: &mut Graph, pair: [&Operand; 2]) -> Operand {
    let (dtype, shape) = (pair[0].spec.dtype, pair[0].spec.shape());
    let layout = |shape: [usize; 2]| Layout::contiguous(&shape).expect("both halves are in memory");
    let joined = Spec::new(dtype, layout([shape[0], 2 * shape[1]]));
    let joined = graph.push(Concat { axis: 1 }, pair.map(Operand::clone).into(), &[joined]).swap_remove(0);
    joined.with_layout(layout([2 * shape[0], shape[1]]))
}

/// Whether two nodes are one op on padded rows, with inputs of equal shapes whose rows are not empty.
fn are_twins(first: &Node, second: &Node) -> bool {
    let alike = |(a, b): (&Operand, &Operand)| {
        a.spec.shape() == b.spec.shape() && a.spec.numel() > 0 && a.spec.strides().first() >= a.spec.strides().last()
    };
    first.op == second.op
        && first.inputs[1].spec.rank() == 2
        && first.inputs[1].spec.shape()[0] > 1
        && first.inputs.len() == second.inputs.len()
        && first.inputs.iter().zip(&second.inputs).all(alike)
}

/// A view of a contiguous `[rows, width]` as the same view of half of a `[rows, 2 · width]`, if it keeps rows apart.
fn in_pair(view: &Operand, [rows, width]: [usize; 2]) -> Option<Layout> {
    let down = view.spec.axes().position(|axis| axis == (rows, width))?;
    let mut strides = view.spec.strides().to_vec();
    strides[down] *= 2;
    let within_a_row = view.offset + view.spec.span() <= rows * width;
    within_a_row.then(|| Layout::strided(view.spec.shape(), &strides).ok())?
}

/// `(S₁·T + b, S₂·T + b)` → the halves of `interleave(S₁, S₂)·T + b`, if all readers can take strided rows. Bit-exact.
fn merge_lookups(mut graph: Graph) -> Graph {
    let size = |spec: &Spec| [spec.shape()[0], spec.shape()[1]];
    let writers = graph.writers();
    let mut movable = graph.table(false);
    for node in graph.nodes.iter().filter(|node| matches!(node.op, Op::SparseMatmul(_))) {
        movable[node.outputs[0].value.index()] = true;
    }
    graph.outputs.iter().for_each(|output| movable[output.operand.value.index()] = false);
    for node in &graph.nodes {
        for input in &node.inputs {
            movable[input.value.index()] = movable[input.value.index()]
                && matches!(node.op, Op::Map(_) | Op::Concat(_) | Op::Matmul(_))
                && (node.op.precision().is_none() || node.inputs.get(2) != Some(input))
                && in_pair(input, size(&graph[input.value])).is_some();
        }
    }

    let mut unpaired: HashMap<(&Operand, Option<&Operand>), usize> = HashMap::default();
    let mut partners: HashMap<usize, Node> = HashMap::default();
    for (position, node) in graph.nodes.iter().enumerate() {
        let Op::SparseMatmul(op) = &node.op else { continue };
        if !movable[node.outputs[0].value.index()] {
            continue;
        }
        let inputs = op.inputs(&node.inputs);
        let key = (inputs.table, inputs.bias);
        let ready = |first: usize| node.inputs.iter().all(|input| writers[input.value.index()] < Some(first));
        match unpaired.remove(&key).filter(|&first| are_twins(&graph.nodes[first], node) && ready(first)) {
            Some(first) => _ = partners.insert(first, node.clone()),
            None => _ = unpaired.insert(key, position),
        }
    }

    let mut halves: HashMap<ValueId, (ValueId, usize)> = HashMap::default();
    for (position, mut node) in std::mem::take(&mut graph.nodes).into_iter().enumerate() {
        if node.outputs.first().is_some_and(|output| halves.contains_key(&output.value)) {
            continue;
        }
        if let Op::Map(map) = &node.op {
            node.op = Map { domain: map.domain(&node.input_specs()).ok(), ..map.clone() }.into();
        }
        for input in &mut node.inputs {
            let Some(&(pair, start)) = halves.get(&input.value) else { continue };
            let layout = in_pair(input, size(&graph[input.value])).expect("every reader was checked");
            *input = Operand { value: pair, offset: input.offset + start, ..input.with_layout(layout) };
        }
        if let Some((twin, Op::SparseMatmul(op))) = partners.get(&position).map(|twin| (twin, &twin.op)) {
            for part in 1..2 + usize::from(op.0.valued) {
                node.inputs[part] = interleave(&mut graph, [&node.inputs[part], &twin.inputs[part]]);
            }
            let pair = graph.new_value(op.infer(&node.input_specs()).expect("each half fitted").swap_remove(0));
            let first = std::mem::replace(&mut node.outputs[0], pair.clone());
            halves.insert(first.value, (pair.value, 0));
            halves.insert(twin.outputs[0].value, (pair.value, first.spec.shape()[1]));
        }
        graph.nodes.push(node);
    }
    graph
}

/// `S₁ᵀ·g₁ + S₂ᵀ·g₂` → `interleave(S₁, S₂)ᵀ·interleave(g₁, g₂)`. The terms of the sum are grouped differently.
fn merge_table_gradients(graph: Graph) -> Graph {
    let (uses, mut writers) = (graph.uses(), graph.table(None));
    rewrite(graph, |graph, node, _| {
        let term = |input: &Operand| {
            let term: &Node = &graph.nodes[writers[input.value.index()]?];
            let alone = matches!(term.op, Op::SparseMatmulGrad(_)) && term.op.addend() == Some(term.inputs.len());
            (alone && uses[input.value.index()] == 1 && term.outputs[0] == *input).then(|| term.clone())
        };
        let terms = summands(&node).and_then(|[a, b]| Some([term(a)?, term(b)?]));
        let Some(mut terms) = terms.filter(|[a, b]| are_twins(a, b) && a.outputs[0].spec == node.outputs[0].spec)
        else {
            node.outputs.iter().for_each(|output| writers[output.value.index()] = Some(graph.nodes.len()));
            return Some(node);
        };
        // A backward pass meets the lookups in reverse, and parts of one gradient should stay in their order.
        terms.sort_by_key(|term| (term.inputs[0].offset, std::cmp::Reverse(term.outputs[0].value)));
        let inputs = terms[0].inputs.iter().zip(&terms[1].inputs).map(|(a, b)| interleave(graph, [a, b])).collect();
        Some(Node::new(terms[0].op.clone(), inputs, node.outputs))
    })
}

/// The two inputs of a map that only adds them.
fn summands(node: &Node) -> Option<[&Operand; 2]> {
    let (Op::Map(map), [a, b]) = (&node.op, &node.inputs[..]) else { return None };
    let types = [TermType { dtype: a.spec.dtype, scalar: false }; 2];
    let sum = expr::write(&types, |terms| vec![terms[0] + terms[1]]).ok()?;
    (map.expr == sum && map.folds[..] == [None]).then_some([a, b])
}

/// The reductions down both halves of a matrix → the halves of one down the whole, which can then be fused with what
/// writes the matrix. The terms of a sum may be grouped differently.
fn merge_column_sums(graph: Graph) -> Graph {
    let half = |graph: &Graph, node: &Node| {
        let (Op::Map(map), [input], [output]) = (&node.op, &node.inputs[..], &node.outputs[..]) else { return None };
        let (&[rows, width], fold) = (input.spec.shape(), map.folds[0]?) else { return None };
        let fits = fold.axes == AxisSet::from_iter([0])
            && output.spec.shape() == [1, width]
            && input.spec.strides() == [2 * width, 1]
            && graph[input.value].span() == 2 * width * rows
            && [0, width].contains(&input.offset);
        (fits && !node.can_fail).then(|| (input.value, Map { domain: None, ..map.clone() }))
    };
    let mut halves: HashMap<(ValueId, Map), (usize, Option<Operand>)> = HashMap::default();
    graph.nodes.iter().filter_map(|node| half(&graph, node)).for_each(|key| halves.entry(key).or_default().0 += 1);
    rewrite(graph, |graph, node, aliases| {
        let Some(((_, map), (2, whole))) =
            half(graph, &node).and_then(|key| Some((key.clone(), halves.get_mut(&key)?)))
        else {
            return Some(node);
        };
        let (input, shape) = (&node.inputs[0], node.inputs[0].spec.shape());
        let whole = whole.get_or_insert_with(|| {
            let layout = Layout::contiguous(&[shape[0], 2 * shape[1]]).expect("the matrix is in memory");
            let matrix = Operand { offset: 0, ..input.with_layout(layout) };
            let outputs = map.infer(std::slice::from_ref(&matrix.spec)).expect("each half fitted");
            graph.push(map, vec![matrix], &outputs).swap_remove(0)
        });
        aliases.add(node.outputs[0].value, whole, input.offset);
        None
    })
}
