//! How a trace records the state that its function uses: cells, flags and random generators.

use std::sync::Arc;

use sintered_ir::{DType, Spec};

use super::{Trace, TraceInput};
use crate::state::{GuardedFlag, StateCell};
use crate::tensor::TensorMeta;
use crate::{Device, Generator, Tensor};

/// The trace's own copy of a cell.
#[derive(Clone)]
pub(crate) struct TracedCell {
    pub cell: Arc<StateCell>,
    pub precondition: Precondition,
    /// What the cell holds at this point of the trace.
    pub current: Option<Tensor>,
    pub written: bool,
}

/// What a cell must hold at the start of a call for the trace to be valid.
#[derive(Clone, PartialEq, Hash)]
pub(crate) enum Precondition {
    /// Anything, since the function overwrites the cell before it reads it.
    Anything,
    /// No value, as for a gradient that has been cleared.
    Empty,
    /// A tensor like this.
    Holds(TensorMeta),
}

impl Precondition {
    /// The precondition that results from reading `value` from a cell.
    pub fn of(value: Option<&Tensor>) -> Self {
        value.map_or(Self::Empty, |value| Self::Holds(TensorMeta::of(value)))
    }

    pub fn is_met_by(&self, value: Option<&Tensor>) -> bool {
        match self {
            Self::Anything => true,
            Self::Empty => value.is_none(),
            Self::Holds(meta) => value.is_some_and(|value| meta.matches(value)),
        }
    }
}

/// The random numbers that each call takes from one generator.
pub(crate) struct RandomUse {
    /// `None` stands for whichever generator the caller is using.
    pub generator: Option<Generator>,
    /// How far each call advances the generator's counter.
    pub blocks: u64,
    /// A placeholder for the seed, and the counter at the start of the call.
    pub(super) key: Tensor,
}

impl Trace {
    /// Counts an access to `cell`, and returns the trace's copy of it if it has been read or written before.
    pub fn seen_cell(&mut self, cell: &StateCell) -> Option<&TracedCell> {
        self.state_accesses += 1;
        self.cells.get(&cell.id())
    }

    /// Records the first read of a cell that really holds `stored`, and returns what the function is to see.
    ///
    /// An external cell becomes an input of the graph. A cell that was made inside the trace is just a local variable.
    pub fn first_read(&mut self, cell: &Arc<StateCell>, stored: Option<Tensor>) -> Option<Tensor> {
        let precondition = Precondition::of(stored.as_ref());
        let current = match stored {
            Some(value) if self.is_external(cell.id()) => {
                self.found_placeholder |= value.symbol().is_some();
                Some(self.input(TraceInput::State(cell.id()), value.spec(), value.device()))
            }
            local_or_empty => local_or_empty,
        };
        let traced = TracedCell { cell: cell.clone(), precondition, current: current.clone(), written: false };
        self.cells.insert(cell.id(), traced);
        current
    }

    pub fn write(&mut self, cell: &Arc<StateCell>, value: Option<Tensor>) {
        self.state_accesses += 1;
        let unread =
            || TracedCell { cell: cell.clone(), precondition: Precondition::Anything, current: None, written: true };
        let traced = self.cells.entry(cell.id()).or_insert_with(unread);
        traced.current = value;
        traced.written = true;
    }

    /// Records that the function read `value` from `flag`.
    pub fn depends_on(&mut self, flag: &GuardedFlag, value: bool) {
        // A flag is often read several times in a row. Any other duplicate is harmless.
        if self.flags.last().is_none_or(|(last, _)| last.address() != flag.address()) {
            self.flags.push((flag.clone(), value));
        }
    }

    /// Makes each call take `blocks` more blocks of `generator`. It returns the placeholder for the generator's key,
    /// and how many blocks the call has taken before these.
    ///
    /// It returns `None` for a generator that the function made itself, since that starts afresh on every call.
    pub fn reserve(&mut self, generator: &Generator, blocks: u64) -> Option<(Tensor, u64)> {
        if !self.is_external(generator.id()) {
            self.made_generator = true;
            return None;
        }
        self.state_accesses += 1;
        let is_callers_generator = if self.serves_one_call() {
            generator.id() == self.generator.id()
        } else {
            // A later caller may be using another generator. So what counts is whether the function chose this one.
            crate::random::scope_depth() == self.generator_depth
        };
        let generator = (!is_callers_generator).then(|| generator.clone());
        let id = generator.as_ref().map(Generator::id);
        let known = self.random_uses.iter().position(|known| known.generator.as_ref().map(Generator::id) == id);
        let index = known.unwrap_or(self.random_uses.len());
        if known.is_none() {
            let key_spec = Spec::contiguous(DType::I64, &[2]).ok()?;
            let key = self.input(TraceInput::RandomKey(index), &key_spec, Device::cpu());
            self.random_uses.push(RandomUse { generator, blocks: 0, key });
        }
        let random_use = &mut self.random_uses[index];
        let blocks_before = random_use.blocks;
        random_use.blocks += blocks;
        Some((random_use.key.clone(), blocks_before))
    }
}
