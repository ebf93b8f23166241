//! Activation checkpointing, from Chen et al., "Training Deep Nets with Sublinear Memory Cost" (2016).
//!
//! Inside [`checkpoint`], each op is recorded on a *tape*, and each of its results gets a numbered *slot* there. An
//! autograd node that would save such a result saves only its slot. When the backward pass first needs one, the tape is
//! replayed.
//!
//! The tape holds the tensors that came from outside, such as weights, the old values of buffers and random keys. So a
//! replay gives the same bits, draws no new random numbers and updates no state.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use sintered_ir::op::Op;

use crate::context::ThreadContext;
use crate::dispatch::try_apply;
use crate::error::InOp;
use crate::tensor::WeakTensor;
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
    ThreadContext::with(|context| context.tape.scope(&mut Some(TapeRecorder::default()), f))
}

/// The tape of the open checkpoint.
#[derive(Default)]
pub(crate) struct TapeRecorder {
    tape: Arc<Mutex<Tape>>,
    /// The slot of each result so far, by the tensor's address. The weak handle keeps that address from being reused.
    slots: HashMap<usize, (usize, WeakTensor)>,
}

#[inline]
pub(crate) fn is_taping() -> bool {
    ThreadContext::with(|context| context.tape.is_set())
}

/// Runs `f` without recording its ops on the tape. Its results then count as coming from outside the checkpoint.
pub(crate) fn untaped<R>(f: impl FnOnce() -> R) -> R {
    ThreadContext::with(|context| context.tape.unset_during(|_| f()))
}

/// Records an op that has just run, if a checkpoint is open.
#[inline]
pub(crate) fn tape(op: impl FnOnce() -> Op, inputs: &[&Tensor], outputs: &[Tensor]) {
    ThreadContext::with(|context| context.tape.with(|recorder| recorder.note(op(), inputs, outputs)));
}

impl TapeRecorder {
    fn note(&mut self, op: Op, inputs: &[&Tensor], outputs: &[Tensor]) {
        let source = |x: &&Tensor| {
            self.slots
                .get(&x.address())
                .map_or_else(|| TapeInput::Outside(x.detach()), |&(slot, _)| TapeInput::Slot(slot))
        };
        let mut tape = self.tape.lock();
        let first = tape.slots.len();
        tape.ops.push(TapeOp {
            op,
            inputs: inputs.iter().map(source).collect(),
            outputs: first..first + outputs.len(),
        });
        tape.slots.resize(first + outputs.len(), TapeSlot::default());
        self.slots.extend(outputs.iter().zip(first..).map(|(y, slot)| (y.address(), (slot, y.downgrade()))));
    }
}

enum TapeInput {
    Outside(Tensor),
    Slot(usize),
}

struct TapeOp {
    op: Op,
    inputs: Vec<TapeInput>,
    outputs: std::ops::Range<usize>,
}

#[derive(Clone, Default)]
struct TapeSlot {
    /// How many autograd nodes saved it.
    savers: usize,
    /// How many of those have not fetched it since the last replay. The value is dropped when this reaches 0.
    waiting: usize,
    value: Option<Tensor>,
}

#[derive(Default)]
pub(super) struct Tape {
    ops: Vec<TapeOp>,
    slots: Vec<TapeSlot>,
}

/// A tensor that a node saved for the backward pass.
#[derive(Clone)]
pub(super) enum SavedTensor {
    Stored(Tensor),
    /// A slot of a checkpoint's tape.
    Recomputed(Arc<Mutex<Tape>>, usize),
}

impl SavedTensor {
    pub fn new(x: &Tensor) -> Self {
        let taped = |TapeRecorder { tape, slots }: &mut TapeRecorder| {
            let &(slot, _) = slots.get(&x.address())?;
            tape.lock().slots[slot].savers += 1;
            Some(Self::Recomputed(tape.clone(), slot))
        };
        ThreadContext::with(|context| context.tape.with(taped)).flatten().unwrap_or_else(|| Self::Stored(x.detach()))
    }

    pub fn fetch(self) -> Result<Tensor> {
        let (tape, slot) = match self {
            Self::Stored(x) => return Ok(x),
            Self::Recomputed(tape, slot) => (tape, slot),
        };
        let mut tape = tape.lock();
        if tape.slots[slot].value.is_none() {
            untaped(|| no_grad(|| tape.replay()))?;
        }
        let slot = &mut tape.slots[slot];
        slot.waiting -= 1;
        let value = if slot.waiting == 0 { slot.value.take() } else { slot.value.clone() };
        Ok(value.expect("a replay fills every saved slot"))
    }
}

impl Tape {
    /// Recomputes every slot that a node saved. Any other slot is held only until its last use.
    fn replay(&mut self) -> Result<()> {
        // Walking backwards finds the ops that lead to a saved slot, and counts the reads of each slot.
        let mut readers: Vec<usize> = self.slots.iter().map(|slot| slot.savers).collect();
        let mut needed = Vec::new();
        for taped in self.ops.iter().rev() {
            if readers[taped.outputs.clone()].iter().any(|&count| count > 0) {
                taped.slots_read().for_each(|slot| readers[slot] += 1);
                needed.push(taped);
            }
        }

        // In a trace, the barrier keeps the compiler from merging these ops with the identical ones of the forward
        // pass.
        let (barrier, mut values) = (trace::next_id(), vec![None; self.slots.len()]);
        for taped in needed.into_iter().rev() {
            let fetch = |source: &TapeInput| match source {
                TapeInput::Outside(x) => trace::barrier(x, barrier).in_op("checkpoint"),
                TapeInput::Slot(slot) => {
                    Ok(Option::<Tensor>::clone(&values[*slot]).expect("a slot is held until its last use"))
                }
            };
            let inputs: Vec<Tensor> = taped.inputs.iter().map(fetch).collect::<Result<_>>()?;
            let outputs = try_apply("checkpoint", taped.op.clone(), &inputs.iter().collect::<Vec<_>>())?;
            for (slot, y) in taped.outputs.clone().zip(outputs) {
                if readers[slot] > 0 {
                    values[slot] = Some(y);
                }
            }
            for slot in taped.slots_read() {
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

impl TapeOp {
    fn slots_read(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().filter_map(|source| if let TapeInput::Slot(slot) = source { Some(*slot) } else { None })
    }
}
