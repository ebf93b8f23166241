//! 3x3 convolution by Winograd's minimal filtering (Lavin and Gray), which needs up to four times fewer multiplies.

mod audit;
mod filters;
mod images;
mod repair;
mod stack;
mod tile;
mod tiling;
mod transform;

pub(super) use tile::Tile;
use tiling::Tiling;

use super::Form;
use super::geometry::{Axis, Geometry};
use crate::partition::AxisSplit;
use crate::product::Product;
use crate::simd::{Isa, MAX_LANES};

const TAPS: usize = 9;

/// The tiles that can serve these shapes.
pub(super) fn candidates(form: Form, g: &Geometry) -> &'static [Tile] {
    let both = |test: fn(&Axis) -> bool| test(&g.y) && test(&g.x);
    let dense = g.groups == 1 && g.inputs.min(g.outputs) >= MAX_LANES && g.input_pixels() > 0;
    match form {
        _ if !(dense && both(|axis| axis.taps == 3 && axis.dilation == 1)) => &[],
        _ if both(|axis| axis.stride == 1) => &[Tile::Two, Tile::Four],
        Form::Forward | Form::WeightGradient if both(|axis| axis.stride == 2) => &[Tile::Strided],
        Form::InputGradient if both(|axis| axis.stride == 2 && axis.padding == 1) => &[Tile::StridedBack],
        _ => &[],
    }
}

/// The tile that is fastest for these shapes, unless the direct method is.
pub(super) fn choose(isa: Isa, form: Form, g: &Geometry) -> Option<Tile> {
    // In multiply-adds, fitted to timings on a Zen 3. Each position of each tile costs its products, the transforms of
    // its channels and a constant; each position of the filters costs their transform and a constant.
    let (pairs, channels) = (g.inputs as f64 * g.outputs as f64, (g.inputs + g.outputs) as f64);
    let cost = |tile: Tile| {
        let positions = tile.positions() as f64 * Tiling::new(isa, form, tile, g).count().max(4) as f64;
        positions * (pairs + 8.0 * channels + 200.0) + tile.filter_positions() as f64 * (12.0 * pairs + 2000.0)
    };
    let best = candidates(form, g).iter().copied().min_by(|&a, &b| cost(a).total_cmp(&cost(b)));
    best.filter(|&tile| cost(tile) < g.work() + 2.0 * TAPS as f64 * pairs)
}

/// `tile` must be one of the [`candidates`].
pub(super) fn prepare(isa: Isa, form: Form, tile: Tile, g: &Geometry) -> Box<dyn Product> {
    let tiling = Tiling::new(isa, form, tile, g);
    match form {
        Form::WeightGradient => Box::new(filters::WeightGradient::new(tiling)),
        _ => Box::new(images::Convolution::new(tiling, form == Form::InputGradient)),
    }
}

/// Blocks of about `limit` channels that start at multiples of `unit`. The transforms need a whole vector, so a
/// shorter rest joins the last block.
fn channel_blocks(channels: usize, limit: usize, unit: usize) -> AxisSplit {
    let cut = AxisSplit::by_len(channels, limit, unit);
    AxisSplit { count: cut.count - usize::from(cut.piece(cut.count - 1).len() < MAX_LANES), ..cut }
}
