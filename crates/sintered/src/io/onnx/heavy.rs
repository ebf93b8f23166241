//! The heavy ops that ONNX has too: products, pooling, softmax, norms and recurrent layers.

use sintered_core::internal::AttentionScores;
use sintered_ir::graph::{Node, Operand};
use sintered_ir::op::{
    Attention, Conv, ConvInputGrad, Fold, Norm, NormInputs, Op, PoolAxis, ProductInputs, Recurrent, RecurrentCell,
    RecurrentInputs, Reduction, View,
};

use super::graph::{Attribute, Attributes, Graph, Wire};
use super::lower::{Value, Walk};
use super::reduce;
use super::scalar::written_out;
use crate::{DType, Keep, Result, Tensor};

/// The outputs that are needed, or `None` if the op is to be decomposed.
pub(super) fn lower(graph: &mut Graph, walk: &Walk<'_>, node: &Node, inputs: &[Value]) -> Option<Vec<Wire>> {
    if let Op::Recurrent(op) = &node.op {
        let factors = projection(walk, &node.inputs[0]).filter(|_| !op.keep)?;
        return Some(recurrent(graph, op, &factors, inputs));
    }
    // The other outputs of these ops serve their gradients.
    if node.outputs[1..].iter().any(|output| walk.needs(output)) {
        return None;
    }
    let whole = |graph: &mut Graph| inputs.iter().map(|input| input.whole(graph)).collect::<Vec<_>>();
    let y = match &node.op {
        Op::Matmul(_) => {
            let ProductInputs { first, second, bias } = ProductInputs::of(whole(graph));
            let product = graph.op("MatMul", &[&first, &second]);
            bias.map_or(product.clone(), |bias| graph.op("Add", &[&product, &bias]))
        }
        Op::Conv(conv) => {
            let operands = whole(graph);
            graph.push("Conv", operands, window(conv, ProductInputs::of(inputs).second), 1).swap_remove(0)
        }
        Op::ConvInputGrad(ConvInputGrad { conv, size }) => {
            let filters = ProductInputs::of(inputs).second;
            let spare = |axis: usize| {
                let reach = conv.dilation[axis] * (filters.shape[2 + axis] - 1) + 1;
                (size[axis] + conv.padding[axis][0] + conv.padding[axis][1] - reach) % conv.stride[axis]
            };
            let (operands, mut attributes) = (whole(graph), window(conv, filters));
            attributes.push(("output_padding", Attribute::ints([0, 1].map(spare))));
            graph.push("ConvTranspose", operands, attributes, 1).swap_remove(0)
        }
        Op::MaxPool(op) => pool(graph, &inputs[0], op.axes, None)?,
        Op::AvgPool(op) => pool(graph, &inputs[0], op.axes, Some(op.count_padding))?,
        Op::Softmax(op) => {
            let x = inputs[0].whole(graph);
            graph.op(if op.log { "LogSoftmax" } else { "Softmax" }, &[&x])
        }
        Op::Norm(op) => norm(graph, op, inputs)?,
        _ => return None,
    };
    Some(vec![y])
}

fn window(conv: &Conv, filters: &Value) -> Attributes {
    let [[top, bottom], [left, right]] = conv.padding;
    vec![
        ("dilations", Attribute::ints(conv.dilation)),
        ("group", Attribute::int(conv.groups)),
        ("kernel_shape", Attribute::ints(filters.shape[2..].iter().copied())),
        ("pads", Attribute::ints([top, left, bottom, right])),
        ("strides", Attribute::ints(conv.stride)),
    ]
}

