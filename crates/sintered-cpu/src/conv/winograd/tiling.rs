//! How images are cut into tiles, and where the pixels of a tile lie.

use std::ops::Range;

use super::transform::{MAX_POSITIONS, Square, Tile, Transform};
use crate::conv::geometry::Geometry;
use crate::matmul::tile::{Block, multiply};
use crate::matmul::view::Ahead;
use crate::simd::Isa;

/// The most channels that are transformed at once.
pub(super) const MAX_CHANNELS: usize = 512;

/// Stands for the padding, and for a missing bias.
pub(super) static ZEROS: [f32; MAX_CHANNELS] = [0.0; MAX_CHANNELS];

/// A batch of images, as tiles see them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Images {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    /// The side of a tile, and how far above and to the left of the images the first one starts.
    side: usize,
    margin: [isize; 2],
}

/// An image, and the first output row and column of a tile in it.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub image: usize,
    pub y: usize,
    pub x: usize,
}

impl Images {
    /// The number of the pixel in row `i` and column `j` of a tile, unless it lies outside.
    #[inline(always)]
    pub fn pixel(&self, place: Place, i: usize, j: usize) -> Option<usize> {
        let (y, x) =
            ((place.y + i).wrapping_sub_signed(self.margin[0]), (place.x + j).wrapping_sub_signed(self.margin[1]));
        (y < self.height && x < self.width).then(|| (place.image * self.height + y) * self.width + x)
    }

    /// The addresses of the pixels of a tile, with `outside` for those that do not exist.
    #[inline(always)]
    pub fn locate(&self, place: Place, data: *const f32, outside: *const f32, table: &mut [*const f32; MAX_POSITIONS]) {
        for i in 0..self.side {
            for j in 0..self.side {
                let pixel = self.pixel(place, i, j);
                table[i * self.side + j] = pixel.map_or(outside, |pixel| data.wrapping_add(pixel * self.channels));
            }
        }
    }
}

/// A 3x3 convolution with stride 1, in tiles that are numbered by image, row and column.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub isa: Isa,
    pub tile: Tile,
    pub batch: usize,
    pub input: Images,
    pub output: Images,
}

impl Tiling {
    pub fn new(isa: Isa, tile: Tile, g: &Geometry) -> Self {
        let margin = [g.y.padding as isize, g.x.padding as isize];
        let input = Images { height: g.y.input, width: g.x.input, channels: g.inputs, side: tile.inputs(), margin };
        let (height, width) = (g.y.output, g.x.output);
        let output = Images { height, width, channels: g.outputs, side: tile.outputs(), margin: [0; 2] };
        Self { isa, tile, batch: g.batch, input, output }
    }

    /// The convolution that gives the input gradient, once the filters are turned half round and transposed.
    pub fn reversed(self) -> Self {
        let input = Images { side: self.input.side, margin: self.input.margin.map(|margin| 2 - margin), ..self.output };
        Self { input, output: Images { side: self.output.side, margin: [0; 2], ..self.input }, ..self }
    }

    pub fn across(&self) -> usize {
        self.output.width.div_ceil(self.output.side)
    }

    fn down(&self) -> usize {
        self.output.height.div_ceil(self.output.side)
    }

    pub fn count(&self) -> usize {
        self.batch * self.down() * self.across()
    }

    pub fn len(&self, images: &Images) -> usize {
        self.batch * images.height * images.width * images.channels
    }

    pub fn places(&self, tiles: Range<usize>) -> impl Iterator<Item = Place> {
        let (Images { height, width, side, .. }, row) = (self.output, tiles.start / self.across());
        let first =
            Place { image: row / self.down(), y: row % self.down() * side, x: tiles.start % self.across() * side };
        let next = move |&Place { image, y, x }: &Place| match () {
            () if x + side < width => Some(Place { image, y, x: x + side }),
            () if y + side < height => Some(Place { image, y: y + side, x: 0 }),
            () => Some(Place { image: image + 1, y: 0, x: 0 }),
        };
        std::iter::successors(Some(first), next).take(tiles.len())
    }

    /// The pixels of a tile, which the next one along the row follows.
    pub fn square<'a>(&self, images: &Images, table: &'a [*const f32; MAX_POSITIONS]) -> Square<'a> {
        Square { table, offset: 0, ahead: self.output.side * images.channels }
    }

    /// Multiplies the block of each position, and meanwhile fetches all of `ahead`.
    ///
    /// # Safety
    /// Each block must be valid for [`multiply`].
    pub unsafe fn multiply(&self, ahead: &[Ahead], block: impl Fn(usize) -> Block) {
        let turns = self.tile.positions() / ahead.len();
        let (mut ahead, mut current) = (ahead.iter(), [Ahead::NOTHING]);
        for position in 0..self.tile.positions() {
            if position % turns == 0 {
                current = [ahead.next().map_or(Ahead::NOTHING, |next| next.over(turns))];
            }
            // SAFETY: the caller's promise.
            unsafe { multiply(self.isa, &block(position), &mut current) };
        }
    }

    /// The images that a transform of tiles reads.
    pub fn images(&self, transform: Transform) -> &Images {
        if matches!(transform, Transform::Input) { &self.input } else { &self.output }
    }

    /// The share of the images' memory that corresponds to `tiles`. It is their pixels, if they are whole rows.
    pub fn near(&self, images: &Images, data: *const f32, tiles: Range<usize>) -> Ahead {
        let each = self.len(images) as f64 / self.count() as f64;
        let [start, end] = [tiles.start, tiles.end].map(|tile| (tile.min(self.count()) as f64 * each) as usize);
        Ahead::slice(data.wrapping_add(start), end - start)
    }
}

/// The sum of the products of `terms`, which ends early once it is NaN.
pub(super) fn plain_sum(start: f32, mut terms: impl Iterator<Item = (f32, f32)>) -> f32 {
    let add = |sum: f64, (a, b): (f32, f32)| Some(sum + f64::from(a) * f64::from(b)).filter(|sum| !sum.is_nan());
    terms.try_fold(f64::from(start), add).map_or(f32::NAN, |sum| sum as f32)
}
