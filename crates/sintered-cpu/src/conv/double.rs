//! Convolution and its gradients in `f64`, with no copy of the patches.
//!
//! For one tap, a row of the result meets evenly spaced pixels of one row of the images, which is a *stretch*. Each
//! direction is a sum of small matmuls over the stretches: `y += x·w`, `∂x += ∂y·wᵀ` and `∂w += xᵀ·∂y`. In a depthwise
//! convolution they are elementwise products.

use std::ops::Range;

use sintered_ir::Fault;
use sintered_ir::op::{ConvDirection, ProductInputs};

use super::geometry::{ConvAxis, ConvGeometry};
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::matmul::view::{MatrixView, ResultView};
use crate::matmul::wide::{BLOCK_COLUMNS, BLOCK_DEPTH, Block, BlockMultiplier, add_partials};
use crate::partition::{AxisSplit, even_part, for_each_range, for_each_slice, slots_for};
use crate::pool::Disjoint;
use crate::scratch::Workspace;
use crate::simd::{Isa, Simd};

/// The pixels of a band, which uses each block of the filters while that is in cache.
const BAND_PIXELS: usize = 128;

pub(super) struct DoubleConv {
    isa: Isa,
    direction: ConvDirection,
    g: ConvGeometry,
    /// A band is a piece of the rows of the whole batch and a piece of their columns: those of the images for the input
    /// gradient, and otherwise those of the result.
    rows: AxisSplit,
    columns: AxisSplit,
}

/// `len` neighbouring pixels of the result, and the pixels of the images that one tap reads for them.
#[derive(Clone, Copy)]
struct Stretch {
    image_pixel: usize,
    result_pixel: usize,
    len: usize,
}

/// The three arrays, of which one is written. For the input gradient the filters have each tap's matrix transposed.
#[derive(Clone, Copy)]
struct Arrays {
    images: *const f64,
    filters: *const f64,
    result: *const f64,
}

impl DoubleConv {
    pub fn new(isa: Isa, direction: ConvDirection, mut g: ConvGeometry) -> Self {
        if g.is_pointwise() {
            let row = |len: usize| ConvAxis { input: len, output: len, stride: 1, ..g.x };
            g = ConvGeometry { batch: 1, y: row(1), x: row(g.input_pixels()), ..g };
        }
        let [height, width] = [g.y, g.x].map(|axis| Self::banded_len(direction, &axis));
        let columns = AxisSplit::by_len(width, BAND_PIXELS, 1);
        let rows = AxisSplit::by_len(g.batch * height, BAND_PIXELS / columns.piece_len.max(1), 1);
        Self { isa, direction, g, rows, columns }
    }

    fn banded_len(direction: ConvDirection, axis: &ConvAxis) -> usize {
        if direction == ConvDirection::InputGradient { axis.input } else { axis.output }
    }

    fn is_depthwise(&self) -> bool {
        self.g.groups > 1 && self.g.inputs == 1 && self.g.outputs == 1
    }

    fn bands(&self) -> usize {
        self.rows.count * self.columns.count
    }

    fn band(&self, number: usize) -> [Range<usize>; 2] {
        [self.rows.piece(number / self.columns.count), self.columns.piece(number % self.columns.count)]
    }

    /// The stretches of one tap within a band.
    fn stretches(&self, [rows, columns]: [Range<usize>; 2], tap: usize) -> impl Iterator<Item = Stretch> + Clone {
        let (ConvGeometry { y, x, .. }, is_backward) = (self.g, self.direction == ConvDirection::InputGradient);
        let (tap_y, tap_x, height) = (tap / x.taps, tap % x.taps, Self::banded_len(self.direction, &y));
        let readers = x.readers(tap_x, if is_backward { columns.clone() } else { 0..x.input });
        let readers =
            if is_backward { readers } else { readers.start.max(columns.start)..readers.end.min(columns.end) };
        let (first, len) = (readers.start, readers.len());
        rows.filter_map(move |row| {
            let (image, row) = (row / height, row % height);
            let result_row = if is_backward { y.readers(tap_y, row..row + 1).next()? } else { row };
            let image_row = y.source(result_row, tap_y) as usize;
            (image_row < y.input && len > 0).then(|| Stretch {
                image_pixel: (image * y.input + image_row) * x.input + x.source(first, tap_x) as usize,
                result_pixel: (image * y.output + result_row) * x.output + first,
                len,
            })
        })
    }

