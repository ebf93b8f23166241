//! The methods that serve every shape, with as many multiplies as the definition has.

use sintered_ir::op::ConvDirection;

use super::col2im::Col2Im;
use super::flipped::FlippedConv;
use super::geometry::ConvGeometry;
use super::im2col;
use crate::matmul::blocked::BlockedMatmul;
use crate::product::Product;
use crate::simd::Isa;

pub(super) fn direct(isa: Isa, direction: ConvDirection, g: ConvGeometry) -> Box<dyn Product> {
    let problem = match direction {
        ConvDirection::Forward => im2col::forward(isa, g),
        ConvDirection::WeightGradient => im2col::weight_gradient(isa, g),
        ConvDirection::InputGradient if g.is_pointwise() => im2col::pointwise_input_gradient(g),
        ConvDirection::InputGradient => match FlippedConv::new(isa, g) {
            Some(flipped) => return Box::new(flipped),
            None => return Box::new(Col2Im::new(isa, g)),
        },
    };
    Box::new(BlockedMatmul::new(isa, problem))
}

/// The time of a call, in multiply-adds. It is fitted to timings on a Zen 5.
pub(super) fn work(isa: Isa, direction: ConvDirection, g: &ConvGeometry) -> f64 {
    let (read, written) =
        if direction == ConvDirection::InputGradient { (g.outputs, g.inputs) } else { (g.inputs, g.outputs) };
    let joined = if g.groups == 1 && g.x.dilation == 1 { g.x.taps } else { 1 };
    let vectors = if g.is_pointwise() { 0 } else { g.taps() / joined * (joined * read).div_ceil(isa.lanes()) };
    let row = 1.1 * crate::matmul::view::tile_row_work(isa.lanes(), crate::matmul::view::tile_width(isa), written);
    (g.output_pixels() * g.groups) as f64 * ((g.taps() * read) as f64 * row + 200.0 * vectors as f64 + 400.0)
}
