//! One call of a plan: lock its state, gather its buffers, run, and commit.
//!
//! State is overwritten in place only if nobody else holds it, and the plan does that after all that can fail. Anything
//! else is written to new memory, which takes the old value's place only on success.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use sintered_ir::{DType, Spec};

use super::Entry;
use super::build::Source;
use super::guards::{Form, Mismatch};
use super::program::send_home;
use super::traced::{Effect, StateUse};
use crate::container::Flat;
use crate::context::Context;
use crate::custom_op::{Application, RunningPlan};
use crate::error::InOp;
use crate::state::Held;
use crate::{Device, Generator, Result, Tensor};

/// The lists that a call fills. A thread reuses them, so that a warm call allocates only its results.
#[derive(Default)]
pub(super) struct Frame {
    /// The function's argument. After its tensors come the loss scaler's gate, if there is one, and then the captured
    /// values that the plan takes anew on each call.
    pub arguments: Flat,
    /// The users' ops of this call's own trace, if it has one.
    pub custom_ops: Vec<Application>,
    pub results: Flat,
    pub candidates: Vec<Arc<Entry>>,
    /// Whether the caller wants to know at once if a GPU's kernels fail.
    pub waits: bool,
    /// Each state, and the new memory that it is written to, if any.
    states: Vec<(Held, Option<Tensor>)>,
    inputs: Vec<Option<Tensor>>,
    /// Each stream's generator and the first block that this call took.
    drawn: Vec<(Generator, u64)>,
    /// Unlike the rest, these are kept from call to call.
    keys: Vec<Tensor>,
}

