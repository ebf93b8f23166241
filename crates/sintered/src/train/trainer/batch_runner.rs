//! Hides the type of the batches from the rest of the trainer, which is therefore compiled only once.
//!
//! A [`BatchRunner`] holds a loader's current batch, and runs a train step or a validation step on it.

use sintered_core::internal::{OrPanic, require};

use super::options::Execution;
use crate::distributed::Group;
use crate::train::loader::Batches;
use crate::train::loader::sealed::AnyLoader;
use crate::train::{Loader, Outcome};
use crate::{Compiled, Result, Tensors, compile};

/// The user's function from a batch to its loss.
pub(super) type Forward<'a, B> = dyn Fn(&B) -> Outcome + Send + Sync + 'a;

/// A train step or a validation step. It gets the user's function applied to the batch, if the runner holds one.
pub(super) type StepFn<'r> = Box<dyn Fn(Option<&dyn Fn() -> Outcome>, MicroBatch) -> Result<()> + Send + Sync + 'r>;

/// Where a batch comes among those whose gradients one train step accumulates.
#[derive(Clone, Copy, Tensors)]
pub(super) struct MicroBatch {
    /// The gradients start from nothing.
    pub is_first: bool,
    /// The update of the weights follows.
    pub is_last: bool,
}

impl MicroBatch {
    /// A step's only batch.
    pub const ONLY: Self = Self { is_first: true, is_last: true };
}

/// A loader together with the user's function on its batches.
pub(super) trait RunnerFactory {
    fn loader(&self) -> &dyn AnyLoader;

    fn runner<'r>(&'r self, step: StepFn<'r>, execution: Execution) -> Box<dyn BatchRunner + 'r>;
}

pub(super) trait BatchRunner {
    /// Starts the loader's next epoch, or goes on with the one that it was saved in.
    fn open_next_epoch(&mut self);

    /// Starts the loader's epoch 0, and leaves its saved position alone.
    fn open_first_epoch(&mut self);

    /// Stops reading the epoch. The batch that is held stays.
    fn close_epoch(&mut self);

    /// Replaces the batch that is held by the epoch's next. At the end of the epoch it holds none, and gives false.
    fn fetch(&mut self) -> Result<bool>;

    /// Whether the epoch is known to have no more batches, without waiting for one.
    fn is_exhausted(&mut self) -> bool;

    fn drop_batch(&mut self);

    /// Runs the step on the batch that is held, or on none.
    fn run(&mut self, micro_batch: MicroBatch) -> Result<()>;
}

/// Checks that `loader` is this rank's shard, and gives it rank 0's seed so that all ranks shuffle alike.
pub(super) fn join_group(loader: &dyn AnyLoader, group: &Group) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let (index, count) = loader.sharding();
    let is_own_shard = size == 1 || (index, count) == (rank, size);
    let remedy = "give each loader `.shard(group.rank(), group.size())`";
    require!(is_own_shard, "Trainer", "rank {rank} of {size} has shard {index} of {count}; {remedy}");
    group.broadcast(loader)
}

pub(super) struct LoaderAndForward<'s, B> {
    pub loader: &'s dyn Loader<B>,
    pub forward: &'s Forward<'s, B>,
}

impl<B: Tensors> RunnerFactory for LoaderAndForward<'_, B> {
    fn loader(&self) -> &dyn AnyLoader {
        self.loader
    }

    fn runner<'r>(&'r self, step: StepFn<'r>, execution: Execution) -> Box<dyn BatchRunner + 'r> {
        let forward = self.forward;
        let step = move |(batch, micro_batch): &StepInput<B>| match batch {
            Some(batch) => step(Some(&|| forward(batch)), *micro_batch),
            None => step(None, *micro_batch),
        };
        let step = if execution == Execution::Eager {
            TypedStep::Eager(Box::new(step))
        } else {
            // Nothing that can fail is run while tracing, so an error there is a bug in the calling code.
            let compiled = compile(move |input| step(input).or_panic());
            match execution {
                Execution::Queued => TypedStep::Queued(compiled),
                _ => TypedStep::TracedEveryCall(compiled.trace_every_call(true)),
            }
        };
        Box::new(TypedRunner { loader: self.loader, epoch: None, input: (None, MicroBatch::ONLY), step })
    }
}

type StepInput<B> = (Option<B>, MicroBatch);
type EagerStep<'r, B> = Box<dyn Fn(&StepInput<B>) -> Result<()> + 'r>;

/// There is a variant for each [`Execution`].
enum TypedStep<'r, B> {
    Eager(EagerStep<'r, B>),
    TracedEveryCall(Compiled<'r, StepInput<B>, ()>),
    Queued(Compiled<'r, StepInput<B>, ()>),
}

struct TypedRunner<'r, B> {
    loader: &'r dyn Loader<B>,
    epoch: Option<Batches<B>>,
    input: StepInput<B>,
    step: TypedStep<'r, B>,
}

impl<B: Tensors> BatchRunner for TypedRunner<'_, B> {
    fn open_next_epoch(&mut self) {
        self.epoch = Some(self.loader.batches());
    }

    fn open_first_epoch(&mut self) {
        self.epoch = Some(self.loader.first_epoch());
    }

    fn close_epoch(&mut self) {
        self.epoch = None;
    }

    fn fetch(&mut self) -> Result<bool> {
        // Dropping the old batch first lets the loader use its memory again.
        self.drop_batch();
        self.input.0 = self.epoch.as_mut().and_then(Iterator::next).transpose()?;
        Ok(self.input.0.is_some())
    }

    fn is_exhausted(&mut self) -> bool {
        // Asking once more is what moves the loader's saved position on to the next epoch.
        self.epoch.as_mut().is_some_and(|batches| batches.size_hint().1 == Some(0) && batches.next().is_none())
    }

    fn drop_batch(&mut self) {
        self.input.0 = None;
    }

    fn run(&mut self, micro_batch: MicroBatch) -> Result<()> {
        self.input.1 = micro_batch;
        match &self.step {
            TypedStep::Eager(step) => step(&self.input),
            TypedStep::TracedEveryCall(step) => step.try_call_with_skipped_fields(&mut self.input),
            TypedStep::Queued(step) => step.try_call_without_waiting(&self.input),
        }
    }
}
