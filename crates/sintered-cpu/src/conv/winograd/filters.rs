//! The weight gradient: a matmul for each position, `[in, tiles] · [tiles, out]`, and one last transform.
//!
//! A task has a block of input channels, a block of output channels and a part of the tiles. Many tiles are transformed
//! by each task as it goes, and only the 3x3 results of the parts are stored and added. Few are transformed first.
//!
//! Those blocks and parts follow from the shapes alone. For more threads, several tasks share the input channels of one
//! block. The check of accuracy compares all of a block's channels, so it waits for the last of those tasks.

use std::ops::Range;
use std::sync::atomic::Ordering::AcqRel;

use sintered_ir::Fault;

use super::accuracy::AccuracyReport;
use super::repair;
use super::stack::{MatrixStack, TransformedTiles};
use super::tile::TAPS;
use super::tiling::{BlockSizes, ImageTiling, channel_blocks};
use super::transform::{TilePointers, Transform, apply};
use crate::matmul::microkernel::BlockProduct;
use crate::matmul::prefetch::PrefetchRegion;
use crate::matmul::split::SplitK;
use crate::matmul::view::{LINE, MatrixView, Panels, tile_width};
use crate::partition::{
    AxisSplit, BARRIER_WORK, CLEAR_GAIN, estimated_job_time, estimated_time, even_part, slots_for, subranges,
};
use crate::pool::Disjoint;
use crate::product::{Epilogue, Factors, Product};
use crate::scratch::{ThreadScratch, Workspace};
use crate::simd::MAX_LANES;

/// The blocks that are fastest on a Zen 3 for 32 to 512 channels.
const MANY_TILES: BlockSizes = BlockSizes { tiles: 48, inputs: 64, outputs: 128 };
const FEW_TILES: BlockSizes = BlockSizes { tiles: 256, inputs: 48, outputs: 64 };
/// The most input channels of a task: a block, and a rest that is too short to be another.
const MAX_ROWS: usize = MANY_TILES.inputs + MAX_LANES;
/// Each part repeats the last transform. On a Zen 3, 16 tasks take up to 9% more time in all than 4.
const ENOUGH_TASKS: usize = 16;
/// With fewer multiply-adds, moving the images and the result between cores can cost more than sharing a block saves.
const LEAST_WORK_TO_SHARE: f64 = 16.0 * BARRIER_WORK;
/// For many threads, up to this many elements of transformed tiles may be kept in memory.
const MAX_SHARED_ELEMENTS: usize = 5 << 20;

#[derive(Clone, Copy)]
pub(super) struct WinogradWeightGradient {
    tiling: ImageTiling,
    /// Whether the tiles are transformed first, for all tasks.
    shares_tiles: bool,
    rows: AxisSplit,
    columns: AxisSplit,
    parts: AxisSplit,
    /// The tiles that are transformed at once.
    depth: usize,
    /// How many tasks share each block of input channels.
    shares: usize,
}

impl WinogradWeightGradient {
    pub fn new(tiling: ImageTiling) -> Self {
        let (count, inputs, outputs) = (tiling.count(), tiling.input.channels, tiling.output.channels);
        let few_tiles = count <= tiling.tile.as_many_as(FEW_TILES.tiles) && inputs.max(outputs) > FEW_TILES.outputs;
        let sizes = if few_tiles { FEW_TILES } else { MANY_TILES };
        let (rows, columns) =
            (channel_blocks(inputs, sizes.inputs, LINE), channel_blocks(outputs, sizes.outputs, LINE));
        let wanted = slots_for(tiling.work());
        let blocks = rows.count * columns.count;
        let parts = AxisSplit::by_count(count, wanted.min(ENOUGH_TASKS).div_ceil(blocks).min(count / 32), 1);
        let depth = AxisSplit::by_len(parts.piece_len, sizes.tiles, 1).piece_len;
        Self { tiling, shares_tiles: few_tiles, rows, columns, parts, depth, shares: 1 }.fitted_to_threads()
    }

    fn fitted_to_threads(self) -> Self {
        if self.tiling.work() < LEAST_WORK_TO_SHARE {
            return self;
        }
        let can_share_tiles = self.transformed_elements() <= MAX_SHARED_ELEMENTS;
        let mut best = (CLEAR_GAIN * self.estimated_time(), self);
        for shares in 1..=self.rows.piece_len / LINE {
            for shares_tiles in [self.shares_tiles, self.shares_tiles || can_share_tiles] {
                let other = Self { shares, shares_tiles, ..self };
                if other.estimated_time() < best.0 {
                    best = (other.estimated_time(), other);
                }
            }
        }
        best.1
    }

    fn transformed_elements(&self) -> usize {
        self.tiling.count() * self.tiling.tile.positions() * (self.rows.len + self.columns.len)
    }

    fn blocks(&self) -> usize {
        self.parts.count * self.rows.count * self.columns.count
    }

    /// In multiply-adds. Each share of a block transforms or reads all of the block's gradients again.
    fn estimated_time(&self) -> f64 {
        // For each element of a tile that a task transforms, that it reads, and that is transformed for all tasks.
        let (own_cost, reading_cost, sharing_cost) = (16.0, 5.0, 26.0);

        let (rows, columns) = ((self.rows.piece_len / LINE).div_ceil(self.shares) * LINE, self.columns.piece_len);
        let products = (self.parts.piece_len * self.tiling.tile.positions()) as f64;
        let moving = (rows + columns) as f64 * if self.shares_tiles { reading_cost } else { own_cost };
        let tasks = estimated_time(self.blocks() * self.shares, products * ((rows * columns) as f64 + moving));
        tasks
            + if self.shares_tiles {
                estimated_job_time(sharing_cost * self.transformed_elements() as f64)
            } else {
                0.0
            }
    }

