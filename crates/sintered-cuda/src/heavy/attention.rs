//! Attention and its gradients, for heads of up to 256 features whose tiles fit in shared memory. This chooses the
//! tiles, and `attention.cu` has the algorithm, which is FlashAttention-2.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{
    Attention, AttentionGrad, AttentionGradInputs, AttentionGradOutputs, AttentionInputs, AttentionOutputs, Causal,
};
use sintered_ir::{DType, Spec};

use super::common::{as_ints, check_blocks};
use super::tiles::TileFormat;
use crate::driver::Hardware;
use crate::recipe::{Args, Array, Launch, Ptr, Selection, VECTOR_BYTES, accept};

const THREADS: usize = 128;
/// The streamed tiles that are in shared memory at once.
const STAGES: usize = 2;
/// The features of an output that one block makes.
const SLICE: usize = 128;
/// The `float4` that the backward kernels keep for each query.
const QUERY_TERM_BYTES: usize = 16;

/// What one launch computes: `MODE` in `attention.cu`.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Forward,
    QueryGradient,
    KeyValueGradient,
}

/// A block holds `held` rows, which are queries or, for their gradient, keys. It streams tiles of `streamed` rows of
/// the other kind past them.
#[derive(Clone, Copy)]
struct Tile {
    held: usize,
    streamed: usize,
}

/// The largest first. Holding 128 rows halves each warp's reads of the streamed tiles.
const TILES: [Tile; 4] = [
    Tile { held: 128, streamed: 64 },
    Tile { held: 128, streamed: 32 },
    Tile { held: 64, streamed: 64 },
    Tile { held: 64, streamed: 32 },
];
/// This one is taken if none of those suits, although it leaves no room for a second block on a multiprocessor.
const SMALLEST_TILE: Tile = Tile { held: 64, streamed: 16 };

pub fn select_forward<'a>(hardware: Hardware, op: &'a Attention, inputs: &[Spec]) -> Selection<'a> {
    let problem = Problem::new(hardware, op, op.inputs(inputs))?;
    let tile = problem.choose_tile(Mode::Forward)?;
    accept(move |recipe, inputs, outputs| {
        let arrays = KernelArrays { inputs: op.inputs(inputs), outputs: AttentionOutputs::of(outputs), gradient: None };
        recipe.launch(problem.launch(Mode::Forward, tile, &arrays, [Ptr::NULL; 3]));
    })
}

pub fn select_backward<'a>(hardware: Hardware, op: &'a AttentionGrad, inputs: &[Spec]) -> Selection<'a> {
    let problem = Problem::new(hardware, &op.attention, op.inputs(inputs).forward)?;
    let query_tile = problem.choose_tile(Mode::QueryGradient)?;
    let key_tile = problem.choose_tile(Mode::KeyValueGradient)?;
    accept(move |recipe, inputs, outputs| {
        let AttentionGradOutputs { dq, dk, dv } = AttentionGradOutputs::of(outputs);
        let AttentionGradInputs { gradient, outputs, forward } = op.inputs(inputs);
        let arrays = KernelArrays { inputs: forward, outputs, gradient: Some(gradient) };
        // The first launch writes these for the second.
        let query_terms = recipe.scratch_bytes(problem.batch * problem.heads * problem.queries * QUERY_TERM_BYTES);
        recipe.launch(problem.launch(Mode::QueryGradient, query_tile, &arrays, [query_terms, dq.ptr, Ptr::NULL]));
        recipe.launch(problem.launch(Mode::KeyValueGradient, key_tile, &arrays, [query_terms, dk.ptr, dv.ptr]));
    })
}

/// The arrays that all three modes take.
struct KernelArrays<'a> {
    inputs: AttentionInputs<&'a Array>,
    outputs: AttentionOutputs<&'a Array>,
    gradient: Option<&'a Array>,
}

/// What the specs decide.
struct Problem<'a> {
    hardware: Hardware,
    format: TileFormat,
    op: &'a Attention,
    batch: usize,
    heads: usize,
    key_heads: usize,
    queries: usize,
    keys: usize,
    /// The features of a query or key, and of a value.
    depth: usize,
    width: usize,
    /// The features of a row of a tile.
    padded_features: usize,
}

impl<'a> Problem<'a> {
    fn new(hardware: Hardware, op: &'a Attention, inputs: AttentionInputs<&Spec>) -> Result<Self, NoKernel> {
        let [batch, heads, queries, depth] = std::array::from_fn(|axis| inputs.q.shape()[axis]);
        let [_, key_heads, keys, width] = std::array::from_fn(|axis| inputs.v.shape()[axis]);
        let padded_features = depth.max(width).next_power_of_two().max(32);
        NoKernel::unless(padded_features <= 2 * SLICE, "a head has more than 256 features")?;
        as_ints([heads, queries, keys])?;
        let format = TileFormat::for_stored(hardware, op.precision, inputs.q.dtype)?;
        Ok(Self { hardware, format, op, batch, heads, key_heads, queries, keys, depth, width, padded_features })
    }

    fn has_mask_or_dropout(&self) -> bool {
        self.op.masked || self.op.dropout.is_some()
    }

    fn blocks(&self, mode: Mode, tile: Tile) -> usize {
        match mode {
            Mode::Forward | Mode::QueryGradient => self.batch * self.heads * self.queries.div_ceil(tile.held),
            Mode::KeyValueGradient => self.batch * self.key_heads * self.keys.div_ceil(tile.held),
        }
    }