    /// Adds what one tap gives within a band.
    ///
    /// # Safety
    /// The arrays must be whole, and nothing else may use the part of the written one that the band and the tap reach.
    unsafe fn add_tap(&self, arrays: Arrays, band: [Range<usize>; 2], tap: usize, multiplier: &mut BlockMultiplier) {
        let (g, stretches) = (&self.g, self.stretches(band, tap));
        let filters = arrays.filters.wrapping_add(tap * g.inputs * g.output_channels());
        if self.is_depthwise() {
            // SAFETY: the caller's promise.
            return stretches.for_each(|stretch| unsafe { self.add_depthwise(Arrays { filters, ..arrays }, stretch) });
        }
        let (read, written) = g.read_and_written(self.direction);
        // The weight gradient sums over pixels, and its rows are the channels that the forward pass sums over.
        let (read, written) = (AxisSplit::by_len(read, BLOCK_DEPTH, 1), AxisSplit::by_step(written, BLOCK_COLUMNS));
        for block in 0..g.groups * read.count * written.count {
            let (group, block) = (block / (read.count * written.count), block % (read.count * written.count));
            let (read, written) = (read.piece(block / written.count), written.piece(block % written.count));
            let weights = match self.direction {
                ConvDirection::InputGradient => MatrixView::row_major(filters, g.inputs).at(group * g.outputs, 0),
                _ => MatrixView::row_major(filters, g.output_channels()).at(0, group * g.outputs),
            };
            let weights = weights.at(read.start, written.start);
            for Stretch { image_pixel, result_pixel, len } in stretches.clone() {
                let images = MatrixView::row_major(arrays.images, g.input_channels()).at(image_pixel, group * g.inputs);
                let images = MatrixView { row: g.x.stride * images.row, ..images };
                let result =
                    MatrixView::row_major(arrays.result, g.output_channels()).at(result_pixel, group * g.outputs);
                let (source, sums) =
                    if self.direction == ConvDirection::InputGradient { (result, images) } else { (images, result) };
                let (source, sums) = (source.at(0, read.start), sums.at(0, written.start));
                let (sizes, left, right, target) = match self.direction {
                    ConvDirection::WeightGradient => {
                        ([read.len(), len, written.len()], source.transposed(), sums, weights)
                    }
                    _ => ([len, read.len(), written.len()], source, weights, sums),
                };
                let target = ResultView::new(target.data.cast_mut(), target.row).accumulating(true);
                // SAFETY: a stretch has only pixels that exist, and the channels are the group's.
                unsafe { multiplier.multiply(Block { sizes, left, right, target }) };
            }
        }
    }

    /// # Safety
    /// As for [`DoubleConv::add_tap`]. The filters start at the tap's.
    unsafe fn add_depthwise(&self, arrays: Arrays, stretch: Stretch) {
        let channels = self.g.groups;
        with_simd!(self.isa, |s| s.enter(
            #[inline(always)]
            || {
                for at in 0..stretch.len {
                    let image = arrays.images.wrapping_add((stretch.image_pixel + at * self.g.x.stride) * channels);
                    let result = arrays.result.wrapping_add((stretch.result_pixel + at) * channels);
                    let (sums, factors) = match self.direction {
                        ConvDirection::Forward => (result, [image, arrays.filters]),
                        ConvDirection::InputGradient => (image, [result, arrays.filters]),
                        ConvDirection::WeightGradient => (arrays.filters, [image, result]),
                    };
                    // SAFETY: each has the channels of one pixel or tap, and only the sums are of the written array.
                    let (sums, a, b) = unsafe {
                        let sums = std::slice::from_raw_parts_mut(sums.cast_mut(), channels);
                        (
                            sums,
                            std::slice::from_raw_parts(factors[0], channels),
                            std::slice::from_raw_parts(factors[1], channels),
                        )
                    };
                    sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
                }
            }
        ));
    }

    /// The time of a call, in multiply-adds of `f32`.
    fn work(&self) -> f64 {
        let [images, _, result] = self.g.lens();
        3.0 * self.g.work() + 16.0 * (self.g.taps() * (images + result)) as f64
    }

