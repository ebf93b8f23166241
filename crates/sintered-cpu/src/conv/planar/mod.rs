//! Convolution with its vectors along the pixels, for groups with too few channels to fill one.
//!
//! A task copies a band of pixels into *planes*, one for each channel, as an NCHW array has them. Each tap of each source
//! channel then adds a multiple of one shifted plane to a plane of the result, and the result is copied back. So every lane
//! does useful work however few the channels are, and each pixel is copied once and not once for each tap. The gradient of a
//! weight is the dot product of the same two planes.
//!
//! [`axis`] takes out the strides, [`bands`] lays out the planes, [`planes`] copies, and [`microkernel`] sums.

mod axis;
mod bands;
mod microkernel;
mod planes;

use std::ops::Range;

use axis::PhasedAxis;
use bands::{Band, Bands, Side};
use microkernel::{MAX_TILE_VECTORS, PlaneBlock, Term};
use planes::{PlaneMap, from_planes, to_planes};
use sintered_ir::Fault;
use sintered_ir::op::ConvDirection;

use super::addend::Addend;
use super::direct::direct;
use super::geometry::{ConvAxis, ConvGeometry};
use crate::matmul::split::SplitK;
use crate::matmul::view::{LINE, TILE_ROWS, odd_line_stride};
use crate::partition::{AxisSplit, even_part, slots_for, subranges};
use crate::product::{Epilogue, Factors, Product};
use crate::scratch::ThreadScratch;
use crate::simd::{Isa, Simd};

/// The places that a band should have. The planes of a register tile then stay in the L1 cache.
const BAND_PLACES: usize = 1024;
/// The floats that all the planes of a task should take, and the most that they may.
const TASK_FLOATS: usize = 96 << 10;
const MAX_TASK_FLOATS: usize = 512 << 10;
/// A task takes groups up to this many channels, which are two cache lines of each pixel.
const TASK_CHANNELS: usize = 2 * LINE;
/// The terms that are summed in a row, as in a block of a matmul.
const BLOCK_TERMS: usize = 256;

pub(super) struct PlanarConv {
    isa: Isa,
    direction: ConvDirection,
    g: ConvGeometry,
    /// A task is one band of one piece of the groups.
    bands: Bands,
    groups: AxisSplit,
    /// From one plane to the next.
    stride: usize,
    /// The terms of each phase of the result.
    terms: Vec<Vec<Term>>,
}

/// The scratch memory of a task. Each side has its planes by phase, and then by channel.
struct Planes<'a> {
    source: &'a mut [f32],
    result: &'a mut [f32],
    pixels: &'a mut [usize],
}

impl PlanarConv {
    /// `None` if the convolution is empty, or its planes would not fit a cache.
    pub fn new(isa: Isa, direction: ConvDirection, g: ConvGeometry) -> Option<Self> {
        let is_moderate = |axis: &ConvAxis| axis.stride <= LINE && axis.taps * axis.dilation <= MAX_TASK_FLOATS;
        if g.lens().contains(&0) || !is_moderate(&g.y) || !is_moderate(&g.x) || g.taps() * g.inputs > TASK_FLOATS {
            return None;
        }
        let groups = AxisSplit::by_step(g.groups, (TASK_CHANNELS / g.inputs.max(g.outputs)).max(1));
        let planes = groups.piece_len * (g.y.stride * g.x.stride * g.inputs + g.outputs);
        let for_tasks = g.output_pixels() * groups.count / slots_for(g.work()).clamp(2, 16);
        let places = BAND_PLACES.min(TASK_FLOATS / planes).min(for_tasks).max(BAND_PLACES / 8);
        let bands = Bands::new(g.batch, PhasedAxis::new(direction, &g.y), PhasedAxis::new(direction, &g.x), places);

        let mut conv = Self { isa, direction, g, bands, groups, stride: 0, terms: Vec::new() };
        conv.stride = odd_line_stride(conv.summed_places(&conv.bands.band(0)) + conv.bands.halo());
        if planes.saturating_mul(conv.stride) > MAX_TASK_FLOATS {
            return None;
        }
        conv.terms = conv.list_terms();
        Some(conv)
    }

    fn list_terms(&self) -> Vec<Vec<Term>> {
        let (g, Bands { y, x, .. }) = (&self.g, &self.bands);
        let mut terms = vec![Vec::new(); self.bands.phases(Side::Result)];
        for channel in 0..self.group_channels(Side::Source) {
            for tap in 0..g.taps() {
                let (down, across) = (y.taps[tap / g.x.taps], x.taps[tap % g.x.taps]);
                let phase = down.source_phase * x.source.phases + across.source_phase;
                terms[down.result_phase * x.result.phases + across.result_phase].push(Term {
                    source: self.plane(Side::Source, phase, channel) + self.bands.offset(0, down.shift, across.shift),
                    weight: tap * g.inputs * g.output_channels() + channel * self.weight_stride(Side::Source),
                });
            }
        }
        terms
    }