    /// One share of a block of input channels. It has a vector of them at least, or none.
    fn share(&self, block: &Range<usize>, share: usize) -> Range<usize> {
        let lines = even_part(block.len() / LINE, self.shares, share);
        let end = if share + 1 == self.shares { block.end } else { block.start + lines.end * LINE };
        block.start + lines.start * LINE..end
    }

    fn parts(&self) -> SplitK {
        SplitK::new(self.parts.count, [TAPS * self.rows.len, self.columns.len])
    }

    /// Writes these rows and columns of each tap of `result`, summed over `tiles`, and a report for each row.
    ///
    /// # Safety
    /// The factors and `result` must be whole, with that block left to this call. The stacks must hold the largest
    /// blocks.
    unsafe fn fill(
        &self,
        sources: &[TransformedTiles<'_>; 2],
        [tiles, rows, columns]: [&Range<usize>; 3],
        stacks: &[MatrixStack; 3],
        (result, reports): (*mut f32, &mut [AccuracyReport]),
    ) {
        let ImageTiling { isa, tile, .. } = self.tiling;
        let (sums, width, tap_len) = (&stacks[2], tile_width(isa), self.rows.len * self.columns.len);
        let taps = std::array::from_fn(|tap| result.wrapping_add(tap * tap_len).cast_const());
        // SAFETY: the caller's promise.
        unsafe {
            for block in subranges(tiles.clone(), self.depth) {
                let inputs = sources[0].tiles(block.clone(), rows.clone(), &stacks[0]);
                let gradients = sources[1].tiles(block.clone(), columns.clone(), &stacks[1]);
                let ahead: &[PrefetchRegion] = if block.end < tiles.end {
                    &sources.each_ref().map(|source| source.ahead(&block))
                } else {
                    let corner =
                        |tap: usize| MatrixView::row_major(taps[tap], self.columns.len).at(rows.start, columns.start);
                    &std::array::from_fn::<_, TAPS, _>(|tap| {
                        PrefetchRegion::block(corner(tap), rows.len(), columns.len())
                    })
                };
                self.tiling.multiply(ahead, [self.shares_tiles; 2], |position| BlockProduct {
                    m: rows.len(),
                    k: block.len(),
                    n: columns.len(),
                    left: inputs.matrix(position.tile).transposed(),
                    right: Panels::row_major(gradients.table[position.tile], gradients.row, width),
                    target: sums.target(position.filter).accumulating(block.start > tiles.start || position.repeated),
                });
            }
            for (row, report) in rows.clone().zip(reports) {
                let to = TilePointers { table: &taps, offset: row * self.columns.len + columns.start, ahead: 0 };
                *report = apply(isa, tile, Transform::FilterGradient, sums.square(row - rows.start), to, columns.len());
            }
        }
    }
}

impl Product for WinogradWeightGradient {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let source = |transform, images, channels| {
            TransformedTiles::new(&self.tiling, transform, images, channels, self.shares_tiles)
        };
        let inputs = source(Transform::Input, factors.second, self.rows)?;
        let sources = [inputs, source(Transform::OutputGradient, factors.first, self.columns)?];
        let (rows, columns, own) = (self.rows.longest(), self.columns.longest(), sources[0].scratch_matrices());
        let sizes = [
            (own, [self.depth, rows]),
            (own, [self.depth, columns]),
            (self.tiling.tile.filter_positions(), [rows, columns]),
        ];
        let len = sizes.iter().map(|&(count, size)| count * MatrixStack::pitch(size)).sum();
        let mut reports = Workspace::new::<AccuracyReport>(self.blocks() * MAX_ROWS)?;
        let reports = Disjoint::new(reports.slice::<AccuracyReport>());
        let mut finished_shares = Workspace::new::<u32>(self.blocks())?;
        let finished_shares = finished_shares.counters();

        let tasks = (self.blocks() * self.shares, self.tiling.work());
        self.parts().run(tasks, result, epilogue, &|tasks, copies, feed| {
            let mut local = ThreadScratch::new::<f32>(len);
            let mut scratch = local.slice(len);
            let stacks = sizes.map(|(count, size)| MatrixStack::carve(&mut scratch, count, size));
            for task in tasks {
                let (block, share) = (task / self.shares, task % self.shares);
                let (columns, rest) = (self.columns.piece(block % self.columns.count), block / self.columns.count);
                let (rows, part) = (self.rows.piece(rest % self.rows.count), rest / self.rows.count);
                let (tiles, own_rows) = (self.parts.piece(part), self.share(&rows, share));
                let copy = copies.as_ptr().wrapping_add(part * self.parts().len());
                let reports_of = |some: &Range<usize>| {
                    block * MAX_ROWS + (some.start - rows.start)..block * MAX_ROWS + (some.end - rows.start)
                };
                if !own_rows.is_empty() {
                    // SAFETY: the lengths were checked, and no two tasks have the same rows of the same block.
                    unsafe {
                        let to = (copy, reports.slice(reports_of(&own_rows)));
                        self.fill(&sources, [&tiles, &own_rows, &columns], &stacks, to);
                    }
                }
                if finished_shares[block].fetch_add(1, AcqRel) as usize + 1 < self.shares {
                    continue;
                }
                // SAFETY: every other task of this block has finished.
                unsafe {
                    let reports = reports.slice(reports_of(&rows));
                    if reports.iter().any(|report| report.suspects != 0) {
                        repair::taps(&self.tiling, factors, [&tiles, &rows, &columns], reports, copy);
                    }
                }
                for tap in (0..TAPS).map(|tap| tap * self.rows.len) {
                    feed.push(tap + rows.start..tap + rows.end, columns.clone());
                }
            }
        })
    }
}
