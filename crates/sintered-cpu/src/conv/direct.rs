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
