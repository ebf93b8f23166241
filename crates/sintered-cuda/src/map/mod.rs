//! Maps: an expression over strided arrays, with each output stored or reduced. Copies, fills and searches for the
//! largest element are maps too.
//!
//! [`nest`] works out the loops, and [`codegen`] prints the expression as CUDA C. That text is joined with `map.cu` if
//! all outputs are stored, or with `fold.cu` if any is reduced.

mod codegen;
mod copy;
mod nest;
#[cfg(test)]
mod tests;

use sintered_ir::expr::Expr;
use sintered_ir::op::{ArgReduce, Map};
use sintered_ir::{AxisSet, Layout};

use self::codegen::{Accumulator, CallbackOperands, GeneratedCode, KernelOutput};
pub use self::nest::IterationSpace;
use crate::recipe::{Args, Array, CHECKED, ErrorFlag, Launch, Ptr, Recipe, Scalar, THREADS};

/// The reductions of one kernel. Their accumulators must fit in registers and shared memory.
const MAX_REDUCTIONS: usize = 4;
/// The size of the largest type in `accumulators.cuh`.
const ACCUMULATOR_BYTES: usize = 32;
/// A thread sums at most about this many terms in a row, which bounds the error.
const MAX_SERIAL_TERMS: usize = 512;
/// The stored outputs of one kernel. Its parameters are limited to 4 KiB, which this many arrays stay within.
const MAX_STORED: usize = 16;

/// Another op's code, which a map calls in place of loading or storing one of its arrays. That array's pointer is null.
pub struct Callback {
    /// Defines `struct Callback`. For an input it has `load(at)`, which is given only whole, packed quads, and for an
    /// output `store(at, gap, n, quad)`.
    pub text: String,
    /// The fields of that struct.
    pub fields: Args,
    /// If given, the points are visited in its memory order.
    pub order: Option<Layout>,
}

/// The outputs of a map that one kernel writes. Those that are reduced are all reduced over `axes`.
struct OutputGroup {
    axes: AxisSet,
    outputs: Vec<KernelOutput>,
}

/// Shares the outputs of a map among as few kernels as their limits allow.
fn group_outputs(map: &Map, arrays: &[Array]) -> Vec<OutputGroup> {
    let mut groups: Vec<OutputGroup> = Vec::new();
    let mut stored = Vec::new();
    for ((&(var, _), fold), array) in map.expr.outputs().iter().zip(&map.folds).zip(arrays) {
        let accumulator = fold.map(|fold| Accumulator::Reduce(fold.reduction));
        let output = KernelOutput { var, array: array.clone(), accumulator };
        let Some(fold) = fold else {
            stored.push(output);
            continue;
        };
        match groups.iter_mut().find(|group| group.axes == fold.axes && group.outputs.len() < MAX_REDUCTIONS) {
            Some(group) => group.outputs.push(output),
            None => groups.push(OutputGroup { axes: fold.axes, outputs: vec![output] }),
        }
    }
    // Stored outputs may overwrite inputs, so they come with the last kernel that reduces, and after it.
    let mut chunks = stored.chunks(MAX_STORED);
    if let Some(last) = groups.last_mut() {
        last.outputs.extend_from_slice(chunks.next().unwrap_or_default());
    }
    groups.extend(chunks.map(|chunk| OutputGroup { axes: AxisSet::default(), outputs: chunk.to_vec() }));
    groups
}

impl Recipe {
    /// Adds a checked map. A stored output may be one of the inputs.
    pub fn map(&mut self, map: &Map, inputs: &[Array], outputs: &[Array]) {
        self.map_with_callback(None, map, inputs, outputs);
    }

    /// As [`Recipe::map`], with any array that has a null pointer and some elements served by `callback`.
    pub fn map_with_callback(&mut self, callback: Option<&Callback>, map: &Map, inputs: &[Array], outputs: &[Array]) {
        let specs: Vec<_> = inputs.iter().map(|input| input.spec.clone()).collect();
        let domain = map.domain(&specs).expect(CHECKED);
        // If the stored outputs take several kernels, one could overwrite an input that the next still reads.
        let mut inputs = inputs.to_vec();
        if map.folds.iter().filter(|fold| fold.is_none()).count() > MAX_STORED {
            for input in inputs.iter_mut().filter(|input| outputs.iter().any(|output| output.ptr == input.ptr)) {
                *input = self.copy_to_scratch(input, input.spec.clone());
            }
        }
        for group in group_outputs(map, outputs) {
            self.map_kernel(callback, &map.expr, &domain, &inputs, &group);
        }
    }

