//! Convolution and its gradients: the choice of kernel, tile and split. The batch may have up to 2³¹ pixels, with any
//! number of channels below 2²⁹.
//!
//! `conv.cu` is an implicit GEMM, and serves nearly every shape. `depthwise.cu` serves groups with very few channels.

use sintered_ir::Spec;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Conv, ConvArrays, ConvDirection, ProductInputs};

use super::common::{add_partials, as_ints, check_blocks};
use super::tiles::{TileFormat, pipeline_stages};
use crate::driver::Hardware;
use crate::recipe::{Args, Array, Divisor, Launch, Selection, THREADS, accept};

/// Groups with at most this many inputs times outputs would leave nearly all of a tile empty.
const MAX_DEPTHWISE_WEIGHTS: usize = 16;
/// Pixels are counted in `int`s, with room for the last tile to overhang.
const MAX_PIXELS: usize = (1 << 31) - (1 << 16);

pub fn select<'a>(
    hardware: Hardware,
    conv: &Conv,
    direction: ConvDirection,
    inputs: &[Spec],
    output: &Spec,
) -> Selection<'a> {
    let factors = ProductInputs::of(inputs);
    let format = TileFormat::for_stored(hardware, conv.precision, factors.first.dtype)?;
    let geometry = Geometry::new(conv, direction, direction.arrays(factors, output))?;
    let is_depthwise = conv.groups > 1 && geometry.inputs * geometry.outputs <= MAX_DEPTHWISE_WEIGHTS;
    let tile = (!is_depthwise).then(|| geometry.choose_tile(hardware, format));
    match tile {
        Some(tile) => check_blocks(geometry.gemms.blocks(tile))?,
        None if direction == ConvDirection::WeightGradient => check_blocks(geometry.depthwise_weight_blocks())?,
        None => {}
    }

    accept(move |recipe, inputs, outputs| {
        let (factors, output) = (ProductInputs::of(inputs), &outputs[0]);
        let launch = match tile {
            Some(tile) => geometry.implicit_gemm(hardware, format, tile),
            None => geometry.depthwise(hardware, format, output.numel()),
        };
        let splits = launch.grid[1];
        let partials = (splits > 1).then(|| recipe.scratch_bytes(splits * output.numel() * size_of::<f32>()));
        // The kernels gather patches from their first factor.
        let ConvArrays { images, filters, result } = direction.arrays(factors, output);
        let [gathered, other] = match direction {
            ConvDirection::Forward => [images, filters],
            ConvDirection::InputGradient => [result, filters],
            ConvDirection::WeightGradient => [images, result],
        };
        let launch = launch.arg(recipe.aligned(gathered).ptr).arg(recipe.aligned(other).ptr);
        let launch = launch.arg(Array::ptr_or_null(factors.bias)).arg(output.ptr).arg(partials);
        recipe.launch(launch.arg(geometry.params(output.numel())));
        if let Some(partials) = partials {
            add_partials(recipe, partials, splits, output, None);
        }
    })
}

/// A convolution as matrix products: `count` of them, each `[rows, depth] · [depth, columns]`.
struct Gemms {
    count: usize,
    rows: usize,
    depth: usize,
    columns: usize,
}

/// The sums that one block makes, and how many warps lie down and across them.
#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    columns: usize,
    warps: [usize; 2],
}

impl Gemms {
    fn blocks(&self, tile: Tile) -> usize {
        self.count * self.rows.div_ceil(tile.rows) * self.columns.div_ceil(tile.columns)
    }

    /// Into how many parts the sum may be split, which is known as split-K. A part must be long enough to pay for
    /// filling the pipeline and for storing its result.
    fn most_splits(&self, format: TileFormat) -> usize {
        let fewest_steps = if format.tensor_cores { 16 } else { 8 };
        (self.depth.div_ceil(step_depth(format)) / fewest_steps).clamp(1, 1024)
    }
}

