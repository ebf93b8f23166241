//! Attention and its gradients, for heads of up to 256 features whose tiles fit in shared memory.

use sintered_ir::DType;
use sintered_ir::op::{Attention, Causal};

use super::ints;
use super::tiles::Math;
use crate::driver::Hardware;
use crate::recipe::{Args, Array, Launch, Ptr, Recipe};

const THREADS: usize = 128;
const STAGES: usize = 2;
/// The features of an output that one block makes.
const SLICE: usize = 128;
/// How many sums a thread can hold, beside its other values, without spilling.
const SUMS: usize = 160;

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Result,
    QueryGrad,
    KeyGrad,
}

pub fn forward(recipe: &mut Recipe, op: &Attention, inputs: &[Array], outputs: &[Array]) -> Option<()> {
    let problem = Problem::new(recipe.hardware, op, inputs, None)?;
    recipe.launch(problem.launch(Pass::Result, [outputs[0].ptr, outputs[1].ptr], [Ptr::NULL; 3])?);
    Some(())
}

pub fn backward(recipe: &mut Recipe, op: &Attention, inputs: &[Array], outputs: &[Array]) -> Option<()> {
    let [gradient, result, statistics, forward @ ..] = inputs else { return None };
    let problem = Problem::new(recipe.hardware, op, forward, Some(gradient))?;
    let (kept, facts) = ([result.ptr, statistics.ptr], recipe.workspace(statistics.numel() * 8));
    recipe.launch(problem.launch(Pass::QueryGrad, kept, [facts, outputs[0].ptr, Ptr::NULL])?);
    recipe.launch(problem.launch(Pass::KeyGrad, kept, [facts, outputs[1].ptr, outputs[2].ptr])?);
    Some(())
}

struct Problem<'a> {
    hardware: Hardware,
    math: Math,
    op: &'a Attention,
    inputs: &'a [Array],
    gradient: Option<&'a Array>,
    /// The features of a row of a tile.
    padded: usize,
}

impl<'a> Problem<'a> {
    fn new(hardware: Hardware, op: &'a Attention, inputs: &'a [Array], gradient: Option<&'a Array>) -> Option<Self> {
        let math = Math::of_stored(hardware, op.precision, inputs[0].dtype)?;
        let padded = inputs[0].shape()[3].max(inputs[2].shape()[3]).next_power_of_two().max(32);
        (padded <= 2 * SLICE).then_some(Self { hardware, math, op, inputs, gradient, padded })
    }

    /// The `Attending` of `attention.cu`.
    fn sizes(&self) -> Option<Args> {
        let (op, [q, k, v, ..]) = (self.op, self.inputs) else { return None };
        let extras = op.inputs(self.inputs);
        let mut sizes = Args::default();
        for array in [Some(q), Some(k), Some(v), self.gradient, extras.mask] {
            sizes.push([0, 1, 2, 3].map(|axis| array.map_or(0, |array| array.strides()[axis])));
        }
        let (&[_, heads, queries, depth], &[_, groups, keys, width]) = (q.shape(), v.shape()) else { return None };
        let causal = op.causal.map_or(0, |causal| if causal == Causal::TopLeft { 1 } else { 2 });
        let mask = extras.mask.map_or(0, |mask| if mask.dtype == DType::Bool { 1 } else { 2 });
        let rate = op.dropout.map_or(0.0, |rate| rate.to_f64());
        let gain = if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 };
        sizes.push(extras.key_len.map_or(0, |lens| lens.strides()[0]));
        sizes.push(ints([heads, heads / groups, queries, keys, depth, width, causal, mask])?);
        Some(sizes.with(op.dropout.is_some()).with([op.scale.to_f64(), rate, gain].map(|x| x as f32)))
    }

    /// `kept` is the result and the statistics, and `written` the kernel's `facts`, `first` and `second`.
    fn launch(&self, pass: Pass, kept: [Ptr; 2], written: [Ptr; 3]) -> Option<Launch> {
        let (padded, extras) = (self.padded, self.op.masked || self.op.dropout.is_some());
        let held = self.inputs[usize::from(pass == Pass::KeyGrad)].shape();
        let blocks = |mi: usize| held[0] * held[1] * held[2].div_ceil(64 * mi);
        let products = if pass == Pass::Result { 1 } else { 2 };
        let shared = |[mi, bn]: [usize; 2]| {
            let rows = products * 64 * mi + 2 * STAGES * bn;
            rows * (padded * self.math.factors.size() + 16) + if pass == Pass::KeyGrad { STAGES * bn * 16 } else { 0 }
        };
        // Two blocks of rows for each warp halve its reads of the streamed tiles, if the device is still filled.
        let suits = |tile: &[usize; 2]| {
            let tile @ [mi, bn] = *tile;
            let outputs = if pass == Pass::KeyGrad { 2 } else { 1 };
            let sums = mi * (outputs * padded.min(SLICE) + products * bn * (1 + usize::from(extras))) / 2;
            // TF32 fragments are rounded in registers, and masks and dropout are worked out there.
            let most = match (self.math.tensor_cores && self.math.factors == DType::F32 && outputs == 2, extras) {
                (true, _) => 112,
                (false, true) => 128,
                (false, false) => SUMS,
            };
            let fills = mi == 1 || (!extras && blocks(mi) >= 2 * self.hardware.multiprocessors);
            sums <= most && fills && 2 * shared(tile) <= self.hardware.shared_bytes
        };
        let tile @ [mi, bn] = [[2, 64], [2, 32], [1, 64], [1, 32]].into_iter().find(suits).unwrap_or([1, 16]);
        (shared(tile) <= self.hardware.shared_bytes && blocks(mi) < 1 << 31).then_some(())?;

        let source = self.math.source(
            [THREADS, STAGES],
            concat!(include_str!("../philox.cuh"), include_str!("attention.cu")),
            &[("PASS", &(pass as u8)), ("D", &padded), ("BM", &(64 * mi)), ("BN", &bn), ("EXTRAS", &extras)],
        );
        let launch = Launch::new(source, "attend").block([THREADS, 1, 1]).shared(shared(tile));
        let launch = launch.grid([blocks(mi), padded.div_ceil(SLICE), 1]);
        let optional = self.op.inputs(self.inputs.iter().map(|input| input.ptr));
        let pointers = (self.inputs[..3].iter().map(|input| Some(input.ptr)))
            .chain([optional.mask, optional.key_len, optional.random_key])
            .chain(kept.map(Some))
            .chain([self.gradient.map(|gradient| gradient.ptr)])
            .chain(written.map(Some));
        Some(pointers.fold(launch, Launch::arg).arg(self.sizes()?))
    }
}
