//! Copies a rectangle between any two sets of strides.
//!
//! Every `unsafe` function here needs its views to be valid for `size` rows and columns, and what it writes to be used by
//! no other thread.

use super::view::TileView;
use crate::simd::{Isa, MAX_LANES, Simd, prefetch};

/// A rectangle is transposed in squares if both of its sides have this many elements.
pub(super) const LEAST_SQUARE: usize = 6;

/// Copies between views of one dtype.
pub(super) unsafe fn copy(isa: Isa, mut from: TileView, mut to: TileView, mut size: [usize; 2]) {
    if from.is_dense(size) && to.is_dense(size) {
        (from.strides, to.strides, size) = ([0, 1], [0, 1], [1, size[0] * size[1]]);
    }
    // Writes are to run along the rows, if those are not too short for it.
    if size[1] == 1 || (to.is_transposed() && size[0] >= LEAST_SQUARE) {
        (from, to, size) = (from.transposed(), to.transposed(), [size[1], size[0]]);
    }
    let (bytes, has_contiguous_rows) = (from.dtype.size(), from.strides[1] == 1 && to.strides[1] == 1);
    let is_transposing = from.is_transposed() && to.strides[1] == 1 && size[0].min(size[1]) >= LEAST_SQUARE;
    macro_rules! on_vectors {
        ($copy:expr) => {
            with_simd!(isa, |s| s.enter(
                #[inline(always)]
                move || $copy(s, from, to, size)
            ))
        };
    }
    // SAFETY: each type has the size of the elements, and the rest is the caller's promise.
    unsafe {
        match bytes {
            4 | 8 if has_contiguous_rows => {
                let words = bytes / 4;
                (from.strides[0], to.strides[0], size[1]) =
                    (words * from.strides[0], words * to.strides[0], words * size[1]);
                with_simd!(isa, |s| s.enter(
                    #[inline(always)]
                    move || copy_rows_of_words(s, from, to, size)
                ));
            }
            _ if has_contiguous_rows && size[1] * bytes >= 4 => copy_rows_of_bytes(from, to, size),
            4 if from.strides[1] == 0 && to.strides[1] == 1 => on_vectors!(fill_rows_of_words),
            4 if is_transposing => on_vectors!(transpose_words),
            1 if is_transposing => on_vectors!(transpose_narrow::<_, u8>),
            2 if is_transposing => on_vectors!(transpose_narrow::<_, u16>),
            8 if is_transposing => on_vectors!(transpose_double_words),
            1 => on_vectors!(copy_elements::<_, u8>),
            2 => on_vectors!(copy_elements::<_, u16>),
            4 => on_vectors!(copy_elements::<_, u32>),
            _ => on_vectors!(copy_elements::<_, u64>),
        }
    }
}

#[inline(always)]
unsafe fn copy_rows_of_words<S: Simd>(s: S, from: TileView, to: TileView, [rows, columns]: [usize; 2]) {
    let whole = columns - columns % S::LANES;
    for row in 0..rows {
        let (from, to) = (from.element::<f32>(row, 0), to.element::<f32>(row, 0));
        // SAFETY: each access lies within the row.
        unsafe {
            for column in (0..whole).step_by(S::LANES) {
                s.write(to.add(column), s.read(from.add(column)));
            }
            if whole < columns {
                s.write_up_to(to.add(whole), columns - whole, s.read_up_to(from.add(whole), columns - whole));
            }
        }
    }
}

/// A short row is two moves of a fixed size, which overlap as far as they must. A call would take longer.
unsafe fn copy_rows_of_bytes(from: TileView, to: TileView, [rows, columns]: [usize; 2]) {
    let len = columns * from.dtype.size();
    let starts = (0..rows).map(|row| (from.at([row, 0]).start, to.at([row, 0]).start));
    macro_rules! both_ends {
        ($bytes:literal) => {
            for (from, to) in starts {
                let [head, tail] = [0, len - $bytes].map(|at| from.add(at).cast::<[u8; $bytes]>().read());
                to.cast::<[u8; $bytes]>().write(head);
                to.add(len - $bytes).cast::<[u8; $bytes]>().write(tail);
            }
        };
    }
    // SAFETY: each access lies within a row.
    unsafe {
        match len {
            4..8 => both_ends!(4),
            8..16 => both_ends!(8),
            16..=32 => both_ends!(16),
            33..=64 => both_ends!(32),
            65..=128 => both_ends!(64),
            _ => starts.for_each(|(from, to)| from.copy_to(to, len)),
        }
    }
}

/// Repeats one element of `from` along each row of `to`.
#[inline(always)]
unsafe fn fill_rows_of_words<S: Simd>(s: S, from: TileView, to: TileView, [rows, columns]: [usize; 2]) {
    for row in 0..rows {
        // SAFETY: each access lies within the row.
        unsafe {
            let value = s.splat(from.element::<f32>(row, 0).read());
            for column in (0..columns).step_by(S::LANES) {
                s.write_up_to(to.element::<f32>(row, 0).add(column), columns - column, value);
            }
        }
    }
}