    pub fn arg_reduce(&mut self, op: &ArgReduce, x: &Array, indices: &Array) {
        let expr = Expr::convert(x.dtype, x.dtype);
        let accumulator = Some(Accumulator::Search { largest: op.largest });
        let output = KernelOutput { var: expr.outputs()[0].0, array: indices.clone(), accumulator };
        let group = OutputGroup { axes: AxisSet::from_iter([op.axis]), outputs: vec![output] };
        self.map_kernel(None, &expr, &x.packed(), std::slice::from_ref(x), &group);
    }

    /// Adds the one launch that writes a group of outputs.
    fn map_kernel(
        &mut self,
        callback: Option<&Callback>,
        expr: &Expr,
        domain: &Layout,
        inputs: &[Array],
        group: &OutputGroup,
    ) {
        let outputs = &group.outputs;
        if outputs.iter().all(|output| output.array.numel() == 0) {
            return;
        }
        // A lone element of higher rank is left an array, so that it shares its kernel with longer ones.
        let is_scalar = |input: &Array| input.is_uniform() && (input.rank() == 0 || input.numel() > 1);
        let is_callback = |array: &Array| callback.is_some() && array.ptr == Ptr::NULL && array.numel() > 0;
        let callback_operands = CallbackOperands {
            input: inputs.iter().position(is_callback),
            output: outputs.iter().position(|output| is_callback(&output.array)),
        };
        let code = codegen::generate(expr, &|input| is_scalar(&inputs[input]), outputs, callback_operands);
        let read = code.strided.iter().map(|&input| &inputs[input]).collect();
        let space = iteration_space(domain, read, group, callback.and_then(|callback| callback.order.as_ref()));

        // These are the fields of `Params`, in `params.cuh`, that both kernels have.
        let mut params = space.params().with(if code.can_fail { self.may_fail() } else { ErrorFlag });
        for scalar in code.scalars.iter().map(|&input| inputs[input].ptr).chain([Ptr::NULL]) {
            params.push(Scalar(scalar));
        }
        for &bits in code.constants.iter().chain(&[0]) {
            params.push(bits);
        }
        if let Some(callback) = callback {
            params.push(callback.fields.clone());
        }

        let reductions = outputs.iter().filter(|output| output.accumulator.is_some()).count();
        let launch = new_launch(&space, &code, callback, reductions);
        let launch = match reductions {
            0 => self.finish_map(launch, params, &space, &code),
            _ => self.finish_fold(launch, params, &space, reductions, group.axes.count(domain.shape())),
        };
        self.launch(launch);
    }

    /// Chooses the grid of `map.cu`, and ends its parameters.
    fn finish_map(&self, launch: Launch, params: Args, space: &IterationSpace, code: &GeneratedCode) -> Launch {
        let most_blocks = space.kept.count().div_ceil(THREADS);
        // A block that loops spreads the cost of slow invariants, once there are enough blocks to fill the device.
        let iterations =
            if code.slow_invariants { (most_blocks / self.hardware.multiprocessors).clamp(1, 8) } else { 1 };
        let blocks = most_blocks.div_ceil(iterations).min(1 << 22);
        launch.batchable(params.with(blocks as u32), blocks)
    }

