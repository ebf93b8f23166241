//! Reductions and cumulative sums. ONNX leaves open what these do with NaN, with no elements and with very many, so
//! each gets the nodes that settle it.

use sintered_ir::AxisSet;
use sintered_ir::op::{Fold, Reduction};

use super::tensor::LoweredTensor;
use crate::DType;
use crate::io::onnx::graph::{Attribute, OnnxGraph, OnnxValue};
use crate::io::onnx::scalar::emit_terms;

/// A longer sum is taken in `f64`. ONNX Runtime adds elements one by one, so in `f32` two million tenths come
/// out 1.5% short.
const LONGEST_F32_SUM: usize = 8192;
/// Above this, not every integer is an `f64`, and ONNX Runtime reduces integers as those.
const LARGEST_EXACT_INTEGER: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
/// 2³², which divides an `i64` into its high and low halves.
const HALF_WORD: f64 = (1u64 << 32) as f64;

/// The reduced axes stay, with size 1.
pub(super) fn fold(graph: &mut OnnxGraph, Fold { reduction, axes }: Fold, input: &LoweredTensor) -> LoweredTensor {
    let x = input.expanded(graph);
    if axes.is_empty() && reduction != Reduction::Variance {
        return LoweredTensor::new(x, &input.shape, input.dtype);
    }
    let is_sum = matches!(reduction, Reduction::Sum | Reduction::Mean | Reduction::Variance);
    let is_long = is_sum && input.dtype.is_float() && !is_short(graph, axes.count(&input.shape));
    let dtype = match input.dtype {
        DType::Bool => DType::I32,
        _ if is_long => DType::F64,
        dtype => dtype,
    };
    let x = graph.cast(&x, input.dtype, dtype);
    let mean = |graph: &mut OnnxGraph, x: &OnnxValue| {
        if is_long { long_mean(graph, x, axes) } else { reduce_over(graph, "ReduceMean", x, axes) }
    };
    let y = match reduction {
        Reduction::Sum if dtype == DType::I64 => integer_sum(graph, &x, axes),
        Reduction::Prod if dtype == DType::I64 => integer_product(graph, &x, axes),
        Reduction::Sum => reduce_over(graph, "ReduceSum", &x, axes),
        Reduction::Prod => reduce_over(graph, "ReduceProd", &x, axes),
        Reduction::Max => extreme(graph, "ReduceMax", &x, dtype, axes),
        Reduction::Min => extreme(graph, "ReduceMin", &x, dtype, axes),
        Reduction::Mean => mean(graph, &x),
        Reduction::Variance => {
            let centre = mean(graph, &x);
            let squares = emit_terms(graph, &[(&x, dtype), (&centre, dtype)], |x| (x[0] - x[1]) * (x[0] - x[1]));
            mean(graph, &squares)
        }
    };
    LoweredTensor::new(graph.cast(&y, dtype, input.dtype), &axes.collapse(&input.shape), input.dtype)
}

pub(super) fn cumulative_sum(graph: &mut OnnxGraph, input: &LoweredTensor, axis: usize, reverse: bool) -> OnnxValue {
    let is_long = input.dtype.is_float() && !is_short(graph, input.shape[axis]);
    let dtype = if is_long { DType::F64 } else { input.dtype };
    let x = input.expanded(graph);
    let x = graph.cast(&x, input.dtype, dtype);
    let axis = OnnxValue::scalar(axis as f64, DType::I64);
    let y = graph.op_with("CumSum", &[&x, &axis], &[("reverse", Attribute::int(reverse))]);
    graph.cast(&y, dtype, input.dtype)
}

/// The index of the first NaN along an axis, or else of the first largest or smallest element.
pub(super) fn index_of_extreme(
    graph: &mut OnnxGraph,
    x: &OnnxValue,
    dtype: DType,
    axis: usize,
    largest: bool,
) -> OnnxValue {
    let index = graph.op_along(if largest { "ArgMax" } else { "ArgMin" }, &[x], axis);
    if !dtype.is_float() {
        return index;
    }
    let is_nan = graph.op("IsNaN", &[x]);
    let marks = graph.cast(&is_nan, DType::Bool, DType::I32);
    let first_nan = graph.op_along("ArgMax", &[&marks], axis);
    let has_nan = graph.op_along("GatherElements", &[&is_nan, &first_nan], axis);
    graph.op("Where", &[&has_nan, &first_nan, &index])
}

/// Whether a sum has a few elements, and the same number at every size.
fn is_short(graph: &mut OnnxGraph, count: usize) -> bool {
    graph.invariants.is_same_in_all_traces((1..=LONGEST_F32_SUM).contains(&count).then_some(count))
}

pub(super) fn axis_list(axes: AxisSet) -> Vec<usize> {
    axes.iter().collect()
}

fn reduce_over(graph: &mut OnnxGraph, op: &'static str, x: &OnnxValue, axes: AxisSet) -> OnnxValue {
    // To ONNX, no axes means all of them.
    if axes.is_empty() { x.clone() } else { graph.op(op, &[x, &OnnxValue::ints(&axis_list(axes))]) }
}

/// The mean of `f64`s. With none it is 0 / 0, where the runtime's own gives 0.
fn long_mean(graph: &mut OnnxGraph, x: &OnnxValue, axes: AxisSet) -> OnnxValue {
    let sizes = graph.sizes_of(x, &axis_list(axes));
    let count = graph.op("ReduceProd", &[&sizes]);
    let sum = reduce_over(graph, "ReduceSum", x, axes);
    let count = graph.cast(&count, DType::I64, DType::F64);
    graph.op("Div", &[&sum, &count])
}

/// The largest or smallest element, or NaN if there is one. A sum of magnitudes is NaN just where some element is.
fn extreme(graph: &mut OnnxGraph, op: &'static str, x: &OnnxValue, dtype: DType, axes: AxisSet) -> OnnxValue {
    let y = reduce_over(graph, op, x, axes);
    if !dtype.is_float() {
        return y;
    }
    let magnitudes = reduce_over(graph, "ReduceL1", x, axes);
    let has_nan = graph.op("IsNaN", &[&magnitudes]);
    graph.op("Where", &[&has_nan, &magnitudes, &y])
}

/// Adds up the high and the low halves apart, so that each sum is exact.
fn integer_sum(graph: &mut OnnxGraph, x: &OnnxValue, axes: AxisSet) -> OnnxValue {
    let high = emit_terms(graph, &[(x, DType::I64)], |x| x[0] / HALF_WORD);
    let low = emit_terms(graph, &[(x, DType::I64), (&high, DType::I64)], |x| x[0] - x[1] * HALF_WORD);
    let high = reduce_over(graph, "ReduceSum", &high, axes);
    let low = reduce_over(graph, "ReduceSum", &low, axes);
    emit_terms(graph, &[(&high, DType::I64), (&low, DType::I64)], |x| x[0] * HALF_WORD + x[1])
}

/// The model fails where the product would have lost digits.
fn integer_product(graph: &mut OnnxGraph, x: &OnnxValue, axes: AxisSet) -> OnnxValue {
    let floats = graph.cast(x, DType::I64, DType::F64);
    let product = reduce_over(graph, "ReduceProd", &floats, axes);
    let is_inexact = emit_terms(graph, &[(&product, DType::F64)], |x| !x[0].abs().lt(LARGEST_EXACT_INTEGER));
    let zeros = graph.fail_if(&is_inexact, "a product of integers must be below 2^53".into());
    let product = graph.cast(&product, DType::F64, DType::I64);
    graph.op("Add", &[&product, &zeros])
}
