//! The loops that all pooling kernels share: over result pixels, blocks of channels and source pixels.

use sintered_ir::op::WindowSpan;

use crate::partition::{for_each_slice, for_each_slice_pair};
use crate::simd::{Isa, MAX_LANES, Simd, Splat, ragged};

/// What reading or writing one element costs, in multiply-adds.
const ELEMENT_COST: f64 = 6.0;

/// A position in an image.
#[derive(Clone, Copy)]
pub(super) struct PixelPosition {
    pub y: usize,
    pub x: usize,
    /// `y · width + x`.
    pub index: usize,
}

/// `U` vectors of channels: values, and for a rule that has them the bits of `i32` indices.
pub(super) type Accumulators<S, const U: usize> = [[<S as Splat>::V; 2]; U];

/// How source pixels combine into a result pixel.
pub(super) trait PoolingRule: Copy + Sync {
    /// Whether there is a second result.
    const HAS_INDICES: bool = false;
    /// The source pixels along each axis, for 2x2 windows that do not overlap.
    const USUAL_TAPS: usize;

    /// The state before any source pixel. `first` is the index of the first, if there is one.
    #[inline(always)]
    fn start<S: Simd>(self, s: S, _first: Option<usize>) -> [S::V; 2] {
        [s.zero(); 2]
    }

    /// Takes in the source pixel `from`, whose channels start at `offset`, on behalf of the result pixel `to`.
    fn tap<S: Simd, const U: usize>(
        self,
        s: S,
        block: &mut Accumulators<S, U>,
        offset: usize,
        from: PixelPosition,
        to: PixelPosition,
    );

    #[inline(always)]
    fn finish<S: Simd>(self, _s: S, value: S::V, _to: PixelPosition) -> S::V {
        value
    }
}

/// `U` vectors from `offset`. A single one may run past the end.
#[inline(always)]
pub(super) fn load<S: Simd, const U: usize>(s: S, from: &[f32], offset: usize) -> [S::V; U] {
    if U == 1 {
        return [ragged::load(s, &from[offset..]); U];
    }
    let (from, mut vectors) = (&from[offset..offset + U * S::LANES], [s.zero(); U]);
    for (at, vector) in vectors.iter_mut().enumerate() {
        *vector = s.load(&from[at * S::LANES..]);
    }
    vectors
}

pub(super) struct PoolingLoops {
    isa: Isa,
    /// The source rows of each result row, and likewise for columns.
    spans: [Vec<WindowSpan>; 2],
    channels: usize,
    source_size: [usize; 2],
    most_taps: usize,
}

/// The most source pixels that one result pixel takes in.
pub(super) fn most_taps(spans: &[Vec<WindowSpan>; 2]) -> usize {
    spans.iter().map(|spans| spans.iter().map(|span| span.count).max().unwrap_or(0)).product()
}

impl PoolingLoops {
    pub fn new(isa: Isa, spans: [Vec<WindowSpan>; 2], source: &[usize]) -> Self {
        let most_taps = most_taps(&spans);
        Self { isa, spans, channels: source[1], source_size: [source[2], source[3]], most_taps }
    }

    /// The work of a result with this many `f32` elements.
    fn work(&self, len: usize) -> f64 {
        ELEMENT_COST * (len / self.channels * self.channels.max(MAX_LANES) * (self.most_taps + 1)) as f64
    }

    /// The positions of the result pixels from `first` on, each with the number of its image.
    #[inline(always)]
    fn result_pixels(&self, first: usize) -> impl Iterator<Item = (usize, PixelPosition)> {
        let [height, width] = self.spans.each_ref().map(Vec::len);
        let start = (first / width / height, first / width % height, first % width);
        let next = move |&(image, y, x): &(usize, usize, usize)| match (y + 1 < height, x + 1 < width) {
            (_, true) => Some((image, y, x + 1)),
            (true, false) => Some((image, y + 1, 0)),
            (false, false) => Some((image + 1, 0, 0)),
        };
        std::iter::successors(Some(start), next)
            .map(move |(image, y, x)| (image, PixelPosition { y, x, index: y * width + x }))
    }

    /// Sets `values` to `initial` and any indices to -1. Then it calls `tap` with the channels of both for each result
    /// pixel, and with the other arguments of [`PoolingRule::tap`].
    pub fn for_each_tap(
        &self,
        (values, initial): (&mut [f64], f64),
        indices: &mut [i32],
        tap: impl Fn(&mut [f64], &mut [i32], usize, PixelPosition, PixelPosition) + Sync,
    ) {
        let (channels, [height, width], work) = (self.channels, self.source_size, 2.0 * self.work(values.len()));
        for_each_slice_pair((values, channels), (indices, channels), work, &|first, values, indices| {
            values.fill(initial);
            indices.fill(-1);
            let mut indices = indices.chunks_exact_mut(channels);
            with_simd!(self.isa, |s| s.enter(
                #[inline(always)]
                || {
                    for (values, (image, to)) in values.chunks_exact_mut(channels).zip(self.result_pixels(first)) {
                        let indices = indices.next().unwrap_or_default();
                        let (down, across) = (self.spans[0][to.y], self.spans[1][to.x]);
                        for y in (0..down.count).map(|tap| down.start + tap * down.step) {
                            for x in (0..across.count).map(|tap| across.start + tap * across.step) {
                                let from = PixelPosition { y, x, index: y * width + x };
                                tap(values, indices, (image * height * width + from.index) * channels, from, to);
                            }
                        }
                    }
                }
            ));
        });
    }

