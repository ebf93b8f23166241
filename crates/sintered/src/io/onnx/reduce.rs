//! Reductions and running sums. ONNX leaves open what these do with NaN, with no elements and with very many, so each
//! gets the nodes that settle it.

use sintered_ir::AxisSet;
use sintered_ir::op::{Fold, Reduction};

use super::graph::{Attribute, Graph, Wire};
use super::lower::Value;
use super::scalar::written_out;
use crate::DType;

/// The most `f32`s that are added up as such. ONNX Runtime adds them one by one: two million tenths come out 1.5% short.
const LONGEST_SUM: usize = 8192;
/// Above this, not every integer is an `f64`, and ONNX Runtime reduces integers as those.
const LARGEST_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
const HALF_WORD: f64 = (1u64 << 32) as f64;

/// The reduced axes stay, with size 1.
pub(super) fn fold(graph: &mut Graph, Fold { reduction, axes }: Fold, value: &Value) -> Value {
    let x = value.whole(graph);
    if axes.is_empty() && reduction != Reduction::Variance {
        return Value::new(x, &value.shape, value.dtype);
    }
    let adds = matches!(reduction, Reduction::Sum | Reduction::Mean | Reduction::Variance);
    let is_long = adds && value.dtype.is_float() && !is_short(graph, axes.count(&value.shape));
    let dtype = match value.dtype {
        DType::Bool => DType::I32,
        _ if is_long => DType::F64,
        dtype => dtype,
    };
    let x = graph.cast(&x, value.dtype, dtype);
    let mean = |graph: &mut Graph, x: &Wire| {
        if is_long { long_mean(graph, x, axes) } else { over(graph, "ReduceMean", x, axes) }
    };
    let y = match reduction {
        Reduction::Sum if dtype == DType::I64 => integer_sum(graph, &x, axes),
        Reduction::Prod if dtype == DType::I64 => integer_product(graph, &x, axes),
        Reduction::Sum => over(graph, "ReduceSum", &x, axes),
        Reduction::Prod => over(graph, "ReduceProd", &x, axes),
        Reduction::Max => extreme(graph, "ReduceMax", (&x, dtype), axes),
        Reduction::Min => extreme(graph, "ReduceMin", (&x, dtype), axes),
        Reduction::Mean => mean(graph, &x),
        Reduction::Variance => {
            let centre = mean(graph, &x);
            let squares = written_out(graph, &[(&x, dtype), (&centre, dtype)], |x| (x[0] - x[1]) * (x[0] - x[1]));
            mean(graph, &squares)
        }
    };
    Value::new(graph.cast(&y, dtype, value.dtype), &axes.collapse(&value.shape), value.dtype)
}

pub(super) fn running_sum(graph: &mut Graph, value: &Value, axis: usize, reverse: bool) -> Wire {
    let is_long = value.dtype.is_float() && !is_short(graph, value.shape[axis]);
    let (x, dtype) = (value.whole(graph), if is_long { DType::F64 } else { value.dtype });
    let (x, axis) = (graph.cast(&x, value.dtype, dtype), Wire::number(axis as f64, DType::I64));
    let y = graph.with("CumSum", &[&x, &axis], vec![("reverse", Attribute::int(reverse))]);
    graph.cast(&y, dtype, value.dtype)
}

/// The index of the first NaN along an axis, or else of the first largest or smallest element.
pub(super) fn index_of_extreme(graph: &mut Graph, x: &Wire, dtype: DType, axis: usize, largest: bool) -> Wire {
    let search = |graph: &mut Graph, op, x: &Wire| graph.with(op, &[x], vec![("axis", Attribute::int(axis))]);
    let index = search(graph, if largest { "ArgMax" } else { "ArgMin" }, x);
    if !dtype.is_float() {
        return index;
    }
    let is_nan = graph.op("IsNaN", &[x]);
    let marks = graph.cast(&is_nan, DType::Bool, DType::I32);
    let first_nan = search(graph, "ArgMax", &marks);
    let has_nan = graph.with("GatherElements", &[&is_nan, &first_nan], vec![("axis", Attribute::int(axis))]);
    graph.op("Where", &[&has_nan, &first_nan, &index])
}

/// Whether a sum has a few elements, and the same number at every size.
fn is_short(graph: &mut Graph, count: usize) -> bool {
    graph.facts.steady((1..=LONGEST_SUM).contains(&count).then_some(count))
}

fn over(graph: &mut Graph, op: &'static str, x: &Wire, axes: AxisSet) -> Wire {
    // To ONNX, no axes means all of them.
    if axes.is_empty() { x.clone() } else { graph.op(op, &[x, &Wire::sizes(axes.iter())]) }
}

/// The mean of `f64`s. With none it is 0 / 0, where the runtime's own gives 0.
fn long_mean(graph: &mut Graph, x: &Wire, axes: AxisSet) -> Wire {
    let sizes = graph.sizes_of(x, axes.iter());
    let count = graph.op("ReduceProd", &[&sizes]);
    let (sum, count) = (over(graph, "ReduceSum", x, axes), graph.cast(&count, DType::I64, DType::F64));
    graph.op("Div", &[&sum, &count])
}

/// A sum of magnitudes is NaN just where some element is.
fn extreme(graph: &mut Graph, op: &'static str, (x, dtype): (&Wire, DType), axes: AxisSet) -> Wire {
    let y = over(graph, op, x, axes);
    if !dtype.is_float() {
        return y;
    }
    let magnitudes = over(graph, "ReduceL1", x, axes);
    let has_nan = graph.op("IsNaN", &[&magnitudes]);
    graph.op("Where", &[&has_nan, &magnitudes, &y])
}

/// Adds up the high and the low halves apart, so that each sum is exact.
fn integer_sum(graph: &mut Graph, x: &Wire, axes: AxisSet) -> Wire {
    let high = written_out(graph, &[(x, DType::I64)], |x| x[0] / HALF_WORD);
    let low = written_out(graph, &[(x, DType::I64), (&high, DType::I64)], |x| x[0] - x[1] * HALF_WORD);
    let [high, low] = [high, low].map(|half| over(graph, "ReduceSum", &half, axes));
    written_out(graph, &[(&high, DType::I64), (&low, DType::I64)], |x| x[0] * HALF_WORD + x[1])
}

/// The model fails where the product would have lost digits.
fn integer_product(graph: &mut Graph, x: &Wire, axes: AxisSet) -> Wire {
    let floats = graph.cast(x, DType::I64, DType::F64);
    let product = over(graph, "ReduceProd", &floats, axes);
    let inexact = written_out(graph, &[(&product, DType::F64)], |x| !x[0].abs().lt(LARGEST_EXACT));
    let zeros = graph.zeros_unless(&inexact, "a product of integers must be below 2^53".into());
    let product = graph.cast(&product, DType::F64, DType::I64);
    graph.op("Add", &[&product, &zeros])
}
