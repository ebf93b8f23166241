//! The all-reduce of one bucket of gradients, as two ops: one starts it, and one waits for its sums. In a compiled step
//! the rest of the backward pass runs between them.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use sintered_core::internal::{Outputs, try_apply};
use sintered_ir::Fault;
use sintered_ir::op::{Carrier, Collective, Dispatch, Exchange, Phase};

use super::communicator::{Communicator, Pending};
use super::transport::SumBuffer;
use crate::{DType, Result, Tensor};

/// Keeps a bucket's buffer between steps, so that all plans that send the bucket use the same memory.
pub(super) type SpareBuffer = Arc<Mutex<Option<SumBuffer>>>;

/// What the two ops call when they run.
struct BucketExchange {
    communicator: Communicator,
    tag: u64,
    dtype: DType,
    len: usize,
    spare: SpareBuffer,
    carrier: Option<Carrier>,
    /// The all-reduce that is in flight, in one of these two.
    on_host: Mutex<Option<Pending<SumBuffer>>>,
    on_device: Mutex<Option<Pending<Box<dyn Any + Send>>>>,
}

fn wait_for<T: 'static>(in_flight: &Mutex<Option<Pending<T>>>) -> Result<T, Fault> {
    let pending = in_flight.lock().take().ok_or_else(|| "a rank can run only one step at a time".to_owned());
    pending.and_then(Pending::wait).map_err(|error| Fault::Other(error.into()))
}

impl Exchange for BucketExchange {
    fn start(&self, fill: &mut dyn FnMut(&mut [u8]) -> Result<(), Fault>) -> Result<(), Fault> {
        let fits =
            |buffer: &SumBuffer| buffer.dtype() == self.dtype && buffer.bytes().len() == self.len * self.dtype.size();
        let mut buffer =
            self.spare.lock().take().filter(fits).unwrap_or_else(|| SumBuffer::zeros(self.dtype, self.len));
        fill(buffer.bytes_mut())?;
        *self.on_host.lock() = Some(self.communicator.start_bucket(self.tag, buffer));
        Ok(())
    }

    fn wait(&self, read: &mut dyn FnMut(&[u8]) -> Result<(), Fault>) -> Result<(), Fault> {
        let sums = wait_for(&self.on_host)?;
        read(sums.bytes())?;
        *self.spare.lock() = Some(sums);
        Ok(())
    }

    fn carrier(&self) -> Option<Carrier> {
        self.carrier.clone()
    }

    fn start_carried(&self, dispatch: Dispatch) {
        *self.on_device.lock() = Some(self.communicator.start_bucket_on_device(self.tag, dispatch));
    }

    fn wait_carried(&self) -> Result<Box<dyn Any + Send>, Fault> {
        wait_for(&self.on_device)
    }

    fn abandon(&self, cause: &str) {
        self.communicator.abort_step(cause);
    }
}

/// A bucket whose all-reduce has been started.
pub(super) struct StartedBucket {
    op: Collective,
    /// Ops that take this as an input run after the start.
    token: Tensor,
}

impl StartedBucket {
    /// Starts the all-reduce of `parts`, which are vectors of one dtype. It starts after that of the bucket `before`, so
    /// that all ranks start their buckets in the same order.
    pub fn new(
        communicator: &Communicator,
        carrier: Option<&Carrier>,
        tag: u64,
        spare: &SpareBuffer,
        parts: &[Tensor],
        before: Option<&Self>,
    ) -> Result<Self> {
        let (dtype, len) = (parts[0].dtype(), parts.iter().map(Tensor::numel).sum());
        let exchange = BucketExchange {
            communicator: communicator.clone(),
            tag,
            dtype,
            len,
            spare: spare.clone(),
            carrier: carrier.cloned(),
            on_host: Mutex::new(None),
            on_device: Mutex::new(None),
        };
        let specs = parts.iter().map(|part| part.spec().clone()).collect();
        let op = Collective { exchange: Arc::new(exchange), parts: specs, phase: Phase::Start };
        let inputs: Vec<_> = parts.iter().chain(before.map(|before| &before.token)).collect();
        Ok(Self { token: try_apply("average_gradients", op.clone(), &inputs)?.swap_remove(0), op })
    }

    /// Gives the sum of each part. The wait runs after the start of the bucket `last`, so it holds up no other start.
    pub fn wait(&self, last: &Self) -> Result<Outputs> {
        try_apply("average_gradients", Collective { phase: Phase::Wait, ..self.op.clone() }, &[&last.token])
    }
}
