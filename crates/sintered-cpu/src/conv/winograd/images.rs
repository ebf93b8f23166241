//! The forward convolution and the input gradient: each is a matmul for each position, `[tiles, in] · [in, out]`.
//!
//! Whichever is smaller of the filters and the images is transformed first, for all tasks. Each task transforms its
//! share of the other a block at a time, and uses the block while it is in cache. [`super::image_tasks`] says how that
//! changes for many threads.

use std::ops::Range;

use sintered_ir::Fault;

use super::accuracy::AccuracyReport;
use super::image_tasks::{CACHED_FILTERS, ImageTaskSearch, ImageTasks};
use super::repair;
use super::stack::{MatrixStack, SharedStacks, TransformedTiles};
use super::tile::{MAX_POSITIONS, TAPS};
use super::tiling::{BlockSizes, ImageTiling, MAX_CHANNELS, ZEROS, channel_blocks};
use super::transform::{Transform, apply};
use crate::matmul::epilogue_feed::EpilogueFeed;
use crate::matmul::microkernel::BlockProduct;
use crate::matmul::pack::{PackedFormat, pack};
use crate::matmul::prefetch::PrefetchRegion;
use crate::matmul::split::SplitK;
use crate::matmul::view::{LINE, MatrixView, Panels, TILE_ROWS, tile_width};
use crate::partition::{AxisSplit, even_part, for_each_range, subranges, tasks_to_fill_threads};
use crate::pool::Disjoint;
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
    tasks: ImageTasks,
    /// The blocks of output channels.
    columns: AxisSplit,
    /// The filters are transformed in units of a block of input channels by `unit_width` output channels.
    depth: AxisSplit,
    unit_width: usize,
    tile_width: usize,
}

/// The scratch memory of a chunk.
struct ChunkScratch {
    inputs: MatrixStack,
    sums: MatrixStack,
    taps: MatrixStack,
    filters: MatrixStack,
}

impl WinogradConv {
    pub fn new(tiling: ImageTiling, flipped: bool) -> Self {
        let (count, inputs, outputs) = (tiling.count(), tiling.input.channels, tiling.output.channels);
        // A few output channels are packed without gaps.
        let widest = outputs.next_multiple_of(LINE);
        let tile_width = tile_width(tiling.isa).min(widest);
        let few_tiles = count < outputs && inputs * outputs > SMALL_FILTERS;
        let (sizes, least_unit_width) = if few_tiles { (FEW_TILES, 32usize) } else { (MANY_TILES, 64) };
        let unit_width = least_unit_width.min(widest).next_multiple_of(tile_width);
        let depth = channel_blocks(inputs, sizes.inputs, LINE);
        let columns = channel_blocks(outputs, sizes.outputs, unit_width);
        let tasks = Self::usual_tasks(&tiling, few_tiles);
        let mut conv = Self { tiling, flipped, few_tiles, tasks, columns, depth, unit_width, tile_width };
        conv.fit_to_threads(false);
        conv
    }

    fn usual_tasks(tiling: &ImageTiling, few_tiles: bool) -> ImageTasks {
        let most = match few_tiles {
            true => FEW_TILES.tiles,
            false => tiling.tile.as_many_as(MANY_TILES.tiles).next_multiple_of(TILE_ROWS),
        };
        let tiles = AxisSplit::by_len(tiling.count(), most, TILE_ROWS);
        ImageTasks { tiles, strips: None, shares_images: few_tiles, shares_filters: !few_tiles }
    }

