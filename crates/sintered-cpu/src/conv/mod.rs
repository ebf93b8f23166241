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
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Conv, ConvArrays, ConvDirection as Form, ProductInputs};
use turned::Turned;

use crate::matmul::EmptyProduct;
use crate::matmul::blocked::BlockedMatmul;
use crate::product::{PlanProduct, Product, require_unrounded_f32};
use crate::simd::Isa;

/// The kernel for a convolution or one of its gradients, if it is all `f32`.
pub(crate) fn select<'a>(
    isa: Isa,
    conv: &'a Conv,
    form: Form,
    inputs: &'a [Spec],
) -> Result<PlanProduct<'a>, NoKernel> {
    require_unrounded_f32(conv.precision, inputs)?;
    Ok(Box::new(move |output| {
        if output.numel() == 0 {
            return Box::new(EmptyProduct);
        }
        let ConvArrays { images, filters, result } = form.arrays(ProductInputs::of(inputs), output);
        prepare(isa, form, Geometry::new(conv, images.shape(), filters.shape(), result.shape()))
    }))
}

fn prepare(isa: Isa, form: Form, g: Geometry) -> Box<dyn Product> {
    match winograd::choose(isa, form, &g) {
        Some(tile) => winograd::prepare(isa, form, tile, &g),
        None if g.groups > 1 && g.inputs == 1 && g.outputs == 1 => Box::new(Depthwise::new(isa, form, g)),
        None => Merged::new(isa, form, g).map_or_else(|| direct(isa, form, g), |merged| Box::new(merged)),
    }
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
    Box::new(BlockedMatmul::new(isa, problem))
}
