//! Convolution and its weight gradient as implicit matmuls. The im2col matrix of patches, with a row for each output
//! pixel and a column for each tap and channel, is never stored: it is gathered one cache-sized strip at a time
//! (Chetlur and others, 2014, "cuDNN: Efficient Primitives for Deep Learning").

use std::hint::black_box;
use std::ops::Range;

use smallvec::smallvec;

use super::geometry::ConvGeometry;
use crate::matmul::problem::{ImplicitMatrix, LeftFactor, MatmulProblem, Placement, StridedBatch};
use crate::simd::{Isa, Simd};

/// `patches · filters`.
pub(super) fn forward(isa: Isa, g: ConvGeometry) -> MatmulProblem {
    let left = match g.is_pointwise() {
        true => LeftFactor::Strided(by_group(g.groups, g.inputs)),
        false => LeftFactor::Gathered(Box::new(PatchMatrix { isa, g })),
    };
    let (m, k, right) = (g.output_pixels(), g.taps() * g.inputs, by_group(g.groups, g.outputs));
    MatmulProblem {
        placement: Placement::SideBySide,
        ..MatmulProblem::stacked([g.groups, m, k, g.outputs], left, right)
    }
}

/// `patchesᵀ · gradient`.
pub(super) fn weight_gradient(isa: Isa, g: ConvGeometry) -> MatmulProblem {
    let MatmulProblem { m, k, left, .. } = forward(isa, g);
    let left = match left {
        LeftFactor::Strided(left) => LeftFactor::Strided(left.transposed()),
        LeftFactor::Gathered(patches) | LeftFactor::GatheredTransposed(patches) => {
            LeftFactor::GatheredTransposed(patches)
        }
    };
    MatmulProblem { m: k, k: m, left, swapped: true, ..forward(isa, g) }
}

/// `gradient · filtersᵀ`, which is the whole input gradient of a pointwise convolution.
pub(super) fn pointwise_input_gradient(g: ConvGeometry) -> MatmulProblem {
    let left = by_group(g.groups, g.outputs);
    let (m, k, n, right) = (g.output_pixels(), g.outputs, g.inputs, left.clone().transposed());
    MatmulProblem {
        placement: Placement::SideBySide,
        ..MatmulProblem::stacked([g.groups, m, k, n], LeftFactor::Strided(left), right)
    }
}

/// Row-major matrices of `channels` columns, side by side.
fn by_group(groups: usize, channels: usize) -> StridedBatch {
    StridedBatch { batch: smallvec![(groups, channels)], row_stride: groups * channels, column_stride: 1 }
}

/// The taps that are copied as one run. Neighbouring taps of a row read neighbouring memory, so with few channels a whole row
/// of taps is one vector.
pub(super) fn joined_taps(g: &ConvGeometry) -> usize {
    if g.groups == 1 && g.x.dilation == 1 { g.x.taps } else { 1 }
}

struct PatchMatrix {
    isa: Isa,
    g: ConvGeometry,
}

/// Windows of `len` elements from one row of an image, for neighbouring pixels.
struct RowWindows<'a> {
    /// Starts with the row, and may go on past it.
    from: &'a [f32],
    row_len: usize,
    start: isize,
    step: usize,
    len: usize,
}

impl ImplicitMatrix for PatchMatrix {
    fn gather(&self, from: &[f32], group: usize, block: [Range<usize>; 2], to: &mut [f32], stride: usize) {
        with_simd!(self.isa, |s| s.enter(
            #[inline(always)]
            || gather(s, &self.g, from, group, block, to, stride)
        ));
    }
}

