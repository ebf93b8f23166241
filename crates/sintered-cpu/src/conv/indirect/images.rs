//! The forward pass and the input gradient. A row of a register tile is a pixel of the result, and each tap is a run over
//! the channels of the pixel that it reads, or over zeros in the padding.
//!
//! With a stride, each tap of the input gradient reaches only one *phase* of the result: the positions with one remainder.
//! So each phase is a convolution of its own, with its own taps, and no multiply is wasted. A *place* is the neighbouring
//! pixels that have one of each phase. In the forward pass there is one phase, and a place is a pixel.

use std::hint::select_unpredictable;
use std::ops::Range;

use sintered_ir::Fault;
use sintered_ir::op::ConvDirection;

use super::microkernel::{MAX_ROWS, Run, Tile, multiply, tile_columns, tile_rows};
use crate::conv::addend::Addend;
use crate::conv::geometry::{ConvAxis, ConvGeometry};
use crate::matmul::epilogue_feed::EpilogueFeed;
use crate::matmul::pack::{PackedFormat, pack};
use crate::matmul::split::SplitK;
use crate::matmul::view::{LINE, MatrixView, Panels, TILE_ROWS};
use crate::partition::{AxisSplit, for_each_slice, subranges, tasks_to_fill_threads};
use crate::product::{Epilogue, Factors, Packing, Product};
use crate::scratch::ThreadScratch;
use crate::simd::{Isa, Simd, prefetch_for_write};

/// The most terms and the most taps in a block of the filters, which is packed at once and stays in the L2 cache.
const BLOCK_DEPTH: usize = 512;
const BLOCK_TAPS: usize = 32;
/// The pixels of a task: enough to hide the packing, and few enough that their results stay in the L2 cache.
const TASK_PIXELS: usize = 768;
/// A multiple of the rows of any tile.
const TASK_UNIT: usize = 4 * TILE_ROWS;

/// The height or the width.
#[derive(Clone, Copy)]
struct PlacedAxis {
    source_len: usize,
    /// How far the taps move in the source from one place to the next.
    source_step: usize,
    result_len: usize,
    phases: usize,
}

impl PlacedAxis {
    fn new(axis: &ConvAxis, is_backward: bool) -> Self {
        match is_backward {
            true => Self { source_len: axis.output, source_step: 1, result_len: axis.input, phases: axis.stride },
            false => Self { source_len: axis.input, source_step: axis.stride, result_len: axis.output, phases: 1 },
        }
    }

    fn places(self) -> usize {
        self.result_len.div_ceil(self.phases)
    }

    /// The taps that reach a phase, each with the source position that it reads for the first place.
    fn taps(axis: &ConvAxis, is_backward: bool, phase: usize) -> impl Iterator<Item = (usize, isize)> {
        (0..axis.taps).filter_map(move |tap| match axis.phase_and_shift(tap) {
            _ if !is_backward => Some((tap, axis.source(0, tap))),
            (own, shift) => (own == phase).then_some((tap, -shift)),
        })
    }
}

#[derive(Clone, Copy)]
struct Tap {
    /// Its position among the filters' taps.
    index: usize,
    /// The source row and column that it reads for the first place.
    offset: [isize; 2],
    /// The same, in elements of the source.
    distance: isize,
}

/// For each row of a tile, where in the source its taps' offsets count from: a row, a column and their element.
#[derive(Default)]
struct Windows {
    y: [usize; MAX_ROWS],
    x: [usize; MAX_ROWS],
    start: [usize; MAX_ROWS],
}

/// Some taps of one phase, for some of the channels that are read.
struct FilterBlock {
    phase: [usize; 2],
    taps: Vec<Tap>,
    channels: Range<usize>,
    is_first_of_phase: bool,
    /// The rows of the blocks before it.
    first_row: usize,
}

/// An image, and a row and a column of its places.
type Place = [usize; 3];

