//! Feeds a tile to the interpreter, which wants lines of whole strips of `f32`.
//!
//! A line is part of one row or, where rows are narrow, several rows end to end. An operand that already lies that way
//! is used in place. Any other goes through a buffer that stays in the first-level cache.

use sintered_ir::DType;
use smallvec::SmallVec;

use super::bytecode::Bytecode;
use super::interpreter::{self, CellAddress, PrefetchedCell, STRIP};
use super::opcode::Opcode;
use super::reduce_vectors::ValueBlock;
use super::totals::Reductions;
use super::view::{self, TileView};
use crate::scratch::ThreadScratch;
use crate::simd::{Isa, MAX_LANES, Simd};

/// The floats in a buffer. It holds the longest line: 64 rows of 63 columns.
const BUFFER: usize = view::MAX_CONVERTED;
/// The elements in a block, if some operand goes through a buffer.
const BUFFERED_BLOCK: usize = 2048;
/// With many strided operands a block is smaller, so that they and their buffers hold at most this many floats.
const ALL_BUFFERS: usize = 8192;
/// The elements in a block otherwise. It bounds how many values are summed in `f32`.
const BLOCK: usize = 256 * STRIP;

/// A sum down the columns gathers this many blocks in `f32` before it goes to its 64-bit totals, since wide blocks have
/// so few lines that converting each would take longer than the map itself.
const GATHERED_BLOCKS: usize = 16;

/// How many floats ahead of its use a large operand is fetched.
const AHEAD: usize = 512;

/// The fewest rows of `columns` that make whole strips.
pub(super) fn period(columns: usize) -> usize {
    STRIP >> columns.trailing_zeros().min(STRIP.trailing_zeros())
}

/// The fewest elements of a tile with reductions, if its rows are narrow. Its set-up costs about as much as two lines.
pub(super) fn least_reduced_area(columns: usize) -> usize {
    if columns < STRIP { 12 * period(columns) * columns } else { 0 }
}

/// How an operand reaches the interpreter.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    InPlace,
    /// Every row is the same, so one line is buffered, once.
    OneLine,
    /// Each row is one value, so one strip is buffered for each.
    OneStrip,
    Buffered,
}

/// A rectangle whose lines each hold `rows_in_line` rows of `columns`.
#[derive(Clone, Copy)]
struct LineShape {
    lines: usize,
    rows_in_line: usize,
    columns: usize,
}

impl LineShape {
    fn used(self) -> usize {
        self.rows_in_line * self.columns
    }

    /// How many floats ahead a large operand is prefetched. Where its lines lie apart, as in a block of a product, what
    /// comes later is in the lines below.
    fn prefetch_distance(self, cell: CellAddress) -> usize {
        let width = self.used().next_multiple_of(STRIP);
        let lines_lie_apart = cell.line > width;
        let is_one_long_line = self.lines == 1 && width >= AHEAD;
        if lines_lie_apart && !is_one_long_line { AHEAD.div_ceil(width) * cell.line } else { AHEAD }
    }

    fn route(self, view: TileView, is_input: bool) -> Route {
        let [down, across] = view.strides;
        let is_whole_strips = self.used().is_multiple_of(STRIP);
        let line_is_contiguous = across == 1 && (self.rows_in_line == 1 || down == self.columns);
        if is_whole_strips && line_is_contiguous && view.dtype == DType::F32 {
            Route::InPlace
        } else if is_input && down == 0 {
            Route::OneLine
        } else if is_input && is_whole_strips && across == 0 && self.rows_in_line == 1 {
            Route::OneStrip
        } else {
            Route::Buffered
        }
    }
}

