//! Strided rectangles of elements in raw memory, and moving them to and from the interpreter's `f32`
//! lanes.
//!
//! An output may be the very memory of an input, so these are pointers and not slices. Every `unsafe` function here
//! needs its views to be valid for `size` rows and columns, and what it writes to be used by no other thread.

use std::mem::MaybeUninit;

use sintered_ir::{DType, Number};

use super::copy::copy;
use super::lanewise::{self, Arrays, Loop};
use crate::simd::Isa;

/// The most elements that are converted to or from lanes at once.
pub(super) const MAX_CONVERTED: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct TileView {
    pub start: *mut u8,
    pub dtype: DType,
    /// Elements from one row to the next, and from one column to the next.
    pub strides: [usize; 2],
}

impl TileView {
    /// Rows of `width` floats, one after another.
    pub fn dense(start: *mut f32, width: usize) -> Self {
        Self { start: start.cast(), dtype: DType::F32, strides: [width, 1] }
    }

    /// Whether these rows and columns lie one after another, without gaps.
    #[inline]
    pub fn is_dense(self, [rows, columns]: [usize; 2]) -> bool {
        (columns == 1 || self.strides[1] == 1) && (rows == 1 || self.strides[0] == columns)
    }

    /// Whether its columns are contiguous, and its rows are not.
    #[inline]
    pub fn is_transposed(self) -> bool {
        self.strides[0] == 1 && self.strides[1] > 1
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }

    #[inline]
    pub fn skip(self, elements: usize) -> Self {
        Self { start: self.start.wrapping_add(elements * self.dtype.size()), ..self }
    }

    #[inline]
    pub fn at(self, [row, column]: [usize; 2]) -> Self {
        self.skip(row * self.strides[0] + column * self.strides[1])
    }

    /// Where an element is, for a `T` of the dtype's size.
    #[inline(always)]
    pub fn element<T>(self, row: usize, column: usize) -> *mut T {
        self.start.cast::<T>().wrapping_add(row * self.strides[0] + column * self.strides[1])
    }

    /// The first element.
    #[inline]
    pub unsafe fn read(self) -> Number {
        // SAFETY: the caller promises one valid element.
        Number::read(self.dtype, unsafe { std::slice::from_raw_parts(self.start, self.dtype.size()) })
    }

    #[inline]
    pub unsafe fn write(self, number: Number) {
        // SAFETY: the caller promises one valid element that is its own.
        number.write(self.dtype, unsafe { std::slice::from_raw_parts_mut(self.start, self.dtype.size()) });
    }
}

/// Fills dense `f32` lanes from at most [`MAX_CONVERTED`] elements of any dtype. A `bool` becomes a mask.
pub(super) unsafe fn widen(isa: Isa, from: TileView, to: TileView, size: [usize; 2]) {
    let convert = match from.dtype {
        // SAFETY: the caller's promise.
        DType::F32 => return unsafe { copy(isa, from, to, size) },
        DType::Bool => lanewise::bool_to_mask(),
        other => lanewise::cast(other, DType::F32).expect("every dtype converts to f32"),
    };
    let mut staging = Staging::uninit();
    let staged = staging_view(&mut staging, from.dtype, size);
    // SAFETY: the caller's promise, and the staging buffer holds `size`.
    unsafe {
        if !convert_in_place(isa, convert, from, to, size) {
            copy(isa, from, staged, size);
            convert(isa, Arrays::unary(staged.start, to.start, size[0] * size[1]));
        }
    }
}

/// Stores at most [`MAX_CONVERTED`] dense `f32` lanes as a dtype of that kind, or masks as `bool`.
pub(super) unsafe fn narrow(isa: Isa, from: TileView, to: TileView, size: [usize; 2]) {
    let lanes = match to.dtype {
        // SAFETY: the caller's promise.
        DType::F32 => return unsafe { copy(isa, from, to, size) },
        DType::Bool => DType::I32,
        _ => DType::F32,
    };
    let convert = lanewise::cast(lanes, to.dtype).expect("the interpreter makes only floats and masks");
    let mut staging = Staging::uninit();
    let staged = staging_view(&mut staging, to.dtype, size);
    // SAFETY: the caller's promise, and the staging buffer holds `size`.
    unsafe {
        if !convert_in_place(isa, convert, from, to, size) {
            convert(isa, Arrays::unary(from.start, staged.start, size[0] * size[1]));
            copy(isa, staged, to, size);
        }
    }
}

/// Where strided elements lie densely while they are converted.
type Staging = MaybeUninit<[u64; MAX_CONVERTED]>;

fn staging_view(staging: &mut Staging, dtype: DType, [rows, columns]: [usize; 2]) -> TileView {
    assert!(rows * columns <= MAX_CONVERTED);
    TileView { start: staging.as_mut_ptr().cast(), dtype, strides: [columns, 1] }
}

/// Converts without a copy, if the views have long contiguous rows. Says whether they do.
unsafe fn convert_in_place(isa: Isa, convert: Loop, from: TileView, to: TileView, size: [usize; 2]) -> bool {
    let has_long_rows = from.strides[1] == 1 && to.strides[1] == 1 && size[1] >= 128;
    let [rows, len] = match size {
        _ if from.is_dense(size) && to.is_dense(size) => [1, size[0] * size[1]],
        _ if has_long_rows => size,
        _ => return false,
    };
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe { convert(isa, Arrays::unary(from.at([row, 0]).start, to.at([row, 0]).start, len)) };
    }
    true
}