pub(crate) struct IndirectConv {
    isa: Isa,
    direction: ConvDirection,
    g: ConvGeometry,
    y: PlacedAxis,
    x: PlacedAxis,
    /// The channels of a group in the source.
    read: usize,
    blocks: Vec<FilterBlock>,
    zeros: Vec<f32>,
    /// A task is a piece of the places of the whole batch, and a *column*: a piece of one group's written channels.
    places: AxisSplit,
    written: AxisSplit,
}

impl IndirectConv {
    /// The result must not be empty.
    pub fn new(isa: Isa, direction: ConvDirection, g: ConvGeometry) -> Self {
        let is_backward = direction == ConvDirection::InputGradient;
        let (read, written) = g.read_and_written(direction);
        let isa = isa.for_rows_of(written);
        let [y, x] = [g.y, g.x].map(|axis| PlacedAxis::new(&axis, is_backward));
        let written = tile_columns(isa, written);

        let (places, threads) = (g.batch * y.places() * x.places(), tasks_to_fill_threads(g.work()));
        let tasks_to_fit_cache = places.div_ceil((TASK_PIXELS / (y.phases * x.phases)).max(TASK_PIXELS / 4));
        let pieces = tasks_to_fit_cache.next_multiple_of(threads.div_ceil(g.groups * written.count));
        let places = AxisSplit::by_count(places, pieces, TASK_UNIT);
        let zeros = vec![0.0; read.min(BLOCK_DEPTH)];
        let mut conv = Self { isa, direction, g, y, x, read, blocks: Vec::new(), zeros, places, written };
        for down in 0..y.phases.min(y.result_len) {
            (0..x.phases.min(x.result_len)).for_each(|across| conv.add_blocks([down, across]));
        }
        conv
    }

    /// A phase without taps gets one empty block, which writes its zeros.
    fn add_blocks(&mut self, phase: [usize; 2]) {
        let (g, is_backward, mut taps) = (self.g, self.direction == ConvDirection::InputGradient, Vec::new());
        for (row, down) in PlacedAxis::taps(&g.y, is_backward, phase[0]) {
            for (column, across) in PlacedAxis::taps(&g.x, is_backward, phase[1]) {
                let pixels = down.wrapping_mul(self.x.source_len as isize).wrapping_add(across);
                let distance = pixels.wrapping_mul((g.groups * self.read) as isize);
                taps.push(Tap { index: row * g.x.taps + column, offset: [down, across], distance });
            }
        }
        let channels = AxisSplit::by_len(if taps.is_empty() { 0 } else { self.read }, BLOCK_DEPTH, LINE);
        for own in AxisSplit::by_len(taps.len(), BLOCK_TAPS.min(BLOCK_DEPTH / self.read.max(1)), 1).pieces() {
            for channels in channels.pieces() {
                let (is_first_of_phase, first_row) = (own.start == 0 && channels.start == 0, self.packed_rows());
                let taps = taps[own.clone()].to_vec();
                self.blocks.push(FilterBlock { phase, taps, channels, is_first_of_phase, first_row });
            }
        }
    }

    fn packed_rows(&self) -> usize {
        self.blocks.last().map_or(0, |last| last.first_row + last.taps.len() * last.channels.len())
    }

    fn panel_width(&self) -> usize {
        self.written.piece_len.next_multiple_of(self.isa.lanes())
    }

    fn columns(&self) -> usize {
        self.g.groups * self.written.count
    }

    /// A column's group, and its channels within that.
    fn column(&self, number: usize) -> (usize, Range<usize>) {
        (number / self.written.count, self.written.piece(number % self.written.count))
    }