/// The largest of each window, or with `count_padding` their mean.
fn pool(graph: &mut Graph, x: &Value, axes: [PoolAxis; 2], count_padding: Option<bool>) -> Option<Wire> {
    let sliding = |axis: usize| match axes[axis] {
        PoolAxis::Sliding { size, stride, padding, dilation, ceil } => {
            Some([size, stride, padding, dilation, ceil.into()])
        }
        PoolAxis::Adaptive(1) => Some([1, 1, 0, 1, 0]),
        PoolAxis::Adaptive(count) => {
            let len = x.shape[2 + axis];
            len.is_multiple_of(count).then(|| [len / count, len / count, 0, 1, 0])
        }
    };
    let windows = [sliding(0)?, sliding(1)?];
    let [size, stride, padding, dilation, ceil] = [0, 1, 2, 3, 4].map(|field| windows.map(|window| window[field]));
    let ceil = ceil.contains(&1);
    // Runtimes disagree on the mean of a window that overhangs.
    if count_padding.is_some() && (ceil || dilation != [1; 2]) {
        return None;
    }

    let entire = (2..4).filter(|axis| axes[axis - 2] == PoolAxis::Adaptive(1)).collect();
    let reduction = if count_padding.is_some() { Reduction::Mean } else { Reduction::Max };
    let y = reduce::fold(graph, Fold { reduction, axes: entire }, x).wire;
    if windows == [[1, 1, 0, 1, 0]; 2] {
        return Some(y);
    }
    let mut attributes = vec![
        ("ceil_mode", Attribute::int(ceil)),
        ("kernel_shape", Attribute::ints(size)),
        ("pads", Attribute::ints(padding.repeat(2))),
        ("strides", Attribute::ints(stride)),
    ];
    if let Some(counted) = count_padding {
        attributes.push(("count_include_pad", Attribute::int(counted)));
        return Some(graph.with("AveragePool", &[&y], attributes));
    }
    Some(max_pool(graph, &y, x.dtype, attributes, dilation))
}

/// ONNX Runtime passes over a NaN in a window, and gives the least finite number for a window of -∞. So each element is
/// also marked: NaN with NaN, -∞ with 0, and the rest with 1 or more. For just those windows the sum of the marks is not
/// positive, and its logarithm is their maximum.
fn max_pool(graph: &mut Graph, x: &Wire, dtype: DType, window: Attributes, dilation: [usize; 2]) -> Wire {
    let dilated = [window.clone(), vec![("dilations", Attribute::ints(dilation))]].concat();
    let largest = graph.with("MaxPool", &[x], dilated.clone());
    let marks = written_out(graph, &[(x, dtype)], |x| x[0].gt(f64::NEG_INFINITY).cast(x[0].dtype()).maximum(x[0]));
    // `AveragePool` is the faster of the two sums, but has no dilation at this opset.
    let marks = if dilation == [1; 2] {
        graph.with("AveragePool", &[&marks], window)
    } else {
        graph.with("LpPool", &[&marks], [dilated, vec![("p", Attribute::Int(1))]].concat())
    };
    written_out(graph, &[(&largest, dtype), (&marks, dtype)], |x| x[1].gt(0.0).select(x[0], x[1].log()))
}

/// Layer norm, and group and instance norm, which normalise all but the first two axes.
fn norm(graph: &mut Graph, op: &Norm, inputs: &[Value]) -> Option<Wire> {
    let NormInputs { x, weight, bias } = NormInputs::of(inputs);
    let first = op.axes.iter().next().filter(|&first| op.centred && op.axes.iter().eq(first..x.shape.len()))?;
    let epsilon = ("epsilon", Attribute::Float(op.eps.to_f32()));
    if weight.shape[..] == x.shape[first..] && bias.shape == weight.shape {
        let [x, weight, bias] = [x, weight, bias].map(|input| input.whole(graph));
        return Some(graph.with(
            "LayerNormalization",
            &[&x, &weight, &bias],
            vec![("axis", Attribute::int(first)), epsilon],
        ));
    }
    (first == 2).then(|| {
        let [ones, zeros] = [1, 0].map(|value| Wire::Tensor(Tensor::full(x.shape[1], value).cast(x.dtype), None));
        let x = x.whole(graph);
        let y = graph.with("InstanceNormalization", &[&x, &ones, &zeros], vec![epsilon]);
        let y = graph.op("Mul", &[&y, &weight.wire]);
        graph.op("Add", &[&y, &bias.wire])
    })
}

/// Attention around a plain softmax, which gives NaN where we give zeros: for a query that sees no key.
pub(super) fn attention(op: &Attention, inputs: &[&Tensor]) -> Result<Tensor> {
    let AttentionScores { v: values, scores, .. } = AttentionScores::new(op, op.inputs(inputs.iter().copied()))?;
    let y = scores.softmax(3).try_matmul(&values)?;
    let may_be_blind = op.masked || op.limited || op.causal.is_some();
    Ok(if may_be_blind { y.masked_fill(scores.max_axis(Keep(3)).eq(f64::NEG_INFINITY), 0.0) } else { y })
}