/// # Safety
/// Each view must be valid for `size`, and those written, or added to, must be used by no other thread.
pub(super) unsafe fn run(
    isa: Isa,
    bytecode: &Bytecode,
    reductions: &Reductions,
    splats: &[f32],
    views: &[TileView],
    size: [usize; 2],
) {
    let strips = (splats.len() + bytecode.temporaries) * STRIP;
    let floats = strips + (bytecode.reads.len() + bytecode.writes.len() + 2 * reductions.len()) * BUFFER;
    let mut scratch = ThreadScratch::new::<f32>(floats);
    let (fixed, buffers) = scratch.slice::<f32>(floats).split_at_mut(strips);
    let mut cells = SmallVec::<[CellAddress; 128]>::new();
    cells.extend(std::iter::repeat_n(CellAddress::fixed(std::ptr::null_mut()), views.len()));
    fixed.chunks_exact_mut(STRIP).zip(splats).for_each(|(strip, &value)| strip.fill(value));
    cells.extend(fixed.chunks_exact_mut(STRIP).map(|strip| CellAddress::fixed(strip.as_mut_ptr())));
    let mut feeder = Feeder { isa, bytecode, reductions, views, cells: &mut cells, buffers: buffers.as_mut_ptr() };

    // SAFETY: the caller's promise.
    unsafe { feeder.cover(size) };
}

struct Feeder<'a> {
    isa: Isa,
    bytecode: &'a Bytecode,
    reductions: &'a Reductions,
    views: &'a [TileView],
    cells: &'a mut [CellAddress],
    /// One for each input read, each output stored and each reduction, and another for each reduction's running sum.
    buffers: *mut f32,
}

