//! Runs a plan on each tile of a batch. The tiles of a slot stay on one thread, with an arena in that core's cache.

use std::ops::Range;

use parking_lot::Mutex;
use sintered_ir::backend::NoKernel;
use sintered_ir::graph::Destination;
use sintered_ir::op::Tiled;
use sintered_ir::{DType, Fault, Invalid, Spec};
use smallvec::SmallVec;

use crate::executable::Steps;
use crate::kernel::{Inputs, Kernel, Outputs, Selection};
use crate::pool::{self, Disjoint};
use crate::scratch::{Local, Workspace};
use crate::simd::{Isa, MAX_LANES};

/// A larger arena comes from the buffer cache, since a thread keeps its own scratch memory for good.
const LOCAL_ARENA: usize = 8 << 20;

/// What a tile writes of one output.
enum Part {
    /// So many bytes of its own.
    Own(usize),
    /// These floats of its slot's running sums.
    Sum(Range<usize>),
}

/// The running sums of slots that have ended, in a binary tree whose root is 1 and whose leaves are the slots.
///
/// Two siblings are added as soon as both exist. So the order of the additions is fixed, but only a few copies are
/// alive for each thread, and they are still in cache when they are added and reused.
struct Sums(Mutex<SmallVec<[Option<Workspace>; 32]>>);

impl Sums {
    /// The root's own sum is left to [`Sums::total`], which has every thread for it.
    fn give(&self, mut node: usize, mut own: Workspace) {
        loop {
            let mut waiting = self.0.lock();
            let Some(mut sibling) = waiting[node ^ 1].take_if(|_| node > 3) else { return waiting[node] = Some(own) };
            drop(waiting);
            own.slice::<f32>().iter_mut().zip(sibling.slice::<f32>()).for_each(|(sum, term)| *sum += *term);
            node /= 2;
        }
    }

    fn total(&self, floats: Range<usize>, result: &mut [f32]) {
        const CHUNK: usize = 1 << 15;
        let mut waiting = self.0.lock();
        let terms: SmallVec<[&[f32]; 2]> =
            waiting.iter_mut().flatten().map(|sums| &sums.slice()[floats.clone()]).collect();
        pool::for_each_chunk(result, CHUNK, |chunk, result| {
            result.copy_from_slice(&terms[0][chunk * CHUNK..][..result.len()]);
            for term in &terms[1..] {
                result.iter_mut().zip(&term[chunk * CHUNK..]).for_each(|(sum, term)| *sum += term);
            }
        });
    }
}

struct Tiles {
    body: Steps,
    last: Option<Steps>,
    count: usize,
    slots: usize,
    /// In bytes.
    advances: Vec<usize>,
    parts: Vec<Part>,
    /// The floats in all running sums.
    summed: usize,
}

pub(crate) fn select<'a>(isa: Isa, op: &'a Tiled, inputs: &'a [Spec]) -> Selection<'a> {
    let mut sums = op.body.graph.outputs.iter().filter(|output| output.destination != Destination::Fresh);
    NoKernel::unless(sums.all(|sum| sum.operand.spec.dtype == DType::F32), "sums over tiles must be f32")?;
    Ok(Box::new(move || prepare(isa, op, inputs)))
}

fn prepare(isa: Isa, op: &Tiled, inputs: &[Spec]) -> Result<Box<dyn Kernel>, Invalid> {
    let (mut parts, mut summed) = (Vec::new(), 0);
    for output in &op.body.graph.outputs {
        let spec = &output.operand.spec;
        parts.push(match output.destination {
            Destination::Fresh => Part::Own(spec.bytes()),
            _ => {
                let start = summed;
                summed += spec.span().next_multiple_of(MAX_LANES);
                Part::Sum(start..start + spec.span())
            }
        });
    }
    Ok(Box::new(Tiles {
        body: Steps::new(isa, &op.body)?,
        last: op.last.as_ref().map(|last| Steps::new(isa, last)).transpose()?,
        count: op.tiles,
        slots: op.slots,
        advances: op.advances.iter().zip(inputs).map(|(advance, input)| advance * input.dtype.size()).collect(),
        parts,
        summed,
    }))
}

impl Tiles {
    /// Runs the tiles of a slot in order, up to the first that fails, and gives their running sums.
    ///
    /// # Safety
    /// No other call may have the same slot and outputs, which are given with their lengths.
    unsafe fn run_slot(
        &self,
        slot: usize,
        inputs: Inputs<'_>,
        outputs: &[(usize, Disjoint<u8>)],
    ) -> Result<Option<Workspace>, Fault> {
        let mut sums = (self.summed > 0).then(|| Workspace::new::<f32>(self.summed)).transpose()?;
        let running = sums.as_mut().map_or(&mut [][..], Workspace::slice::<f32>);
        running.fill(0.0);
        let running = Disjoint::new(running);
        let bytes = self.last.iter().map(Steps::arena_bytes).fold(self.body.arena_bytes(), usize::max);
        let (mut local, mut shared) = (None, None);
        let arena = if bytes <= LOCAL_ARENA {
            local.insert(Local::new::<u8>(bytes)).slice(bytes)
        } else {
            shared.insert(Workspace::new::<u8>(bytes)?).slice()
        };
        let [first, end] = [slot, slot + 1].map(|slot| slot * self.count / self.slots);
        (first..end).try_for_each(|tile| {
            let inputs =
                self.advances.iter().enumerate().map(|(index, advance)| &inputs.get::<u8>(index)[tile * advance..]);
            // SAFETY: each tile has its own part of an output, each sum its own floats, and a slot's tiles run in turn.
            let outputs = outputs.iter().zip(&self.parts).map(|((total, all), part)| unsafe {
                match part {
                    Part::Own(len) => all.slice(tile * len..(tile * len + len).min(*total)),
                    Part::Sum(floats) => bytemuck::cast_slice_mut(running.slice(floats.clone())),
                }
            });
            let body = self.last.as_ref().filter(|_| tile + 1 == self.count).unwrap_or(&self.body);
            body.run(inputs, outputs, arena, None).map_err(|(_, fault)| fault)
        })?;
        Ok(sums)
    }
}

impl Kernel for Tiles {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let shared: SmallVec<[_; 32]> = outputs.0.iter_mut().map(|all| (all.len(), Disjoint::new(all))).collect();
        let nodes = if self.summed > 0 { 2 * self.slots } else { 0 };
        let sums = Sums(Mutex::new(std::iter::repeat_with(|| None).take(nodes).collect()));
        let first_failure = Mutex::new(None);
        // SAFETY: the pool runs each slot once.
        pool::run(self.slots, |slot| match unsafe { self.run_slot(slot, inputs, &shared) } {
            Ok(None) => {}
            Ok(Some(own)) => sums.give(self.slots + slot, own),
            Err(fault) => {
                let mut first = first_failure.lock();
                if first.as_ref().is_none_or(|&(earlier, _)| slot < earlier) {
                    *first = Some((slot, fault));
                }
            }
        });
        drop(shared);
        first_failure.into_inner().map_or(Ok(()), |(_, fault)| Err(fault))?;
        for (output, part) in self.parts.iter().enumerate() {
            if let Part::Sum(floats) = part {
                sums.total(floats.clone(), outputs.take(output));
            }
        }
        Ok(())
    }
}
