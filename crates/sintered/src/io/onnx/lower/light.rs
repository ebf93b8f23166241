//! The light ops, which move, index, order or count elements.

use sintered_ir::graph::Node;
use sintered_ir::op::{ArgReduce, ArgSort, Combine, GatherInputs, Op, Pad, Scan, ScatterInputs, View};

use super::reduce;
use super::tensor::{LoweredTensor, expand_all};
use crate::DType;
use crate::io::onnx::graph::{Attribute, OnnxGraph, OnnxValue, SliceParameters};
use crate::io::onnx::scalar::without_negative_indexing;

/// The op's output, or `None` if it is not one of these.
pub(super) fn lower(graph: &mut OnnxGraph, node: &Node, inputs: &[LoweredTensor]) -> Option<OnnxValue> {
    Some(match &node.op {
        Op::View(op) => view(graph, op, &inputs[0], node.outputs[0].spec.shape()),
        Op::Concat(op) => {
            let parts = expand_all(graph, inputs);
            graph.concat(parts, op.axis)
        }
        Op::Pad(op) if op.steps.iter().all(|&step| step == 1) => pad(graph, op, &inputs[0], node.outputs[0].spec.dtype),
        Op::Gather(op) => gather(graph, GatherInputs::of(inputs), op.axis),
        Op::Scatter(op) if op.combine.is_light() => {
            let operands = expand_all(graph, inputs);
            let ScatterInputs { x, index, values } = ScatterInputs::of(&operands[..]);
            let index = without_negative_indexing(graph, index);
            let reduction = Attribute::Text(if op.combine == Combine::Add { "add" } else { "none" });
            let attributes = [("axis", Attribute::int(op.axis)), ("reduction", reduction)];
            graph.op_with("ScatterElements", &[x, &index, values], &attributes)
        }
        Op::Iota(op) => {
            let int = |value: usize| OnnxValue::scalar(value as f64, DType::I64);
            graph.op("Range", &[&int(0), &int(op.len), &int(1)])
        }
        &Op::ArgReduce(ArgReduce { axis, largest }) => {
            let x = comparable(graph, &inputs[0]);
            reduce::index_of_extreme(graph, &x, inputs[0].dtype, axis, largest)
        }
        &Op::ArgSort(ArgSort { descending, keep }) => {
            let inputs = vec![comparable(graph, &inputs[0]), OnnxValue::ints(&[keep])];
            // `TopK` gives the values, and then their indices.
            let top_k = graph.add_op("TopK", inputs, vec![("largest", Attribute::int(descending))], 2);
            OnnxValue::output_of(top_k, 1)
        }
        &Op::Scan(Scan { axis, reverse }) => reduce::cumulative_sum(graph, &inputs[0], axis, reverse),
        _ => return None,
    })
}

fn view(graph: &mut OnnxGraph, op: &View, x: &LoweredTensor, new_shape: &[usize]) -> OnnxValue {
    let x = x.expanded(graph);
    match *op {
        View::Permute(ref axes) if axes.is_sorted() => x,
        View::Permute(ref axes) => graph.permute(&x, axes),
        View::Slice { axis, start, len, step } => {
            graph.slice(&x, SliceParameters { start, end: start + len * step, axis, step })
        }
        _ => graph.reshape(&x, new_shape),
    }
}

fn pad(graph: &mut OnnxGraph, op: &Pad, x: &LoweredTensor, dtype: DType) -> OnnxValue {
    // ONNX lists the padding before each axis, and then that after each.
    let mut pads = op.starts.to_vec();
    for axis in 0..op.shape.len() {
        pads.push(op.shape[axis] - op.starts[axis] - x.shape[axis]);
    }
    let x = x.expanded(graph);
    graph.op("Pad", &[&x, &OnnxValue::ints(&pads), &OnnxValue::Scalar(op.value.cast(dtype))])
}

/// Our gather has an index for each element of its result, as `GatherElements` does. Indices that are one list,
/// broadcast along the other axes, take whole slices, which `Gather` does without expanding them.
fn gather(graph: &mut OnnxGraph, inputs: GatherInputs<&LoweredTensor>, axis: usize) -> OnnxValue {
    let GatherInputs { x, index } = inputs;
    let x = x.expanded(graph);
    let count = index.shape[axis];
    let mut is_one_list = true;
    for other in 0..index.shape.len() {
        is_one_list &= index.unexpanded_size(other) == if other == axis { count } else { 1 };
    }
    let (op, index) = if graph.invariants.holds_in_all_traces(is_one_list) {
        ("Gather", graph.reshape(&index.value, &[count]))
    } else {
        ("GatherElements", index.expanded(graph))
    };
    let index = without_negative_indexing(graph, &index);
    graph.op_along(op, &[&x, &index], axis)
}

/// `x` in a dtype that runtimes can order, which `bool` is not.
fn comparable(graph: &mut OnnxGraph, x: &LoweredTensor) -> OnnxValue {
    let expanded = x.expanded(graph);
    if x.dtype == DType::Bool { graph.cast(&expanded, DType::Bool, DType::I64) } else { expanded }
}
