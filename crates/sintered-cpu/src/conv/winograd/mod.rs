//! 3x3 convolution with stride 1 by Winograd's minimal filtering, which needs 2.25 or 4 times fewer multiplies.

mod filters;
mod images;
mod stack;
mod tiling;
mod transform;

use tiling::Tiling;
pub(super) use transform::Tile;

use super::Form;
use super::geometry::{Axis, Geometry};
use crate::matmul::split::Cut;
use crate::product::Product;
use crate::simd::{Isa, MAX_LANES};

const TAPS: usize = 9;

/// The tile that is fastest for these shapes, unless the direct method is.
pub(super) fn choose(isa: Isa, form: Form, g: &Geometry) -> Option<Tile> {
    let fits = |axis: &Axis| axis.taps == 3 && axis.stride == 1 && axis.dilation == 1;
    if !(fits(&g.y) && fits(&g.x) && g.groups == 1 && g.inputs.min(g.outputs) >= MAX_LANES && g.input_pixels() > 0) {
        return None;
    }

    // In multiply-adds, fitted to timings on a Zen 3: for each position, the products, the transforms of a tile's
    // channels, the cost of a tile, the transform of the filters, and the cost of a call.
    let (pairs, channels) = ((g.inputs * g.outputs) as f64, (g.inputs + g.outputs) as f64);
    let cost = |tile: Tile| {
        let tiles = tiling(isa, form, tile, g).count().max(4) as f64;
        tile.positions() as f64 * (tiles * (pairs + 8.0 * channels + 200.0) + 12.0 * pairs + 2000.0)
    };
    let best = if cost(Tile::Four) < cost(Tile::Two) { Tile::Four } else { Tile::Two };
    (cost(best) < g.work() + 2.0 * TAPS as f64 * pairs).then_some(best)
}

/// Needs shapes that [`choose`] would consider.
pub(super) fn prepare(isa: Isa, form: Form, tile: Tile, g: &Geometry) -> Box<dyn Product> {
    let tiling = tiling(isa, form, tile, g);
    match form {
        Form::WeightGradient => Box::new(filters::WeightGradient::new(tiling)),
        _ => Box::new(images::Convolution::new(tiling, form == Form::InputGradient)),
    }
}

fn tiling(isa: Isa, form: Form, tile: Tile, g: &Geometry) -> Tiling {
    let forward = Tiling::new(isa, tile, g);
    if form == Form::InputGradient { forward.reversed() } else { forward }
}

/// Blocks of about `limit` channels that start at multiples of `unit`. The transforms need a whole vector, so a
/// shorter rest joins the last block.
fn channel_blocks(channels: usize, limit: usize, unit: usize) -> Cut {
    let cut = Cut::up_to(channels, limit, unit);
    Cut { count: cut.count - usize::from(cut.piece(cut.count - 1).len() < MAX_LANES), ..cut }
}
