//! What a data set or a stream may use while it makes a batch.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{Error, Generator, Result, no_grad, with_generator};

/// The epoch, the randomness and the working memory for one batch.
#[derive(Debug)]
pub struct BatchContext {
    epoch: u64,
    batch_number: u64,
    generator: Generator,
    scratch: HashMap<TypeId, Box<dyn Any + Send>>,
    cancelled: Option<Arc<AtomicBool>>,
}

impl BatchContext {
    /// A context for calling [`Dataset::batch`](super::Dataset::batch) without a loader.
    pub fn new(epoch: u64, generator: Generator) -> Self {
        Self { epoch, batch_number: 0, generator, scratch: HashMap::new(), cancelled: None }
    }

    /// The epoch, counted from 0.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The batch's number in its epoch, counted from 0. Each shard of a stream counts its own batches.
    pub fn batch_number(&self) -> u64 {
        self.batch_number
    }

    /// Randomness that depends only on the loader's seed, the epoch and the batch's number.
    ///
    /// Under a loader, `Tensor::rand` and its kin draw from this generator too.
    pub fn generator(&self) -> &Generator {
        &self.generator
    }

    /// The worker's value of type `T`, such as a `Vec<u8>` to decode into.
    ///
    /// It is kept from one batch to the next to save allocating. Overwrite it before reading it: what it holds depends
    /// on which batches this worker made before.
    pub fn scratch<T: Any + Default + Send>(&mut self) -> &mut T {
        let value = self.scratch.entry(TypeId::of::<T>()).or_insert_with(|| Box::new(T::default()));
        value.downcast_mut().expect("values are kept under their own type")
    }

    /// Whether a stream's iterator is being dropped, so that nobody will see this batch.
    ///
    /// The drop waits for the reader, so a read that takes long should ask now and then, and return at once if so.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.as_ref().is_some_and(|cancelled| cancelled.load(Relaxed))
    }

    pub(super) fn cancelled_by(self, flag: &Arc<AtomicBool>) -> Self {
        Self { cancelled: Some(Arc::clone(flag)), ..self }
    }

    pub(super) fn begin_batch(&mut self, number: u64, generator: Generator) {
        self.batch_number = number;
        self.generator = generator;
    }

    /// Runs a data source's code for a loader. The code draws from this context's generator and records no gradients,
    /// and a panic in it becomes an error that names `what` was being made.
    pub(super) fn run<R>(&mut self, what: &dyn Display, make: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let generator = self.generator.clone();
        let outcome = catch_unwind(AssertUnwindSafe(|| with_generator(&generator, || no_grad(|| make(self)))));
        outcome.unwrap_or_else(|panic| Err(self.error_of_panic(what, &*panic)))
    }

    fn error_of_panic(&self, what: &dyn Display, panic: &(dyn Any + Send)) -> Error {
        let message = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
        let cause = message.unwrap_or("no message");
        Error::invalid("DataLoader", format!("{what} of epoch {} panicked: {cause}", self.epoch))
    }
}
