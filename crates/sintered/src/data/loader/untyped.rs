//! Data sets, streams and batches with their types hidden, so that the rest of the loader need not be generic.

use std::any::Any;
use std::sync::Arc;

use crate::container::Flat;
use crate::data::{BatchContext, Dataset, Shard, Stream, StreamReader};
use crate::{Device, Result, Tensors};

/// Where a loader's batches come from.
#[derive(Clone)]
pub(super) enum UntypedSource {
    Dataset(Arc<dyn UntypedDataset>),
    Stream(CollatedStream),
}

/// A stream, and the function that makes a batch of tensors from what its readers give.
#[derive(Clone)]
pub(super) struct CollatedStream {
    pub stream: Arc<dyn UntypedStream>,
    pub collate: Collate,
}

type Collate = Arc<dyn Fn(RawBatch, &mut BatchContext) -> Result<BoxedBatch> + Send + Sync>;

/// What a stream's reader gives. It need not be made of tensors yet.
pub(super) type RawBatch = Box<dyn Any + Send>;

pub(super) type BoxedBatch = Box<dyn UntypedBatch>;

/// Takes a value out of its box.
pub(super) fn unbox<T: 'static>(boxed: Box<dyn Any + Send>) -> T {
    *boxed.downcast().expect("a loader unboxes only the type that it boxed")
}

/// Any [`Tensors`].
pub(super) trait UntypedBatch: Any + Send {
    /// This batch on `device`, if one is given.
    fn moved_to(self: Box<Self>, device: Option<Device>) -> Result<BoxedBatch>;

    fn to_flat(&self) -> Flat;
}

impl<B: Tensors + Send + 'static> UntypedBatch for B {
    fn moved_to(self: Box<Self>, device: Option<Device>) -> Result<BoxedBatch> {
        let Some(device) = device else { return Ok(self) };
        Ok(Box::new(B::into_device(*self, device)?))
    }

    fn to_flat(&self) -> Flat {
        let mut flat = Flat::default();
        B::flatten(self, &mut flat);
        flat
    }
}

/// Any [`Dataset`].
pub(super) trait UntypedDataset: Send + Sync {
    fn item_count(&self) -> usize;

    fn has_items_in_memory(&self) -> bool;

    fn boxed_batch(&self, indices: &[usize], context: &mut BatchContext) -> Result<BoxedBatch>;
}

impl<D: Dataset + 'static> UntypedDataset for D {
    fn item_count(&self) -> usize {
        self.len()
    }

    fn has_items_in_memory(&self) -> bool {
        self.is_in_memory()
    }

    fn boxed_batch(&self, indices: &[usize], context: &mut BatchContext) -> Result<BoxedBatch> {
        Ok(Box::new(self.batch(indices, context)?))
    }
}

/// Any [`Stream`].
pub(super) trait UntypedStream: Send + Sync {
    fn open_boxed(&self, shard: &Shard, position: Option<&[u64]>) -> Result<BoxedReader>;
}

pub(super) type BoxedReader = Box<dyn StreamReader<Batch = RawBatch>>;

impl<S: Stream + 'static> UntypedStream for S {
    fn open_boxed(&self, shard: &Shard, position: Option<&[u64]>) -> Result<BoxedReader> {
        Ok(Box::new(Boxing(self.open(shard, position)?)))
    }
}

/// A reader that boxes the batches of another.
struct Boxing<R>(R);

impl<R: StreamReader> StreamReader for Boxing<R> {
    type Batch = RawBatch;

    fn read(&mut self, batch_size: usize, context: &mut BatchContext) -> Result<Option<(RawBatch, usize)>> {
        let Some((batch, items)) = self.0.read(batch_size, context)? else { return Ok(None) };
        Ok(Some((Box::new(batch), items)))
    }

    fn position(&self) -> Vec<u64> {
        self.0.position()
    }

    fn read_ahead(&self) -> usize {
        self.0.read_ahead()
    }
}
