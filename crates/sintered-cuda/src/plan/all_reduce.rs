//! The steps of a plan that the host must do itself: the start of an all-reduce over ranks, and the wait for it.
//!
//! They involve other threads or processes, so they cannot be captured. A plan is cut into segments at them, and each
//! segment is a CUDA graph of its own. With two buckets of gradients, a training step is:
//!
//! ```text
//! graph: forward, some of backward | start 1 | graph: rest of backward | start 2 | wait 1 | wait 2 | graph: update
//! ```

use parking_lot::MutexGuard;
use sintered_ir::op::{Collective, Phase};
use smallvec::SmallVec;

use crate::collective;
use crate::commands::Bindings;
use crate::driver::{Address, Result};
use crate::error_flag::{CallId, StepLabels};
use crate::gpu::{Gpu, Queue};
use crate::host_block::HostBlock;
use crate::recipe::Ptr;

/// The start of one all-reduce, or the wait for it.
pub struct AllReduceStep {
    pub op: Collective,
    /// The terms that a start reads, or the sums that a wait writes.
    pub parts: Vec<Ptr>,
    /// Whether it is the last start before a wait, or the last wait before a start or the end of the plan.
    pub is_last_of_phase: bool,
}

impl AllReduceStep {
    /// Does the step, in the middle of `call`. Gives the call that the kernels after it report failures to.
    ///
    /// `node_labels` is `None`, and `call` is [`CallId::NONE`], if no kernel of the plan can fail.
    ///
    /// # Safety
    /// As for [`CommandList::launch`](crate::commands::CommandList::launch).
    pub unsafe fn run(
        &self,
        gpu: &Gpu,
        queue: &mut MutexGuard<'_, Queue>,
        bindings: &Bindings<'_>,
        node_labels: Option<&StepLabels>,
        call: CallId,
    ) -> Result<CallId> {
        let addresses: SmallVec<[Address; 16]> = self.parts.iter().map(|&part| bindings.address(part)).collect();
        let must_track_errors = self.is_last_of_phase && node_labels.is_some();
        match self.op.phase {
            Phase::Start => {
                // Once every rank has made its last start, all of them go on to update their parameters. So this is
                // the last moment at which a rank can withdraw, and it must first learn whether its kernels failed.
                // If it does withdraw, its communicator tells the others, whose waits then fail.
                if must_track_errors {
                    gpu.stream.synchronize()?;
                    queue.errors.read_reports(call);
                    queue.errors.outcome(call).map_err(|failure| failure.fault)?;
                }
                // SAFETY: the caller's promise.
                unsafe { collective::start(gpu, &self.op, &addresses)? };
                Ok(call)
            }
            Phase::Wait => {
                // Another rank may need this device before the sums can come, so the queue is unlocked meanwhile. The
                // call keeps the workspace, which holds its intermediate values, and a call that runs meanwhile gets
                // another.
                // SAFETY: the caller's promise.
                MutexGuard::unlocked(queue, || unsafe { collective::wait(gpu, &self.op, &addresses) })?;
                if !must_track_errors {
                    return Ok(call);
                }
                // The report of `call` was read at the last start, so the remaining kernels count as a new call.
                // SAFETY: a plan that can fail has room for an error flag there.
                unsafe { HostBlock::new().begin_call(gpu, queue, node_labels, bindings.error_flag) }
            }
        }
    }
}
