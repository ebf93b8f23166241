//! The `f32` recurrent layer and its gradient: one launch to set up, and then one for each time step.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{
    Recurrent, RecurrentCell, RecurrentGradInputs, RecurrentGradOutputs, RecurrentInputs, RecurrentOutputs,
};
use sintered_ir::{DType, Spec};

use super::common::as_ints;
use super::tiles::{TileFormat, pipeline_stages};
use crate::driver::Hardware;
use crate::recipe::{Args, Array, ErrorFlag, Launch, Ptr, Recipe, Selection, THREADS, accept};

/// The time of the backward pass's last launch, which only finishes the gradient of the first state.
const BEFORE_FIRST_STEP: i32 = -1;

/// The part of a step's product that one block makes, and how many warps lie along its rows, its columns and the sum.
#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    columns: usize,
    warps_m: usize,
    warps_n: usize,
    warps_k: usize,
}

/// The largest first.
const TILES: [Tile; 4] = [
    Tile { rows: 64, columns: 128, warps_m: 1, warps_n: 4, warps_k: 2 },
    Tile { rows: 64, columns: 64, warps_m: 2, warps_n: 2, warps_k: 2 },
    Tile { rows: 32, columns: 32, warps_m: 1, warps_n: 1, warps_k: 8 },
    Tile { rows: 16, columns: 16, warps_m: 1, warps_n: 1, warps_k: 8 },
];

impl Tile {
    /// The shared memory of both factors, for one stage of the pipeline.
    fn stage_bytes(self) -> usize {
        (self.rows + self.columns) * (64 * self.warps_k + 16)
    }

    /// The same memory holds the factors, and afterwards each warp's sums.
    fn shared_bytes(self, stages: usize) -> usize {
        let sum_bytes = self.warps_k * self.rows * (self.columns + 8) * size_of::<f32>();
        (stages * self.stage_bytes()).max(sum_bytes)
    }
}

pub fn select_forward<'a>(hardware: Hardware, op: &'a Recurrent, inputs: &[Spec]) -> Selection<'a> {
    let RecurrentInputs { projected, weight, .. } = RecurrentInputs::of(inputs);
    let layer = Layer::new(hardware, op, projected, weight, false)?;
    accept(move |recipe, inputs, outputs| {
        let RecurrentInputs { projected, weight, bias, first_state, lengths } = RecurrentInputs::of(inputs);
        let RecurrentOutputs { hidden, last_state, gates, history } = RecurrentOutputs::of(outputs);
        let steps = layer.begin(recipe, weight, [first_state, last_state], lengths);
        let [lengths, gates, history] = [lengths, gates, history].map(Array::ptr_or_null);
        let launch = steps.launch("forward").arg(projected.ptr).arg(bias.ptr).arg(lengths).arg(steps.packed_weight);
        let launch = launch.arg(steps.ping_pong).arg(hidden.ptr).arg(last_state.ptr).arg(gates).arg(history);
        steps.repeat(recipe, &launch, &mut layer.times());
    })
}

pub fn select_backward<'a>(hardware: Hardware, op: &'a Recurrent, inputs: &[Spec]) -> Selection<'a> {
    let RecurrentGradInputs { gates, weight, .. } = RecurrentGradInputs::of(inputs);
    let layer = Layer::new(hardware, op, gates, weight, true)?;
    accept(move |recipe, inputs, outputs| {
        let RecurrentGradInputs { gates, weight, history, d_hidden, d_last_state, lengths } =
            RecurrentGradInputs::of(inputs);
        let RecurrentGradOutputs { d_projected, d_first_state, d_product } = RecurrentGradOutputs::of(outputs);
        let steps = layer.begin(recipe, weight, [d_last_state, d_first_state], None);
        let [lengths, d_product] = [lengths, d_product].map(Array::ptr_or_null);
        let launch = steps.launch("backward").arg(gates.ptr).arg(history.ptr).arg(d_hidden.ptr).arg(lengths);
        let launch = launch.arg(steps.packed_weight).arg(steps.ping_pong);
        let launch = launch.arg(d_projected.ptr).arg(d_first_state.ptr).arg(d_product);
        steps.repeat(recipe, &launch, &mut layer.times().rev().chain([BEFORE_FIRST_STEP]));
    })
}

/// What the specs decide, for the forward or the backward pass. Each step multiplies `[batch, depth]` by
/// `[depth, columns]`.
struct Layer<'a> {
    op: &'a Recurrent,
    format: TileFormat,
    is_backward: bool,
    steps: usize,
    batch: usize,
    hidden: usize,
    columns_per_unit: usize,
    columns: usize,
    depth: usize,
}

