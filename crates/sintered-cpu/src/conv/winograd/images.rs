//! The forward convolution and the input gradient: each is a matmul for each position, `[tiles, in] · [in, out]`.
//!
//! Whichever is smaller of the filters and the images is transformed first, for all tasks. Each task transforms its
//! share of the other a block at a time, and uses the block while it is in cache.

use std::ops::Range;

use sintered_ir::Fault;

use super::accuracy::AccuracyReport;
use super::repair;
use super::stack::{MatrixStack, TransformedTiles};
use super::tile::{MAX_POSITIONS, TAPS};
use super::tiling::{BlockSizes, ImageTiling, MAX_CHANNELS, ZEROS, channel_blocks};
use super::transform::{Transform, apply};
use crate::matmul::epilogue_feed::EpilogueFeed;
use crate::matmul::microkernel::BlockProduct;
use crate::matmul::pack::{PackedFormat, pack};
use crate::matmul::prefetch::PrefetchRegion;
use crate::matmul::split::SplitK;
use crate::matmul::view::{LINE, MatrixView, Panels, TILE_ROWS, tile_width};
use crate::partition::{AxisSplit, chunks_for, tasks_of_chunk};
use crate::pool::{self, Disjoint};
use crate::product::{Epilogue, Factors, Packing, Product};
use crate::scratch::{ThreadScratch, Workspace};

/// With these blocks, and the unit widths in [`WinogradConv::new`], a Zen 3's times for 64 to 512 channels are within
/// about 7% of the best blocks', which leave fewer tasks.
const MANY_TILES: BlockSizes = BlockSizes { tiles: 24, inputs: 128, outputs: 128 };
const FEW_TILES: BlockSizes = BlockSizes { tiles: 128, inputs: 64, outputs: 32 };
/// The most tiles of a task.
const MAX_TILES: usize = FEW_TILES.tiles.next_multiple_of(TILE_ROWS);
/// Up to this many pairs of channels, the filters are transformed first however few the tiles.
const SMALL_FILTERS: usize = 8192;
/// The most elements of transformed filters that are worth keeping: they should stay in a shared cache.
const KEPT: usize = 3 << 20;

pub(super) struct WinogradConv {
    tiling: ImageTiling,
    /// Whether the filters are read flipped and transposed.
    flipped: bool,
    /// Whether the images are transformed first, rather than the filters.
    few_tiles: bool,
    /// A task is a block of tiles and a block of output channels.
    tiles: AxisSplit,
    columns: AxisSplit,
    /// The filters are transformed in units of a block of input channels by `unit_width` output channels.
    depth: AxisSplit,
    unit_width: usize,
    tile_width: usize,
    chunks: usize,
}

/// The scratch memory of a chunk.
struct ChunkScratch {
    inputs: MatrixStack,
    sums: MatrixStack,
    taps: MatrixStack,
    filters: MatrixStack,
    /// Takes the outputs of a tile that lie outside the image.
    discard: *mut f32,
}

impl WinogradConv {
    pub fn new(tiling: ImageTiling, flipped: bool) -> Self {
        let (count, inputs, outputs) = (tiling.count(), tiling.input.channels, tiling.output.channels);
        let (positions, tile_width) = (tiling.tile.positions(), tile_width(tiling.isa));
        let few_tiles = count < outputs && inputs * outputs > SMALL_FILTERS;
        let (sizes, least_unit_width) = if few_tiles { (FEW_TILES, 32usize) } else { (MANY_TILES, 64) };
        let unit_width = least_unit_width.next_multiple_of(tile_width);
        let depth = channel_blocks(inputs, sizes.inputs, LINE);
        let columns = channel_blocks(outputs, sizes.outputs, unit_width);
        let tiles =
            if few_tiles { sizes.tiles } else { tiling.tile.as_many_as(sizes.tiles).next_multiple_of(TILE_ROWS) };
        let tiles = AxisSplit::by_len(count, tiles, TILE_ROWS);
        let chunks =
            chunks_for((count * positions) as f64 * (inputs * outputs) as f64).min(tiles.count * columns.count);
        Self { tiling, flipped, few_tiles, tiles, columns, depth, unit_width, tile_width, chunks }
    }

    /// The `[in, out]` matrix of a tap.
    fn tap(&self, filters: &[f32], tap: usize) -> MatrixView {
        let (inputs, outputs) = (self.tiling.input.channels, self.tiling.output.channels);
        match self.flipped {
            false => MatrixView::row_major(filters[tap * inputs * outputs..].as_ptr(), outputs),
            true => MatrixView::row_major(filters[(TAPS - 1 - tap) * inputs * outputs..].as_ptr(), inputs).transposed(),
        }
    }

    fn unit_size(&self) -> [usize; 2] {
        [self.depth.longest(), self.unit_width]
    }

    fn unit_len(&self) -> usize {
        self.tiling.tile.filter_positions() * MatrixStack::pitch(self.unit_size())
    }

    fn units_across(&self) -> usize {
        self.tiling.output.channels.div_ceil(self.unit_width)
    }

