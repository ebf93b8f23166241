//! Feeds a tile to the machine, which wants lines of whole strips of `f32`.
//!
//! A line is part of one row or, where rows are narrow, several rows end to end. An operand that already lies that way
//! is used in place. Any other goes through a buffer that stays in the first-level cache.

use sintered_ir::DType;
use smallvec::SmallVec;

use super::fold::{Folds, Lines};
use super::machine::{self, Cell, STRIP, Stream};
use super::opcode::Opcode;
use super::place::{self, Place};
use super::program::Program;
use crate::scratch::Local;
use crate::simd::{Isa, Simd};

/// The floats in a buffer. It holds the longest line: 64 rows of 63 columns.
const BUFFER: usize = STRIP * STRIP;
/// The elements in a block, if some operand goes through a buffer.
const BUFFERED_BLOCK: usize = 2048;
/// The elements in a block otherwise. It bounds how many values are summed in `f32`.
const BLOCK: usize = 256 * STRIP;

/// A sum down the columns gathers this many blocks in `f32` before it goes to its 64-bit totals, since wide blocks have
/// so few lines that converting each would take longer than the map itself.
const GATHERED_BLOCKS: usize = 16;

/// How many floats ahead of its use a large operand is fetched.
const AHEAD: usize = 512;

/// How an operand reaches the machine.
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
struct Shape {
    lines: usize,
    rows_in_line: usize,
    columns: usize,
}

impl Shape {
    fn used(self) -> usize {
        self.rows_in_line * self.columns
    }

    fn route(self, place: Place, is_input: bool) -> Route {
        let [down, across] = place.strides;
        let whole = self.used().is_multiple_of(STRIP);
        if whole && place.dtype == DType::F32 && across == 1 && (self.rows_in_line == 1 || down == self.columns) {
            Route::InPlace
        } else if is_input && down == 0 {
            Route::OneLine
        } else if is_input && whole && across == 0 && self.rows_in_line == 1 {
            Route::OneStrip
        } else {
            Route::Buffered
        }
    }
}

/// # Safety
/// Each place must be valid for `size`, and those written, or added to, must be used by no other thread.
pub(super) unsafe fn run(
    isa: Isa,
    program: &Program,
    folds: &Folds,
    splats: &[f32],
    places: &[Place],
    size: [usize; 2],
) {
    let strips = (splats.len() + program.temporaries) * STRIP;
    let floats = strips + (program.reads.len() + program.writes.len() + 2 * folds.len()) * BUFFER;
    let mut scratch = Local::new::<f32>(floats);
    let (fixed, buffers) = scratch.slice::<f32>(floats).split_at_mut(strips);
    let mut cells = SmallVec::<[Cell; 128]>::new();
    cells.extend(std::iter::repeat_n(Cell::fixed(std::ptr::null_mut()), places.len()));
    fixed.chunks_exact_mut(STRIP).zip(splats).for_each(|(strip, &value)| strip.fill(value));
    cells.extend(fixed.chunks_exact_mut(STRIP).map(|strip| Cell::fixed(strip.as_mut_ptr())));
    let mut feeder = Feeder { isa, program, folds, places, cells: &mut cells, buffers: buffers.as_mut_ptr() };

    // SAFETY: the caller's promise.
    unsafe { feeder.cover(size) };
}

struct Feeder<'a> {
    isa: Isa,
    program: &'a Program,
    folds: &'a Folds,
    places: &'a [Place],
    cells: &'a mut [Cell],
    /// One for each input read, each output stored and each reduction, and another for each reduction's running sum.
    buffers: *mut f32,
}

