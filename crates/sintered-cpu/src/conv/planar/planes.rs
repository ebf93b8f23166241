//! Copies between channels-last pixels and planes, by transposing squares of pixels and channels.

use std::hint::select_unpredictable;

use crate::matmul::square::{read_transposed, write_rows};
use crate::simd::{Isa, MAX_LANES, Simd, prefetch};

/// Marks a place of a plane that no pixel has.
pub(super) const NO_PIXEL: usize = usize::MAX;

/// How many places ahead pixels are prefetched.
const AHEAD: usize = 3 * MAX_LANES;

/// How some channels of an array map to planes.
#[derive(Clone, Copy)]
pub(super) struct PlaneMap<'a> {
    /// For each place, where its pixel's first such channel is in the array. They are a whole number of vectors.
    pub pixels: &'a [usize],
    pub channels: usize,
    /// From one channel's plane to the next.
    pub stride: usize,
}

impl PlaneMap<'_> {
    /// Prefetches one cache line of each pixel of a later square.
    #[inline(always)]
    fn fetch_ahead<S: Simd>(self, place: usize, array: *const f32) {
        if let Some(later) = self.pixels.get(place + AHEAD..place + AHEAD + S::LANES) {
            later.iter().for_each(|&pixel| prefetch(array.wrapping_add(pixel)));
        }
    }

    fn check_planes(self, planes: &[f32]) {
        assert!(self.pixels.len() <= self.stride && self.channels * self.stride <= planes.len());
    }
}

/// Fills the planes, with zeros where there is no pixel.
pub(super) fn to_planes(isa: Isa, map: PlaneMap<'_>, from: &[f32], planes: &mut [f32]) {
    // One channel would leave a square so empty that single elements are faster.
    if map.channels == 1 {
        let element = |pixel: usize| if pixel == NO_PIXEL { 0.0 } else { from[pixel] };
        return planes.iter_mut().zip(map.pixels).for_each(|(to, &pixel)| *to = element(pixel));
    }
    with_simd!(isa, |s| s.enter(
        #[inline(always)]
        || transpose_to_planes(s, map, from, planes)
    ));
}

#[inline(always)]
fn transpose_to_planes<S: Simd>(s: S, map: PlaneMap<'_>, from: &[f32], planes: &mut [f32]) {
    static ZEROS: [f32; MAX_LANES] = [0.0; MAX_LANES];

    // Adding 1 wraps `NO_PIXEL` to 0.
    let last_pixel = map.pixels.iter().fold(0, |end, pixel| pixel.wrapping_add(1).max(end)).saturating_sub(1);
    let room = from.len().saturating_sub(last_pixel);
    assert!(map.channels <= room);
    map.check_planes(planes);
    let (planes, mut unused) = (planes.as_mut_ptr(), [0.0; MAX_LANES]);
    let unused = unused.as_mut_ptr();
    for (place, pixels) in (0..).step_by(S::LANES).zip(map.pixels.chunks_exact(S::LANES)) {
        for first in (0..map.channels).step_by(S::LANES) {
            let from = from[first..].as_ptr();
            map.fetch_ahead::<S>(place, from);
            let pixel = |lane: usize| {
                select_unpredictable(pixels[lane] == NO_PIXEL, ZEROS.as_ptr(), from.wrapping_add(pixels[lane]))
            };
            let plane = |channel: usize| {
                select_unpredictable(channel < map.channels, planes.wrapping_add(channel * map.stride + place), unused)
            };
            // SAFETY: the room after the last pixel and in the planes has just been checked.
            unsafe { write_rows(s, read_transposed(s, room - first, pixel), S::LANES, |lane| plane(first + lane)) };
        }
    }
}

/// The reverse of [`to_planes`].
///
/// # Safety
/// The map's channels of its pixels must lie in `to`, and nothing else may use them.
pub(super) unsafe fn from_planes(isa: Isa, map: PlaneMap<'_>, planes: &[f32], to: *mut f32) {
    if map.channels == 1 {
        let places = planes.iter().zip(map.pixels).filter(|&(_, &pixel)| pixel != NO_PIXEL);
        // SAFETY: the caller's promise.
        return places.for_each(|(&x, &pixel)| unsafe { *to.add(pixel) = x });
    }
    with_simd!(isa, |s| s.enter(
        #[inline(always)]
        // SAFETY: the caller's promise.
        || unsafe { transpose_from_planes(s, map, planes, to) }
    ));
}

#[inline(always)]
unsafe fn transpose_from_planes<S: Simd>(s: S, map: PlaneMap<'_>, planes: &[f32], to: *mut f32) {
    map.check_planes(planes);
    let mut unused = [0.0; MAX_LANES];
    let unused = unused.as_mut_ptr();
    for (place, pixels) in (0..).step_by(S::LANES).zip(map.pixels.chunks_exact(S::LANES)) {
        for first in (0..map.channels).step_by(S::LANES) {
            let to = to.wrapping_add(first);
            map.fetch_ahead::<S>(place, to);
            let plane =
                |lane: usize| planes.as_ptr().wrapping_add((first + lane).min(map.channels - 1) * map.stride + place);
            let pixel =
                |lane: usize| select_unpredictable(pixels[lane] == NO_PIXEL, unused, to.wrapping_add(pixels[lane]));
            // SAFETY: the planes have just been checked, and the pixels are the caller's promise.
            unsafe { write_rows(s, read_transposed(s, S::LANES, plane), map.channels - first, pixel) };
        }
    }
}