    /// The forward pass or the input gradient. A task is a band.
    fn run_images(&self, source: &[f64], filters: &[f64], bias: Option<&[f64]>, to: &mut [f64]) {
        let (to, width) = (Disjoint::new(to), self.g.groups * self.g.read_and_written(self.direction).1);
        for_each_range(self.bands(), self.work(), &|bands| {
            let (source, filters, written) = (source.as_ptr(), filters.as_ptr(), to.as_ptr().cast_const());
            let arrays = match self.direction {
                ConvDirection::Forward => Arrays { images: source, filters, result: written },
                _ => Arrays { images: written, filters, result: source },
            };
            let mut multiplier = BlockMultiplier::new(self.isa);
            for [rows, columns] in bands.map(|number| self.band(number)) {
                // A band is whole rows or a piece of one, so its pixels follow each other.
                let first = rows.start * self.columns.len + columns.start;
                // SAFETY: each band has its own pixels.
                let pixels = unsafe { to.slice(first * width..(first + rows.len() * columns.len()) * width) };
                match bias {
                    Some(bias) => pixels.chunks_exact_mut(width).for_each(|pixel| pixel.copy_from_slice(bias)),
                    None => pixels.fill(0.0),
                }
                for tap in 0..self.g.taps() {
                    // SAFETY: the lengths were checked, and the stretches keep to the band.
                    unsafe { self.add_tap(arrays, [rows.clone(), columns.clone()], tap, &mut multiplier) };
                }
            }
        });
    }

    /// The weight gradient. A task is one tap of one slot of the sum, which has a run of the bands.
    fn run_filters(&self, gradient: &[f64], images: &[f64], to: &mut [f64]) -> Result<(), Fault> {
        let (taps, tap_len) = (self.g.taps(), to.len() / self.g.taps());
        let slots = slots_for(self.work()).div_ceil(taps).min(self.bands()).min(self.g.affordable_slots());
        let mut partials = Workspace::new::<f64>(slots * to.len())?;
        partials.slice::<f64>().fill(0.0);
        let sums = Disjoint::new(partials.slice::<f64>());
        for_each_range(slots * taps, self.work(), &|tasks| {
            let mut multiplier = BlockMultiplier::new(self.isa);
            for slot in tasks.start / taps..tasks.end.div_ceil(taps) {
                let filters = sums.as_ptr().wrapping_add(slot * taps * tap_len).cast_const();
                let arrays = Arrays { images: images.as_ptr(), filters, result: gradient.as_ptr() };
                for band in even_part(self.bands(), slots, slot) {
                    for tap in (0..taps).filter(|tap| tasks.contains(&(slot * taps + tap))) {
                        // SAFETY: the lengths were checked, and each task has its own tap of a slot.
                        unsafe { self.add_tap(arrays, self.band(band), tap, &mut multiplier) };
                    }
                }
            }
        });
        add_partials(partials.slice(), to);
        Ok(())
    }

    /// `[taps, outputs of all groups, inputs]`.
    fn transposed_filters(&self, filters: &[f64]) -> Result<Workspace, Fault> {
        let (inputs, width) = (self.g.inputs, self.g.output_channels());
        let mut transposed = Workspace::new::<f64>(filters.len())?;
        for_each_slice(transposed.slice::<f64>(), inputs, 50.0 * filters.len() as f64, &|first, rows| {
            for (row, to) in (first..).zip(rows.chunks_exact_mut(inputs)) {
                let column = filters[row / width * inputs * width + row % width..].iter().step_by(width);
                to.iter_mut().zip(column).for_each(|(to, &weight)| *to = weight);
            }
        });
        Ok(transposed)
    }
}

impl Kernel for DoubleConv {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let ProductInputs { first, second, bias } = ProductInputs::of(inputs);
        let (first, second, to) = (first.get::<f64>(), second.get::<f64>(), outputs.take::<f64>(0));
        assert!([first.len(), second.len(), to.len()] == self.g.lens_in_order(self.direction));
        match self.direction {
            ConvDirection::Forward => self.run_images(first, second, bias.map(Input::get), to),
            ConvDirection::InputGradient => self.run_images(first, self.transposed_filters(second)?.get(), None, to),
            ConvDirection::WeightGradient => self.run_filters(first, second, to)?,
        }
        Ok(())
    }
}