impl Feeder<'_> {
    /// Cuts a tile into shapes whose lines are whole strips.
    unsafe fn cover(&mut self, [rows, columns]: [usize; 2]) {
        // The fewest rows of `columns` that make whole strips.
        let period = |columns: usize| STRIP >> columns.trailing_zeros().min(STRIP.trailing_zeros());
        let mut operands = self.program.reads.iter().chain(&self.program.writes).map(|&at| self.places[at].strides);
        let end_to_end = period(columns) > 1
            && period(columns) <= rows
            && period(columns) * columns <= BUFFER
            && operands.all(|strides| strides == [columns, 1] || strides[0] == 0);
        let wide = if end_to_end { 0 } else { columns - columns % STRIP };
        // SAFETY: the rectangles below lie within the tile, and each line fits a buffer.
        unsafe {
            for column in (0..wide).step_by(BUFFERED_BLOCK) {
                let shape = Shape { lines: rows, rows_in_line: 1, columns: BUFFERED_BLOCK.min(wide - column) };
                self.feed([0, column], shape);
            }
            if wide < columns {
                let (columns, rows_in_line) = (columns - wide, period(columns - wide));
                let (lines, rest) = (rows / rows_in_line, rows % rows_in_line);
                if lines > 0 {
                    self.feed([0, wide], Shape { lines, rows_in_line, columns });
                }
                if rest > 0 {
                    self.feed([rows - rest, wide], Shape { lines: 1, rows_in_line: rest, columns });
                }
            }
        }
    }

    /// Runs the rectangle that starts at `origin`. Unless it has one line, its lines must be whole strips.
    unsafe fn feed(&mut self, origin: [usize; 2], shape: Shape) {
        let Self { isa, program, folds, places, buffers, .. } = *self;
        let (reads, writes) = (&program.reads, &program.writes);
        let width = shape.used().next_multiple_of(STRIP);
        let buffer = |index: usize| buffers.wrapping_add(index * BUFFER);
        let mut routes = SmallVec::<[Route; 32]>::new();
        routes.extend(reads.iter().map(|&input| shape.route(places[input], true)));
        routes.extend(writes.iter().map(|&output| shape.route(places[output], false)));
        let own_buffer = |fold: &(usize, usize)| program.folded[fold.1] == fold.0;
        let small = routes.iter().any(|route| matches!(route, Route::Buffered | Route::OneStrip))
            || folds.operands().zip(0..).any(|fold| own_buffer(&fold));
        let step = (if small { BUFFERED_BLOCK } else { BLOCK } / width).max(1);

        for first in (0..shape.lines).step_by(step) {
            let lines = step.min(shape.lines - first);
            let at = [origin[0] + first * shape.rows_in_line, origin[1]];
            let size = [lines * shape.rows_in_line, shape.columns];
            let mut streams = SmallVec::<[Stream; 32]>::new();
            // SAFETY: `size` from `at` lies within the tile, and what goes through a buffer is at most `BUFFER` floats.
            unsafe {
                for (index, (&operand, route)) in reads.iter().chain(writes).zip(&routes).enumerate() {
                    let (place, buffer) = (places[operand].at(at), buffer(index));
                    self.cells[operand] = match route {
                        Route::InPlace => {
                            let cell = Cell::moving(place.start.cast(), shape.rows_in_line * place.strides[0]);
                            if program.streamed[operand]
                                && !streams.iter().any(|stream| stream.cell.start == cell.start)
                            {
                                // Where lines lie apart, as in a block of a product, what comes later is in the lines
                                // below.
                                let ahead = if cell.line > width && (width < AHEAD || shape.lines > 1) {
                                    AHEAD.div_ceil(width) * cell.line
                                } else {
                                    AHEAD
                                };
                                streams.push(Stream { cell, ahead });
                            }
                            cell
                        }
                        Route::OneLine => {
                            if first == 0 {
                                place::widen(
                                    isa,
                                    place,
                                    Place::dense(buffer, shape.columns),
                                    [shape.rows_in_line, shape.columns],
                                );
                            }
                            Cell::moving(buffer, 0)
                        }
                        Route::OneStrip => {
                            place::widen(isa, place, Place::dense(buffer, STRIP), [lines, STRIP]);
                            Cell { line: STRIP, ..Cell::fixed(buffer) }
                        }
                        Route::Buffered => {
                            if index < reads.len() {
                                place::widen(isa, place, Place::dense(buffer, shape.columns), size);
                            }
                            Cell::moving(buffer, width)
                        }
                    };
                }
                for (operand, index) in folds.operands().zip(0..).filter(own_buffer) {
                    self.cells[operand] = Cell::moving(buffer(routes.len() + index), width);
                }
                if !self.is_idle() {
                    let cells = &*self.cells;
                    with_simd!(isa, |s| s.enter(
                        #[inline(always)]
                        || machine::run(s, &program.code, cells, &streams, lines, width)
                    ));
                }
                for (index, &output) in
                    (reads.len()..).zip(writes).filter(|&(index, _)| routes[index] == Route::Buffered)
                {
                    place::narrow(isa, Place::dense(buffer(index), shape.columns), places[output].at(at), size);
                }
                for (index, (fold, operand)) in folds.iter().zip(folds.operands()).enumerate() {
                    let mut values = Lines {
                        cell: self.cells[program.folded[index]],
                        lines,
                        rows_in_line: shape.rows_in_line,
                        columns: shape.columns,
                    };
                    if shape.lines > step && step < GATHERED_BLOCKS && fold.sums_columns(places[operand]) {
                        let (sum, turn) = (buffer(routes.len() + folds.len() + index), first / step % GATHERED_BLOCKS);
                        values.sum_into(isa, sum, turn == 0);
                        if turn + 1 < GATHERED_BLOCKS && first + step < shape.lines {
                            continue;
                        }
                        values = Lines { cell: Cell::moving(sum, 0), lines: 1, ..values };
                    }
                    fold.add_lines(isa, values, places[operand].at(at));
                }
            }
        }
    }

    /// Whether the code does nothing, or only copies an input onto itself.
    fn is_idle(&self) -> bool {
        let start = |cell: Option<usize>| cell.map(|cell| self.cells[cell].start);
        match self.program.code[..] {
            [] => true,
            [only] => only.opcode == Opcode::Nothing && start(only.load()) == start(only.store()),
            _ => false,
        }
    }
}
