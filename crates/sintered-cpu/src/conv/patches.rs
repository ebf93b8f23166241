//! Convolution and its weight gradient as implicit matmuls: the matrix of patches, with a row for each output pixel
//! and a column for each tap and channel, is gathered one cache-sized strip at a time.

use std::ops::Range;

use smallvec::smallvec;

use super::geometry::Geometry;
use crate::matmul::problem::{Gather, Left, Placement, Problem, Strided};
use crate::simd::{Isa, Simd};

/// `patches · filters`.
pub(super) fn forward(isa: Isa, g: Geometry) -> Problem {
    let left = match g.is_pointwise() {
        true => Left::Strided(by_group(g.groups, g.inputs)),
        false => Left::Gathered(Box::new(Patches { isa, g })),
    };
    let (m, k, right) = (g.output_pixels(), g.taps() * g.inputs, by_group(g.groups, g.outputs));
    Problem { batch: g.groups, m, k, n: g.outputs, left, right, placement: Placement::SideBySide, swapped: false }
}

/// `patchesᵀ · gradient`.
pub(super) fn weight_gradient(isa: Isa, g: Geometry) -> Problem {
    let Problem { m, k, left, .. } = forward(isa, g);
    let left = match left {
        Left::Strided(left) => Left::Strided(left.transposed()),
        Left::Gathered(patches) | Left::GatheredTransposed(patches) => Left::GatheredTransposed(patches),
    };
    Problem { m: k, k: m, left, swapped: true, ..forward(isa, g) }
}

/// `gradient · filtersᵀ`, which is the whole input gradient of a pointwise convolution.
pub(super) fn pointwise_input_gradient(g: Geometry) -> Problem {
    let left = by_group(g.groups, g.outputs);
    let (m, k, n, right) = (g.output_pixels(), g.outputs, g.inputs, left.clone().transposed());
    let left = Left::Strided(left);
    Problem { batch: g.groups, m, k, n, left, right, placement: Placement::SideBySide, swapped: false }
}

/// Row-major matrices of `channels` columns, side by side.
fn by_group(groups: usize, channels: usize) -> Strided {
    Strided { batch: smallvec![(groups, channels)], row: groups * channels, column: 1 }
}

struct Patches {
    isa: Isa,
    g: Geometry,
}

/// Windows of `len` elements from one row of an image, for neighbouring pixels.
struct Windows<'a> {
    /// Starts with the row, and may go on past it.
    from: &'a [f32],
    row_len: usize,
    start: isize,
    step: usize,
    len: usize,
}

impl Gather for Patches {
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
    g: &Geometry,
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
    // Neighbouring taps of a row read neighbouring memory, so with few channels a whole row of taps is one vector.
    let joined = if g.groups == 1 && g.x.dilation == 1 { g.x.taps } else { 1 };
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
            let windows = Windows { from, row_len: row_len.min(from.len()), start, step: g.x.stride * channels, len };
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
fn copy<S: Simd>(s: S, windows: Windows<'_>, to: &mut [f32], column: usize, stride: usize) {
    let Windows { from, row_len, mut start, step, len } = windows;
    let padded = len.next_multiple_of(S::LANES);
    assert!(column + padded <= stride);
    let last_inside = (row_len as isize - len as isize).min(from.len() as isize - padded as isize);
    let (mut row, rows) = (0, to.len());
    while row + stride <= rows {
        let (to, mut at) = (to.as_mut_ptr().wrapping_add(row + column), 0);
        // SAFETY: `padded` elements fit in the row of `to`, and reads are kept inside `from`.
        unsafe {
            if 0 <= start && start <= last_inside {
                while at < padded {
                    s.write(to.add(at), s.read(from.as_ptr().add(start as usize + at)));
                    at += S::LANES;
                }
            } else {
                while at < padded {
                    s.write(to.add(at), s.zero());
                    at += S::LANES;
                }
                let inside = |position: isize| position.clamp(0, row_len as isize) as usize;
                let (mut at, end) = (inside(start), inside(start.saturating_add(len as isize)));
                while at < end {
                    let to = to.offset(at as isize - start);
                    s.write_up_to(to, end - at, s.read_up_to(from.as_ptr().add(at), end - at));
                    at += S::LANES;
                }
            }
        }
        (row, start) = (row + stride, start.saturating_add(step as isize));
    }
}
