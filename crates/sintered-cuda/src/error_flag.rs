//! How a kernel's failure, such as an index out of range, reaches the host without the host waiting for it.
//!
//! Each call that can fail (an eager op, or one run of a plan) gets two pieces of memory:
//!
//! - An **error flag** on the device. The kernel that fails sets it. Later kernels of the call still run, but those
//!   that write state read the flag first, and do nothing if it is set.
//! - A **report** in pinned host memory, where the kernel that fails writes why.
//!
//! The host reads reports only when it has had to wait for the device anyway. `ErrorFlag` in `common.cuh` is the
//! kernels' side of this.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use sintered_ir::{Fault, Number};

use crate::driver::{Result, Stream};
use crate::pinned::Pinned;

/// The size of the ring of reports. The host waits for the device when it is this many calls ahead.
const MAX_PENDING_CALLS: usize = 4096;
/// Beyond this many, the oldest failures are forgotten.
const MAX_REMEMBERED_FAILURES: usize = 1024;
/// The size of an error flag, padded so that what follows it is aligned.
pub const FLAG_BYTES: usize = 32;

/// Numbers the calls that can fail on one device, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(u64);

impl CallId {
    /// Stands for a call that cannot fail.
    pub const NONE: Self = Self(0);
}

/// What the host needs to put a failure of one step of a call into words.
pub struct StepLabel {
    pub op: String,
    /// The rule that a bad value in this step breaks.
    pub rule: &'static str,
}

/// One label for each step of a call.
pub type StepLabels = Arc<[StepLabel]>;

/// A failure, and the index of the step of its call that it happened in.
pub struct StepFailure {
    pub step: usize,
    pub fault: Fault,
}

/// `ErrorFlag::Report` of `common.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Report {
    kind: i64,
    step: usize,
    value: i64,
    limit: usize,
}

impl Report {
    // The values of `ErrorFlag::Kind`. Any other is a bad integer.
    const NO_FAILURE: i64 = 0;
    const INDEX: i64 = 1;
    const DIVISION: i64 = 2;
    const VALUE_F32: i64 = 3;
    const VALUE_F64: i64 = 4;
}

struct TrackedCall {
    id: CallId,
    steps: StepLabels,
    /// The thread that made the call, until it has been told of a failure.
    caller_to_tell: Option<ThreadId>,
}

struct FailedCall {
    call: TrackedCall,
    report: Report,
}

impl FailedCall {
    fn step(&self) -> &StepLabel {
        &self.call.steps[self.report.step]
    }

    fn fault(&self) -> Fault {
        let Report { kind, value, limit, .. } = self.report;
        let float = f64::from_bits(value as u64);
        let value = match kind {
            Report::INDEX => return Fault::Index { value, limit },
            Report::DIVISION => return Fault::DivisionByZero,
            Report::VALUE_F32 => Number::F32(float as f32),
            Report::VALUE_F64 => Number::F64(float),
            _ => Number::I64(value),
        };
        Fault::Value { rule: self.step().rule, value }
    }
}

/// One device's record of the calls that may still fail, and of those that have.
#[derive(Default)]
pub struct ErrorLog {
    /// A ring of [`Report`]s, made by the first call.
    reports: Option<Pinned>,
    latest: CallId,
    /// The calls whose reports have not been read, oldest first.
    pending: VecDeque<TrackedCall>,
    failed: VecDeque<FailedCall>,
}

impl ErrorLog {
    pub fn latest(&self) -> CallId {
        self.latest
    }

    fn report_of(&self, id: CallId) -> *mut Report {
        let first = self.reports.as_ref().expect("the first call made the reports").start().cast::<Report>();
        first.wrapping_add(id.0 as usize % MAX_PENDING_CALLS)
    }

    /// Registers a call, and gives its id and the bytes of its cleared error flag, which the caller must upload.
    ///
    /// All of the call's kernels must be queued on `stream` before the lock on this log is released. Otherwise another
    /// thread could wait for the stream and read the report too early.
    pub fn begin_call(&mut self, stream: Stream, steps: &StepLabels) -> Result<(CallId, [u8; FLAG_BYTES])> {
        if self.reports.is_none() {
            self.reports = Some(Pinned::zeroed(MAX_PENDING_CALLS * size_of::<Report>())?);
        }
        if self.pending.len() == MAX_PENDING_CALLS {
            stream.synchronize()?;
            self.read_reports(self.latest);
        }
        self.latest.0 += 1;
        let id = self.latest;
        self.pending.push_back(TrackedCall { id, steps: steps.clone(), caller_to_tell: Some(thread::current().id()) });
        // This is `ErrorFlag::State` of `common.cuh`: no failure yet, the address of the report, and an open lock.
        Ok((id, bytemuck::cast([0, self.report_of(id) as u64, 0, 0])))
    }

    /// Reads and clears the reports of the calls up to `finished`, which must all have run.
    pub fn read_reports(&mut self, finished: CallId) {
        while let Some(call) = self.pending.pop_front_if(|call| call.id <= finished) {
            // SAFETY: the report is within the pinned memory, and no kernel that could write it is still running.
            let report = unsafe { self.report_of(call.id).replace(Report::default()) };
            if report.kind == Report::NO_FAILURE {
                continue;
            }
            if self.failed.len() == MAX_REMEMBERED_FAILURES {
                self.failed.pop_front();
            }
            self.failed.push_back(FailedCall { call, report });
        }
    }

    /// Whether the call has failed, or its report has not been read yet.
    pub fn may_have_failed(&self, id: CallId) -> bool {
        let is_pending = self.pending.front().is_some_and(|oldest| oldest.id <= id);
        is_pending || self.failed.iter().any(|failed| failed.call.id == id)
    }

    /// The outcome of a call whose report has been read, for its own caller, who is then not told again.
    pub fn outcome(&mut self, id: CallId) -> Result<(), StepFailure> {
        let Some(failed) = self.failed.iter_mut().rfind(|failed| failed.call.id == id) else { return Ok(()) };
        failed.call.caller_to_tell = None;
        Err(StepFailure { step: failed.report.step, fault: failed.fault() })
    }

    /// Fails if the call `dependency` did, whose results are about to be read. Otherwise fails once for each failed
    /// call that this thread made and has not been told of.
    pub fn check_earlier_calls(&mut self, dependency: CallId) -> Result {
        if self.failed.is_empty() {
            return Ok(());
        }
        let this_thread = Some(thread::current().id());
        let of_dependency = self.failed.iter().position(|failed| failed.call.id == dependency);
        let untold = || self.failed.iter().position(|failed| failed.call.caller_to_tell == this_thread);
        let Some(position) = of_dependency.or_else(untold) else { return Ok(()) };
        let failed = &mut self.failed[position];
        if failed.call.caller_to_tell == this_thread {
            failed.call.caller_to_tell = None;
        }
        Err(Fault::Earlier { op: failed.step().op.clone(), cause: Box::new(failed.fault()) })
    }
}