/// Our op takes its input already multiplied by the input weights, and ONNX's takes the two apart. So this finds the
/// product that the layer made: the input `[steps · batch, width]`, the weights `[width, gates]` and any bias.
fn projection(walk: &Walk<'_>, projected: &Operand) -> Option<Vec<Value>> {
    let writer = |of: &Operand| walk.trace.graph.nodes.iter().find(|node| node.outputs[0].value == of.value);
    let reshape = writer(projected).filter(|node| matches!(node.op, Op::View(View::Reshape(_))))?;
    let product = writer(&reshape.inputs[0]).filter(|node| matches!(node.op, Op::Matmul(_)))?;
    Some(product.inputs.iter().map(|input| walk.read(input)).collect())
}

fn recurrent(graph: &mut Graph, op: &Recurrent, factors: &[Value], inputs: &[Value]) -> Vec<Wire> {
    let (inputs, projection) = (RecurrentInputs::of(inputs), ProductInputs::of(factors));
    let (steps, batch, hidden) = (inputs.projected.shape[0], inputs.projected.shape[1], inputs.weight.shape[1]);
    let (name, order, setting): (_, &[usize], _) = match op.cell {
        RecurrentCell::Tanh => ("RNN", &[0], None),
        RecurrentCell::Relu => ("RNN", &[0], Some(("activations", Attribute::Texts(vec!["Relu"])))),
        RecurrentCell::Lstm => ("LSTM", &[0, 3, 1, 2], None),
        RecurrentCell::Gru => ("GRU", &[1, 0, 2], Some(("linear_before_reset", Attribute::Int(1)))),
    };
    // ONNX orders the gates differently, and has a first axis for the direction.
    let rows = Wire::sizes(order.iter().flat_map(|gate| gate * hidden..(gate + 1) * hidden));
    let arrange = |graph: &mut Graph, x: &Wire| {
        let ordered = graph.op("Gather", &[x, &rows]);
        graph.op("Unsqueeze", &[&ordered, &Wire::sizes([0])])
    };

    let no_bias = Value { wire: Wire::number(0.0, inputs.bias.dtype), held: Default::default(), ..inputs.bias.clone() };
    let [x, columns, weight, input_bias, bias, first] = [
        projection.first,
        projection.second,
        inputs.weight,
        projection.bias.unwrap_or(&no_bias),
        inputs.bias,
        inputs.first_state,
    ]
    .map(|value| value.whole(graph));
    let input_weight = graph.permute(&columns, &[1, 0]);
    let [input_weight, weight, input_bias, bias] = [input_weight, weight, input_bias, bias].map(|x| arrange(graph, &x));
    let lengths = inputs.lengths.map(|lengths| lengths.whole(graph));
    let mut operands = vec![
        graph.reshape(&x, &[steps, batch, projection.first.shape[1]]),
        input_weight,
        weight,
        graph.concat(vec![input_bias, bias], 1),
        lengths.as_ref().map_or(Wire::Absent, |lengths| graph.cast(lengths, DType::I64, DType::I32)),
    ];
    operands.extend((0..op.cell.states()).map(|state| graph.slice(&first, 0, [state, state + 1, 1])));

    let direction = ("direction", Attribute::Text(if op.reverse { "reverse" } else { "forward" }));
    let attributes = [direction, ("hidden_size", Attribute::int(hidden))].into_iter().chain(setting).collect();
    let mut outputs = graph.push(name, operands, attributes, 1 + op.cell.states());
    let mut last = graph.concat(outputs.split_off(1), 0);
    if let Some(lengths) = lengths {
        // A sequence without steps keeps its first state, where runtimes give zeros.
        let lengths = graph.reshape(&lengths, &[batch, 1]);
        let empty = graph.op("Equal", &[&lengths, &Wire::number(0.0, DType::I64)]);
        last = graph.op("Where", &[&empty, &first, &last]);
    }
    vec![graph.op("Squeeze", &[&outputs[0], &Wire::sizes([1])]), last]
}