impl<'a> Layer<'a> {
    /// `gates` is any input of shape `[steps, batch, gates]`.
    fn new(
        hardware: Hardware,
        op: &'a Recurrent,
        gates: &Spec,
        weight: &Spec,
        is_backward: bool,
    ) -> Result<Self, NoKernel> {
        NoKernel::unless(weight.dtype == DType::F32, "the CUDA kernel takes only f32")?;
        let format = TileFormat::new(hardware, op.precision)?;
        let [steps, batch, all_gates] = std::array::from_fn(|axis| gates.shape()[axis]);
        let hidden = weight.shape()[1];
        // Going forward, a unit's gates are padded to a power of two, so that no tile ends among them.
        let columns_per_unit = if is_backward { 1 } else { op.cell.gates().next_power_of_two() };
        let columns = columns_per_unit * hidden;
        let depth = if is_backward { all_gates } else { hidden }.next_multiple_of(format.chunk());
        as_ints([steps, batch, columns, depth])?;
        Ok(Self { op, format, is_backward, steps, batch, hidden, columns_per_unit, columns, depth })
    }

    /// The time of each step, in the order of the forward pass.
    fn times(&self) -> impl DoubleEndedIterator<Item = i32> {
        (0..self.steps).map(|step| self.op.time(step, self.steps) as i32)
    }

    fn blocks(&self, tile: Tile) -> usize {
        self.batch.div_ceil(tile.rows) * self.columns.div_ceil(tile.columns)
    }

    /// A step is short, so what counts is that most multiprocessors have a part in it.
    fn choose_tile(&self, hardware: Hardware) -> Tile {
        let suits = |&tile: &Tile| {
            let fits = tile.shared_bytes(2) <= hardware.shared_bytes;
            let is_more_than_half_full = 2 * self.batch > tile.rows;
            let uses_most_of_device = 4 * self.blocks(tile) >= 3 * hardware.multiprocessors;
            fits && is_more_than_half_full && uses_most_of_device
        };
        TILES.into_iter().find(suits).unwrap_or(TILES[TILES.len() - 1])
    }

    /// The `Layer` of `recurrent.cu`.
    fn params(&self, weight: &Array) -> Args {
        let cell = match self.op.cell {
            RecurrentCell::Tanh => 0,
            RecurrentCell::Relu => 1,
            RecurrentCell::Lstm => 2,
            RecurrentCell::Gru => 3,
        };
        let Self { steps, batch, hidden, columns_per_unit, columns, depth, .. } = *self;
        let sizes = [steps, batch, hidden, cell, self.op.cell.gates(), columns_per_unit, columns, depth];
        let strides = [weight.strides()[0], weight.strides()[1]];
        Args::default().with(strides).with(sizes.map(|size| size as i32)).with(self.is_backward)
    }

    /// Adds the launch that packs the weight, copies the `initial` state to the one that the steps update, and checks
    /// any `lengths`.
    fn begin(
        &self,
        recipe: &mut Recipe,
        weight: &Array,
        [initial, updated]: [&Array; 2],
        lengths: Option<&Array>,
    ) -> StepLaunches {
        let tile = self.choose_tile(recipe.hardware);
        let stages = pipeline_stages(recipe.hardware, tile.stage_bytes());
        let source = self.format.source(
            [THREADS, stages],
            include_str!("recurrent.cu"),
            &[
                ("BM", &tile.rows),
                ("BN", &tile.columns),
                ("WARPS_M", &tile.warps_m),
                ("WARPS_N", &tile.warps_n),
                ("WARPS_K", &tile.warps_k),
            ],
        );
        let packed_weight = recipe.scratch(self.format.factors, &[self.columns, self.depth]).ptr;
        let ping_pong = recipe.scratch(self.format.factors, &[2, self.batch, self.depth]).ptr;
        let errors = if lengths.is_some() { recipe.may_fail() } else { ErrorFlag };
        let params = self.params(weight);

        let launch = Launch::new(source.clone(), "begin").threads(self.columns.max(self.batch) * self.depth);
        let launch = launch.arg(weight.ptr).arg(initial.ptr).arg(Array::ptr_or_null(lengths)).arg(packed_weight);
        recipe.launch(launch.arg(ping_pong).arg(updated.ptr).arg(errors).arg(params.clone()));
        let (blocks, shared_bytes) = (self.blocks(tile), tile.shared_bytes(stages));
        StepLaunches { source, blocks, shared_bytes, params, packed_weight, ping_pong }
    }
}

/// What the launches of all time steps share.
struct StepLaunches {
    source: String,
    blocks: usize,
    shared_bytes: usize,
    params: Args,
    packed_weight: Ptr,
    /// Two buffers. Each step reads its first factor from one, and writes that of the next step to the other.
    ping_pong: Ptr,
}

impl StepLaunches {
    fn launch(&self, name: &'static str) -> Launch {
        Launch::new(self.source.clone(), name).grid([self.blocks, 1, 1]).shared(self.shared_bytes)
    }

    /// Adds `launch` once for each of `times`, with its last two arguments: the `Layer` and the `Timestep`.
    fn repeat(&self, recipe: &mut Recipe, launch: &Launch, times: &mut dyn Iterator<Item = i32>) {
        for (time, count) in times.zip(0..) {
            let (source_buffer, is_first) = (count % 2, i32::from(count == 0));
            recipe.launch(launch.clone().arg(self.params.clone()).arg([time, source_buffer, is_first]));
        }
    }
}
