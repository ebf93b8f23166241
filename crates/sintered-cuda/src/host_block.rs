//! All that one call sends up from the host, packed so that a single copy carries it.

use smallvec::SmallVec;

use crate::driver::{Address, Result};
use crate::error_flag::{CallId, FLAG_BYTES, StepLabels};
use crate::gpu::{Gpu, Queue};
use crate::recipe::VECTOR_BYTES;

/// Room for the call's error flag, followed by each input that is in host memory, such as a learning rate.
pub struct HostBlock(SmallVec<[u8; 128]>);

impl HostBlock {
    pub fn new() -> Self {
        Self(SmallVec::from_elem(0, FLAG_BYTES))
    }

    /// Removes the inputs, and keeps the memory for the next call's.
    pub fn clear(&mut self) {
        self.0.truncate(FLAG_BYTES);
    }

    /// Appends an input, and gives its offset, which is aligned for vector loads.
    pub fn push(&mut self, input: &[u8]) -> usize {
        let offset = self.0.len();
        self.0.extend_from_slice(input);
        self.0.resize(self.0.len().next_multiple_of(VECTOR_BYTES), 0);
        offset
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn has_inputs(&self) -> bool {
        self.0.len() > FLAG_BYTES
    }

    /// Begins a call, by queuing the copy of this block to `to`, which is then also the address of the error flag.
    ///
    /// `steps` is `None` if the call cannot fail. It then gets no id, and nothing is copied unless there are inputs.
    ///
    /// # Safety
    /// `to` must have room for the block, if there is anything to copy.
    pub unsafe fn begin_call(
        &mut self,
        gpu: &Gpu,
        queue: &mut Queue,
        steps: Option<&StepLabels>,
        to: Address,
    ) -> Result<CallId> {
        let mut call = CallId::NONE;
        if let Some(steps) = steps {
            let cleared_flag;
            (call, cleared_flag) = queue.errors.begin_call(gpu.stream, steps)?;
            self.0[..FLAG_BYTES].copy_from_slice(&cleared_flag);
        }
        if steps.is_some() || self.has_inputs() {
            // SAFETY: the caller's promise. Locking the queue has bound the context.
            unsafe { gpu.upload(&self.0, to)? };
        }
        Ok(call)
    }
}
