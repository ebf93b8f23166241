//! Cuts a map's loops into tiles, and groups those into tasks.
//!
//! Loops that every reduction keeps are shared freely, since their tasks add to different totals. Any further
//! parallelism comes from cutting the other loops into slots, each with totals of its own. The tiles and the slots of a
//! map with reductions follow from its shape alone. Where slots are few, totals along the columns are cut too.

use std::ops::Range;

use super::call::MapTile;
use super::feeder::least_reduced_area;
use super::interpreter::STRIP;
use super::loops::{LoopNest, MapLoop};
use super::prepared::{Evaluator, PreparedMap};
use super::totals::Reductions;
use crate::partition::{chunks_for, even_part, slots_for, tasks_to_fill_threads};
use crate::simd::MAX_LANES;

/// Each slot's totals are cleared and merged, which this many elements for each of them hide.
const ELEMENTS_PER_TOTAL: usize = 64;
/// Work that is worth fewer slots than this gains too little from threads to repay any.
const LEAST_SLOTS: usize = 8;
/// Slots beyond this many help only a large machine, so each of their totals needs this many multiply-adds to hide it.
const FEW_SLOTS: usize = 16;
const WORK_PER_TOTAL: f64 = 2500.0;
/// The most elements in a tile, unless all are single bytes.
const TILE: usize = 1 << 14;
/// A tile has this many rows where it can, if it has totals for its columns. Each is then touched once for many elements.
const TALL: usize = 32;
/// With a transposed operand it is about square, so that both ways it has runs of several cache lines.
const SQUARE: usize = 128;

/// Where a tile starts, or how far it is from another.
#[derive(Clone, Copy)]
struct TileOrigin {
    outer: usize,
    row: usize,
    column: usize,
}

const NO_MOVE: TileOrigin = TileOrigin { outer: 0, row: 0, column: 0 };

/// One axis of the grid of tiles.
#[derive(Clone, Copy)]
struct GridAxis {
    tiles: usize,
    /// From one tile to the next along it.
    step: TileOrigin,
    /// That of its loop.
    depth: usize,
}

/// A task is one tile of the free axes, for one slot's share of the reduced axes.
pub(super) struct TileGrid {
    /// The axes that every reduction keeps, and those that some reduction runs along.
    free: Vec<GridAxis>,
    reduced: Vec<GridAxis>,
    pub slots: usize,
    /// In multiply-adds.
    pub work: f64,
    /// The rows and columns of a tile, and of the two innermost loops.
    tile: [usize; 2],
    size: [usize; 2],
}

fn tile_count(axes: &[GridAxis]) -> usize {
    axes.iter().map(|axis| axis.tiles).product()
}

/// The origin of tile number `index` along `axes`, counted from `origin`.
#[inline]
fn locate(axes: &[GridAxis], mut index: usize, mut origin: TileOrigin) -> TileOrigin {
    for &GridAxis { tiles, step, .. } in axes.iter().rev() {
        let along = index % tiles;
        index /= tiles;
        origin.outer += along * step.outer;
        origin.row += along * step.row;
        origin.column += along * step.column;
    }
    origin
}

/// The rows and columns of a tile of about `area` elements.
fn tile_size(loops: &LoopNest, reductions: &Reductions, area: usize) -> [usize; 2] {
    let has_transposed_operand = loops.columns().strides.iter().any(|&stride| stride > 1);
    let has_column_totals = reductions.operands().any(|output| loops.tile_strides(output)[1] != 0);
    let wanted_rows = if has_transposed_operand {
        SQUARE
    } else if has_column_totals {
        TALL
    } else {
        1
    };
    let least_rows = loops.rows().size.clamp(1, wanted_rows);
    let columns = loops.columns().size.min((area / least_rows).next_multiple_of(STRIP)).max(1);
    // Narrow rows are run several to a strip, and transposed ones in squares. A tile holds a whole number of such groups.
    let group = if columns < STRIP {
        STRIP
    } else if has_transposed_operand {
        MAX_LANES
    } else {
        1
    };
    let rows = (area / columns).max(1).next_multiple_of(group);
    [rows, columns]
}

/// Tiles along an outer loop that lies within their columns in memory share cache lines. They should all fit in cache.
fn largest_area(PreparedMap { loops, specs, .. }: &PreparedMap) -> usize {
    let has_only_bytes = specs.iter().all(|spec| spec.dtype.size() == 1 || spec.is_uniform());
    let tile = if has_only_bytes { 4 * TILE } else { TILE };
    let within = loops.outer().iter().filter(|outer| outer.depth > loops.columns().depth);
    (tile / within.map(|outer| outer.size.max(1)).product::<usize>()).max(TILE / 8)
}

