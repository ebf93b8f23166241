//! Unchecked views of the blocks that the inner routines work on. Making and moving one is safe; reading it is not.

use crate::simd::{Isa, Simd};

/// Floats in a cache line.
pub(crate) const LINE: usize = 16;

/// The most rows of a register tile.
pub(crate) const TILE_ROWS: usize = 6;

/// The most vectors across a register tile. With its sums, one row of the right factor and one element of the left,
/// a tile takes 15 of 16 registers or 29 of 32.
pub(crate) const fn tile_vectors<S: Simd>() -> usize {
    if S::REGISTERS >= 32 { 4 } else { 2 }
}

/// The columns of a register tile, and so of a panel.
pub(crate) fn tile_width(isa: Isa) -> usize {
    fn of<S: Simd>(_: S) -> usize {
        S::LANES * tile_vectors::<S>()
    }
    with_simd!(isa, |s| of(s))
}

/// What one row and one step along `k` cost the micro-kernel, in multiply-adds, for a block with so many columns.
pub(crate) fn tile_row_work(lanes: usize, tile_width: usize, columns: usize) -> f64 {
    // A narrow register tile loads more for each FMA.
    let padded = columns.next_multiple_of(lanes);
    let slowdown = match padded / lanes {
        _ if padded >= tile_width => 1.0,
        1 => 1.35,
        _ => 1.12,
    };
    slowdown * padded as f64
}

/// A stride of at least `len` that is an odd number of cache lines, so that rows spread over all the sets of a cache.
pub(crate) fn odd_line_stride(len: usize) -> usize {
    (len.div_ceil(LINE) | 1) * LINE
}

/// Element `i, j` is at `data + i · row + j · column`.
#[derive(Clone, Copy)]
pub(crate) struct MatrixView<T = f32> {
    pub data: *const T,
    pub row: usize,
    pub column: usize,
}

impl<T> MatrixView<T> {
    pub fn row_major(data: *const T, row: usize) -> Self {
        Self { data, row, column: 1 }
    }

    /// The part that starts at `i, j`.
    #[inline(always)]
    pub fn at(self, i: usize, j: usize) -> Self {
        Self { data: self.data.wrapping_add(i * self.row + j * self.column), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { data: self.data, row: self.column, column: self.row }
    }
}

/// A matrix cut into panels as wide as a register tile, `w`: element `i, j` is at
/// `data + (j / w) · panel + i · row + j % w`. Its last columns fill a whole vector.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    pub data: *const f32,
    pub row: usize,
    pub panel: usize,
}

impl Panels {
    /// Panels of `rows` rows that follow each other without gaps.
    pub fn packed(data: *const f32, rows: usize, tile_width: usize) -> Self {
        Self { data, row: tile_width, panel: rows * tile_width }
    }

    pub fn row_major(data: *const f32, row: usize, tile_width: usize) -> Self {
        Self { data, row, panel: tile_width }
    }
}

/// Where a block of a product goes, and what is added to it.
#[derive(Clone, Copy)]
pub(crate) struct ResultView<T = f32> {
    pub data: *mut T,
    pub row: usize,
    /// Null for nothing.
    pub addend: *const T,
    pub addend_row: usize,
}

impl<T: Copy> ResultView<T> {
    pub fn new(data: *mut T, row: usize) -> Self {
        Self { data, row, addend: std::ptr::null(), addend_row: 0 }
    }

    /// Adds `bias` to each row.
    pub fn biased(self, bias: Option<&[T]>) -> Self {
        bias.map_or(self, |bias| Self { addend: bias.as_ptr(), addend_row: 0, ..self })
    }

    /// If `wanted`, adds what the block already holds, in place of any bias.
    pub fn accumulating(self, wanted: bool) -> Self {
        if wanted { Self { addend: self.data, addend_row: self.row, ..self } } else { self }
    }

    /// The part that starts at `i, j`.
    #[inline(always)]
    pub fn at(self, i: usize, j: usize) -> Self {
        let skipped = if self.addend.is_null() { 0 } else { i * self.addend_row + j };
        Self { data: self.data.wrapping_add(i * self.row + j), addend: self.addend.wrapping_add(skipped), ..self }
    }
}
