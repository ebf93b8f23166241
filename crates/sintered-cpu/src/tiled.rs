//! The kernel of the [`Tiled`] op, which runs a plan on each tile of a batch.
//!
//! The tiles are divided into tasks, and the pool's threads share the tasks. One thread runs the tiles of a task in
//! turn and reuses one arena for them, which therefore stays in that core's cache. Each task has its own copy of the
//! accumulators. The copies are added in an order that depends only on their number, so threads never change a result.

use std::ops::Range;

use parking_lot::Mutex;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::Tiled;
use sintered_ir::{DType, Fault, Invalid, Spec};
use smallvec::SmallVec;

use crate::executable::LoadedPlan;
use crate::kernel::{Inputs, Kernel, Outputs, Selection};
use crate::pool::{self, Disjoint};
use crate::scratch::{ThreadScratch, Workspace};
use crate::simd::{Isa, MAX_LANES};

/// A larger arena comes from the buffer cache, since a thread keeps its own scratch memory for good.
const MAX_LOCAL_ARENA_BYTES: usize = 8 << 20;

struct TiledLoop {
    body: LoadedPlan,
    /// The body for the last tile, if that is shorter.
    last: Option<LoadedPlan>,
    tiles: usize,
    tasks: usize,
    /// For each input, the bytes from one tile's part of it to the next one's.
    input_strides: Vec<usize>,
    outputs: Vec<TileOutput>,
    /// The floats in one copy of all the accumulators, which share a buffer.
    accumulator_len: usize,
}

/// Where a tile writes one output of the body.
enum TileOutput {
    /// In its own part of the op's output. Every part but the last has this many bytes.
    OwnPart { bytes: usize },
    /// In these floats of its task's accumulators.
    Accumulator { floats: Range<usize> },
}

/// An output of the op, of which tasks write separate parts at the same time.
struct SharedOutput<'a> {
    bytes: Disjoint<'a, u8>,
    len: usize,
}

pub(crate) fn select<'a>(isa: Isa, op: &'a Tiled, inputs: &'a [Spec]) -> Selection<'a> {
    for output in &op.body.graph.outputs {
        let is_accumulator = output.destination.is_state();
        NoKernel::unless(!is_accumulator || output.operand.spec.dtype == DType::F32, "sums over tiles must be f32")?;
    }
    Ok(Box::new(move || prepare(isa, op, inputs)))
}

fn prepare(isa: Isa, op: &Tiled, inputs: &[Spec]) -> Result<Box<dyn Kernel>, Invalid> {
    let (mut outputs, mut accumulator_len) = (Vec::new(), 0);
    for output in &op.body.graph.outputs {
        let (spec, is_accumulator) = (&output.operand.spec, output.destination.is_state());
        if is_accumulator {
            outputs.push(TileOutput::Accumulator { floats: accumulator_len..accumulator_len + spec.span() });
            accumulator_len += spec.span().next_multiple_of(MAX_LANES);
        } else {
            outputs.push(TileOutput::OwnPart { bytes: spec.bytes() });
        }
    }
    Ok(Box::new(TiledLoop {
        body: LoadedPlan::new(isa, &op.body)?,
        last: op.last.as_ref().map(|last| LoadedPlan::new(isa, last)).transpose()?,
        tiles: op.tiles,
        tasks: op.tasks,
        input_strides: op.input_strides.iter().zip(inputs).map(|(stride, input)| stride * input.dtype.size()).collect(),
        outputs,
        accumulator_len,
    }))
}

impl Kernel for TiledLoop {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let shared: SmallVec<[SharedOutput<'_>; 32]> =
            outputs.0.iter_mut().map(|all| SharedOutput { len: all.len(), bytes: Disjoint::new(all) }).collect();
        let sums = SumTree::new(if self.accumulator_len > 0 { self.tasks } else { 0 });
        // The fault of the earliest task is reported, whichever thread fails first.
        let first_fault: Mutex<Option<(usize, Fault)>> = Mutex::new(None);
        // SAFETY: the pool runs each task once.
        pool::run(self.tasks, |task| match unsafe { self.run_task(task, inputs, &shared) } {
            Ok(None) => {}
            Ok(Some(accumulators)) => sums.add(task, accumulators),
            Err(fault) => {
                let mut first = first_fault.lock();
                if first.as_ref().is_none_or(|&(earlier, _)| task < earlier) {
                    *first = Some((task, fault));
                }
            }
        });
        drop(shared);
        if let Some((_, fault)) = first_fault.into_inner() {
            return Err(fault);
        }
        for (index, output) in self.outputs.iter().enumerate() {
            if let TileOutput::Accumulator { floats } = output {
                sums.write_total(floats.clone(), outputs.take(index));
            }
        }
        Ok(())
    }
}