thread_local! {
    static SPARE: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

/// Empties the frame and gives it back when dropped. That releases any locks, also after a panic.
pub(super) struct Borrowed(Option<Frame>);

impl Deref for Borrowed {
    type Target = Frame;

    fn deref(&self) -> &Frame {
        self.0.as_ref().expect("the frame is held until the drop")
    }
}

impl DerefMut for Borrowed {
    fn deref_mut(&mut self) -> &mut Frame {
        self.0.as_mut().expect("the frame is held until the drop")
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.inputs.clear();
        self.states.clear();
        self.drawn.clear();
        self.custom_ops.clear();
        self.arguments.clear();
        self.results.clear();
        SPARE.with_borrow_mut(|spare| spare.extend(self.0.take()));
    }
}

impl Frame {
    pub fn borrow() -> Borrowed {
        Borrowed(Some(SPARE.with_borrow_mut(Vec::pop).unwrap_or_default()))
    }

    /// Locks the entry's state and checks its guards. If they fail, nothing stays locked.
    pub fn lock(&mut self, entry: &Entry) -> Result<(), Mismatch> {
        for state in &entry.states {
            let held = state.cell.hold(state.effect != Effect::None);
            match (&state.expects, held.value()) {
                (None, _) | (Some(None), None) => {}
                (Some(Some(form)), Some(value)) if form.fits(value) => {}
                (Some(expected), found) => {
                    self.states.clear();
                    return Err(Mismatch::State(expected.clone(), found.map(Form::of)));
                }
            }
            self.states.push((held, None));
        }
        Ok(())
    }

    pub fn unlock(&mut self) {
        self.states.clear();
    }

    /// Runs a locked entry, and leaves its results in the frame.
    pub fn run(&mut self, entry: &Entry) -> Result<()> {
        let mut running = (!entry.custom_ops.is_empty()).then(|| RunningPlan {
            locked: entry.state_ids.clone(),
            replaced: entry
                .custom_ops
                .iter()
                .zip(self.custom_ops.drain(..))
                .map(|(old, new)| [old.clone(), new])
                .collect(),
        });
        let mut run = || self.draw(entry).and_then(|()| self.execute(entry));
        let outcome = match running {
            Some(_) => Context::with(|context| context.running_plan.scope(&mut running, run)),
            None => run(),
        };
        if let Err(error) = &outcome {
            entry.program.abandon(error);
            let taken = self.drawn.iter().zip(&entry.streams);
            taken.rev().for_each(|((generator, first), &(_, blocks))| generator.give_back(*first, blocks));
        }
        self.inputs.clear();
        self.states.clear();
        outcome
    }

    /// Reserves each stream's blocks, and writes its key.
    fn draw(&mut self, entry: &Entry) -> Result<()> {
        for (stream, (generator, blocks)) in entry.streams.iter().enumerate() {
            if self.keys.get_mut(stream).is_none_or(|key| key.memory_mut().is_none()) {
                self.keys.truncate(stream);
                self.keys.push(
                    Tensor::allocate(Spec::contiguous(DType::I64, &[2]).in_op("compile")?, Device::cpu())
                        .in_op("compile")?,
                );
            }
            let generator = generator.clone().unwrap_or_else(Generator::current);
            let key = generator.reserve(*blocks);
            self.drawn.push((generator, key[1]));
            let memory = self.keys[stream].memory_mut().and_then(|key| key.host_mut()).expect("the key is ours alone");
            memory[..size_of_val(&key)].copy_from_slice(bytemuck::cast_slice(&key));
        }
        Ok(())
    }

    fn fetch(&self, source: &Source) -> Option<Tensor> {
        match source {
            Source::Argument(index) => Some(self.arguments.tensors[*index].detach()),
            Source::State(state) => self.states[*state].0.value().cloned(),
            Source::Constant(x) => Some(x.clone()),
            Source::Key(stream) => Some(self.keys[*stream].clone()),
        }
    }

    fn execute(&mut self, entry: &Entry) -> Result<()> {
        let program = &entry.program;
        self.arguments.tensors.iter().try_for_each(|x| x.memory().map(drop)).in_op("compile")?;
        for source in &entry.sources {
            self.inputs.push(source.as_ref().and_then(|source| self.fetch(source)));
        }
        program.prelude.append_results(&mut self.inputs, |input| match entry.sources[input] {
            Some(Source::State(state)) => entry.states[state].cell.version(),
            _ => 0,
        })?;
        // Holding these now is what keeps the plan from overwriting an old value that the backward pass needs.
        let held_for_backward =
            entry.derivative.as_ref().map(|derivative| derivative.hold(|source| self.fetch(source)));

        let mut stored = 0;
        for ((held, new), state) in self.states.iter_mut().zip(&entry.states) {
            match &state.effect {
                Effect::None | Effect::Clears => continue,
                Effect::Updates => {
                    let value = held.value_mut().expect("the guard found a value");
                    if value.memory_mut().is_none() {
                        *value = value.try_duplicate()?;
                    }
                }
                Effect::Stores(form) => {
                    if !held.value_mut().is_some_and(|old| form.fits(old) && old.memory_mut().is_some()) {
                        *new = Some(Tensor::allocate(form.0.clone(), form.1).in_op("compile")?);
                    }
                }
            }
            stored += 1;
        }
        program.allocate(stored, &mut self.results.tensors)?;

        let written = self
            .states
            .iter_mut()
            .zip(&entry.states)
            .filter(|(_, state)| matches!(state.effect, Effect::Updates | Effect::Stores(_)));
        let written = written.filter_map(|((held, new), _)| new.as_mut().or_else(|| held.value_mut()));
        program.run(&self.inputs, written.chain(&mut self.results.tensors))?;
        // A GPU stops its own writes after a failure, but not what the host goes on to do with state or gradients.
        let is_replaced = |((held, new), state): (&(Held, Option<Tensor>), &StateUse)| {
            new.is_some() || (state.effect == Effect::Clears && held.value().is_some())
        };
        if !program.device.is_cpu()
            && (self.waits || entry.derivative.is_some() || self.states.iter().zip(&entry.states).any(is_replaced))
        {
            program.wait()?;
        }
        send_home(&mut self.results.tensors, &entry.results)?;

        for ((held, new), state) in self.states.iter_mut().zip(&entry.states) {
            if new.is_some() || state.effect == Effect::Clears {
                held.set(new.take());
            }
        }
        let saved = self.results.tensors.drain(entry.results.len()..);
        let call =
            entry.derivative.as_ref().zip(held_for_backward).map(|(derivative, held)| derivative.call(held, saved));
        entry.links.attach(&self.arguments.tensors, &mut self.results.tensors, call);
        self.results.words.extend(&entry.words);
        Ok(())
    }
}