    /// Copies a block of one column into rows of [`IndirectConv::panel_width`].
    fn pack_block(&self, filters: &[f32], column: usize, block: &FilterBlock, to: &mut [f32]) {
        let (g, (group, written), width) = (&self.g, self.column(column), self.panel_width());
        assert!(filters.len() == g.lens()[1] && to.len() >= block.taps.len() * block.channels.len() * width);
        let filters = MatrixView::row_major(filters.as_ptr(), g.output_channels());
        for (at, tap) in block.taps.iter().enumerate() {
            let from = filters.at(tap.index * g.inputs, group * g.outputs);
            let from = if self.direction == ConvDirection::InputGradient { from.transposed() } else { from };
            let to = Panels::row_major(to[at * block.channels.len() * width..].as_mut_ptr(), width, width);
            // SAFETY: both lengths were checked above, and a column is at most one panel.
            unsafe {
                pack(self.isa, from.at(block.channels.start, written.start), block.channels.len(), written.len(), to)
            };
        }
    }

    fn place(&self, number: usize) -> Place {
        let (row, column) = (number / self.x.places(), number % self.x.places());
        [row / self.y.places(), row % self.y.places(), column]
    }

    /// Points each tap's run at the pixels that it reads. The rows are the lanes of vector code.
    #[inline(always)]
    fn find_sources(&self, windows: &Windows, taps: &[Tap], source: *const f32, runs: &mut [Run]) {
        let (&Windows { y, x, start }, height, width, zeros) =
            (windows, self.y.source_len, self.x.source_len, self.zeros.as_ptr());
        for (run, &Tap { offset: [down, across], distance, .. }) in runs.iter_mut().zip(taps) {
            let source = source.wrapping_offset(distance);
            for i in 0..MAX_ROWS {
                let is_inside = (y[i].wrapping_add_signed(down) < height) & (x[i].wrapping_add_signed(across) < width);
                run.left[i] = select_unpredictable(is_inside, source.wrapping_add(start[i]), zeros);
            }
        }
    }

    /// Adds what one block gives to some places.
    ///
    /// # Safety
    /// The factors and `result` must be whole, with the column's channels of these places left to this call. `panel` must
    /// be the packed block.
    unsafe fn multiply_block(
        &self,
        factors: Factors<'_>,
        (places, column): (Range<usize>, usize),
        (block, panel): (&FilterBlock, *const f32),
        result: *mut f32,
    ) {
        let (&Self { y, x, .. }, (group, written)) = (self, self.column(column));
        let (source_width, width) = (self.g.groups * self.read, self.g.groups * self.written.len);
        let source = factors.first.as_ptr().wrapping_add(group * self.read + block.channels.start);
        let first_channel = group * self.written.len + written.start;
        let addend = if block.is_first_of_phase { Addend::of(factors.bias, first_channel) } else { Addend::Earlier };

        let (steps, right_step) = (block.channels.len(), self.panel_width());
        let mut runs: [Run; BLOCK_TAPS] = std::array::from_fn(|tap| Run {
            left: [self.zeros.as_ptr(); MAX_ROWS],
            right: panel.wrapping_add(tap * steps * right_step),
            steps,
        });
        let runs = &mut runs[..block.taps.len()];
        let ([mut image, mut row, mut across], row_len, image_rows) =
            (self.place(places.start), x.places(), y.places());
        for tile in subranges(places, tile_rows(self.isa, written.len())) {
            // Rows past the last place read the first place of the batch, and have no target.
            let (mut windows, mut targets) = (Windows::default(), [std::ptr::null_mut(); MAX_ROWS]);
            for (i, target) in targets[..tile.len()].iter_mut().enumerate() {
                (windows.y[i], windows.x[i]) = (row * y.source_step, across * x.source_step);
                windows.start[i] =
                    ((image * y.source_len + windows.y[i]).wrapping_mul(x.source_len).wrapping_add(windows.x[i]))
                        .wrapping_mul(source_width);
                let (to_y, to_x) = (row * y.phases + block.phase[0], across * x.phases + block.phase[1]);
                if to_y < y.result_len && to_x < x.result_len {
                    *target = result
                        .wrapping_add(((image * y.result_len + to_y) * x.result_len + to_x) * width + first_channel);
                    (0..written.len().div_ceil(LINE))
                        .for_each(|line| prefetch_for_write(target.wrapping_add(line * LINE)));
                }
                across += 1;
                if across == row_len {
                    (image, row, across) = if row + 1 < image_rows { (image, row + 1, 0) } else { (image + 1, 0, 0) };
                }
            }
            with_simd!(self.isa, |s| s.enter(
                #[inline(always)]
                || self.find_sources(&windows, &block.taps, source, runs)
            ));
            let tile = Tile { runs, left_start: 0, left_step: 1, right_step, columns: written.len(), targets, addend };
            // SAFETY: each row reads a pixel of the source or the zeros, and writes a pixel of these places.
            unsafe { multiply(self.isa, &tile) };
        }
    }

