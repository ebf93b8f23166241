//! Lowering: tracing a function at one set of shapes, and turning each op of the trace into ONNX nodes.
//!
//! An op that ONNX has too becomes that op (`light`, `heavy`, `recurrent`), and a map becomes a few nodes for each of
//! its instructions (`map`, `reduce`). Any other op is decomposed, and its parts are traced and lowered in its place.
//!
//! ONNX has no strides, so a copy that only changes a layout vanishes. Every value is held in its
//! [computing dtype](scalar::computing_dtype), and a narrower result is rounded to its own dtype and widened again.

mod heavy;
mod light;
mod map;
mod recurrent;
mod reduce;
mod state;
mod tensor;

use sintered_core::internal::{InOp, decompose, export_graph, require};
use sintered_ir::graph::Node;
use sintered_ir::op::{Op, View};
use sintered_ir::{Dims, Spec};

use self::state::LoweringState;
use self::tensor::LoweredTensor;
use super::error::OP;
use super::graph::{GraphOutput, OnnxGraph, OnnxValue};
use super::invariants::Invariants;
use super::panics::{OnPanic, catch_silently};
use super::scalar;
use crate::{DType, Device, Error, Result, Tensor};

/// The function that is exported, on the flat lists of the tensors in its argument and its result.
pub(super) type ExportedFn<'a> = &'a dyn Fn(Vec<Tensor>) -> Vec<Tensor>;

/// The graph of `f` for arguments that are like `example` but have these `shapes`, or `None` if it does not take them.
pub(super) fn trace_and_lower(
    f: ExportedFn<'_>,
    example: &[Tensor],
    shapes: Vec<Dims>,
    invariants: Invariants,
    on_panic: OnPanic,
) -> Result<Option<OnnxGraph>> {
    let may_skip = on_panic == OnPanic::SkipSizes;
    let mut graph = OnnxGraph { source_op: "input", input_shapes: shapes, invariants, ..OnnxGraph::default() };
    let mut arguments = TracedArguments::default();
    for (index, x) in example.iter().enumerate() {
        let spec = match Spec::contiguous(x.dtype(), &graph.input_shapes[index]) {
            Err(_too_many_elements) if may_skip => return Ok(None),
            spec => spec.in_op(OP)?,
        };
        arguments.lowered.push(LoweredTensor::from_leaf(&mut graph, &OnnxValue::Input(index), &spec));
        arguments.specs.push(spec);
        arguments.devices.push(x.device());
    }

    let mut has_panicked = false;
    let results = lower_function(&mut graph, &arguments, &mut |placeholders| {
        let results = if may_skip { catch_silently(|| f(placeholders)) } else { Some(f(placeholders)) };
        has_panicked = results.is_none();
        results.ok_or_else(|| Error::invalid(OP, "the function panicked"))
    });
    if may_skip && (has_panicked || graph.is_size_unsupported) {
        return Ok(None);
    }

    graph.source_op = "output";
    for (result, dtype) in &results? {
        let expanded = result.expanded(&mut graph);
        let value = graph.cast(&expanded, result.dtype, *dtype);
        graph.outputs.push(GraphOutput { value, dtype: *dtype, shape: result.shape.clone() });
    }
    Ok(Some(graph))
}

/// The arguments of a function that is to be traced. Each list has an entry for each.
#[derive(Default)]
struct TracedArguments {
    specs: Vec<Spec>,
    devices: Vec<Device>,
    /// What each stands for in the ONNX graph.
    lowered: Vec<LoweredTensor>,
}

/// Traces `f` on placeholders, and adds its ops to `graph`. Gives each result with the dtype that it has in the trace.
fn lower_function(
    graph: &mut OnnxGraph,
    arguments: &TracedArguments,
    f: &mut dyn FnMut(Vec<Tensor>) -> Result<Vec<Tensor>>,
) -> Result<Vec<(LoweredTensor, DType)>> {
    let trace = export_graph(OP, &arguments.specs, &arguments.devices, f)?;
    graph.traced_op_count += trace.graph.nodes.len();
    require!(
        !trace.changes_state,
        OP,
        "the function changes a parameter or a buffer, such as a cache, and ONNX has no state"
    );

    let mut state = LoweringState::new(graph, &trace, &arguments.lowered);
    for node in &trace.graph.nodes {
        if state.needs_any(&node.outputs) {
            for (index, output) in lower_node(graph, &state, node)?.iter().enumerate() {
                graph.record_shape(&output.value, &output.unexpanded_shape);
                state.set(&node.outputs[index], output.clone());
            }
        }
    }
    let mut results = Vec::new();
    for output in &trace.graph.outputs {
        results.push((state.get(&output.operand), output.operand.spec.dtype));
    }
    Ok(results)
}