    /// The input and output channels of a unit. Units are numbered by their input channels first.
    fn unit(&self, number: usize) -> [Range<usize>; 2] {
        let column = number % self.units_across() * self.unit_width;
        [
            self.depth.piece(number / self.units_across()),
            column..self.tiling.output.channels.min(column + self.unit_width),
        ]
    }

    fn packed_len(&self) -> usize {
        self.depth.count * self.units_across() * self.unit_len()
    }

    /// Makes the panels of a unit for each position.
    ///
    /// # Safety
    /// `filters` must be whole, and both stacks have the size of a unit.
    unsafe fn transform_unit(&self, filters: &[f32], number: usize, taps: &MatrixStack, to: &MatrixStack) {
        let (ImageTiling { isa, tile, .. }, [depth, columns]) = (self.tiling, self.unit(number));
        // SAFETY: the unit lies in the filters, and its panels fit in each matrix of the stacks.
        unsafe {
            for tap in 0..TAPS {
                let from = self.tap(filters, tap).at(depth.start, columns.start);
                let panels = Panels::packed(taps.table[tap], depth.len(), self.tile_width);
                pack(isa, from, depth.len(), columns.len(), panels);
            }
            let len = depth.len() * columns.len().next_multiple_of(self.tile_width);
            apply(isa, tile, Transform::Filter, taps.square(0), to.square(0), len);
        }
    }

    fn packed_unit(&self, packed: *const f32, number: usize) -> MatrixStack {
        MatrixStack::new(packed.wrapping_add(number * self.unit_len()), self.unit_size())
    }

    /// Fills `stacks.sums` for one task.
    ///
    /// # Safety
    /// The factors must be whole.
    unsafe fn multiply(
        &self,
        factors: Factors<'_>,
        source: &TransformedTiles<'_>,
        [tiles, columns]: [&Range<usize>; 2],
        stacks: &ChunkScratch,
        result: *const f32,
    ) {
        let (tiling, across) = (&self.tiling, self.units_across());
        let units = columns.start / self.unit_width..columns.end.div_ceil(self.unit_width);
        for (block, depth) in self.depth.pieces().enumerate() {
            // SAFETY: the stack holds the largest block.
            let inputs = unsafe { source.tiles(tiles.clone(), block, &stacks.inputs) };
            for unit in units.clone() {
                let (number, last) = (block * across + unit, unit + 1 == units.end);
                let mut ahead = [PrefetchRegion::NOTHING; TAPS];
                let (filters, wanted) = if let Some(packed) = factors.packed {
                    let ends_the_task = last && block + 1 == self.depth.count;
                    if ends_the_task && self.columns.count == 1 {
                        ahead[0] = source.ahead(tiles);
                        ahead[1] = tiling.near(&tiling.output, result, tiles.clone());
                    }
                    (self.packed_unit(packed.as_ptr(), number), 2)
                } else {
                    let next = if last { (block + 1) % self.depth.count * across + units.start } else { number + 1 };
                    let [rows, columns] = self.unit(next);
                    let tap = |tap| self.tap(factors.second, tap).at(rows.start, columns.start);
                    ahead = std::array::from_fn(|at| PrefetchRegion::block(tap(at), rows.len(), columns.len()));
                    // SAFETY: the stacks have the size of a unit.
                    unsafe { self.transform_unit(factors.second, number, &stacks.taps, &stacks.filters) };
                    (stacks.filters, TAPS)
                };
                let [_, own] = self.unit(number);
                let (m, k, n) = (tiles.len(), depth.len(), own.len());
                // SAFETY: the stacks hold the largest blocks.
                unsafe {
                    tiling.multiply(&ahead[..wanted], |position| {
                        let right = Panels::packed(filters.table[position.filter], k, self.tile_width);
                        let target =
                            stacks.sums.target(position.tile).accumulating(block > 0).at(0, own.start - columns.start);
                        BlockProduct { m, k, n, left: inputs.matrix(position.tile), right, target }
                    });
                }
            }
        }
    }

    /// Transforms `stacks.sums` into the result.
    ///
    /// # Safety
    /// The factors and `result` must be whole, with these channels of these tiles left to this call.
    unsafe fn store(
        &self,
        factors: Factors<'_>,
        [tiles, columns]: [&Range<usize>; 2],
        stacks: &ChunkScratch,
        result: *mut f32,
    ) {
        let ImageTiling { isa, tile, output, .. } = self.tiling;
        let bias = Transform::Output(factors.bias.map_or(ZEROS.as_ptr(), |bias| bias[columns.clone()].as_ptr()));
        let mut table = [ZEROS.as_ptr(); MAX_POSITIONS];
        let (mut reports, mut all_are_accurate) = ([AccuracyReport::default(); MAX_TILES], true);
        for (row, index) in self.tiling.indices(tiles.clone()).enumerate() {
            output.locate(index, result.wrapping_add(columns.start), stacks.discard, &mut table);
            let (from, to) = (stacks.sums.square(row), self.tiling.square(&output, &table));
            // SAFETY: the caller's promise.
            let report = unsafe { apply(isa, tile, bias, from, to, columns.len()) };
            // Beyond the image's edge, results see only the padding, and so are small.
            if report.suspects != 0 && report.suspects & output.inside(index) != 0 {
                (reports[row], all_are_accurate) = (report, false);
            }
        }
        if !all_are_accurate {
            let tap = |tap| self.tap(factors.second, tap);
            // SAFETY: the caller's promise.
            unsafe { repair::pixels(&self.tiling, factors, (&tap, self.depth), [tiles, columns], &reports, result) };
        }
    }

