//! The methods that have their vectors along the written channels. Between them they serve every shape, with as many
//! multiplies as the definition has.

use sintered_ir::op::ConvDirection;

use super::geometry::ConvGeometry;
use super::im2col;
use super::indirect::{IndirectConv, IndirectWeightGradient};
use crate::matmul::blocked::BlockedMatmul;
use crate::matmul::view::{tile_row_work, tile_width};
use crate::product::Product;
use crate::simd::Isa;

pub(super) fn direct(isa: Isa, direction: ConvDirection, g: ConvGeometry) -> Box<dyn Product> {
    let problem = match (direction, reads_in_place(direction, &g)) {
        (ConvDirection::Forward | ConvDirection::InputGradient, true) => {
            return Box::new(IndirectConv::new(isa, direction, g));
        }
        (ConvDirection::WeightGradient, true) => return Box::new(IndirectWeightGradient::new(isa, g)),
        (ConvDirection::Forward, false) => im2col::forward(isa, g),
        (ConvDirection::InputGradient, false) => im2col::pointwise_input_gradient(g),
        (ConvDirection::WeightGradient, false) => im2col::weight_gradient(isa, g),
    };
    Box::new(BlockedMatmul::new(isa, problem))
}

/// Whether [`super::indirect`] serves the shapes, and not [`im2col`].
fn reads_in_place(direction: ConvDirection, g: &ConvGeometry) -> bool {
    /// A shorter run of a tile's depth does not repay finding its addresses.
    const LEAST_RUN: usize = 16;
    /// With fewer pixels the time goes to the filters, which the blocked matmul fetches ahead.
    const LEAST_PIXELS: usize = 512;

    let has_long_runs = g.inputs >= LEAST_RUN && g.output_pixels() >= LEAST_PIXELS && g.input_pixels() > 0;
    match direction {
        _ if g.is_pointwise() => false,
        ConvDirection::Forward => has_long_runs,
        ConvDirection::InputGradient => true,
        ConvDirection::WeightGradient => has_long_runs && 2 * g.x.output >= LEAST_RUN,
    }
}

/// The time of a call, in multiply-adds. It is fitted to timings on a Zen 5.
pub(super) fn work(isa: Isa, direction: ConvDirection, g: &ConvGeometry) -> f64 {
    /// For one pixel of one group: finding the address for a tap, gathering a vector of patches, and storing the results.
    const ADDRESS: f64 = 100.0;
    const GATHER: f64 = 200.0;
    const STORE: f64 = 200.0;

    let (read, written) = g.read_and_written(direction);
    let fetching = match direction {
        _ if g.is_pointwise() => 0.0,
        _ if reads_in_place(direction, g) => ADDRESS * g.taps() as f64,
        _ => {
            let joined = im2col::joined_taps(g);
            GATHER * (g.taps() / joined * (joined * read).div_ceil(isa.lanes())) as f64
        }
    };
    let products = 1.1 * (g.taps() * read) as f64 * tile_row_work(isa.lanes(), tile_width(isa), written);
    let written_pixels = if direction == ConvDirection::InputGradient { g.input_pixels() } else { g.output_pixels() };
    g.groups as f64 * (g.output_pixels() as f64 * (products + fetching) + STORE * written_pixels as f64)
}
