//! Recomputation. Inside [`checkpoint`], the ops that run are noted on a tape, and a node that would save one of their
//! results saves its place on the tape. The backward pass replays the tape.
//!
//! The tape holds whatever came from outside, such as weights, old state and random keys. So a replay gives the same
//! bits, draws no numbers and writes no state.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use sintered_ir::op::Op;

use crate::context::Context;
use crate::dispatch::try_apply;
use crate::error::InOp;
use crate::tensor::Identity;
use crate::{Result, Tensor, is_grad_enabled, no_grad, trace};

/// Runs `f` without keeping its intermediate values for the backward pass, which computes them again instead.
///
/// That trades about one more forward pass of `f` for memory, eagerly and inside [`compile`](crate::compile). Results,
/// gradients and state are the same as without it: dropout draws once, and running statistics move once. `f` itself
/// runs only once, so it may borrow anything. A checkpoint inside another is part of the outer one.
///
/// ```
/// # use sintered::prelude::*;
/// let (up, down) = (Linear::new(8, 512), Linear::new(512, 8));
/// let x = Tensor::randn([4, 8]);
/// let y = checkpoint(|| down.forward(&up.forward(&x).gelu()));
/// y.sum().backward();
/// assert!(up.weight().grad().is_some());
/// ```
pub fn checkpoint<R>(f: impl FnOnce() -> R) -> R {
    if is_taping() || !is_grad_enabled() {
        return f();
    }
    Context::with(|context| context.tape.scope(&mut Some(Recorder::default()), f))
}

#[derive(Default)]
pub(crate) struct Recorder {
    tape: Arc<Mutex<Tape>>,
    /// The slot of each result so far, by its address.
    slots: HashMap<usize, (usize, Identity)>,
}

#[inline]
pub(crate) fn is_taping() -> bool {
    Context::with(|context| context.tape.is_set())
}

/// Runs `f` without noting its ops. Its results then count as coming from outside.
pub(crate) fn untaped<R>(f: impl FnOnce() -> R) -> R {
    Context::with(|context| context.tape.lifted(|_| f()))
}

/// Notes an op that has just run, if a checkpoint is open.
#[inline]
pub(crate) fn tape(op: impl FnOnce() -> Op, inputs: &[&Tensor], outputs: &[Tensor]) {
    Context::with(|context| context.tape.with(|recorder| recorder.note(op(), inputs, outputs)));
}

impl Recorder {
    fn note(&mut self, op: Op, inputs: &[&Tensor], outputs: &[Tensor]) {
        let source = |x: &&Tensor| {
            self.slots.get(&x.address()).map_or_else(|| Source::Outside(x.detach()), |&(slot, _)| Source::Slot(slot))
        };
        let mut tape = self.tape.lock();
        let first = tape.slots.len();
        tape.entries.push(Entry {
            op,
            inputs: inputs.iter().map(source).collect(),
            outputs: first..first + outputs.len(),
        });
        tape.slots.resize(first + outputs.len(), Slot::default());
        self.slots.extend(outputs.iter().zip(first..).map(|(y, slot)| (y.address(), (slot, y.identity()))));
    }
}

enum Source {
    Outside(Tensor),
    Slot(usize),
}

struct Entry {
    op: Op,
    inputs: Vec<Source>,
    outputs: std::ops::Range<usize>,
}

#[derive(Clone, Default)]
struct Slot {
    /// How many nodes saved it, and how many of those have yet to fetch it since the last replay.
    savers: usize,
    waiting: usize,
    value: Option<Tensor>,
}

#[derive(Default)]
pub(super) struct Tape {
    entries: Vec<Entry>,
    slots: Vec<Slot>,
}

/// A tensor that a node saved.
#[derive(Clone)]
pub(super) enum Kept {
    Held(Tensor),
    Taped(Arc<Mutex<Tape>>, usize),
}

impl Kept {
    pub fn new(x: &Tensor) -> Self {
        let taped = |Recorder { tape, slots }: &mut Recorder| {
            let &(slot, _) = slots.get(&x.address())?;
            tape.lock().slots[slot].savers += 1;
            Some(Self::Taped(tape.clone(), slot))
        };
        Context::with(|context| context.tape.with(taped)).flatten().unwrap_or_else(|| Self::Held(x.detach()))
    }

    pub fn fetch(self) -> Result<Tensor> {
        let (tape, slot) = match self {
            Self::Held(x) => return Ok(x),
            Self::Taped(tape, slot) => (tape, slot),
        };
        let mut tape = tape.lock();
        if tape.slots[slot].value.is_none() {
            untaped(|| no_grad(|| tape.replay()))?;
        }
        let slot = &mut tape.slots[slot];
        slot.waiting -= 1;
        Ok(if slot.waiting == 0 { slot.value.take() } else { slot.value.clone() }
            .expect("a replay fills every saved slot"))
    }
}

impl Tape {
    /// Computes every saved slot, and holds each other one only until its last use.
    fn replay(&mut self) -> Result<()> {
        let mut readers: Vec<usize> = self.slots.iter().map(|slot| slot.savers).collect();
        let mut needed = Vec::new();
        for entry in self.entries.iter().rev() {
            if readers[entry.outputs.clone()].iter().any(|&count| count > 0) {
                entry.slots_read().for_each(|slot| readers[slot] += 1);
                needed.push(entry);
            }
        }

        let (barrier, mut values) = (trace::next_id(), vec![None; self.slots.len()]);
        for entry in needed.into_iter().rev() {
            let fetch = |source: &Source| match source {
                Source::Outside(x) => trace::barrier(x, barrier).in_op("checkpoint"),
                Source::Slot(slot) => {
                    Ok(Option::<Tensor>::clone(&values[*slot]).expect("a slot is held until its last use"))
                }
            };
            let inputs: Vec<Tensor> = entry.inputs.iter().map(fetch).collect::<Result<_>>()?;
            let outputs = try_apply("checkpoint", entry.op.clone(), &inputs.iter().collect::<Vec<_>>())?;
            entry
                .outputs
                .clone()
                .zip(outputs)
                .filter(|&(slot, _)| readers[slot] > 0)
                .for_each(|(slot, y)| values[slot] = Some(y));
            for slot in entry.slots_read() {
                readers[slot] -= 1;
                values[slot].take_if(|_| readers[slot] == 0);
            }
        }
        for (slot, value) in self.slots.iter_mut().zip(values) {
            (slot.waiting, slot.value) = (slot.savers, value);
        }
        Ok(())
    }
}

impl Entry {
    fn slots_read(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().filter_map(|source| if let Source::Slot(slot) = source { Some(*slot) } else { None })
    }
}