    /// Hands over the pixels of finished places, a row at a time.
    fn finish(&self, mut places: Range<usize>, column: usize, feed: &mut EpilogueFeed<'_>) {
        let (&Self { y, x, .. }, (group, written)) = (self, self.column(column));
        let channels = group * self.written.len + written.start..group * self.written.len + written.end;
        while !places.is_empty() {
            let [image, row, first] = self.place(places.start);
            let count = places.len().min(x.places() - first);
            for to_y in row * y.phases..y.result_len.min((row + 1) * y.phases) {
                let start = (image * y.result_len + to_y) * x.result_len;
                feed.push(
                    start + first * x.phases..start + x.result_len.min((first + count) * x.phases),
                    channels.clone(),
                );
            }
            places.start += count;
        }
    }
}

impl Product for IndirectConv {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let (width, panel_width) = (self.g.groups * self.written.len, self.panel_width());
        assert!([factors.first.len(), factors.second.len(), result.len()] == self.g.lens_in_order(self.direction));
        assert!(factors.bias.is_none_or(|bias| bias.len() == width));
        assert!(factors.packed.is_none_or(|packed| self.packing().is_some_and(|packing| packing.len == packed.len())));
        let tasks = (self.places.count * self.columns(), self.g.work() + 8.0 * result.len() as f64);
        SplitK::new(1, [result.len() / width, width]).run(tasks, result, epilogue, &|tasks, result, feed| {
            let mut scratch = ThreadScratch::new::<f32>(BLOCK_DEPTH * panel_width);
            let scratch = scratch.slice(BLOCK_DEPTH * panel_width);
            for task in tasks {
                let (places, column) = (self.places.piece(task / self.columns()), task % self.columns());
                for block in &self.blocks {
                    let panel = if let Some(packed) = factors.packed {
                        &packed[(column * self.packed_rows() + block.first_row) * panel_width..]
                    } else {
                        self.pack_block(factors.second, column, block, scratch);
                        &*scratch
                    };
                    // SAFETY: the lengths were checked, and no two tasks have the same channels of a pixel.
                    unsafe {
                        self.multiply_block(factors, (places.clone(), column), (block, panel.as_ptr()), result.as_ptr())
                    };
                }
                self.finish(places, column, feed);
            }
        })
    }

    fn packing(&self) -> Option<Packing> {
        let (g, len) = (&self.g, self.columns() * self.packed_rows() * self.panel_width());
        let taps =
            self.blocks.iter().flat_map(|block| block.taps.iter().map(|tap| tap.index).chain([block.channels.end]));
        let layout: Vec<_> = [self.direction as usize, self.panel_width(), g.groups].into_iter().chain(taps).collect();
        // Panels of very narrow groups would be mostly padding.
        (1..=4 * g.lens()[1]).contains(&len).then(|| Packing { len, format: PackedFormat::Indirect.tag(&layout) })
    }

    fn pack(&self, filters: &[f32], packed: &mut [f32]) {
        let (column_len, work) = (self.packed_rows() * self.panel_width(), 8.0 * packed.len() as f64);
        for_each_slice(packed, column_len, work, &|first, packed| {
            for (column, to) in (first..).zip(packed.chunks_exact_mut(column_len)) {
                for block in &self.blocks {
                    self.pack_block(filters, column, block, &mut to[block.first_row * self.panel_width()..]);
                }
            }
        });
    }
}