#[inline(always)]
fn gather<S: Simd>(
    s: S,
    g: &ConvGeometry,
    from: &[f32],
    group: usize,
    [pixels, columns]: [Range<usize>; 2],
    to: &mut [f32],
    stride: usize,
) {
    if pixels.is_empty() || columns.is_empty() {
        return;
    }
    let (channels, row_len) = (g.input_channels(), g.x.input * g.input_channels());
    let joined = joined_taps(g);
    let run = joined * g.inputs;
    let (first_tap, skipped) = (columns.start / run * joined, columns.start % run);
    let first_tap = (first_tap / g.x.taps, first_tap % g.x.taps);
    let (row, mut x) = (pixels.start / g.x.output, pixels.start % g.x.output);
    let (mut image, mut y, mut done) = (row / g.y.output, row % g.y.output, 0);
    while done < pixels.len() {
        let count = (g.x.output - x).min(pixels.len() - done);
        let to = &mut to[done * stride..][..count * stride];
        let ((mut tap_y, mut tap_x), mut skipped, mut column) = (first_tap, skipped, 0);
        while column < columns.len() {
            let (source, len) = (g.y.source(y, tap_y) as usize, (run - skipped).min(columns.len() - column));
            let from = if source < g.y.input { &from[(image * g.y.input + source) * row_len..] } else { &[] };
            let start = g.x.source(x, tap_x).saturating_mul(channels as isize);
            let start = start.saturating_add((group * g.inputs + skipped) as isize);
            let windows =
                RowWindows { from, row_len: row_len.min(from.len()), start, step: g.x.stride * channels, len };
            copy(s, windows, to, column, stride);
            (column, skipped, tap_x) = (column + len, 0, tap_x + joined);
            if tap_x == g.x.taps {
                (tap_y, tap_x) = (tap_y + 1, 0);
            }
        }
        (done, x, y) = (done + count, 0, y + 1);
        if y == g.y.output {
            (image, y) = (image + 1, 0);
        }
    }
}

/// Copies a window to each row of `to`, with zeros for what lies outside the image. It writes whole vectors, and the
/// next run of columns overwrites the excess.
#[inline(always)]
fn copy<S: Simd>(s: S, windows: RowWindows<'_>, to: &mut [f32], column: usize, stride: usize) {
    let RowWindows { from, row_len, mut start, step, len } = windows;
    let padded = len.next_multiple_of(S::LANES);
    assert!(column + len + S::LANES - 1 <= stride);
    let last_inside = (row_len as isize - len as isize).min(from.len() as isize - padded as isize);
    let (mut row, end) = (0, to.len().saturating_sub(stride - 1));
    let to = to.as_mut_ptr().wrapping_add(column);
    while row < end {
        // SAFETY: `padded` elements fit in each row of `to`, and reads are kept inside `from`.
        unsafe {
            if start < 0 || start > last_inside {
                copy_clipped(s, &from[..row_len], start, len, to.add(row));
                (row, start) = (row + stride, start.saturating_add(step as isize));
                continue;
            }
            let from = from.as_ptr();
            match padded / S::LANES {
                1 => copy_inside(s, 1, from, (&mut start, step, last_inside), to, (&mut row, stride, end)),
                2 => copy_inside(s, 2, from, (&mut start, step, last_inside), to, (&mut row, stride, end)),
                vectors => copy_inside(s, vectors, from, (&mut start, step, last_inside), to, (&mut row, stride, end)),
            }
        }
    }
}

/// Copies windows until `start` passes `last` or `row` reaches `end`.
#[inline(always)]
unsafe fn copy_inside<S: Simd>(
    s: S,
    vectors: usize,
    from: *const f32,
    (start, step, last): (&mut isize, usize, isize),
    to: *mut f32,
    (row, stride, end): (&mut usize, usize, usize),
) {
    while *start <= last && *row < end {
        for at in (0..vectors).map(|vector| vector * S::LANES) {
            // SAFETY: the caller's promise for each such start and row.
            unsafe { s.write(to.add(*row + at), s.read(from.offset(*start).add(at))) };
        }
        (*row, *start) = (*row + stride, start.wrapping_add(step as isize));
    }
}

/// Copies a window that may reach past either end of `row`.
#[inline(always)]
unsafe fn copy_clipped<S: Simd>(s: S, row: &[f32], start: isize, len: usize, to: *mut f32) {
    let inside = |position: isize| position.clamp(0, row.len() as isize) as usize;
    let (first, end) = (inside(start), inside(start.saturating_add(len as isize)));
    // SAFETY: the caller has room for `len` elements and all but one lane of a vector.
    unsafe {
        // Zeros that LLVM can see become a call of `memset`, which costs more than a short window.
        let zero = s.splat(black_box(0.0));
        for at in 0..len.div_ceil(S::LANES) {
            s.write(to.add(at * S::LANES), zero);
        }
        for at in (0..(end - first).div_ceil(S::LANES)).map(|vector| first + vector * S::LANES) {
            s.write(to.offset(at as isize - start), s.read_up_to(row.as_ptr().add(at), end - at));
        }
    }
}
