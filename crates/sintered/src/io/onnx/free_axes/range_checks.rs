//! The nodes that make a model fail, with a message, when a free axis has a size that it is not known to be right for.

use super::axis::{FreeAxis, SizeRange};
use crate::DType;
use crate::io::onnx::graph::{ALLOW_ZERO, OnnxGraph, OnnxValue};
use crate::io::onnx::scalar::emit_terms;

/// Makes every output depend on a check that each free axis is within its one of `ranges`. Afterwards each output comes
/// from a node of its own, which can take its name.
pub(super) fn add(graph: &mut OnnxGraph, axes: &[FreeAxis], ranges: &[SizeRange]) {
    graph.source_op = "output";
    // A zero that can be computed only if all checks pass.
    let mut checked_zero = None;
    for (index, axis) in axes.iter().enumerate() {
        let zero = check_axis(graph, axis, ranges[index]);
        checked_zero = Some(match &checked_zero {
            Some(earlier) => graph.op("Add", &[earlier, &zero]),
            None => zero,
        });
    }
    for index in 0..graph.outputs.len() {
        let y = graph.outputs[index].value.clone();
        graph.outputs[index].value = match &checked_zero {
            None => graph.op("Identity", &[&y]),
            // Adding the zero to the shape, and not to the values, works for any dtype and touches no element.
            Some(zero) => {
                let shape = graph.op("Shape", &[&y]);
                let shape = graph.op("Add", &[&shape, zero]);
                graph.op_with("Reshape", &[&y, &shape], &[ALLOW_ZERO])
            }
        };
    }
}

fn check_axis(graph: &mut OnnxGraph, axis: &FreeAxis, SizeRange { least, most }: SizeRange) -> OnnxValue {
    let size = graph.sizes_of(&OnnxValue::Input(axis.input), &[axis.axis_of_input]);
    let (lower_bound, upper_bound) = (OnnxValue::ints(&[least]), OnnxValue::ints(&[most]));
    let operands = [(&size, DType::I64), (&lower_bound, DType::I64), (&upper_bound, DType::I64)];
    let is_outside = emit_terms(graph, &operands, |x| x[0].lt(x[1]) | x[0].gt(x[2]));
    graph.fail_if(&is_outside, format!("the axis {} must have a size from {least} to {most}", axis.name))
}
