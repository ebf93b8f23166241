//! The weight gradient: a matmul for each position, `[in, tiles] · [tiles, out]`, and one last transform.
//!
//! A task has a block of input channels, a block of output channels and a part of the tiles. Many tiles are transformed
//! by each task as it goes, and only the 3x3 results of the parts are stored and added. Few are transformed first.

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
use crate::partition::{AxisSplit, chunks_for, subranges, tasks_of_chunk};
use crate::product::{Epilogue, Factors, Product};
use crate::scratch::ThreadScratch;
use crate::simd::MAX_LANES;

/// The blocks that are fastest on a Zen 3 for 32 to 512 channels.
const MANY_TILES: BlockSizes = BlockSizes { tiles: 48, inputs: 64, outputs: 128 };
const FEW_TILES: BlockSizes = BlockSizes { tiles: 256, inputs: 48, outputs: 64 };
/// The most input channels of a task: a block, and a rest that is too short to be another.
const MAX_ROWS: usize = MANY_TILES.inputs + MAX_LANES;
/// Each part repeats the last transform. On a Zen 3, 16 tasks take up to 9% more time in all than 4.
const ENOUGH_TASKS: usize = 16;

pub(super) struct WinogradWeightGradient {
    tiling: ImageTiling,
    few_tiles: bool,
    rows: AxisSplit,
    columns: AxisSplit,
    parts: AxisSplit,
    /// The tiles that are transformed at once.
    depth: usize,
    chunks: usize,
}

impl WinogradWeightGradient {
    pub fn new(tiling: ImageTiling) -> Self {
        let (count, inputs, outputs) = (tiling.count(), tiling.input.channels, tiling.output.channels);
        let few_tiles = count <= tiling.tile.as_many_as(FEW_TILES.tiles) && inputs.max(outputs) > FEW_TILES.outputs;
        let sizes = if few_tiles { FEW_TILES } else { MANY_TILES };
        let (rows, columns) =
            (channel_blocks(inputs, sizes.inputs, LINE), channel_blocks(outputs, sizes.outputs, LINE));
        let wanted = chunks_for((count * tiling.tile.positions()) as f64 * (inputs * outputs) as f64);
        let blocks = rows.count * columns.count;
        let parts = AxisSplit::by_count(count, wanted.min(ENOUGH_TASKS).div_ceil(blocks).min(count / 32), 1);
        let depth = AxisSplit::by_len(parts.piece_len, sizes.tiles, 1).piece_len;
        Self { tiling, few_tiles, rows, columns, parts, depth, chunks: wanted.min(blocks * parts.count) }
    }

    fn parts(&self) -> SplitK {
        SplitK { partials: self.parts.count, rows: TAPS * self.rows.len, width: self.columns.len }
    }

    /// Writes a block of each tap of `result`, summed over `tiles`.
    ///
    /// # Safety
    /// The factors and `result` must be whole, with that block left to this call. The stacks must hold the largest
    /// blocks.
    unsafe fn fill(
        &self,
        factors: Factors<'_>,
        sources: &[TransformedTiles<'_>; 2],
        [part, row_block, column_block]: [usize; 3],
        stacks: &[MatrixStack; 3],
        result: *mut f32,
    ) {
        let (ImageTiling { isa, tile, .. }, tiles) = (self.tiling, &self.parts.piece(part));
        let (rows, columns) = (self.rows.piece(row_block), &self.columns.piece(column_block));
        let (sums, width, tap_len) = (&stacks[2], tile_width(isa), self.rows.len * self.columns.len);
        let taps = std::array::from_fn(|tap| result.wrapping_add(tap * tap_len).cast_const());
        // SAFETY: the caller's promise.
        unsafe {
            for block in subranges(tiles.clone(), self.depth) {
                let inputs = sources[0].tiles(block.clone(), row_block, &stacks[0]);
                let gradients = sources[1].tiles(block.clone(), column_block, &stacks[1]);
                let ahead: &[PrefetchRegion] = if block.end < tiles.end {
                    &sources.each_ref().map(|source| source.ahead(&block))
                } else {
                    let corner =
                        |tap: usize| MatrixView::row_major(taps[tap], self.columns.len).at(rows.start, columns.start);
                    &std::array::from_fn::<_, TAPS, _>(|tap| {
                        PrefetchRegion::block(corner(tap), rows.len(), columns.len())
                    })
                };
                self.tiling.multiply(ahead, |position| BlockProduct {
                    m: rows.len(),
                    k: block.len(),
                    n: columns.len(),
                    left: inputs.matrix(position.tile).transposed(),
                    right: Panels::row_major(gradients.table[position.tile], gradients.row, width),
                    target: sums.target(position.filter).accumulating(block.start > tiles.start || position.repeated),
                });
            }
            let mut reports = [AccuracyReport::default(); MAX_ROWS];
            let reports = &mut reports[..rows.len()];
            for (row, report) in rows.clone().zip(&mut *reports) {
                let to = TilePointers { table: &taps, offset: row * self.columns.len + columns.start, ahead: 0 };
                *report = apply(isa, tile, Transform::FilterGradient, sums.square(row - rows.start), to, columns.len());
            }
            if reports.iter().any(|report| report.suspects != 0) {
                repair::taps(&self.tiling, factors, [tiles, &rows, columns], reports, result);
            }
        }
    }
}

impl Product for WinogradWeightGradient {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let source = |transform, images, channels| {
            TransformedTiles::new(&self.tiling, transform, images, channels, self.few_tiles)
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
        self.parts().run(self.chunks, result, epilogue, &|chunk, copies, feed| {
            let mut local = ThreadScratch::new::<f32>(len);
            let mut scratch = local.slice(len);
            let stacks = sizes.map(|(count, size)| MatrixStack::carve(&mut scratch, count, size));
            for task in tasks_of_chunk(self.parts.count * self.rows.count * self.columns.count, self.chunks, chunk) {
                let (columns, rest) = (task % self.columns.count, task / self.columns.count);
                let (rows, part) = (rest % self.rows.count, rest / self.rows.count);
                let copy = copies.as_ptr().wrapping_add(part * self.parts().len());
                // SAFETY: the lengths were checked, and no two tasks have the same block of the same part.
                unsafe { self.fill(factors, &sources, [part, rows, columns], &stacks, copy) };
                let (rows, columns) = (self.rows.piece(rows), self.columns.piece(columns));
                for tap in (0..TAPS).map(|tap| tap * self.rows.len) {
                    feed.push(tap + rows.start..tap + rows.end, columns.clone());
                }
            }
        })
    }

    fn slots(&self) -> usize {
        self.parts().slots(self.chunks)
    }
}