    /// Chooses the blocks and the grid of `fold.cu`, and ends its parameters. Each result has `terms` terms.
    fn finish_fold(
        &mut self,
        launch: Launch,
        params: Args,
        space: &IterationSpace,
        reductions: usize,
        terms: usize,
    ) -> Launch {
        let (kept, reduced) = (space.kept.count(), space.reduced.count());
        let resident_threads = self.hardware.multiprocessors * 1024;

        // A block is `columns` results by `lanes` threads that share the terms of each, about four terms for a thread.
        let lanes_wanted = (reduced / 4).next_power_of_two();
        let lanes = if space.along_reduced {
            // A warp for each row needs no barrier, but only many rows fill the device that way.
            let most_lanes = if kept * 32 >= resident_threads { 32 } else { THREADS };
            reduced.next_power_of_two().min(lanes_wanted.max(8)).min(most_lanes)
        } else {
            // Eight neighbouring quads are a whole cache line.
            let columns_wanted = if kept * 8 >= resident_threads { 32 } else { 8 };
            lanes_wanted.min(THREADS / kept.next_power_of_two().min(columns_wanted))
        };
        let columns_in_a_warp = (32 / lanes).max(1);
        let columns = kept.next_power_of_two().clamp(columns_in_a_warp, THREADS / lanes);
        let (tiles, serial_terms) = (kept.div_ceil(columns), reduced.div_ceil(lanes));

        // The terms are split among several blocks to fill the device, or to keep each thread's sum short.
        let splits_to_fill = (resident_threads / (tiles * columns * lanes)).min(serial_terms / 4);
        let splits_wanted = splits_to_fill.max(serial_terms.div_ceil(MAX_SERIAL_TERMS)).clamp(1, 1 << 16);
        let counters = if splits_wanted > 1 { self.counters(tiles) } else { None };
        let splits = if counters.is_some() { splits_wanted } else { 1 };
        let results = if space.along_reduced { kept } else { 4 * kept };
        let partials = counters.map(|_| self.scratch_bytes(results * splits * reductions * ACCUMULATOR_BYTES));

        let shape = [space.along_reduced.into(), columns, lanes, tiles, splits].map(|size| size as u32);
        let params = params.with(space.nest(&space.reduced)).with(shape).with(terms).with(partials).with(counters);
        launch.block([columns * lanes, 1, 1]).batchable(params, tiles * splits)
    }
}

/// The loops over the inputs that are `read` and the group's outputs, in the memory order of `order` if that is given.
fn iteration_space(domain: &Layout, read: Vec<&Array>, group: &OutputGroup, order: Option<&Layout>) -> IterationSpace {
    // Nothing is read from an empty domain, but the reductions' results are still written, so only their strides
    // matter.
    let is_empty = domain.numel() == 0;
    let shape = if is_empty { group.axes.collapse(domain.shape()) } else { domain.shape().into() };
    let broadcast = |array: &Array| {
        let is_unread = is_empty && array.shape() != &shape[..];
        let layout = if is_unread { Layout::default() } else { array.layout.clone() };
        array.view(layout.expand(&shape).expect(CHECKED), 0)
    };
    let first_output = read.len();
    let written = group.outputs.iter().map(|output| &output.array);
    let arrays: Vec<Array> = read.into_iter().chain(written).map(broadcast).collect();

    // The loops follow the first stored output, so that its stores are coalesced, or else the largest array.
    let leader = match group.outputs.iter().position(|output| output.accumulator.is_none()) {
        Some(stored) if !is_empty => &arrays[first_output + stored],
        _ => arrays.iter().rev().max_by_key(|array| array.span()).expect("there is an output"),
    };
    let order = order.unwrap_or(&leader.layout).clone();
    let mut space = IterationSpace::new(arrays, &order, group.axes);
    if is_empty {
        space.reduced.clear();
    }
    space
}

/// Joins the parts of the kernel's source.
fn new_launch(space: &IterationSpace, code: &GeneratedCode, callback: Option<&Callback>, reductions: usize) -> Launch {
    let name = if reductions == 0 { "map" } else { "fold" };
    let parts = [
        include_str!("scalar.cuh"),
        callback.map_or("", |callback| &callback.text),
        include_str!("params.cuh"),
        if reductions == 0 { "" } else { include_str!("accumulators.cuh") },
        &code.text,
        if reductions == 0 { include_str!("map.cu") } else { include_str!("fold.cu") },
    ];
    let source = space.source(
        &parts.concat(),
        &[
            ("SCALARS", &code.scalars.len()),
            ("CONSTANTS", &code.constants.len()),
            ("FOLDS", &reductions),
            ("HAS_CALLBACK", &u8::from(callback.is_some())),
            ("SLOW_INVARIANTS", &u8::from(code.slow_invariants)),
            ("CAN_FAIL", &u8::from(code.can_fail)),
        ],
    );
    Launch::new(source, name)
}