/// The terms of the sum that one step of the pipeline adds: `BK` in `conv.cu`.
fn step_depth(format: TileFormat) -> usize {
    4 * format.chunk()
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// The sizes of a convolution, which have been checked to fit the kernels' `int`s. Pairs are down and across.
/// `convolution.cuh` says what each means.
struct Geometry {
    direction: ConvDirection,
    gemms: Gemms,
    batch: usize,
    groups: usize,
    /// The channels of one group.
    inputs: usize,
    outputs: usize,
    image: [i32; 2],
    result: [i32; 2],
    taps: [i32; 2],
    stride: [i32; 2],
    padding: [i32; 2],
    dilation: [i32; 2],
    phases: [i32; 2],
    tap_period: [i32; 2],
    grid: [usize; 2],
}

impl Geometry {
    fn new(conv: &Conv, direction: ConvDirection, specs: ConvArrays<&Spec>) -> Result<Self, NoKernel> {
        let (batch, groups) = (specs.images.shape()[0], conv.groups);
        let (inputs, outputs) = (specs.filters.shape()[1], specs.filters.shape()[0] / groups);
        let [image, taps, result] = [specs.images, specs.filters, specs.result].map(|x| [x.shape()[2], x.shape()[3]]);
        let area = |[height, width]: [usize; 2]| height * width;
        let per_axis = |f: &dyn Fn(usize) -> usize| [f(0), f(1)];

        let most_pixels = batch * area(image).max(area(result));
        let padded = as_ints(per_axis(&|axis| image[axis] + conv.padding[axis][0] + conv.padding[axis][1]))?;
        let pixels_fit = most_pixels < MAX_PIXELS && padded[0].checked_mul(padded[1]).is_some();
        NoKernel::unless(pixels_fit, "the batch has about 2^31 pixels or more")?;
        as_ints([groups * inputs, groups * outputs, area(taps) * inputs.max(outputs)])?;

        // The images' gradient is a product of its own for each phase: each position of a pixel modulo the stride.
        let phases = per_axis(&|axis| conv.stride[axis].min(image[axis]));
        let tap_period =
            per_axis(&|axis| conv.stride[axis] / greatest_common_divisor(conv.stride[axis], conv.dilation[axis]));
        let grid = match direction {
            ConvDirection::InputGradient => per_axis(&|axis| image[axis].div_ceil(conv.stride[axis])),
            ConvDirection::Forward | ConvDirection::WeightGradient => result,
        };
        let (pixels, patch) = (batch * area(grid), area(taps) * inputs);
        let gemms = match direction {
            ConvDirection::Forward => Gemms { count: groups, rows: pixels, depth: patch, columns: outputs },
            ConvDirection::WeightGradient => Gemms { count: groups, rows: patch, depth: pixels, columns: outputs },
            ConvDirection::InputGradient => {
                let taps_of_phase = area(per_axis(&|axis| taps[axis].div_ceil(tap_period[axis])));
                Gemms { count: groups * area(phases), rows: pixels, depth: taps_of_phase * outputs, columns: inputs }
            }
        };
        Ok(Self {
            direction,
            gemms,
            batch,
            groups,
            inputs,
            outputs,
            image: as_ints(image)?,
            result: as_ints(result)?,
            taps: as_ints(taps)?,
            stride: as_ints(conv.stride)?,
            padding: as_ints(conv.padding.map(|[before, _]| before))?,
            dilation: as_ints(conv.dilation)?,
            phases: as_ints(phases)?,
            tap_period: as_ints(tap_period)?,
            grid,
        })
    }

    /// The `Convolution` of `convolution.cuh`, for an output of `len` elements.
    fn params(&self, len: usize) -> Args {
        let Self { image, result, taps, stride, padding, dilation, phases, tap_period, .. } = *self;
        let counts = [self.gemms.rows, self.batch, self.groups, self.inputs, self.outputs].map(|count| count as i32);
        let pairs = [image, result, taps, stride, padding, dilation, phases, tap_period];
        Args::default().with(len).with(counts).with(pairs).with(self.grid.map(Divisor))
    }

    fn choose_tile(&self, hardware: Hardware, format: TileFormat) -> Tile {
        let gemms = &self.gemms;
        if gemms.columns <= 32 {
            return Tile { rows: 128, columns: 32, warps: [4, 1] };
        }
        // Without tensor cores, the sums of a tile of 128 by 128 would not fit in the threads' registers.
        let last_would_be_half_empty = gemms.columns.div_ceil(64) % 2 == 1 && gemms.columns < 512;
        let columns = if format.tensor_cores && !last_would_be_half_empty { 128 } else { 64 };
        let large = Tile { rows: 128, columns, warps: [2, 2] };
        let can_fill_device = gemms.blocks(large) * gemms.most_splits(format) >= hardware.multiprocessors;
        if gemms.rows > 64 && can_fill_device { large } else { Tile { rows: 64, columns: 64, warps: [2, 2] } }
    }

    fn implicit_gemm(&self, hardware: Hardware, format: TileFormat, tile: Tile) -> Launch {
        let blocks = self.gemms.blocks(tile);
        let blocks_per_multiprocessor = if tile.rows * tile.columns <= 4096 { 4 } else { 2 };
        let splits =
            (hardware.multiprocessors * blocks_per_multiprocessor / blocks).clamp(1, self.gemms.most_splits(format));

        // A factor's tile is padded in shared memory, as `A_PITCH` and `B_PITCH` are in `conv.cu`.
        let factor_bytes = |outer: usize, lies_across: bool| {
            let depth = step_depth(format);
            format.factors.size() * if lies_across { (outer + 8) * depth } else { outer * (depth + format.chunk()) }
        };
        let stage_bytes = factor_bytes(tile.rows, self.direction == ConvDirection::WeightGradient)
            + factor_bytes(tile.columns, self.direction != ConvDirection::InputGradient);
        let (threads, stages) = (32 * tile.warps[0] * tile.warps[1], pipeline_stages(hardware, stage_bytes));
        let is_chunked = self.inputs.is_multiple_of(format.chunk()) && self.outputs.is_multiple_of(format.chunk());
        let direction = match self.direction {
            ConvDirection::Forward => "FORWARD",
            ConvDirection::InputGradient => "INPUT_GRAD",
            ConvDirection::WeightGradient => "WEIGHT_GRAD",
        };
        let source = format.source(
            [threads, stages],
            concat!(include_str!("convolution.cuh"), include_str!("conv.cu")),
            &[
                ("DIRECTION", &direction),
                ("CHUNKED", &is_chunked),
                ("BM", &tile.rows),
                ("BN", &tile.columns),
                ("WARPS_M", &tile.warps[0]),
                ("WARPS_N", &tile.warps[1]),
            ],
        );
        Launch::new(source, "convolve").block([threads, 1, 1]).grid([blocks, splits, 1]).shared(stages * stage_bytes)
    }

    /// A block of the filters' gradient takes one tap and input, for 32 outputs.
    fn depthwise_weight_blocks(&self) -> usize {
        self.gemms.rows * (self.groups * self.outputs).div_ceil(32)
    }

    /// For an output of `len` elements.
    fn depthwise(&self, hardware: Hardware, format: TileFormat, len: usize) -> Launch {
        let text = concat!(include_str!("convolution.cuh"), include_str!("depthwise.cu"));
        let source = format.source([THREADS, 2], text, &[]);
        match self.direction {
            ConvDirection::Forward => Launch::new(source, "forward").threads(len),
            ConvDirection::InputGradient => Launch::new(source, "input_grad").threads(len),
            ConvDirection::WeightGradient => {
                // The lines of the result are split among blocks, down to one for each warp.
                let (blocks, lines) = (self.depthwise_weight_blocks(), self.batch * self.result[0] as usize);
                let splits = (16 * hardware.multiprocessors / blocks).clamp(1, lines.div_ceil(THREADS / 32));
                Launch::new(source, "weight_grad").grid([blocks, splits, 1])
            }
        }
    }
}
