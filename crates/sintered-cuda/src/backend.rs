//! The [`Backend`] for one GPU.

use std::sync::Arc;

use sintered_ir::Spec;
use sintered_ir::backend::{Backend, Executable, Kernel, Memory, NoKernel};
use sintered_ir::op::Op;
use sintered_ir::pipeline::{Costs, Pass};
use sintered_ir::plan::Plan;

use crate::collective::CollectiveKernel;
use crate::driver::Result;
use crate::eager::EagerKernel;
use crate::error_flag::CallId;
use crate::handle::Cuda;
use crate::plan::LoadedPlan;
use crate::{select, transfer};

impl Backend for Cuda {
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(self.0.allocator.allocate(bytes)?))
    }

    fn upload(&self, from: &[u8]) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(transfer::from_host(self.0, from)?))
    }

    fn download(&self, from: &dyn Memory, offset: usize, to: &mut [u8]) -> Result {
        transfer::to_host(self.0, self.0.allocator.downcast(from)?, offset, to)
    }

    fn synchronize(&self) -> Result {
        self.0.synchronize()?.errors.check_earlier_calls(CallId::NONE)
    }

    fn supports(&self, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Result<(), NoKernel> {
        select::select(self.0.context.hardware, op, inputs, outputs).map(|_writer| ())
    }

    fn prepare(&self, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Result<Box<dyn Kernel>> {
        if let Op::Collective(op) = op {
            return Ok(Box::new(CollectiveKernel { gpu: self.0, op: op.clone() }));
        }
        Ok(Box::new(EagerKernel::new(self.0, op, inputs, outputs)?))
    }

    fn passes(&self) -> &'static [Pass] {
        crate::pipeline::PASSES
    }

    fn costs(&self) -> &'static Costs {
        &crate::pipeline::COSTS
    }

    fn stops_after_failure(&self, op: &Op) -> bool {
        select::reads_error_flag(op)
    }

    fn load(&self, plan: &Plan) -> Result<Box<dyn Executable>> {
        Ok(Box::new(LoadedPlan::new(self.0, plan)?))
    }
}