    fn group_channels(&self, side: Side) -> usize {
        let (read, written) = self.g.read_and_written(self.direction);
        if side == Side::Source { read } else { written }
    }

    /// From the weight for one channel of a side to that for the next.
    fn weight_stride(&self, side: Side) -> usize {
        let has_inputs = (side == Side::Result) == (self.direction == ConvDirection::InputGradient);
        if has_inputs { self.g.output_channels() } else { 1 }
    }

    /// Where the plane for one of a task's channels starts.
    fn plane(&self, side: Side, phase: usize, channel: usize) -> usize {
        (phase * self.groups.piece_len * self.group_channels(side) + channel) * self.stride
    }

    /// A band's places, in whole register tiles.
    fn summed_places(&self, band: &Band) -> usize {
        self.bands.places(band).next_multiple_of(MAX_TILE_VECTORS * self.isa.lanes())
    }

    /// The time of a call, in multiply-adds. It is fitted to timings on a Zen 5.
    pub fn work(&self) -> f64 {
        /// Copying an element to a plane or from it.
        const COPY: f64 = 12.0;
        /// What the unaligned loads of a term cost a register tile, in its rows.
        const LOADING: f64 = 2.5;
        /// Adding up the lanes of a weight's gradient, in places.
        const REDUCING: f64 = 200.0;

        let places = self.summed_places(&self.bands.band(0)) as f64;
        let copied = |side: Side, places: f64| {
            let channels = self.groups.piece_len * self.group_channels(side);
            let lanes = (4 * channels).min(channels.next_multiple_of(self.isa.lanes()));
            (self.groups.count * self.bands.phases(side) * lanes) as f64 * places
        };
        let copied = copied(Side::Source, places + self.bands.halo() as f64) + copied(Side::Result, places);
        let tiles = AxisSplit::by_len(self.group_channels(Side::Result), TILE_ROWS, 1);
        let rows: f64 = tiles.pieces().map(|rows| (1.2 * rows.len() as f64).max(LOADING)).sum();
        let terms = (self.g.groups * self.g.taps() * self.group_channels(Side::Source)) as f64;
        let reducing = if self.direction == ConvDirection::WeightGradient { REDUCING } else { 0.0 };
        self.bands.count() as f64 * (COPY * copied + terms * rows * (places + reducing))
    }

