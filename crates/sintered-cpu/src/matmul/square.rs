//! Transposes a square of vectors whose rows lie anywhere. The loops have no branches, so the square stays in registers.

#![expect(clippy::needless_range_loop, reason = "loops over indices are unrolled, and those over slices are not")]

use crate::simd::{MAX_LANES, Simd};

/// The first `LANES` vectors count.
pub(crate) type Square<S> = [<S as crate::simd::Splat>::V; MAX_LANES];

/// The transpose of the square whose rows start at `row(0)`, `row(1)` and so on. Each has `len` elements, and then zeros.
///
/// # Safety
/// Each row must be valid for reading `len` elements, or `LANES` if that is fewer.
#[inline(always)]
pub(crate) unsafe fn read_transposed<S: Simd>(s: S, len: usize, row: impl Fn(usize) -> *const f32) -> Square<S> {
    let mut square = [s.zero(); MAX_LANES];
    // SAFETY: the caller's promise.
    unsafe {
        if len >= S::LANES {
            for i in 0..S::LANES {
                square[i] = s.read(row(i));
            }
        } else {
            for i in 0..S::LANES {
                square[i] = s.load_partial(std::slice::from_raw_parts(row(i), len));
            }
        }
    }
    s.transpose(&mut square);
    square
}

/// Writes the first `len` elements of each row of a square to `row(0)`, `row(1)` and so on, in that order.
///
/// # Safety
/// Each row must be valid for writing `len` elements, or `LANES` if that is fewer.
#[inline(always)]
pub(crate) unsafe fn write_rows<S: Simd>(s: S, square: Square<S>, len: usize, row: impl Fn(usize) -> *mut f32) {
    // SAFETY: the caller's promise.
    unsafe {
        if len >= S::LANES {
            for i in 0..S::LANES {
                s.write(row(i), square[i]);
            }
        } else {
            for i in 0..S::LANES {
                s.store_partial(std::slice::from_raw_parts_mut(row(i), len), square[i]);
            }
        }
    }
}
