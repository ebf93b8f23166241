//! Convolution and its two gradients: which method serves which shapes.
//!
//! | Method | Serves |
//! |---|---|
//! | [`winograd`] | 3x3 filters, where its cost model says that it saves time |
//! | [`depthwise`] | groups of one channel, if there are enough of them to fill half a vector |
//! | [`planar`] | groups with too few channels to fill a vector, where its cost model says that it saves time |
//! | [`indirect`] | any other input gradient, and the other directions unless pixels or input channels are few |
//! | [`im2col`] | the rest, and pointwise filters, which are a plain matmul |
//!
//! [`mod@direct`] chooses between the last two. [`double`] serves every shape in `f64`. A *tap* is one position of a filter.

mod addend;
mod depthwise;
mod direct;
mod double;
mod geometry;
mod im2col;
mod indirect;
mod planar;
#[cfg(test)]
mod tests;
mod winograd;

use depthwise::Depthwise;
use direct::direct;
use double::DoubleConv;
use geometry::ConvGeometry;
use planar::PlanarConv;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Conv, ConvArrays, ConvDirection, Op, Precision, ProductInputs};
use sintered_ir::{DType, Spec};

use crate::kernel::{OTHER_DTYPE, Selection, accept, require_elements};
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

/// The kernel for a convolution or one of its gradients whose result is `f64`. It takes no epilogue.
pub(crate) fn select_f64<'a>(isa: Isa, op: &Op, inputs: &[Spec], output: &Spec) -> Selection<'a> {
    let (conv, direction) = op.as_conv().expect("the op is a convolution or one of its gradients");
    if conv.precision != Precision::of(DType::F64) || inputs[0].dtype != DType::F64 {
        return Err(OTHER_DTYPE);
    }
    inputs.iter().chain([output]).try_for_each(require_elements)?;
    let ConvArrays { images, filters, result } = direction.arrays(ProductInputs::of(inputs), output);
    let g = ConvGeometry::new(conv, images.shape(), filters.shape(), result.shape());
    accept(move || Box::new(DoubleConv::new(isa, direction, g)))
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
