//! Decides whether tiling a chain pays, and into how many tiles its batch is cut.

use super::chain::Chain;
use super::member::Member;
use crate::graph::Operand;
use crate::op::Op;
use crate::pipeline::TilingCosts;

/// How the batch is divided.
///
/// Members may count their rows differently. One may have a row for each of 64 images, and the next a row for each of
/// their pixels. So the batch is measured in *units*, as many as the greatest common divisor of those counts. Here a
/// unit is one image. A whole number of units is a whole number of rows for every member.
#[derive(Clone, Copy)]
pub(super) struct TileCount {
    /// In the whole batch.
    pub units: usize,
    /// In each tile but the last, which may have fewer.
    pub units_per_tile: usize,
}

impl TileCount {
    pub fn tiles(self) -> usize {
        self.units.div_ceil(self.units_per_tile)
    }

    /// The units in the last tile, if they are fewer than in the others.
    pub fn units_in_short_tile(self) -> Option<usize> {
        Some(self.units % self.units_per_tile).filter(|&rest| rest > 0)
    }

    /// How many of the `batch_rows` rows of an operand fall in a tile of `tile_units` units.
    pub fn rows_in_tile(self, batch_rows: usize, tile_units: usize) -> usize {
        batch_rows / self.units * tile_units
    }
}

/// About the fewest tiles that are as small as the chain requests. `None` if the chain should not be tiled.
pub(super) fn choose(chain: &Chain, costs: &TilingCosts) -> Option<TileCount> {
    if !keeps_a_large_value_in_cache(chain.members(), costs) {
        return None;
    }
    let (mut units, mut requested_tiles, mut max_tiles) = (0, 1, usize::MAX);
    for Member { footprint, request, .. } in chain.members() {
        units = greatest_common_divisor(units, footprint.rows);
        requested_tiles = requested_tiles.max(footprint.cut_bytes.div_ceil(chain.tile_bytes()));
        max_tiles = max_tiles.min(footprint.rows / request.min_rows);
    }
    let max_tiles = max_tiles.min(units);

    // The batch already fits in one tile.
    if requested_tiles == 1 {
        return None;
    }
    // There may be too few rows for that many tiles. Oversized tiles still beat none, but not if they are very few, or
    // if each overflows the cache several times.
    let is_oversized = max_tiles < requested_tiles;
    let fewest_oversized_tiles = costs.min_oversized_tiles.max(requested_tiles / costs.max_oversize_ratio);
    if is_oversized && max_tiles < fewest_oversized_tiles {
        return None;
    }

    // A short last tile needs a plan of its own, so a few more tiles are preferred if that makes them all equal.
    let most_preferred = max_tiles.min(requested_tiles + requested_tiles * costs.max_extra_tiles_percent / 100);
    let equal_tiles = (requested_tiles..most_preferred + 1).find(|&tiles| units.is_multiple_of(tiles));
    let tiles = equal_tiles.unwrap_or(requested_tiles.min(max_tiles));
    Some(TileCount { units, units_per_tile: units.div_ceil(tiles) })
}

/// Whether one member passes another a value that would not stay in cache without tiling.
fn keeps_a_large_value_in_cache(members: &[Member], costs: &TilingCosts) -> bool {
    for (index, producer) in members.iter().enumerate() {
        let is_large_result = |input: &Operand| {
            producer.node.output_index(input.value).is_some() && input.bytes() >= costs.min_uncached_bytes
        };
        let is_dense_product = producer.node.op.precision().is_some();
        for consumer in members[index + 1..].iter().take(costs.max_reuse_distance) {
            // Epilogue fusion hands the result of a product to a map in cache, with no need for tiles.
            let becomes_epilogue = is_dense_product && matches!(consumer.node.op, Op::Map(_));
            if !becomes_epilogue && consumer.node.inputs.iter().any(is_large_result) {
                return true;
            }
        }
    }
    false
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
