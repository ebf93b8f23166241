//! What one task of a narrow product reads and writes.

use std::marker::PhantomData;
use std::ops::Range;

use super::weights::NarrowWeights;

/// The arguments of one product of `m` by `k` activations.
pub(super) struct NarrowArguments<'a, N> {
    pub x: &'a [f32],
    pub weights: NarrowWeights<'a, N>,
    pub bias: Option<&'a [f32]>,
    pub transposed: bool,
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

/// The rectangle of the result that belongs to one task.
pub(super) struct ResultRectangle<'a> {
    pub result: *mut f32,
    pub width: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub borrow: PhantomData<&'a mut [f32]>,
}

impl ResultRectangle<'_> {
    /// The address of a part's first element. Panics unless the part lies in the rectangle.
    #[inline(always)]
    pub fn corner(&mut self, rows: &Range<usize>, columns: &Range<usize>) -> *mut f32 {
        let within = |part: &Range<usize>, whole: &Range<usize>| whole.start <= part.start && part.end <= whole.end;
        assert!(within(rows, &self.rows) && within(columns, &self.columns));
        self.result.wrapping_add(rows.start * self.width + columns.start)
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize, columns: Range<usize>) -> &mut [f32] {
        // SAFETY: `corner` checks that the elements lie in the rectangle, which is this task's alone.
        unsafe { std::slice::from_raw_parts_mut(self.corner(&(row..row + 1), &columns), columns.len()) }
    }
}