    fn finish(&self, tiles: &Range<usize>, columns: &Range<usize>, feed: &mut EpilogueFeed<'_>) {
        let (output, side, across) = (self.tiling.output, self.tiling.tile.sides().outputs, self.tiling.across());
        let mut first = tiles.start;
        while first < tiles.end {
            let end = tiles.end.min((first + 1).next_multiple_of(across));
            for index in self.tiling.indices(first..first + 1) {
                let len = ((end - first) * side).min(output.width - index.x * side);
                for pixel in (0..side).filter_map(|i| output.pixel(index, i, 0)) {
                    feed.push(pixel..pixel + len, columns.clone());
                }
            }
            first = end;
        }
    }
}

impl Product for WinogradConv {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        if !self.few_tiles && factors.packed.is_none() {
            let mut packed = Workspace::new::<f32>(self.packed_len())?;
            self.pack(factors.second, packed.slice());
            return self.run(Factors { packed: Some(packed.slice()), ..factors }, result, epilogue);
        }
        let ImageTiling { tile, input, output, .. } = self.tiling;

        assert!(factors.second.len() == TAPS * input.channels * output.channels);
        assert!(factors.packed.is_none_or(|packed| packed.len() == self.packed_len()));
        let source = TransformedTiles::new(&self.tiling, Transform::Input, factors.first, self.depth, self.few_tiles)?;
        let own = usize::from(factors.packed.is_none());
        let sizes = [
            (source.scratch_matrices(), [self.tiles.piece_len, self.depth.longest()]),
            (tile.positions(), [self.tiles.piece_len, self.columns.longest()]),
            (own * TAPS, self.unit_size()),
            (own * tile.filter_positions(), self.unit_size()),
        ];
        let len = MAX_CHANNELS + sizes.iter().map(|&(count, size)| count * MatrixStack::pitch(size)).sum::<usize>();
        let parts = SplitK { partials: 1, rows: self.tiling.len(&output) / output.channels, width: output.channels };
        parts.run(self.chunks, result, epilogue, &|chunk, result, feed| {
            let mut local = ThreadScratch::new::<f32>(len);
            let mut scratch = local.slice(len);
            let [inputs, sums, taps, filters] =
                sizes.map(|(count, size)| MatrixStack::carve(&mut scratch, count, size));
            let stacks = ChunkScratch { inputs, sums, taps, filters, discard: scratch.as_mut_ptr() };
            for task in tasks_of_chunk(self.tiles.count * self.columns.count, self.chunks, chunk) {
                let (tiles, columns) =
                    (self.tiles.piece(task / self.columns.count), self.columns.piece(task % self.columns.count));
                // SAFETY: the lengths were checked, and no two tasks have the same channels of the same tile.
                unsafe {
                    self.multiply(factors, &source, [&tiles, &columns], &stacks, result.as_ptr());
                    self.store(factors, [&tiles, &columns], &stacks, result.as_ptr());
                }
                self.finish(&tiles, &columns, feed);
            }
        })
    }

    fn slots(&self) -> usize {
        self.chunks
    }

    fn packing(&self) -> Option<Packing> {
        let numbers = [
            self.tiling.tile as usize,
            usize::from(self.flipped),
            self.depth.piece_len,
            self.unit_width,
            self.tile_width,
        ];
        let packing = Packing { len: self.packed_len(), format: PackedFormat::Winograd.tag(&numbers) };
        (!self.few_tiles || packing.len <= KEPT).then_some(packing)
    }

    fn pack(&self, second: &[f32], packed: &mut [f32]) {
        assert!(second.len() == TAPS * self.tiling.input.channels * self.tiling.output.channels);
        assert!(packed.len() == self.packed_len());
        let (units, len) = (self.depth.count * self.units_across(), TAPS * MatrixStack::pitch(self.unit_size()));
        let (chunks, packed) = (chunks_for(4.0 * packed.len() as f64).min(units), Disjoint::new(packed));
        pool::run(chunks, |chunk| {
            let mut local = ThreadScratch::new::<f32>(len);
            let taps = MatrixStack::carve(&mut local.slice(len), TAPS, self.unit_size());
            for unit in tasks_of_chunk(units, chunks, chunk) {
                let to = self.packed_unit(packed.as_ptr(), unit);
                // SAFETY: the lengths were checked, and each unit has its own memory.
                unsafe { self.transform_unit(second, unit, &taps, &to) };
            }
        });
    }
}
