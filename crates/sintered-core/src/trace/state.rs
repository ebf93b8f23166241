//! How a trace finds the state that a function uses: cells, switches and random streams.

use std::sync::Arc;

use sintered_ir::{DType, Spec};

use super::{Origin, Trace};
use crate::state::{Cell, Flag};
use crate::{Device, Generator, Tensor};

/// A cell as a trace has seen it.
#[derive(Clone)]
pub(crate) struct Touched {
    pub cell: Arc<Cell>,
    /// What it held, if it was read before it was written. The inner `None` is an absent gradient.
    pub found: Option<Option<(Spec, Device)>>,
    /// What it holds by now.
    pub current: Option<Tensor>,
    pub written: bool,
}

/// The random numbers that one call takes from one generator.
pub(crate) struct Stream {
    /// `None` for whichever the caller is using.
    pub generator: Option<Generator>,
    pub blocks: u64,
    pub(super) key: Tensor,
}

impl Trace {
    /// The cell's value in this trace, if it has been read or written.
    pub fn current(&mut self, cell: &Cell) -> Option<Option<Tensor>> {
        self.state_accesses += 1;
        self.cells.get(&cell.id()).map(|touched| touched.current.clone())
    }

    /// Notes the first read of a cell that holds `value`. A cell made inside the trace is no input: it is a variable.
    pub fn discover(&mut self, cell: &Arc<Cell>, value: Option<Tensor>) -> Option<Tensor> {
        self.found_placeholder |= self.is_outside(cell.id()) && value.as_ref().is_some_and(|x| x.symbol().is_some());
        let found = value.as_ref().map(|value| (value.spec().clone(), value.device()));
        let current = match &found {
            Some((spec, device)) if self.is_outside(cell.id()) => {
                Some(self.input(Origin::State(cell.id()), spec, *device))
            }
            _ => value,
        };
        self.cells.insert(
            cell.id(),
            Touched { cell: cell.clone(), found: Some(found), current: current.clone(), written: false },
        );
        current
    }

    pub fn write(&mut self, cell: &Arc<Cell>, value: Option<Tensor>) {
        self.state_accesses += 1;
        let unread = || Touched { cell: cell.clone(), found: None, current: None, written: true };
        let touched = self.cells.entry(cell.id()).or_insert_with(unread);
        (touched.current, touched.written) = (value, true);
    }

    pub fn depends_on(&mut self, flag: &Flag, position: bool) {
        if self.flags.last().is_none_or(|(last, _)| last.address() != flag.address()) {
            self.flags.push((flag.clone(), position));
        }
    }

    /// Whether a generator outlives the call.
    pub fn is_callers(&self, generator: &Generator) -> bool {
        self.is_outside(generator.id())
    }

    /// Sets aside `blocks` of a generator for each call. Gives the stream's key, and how many blocks come before these.
    /// `None` for a generator that the function makes for itself, which starts afresh on every call.
    pub fn reserve(&mut self, generator: &Generator, blocks: u64) -> Option<(Tensor, u64)> {
        if !self.is_callers(generator) {
            self.made_generator = true;
            return None;
        }
        self.state_accesses += 1;
        let is_callers_own = match self.serves_one_call() {
            true => generator.id() == self.generator.id(),
            // The caller of a later call may be using another.
            false => crate::random::scope_depth() == self.generator_depth,
        };
        let generator = (!is_callers_own).then(|| generator.clone());
        let same =
            |stream: &Stream| stream.generator.as_ref().map(Generator::id) == generator.as_ref().map(Generator::id);
        let index = self.streams.iter().position(same).unwrap_or(self.streams.len());
        if index == self.streams.len() {
            let key = self.input(Origin::Key(index), &Spec::contiguous(DType::I64, &[2]).ok()?, Device::cpu());
            self.streams.push(Stream { generator, blocks: 0, key });
        }
        let stream = &mut self.streams[index];
        stream.blocks += blocks;
        Some((stream.key.clone(), stream.blocks - blocks))
    }
}
