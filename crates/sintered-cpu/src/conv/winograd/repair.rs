//! Sums directly the results that an [`AccuracyReport`] does not trust.

use std::ops::Range;
use std::slice;

use super::accuracy::AccuracyReport;
use super::tile::{MAX_POSITIONS, TAPS};
use super::tiling::ImageTiling;
use crate::matmul::microkernel::{BlockProduct, multiply};
use crate::matmul::pack::pack;
use crate::matmul::view::{MatrixView, Panels, ResultView, tile_width};
use crate::partition::AxisSplit;
use crate::product::Factors;
use crate::scratch::ThreadScratch;
use crate::simd::Simd;

/// How many times a channel's peak energy must exceed that of the accurate channels for its taps to be summed again.
const OUTLIER_RATIO: f32 = 256.0;

/// Whether these inputs add nothing to any sum. Zeros count only against a factor that is not finite.
fn is_zero(inputs: &[f32], report: &AccuracyReport) -> bool {
    report.peak.is_finite() && inputs.iter().all(|&x| x == 0.0)
}

/// Whether no further term can change these sums.
fn is_nan(sums: &[f32]) -> bool {
    sums.iter().all(|sum| sum.is_nan())
}

/// Rewrites `columns` of the suspect pixels of `tiles`, which have a report each. `tap` gives each tap's `[in, out]`
/// matrix, which is multiplied in the blocks of input channels that `depth` gives.
///
/// # Safety
/// The factors and `result` must be whole, with these channels of these tiles left to this call.
#[cold]
pub(super) unsafe fn pixels(
    tiling: &ImageTiling,
    factors: Factors<'_>,
    (tap, depth): (&dyn Fn(usize) -> MatrixView, AxisSplit),
    [tiles, columns]: [&Range<usize>; 2],
    reports: &[AccuracyReport],
    result: *mut f32,
) {
    let (ImageTiling { isa, tile, output, .. }, width) = (*tiling, tile_width(tiling.isa));
    let suspects = || {
        let spoiled = tiling.indices(tiles.clone()).zip(reports).filter(|(_, report)| report.suspects != 0);
        spoiled.flat_map(move |(index, report)| {
            let is_suspect = move |&([i, j], _): &([usize; 2], usize)| report.suspects(i * tile.sides().outputs + j);
            tiling.outputs(index).filter(is_suspect).map(move |(at, pixel)| {
                let start = pixel * output.channels + columns.start;
                // SAFETY: these elements are the caller's, and only one iteration over them is under way at a time.
                (index, at, report, unsafe { slice::from_raw_parts_mut(result.add(start), columns.len()) })
            })
        })
    };
    for (.., sums) in suspects() {
        match factors.bias {
            Some(bias) => sums.copy_from_slice(&bias[columns.clone()]),
            None => sums.fill(0.0),
        }
    }

    let len = depth.longest() * columns.len().next_multiple_of(width);
    let mut scratch = ThreadScratch::new::<f32>(len);
    let scratch = scratch.slice::<f32>(len).as_mut_ptr();
    for (number, channels) in (0..TAPS).flat_map(|number| depth.pieces().map(move |channels| (number, channels))) {
        let (k, n) = (channels.len(), columns.len());
        let (right, mut is_packed) = (Panels::packed(scratch, k, width), false);
        for (index, at, report, sums) in suspects() {
            let inputs = tiling.read(factors.first, index, at, number).map(|pixel| &pixel[channels.clone()]);
            let Some(inputs) = inputs.filter(|inputs| !is_zero(inputs, report) && !is_nan(sums)) else { continue };
            let (left, target) = (MatrixView::row_major(inputs.as_ptr(), k), ResultView::new(sums.as_mut_ptr(), n));
            // SAFETY: the block lies in the filters, the scratch holds the largest, and the slices have `k` and `n`
            // elements.
            unsafe {
                if !std::mem::replace(&mut is_packed, true) {
                    pack(isa, tap(number).at(channels.start, columns.start), k, n, right);
                }
                multiply(isa, &BlockProduct { m: 1, k, n, left, right, target: target.accumulating(true) }, &mut []);
            }
        }
    }
}

/// Rewrites `columns` of the suspect taps of the input channels `rows`, which have a report each, as sums over `tiles`.
///
/// # Safety
/// The factors and `result` must be whole, with that block of each tap left to this call.
#[cold]
pub(super) unsafe fn taps(
    tiling: &ImageTiling,
    factors: Factors<'_>,
    [tiles, rows, columns]: [&Range<usize>; 3],
    reports: &[AccuracyReport],
    result: *mut f32,
) {
    let ImageTiling { isa, tile, input, output, .. } = *tiling;
    let active = || reports.iter().filter(|report| report.peak != 0.0);
    let accurate = || active().filter(|report| report.suspects == 0);
    let (active_rows, accurate_rows) = (active().count(), accurate().count());
    for (row, report) in rows.clone().zip(reports).filter(|(_, report)| report.suspects != 0) {
        // A channel that is rarely active has taps of exactly zero, and so is suspect. In a trained ResNet's last
        // layers most channels are. It holds no outlier unless it is far larger than the accurate channels.
        let comparable = accurate().filter(|other| report.peak <= OUTLIER_RATIO * other.peak).count();
        let enough_are_accurate = 8 * accurate_rows >= active_rows;
        if enough_are_accurate && 2 * comparable >= accurate_rows {
            continue;
        }
        let suspects = || (0..TAPS).filter(|&tap| report.suspects(tap));
        let sums_of = |tap: usize| {
            let start = (tap * input.channels + row) * output.channels + columns.start;
            // SAFETY: these elements are the caller's, and only one tap's are in use at a time.
            unsafe { slice::from_raw_parts_mut(result.add(start), columns.len()) }
        };
        suspects().for_each(|tap| sums_of(tap).fill(0.0));
        let (side, mut window) = (tile.sides().inputs, [None; MAX_POSITIONS]);
        for index in tiling.indices(tiles.clone()) {
            for (i, j) in (0..side).flat_map(|i| (0..side).map(move |j| (i, j))) {
                let x = input.pixel(index, i, j).map(|pixel| factors.second[pixel * input.channels + row]);
                window[i * side + j] = x.filter(|&x| !is_zero(&[x], report));
            }
            if window[..side * side].iter().all(Option::is_none) {
                continue;
            }
            for (at, pixel) in tiling.outputs(index) {
                let gradient = &factors.first[pixel * output.channels..][columns.clone()];
                for tap in suspects() {
                    let x = tile.source(at, tap).and_then(|[i, j]| window[i * side + j]);
                    if let Some(x) = x.filter(|_| !is_nan(sums_of(tap))) {
                        with_simd!(isa, |s| add_scaled(s, sums_of(tap), x, gradient));
                    }
                }
            }
        }
    }
}

fn add_scaled<S: Simd>(s: S, sums: &mut [f32], factor: f32, terms: &[f32]) {
    s.enter(
        #[inline(always)]
        || sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term),
    );
}