    fn with_planes(&self, run: &mut dyn FnMut(&mut Planes<'_>)) {
        let [source, result] = [Side::Source, Side::Result].map(|side| self.plane(side, self.bands.phases(side), 0));
        let (mut floats, mut pixels) =
            (ThreadScratch::new::<f32>(source + result), ThreadScratch::new::<usize>(self.stride));
        let (source, result) = floats.slice(source + result).split_at_mut(source);
        run(&mut Planes { source, result, pixels: pixels.slice(self.stride) });
    }

    /// Calls `copy` with the map of each phase of a side, and where the planes of that phase start.
    fn for_each_phase(
        &self,
        side: Side,
        (band, groups): (&Band, &Range<usize>),
        pixels: &mut [usize],
        copy: &mut dyn FnMut(PlaneMap<'_>, usize),
    ) {
        let (channels, halo) = (self.group_channels(side), if side == Side::Source { self.bands.halo() } else { 0 });
        let pixels = &mut pixels[..(self.summed_places(band) + halo).next_multiple_of(LINE).min(self.stride)];
        for phase in 0..self.bands.phases(side) {
            let within_pixel = [groups.start * channels, self.g.groups * channels];
            with_simd!(self.isa, |s| s.enter(
                #[inline(always)]
                || self.bands.find_pixels(band, (side, phase), within_pixel, pixels)
            ));
            copy(
                PlaneMap { pixels, channels: groups.len() * channels, stride: self.stride },
                self.plane(side, phase, 0),
            );
        }
    }

    /// Calls `sum` on blocks that cover a task's sums, with the first of each block's written channels and whether its
    /// terms are the first for them.
    fn for_each_block(
        &self,
        (band, groups): (&Band, &Range<usize>),
        (planes, weights): (&mut Planes<'_>, *mut f32),
        sum: &dyn Fn(&PlaneBlock<'_>, usize, bool),
    ) {
        let [read, written] = [Side::Source, Side::Result].map(|side| self.group_channels(side));
        let (tiles, weight_stride) = (AxisSplit::by_len(written, TILE_ROWS, 1), self.weight_stride(Side::Result));
        for (index, group) in groups.clone().enumerate() {
            let source = planes.source[self.plane(Side::Source, 0, index * read)..].as_ptr();
            for (phase, terms) in self.terms.iter().enumerate() {
                for block in subranges(0..terms.len(), BLOCK_TERMS) {
                    for channels in tiles.pieces() {
                        let result =
                            &mut planes.result[self.plane(Side::Result, phase, index * written + channels.start)..];
                        let weights = weights.wrapping_add(group * self.g.outputs + channels.start * weight_stride);
                        let plane_block = PlaneBlock {
                            terms: &terms[block.clone()],
                            channels: channels.len(),
                            places: self.summed_places(band),
                            source,
                            result: (result.as_mut_ptr(), self.stride),
                            weights: (weights, weight_stride),
                        };
                        sum(&plane_block, group * written + channels.start, block.start == 0);
                    }
                }
            }
        }
    }

    fn load(&self, side: Side, task: (&Band, &Range<usize>), from: &[f32], planes: &mut Planes<'_>) {
        let to = if side == Side::Source { &mut *planes.source } else { &mut *planes.result };
        self.for_each_phase(side, task, planes.pixels, &mut |map, start| {
            to_planes(self.isa, map, from, &mut to[start..])
        });
    }

    /// The forward pass or the input gradient.
    fn run_images(
        &self,
        factors: Factors<'_>,
        result: &mut [f32],
        epilogue: Option<Epilogue<'_>>,
    ) -> Result<(), Fault> {
        let (written, tasks) = (self.group_channels(Side::Result), self.bands.count() * self.groups.count);
        let width = self.g.groups * written;
        let convolve = |block: &PlaneBlock<'_>, channel: usize, is_first: bool| {
            let first = Addend::of(factors.bias, channel);
            // SAFETY: the planes are the task's own, and the filters, which are only read, have their length.
            unsafe { microkernel::convolve(self.isa, block, if is_first { first } else { Addend::Earlier }) }
        };
        SplitK::new(1, [result.len() / width, width]).run(
            (tasks, self.work()),
            result,
            epilogue,
            &|tasks, result, feed| {
                self.with_planes(&mut |planes| {
                    for number in tasks.clone() {
                        let task = (
                            &self.bands.band(number / self.groups.count),
                            &self.groups.piece(number % self.groups.count),
                        );
                        self.load(Side::Source, task, factors.first, planes);
                        self.for_each_block(task, (planes, factors.second.as_ptr().cast_mut()), &convolve);
                        self.for_each_phase(Side::Result, task, planes.pixels, &mut |map, start| {
                            // SAFETY: the result has its length, and no two tasks have the same channels of a pixel.
                            unsafe { from_planes(self.isa, map, &planes.result[start..], result.as_ptr()) }
                        });
                        let (band, groups) = task;
                        self.bands
                            .result_runs(band)
                            .for_each(|run| feed.push(run, groups.start * written..groups.end * written));
                    }
                });
            },
        )
    }

    /// The weight gradient. Each slot of the sum has a run of the bands.
    fn run_filters(&self, factors: Factors<'_>, result: &mut [f32]) -> Result<(), Fault> {
        let (g, [_, filters, _], work) = (&self.g, self.g.lens(), self.work());
        let slots = slots_for(work).div_ceil(self.groups.count).min(self.bands.count()).min(g.affordable_slots());
        let sum = SplitK::new(slots, [g.taps() * g.inputs, g.output_channels()]);
        // SAFETY: the planes are the task's own, and so are its groups' columns of its slot.
        let correlate = |block: &PlaneBlock<'_>, _, _| unsafe { microkernel::correlate(self.isa, block) };
        sum.run((slots * self.groups.count, work), result, None, &|tasks, partials, _| {
            self.with_planes(&mut |planes| {
                for number in tasks.clone() {
                    let (slot, groups) = (number / self.groups.count, &self.groups.piece(number % self.groups.count));
                    for row in (slot * filters..(slot + 1) * filters).step_by(sum.width) {
                        // SAFETY: as above.
                        unsafe { partials.slice(row + groups.start * g.outputs..row + groups.end * g.outputs) }
                            .fill(0.0);
                    }
                    for band in even_part(self.bands.count(), slots, slot) {
                        let task = (&self.bands.band(band), groups);
                        self.load(Side::Source, task, factors.second, planes);
                        self.load(Side::Result, task, factors.first, planes);
                        self.for_each_block(task, (planes, partials.as_ptr().wrapping_add(slot * filters)), &correlate);
                    }
                }
            });
        })
    }
}

impl Product for PlanarConv {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        assert!([factors.first.len(), factors.second.len(), result.len()] == self.g.lens_in_order(self.direction));
        assert!(factors.bias.is_none_or(|bias| bias.len() == self.g.output_channels()));
        if self.direction != ConvDirection::WeightGradient {
            return self.run_images(factors, result, epilogue);
        }
        self.run_filters(factors, result)?;
        // The gradient is zero in the halos. Times an infinity of the images, that would put a NaN where none belongs.
        if result.iter().fold(false, |any, x| any | x.is_nan()) {
            return direct(self.isa, self.direction, self.g).run(factors, result, epilogue);
        }
        let whole = SplitK::new(1, [self.g.taps() * self.g.inputs, self.g.output_channels()]);
        whole.run((whole.rows, 0.0), result, epilogue, &|rows, _, feed| feed.push(rows, 0..whole.width))
    }
}
