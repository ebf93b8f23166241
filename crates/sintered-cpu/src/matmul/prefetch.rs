//! Software prefetching that is spread over the micro-kernel's work, so that memory and arithmetic overlap.

use super::view::{LINE, MatrixView, Panels, ResultView};
use crate::simd::prefetch;

/// Memory that a later block will use, to be fetched a few cache lines at a time while this one is multiplied. It is a
/// number of contiguous runs, evenly spaced, and it remembers how far the fetching has come.
#[derive(Clone, Copy)]
pub(crate) struct PrefetchRegion {
    /// The start of the current run, and the floats from it to the next.
    run: *const f32,
    stride: usize,
    run_lines: usize,
    /// The next line within the current run.
    line: usize,
    /// How many lines are left.
    lines: usize,
    /// How many of them each call of the micro-kernel fetches.
    per_block: usize,
    /// How many of those it fetches at a time.
    per_fetch: usize,
}

impl PrefetchRegion {
    pub const NOTHING: Self =
        Self { run: std::ptr::null(), stride: 0, run_lines: 0, line: 0, lines: 0, per_block: 0, per_fetch: 0 };

    pub fn slice(data: *const f32, len: usize) -> Self {
        Self::block(MatrixView::row_major(data, 0), 1, len)
    }

    /// Panels that are packed one after another, or that are a row-major block.
    pub fn panels(of: Panels, rows: usize, columns: usize) -> Self {
        match columns <= of.row {
            true => Self::block(MatrixView::row_major(of.data, of.row), rows, columns),
            false => Self::slice(of.data, rows * columns),
        }
    }

    /// Nothing, unless the rows or the columns are contiguous.
    pub fn block(matrix: MatrixView, rows: usize, columns: usize) -> Self {
        let (stride, runs, len) = match matrix {
            MatrixView { column: 1, row, .. } => (row, rows, columns),
            MatrixView { row: 1, column, .. } => (column, columns, rows),
            _ => return Self::NOTHING,
        };
        let (runs, len) = if stride == len { (1, runs * len) } else { (runs, len) };
        let run_lines = len.div_ceil(LINE);
        let lines = runs * run_lines;
        Self { run: matrix.data, stride, run_lines, lines, per_block: lines, ..Self::NOTHING }
    }

    /// A block of a result.
    pub fn result(target: ResultView, rows: usize, columns: usize) -> Self {
        Self::block(MatrixView::row_major(target.data, target.row), rows, columns)
    }

    /// Spreads the fetching over so many blocks, rather than one.
    pub fn over(self, blocks: usize) -> Self {
        Self { per_block: self.lines.div_ceil(blocks), ..self }
    }

    /// The lines that the next block is to fetch.
    pub fn per_block(&self) -> usize {
        self.per_block.min(self.lines)
    }

    /// Starts a block that will fetch so many times, and returns whether there is anything to fetch.
    pub fn begin(&mut self, fetches: usize) -> bool {
        if self.lines > 0 {
            self.per_fetch = self.per_block.div_ceil(fetches.max(1));
        }
        self.lines > 0
    }

    /// Fetches all that is left.
    pub fn fetch_all(&mut self) {
        self.per_fetch = self.lines;
        self.fetch();
    }

    /// Fetches the next few lines.
    #[inline(always)]
    pub fn fetch(&mut self) {
        let mut wanted = self.per_fetch.min(self.lines);
        self.lines -= wanted;
        while wanted > 0 {
            let lines = self.line..self.run_lines.min(self.line + wanted);
            (wanted, self.line) = (wanted - lines.len(), lines.end);
            lines.for_each(|line| prefetch(self.run.wrapping_add(line * LINE)));
            if self.line == self.run_lines {
                (self.run, self.line) = (self.run.wrapping_add(self.stride), 0);
            }
        }
    }
}