/// Moves squares through registers, from contiguous columns to contiguous rows.
#[inline(always)]
unsafe fn transpose_words<S: Simd>(s: S, from: TileView, to: TileView, [rows, columns]: [usize; 2]) {
    /// How far down each column is fetched ahead. The processor does not follow so many streams by itself.
    const AHEAD: usize = 32;
    for row in (0..rows).step_by(S::LANES) {
        for column in (0..columns).step_by(S::LANES) {
            let (height, width) = (rows - row, columns - column);
            let mut square = [s.zero(); MAX_LANES];
            // SAFETY: only the part of the square that lies within `size` is read and written.
            unsafe {
                for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
                    let start = from.element::<f32>(row, column + i.min(width - 1));
                    prefetch(start.wrapping_add(AHEAD));
                    *vector = s.read_up_to(start, height);
                }
                s.transpose(&mut square);
                for (i, &vector) in square[..S::LANES].iter().enumerate() {
                    if i < height {
                        s.write_up_to(to.element(row + i, column), width, vector);
                    }
                }
            }
        }
    }
}

/// As [`transpose_words`], for elements of one or two bytes, which are widened to words meanwhile.
#[inline(always)]
unsafe fn transpose_narrow<S: Simd, T: Narrow>(s: S, from: TileView, to: TileView, size @ [rows, columns]: [usize; 2]) {
    if !S::TUNED || rows.min(columns) < S::LANES {
        // SAFETY: the caller's promise.
        return unsafe { copy_singly::<T>(from, to, size) };
    }
    // The last square of each side overlaps the one before.
    for row in (0..rows).step_by(S::LANES).map(|row| row.min(rows - S::LANES)) {
        for column in (0..columns).step_by(S::LANES).map(|column| column.min(columns - S::LANES)) {
            let (mut square, mut words) = ([s.zero(); MAX_LANES], [0u32; MAX_LANES]);
            // SAFETY: the square lies within `size`, and the words hold a vector.
            unsafe {
                for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
                    let start = from.element::<T>(row, column + i);
                    (0..S::LANES).for_each(|lane| words[lane] = start.add(lane).read().into());
                    *vector = s.read(words.as_ptr().cast());
                }
                s.transpose(&mut square);
                for (i, &vector) in square[..S::LANES].iter().enumerate() {
                    s.write(words.as_mut_ptr().cast(), vector);
                    let start = to.element::<T>(row + i, column);
                    (0..S::LANES).for_each(|lane| start.add(lane).write(T::low_bits(words[lane])));
                }
            }
        }
    }
}

trait Narrow: Copy + Into<u32> {
    fn low_bits(word: u32) -> Self;
}

impl Narrow for u8 {
    #[inline(always)]
    fn low_bits(word: u32) -> Self {
        word as Self
    }
}

impl Narrow for u16 {
    #[inline(always)]
    fn low_bits(word: u32) -> Self {
        word as Self
    }
}

/// As [`transpose_words`], for elements of eight bytes. The compiler finds the shuffles.
#[inline(always)]
unsafe fn transpose_double_words<S: Simd>(_: S, from: TileView, to: TileView, [rows, columns]: [usize; 2]) {
    type T = u64;
    const SIDE: usize = 8;
    let [whole_rows, whole_columns] = [rows - rows % SIDE, columns - columns % SIDE];
    // SAFETY: the squares, the columns to their right and the rows below them all lie within `size`.
    unsafe {
        for row in (0..whole_rows).step_by(SIDE) {
            for column in (0..whole_columns).step_by(SIDE) {
                let mut square = [[0; SIDE]; SIDE];
                for (i, line) in square.iter_mut().enumerate() {
                    let start = from.element::<T>(row, column + i);
                    prefetch(start.wrapping_byte_add(128).cast());
                    *line = start.cast::<[T; SIDE]>().read();
                }
                for i in 0..SIDE {
                    let start = to.element::<T>(row + i, column);
                    square.iter().enumerate().for_each(|(j, line)| start.add(j).write(line[i]));
                }
            }
        }
        copy_singly::<T>(from.at([0, whole_columns]), to.at([0, whole_columns]), [whole_rows, columns - whole_columns]);
        copy_singly::<T>(from.at([whole_rows, 0]), to.at([whole_rows, 0]), [rows - whole_rows, columns]);
    }
}

/// Copies with any strides. The compiler vectorises the loops whose stride it knows.
#[inline(always)]
unsafe fn copy_elements<S: Simd, T: Copy>(_: S, from: TileView, to: TileView, size @ [rows, columns]: [usize; 2]) {
    macro_rules! with_stride {
        ($stride:literal) => {
            for row in 0..rows {
                let (from, to) = (from.element::<T>(row, 0), to.element::<T>(row, 0));
                for column in 0..columns {
                    to.add(column).write(from.add(column * $stride).read());
                }
            }
        };
    }
    // SAFETY: every offset is that of an element within `size`.
    unsafe {
        match (from.strides[1], to.strides[1]) {
            _ if columns < MAX_LANES => copy_singly::<T>(from, to, size),
            (0, 1) => {
                for row in 0..rows {
                    let value = from.element::<T>(row, 0).read();
                    std::slice::from_raw_parts_mut(to.element::<T>(row, 0), columns).fill(value);
                }
            }
            (2, 1) if S::TUNED => with_stride!(2),
            (3, 1) if S::TUNED => with_stride!(3),
            (4, 1) if S::TUNED => with_stride!(4),
            _ => copy_singly::<T>(from, to, size),
        }
    }
}

/// Copies one element at a time. Rows that are too short for a loop are walked down instead.
#[inline(never)]
unsafe fn copy_singly<T: Copy>(mut from: TileView, mut to: TileView, [mut rows, mut columns]: [usize; 2]) {
    if columns < 8 && rows > columns {
        (from, to, rows, columns) = (from.transposed(), to.transposed(), columns, rows);
    }
    for row in 0..rows {
        for column in 0..columns {
            // SAFETY: both elements lie within `size`.
            unsafe { to.element::<T>(row, column).write(from.element::<T>(row, column).read()) };
        }
    }
}
