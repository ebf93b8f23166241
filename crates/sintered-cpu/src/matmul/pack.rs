//! Packing: copies a block of any strides into the panels that the micro-kernel reads in order.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::view::{MatrixView, Panels, tile_vectors};
use crate::simd::{Isa, MAX_LANES, Simd};

/// The families of packed forms.
#[derive(Clone, Copy, Hash)]
pub(crate) enum PackedFormat {
    Panels,
    Indirect,
    Winograd,
}

impl PackedFormat {
    /// The [`crate::product::Packing::format`] of the member that these numbers describe.
    pub fn tag(self, numbers: &[usize]) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one((self, numbers))
    }
}

/// Copies `rows` by `columns` elements, and pads each row with zeros to whole vectors.
///
/// # Safety
/// `from` must be valid for reading at that size, and `to` for writing at the padded size.
pub(crate) unsafe fn pack(isa: Isa, from: MatrixView, rows: usize, columns: usize, to: Panels) {
    // SAFETY: the caller's promise.
    with_simd!(isa, |s| unsafe {
        match from {
            MatrixView { column: 1, .. } => copy(s, from, rows, columns, to),
            MatrixView { row: 1, .. } => transpose(s, from, rows, columns, to),
            _ => copy_strided(s, from, rows, columns, to),
        }
    })
}

#[inline(always)]
fn address<S: Simd>(to: Panels, i: usize, j: usize) -> *mut f32 {
    let width = S::LANES * tile_vectors::<S>();
    to.data.wrapping_add(j / width * to.panel + i * to.row + j % width).cast_mut()
}

unsafe fn copy<S: Simd>(s: S, from: MatrixView, rows: usize, columns: usize, to: Panels) {
    /// The rows of a group fill neighbouring lines of each panel, and are few enough to be prefetched as streams.
    const GROUP: usize = 8;
    let width = S::LANES * tile_vectors::<S>();
    s.enter(
        #[inline(always)]
        || {
            for first in (0..rows).step_by(GROUP) {
                let group = first..rows.min(first + GROUP);
                for panel in 0..columns / width {
                    for i in group.clone() {
                        let (from, to) =
                            (from.at(i, 0).data.wrapping_add(panel * width), address::<S>(to, i, panel * width));
                        for j in 0..tile_vectors::<S>() {
                            // SAFETY: the vector lies in the block.
                            unsafe { s.write(to.add(j * S::LANES), s.read(from.add(j * S::LANES))) };
                        }
                    }
                }
                for j in (columns - columns % width..columns).step_by(S::LANES) {
                    for i in group.clone() {
                        // SAFETY: only elements of the block are read, and `to` is padded.
                        unsafe { s.write(address::<S>(to, i, j), s.read_up_to(from.at(i, j).data, columns - j)) };
                    }
                }
            }
        },
    );
}

unsafe fn transpose<S: Simd>(s: S, from: MatrixView, rows: usize, columns: usize, to: Panels) {
    s.enter(
        #[inline(always)]
        || {
            for j in (0..columns).step_by(S::LANES) {
                let whole = if columns - j >= S::LANES { rows / S::LANES } else { 0 };
                // SAFETY: the squares are cut to the block.
                unsafe {
                    for i in 0..whole {
                        let i = i * S::LANES;
                        transpose_square(s, from.at(i, j), S::LANES, S::LANES, address::<S>(to, i, j), to.row);
                    }
                    for i in (whole * S::LANES..rows).step_by(S::LANES) {
                        transpose_square(s, from.at(i, j), rows - i, columns - j, address::<S>(to, i, j), to.row);
                    }
                }
            }
        },
    );
}

#[inline(always)]
unsafe fn transpose_square<S: Simd>(s: S, from: MatrixView, rows: usize, columns: usize, to: *mut f32, stride: usize) {
    let mut vectors = [s.zero(); MAX_LANES];
    for (j, vector) in vectors[..S::LANES].iter_mut().enumerate() {
        if j < columns {
            // SAFETY: the caller has `columns` columns of `rows` elements.
            *vector = unsafe { s.read_up_to(from.at(0, j).data, rows) };
        }
    }
    s.transpose(&mut vectors);
    for (i, &vector) in vectors[..S::LANES].iter().enumerate() {
        if i < rows {
            // SAFETY: the caller has room for `rows` vectors.
            unsafe { s.write(to.add(i * stride), vector) };
        }
    }
}

unsafe fn copy_strided<S: Simd>(_: S, from: MatrixView, rows: usize, columns: usize, to: Panels) {
    for i in 0..rows {
        for j in 0..columns.next_multiple_of(S::LANES) {
            // SAFETY: only elements of the block are read, and `to` is padded.
            unsafe { *address::<S>(to, i, j) = if j < columns { *from.at(i, j).data } else { 0.0 } };
        }
    }
}
