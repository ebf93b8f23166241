//! The [`Backend`] for one GPU.

use std::sync::Arc;

use sintered_ir::Spec;
use sintered_ir::backend::{Backend, Executable, Kernel, Memory, NoKernel};
use sintered_ir::op::Op;
use sintered_ir::pipeline::{Costs, Pass};
use sintered_ir::plan::Plan;

use crate::collective;
use crate::driver::{self, Result};
use crate::eager::{self, Arrival, Single};
use crate::gpu::Gpu;
use crate::memory::{Buffer, Usage};
use crate::plan::Replay;
use crate::recipe::{Recipe, is_deterministic};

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
        self.0.allocator.lock().usage
    }

    /// Starts the peak again from what is in use.
    pub fn reset_peak(&self) {
        let usage = &mut self.0.allocator.lock().usage;
        usage.peak = usage.in_use;
    }

    /// Gives all memory that no tensor holds back to the system.
    pub fn empty_cache(&self) -> Result {
        self.0.empty_cache()
    }

    /// New memory with `bytes` bytes from `offset` into memory of `source`.
    pub fn fetch(&self, source: Self, from: &dyn Memory, offset: usize, bytes: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(self.0.fetch(source.0, Buffer::of(from, source.0)?, offset, bytes)?))
    }
}

impl Backend for Cuda {
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(Buffer::new(self.0, bytes)?))
    }

    fn upload(&self, from: &[u8]) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(self.0.import(from)?))
    }

    fn download(&self, from: &dyn Memory, offset: usize, to: &mut [u8]) -> Result {
        self.0.download(Buffer::of(from, self.0)?, offset, to)
    }

    fn synchronize(&self) -> Result {
        self.0.wait_after(|| Ok(()))?.ledger.report(Default::default())
    }

    fn supports(&self, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Result<(), NoKernel> {
        let mut recipe = Recipe::new(self.0.context.hardware, is_deterministic(), true);
        // A user's op has no decomposition: without a kernel, it is refused when it is run.
        let supported = matches!(op, Op::Map(_) | Op::Custom(_) | Op::Collective(_))
            || (op.check(inputs, outputs).is_ok()
                && eager::describe(&mut recipe, op, inputs, outputs, |_| Arrival::Aligned).is_some());
        NoKernel::unless(supported, "no CUDA kernel takes these inputs")
    }

    fn prepare(&self, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Result<Box<dyn Kernel>> {
        if let Op::Collective(op) = op {
            return Ok(Box::new(collective::Alone(self.0, op.clone())));
        }
        Ok(Box::new(Single::new(self.0, op, inputs, outputs)?))
    }

    fn passes(&self) -> &'static [Pass] {
        crate::pipeline::PASSES
    }

    fn costs(&self) -> &'static Costs {
        &crate::pipeline::COSTS
    }

    fn stops_after_failure(&self, op: &Op) -> bool {
        matches!(op, Op::Map(_) | Op::Scatter(_) | Op::Concat(_) | Op::Pad(_))
    }

    fn load(&self, plan: &Plan) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Replay::new(*self, plan)?))
    }
}