impl Feeder<'_> {
    /// Cuts a tile into shapes whose lines are whole strips.
    unsafe fn cover(&mut self, [rows, columns]: [usize; 2]) {
        // Ragged rows are best laid end to end, if there are enough of them and the operands lie that way already.
        let rows_can_join = (2..=rows).contains(&period(columns)) && period(columns) * columns <= BUFFER;
        let lies_end_to_end = |&operand: &usize| {
            let strides = self.views[operand].strides;
            strides == [columns, 1] || strides[0] == 0
        };
        let Bytecode { reads, writes, .. } = self.bytecode;
        let end_to_end = rows_can_join && reads.iter().all(lies_end_to_end) && writes.iter().all(lies_end_to_end);
        let wide = if end_to_end { 0 } else { columns - columns % STRIP };
        // A block has the rows of a whole square of a transposed operand.
        let is_transposed = reads.iter().chain(writes).any(|&operand| self.views[operand].is_transposed());
        let least_lines = if is_transposed { rows.min(MAX_LANES) } else { 1 };
        let longest = (self.buffered_block() / least_lines / STRIP).max(1) * STRIP;
        // SAFETY: the rectangles below lie within the tile, and each line fits a buffer.
        unsafe {
            for column in (0..wide).step_by(longest) {
                let shape = LineShape { lines: rows, rows_in_line: 1, columns: longest.min(wide - column) };
                self.feed([0, column], shape);
            }
            if wide < columns {
                let (columns, rows_in_line) = (columns - wide, period(columns - wide));
                let (lines, rest) = (rows / rows_in_line, rows % rows_in_line);
                if lines > 0 {
                    self.feed([0, wide], LineShape { lines, rows_in_line, columns });
                }
                if rest > 0 {
                    self.feed([rows - rest, wide], LineShape { lines: 1, rows_in_line: rest, columns });
                }
            }
        }
    }

    fn buffered_block(&self) -> usize {
        let Bytecode { reads, writes, .. } = self.bytecode;
        let is_gathered = |&&operand: &&usize| self.views[operand].strides[1] > 1;
        let gathered = reads.iter().chain(writes).filter(is_gathered).count();
        BUFFERED_BLOCK.min(1 << (ALL_BUFFERS / (2 * gathered).max(1)).max(STRIP).ilog2())
    }

    fn buffer(&self, index: usize) -> *mut f32 {
        self.buffers.wrapping_add(index * BUFFER)
    }

    /// Runs the rectangle that starts at `origin`, a block of lines at a time. Unless it has one line, its lines must
    /// be whole strips.
    unsafe fn feed(&mut self, origin: [usize; 2], shape: LineShape) {
        let Self { isa, bytecode, reductions, views, .. } = *self;
        let (reads, writes) = (&bytecode.reads, &bytecode.writes);
        let width = shape.used().next_multiple_of(STRIP);
        let mut routes = SmallVec::<[Route; 32]>::new();
        for &input in reads {
            routes.push(shape.route(views[input], true));
        }
        for &output in writes {
            routes.push(shape.route(views[output], false));
        }
        let mut uses_buffers = routes.iter().any(|route| matches!(route, Route::Buffered | Route::OneStrip));
        for (index, operand) in reductions.operands().enumerate() {
            // Values that are only reduced need a buffer of their own.
            if bytecode.reduced_cells[index] == operand {
                self.cells[operand] = CellAddress::moving(self.buffer(routes.len() + index), width);
                uses_buffers = true;
            }
        }
        let block_lines = (if uses_buffers { self.buffered_block() } else { BLOCK } / width).max(1);

        for first in (0..shape.lines).step_by(block_lines) {
            let lines = block_lines.min(shape.lines - first);
            let at = [origin[0] + first * shape.rows_in_line, origin[1]];
            let size = [lines * shape.rows_in_line, shape.columns];
            let mut prefetched = SmallVec::<[PrefetchedCell; 32]>::new();
            // SAFETY: `size` from `at` lies within the tile, and what goes through a buffer is at most `BUFFER` floats.
            unsafe {
                for (index, route) in routes.iter().enumerate() {
                    let is_input = index < reads.len();
                    let operand = if is_input { reads[index] } else { writes[index - reads.len()] };
                    let (view, buffer) = (views[operand].at(at), self.buffer(index));
                    let buffered_rows = TileView::dense(buffer, shape.columns);
                    self.cells[operand] = match route {
                        Route::InPlace => {
                            let cell = CellAddress::moving(view.start.cast(), shape.rows_in_line * view.strides[0]);
                            if bytecode.streamed[operand]
                                && prefetched.iter().all(|other| other.cell.start != cell.start)
                            {
                                prefetched.push(PrefetchedCell { cell, ahead: shape.prefetch_distance(cell) });
                            }
                            cell
                        }
                        Route::OneLine => {
                            if first == 0 {
                                view::widen(isa, view, buffered_rows, [shape.rows_in_line, shape.columns]);
                            }
                            CellAddress::moving(buffer, 0)
                        }
                        Route::OneStrip => {
                            view::widen(isa, view, TileView::dense(buffer, STRIP), [lines, STRIP]);
                            CellAddress { line: STRIP, ..CellAddress::fixed(buffer) }
                        }
                        Route::Buffered => {
                            if is_input {
                                view::widen(isa, view, buffered_rows, size);
                            }
                            CellAddress::moving(buffer, width)
                        }
                    };
                }

                if !self.is_idle() {
                    let cells = &*self.cells;
                    with_simd!(isa, |s| s.enter(
                        #[inline(always)]
                        || interpreter::run(s, isa, &bytecode.code, cells, &prefetched, lines, width)
                    ));
                }

                for index in reads.len()..routes.len() {
                    if routes[index] == Route::Buffered {
                        let output = views[writes[index - reads.len()]].at(at);
                        view::narrow(isa, TileView::dense(self.buffer(index), shape.columns), output, size);
                    }
                }

                let has_short_blocks = shape.lines > block_lines && block_lines < GATHERED_BLOCKS;
                for (index, reducer) in reductions.iter().enumerate() {
                    let (cell, totals) = (self.cells[bytecode.reduced_cells[index]], views[reducer.operand]);
                    let mut values =
                        ValueBlock { cell, lines, rows_in_line: shape.rows_in_line, columns: shape.columns };
                    if has_short_blocks && reducer.sums_columns(totals) {
                        let running_sum = self.buffer(routes.len() + reductions.len() + index);
                        let gathered = first / block_lines % GATHERED_BLOCKS;
                        values.sum_into(isa, running_sum, gathered == 0);
                        let is_last_block = first + lines == shape.lines;
                        if gathered + 1 < GATHERED_BLOCKS && !is_last_block {
                            continue;
                        }
                        values = ValueBlock { cell: CellAddress::moving(running_sum, 0), lines: 1, ..values };
                    }
                    reducer.add_lines(isa, values, totals.at(at));
                }
            }
        }
    }

    /// Whether the code does nothing, or only copies an input onto itself.
    fn is_idle(&self) -> bool {
        let start = |cell: Option<usize>| cell.map(|cell| self.cells[cell].start);
        match self.bytecode.code[..] {
            [] => true,
            [only] => only.opcode == Opcode::Nothing && start(only.load()) == start(only.store()),
            _ => false,
        }
    }
}