    /// Divides the channels of each result pixel by a number.
    pub fn divide_pixels(&self, values: &mut [f64], divisor: &(dyn Fn(PixelPosition) -> f64 + Sync)) {
        let work = 8.0 * ELEMENT_COST * values.len() as f64;
        for_each_slice(values, self.channels, work, &|first, values| {
            for (values, (_, at)) in values.chunks_exact_mut(self.channels).zip(self.result_pixels(first)) {
                let divisor = divisor(at);
                values.iter_mut().for_each(|value| *value /= divisor);
            }
        });
    }

    pub fn run(&self, rule: impl PoolingRule, values: &mut [f32], indices: &mut [f32]) {
        let (len, work) = (self.channels, self.work(values.len()));
        for_each_slice_pair((values, len), (indices, len), work, &|first, values, indices| {
            with_simd!(self.isa, |s| self.chunk(s, rule, first, values, indices));
        });
    }

    /// Makes the result pixels from `first` on, with as many vectors at a time as the channels fill.
    fn chunk<S: Simd>(&self, s: S, rule: impl PoolingRule, first: usize, values: &mut [f32], indices: &mut [f32]) {
        // Four vectors and their indices fill half of AVX2's registers.
        match self.channels / S::LANES {
            4.. if S::TUNED => self.pixels::<_, _, 4>(s, rule, first, values, indices),
            2.. if S::TUNED => self.pixels::<_, _, 2>(s, rule, first, values, indices),
            _ => self.pixels::<_, _, 1>(s, rule, first, values, indices),
        }
    }

    /// Makes the result pixels from `first` on, `U` vectors of channels at a time.
    fn pixels<S: Simd, R: PoolingRule, const U: usize>(
        &self,
        s: S,
        rule: R,
        first: usize,
        values: &mut [f32],
        indices: &mut [f32],
    ) {
        let ([rows, columns], channels, [height, width]) = (&self.spans, self.channels, self.source_size);
        s.enter(
            #[inline(always)]
            move || {
                let (mut line, mut x, mut out) = (first / columns.len(), first % columns.len(), 0);
                while out < values.len() {
                    let (y, count) = (line % rows.len(), (columns.len() - x).min((values.len() - out) / channels));
                    let (down, start) = (rows[y], line / rows.len() * height * width * channels);
                    let image = SourceImage { start, width, channels };
                    for (across, x) in columns[x..x + count].iter().zip(x..) {
                        let to = PixelPosition { y, x, index: y * columns.len() + x };
                        // With constant counts the loops unroll, which makes the usual 2x2 windows twice as fast.
                        if S::TUNED && down.count == R::USUAL_TAPS && across.count == R::USUAL_TAPS {
                            let usual = [
                                WindowSpan { count: R::USUAL_TAPS, ..down },
                                WindowSpan { count: R::USUAL_TAPS, ..*across },
                            ];
                            image.pixel::<S, R, U>(s, rule, usual, to, out, [values, indices]);
                        } else {
                            image.pixel::<S, R, U>(s, rule, [down, *across], to, out, [values, indices]);
                        }
                        out += channels;
                    }
                    (line, x) = (line + 1, 0);
                }
            },
        );
    }
}

/// Where one image of the source lies.
#[derive(Clone, Copy)]
struct SourceImage {
    start: usize,
    width: usize,
    channels: usize,
}

impl SourceImage {
    /// Makes the result pixel `to`, at offset `out` of the values and indices.
    ///
    /// Its last block of channels overlaps the one before. If all channels are less than a vector, the lanes to spare
    /// spill into the next pixels, which are then written over.
    #[inline(always)]
    fn pixel<S: Simd, R: PoolingRule, const U: usize>(
        self,
        s: S,
        rule: R,
        [down, across]: [WindowSpan; 2],
        to: PixelPosition,
        out: usize,
        [values, indices]: [&mut [f32]; 2],
    ) {
        let corner = (down.count > 0 && across.count > 0).then_some(down.start * self.width + across.start);
        let (mut channel, last_block) = (0, self.channels.saturating_sub(U * S::LANES));
        loop {
            let mut block = [rule.start(s, corner); U];
            for y in (0..down.count).map(|tap| down.start + tap * down.step) {
                for x in (0..across.count).map(|tap| across.start + tap * across.step) {
                    let from = PixelPosition { y, x, index: y * self.width + x };
                    rule.tap(s, &mut block, self.start + from.index * self.channels + channel, from, to);
                }
            }
            for [value, _] in &mut block {
                *value = rule.finish(s, *value, to);
            }
            store(s, values, out + channel, &block, 0);
            if R::HAS_INDICES {
                store(s, indices, out + channel, &block, 1);
            }
            if channel == last_block {
                break;
            }
            channel = last_block.min(channel + U * S::LANES);
        }
    }
}

/// Stores the values (part 0) or the indices of a block. A single one may run past the end.
#[inline(always)]
fn store<S: Simd, const U: usize>(s: S, to: &mut [f32], offset: usize, block: &Accumulators<S, U>, part: usize) {
    if U == 1 {
        return ragged::store(s, &mut to[offset..], block[0][part]);
    }
    let to = &mut to[offset..offset + U * S::LANES];
    for (at, &state) in block.iter().enumerate() {
        s.store(&mut to[at * S::LANES..], state[part]);
    }
}