    fn shared_bytes(&self, mode: Mode, tile: Tile) -> usize {
        // The backward kernels hold two matrices: queries and the result's gradient, or keys and values.
        let held_matrices = if mode == Mode::Forward { 1 } else { 2 };
        let rows = held_matrices * tile.held + 2 * STAGES * tile.streamed;
        let row_bytes = self.padded_features * self.format.factors.size() + VECTOR_BYTES;
        let query_terms = if mode == Mode::KeyValueGradient { STAGES * tile.streamed * QUERY_TERM_BYTES } else { 0 };
        rows * row_bytes + query_terms
    }

    /// Whether a thread can keep its share of the outputs and of the scores in registers, without spilling.
    fn fits_registers(&self, mode: Mode, tile: Tile) -> bool {
        let outputs = if mode == Mode::KeyValueGradient { 2 } else { 1 };
        let products = if mode == Mode::Forward { 1 } else { 2 };
        // A mask or dropout takes about as many registers again as the scores do.
        let score_matrices = products * (1 + usize::from(self.has_mask_or_dropout()));
        let columns = outputs * self.padded_features.min(SLICE) + score_matrices * tile.streamed;
        let sums_per_thread = tile.held * columns / THREADS;

        // TF32 fragments are rounded in registers, and masks and dropout are worked out there.
        let is_tf32 = self.format.tensor_cores && self.format.factors == DType::F32;
        let most_sums = if is_tf32 && mode == Mode::KeyValueGradient {
            112
        } else if self.has_mask_or_dropout() {
            128
        } else {
            160
        };
        sums_per_thread <= most_sums
    }

    fn choose_tile(&self, mode: Mode) -> Result<Tile, NoKernel> {
        let suits = |&tile: &Tile| {
            let fills_device = self.blocks(mode, tile) >= 2 * self.hardware.multiprocessors;
            let may_hold_so_many = tile.held == SMALLEST_TILE.held || (fills_device && !self.has_mask_or_dropout());
            let two_blocks_fit = 2 * self.shared_bytes(mode, tile) <= self.hardware.shared_bytes;
            may_hold_so_many && two_blocks_fit && self.fits_registers(mode, tile)
        };
        let tile = TILES.into_iter().find(suits).unwrap_or(SMALLEST_TILE);
        let fits = self.shared_bytes(mode, tile) <= self.hardware.shared_bytes;
        NoKernel::unless(fits, "a tile of heads this wide does not fit in this GPU's shared memory")?;
        check_blocks(self.blocks(mode, tile))?;
        Ok(tile)
    }

    /// `backward` is the kernel's `query_terms`, `first` and `second`.
    fn launch(&self, mode: Mode, tile: Tile, arrays: &KernelArrays<'_>, backward: [Ptr; 3]) -> Launch {
        let source = self.format.source(
            [THREADS, STAGES],
            concat!(include_str!("../philox.cuh"), include_str!("attention.cu")),
            &[
                ("MODE", &(mode as u8)),
                ("D", &self.padded_features),
                ("BM", &tile.held),
                ("BN", &tile.streamed),
                ("MASK_OR_DROPOUT", &self.has_mask_or_dropout()),
            ],
        );
        let grid = [self.blocks(mode, tile), self.padded_features.div_ceil(SLICE), 1];
        let launch =
            Launch::new(source, "attend").block([THREADS, 1, 1]).grid(grid).shared(self.shared_bytes(mode, tile));

        let AttentionInputs { q, k, v, mask, key_len, random_key } = arrays.inputs;
        let [mask, key_len, random_key, gradient] =
            [mask, key_len, random_key, arrays.gradient].map(Array::ptr_or_null);
        let launch = launch.arg(q.ptr).arg(k.ptr).arg(v.ptr).arg(mask).arg(key_len).arg(random_key);
        let launch = launch.arg(arrays.outputs.result.ptr).arg(arrays.outputs.statistics.ptr).arg(gradient);
        backward.into_iter().fold(launch, Launch::arg).arg(self.params(arrays))
    }

    /// The `AttentionParams` of `attention.cu`.
    fn params(&self, arrays: &KernelArrays<'_>) -> Args {
        let AttentionInputs { q, k, v, mask, key_len, .. } = arrays.inputs;
        let mut params = Args::default();
        for array in [Some(q), Some(k), Some(v), arrays.gradient, mask] {
            params.push([0, 1, 2, 3].map(|axis| array.map_or(0, |array| array.strides()[axis])));
        }
        params.push(key_len.map_or(0, |lens| lens.strides()[0]));

        let sizes = [self.heads, self.heads / self.key_heads, self.queries, self.keys, self.depth, self.width];
        let causal: i32 = match self.op.causal {
            None => 0,
            Some(Causal::TopLeft) => 1,
            Some(Causal::BottomRight) => 2,
        };
        let mask_kind: i32 = match mask.map(|mask| mask.dtype) {
            None => 0,
            Some(DType::Bool) => 1,
            Some(_) => 2,
        };
        let params = params.with(sizes.map(|size| size as i32)).with(causal).with(mask_kind);

        let rate = self.op.dropout.map_or(0.0, |rate| rate.to_f64());
        let gain = if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 };
        params.with(self.op.dropout.is_some()).with([self.op.scale.to_f64(), rate, gain].map(|x| x as f32))
    }
}
