//! Convolution and its two gradients: which method serves which shapes.
//!
//! | Method | Serves |
//! |---|---|
//! | [`winograd`] | 3x3 filters, where its cost model says that it saves time |
//! | [`depthwise`] | groups of one channel, if there are enough of them to fill half a vector |
//! | [`planar`] | groups with too few channels to fill a vector, where its cost model says that it saves time |
//! | [`im2col`] | any other forward pass or weight gradient |
//! | [`flipped`] | input gradients with stride 1 and few channels |
//! | [`col2im`] | any other input gradient |
//!
//! [`mod@direct`] chooses among the last three. A *tap* is one position of a filter.

mod addend;
mod col2im;
mod depthwise;
mod direct;
mod flipped;
mod geometry;
mod im2col;
mod planar;
#[cfg(test)]
mod tests;
mod winograd;

use depthwise::Depthwise;
use direct::direct;
use geometry::ConvGeometry;
use planar::PlanarConv;
use sintered_ir::Spec;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Conv, ConvArrays, ConvDirection, ProductInputs};

use crate::matmul::EmptyProduct;
use crate::product::{PlanProduct, Product, require_unrounded_f32};
use crate::simd::Isa;

/// The kernel for a convolution or one of its gradients, if it is all `f32`.
pub(crate) fn select<'a>(
    isa: Isa,
    conv: &'a Conv,
    direction: ConvDirection,
    inputs: &'a [Spec],
) -> Result<PlanProduct<'a>, NoKernel> {
    require_unrounded_f32(conv.precision, inputs)?;
    Ok(Box::new(move |output| {
        if output.numel() == 0 {
            return Box::new(EmptyProduct);
        }
        let ConvArrays { images, filters, result } = direction.arrays(ProductInputs::of(inputs), output);
        prepare(isa, direction, ConvGeometry::new(conv, images.shape(), filters.shape(), result.shape()))
    }))
}

/// The time of a call on one thread, in multiply-adds.
pub(crate) fn work(isa: Isa, conv: &Conv, direction: ConvDirection, inputs: &[Spec], output: &Spec) -> f64 {
    let ConvArrays { images, filters, result } = direction.arrays(ProductInputs::of(inputs), output);
    let g = ConvGeometry::new(conv, images.shape(), filters.shape(), result.shape());
    winograd::choose(isa, direction, &g).map_or(g.work(), |tile| winograd::work(isa, direction, tile, &g))
}

fn prepare(isa: Isa, direction: ConvDirection, g: ConvGeometry) -> Box<dyn Product> {
    if let Some(tile) = winograd::choose(isa, direction, &g) {
        return winograd::prepare(isa, direction, tile, &g);
    }
    let is_depthwise = g.groups > 1 && g.inputs == 1 && g.outputs == 1;
    if is_depthwise && 2 * g.groups >= isa.lanes() {
        return Box::new(Depthwise::new(isa, direction, g));
    }
    match PlanarConv::new(isa, direction, g) {
        Some(planar) if planar.work() < direct::work(isa, direction, &g) => Box::new(planar),
        _ => direct(isa, direction, g),
    }
}
