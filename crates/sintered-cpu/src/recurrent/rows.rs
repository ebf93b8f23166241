//! Unchecked views of the matrices that the threads of the time loop share, and the loop over the vectors of a row.

use std::ops::Range;

use crate::kernel::Input;
use crate::simd::Simd;

/// Row `i` starts at `data + i · stride`. Making and moving one is safe; reading and writing are not.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct RawRows {
    data: *mut f32,
    stride: usize,
}

// SAFETY: the elements can be reached only through `unsafe` code, which promises that no other thread writes them.
unsafe impl Sync for RawRows {}

impl RawRows {
    pub fn new(data: &mut [f32], stride: usize) -> Self {
        Self { data: data.as_mut_ptr(), stride }
    }

    /// Rows that must never be written.
    pub fn reading(data: &[f32], stride: usize) -> Self {
        Self { data: data.as_ptr().cast_mut(), stride }
    }

    /// Rows of the same stride that must never be written.
    pub fn like(self, data: &[f32]) -> Self {
        Self::reading(data, self.stride)
    }

    pub fn stride(self) -> usize {
        self.stride
    }

    #[inline(always)]
    pub fn at(self, row: usize) -> *mut f32 {
        self.data.wrapping_add(row * self.stride)
    }

    /// The rows from `row` on.
    #[inline(always)]
    pub fn skip(self, row: usize) -> Self {
        Self { data: self.at(row), ..self }
    }
}

/// The rows of an input that `output` has the shape of, and may be overwriting.
pub(super) fn rows_of(input: Input<'_>, output: RawRows) -> RawRows {
    input.unless_overwritten().map_or(output, |elements| output.like(elements))
}

/// A run of hidden units. Loops over it should each touch few rows: their pointers then stay in registers, and their
/// long chains of dependent instructions overlap.
#[derive(Clone, Copy)]
pub(super) struct UnitRange<S> {
    pub s: S,
    start: usize,
    end: usize,
}

/// Evaluates `$body` with `$u` bound to each of the [`UnitVector`] that cover a [`UnitRange`].
macro_rules! for_each_vector {
    ($span:expr, |$u:ident| $body:expr) => {
        $span.each(
            #[inline(always)]
            |$u| $body,
        )
    };
}

pub(super) use for_each_vector;

impl<S: Simd> UnitRange<S> {
    pub fn new(s: S, units: &Range<usize>) -> Self {
        Self { s, start: units.start, end: units.end }
    }

    #[inline(always)]
    pub fn each(self, visit: impl Fn(UnitVector<S>)) {
        let Self { s, start: mut first, end } = self;
        while first + S::LANES <= end {
            visit(UnitVector { s, first, len: S::LANES });
            first += S::LANES;
        }
        if first < end {
            visit(UnitVector { s, first, len: end - first });
        }
    }

    /// Copies these units in each of `count` runs of `stride` elements.
    ///
    /// # Safety
    /// Those of `from` must be valid for reading, and those of `to` for writing.
    #[inline(always)]
    pub unsafe fn copy(self, from: *const f32, to: *mut f32, count: usize, stride: usize) {
        for at in (0..count).map(|index| index * stride) {
            // SAFETY: the caller's promise.
            for_each_vector!(self, |u| unsafe { u.set(to.wrapping_add(at), u.get(from.wrapping_add(at))) });
        }
    }

    /// Zeroes these units in each of `count` runs of `stride` elements.
    ///
    /// # Safety
    /// They must be valid for writing.
    #[inline(always)]
    pub unsafe fn clear(self, row: *mut f32, count: usize, stride: usize) {
        for index in 0..count {
            // SAFETY: the caller's promise.
            unsafe { row.wrapping_add(index * stride + self.start).write_bytes(0, self.end - self.start) };
        }
    }
}

/// Some hidden units that fit in one vector.
#[derive(Clone, Copy)]
pub(super) struct UnitVector<S> {
    s: S,
    first: usize,
    len: usize,
}

impl<S: Simd> UnitVector<S> {
    /// These units of `N` rows of `stride` elements that follow each other.
    ///
    /// # Safety
    /// Those elements must be valid for reading.
    #[inline(always)]
    pub unsafe fn gates<const N: usize>(self, row: *const f32, stride: usize) -> [S::V; N] {
        let mut gates = [self.s.zero(); N];
        for (index, gate) in gates.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *gate = unsafe { self.get(row.wrapping_add(index * stride)) };
        }
        gates
    }

    /// # Safety
    /// The elements that [`UnitVector::gates`] reads must be valid for writing.
    #[inline(always)]
    pub unsafe fn set_gates<const N: usize>(self, row: *mut f32, stride: usize, gates: [S::V; N]) {
        for (index, &gate) in gates.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { self.set(row.wrapping_add(index * stride), gate) };
        }
    }

    /// # Safety
    /// These units of `row` must be valid for reading.
    #[inline(always)]
    pub unsafe fn get(self, row: *const f32) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { self.s.read_up_to(row.wrapping_add(self.first), self.len) }
    }

    /// # Safety
    /// These units of `row` must be valid for writing.
    #[inline(always)]
    pub unsafe fn set(self, row: *mut f32, v: S::V) {
        // SAFETY: the caller's promise.
        unsafe { self.s.write_up_to(row.wrapping_add(self.first), self.len, v) }
    }
}
