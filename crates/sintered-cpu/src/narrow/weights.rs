//! A matrix of narrow weights, read as vectors of `f32`.

use bytemuck::Pod;
use half::{bf16, f16};
use sintered_ir::op::NarrowMatmul;

use crate::simd::{MAX_LANES, Simd};

/// A multiple of every vector's lanes, so a vector that starts at a multiple of its own has one scale.
pub(super) const BLOCK: usize = NarrowMatmul::BLOCK;

/// How one weight is stored.
pub(super) trait NarrowElement: Pod + Sync {
    /// Whether each block of a row has a scale.
    const SCALED: bool = false;

    /// The first `LANES` elements. Panics if there are fewer.
    fn widen<S: Simd>(s: S, from: &[Self]) -> S::V;
}

impl NarrowElement for bf16 {
    #[inline(always)]
    fn widen<S: Simd>(s: S, from: &[Self]) -> S::V {
        s.load_bf16(from)
    }
}

impl NarrowElement for f16 {
    #[inline(always)]
    fn widen<S: Simd>(s: S, from: &[Self]) -> S::V {
        s.load_f16(from)
    }
}

impl NarrowElement for i8 {
    const SCALED: bool = true;

    #[inline(always)]
    fn widen<S: Simd>(s: S, from: &[Self]) -> S::V {
        s.load_i8(from)
    }
}

/// Rows of `columns` weights without gaps, and their scales if they have any.
#[derive(Clone, Copy)]
pub(super) struct NarrowWeights<'a, N> {
    pub values: &'a [N],
    pub scales: &'a [f32],
    pub columns: usize,
}

/// A row of [`NarrowWeights`], or its part from the start of some block.
#[derive(Clone, Copy)]
pub(super) struct WeightRow<'a, N> {
    pub values: &'a [N],
    scales: &'a [f32],
}

impl<'a, N: NarrowElement> NarrowWeights<'a, N> {
    #[inline(always)]
    pub fn row(self, row: usize) -> WeightRow<'a, N> {
        let blocks = if N::SCALED { self.columns.div_ceil(BLOCK) } else { 0 };
        WeightRow {
            values: &self.values[row * self.columns..][..self.columns],
            scales: &self.scales[row * blocks..][..blocks],
        }
    }

    /// `COUNT` rows from `first` on. Row `last` stands in for those beyond it.
    #[inline(always)]
    pub fn rows<const COUNT: usize>(self, first: usize, last: usize) -> [WeightRow<'a, N>; COUNT] {
        std::array::from_fn(|at| self.row((first + at).min(last)))
    }
}

impl<'a, N: NarrowElement> WeightRow<'a, N> {
    /// The weights of a whole block, and their scale.
    ///
    /// # Safety
    /// The row must have all of that block.
    #[inline(always)]
    pub unsafe fn block(self, index: usize) -> (&'a [N], f32) {
        // SAFETY: the caller's promise, and a row has a scale for each block.
        unsafe {
            let values = std::slice::from_raw_parts(self.values.as_ptr().add(index * BLOCK), BLOCK);
            (values, if N::SCALED { *self.scales.get_unchecked(index) } else { 1.0 })
        }
    }

    /// The scaled weights from `at`, a multiple of `LANES` within the row, with zeros for those past its end.
    #[inline(always)]
    pub fn vector<S: Simd>(self, s: S, at: usize) -> S::V {
        let rest = &self.values[at..];
        let wide = if rest.len() >= S::LANES { N::widen(s, rest) } else { N::widen(s, &padded(rest)) };
        if N::SCALED { wide * s.splat(self.scales[at / BLOCK]) } else { wide }
    }
}

#[cold]
fn padded<N: NarrowElement>(few: &[N]) -> [N; MAX_LANES] {
    let mut all = [N::zeroed(); MAX_LANES];
    all[..few.len()].copy_from_slice(few);
    all
}