impl TileGrid {
    pub fn new(map: &PreparedMap, work_per_element: f64) -> Self {
        let PreparedMap { loops, reductions, evaluator, .. } = map;
        let size = [loops.rows().size, loops.columns().size];
        let outer_steps: usize = loops.outer().iter().map(|outer| outer.size).product();
        let elements = outer_steps * size[0] * size[1];
        let work = elements as f64 * work_per_element;
        let wanted_tasks = match slots_for(2.0 * work) {
            _ if reductions.is_empty() => chunks_for(work),
            slots if slots < LEAST_SLOTS => 1,
            slots => slots,
        };
        let is_kept_by_all = |of: &MapLoop| reductions.operands().all(|output| of.strides[output] != 0);
        let sums_columns = !reductions.is_empty() && is_kept_by_all(loops.columns()) && !is_kept_by_all(loops.rows());

        // Slots come first when totals are few: each then walks a run of memory from end to end.
        let hidden_slots = (elements / (ELEMENTS_PER_TOTAL * reductions.totals()).max(1)).max(1);
        let well_hidden_slots = (work / (WORK_PER_TOTAL * reductions.totals().max(1) as f64)) as usize;
        let affordable_slots = hidden_slots.min(1 << well_hidden_slots.max(FEW_SLOTS).ilog2());
        let uncut_tasks = if sums_columns { affordable_slots * outer_steps.max(1) } else { usize::MAX };
        let least_area = if reductions.is_empty() { 1 } else { least_reduced_area(size[1]).max(1) };
        let area = elements.div_ceil(wanted_tasks.min(uncut_tasks)).max(least_area).min(largest_area(map));
        let area = area.next_multiple_of(STRIP);
        let [rows, mut columns] = tile_size(loops, reductions, area);
        if sums_columns {
            // Narrow tiles are slow. Machine code sums a column alike in any tile, so it needs them only for many threads.
            let tasks = match evaluator {
                Evaluator::Jit(..) => 2 * tasks_to_fill_threads(work),
                _ => wanted_tasks.min(2 * FEW_SLOTS),
            };
            columns = columns.min(size[1].div_ceil(tasks.div_ceil(uncut_tasks)).next_multiple_of(STRIP)).max(1);
        }

        let (mut free, mut reduced) = (Vec::new(), Vec::new());
        let mut add_axis = |of: &MapLoop, tiles: usize, step: TileOrigin| {
            let axes = if is_kept_by_all(of) { &mut free } else { &mut reduced };
            if tiles != 1 {
                axes.push(GridAxis { tiles, step, depth: of.depth });
            }
        };
        let mut steps_within = outer_steps;
        for outer in loops.outer() {
            steps_within /= outer.size.max(1);
            add_axis(outer, outer.size, TileOrigin { outer: steps_within, ..NO_MOVE });
        }
        add_axis(loops.rows(), size[0].div_ceil(rows), TileOrigin { row: rows, ..NO_MOVE });
        add_axis(loops.columns(), size[1].div_ceil(columns), TileOrigin { column: columns, ..NO_MOVE });
        // Tiles that are neighbours in memory run one after another.
        free.sort_by_key(|axis| axis.depth);
        reduced.sort_by_key(|axis| axis.depth);

        let slots = wanted_tasks.min(tile_count(&reduced)).min(affordable_slots).max(1);
        Self { free, reduced, slots, work, tile: [rows, columns], size }
    }

    pub fn tasks(&self) -> usize {
        tile_count(&self.free) * self.slots
    }

    #[inline]
    pub fn for_each_tile(&self, tasks: Range<usize>, mut visit: impl FnMut(MapTile)) {
        let (free_tiles, reduced_tiles) = (tile_count(&self.free), tile_count(&self.reduced));
        for task in tasks {
            let (slot, origin) = (task / free_tiles, locate(&self.free, task % free_tiles, NO_MOVE));
            for reduced in even_part(reduced_tiles, self.slots, slot) {
                let TileOrigin { outer, row, column } = locate(&self.reduced, reduced, origin);
                let rows = row..self.size[0].min(row + self.tile[0]);
                let columns = column..self.size[1].min(column + self.tile[1]);
                visit(MapTile { slot, outer, rows, columns });
            }
        }
    }
}