    fn fit_to_threads(&mut self, is_packed: bool) {
        let Self { ref tiling, columns, unit_width, .. } = *self;
        let can_share_filters = self.packed_len() <= KEPT;
        let search = ImageTaskSearch { tiling, columns, unit_width, is_packed, can_share_filters };
        self.tasks = search.best(Self::usual_tasks(tiling, self.few_tiles));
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

    /// Makes the panels of these input and output channels for each position. Panels are `panel` wide.
    ///
    /// # Safety
    /// `filters` must be whole, the channels lie in a unit, and both stacks have the size of one. A panel must have
    /// whole vectors, and be as wide as a register tile unless it is the only one.
    unsafe fn transform_filters(
        &self,
        filters: &[f32],
        [depth, columns]: [Range<usize>; 2],
        panel: usize,
        [taps, to]: [&MatrixStack; 2],
    ) {
        let ImageTiling { isa, tile, .. } = self.tiling;
        // SAFETY: the channels lie in the filters, and their panels fit in each matrix of the stacks.
        unsafe {
            for tap in 0..TAPS {
                let from = self.tap(filters, tap).at(depth.start, columns.start);
                pack(isa, from, depth.len(), columns.len(), Panels::packed(taps.table[tap], depth.len(), panel));
            }
            let len = depth.len() * columns.len().next_multiple_of(panel);
            apply(isa, tile, Transform::Filter, taps.square(0), to.square(0), len);
        }
    }

    fn packed_unit(&self, packed: *const f32, number: usize) -> MatrixStack {
        MatrixStack::new(packed.wrapping_add(number * self.unit_len()), self.unit_size())
    }

    /// Fills `stacks.sums` for one task. Its columns start with a unit, or lie within one.
    ///
    /// # Safety
    /// The factors must be whole, and the stacks have room for the task.
    unsafe fn multiply(
        &self,
        factors: Factors<'_>,
        source: &TransformedTiles<'_>,
        [tiles, columns]: [&Range<usize>; 2],
        stacks: &ChunkScratch,
        result: *const f32,
    ) {
        let tiling = &self.tiling;
        let far = [source.is_shared(), factors.packed.is_some_and(|packed| packed.len() > CACHED_FILTERS)];
        let first_unit = columns.start..columns.end.min(columns.start + self.unit_width);
        for (block, depth) in self.depth.pieces().enumerate() {
            // SAFETY: the stack holds the largest block.
            let inputs = unsafe { source.tiles(tiles.clone(), depth.clone(), &stacks.inputs) };
            for own in subranges(columns.clone(), self.unit_width) {
                let (m, k, n, is_last) = (tiles.len(), depth.len(), own.len(), own.end == columns.end);
                let mut ahead = [PrefetchRegion::NOTHING; TAPS];
                let (filters, panel, wanted) = if let Some(packed) = factors.packed {
                    let ends_the_task = is_last && block + 1 == self.depth.count;
                    if ends_the_task && columns.len() == self.columns.len && self.tasks.strips.is_none() {
                        ahead[0] = source.ahead(tiles);
                        ahead[1] = tiling.near(&tiling.output, result, tiles.clone());
                    }
                    let unit =
                        self.packed_unit(packed.as_ptr(), block * self.units_across() + own.start / self.unit_width);
                    let (within_unit, within_panel) = (own.start % self.unit_width, own.start % self.tile_width);
                    (unit.skip(0, (within_unit - within_panel) * k + within_panel), self.tile_width, 2)
                } else {
                    let [rows, next] = match is_last {
                        true => [self.depth.piece((block + 1) % self.depth.count), first_unit.clone()],
                        false => [depth.clone(), own.end..columns.end.min(own.end + self.unit_width)],
                    };
                    let tap = |tap| self.tap(factors.second, tap).at(rows.start, next.start);
                    ahead = std::array::from_fn(|at| PrefetchRegion::block(tap(at), rows.len(), next.len()));
                    let (panel, to) = (self.tile_width.min(n.next_multiple_of(LINE)), [&stacks.taps, &stacks.filters]);
                    // SAFETY: the stacks have the size of a unit.
                    unsafe { self.transform_filters(factors.second, [depth.clone(), own.clone()], panel, to) };
                    (stacks.filters, panel, TAPS)
                };
                // SAFETY: the stacks hold the largest blocks.
                unsafe {
                    tiling.multiply(&ahead[..wanted], far, |position| {
                        let right = Panels::packed(filters.table[position.filter], k, panel);
                        let target =
                            stacks.sums.target(position.tile).accumulating(block > 0).at(0, own.start - columns.start);
                        BlockProduct { m, k, n, left: inputs.matrix(position.tile), right, target }
                    });
                }
            }
        }
    }

    /// Transforms the sums of up to [`MAX_TILES`] tiles, for one block of the output channels, into the result.
    ///
    /// # Safety
    /// The factors and `result` must be whole, with these channels of these tiles left to this call.
    unsafe fn store(
        &self,
        factors: Factors<'_>,
        [tiles, columns]: [&Range<usize>; 2],
        sums: &MatrixStack,
        result: *mut f32,
    ) {
        // This takes the outputs of a tile that lie outside the image.
        let mut discard = ThreadScratch::new::<f32>(MAX_CHANNELS);
        let discard = discard.slice::<f32>(MAX_CHANNELS).as_mut_ptr();
        let ImageTiling { isa, tile, output, .. } = self.tiling;
        let bias = Transform::Output(factors.bias.map_or(ZEROS.as_ptr(), |bias| bias[columns.clone()].as_ptr()));
        let mut table = [ZEROS.as_ptr(); MAX_POSITIONS];
        let (mut reports, mut all_are_accurate) = ([AccuracyReport::default(); MAX_TILES], true);
        for (row, index) in self.tiling.indices(tiles.clone()).enumerate() {
            output.locate(index, result.wrapping_add(columns.start), discard, &mut table);
            let (from, to) = (sums.square(row), self.tiling.square(&output, &table));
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

    /// Runs `chunk` with scratch memory for any task.
    fn with_scratch(&self, factors: Factors<'_>, source: &TransformedTiles<'_>, chunk: &mut dyn FnMut(ChunkScratch)) {
        let (tile, tiles) = (self.tiling.tile, self.tasks.tiles.piece_len);
        let (has_own_filters, has_own_sums) = (factors.packed.is_none(), self.tasks.strips.is_none());
        let sizes = [
            (source.scratch_matrices(), [tiles, self.depth.longest()]),
            (usize::from(has_own_sums) * tile.positions(), [tiles, self.columns.longest()]),
            (usize::from(has_own_filters) * TAPS, self.unit_size()),
            (usize::from(has_own_filters) * tile.filter_positions(), self.unit_size()),
        ];
        let len = sizes.iter().map(|&(count, size)| count * MatrixStack::pitch(size)).sum();
        let mut local = ThreadScratch::new::<f32>(len);
        let mut scratch = local.slice(len);
        let [inputs, sums, taps, filters] = sizes.map(|(count, size)| MatrixStack::carve(&mut scratch, count, size));
        chunk(ChunkScratch { inputs, sums, taps, filters });
    }

    /// Multiplies the strips in one job, and makes the result in another. The lengths must have been checked.
    fn run_staged(
        &self,
        strips: AxisSplit,
        (factors, source): (Factors<'_>, &TransformedTiles<'_>),
        result: &mut [f32],
        epilogue: Option<Epilogue<'_>>,
    ) -> Result<(), Fault> {
        let (sums, tiles) = (SharedStacks::new(&self.tiling, self.columns)?, self.tasks.tiles);
        for_each_range(tiles.count * strips.count, self.tiling.work(), &|tasks| {
            self.with_scratch(factors, source, &mut |mut stacks| {
                for task in tasks.clone() {
                    let (tiles, strip) = (tiles.piece(task % tiles.count), strips.piece(task / tiles.count));
                    let (block, within) = self.columns.locate(strip.start);
                    stacks.sums = sums.block(block).skip(tiles.start, within);
                    // SAFETY: the lengths were checked, and no two tasks have the same channels of the same tile.
                    unsafe { self.multiply(factors, source, [&tiles, &strip], &stacks, std::ptr::null()) };
                }
            });
        });
        let result = Disjoint::new(result);
        sums.for_each_run(self.tiling.transform_work(self.columns.len), &|block, tiles| {
            let (columns, mut feed) =
                (self.columns.piece(block), EpilogueFeed::new(epilogue, &result, self.columns.len));
            for tiles in subranges(tiles, TILE_ROWS) {
                // SAFETY: as above.
                unsafe {
                    self.store(factors, [&tiles, &columns], &sums.block(block).skip(tiles.start, 0), result.as_ptr())
                };
                self.finish(&tiles, &columns, &mut feed);
            }
            feed.flush();
        });
        Ok(())
    }
}

impl Product for WinogradConv {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let ImageTasks { tiles, strips, shares_images, shares_filters } = self.tasks;
        if shares_filters && factors.packed.is_none() {
            let mut packed = Workspace::new::<f32>(self.packed_len())?;
            self.pack(factors.second, packed.slice());
            return self.run(Factors { packed: Some(packed.slice()), ..factors }, result, epilogue);
        }
        let ImageTiling { input, output, .. } = self.tiling;
        assert!(factors.second.len() == TAPS * input.channels * output.channels);
        assert!(factors.packed.is_none_or(|packed| packed.len() == self.packed_len()));
        assert!(result.len() == self.tiling.len(&output));

        let source = TransformedTiles::new(&self.tiling, Transform::Input, factors.first, self.depth, shares_images)?;
        if let Some(strips) = strips {
            return self.run_staged(strips, (factors, &source), result, epilogue);
        }
        let whole = SplitK::new(1, [result.len() / output.channels, output.channels]);
        whole.run((tiles.count * self.columns.count, self.tiling.work()), result, epilogue, &|tasks, result, feed| {
            self.with_scratch(factors, &source, &mut |stacks| {
                for task in tasks.clone() {
                    let (tiles, columns) =
                        (tiles.piece(task / self.columns.count), self.columns.piece(task % self.columns.count));
                    // SAFETY: the lengths were checked, and no two tasks have the same channels of the same tile.
                    unsafe {
                        self.multiply(factors, &source, [&tiles, &columns], &stacks, result.as_ptr());
                        self.store(factors, [&tiles, &columns], &stacks.sums, result.as_ptr());
                    }
                    self.finish(&tiles, &columns, feed);
                }
            });
        })
    }

    fn expect_packed(&mut self) {
        self.fit_to_threads(true);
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
        let (work, packed) = (16.0 * packed.len() as f64, Disjoint::new(packed));
        // A unit of one panel is just rows, so threads can share those too. All of them read the result, so it
        // takes several to repay moving it between their caches.
        let threads = tasks_to_fill_threads(work);
        let cuts_rows = self.unit_width == self.tile_width && threads >= 4;
        let pieces = if cuts_rows { threads.div_ceil(units).min(LINE) } else { 1 };
        for_each_range(units * pieces, work, &|tasks| {
            let mut local = ThreadScratch::new::<f32>(len);
            let taps = MatrixStack::carve(&mut local.slice(len), TAPS, self.unit_size());
            for task in tasks {
                let [depth, columns] = self.unit(task / pieces);
                let rows = even_part(depth.len(), pieces, task % pieces);
                let to = self.packed_unit(packed.as_ptr(), task / pieces).skip(0, rows.start * self.tile_width);
                let channels = [depth.start + rows.start..depth.start + rows.end, columns];
                // SAFETY: the lengths were checked, each task has its own memory, and a unit has `LINE` rows at least.
                unsafe { self.transform_filters(second, channels, self.tile_width, [&taps, &to]) };
            }
        });
    }
}
