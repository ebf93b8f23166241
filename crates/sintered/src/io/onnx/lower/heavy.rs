//! The heavy ops that ONNX has too: products, pooling, softmax and norms.

use sintered_core::internal::AttentionScores;
use sintered_ir::AxisSet;
use sintered_ir::op::{Attention, Conv, ConvInputGrad, Fold, Norm, NormInputs, Op, PoolAxis, ProductInputs, Reduction};

use super::reduce;
use super::tensor::{LoweredTensor, expand_all};
use crate::io::onnx::graph::{Attribute, NamedAttribute, OnnxGraph, OnnxValue};
use crate::io::onnx::scalar::emit_terms;
use crate::{DType, Keep, Result, Tensor};

/// The op's first output, or `None` if it is to be decomposed.
pub(super) fn lower(graph: &mut OnnxGraph, op: &Op, inputs: &[LoweredTensor]) -> Option<OnnxValue> {
    match op {
        Op::Matmul(_) => Some(matmul(graph, inputs)),
        Op::Conv(op) => Some(convolution(graph, "Conv", inputs, conv_attributes(op, ProductInputs::of(inputs).second))),
        Op::ConvInputGrad(op) => Some(transposed_convolution(graph, op, inputs)),
        Op::MaxPool(op) => pool(graph, &inputs[0], op.axes, PoolKind::Max),
        Op::AvgPool(op) => pool(graph, &inputs[0], op.axes, PoolKind::Average { count_padding: op.count_padding }),
        Op::Softmax(op) => {
            let x = inputs[0].expanded(graph);
            Some(graph.op(if op.log { "LogSoftmax" } else { "Softmax" }, &[&x]))
        }
        Op::Norm(op) => norm(graph, op, inputs),
        _ => None,
    }
}

fn matmul(graph: &mut OnnxGraph, inputs: &[LoweredTensor]) -> OnnxValue {
    let operands = expand_all(graph, inputs);
    let ProductInputs { first, second, bias } = ProductInputs::of(&operands[..]);
    let product = graph.op("MatMul", &[first, second]);
    match bias {
        Some(bias) => graph.op("Add", &[&product, bias]),
        None => product,
    }
}

fn convolution(
    graph: &mut OnnxGraph,
    op: &'static str,
    inputs: &[LoweredTensor],
    attributes: Vec<NamedAttribute>,
) -> OnnxValue {
    let operands = expand_all(graph, inputs);
    OnnxValue::output_of(graph.add_op(op, operands, attributes, 1), 0)
}

fn transposed_convolution(graph: &mut OnnxGraph, op: &ConvInputGrad, inputs: &[LoweredTensor]) -> OnnxValue {
    let ConvInputGrad { conv, size } = op;
    let filters = ProductInputs::of(inputs).second;
    // The entries at the end of an axis that no window of the forward convolution covers.
    let uncovered = |axis: usize| {
        let window_span = conv.dilation[axis] * (filters.shape[2 + axis] - 1) + 1;
        let [before, after] = conv.padding[axis];
        (before + size[axis] + after - window_span) % conv.stride[axis]
    };
    let mut attributes = conv_attributes(conv, filters);
    attributes.push(("output_padding", Attribute::ints(&[uncovered(0), uncovered(1)])));
    convolution(graph, "ConvTranspose", inputs, attributes)
}

fn conv_attributes(conv: &Conv, filters: &LoweredTensor) -> Vec<NamedAttribute> {
    let [[top, bottom], [left, right]] = conv.padding;
    vec![
        ("dilations", Attribute::ints(&conv.dilation)),
        ("group", Attribute::int(conv.groups)),
        ("kernel_shape", Attribute::ints(&filters.shape[2..])),
        ("pads", Attribute::ints(&[top, left, bottom, right])),
        ("strides", Attribute::ints(&conv.stride)),
    ]
}

#[derive(Clone, Copy, PartialEq)]
enum PoolKind {
    Max,
    Average { count_padding: bool },
}

/// The windows along one axis, in the only form that ONNX has.
#[derive(Clone, Copy, PartialEq)]
struct SlidingWindow {
    size: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    ceil: bool,
}

impl SlidingWindow {
    /// Windows of one entry, which leave an axis as it is.
    const IDENTITY: Self = Self { size: 1, stride: 1, padding: 0, dilation: 1, ceil: false };

    /// The windows on an axis of `len` entries. `None` if they are adaptive and differ in size.
    fn of(axis: PoolAxis, len: usize) -> Option<Self> {
        match axis {
            PoolAxis::Sliding { size, stride, padding, dilation, ceil } => {
                Some(Self { size, stride, padding, dilation, ceil })
            }
            // One window over a whole axis is lowered as a reduction, which works for any `len`.
            PoolAxis::Adaptive(1) => Some(Self::IDENTITY),
            PoolAxis::Adaptive(count) if len.is_multiple_of(count) => {
                Some(Self { size: len / count, stride: len / count, ..Self::IDENTITY })
            }
            PoolAxis::Adaptive(_) => None,
        }
    }
}