/// The node's outputs. Any at the end that no result needs may be missing.
fn lower_node(graph: &mut OnnxGraph, state: &LoweringState<'_>, node: &Node) -> Result<Vec<LoweredTensor>> {
    graph.source_op = node.op.name();
    let inputs = state.inputs_of(node);
    match &node.op {
        Op::View(View::Expand(_)) | Op::Barrier(_) => return Ok(inputs),
        Op::Map(op) => return Ok(map::lower(graph, op, &inputs, op.domain(&node.input_specs()).in_op(OP)?.shape())),
        _ => {}
    }
    let Some(values) = lower_to_native_op(graph, state, node, &inputs) else {
        return lower_decomposition(graph, state, node, inputs);
    };

    let only_moves_elements = matches!(node.op, Op::View(_) | Op::Concat(_) | Op::Pad(_) | Op::Gather(_));
    let mut outputs = Vec::new();
    for (index, value) in values.iter().enumerate() {
        let spec = &node.outputs[index].spec;
        let rounded = if only_moves_elements {
            value.clone()
        } else {
            scalar::convert(graph, value, scalar::computing_dtype(spec.dtype), spec.dtype)
        };
        outputs.push(LoweredTensor::new(rounded, spec.shape(), spec.dtype));
    }
    Ok(outputs)
}

/// The outputs of an op that ONNX has too, or `None` if it lacks it.
fn lower_to_native_op(
    graph: &mut OnnxGraph,
    state: &LoweringState<'_>,
    node: &Node,
    inputs: &[LoweredTensor],
) -> Option<Vec<OnnxValue>> {
    if let Op::Recurrent(op) = &node.op {
        return recurrent::lower(graph, state, node, op, inputs);
    }
    if let Some(y) = light::lower(graph, node, inputs) {
        return Some(vec![y]);
    }
    if needs_later_outputs(state, node) {
        return None;
    }
    Some(vec![heavy::lower(graph, &node.op, inputs)?])
}

/// A heavy op's outputs after the first serve its gradient, and ONNX's own op does not give them.
fn needs_later_outputs(state: &LoweringState<'_>, node: &Node) -> bool {
    state.needs_any(&node.outputs[1..])
}

/// Lowers an op that ONNX lacks as the lighter ops that it is made of.
fn lower_decomposition(
    graph: &mut OnnxGraph,
    state: &LoweringState<'_>,
    node: &Node,
    inputs: Vec<LoweredTensor>,
) -> Result<Vec<LoweredTensor>> {
    let devices = vec![state.trace.device; inputs.len()];
    let arguments = TracedArguments { specs: node.input_specs(), devices, lowered: inputs };
    let mut is_size_unsupported = false;
    let results = lower_function(graph, &arguments, &mut |placeholders| {
        let inputs: Vec<_> = placeholders.iter().collect();
        if let Op::Attention(op) = &node.op
            && op.dropout.is_none()
            && !needs_later_outputs(state, node)
        {
            if let Some(Ok(y)) = catch_silently(|| heavy::attention(op, &inputs)) {
                return Ok(vec![y]);
            }
            is_size_unsupported = true;
            return Err(Error::invalid(OP, "the scores of an attention are empty, or more than a tensor can hold"));
        }
        match decompose(&node.op, &inputs) {
            Ok(outputs) => Ok(outputs.to_vec()),
            Err(_) => Err(Error::invalid(OP, format_args!("the op `{}` has no ONNX form", node.op.name()))),
        }
    });
    graph.is_size_unsupported |= is_size_unsupported;

    let mut outputs = Vec::new();
    for (output, _) in &results? {
        outputs.push(output.clone());
    }
    Ok(outputs)
}
