//! Strided rectangles of elements in raw memory, and moving them: as they are, or to and from the interpreter's `f32`
//! lanes.
//!
//! An output may be the very memory of an input, so these are pointers and not slices. Every `unsafe` function here
//! needs its views to be valid for `size` rows and columns, and what it writes to be used by no other thread.

use half::{bf16, f16};
use sintered_ir::{DType, Number};

use crate::simd::{Isa, MAX_LANES, Simd};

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

    #[inline]
    pub fn skip(self, elements: usize) -> Self {
        Self { start: self.start.wrapping_add(elements * self.dtype.size()), ..self }
    }

    #[inline]
    pub fn at(self, [row, column]: [usize; 2]) -> Self {
        self.skip(row * self.strides[0] + column * self.strides[1])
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

/// Writes `f` of each element of `from` to `to`, as the given types whatever their dtypes say.
#[inline(always)]
pub(super) unsafe fn convert<A: Copy, B: Copy>(
    from: TileView,
    to: TileView,
    [rows, columns]: [usize; 2],
    f: impl Fn(A) -> B,
) {
    for row in 0..rows {
        // SAFETY: every offset is that of an element within `size`.
        unsafe {
            let (a, b) =
                (from.start.cast::<A>().add(row * from.strides[0]), to.start.cast::<B>().add(row * to.strides[0]));
            match (from.strides[1], to.strides[1]) {
                (1, 1) => {
                    for i in 0..columns {
                        b.add(i).write_unaligned(f(a.add(i).read_unaligned()));
                    }
                }
                (0, 1) => {
                    let value = f(a.read_unaligned());
                    for i in 0..columns {
                        b.add(i).write_unaligned(value);
                    }
                }
                (p, q) => {
                    for i in 0..columns {
                        b.add(i * q).write_unaligned(f(a.add(i * p).read_unaligned()));
                    }
                }
            }
        }
    }
}

/// Copies between views of one dtype.
pub(super) unsafe fn copy(isa: Isa, from: TileView, to: TileView, size: [usize; 2]) {
    // SAFETY: each type has the size of the elements, and the rest is the caller's promise.
    unsafe {
        match from.dtype.size() {
            1 => convert(from, to, size, |x: u8| x),
            2 => convert(from, to, size, |x: u16| x),
            4 => with_simd!(isa, |s| s.enter(
                #[inline(always)]
                || copy_words(s, from, to, size)
            )),
            _ => convert(from, to, size, |x: u64| x),
        }
    }
}

/// Copies 4-byte elements, through registers in squares where the two views run in different directions.
#[inline(always)]
unsafe fn copy_words<S: Simd>(s: S, mut from: TileView, mut to: TileView, mut size: [usize; 2]) {
    if size[0] > 1 && to.strides[0] == 1 && to.strides[1] != 1 {
        from.strides.reverse();
        to.strides.reverse();
        size.reverse();
    }
    let transposing = from.strides[0] == 1 && from.strides[1] > 1 && to.strides[1] == 1;
    let in_squares = |len: usize| if transposing { len - len % S::LANES } else { 0 };
    let (rows, columns) = (in_squares(size[0]), in_squares(size[1]));
    // SAFETY: the squares, the columns to their right and the rows below them all lie within `size`.
    unsafe {
        for column in (0..columns).step_by(S::LANES) {
            for row in (0..rows).step_by(S::LANES) {
                let mut square = [s.zero(); MAX_LANES];
                for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
                    *vector = s.read(from.start.cast::<f32>().add(row + (column + i) * from.strides[1]));
                }
                s.transpose(&mut square);
                for (i, &vector) in square[..S::LANES].iter().enumerate() {
                    s.write(to.start.cast::<f32>().add((row + i) * to.strides[0] + column), vector);
                }
            }
        }
        for (at, size) in [([0, columns], [rows, size[1] - columns]), ([rows, 0], [size[0] - rows, size[1]])] {
            if size[1] > 0 {
                convert(
                    from.at(at),
                    to.at(at),
                    size,
                    #[inline(always)]
                    |x: u32| x,
                );
            }
        }
    }
}

/// Fills `f32` lanes from any dtype. A `bool` becomes a mask.
pub(super) unsafe fn widen(isa: Isa, from: TileView, to: TileView, size: [usize; 2]) {
    // SAFETY: each arm reads the type of its dtype, and the rest is the caller's promise.
    unsafe {
        match from.dtype {
            DType::F32 => copy(isa, from, to, size),
            DType::F64 => convert(from, to, size, |x: f64| x as f32),
            DType::BF16 => convert(from, to, size, |x: u16| u32::from(x) << 16),
            DType::F16 => convert(from, to, size, f16::to_f32),
            DType::I64 => convert(from, to, size, |x: i64| x as f32),
            DType::I32 => convert(from, to, size, |x: i32| x as f32),
            DType::U8 => convert(from, to, size, |x: u8| f32::from(x)),
            DType::Bool => convert(from, to, size, |x: u8| u32::from(x != 0).wrapping_neg()),
            other => unreachable!("cannot load {other}"),
        }
    }
}

/// Stores `f32` lanes as a dtype of that kind, or masks as `bool`.
pub(super) unsafe fn narrow(isa: Isa, from: TileView, to: TileView, size: [usize; 2]) {
    // SAFETY: each arm writes the type of its dtype, and the rest is the caller's promise.
    unsafe {
        match to.dtype {
            DType::F32 => copy(isa, from, to, size),
            DType::BF16 => convert(from, to, size, bf16::from_f32),
            DType::F16 => convert(from, to, size, f16::from_f32),
            DType::Bool => convert(from, to, size, |mask: u32| u8::from(mask != 0)),
            other => unreachable!("the interpreter makes no {other}"),
        }
    }
}