impl TiledLoop {
    /// Runs the tiles of a task in order, up to the first that fails, and gives the task's accumulators if there are
    /// any.
    ///
    /// # Safety
    /// No other call may have the same task and outputs.
    unsafe fn run_task(
        &self,
        task: usize,
        inputs: Inputs<'_>,
        outputs: &[SharedOutput<'_>],
    ) -> Result<Option<Workspace>, Fault> {
        let mut accumulators = match self.accumulator_len {
            0 => None,
            len => Some(Workspace::new::<f32>(len)?),
        };
        let sums = accumulators.as_mut().map_or(&mut [][..], Workspace::slice::<f32>);
        sums.fill(0.0);
        let sums = Disjoint::new(sums);

        let arena_bytes = self.body.arena_bytes().max(self.last.as_ref().map_or(0, LoadedPlan::arena_bytes));
        let (mut local_arena, mut cached_arena) = (None, None);
        let arena = if arena_bytes <= MAX_LOCAL_ARENA_BYTES {
            local_arena.insert(ThreadScratch::new::<u8>(arena_bytes)).slice(arena_bytes)
        } else {
            cached_arena.insert(Workspace::new::<u8>(arena_bytes)?).slice()
        };

        let first_tile = |task: usize| task * self.tiles / self.tasks;
        for tile in first_tile(task)..first_tile(task + 1) {
            let tile_inputs =
                self.input_strides.iter().enumerate().map(|(index, stride)| &inputs.get::<u8>(index)[tile * stride..]);
            // SAFETY: each tile has its own part of an output, and each accumulator has its own floats. The tiles that
            // share this task's accumulators run one after another.
            let tile_outputs = self.outputs.iter().zip(outputs).map(|(output, whole)| unsafe {
                match output {
                    TileOutput::OwnPart { bytes } => whole.bytes.slice(tile * bytes..whole.len.min((tile + 1) * bytes)),
                    TileOutput::Accumulator { floats } => bytemuck::cast_slice_mut(sums.slice(floats.clone())),
                }
            });
            let body = match &self.last {
                Some(last) if tile + 1 == self.tiles => last,
                _ => &self.body,
            };
            body.run(tile_inputs, tile_outputs, arena, None).map_err(|(_, fault)| fault)?;
        }
        Ok(accumulators)
    }
}

/// Adds up the accumulators of the tasks by pairwise summation, along a fixed binary tree.
///
/// Two siblings are added as soon as both exist, by the thread that finishes second. So the order of the additions is
/// fixed, but only a few copies are alive for each thread, and they are still in cache when they are added and reused.
struct SumTree {
    /// The sums that wait for their siblings, numbered as in a binary heap: the root is 1, the children of `n` are `2n`
    /// and `2n + 1`, and the tasks are the second half.
    waiting: Mutex<SmallVec<[Option<Workspace>; 32]>>,
    tasks: usize,
}

impl SumTree {
    fn new(tasks: usize) -> Self {
        Self { waiting: Mutex::new(std::iter::repeat_with(|| None).take(2 * tasks).collect()), tasks }
    }

    /// Hands in the accumulators of a task that has finished.
    fn add(&self, task: usize, mut sum: Workspace) {
        let mut node = self.tasks + task;
        loop {
            let mut waiting = self.waiting.lock();
            // The last addition, of the root's children, is left to `write_total`, which has every thread for it.
            let is_below_last_addition = node > 3;
            let sibling = if is_below_last_addition { waiting[node ^ 1].take() } else { None };
            let Some(mut sibling) = sibling else {
                waiting[node] = Some(sum);
                return;
            };
            drop(waiting);
            add_to(sum.slice(), sibling.slice());
            node /= 2;
        }
    }

    /// Writes the total of one accumulator, once every task has been added.
    fn write_total(&self, floats: Range<usize>, total: &mut [f32]) {
        const CHUNK_LEN: usize = 1 << 15;
        let mut waiting = self.waiting.lock();
        let terms: SmallVec<[&[f32]; 2]> =
            waiting.iter_mut().flatten().map(|sum| &sum.slice()[floats.clone()]).collect();
        pool::for_each_chunk(total, CHUNK_LEN, |chunk, total| {
            let start = chunk * CHUNK_LEN;
            total.copy_from_slice(&terms[0][start..start + total.len()]);
            for term in &terms[1..] {
                add_to(total, &term[start..]);
            }
        });
    }
}

fn add_to(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}
