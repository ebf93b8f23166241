//! Cuts the images into bands whose planes fit the cache, and finds the pixel that each place of a plane stands for.
//!
//! A plane holds a band's rows one after another, each followed by its *halo*: the further places that its taps read. The
//! rows of each image are followed by a halo of rows. The result's planes have the same shape, so a tap is one offset for
//! the whole band. What is summed at a place in a halo is dropped.

use std::ops::Range;

use super::axis::{PhasedArray, PhasedAxis};
use super::planes::NO_PIXEL;
use crate::partition::AxisSplit;

/// Some images, and some places of each along both axes.
pub(super) struct Band {
    pub images: Range<usize>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// Which of the two arrays a plane holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Source,
    Result,
}

pub(super) struct Bands {
    pub y: PhasedAxis,
    pub x: PhasedAxis,
    images: AxisSplit,
    rows: AxisSplit,
    columns: AxisSplit,
}

impl Bands {
    /// Bands of about `places` places, or more if their halos would otherwise be most of them.
    pub fn new(batch: usize, y: PhasedAxis, x: PhasedAxis, places: usize) -> Self {
        let least_rows = y.places().min(4 * y.halo).max(1);
        let columns = AxisSplit::by_len(x.places(), (places / least_rows).max(8 * x.halo), 1);
        let pitch = columns.piece_len + x.halo;
        let rows = AxisSplit::by_len(y.places(), (places / pitch).max(least_rows), 1);
        let is_whole_images = rows.count == 1 && columns.count == 1;
        let images = if is_whole_images { places / (pitch * (rows.piece_len + y.halo)) } else { 1 };
        Self { images: AxisSplit::by_len(batch, images, 1), rows, columns, y, x }
    }

    pub fn count(&self) -> usize {
        self.images.count * self.rows.count * self.columns.count
    }

    pub fn band(&self, number: usize) -> Band {
        let (column, rest) = (number % self.columns.count, number / self.columns.count);
        let (images, rows) = (self.images.piece(rest / self.rows.count), self.rows.piece(rest % self.rows.count));
        Band { images, rows, columns: self.columns.piece(column) }
    }

    /// Where a place of an image of a band is in a plane.
    pub fn offset(&self, image: usize, row: usize, column: usize) -> usize {
        (image * (self.rows.piece_len + self.y.halo) + row) * (self.columns.piece_len + self.x.halo) + column
    }

    /// The places of a plane up to the band's last.
    pub fn places(&self, band: &Band) -> usize {
        self.offset(band.images.len() - 1, band.rows.len() - 1, band.columns.len())
    }

    /// The further places that the taps read.
    pub fn halo(&self) -> usize {
        self.offset(0, self.y.halo, self.x.halo)
    }

    pub fn arrays(&self, side: Side) -> [PhasedArray; 2] {
        [&self.y, &self.x].map(|axis| if side == Side::Source { axis.source } else { axis.result })
    }

    pub fn phases(&self, side: Side) -> usize {
        self.arrays(side).iter().map(|array| array.phases).product()
    }

    /// For each place of the plane of one phase, writes where `channel` of its pixel is in an array with `width` channels.
    #[inline(always)]
    pub fn find_pixels(
        &self,
        band: &Band,
        (side, phase): (Side, usize),
        [channel, width]: [usize; 2],
        to: &mut [usize],
    ) {
        let [down, across] = self.arrays(side);
        let [rows, columns] = [(&band.rows, self.y.halo), (&band.columns, self.x.halo)]
            .map(|(places, halo)| places.start..places.end + if side == Side::Source { halo } else { 0 });
        let position = |column: usize| across.position(phase % across.phases, column);
        to.fill(NO_PIXEL);
        let Some((first, x)) = columns.clone().find_map(|column| Some((column, position(column)?))) else { return };
        let count = (columns.end - first).min((across.len - x).div_ceil(across.phases));
        for image in band.images.clone() {
            for row in rows.clone() {
                let Some(y) = down.position(phase / across.phases, row) else { continue };
                let start = ((image * down.len + y) * across.len + x) * width + channel;
                let to =
                    &mut to[self.offset(image - band.images.start, row - rows.start, first - columns.start)..][..count];
                let step = across.phases * width;
                to.iter_mut().enumerate().for_each(|(at, to)| *to = start + at * step);
            }
        }
    }

    /// The runs of the result's pixels that a band covers, in all its phases.
    pub fn result_runs(&self, band: &Band) -> impl Iterator<Item = Range<usize>> {
        let [down, across] = self.arrays(Side::Result);
        let [rows, columns] = [(&band.rows, down), (&band.columns, across)]
            .map(|(places, array)| places.start * array.phases..array.len.min(places.end * array.phases));
        let rows = band.images.clone().flat_map(move |image| rows.clone().map(move |row| image * down.len + row));
        rows.map(move |row| row * across.len + columns.start..row * across.len + columns.end)
    }
}
