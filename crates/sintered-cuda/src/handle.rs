//! The public handle to a GPU.

use std::sync::Arc;

use sintered_ir::backend::Memory;

use crate::driver::{self, Result};
use crate::gpu::Gpu;
use crate::memory::Usage;
use crate::transfer;

/// An open GPU.
#[derive(Clone, Copy)]
pub struct Cuda(pub(crate) &'static Gpu);

impl Cuda {
    /// The GPU with this number. The error says what is missing and what to do about it.
    pub fn open(number: usize) -> Result<Self> {
        Gpu::open(number).map(Self)
    }

    /// How many GPUs can be used: none if the driver or a library is missing.
    pub fn count() -> usize {
        driver::probe().map_or(0, |system| system.devices)
    }

    /// The name of the product.
    pub fn name(&self) -> &'static str {
        &self.0.context.name
    }

    /// All the memory that it has, in bytes.
    pub fn total_bytes(&self) -> usize {
        self.0.context.total_bytes
    }

    /// The memory that this process takes.
    pub fn usage(&self) -> Usage {
        self.0.allocator.usage()
    }

    /// Starts the peak again from what is in use.
    pub fn reset_peak(&self) {
        self.0.allocator.reset_peak();
    }

    /// Gives all memory that no tensor holds back to the system.
    pub fn empty_cache(&self) -> Result {
        self.0.allocator.empty_cache()
    }

    /// New memory with `bytes` bytes from `offset` into memory of `source`.
    pub fn fetch(&self, source: Self, from: &dyn Memory, offset: usize, bytes: usize) -> Result<Arc<dyn Memory>> {
        let from = source.0.allocator.downcast(from)?;
        Ok(Arc::new(transfer::between(source.0, self.0, from, offset, bytes)?))
    }
}
