//! Cuts a nest into tiles and shares those among chunks, by its shape alone.
//!
//! Loops that every reduction keeps are shared freely, since their chunks add to different totals. Any further
//! parallelism comes from cutting the other loops into slots, each with totals of its own.

use std::ops::Range;

use super::fold::Folds;
use super::machine::STRIP;
use super::nest::{Loop, Nest};

/// Elements times instructions that are worth a chunk: about 8 µs on Zen 3.
const CHUNK_WORK: usize = 1 << 18;
const MAX_CHUNKS: usize = 128;
const MAX_SLOTS: usize = 16;
/// The most elements in a tile.
const TILE: usize = 1 << 14;
/// A tile has this many rows where it can. A transposed operand then uses whole cache lines, and a column total is
/// touched once for many elements.
const TALL: usize = 32;

/// One coordinate of the grid of tiles.
#[derive(Clone, Copy)]
struct Axis {
    count: usize,
    /// What one step adds to the outer index, the row and the column.
    step: [usize; 3],
}

pub(super) struct Split {
    free: Vec<Axis>,
    reduced: Vec<Axis>,
    parts: usize,
    pub slots: usize,
    tile: [usize; 2],
    size: [usize; 2],
}

fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.count).product()
}

/// Part `index` of `0..total` cut in `parts`.
fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| index * (total / parts) + index.min(total % parts);
    bound(index)..bound(index + 1)
}

impl Split {
    pub fn new(nest: &Nest, folds: &Folds, cost: usize) -> Self {
        let size = [nest.rows().size, nest.columns().size];
        let elements: usize = nest.0.iter().map(|l| l.size).product();
        let wanted = (elements.saturating_mul(cost) / CHUNK_WORK).clamp(1, MAX_CHUNKS);
        let wanted = if wanted > 1 { wanted.next_multiple_of(2) } else { 1 };

        let area = TILE.min(elements.div_ceil(wanted)).max(1).next_multiple_of(STRIP);
        let tall = nest.columns().strides.iter().any(|&stride| stride > 1)
            || folds.operands().any(|fold| nest.tile_strides(fold)[1] != 0);
        let columns =
            size[1].min((area / if tall { size[0].clamp(1, TALL) } else { 1 }).next_multiple_of(STRIP)).max(1);
        // Narrow rows are run several to a strip, so a tile holds a whole number of such groups.
        let rows = (area / columns).max(1).next_multiple_of(if columns < STRIP { STRIP } else { 1 });

        let mut span = count_outer(nest);
        let outer = nest.outer().iter().map(|l| {
            span /= l.size.max(1);
            (l, Axis { count: l.size, step: [span, 0, 0] })
        });
        let inner = [
            (nest.rows(), Axis { count: size[0].div_ceil(rows), step: [0, rows, 0] }),
            (nest.columns(), Axis { count: size[1].div_ceil(columns), step: [0, 0, columns] }),
        ];
        let is_free = |(l, _): &(&Loop, Axis)| folds.operands().all(|fold| l.strides[fold] != 0);
        let (free, reduced): (Vec<_>, Vec<_>) =
            outer.chain(inner).filter(|(_, axis)| axis.count != 1).partition(is_free);
        let [free, reduced] = [free, reduced].map(|axes| axes.into_iter().map(|(_, axis)| axis).collect::<Vec<_>>());

        // Slots come first when totals are few: each then walks a run of memory from end to end.
        let affordable = elements / (64 * folds.totals()).max(1);
        let slots = wanted.min(MAX_SLOTS).min(count(&reduced)).min(affordable).max(1);
        let parts = wanted.div_ceil(slots).min(count(&free)).max(1);
        Self { free, reduced, parts, slots, tile: [rows, columns], size }
    }

    pub fn chunks(&self) -> usize {
        self.parts * self.slots
    }

    /// Calls `visit` with the slot, outer index, rows and columns of each tile of a chunk.
    #[inline]
    pub fn for_each_tile(&self, chunk: usize, mut visit: impl FnMut(usize, usize, Range<usize>, Range<usize>)) {
        let locate = |axes: &[Axis], mut index: usize, mut at: [usize; 3]| {
            for axis in axes.iter().rev() {
                at = std::array::from_fn(|i| at[i] + index % axis.count * axis.step[i]);
                index /= axis.count;
            }
            at
        };
        let (slot, part) = (chunk / self.parts, chunk % self.parts);
        for free in share(count(&self.free), self.parts, part) {
            let origin = locate(&self.free, free, [0; 3]);
            for reduced in share(count(&self.reduced), self.slots, slot) {
                let [outer, row, column] = locate(&self.reduced, reduced, origin);
                let until = |axis: usize, start: usize| start..self.size[axis].min(start + self.tile[axis]);
                visit(slot, outer, until(0, row), until(1, column));
            }
        }
    }
}

fn count_outer(nest: &Nest) -> usize {
    nest.outer().iter().map(|l| l.size).product()
}
