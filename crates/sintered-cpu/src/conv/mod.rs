//! Convolution and its two gradients: which method serves which shapes.
//!
//! [`patches`] and [`scatter`] serve every shape. [`winograd`] takes 3x3 filters where it saves time, [`depthwise`] and
//! [`merged`] take narrow groups, and [`turned`] takes input gradients with few channels.

mod depthwise;
mod geometry;
mod merged;
mod patches;
mod scatter;
#[cfg(test)]
mod tests;
mod turned;
mod winograd;

use depthwise::Depthwise;
use geometry::Geometry;
use merged::Merged;
use scatter::Scatter;
use sintered_ir::Spec;
use sintered_ir::op::Op;
use turned::Turned;

use crate::matmul::blocked::Blocked;
use crate::matmul::{Empty, all_f32};
use crate::product::Product;
use crate::simd::Isa;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Forward,
    InputGradient,
    WeightGradient,
}

/// The kernel for a convolution or one of its gradients, if it is all `f32`.
pub(crate) fn prepare(isa: Isa, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Option<Box<dyn Product>> {
    let (first, second, result) = (inputs[0].shape(), inputs[1].shape(), outputs[0].shape());
    let (form, conv, g) = match op {
        Op::Conv(conv) => (Form::Forward, conv, Geometry::new(conv, first, second, result)),
        Op::ConvInputGrad(op) => (Form::InputGradient, &op.conv, Geometry::new(&op.conv, result, second, first)),
        Op::ConvWeightGrad(op) => (Form::WeightGradient, &op.conv, Geometry::new(&op.conv, second, result, first)),
        _ => return None,
    };
    all_f32(conv.precision, inputs).then(|| match winograd::choose(isa, form, &g) {
        _ if outputs[0].numel() == 0 => Box::new(Empty),
        Some(tile) => winograd::prepare(isa, form, tile, &g),
        None if g.groups > 1 && g.inputs == 1 && g.outputs == 1 => Box::new(Depthwise::new(isa, form, g)),
        None => Merged::new(isa, form, g).map_or_else(|| direct(isa, form, g), |merged| Box::new(merged)),
    })
}

/// The method that serves every shape.
fn direct(isa: Isa, form: Form, g: Geometry) -> Box<dyn Product> {
    let problem = match form {
        Form::Forward => patches::forward(isa, g),
        Form::WeightGradient => patches::weight_gradient(isa, g),
        Form::InputGradient if g.is_pointwise() => patches::pointwise_input_gradient(g),
        Form::InputGradient => match Turned::new(isa, g) {
            Some(turned) => return Box::new(turned),
            None => return Box::new(Scatter::new(isa, g)),
        },
    };
    Box::new(Blocked::new(isa, problem))
}
