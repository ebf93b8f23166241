//! Recurrent layers as ONNX's `RNN`, `LSTM` and `GRU`.

use sintered_ir::Dims;
use sintered_ir::graph::{Node, Operand};
use sintered_ir::op::{Op, ProductInputs, Recurrent, RecurrentCell, RecurrentInputs, View};

use super::state::LoweringState;
use super::tensor::LoweredTensor;
use crate::DType;
use crate::io::onnx::graph::{Attribute, NamedAttribute, OnnxGraph, OnnxValue, SliceParameters};

/// The hidden state at each step and the last state, or `None` if the op is to be decomposed.
pub(super) fn lower(
    graph: &mut OnnxGraph,
    state: &LoweringState<'_>,
    node: &Node,
    op: &Recurrent,
    inputs: &[LoweredTensor],
) -> Option<Vec<OnnxValue>> {
    // ONNX's ops do not give the gates, which are kept for a gradient.
    if op.keep {
        return None;
    }
    let inputs = RecurrentInputs::of(inputs);
    let projection = state.inputs_of(input_projection(state, RecurrentInputs::of(&node.inputs).projected)?);
    let projection = ProductInputs::of(&projection[..]);
    let (steps, batch) = (inputs.projected.shape[0], inputs.projected.shape[1]);
    let hidden = inputs.weight.shape[1];
    let cell = OnnxCell::of(op.cell);

    let zero = OnnxValue::scalar(0.0, inputs.bias.dtype);
    let zero_bias = LoweredTensor { value: zero, unexpanded_shape: Dims::new(), ..inputs.bias.clone() };
    let x = projection.first.expanded(graph);
    let transposed_input_weight = projection.second.expanded(graph);
    let hidden_weight = inputs.weight.expanded(graph);
    let input_bias = projection.bias.unwrap_or(&zero_bias).expanded(graph);
    let hidden_bias = inputs.bias.expanded(graph);
    let first_state = inputs.first_state.expanded(graph);

    let input_weight = graph.permute(&transposed_input_weight, &[1, 0]);
    let input_weight = cell.arrange_gates(graph, &input_weight, hidden);
    let hidden_weight = cell.arrange_gates(graph, &hidden_weight, hidden);
    let input_bias = cell.arrange_gates(graph, &input_bias, hidden);
    let hidden_bias = cell.arrange_gates(graph, &hidden_bias, hidden);
    let lengths = inputs.lengths.map(|lengths| lengths.expanded(graph));

    let mut operands = vec![
        graph.reshape(&x, &[steps, batch, projection.first.shape[1]]),
        input_weight,
        hidden_weight,
        graph.concat(vec![input_bias, hidden_bias], 1),
        lengths.as_ref().map_or(OnnxValue::Absent, |lengths| graph.cast(lengths, DType::I64, DType::I32)),
    ];
    // Our op stacks an LSTM's hidden and cell states, and ONNX's takes and gives them apart.
    let state_count = op.cell.states();
    for index in 0..state_count {
        operands.push(graph.slice(&first_state, SliceParameters { start: index, end: index + 1, axis: 0, step: 1 }));
    }
    let direction = Attribute::Text(if op.reverse { "reverse" } else { "forward" });
    let mut attributes = vec![("direction", direction), ("hidden_size", Attribute::int(hidden))];
    if let Some(attribute) = cell.attribute {
        attributes.push(attribute);
    }
    let layer = graph.add_op(cell.op, operands, attributes, 1 + state_count);

    let mut last_states = Vec::new();
    for index in 0..state_count {
        last_states.push(OnnxValue::output_of(layer, 1 + index));
    }
    let mut last_state = graph.concat(last_states, 0);
    if let Some(lengths) = lengths {
        // A sequence without steps keeps its first state, where runtimes give zeros.
        let lengths = graph.reshape(&lengths, &[batch, 1]);
        let is_empty = graph.op("Equal", &[&lengths, &OnnxValue::scalar(0.0, DType::I64)]);
        last_state = graph.op("Where", &[&is_empty, &first_state, &last_state]);
    }
    let direction_axis = OnnxValue::ints(&[1]);
    Some(vec![graph.op("Squeeze", &[&OnnxValue::output_of(layer, 0), &direction_axis]), last_state])
}

/// Our op takes its input already multiplied by the input weights, and ONNX's takes the two apart. So this finds the
/// matmul that the layer made, whose inputs are `x` as `[steps · batch, width]`, the weights as `[width, gates]`, and
/// any bias.
fn input_projection<'a>(state: &LoweringState<'a>, projected: &Operand) -> Option<&'a Node> {
    let nodes = &state.trace.graph.nodes;
    let producer = |operand: &Operand| nodes.iter().find(|node| node.outputs[0].value == operand.value);
    let reshape = producer(projected).filter(|node| matches!(node.op, Op::View(View::Reshape(_))))?;
    producer(&reshape.inputs[0]).filter(|node| matches!(node.op, Op::Matmul(_)))
}

/// ONNX's form of a kind of cell.
struct OnnxCell {
    op: &'static str,
    /// For each gate in ONNX's order, its position in PyTorch's, which is ours.
    gate_order: &'static [usize],
    /// What the op needs to compute PyTorch's formula.
    attribute: Option<NamedAttribute>,
}

impl OnnxCell {
    fn of(cell: RecurrentCell) -> Self {
        match cell {
            RecurrentCell::Tanh => Self { op: "RNN", gate_order: &[0], attribute: None },
            RecurrentCell::Relu => {
                Self { op: "RNN", gate_order: &[0], attribute: Some(("activations", Attribute::Texts(vec!["Relu"]))) }
            }
            RecurrentCell::Lstm => Self { op: "LSTM", gate_order: &[0, 3, 1, 2], attribute: None },
            RecurrentCell::Gru => {
                Self { op: "GRU", gate_order: &[1, 0, 2], attribute: Some(("linear_before_reset", Attribute::Int(1))) }
            }
        }
    }

    /// A weight or a bias with `hidden` rows for each gate, in ONNX's order and with a first axis for the direction.
    fn arrange_gates(&self, graph: &mut OnnxGraph, x: &OnnxValue, hidden: usize) -> OnnxValue {
        let mut rows = Vec::new();
        for gate in self.gate_order {
            for row in 0..hidden {
                rows.push(gate * hidden + row);
            }
        }
        let reordered = graph.op("Gather", &[x, &OnnxValue::ints(&rows)]);
        graph.op("Unsqueeze", &[&reordered, &OnnxValue::ints(&[0])])
    }
}