/// Pools the height and the width of `x`, which are its axes 2 and 3.
fn pool(graph: &mut OnnxGraph, x: &LoweredTensor, axes: [PoolAxis; 2], kind: PoolKind) -> Option<OnnxValue> {
    let height = SlidingWindow::of(axes[0], x.shape[2])?;
    let width = SlidingWindow::of(axes[1], x.shape[3])?;
    let ceil = height.ceil || width.ceil;
    let dilation = [height.dilation, width.dilation];
    // Runtimes disagree on the mean of a window that overhangs, and `AveragePool` has no dilation at this opset.
    if kind != PoolKind::Max && (ceil || dilation != [1; 2]) {
        return None;
    }

    let whole_axes: AxisSet = (2..4).filter(|axis| axes[axis - 2] == PoolAxis::Adaptive(1)).collect();
    let reduction = if kind == PoolKind::Max { Reduction::Max } else { Reduction::Mean };
    let reduced = reduce::fold(graph, Fold { reduction, axes: whole_axes }, x).value;
    if height == SlidingWindow::IDENTITY && width == SlidingWindow::IDENTITY {
        return Some(reduced);
    }

    let mut attributes = vec![
        ("ceil_mode", Attribute::int(ceil)),
        ("kernel_shape", Attribute::ints(&[height.size, width.size])),
        ("pads", Attribute::ints(&[height.padding, width.padding, height.padding, width.padding])),
        ("strides", Attribute::ints(&[height.stride, width.stride])),
    ];
    Some(match kind {
        PoolKind::Max => max_pool(graph, &reduced, x.dtype, &attributes, dilation),
        PoolKind::Average { count_padding } => {
            attributes.push(("count_include_pad", Attribute::int(count_padding)));
            graph.op_with("AveragePool", &[&reduced], &attributes)
        }
    })
}

/// ONNX Runtime's `MaxPool` passes over a NaN in a window, and gives the least finite number for a window of -∞.
///
/// To mend those windows, each element is also marked: NaN with NaN, -∞ with 0, and the rest with 1 or more. The sum of
/// a window's marks is then positive unless the window needs mending, and if it does, the sum's logarithm is its
/// maximum.
fn max_pool(
    graph: &mut OnnxGraph,
    x: &OnnxValue,
    dtype: DType,
    window: &[NamedAttribute],
    dilation: [usize; 2],
) -> OnnxValue {
    let mut dilated_window = window.to_vec();
    dilated_window.push(("dilations", Attribute::ints(&dilation)));
    let largest = graph.op_with("MaxPool", &[x], &dilated_window);
    let marks = emit_terms(graph, &[(x, dtype)], |x| x[0].gt(f64::NEG_INFINITY).cast(x[0].dtype()).maximum(x[0]));
    // `AveragePool` is the faster of the two sums, but has no dilation at this opset.
    let sums = if dilation == [1; 2] {
        graph.op_with("AveragePool", &[&marks], window)
    } else {
        dilated_window.push(("p", Attribute::Int(1)));
        graph.op_with("LpPool", &[&marks], &dilated_window)
    };
    emit_terms(graph, &[(&largest, dtype), (&sums, dtype)], |x| x[1].gt(0.0).select(x[0], x[1].log()))
}

/// Layer norm, and group and instance norm, which normalise all but the first two axes.
fn norm(graph: &mut OnnxGraph, op: &Norm, inputs: &[LoweredTensor]) -> Option<OnnxValue> {
    let NormInputs { x, weight, bias } = NormInputs::of(inputs);
    let axes = reduce::axis_list(op.axes);
    let &first_axis = axes.first()?;
    let normalises_last_axes = first_axis + axes.len() == x.shape.len();
    if !op.centred || !normalises_last_axes {
        return None;
    }
    let epsilon = ("epsilon", Attribute::Float(op.eps.to_f32()));

    let is_layer_norm = weight.shape[..] == x.shape[first_axis..] && bias.shape == weight.shape;
    if is_layer_norm {
        let inputs = [&x.expanded(graph), &weight.expanded(graph), &bias.expanded(graph)];
        return Some(graph.op_with("LayerNormalization", &inputs, &[("axis", Attribute::int(first_axis)), epsilon]));
    }
    if first_axis != 2 {
        return None;
    }
    // ONNX's op scales and shifts whole channels, but a group norm's weight and bias vary within its groups.
    let per_channel = |value: i32| OnnxValue::constant(Tensor::full(x.shape[1], value).cast(x.dtype));
    let inputs = [&x.expanded(graph), &per_channel(1), &per_channel(0)];
    let normalised = graph.op_with("InstanceNormalization", &inputs, &[epsilon]);
    let scaled = graph.op("Mul", &[&normalised, &weight.value]);
    Some(graph.op("Add", &[&scaled, &bias.value]))
}

/// Attention as tensor ops round a plain softmax, which is one ONNX op. For a query whose keys are all masked, that
/// gives NaN where we give zeros, so those rows are filled afterwards.
pub(super) fn attention(op: &Attention, inputs: &[&Tensor]) -> Result<Tensor> {
    let AttentionScores { v: values, scores, .. } = AttentionScores::new(op, op.inputs(inputs.iter().copied()))?;
    let y = scores.softmax(3).try_matmul(&values)?;
    let may_mask_all_keys = op.masked || op.limited || op.causal.is_some();
    Ok(if may_mask_all_keys { y.masked_fill(scores.max_axis(Keep(3)).eq(f64::NEG_INFINITY), 0.0) } else { y })
}
