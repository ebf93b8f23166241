//! A rank's connection to the others: a thread that runs its collectives in order, and the protocol that keeps the
//! ranks in step.
//!
//! Every collective opens with a *rendezvous*: an all-gather in which each rank sends a tag for what it is about to do.
//! A rank that has failed or is leaving comes to the next rendezvous with a tag that says so. Therefore no rank waits for
//! it, and ranks that have drifted apart find out before they add up buffers that do not belong together.

use std::any::Any;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::take;
use std::thread::{self, JoinHandle};

use sintered_ir::op::Dispatch;

use super::channel::{Receiver, Sender, channel};
use super::transport::{Connection, SumBuffer, Transport};
use crate::{Error, Result};

const LEAVING: u64 = 0;
const FAILED: u64 = 1;

/// The tag of a collective. Ranks have the same tag only if they give the same `purpose`.
pub(super) fn tag(purpose: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    purpose.hash(&mut hasher);
    hasher.finish().max(FAILED + 1)
}

/// Why a collective did not happen.
pub(super) type CollectiveError = String;

type QueuedCollective = Box<dyn FnOnce(&mut Endpoint) + Send>;

/// A clone is another handle to the same connection. After its group has been dropped, every call fails.
#[derive(Clone)]
pub(crate) struct Communicator {
    pub rank: usize,
    pub size: usize,
    /// Leads to the communicator's thread. A rank on its own has none.
    queue: Option<Sender<QueuedCollective>>,
}

/// The result of a collective that has been queued.
pub(super) struct Pending<T>(Receiver<Result<T, CollectiveError>>);

impl<T: 'static> Pending<T> {
    pub fn wait(self) -> Result<T, CollectiveError> {
        self.0.receive().unwrap_or_else(|| Err("this rank has left the group".to_owned()))
    }
}

impl Communicator {
    pub const SOLO: Self = Self { rank: 0, size: 1, queue: None };

    /// Starts the communicator's thread, and calls `connect` there, since MPI must be used from one thread only.
    pub(super) fn start(
        connect: impl FnOnce() -> Result<Connection> + Send + 'static,
    ) -> Result<(Self, JoinHandle<()>)> {
        let (queue, queued) = channel();
        let (report, connected) = channel();
        let serve = move || match connect() {
            Err(error) => report.send(Err(error)),
            Ok(Connection { transport, rank, size }) => {
                report.send(Ok((rank, size)));
                Endpoint::new(transport, rank).serve(&queued);
            }
        };
        let thread = thread::Builder::new().name("sintered-link".into()).spawn(serve).map_err(Error::other)?;
        let (rank, size) = connected.receive().ok_or_else(|| Error::other("the ranks could not be connected"))??;
        Ok((Self { rank, size, queue: Some(queue) }, thread))
    }

    fn enqueue<T: Send + 'static>(
        &self,
        collective: impl FnOnce(&mut Endpoint) -> Result<T, CollectiveError> + Send + 'static,
    ) -> Pending<T> {
        let (reply, pending) = channel();
        if let Some(queue) = &self.queue {
            queue.send(Box::new(move |endpoint| reply.send(collective(endpoint))));
        }
        Pending(pending)
    }

    /// Gives every rank's bytes, in the order of the ranks. All must name the same `purpose`.
    pub fn all_gather(&self, purpose: &str, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        if self.size == 1 {
            return Ok(vec![own]);
        }
        let tag = tag(purpose);
        self.enqueue(move |endpoint| endpoint.rendezvous(tag, own)).wait().map_err(Error::other)
    }

    /// Replaces each of `values` by its sum over the ranks.
    pub fn all_reduce(&self, values: &mut [f64]) -> Result<()> {
        if self.size > 1 {
            let (tag, buffer) = (tag(("sum", values.len())), SumBuffer::F64(values.to_vec()));
            let sums = self.enqueue(move |endpoint| endpoint.all_reduce(tag, buffer)).wait().map_err(Error::other)?;
            bytemuck::cast_slice_mut(values).copy_from_slice(sums.bytes());
        }
        Ok(())
    }

    /// Starts the all-reduce of one bucket of a train step. If it fails, so do those of the step's later buckets, until
    /// the step has been [aborted](Self::abort_step).
    pub(super) fn start_bucket(&self, tag: u64, buffer: SumBuffer) -> Pending<SumBuffer> {
        self.enqueue(move |endpoint| {
            endpoint.all_reduce(tag, buffer).inspect_err(|_| endpoint.is_in_failed_step = true)
        })
    }

    /// As [`start_bucket`](Self::start_bucket), for a bucket that goes from GPU to GPU. Only the rendezvous happens on the
    /// host, and then `dispatch` queues the all-reduce on the device.
    pub(super) fn start_bucket_on_device(&self, tag: u64, dispatch: Dispatch) -> Pending<Box<dyn Any + Send>> {
        self.enqueue(move |endpoint| {
            endpoint.rendezvous(tag, Vec::new()).inspect_err(|_| endpoint.is_in_failed_step = true)?;
            dispatch().map_err(|fault| fault.to_string())
        })
    }

    /// Ends a step that has failed. If the failure is this rank's own, the others' step fails with `cause`.
    pub(super) fn abort_step(&self, cause: &str) {
        let cause = cause.into();
        self.enqueue(|endpoint| {
            let others_know = take(&mut endpoint.is_in_failed_step);
            if others_know { Ok(()) } else { endpoint.announce_failure(cause) }
        });
    }

    /// Gives `outcome` back if it is `Ok` on every rank, and else an error on each.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        match &outcome {
            Ok(_) => drop(self.all_gather("agree", Vec::new())?),
            Err(error) => self.abort_step(&error.to_string()),
        }
        outcome
    }

    /// Does `work` on rank 0 while the others wait. They get `None`, or its error.
    pub fn on_rank_0<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        self.agree(if self.rank == 0 { work().map(Some) } else { Ok(None) })
    }

    /// Makes the others' next collective fail with `error`, unless the last one has just failed on all ranks.
    pub fn report_failure(&self, error: &Error) {
        let cause = error.to_string();
        self.enqueue(|endpoint| {
            let others_know = endpoint.last_failure.is_some();
            if others_know { Ok(()) } else { endpoint.announce_failure(cause) }
        });
    }

    /// Tells the others that this rank is leaving, and ends the communicator's thread.
    pub(super) fn leave(&self) {
        self.enqueue(|endpoint| {
            endpoint.has_left = true;
            endpoint.is_in_failed_step = false;
            endpoint.rendezvous(LEAVING, Vec::new())
        });
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator").field("rank", &self.rank).field("size", &self.size).finish_non_exhaustive()
    }
}

/// This rank's side of the protocol, which lives on the communicator's thread.
struct Endpoint {
    transport: Box<dyn Transport>,
    rank: usize,
    /// The failure that a rank announced at the last rendezvous, if one did. The group can go on after it.
    last_failure: Option<CollectiveError>,
    /// Whether that failure came during a train step which this rank has not aborted yet. The failed rank will not send
    /// the step's remaining buckets, so those must fail here without a rendezvous.
    is_in_failed_step: bool,
    /// Why there will be no more collectives: a rank has left, or the ranks are out of step. All ranks learn it at the
    /// same rendezvous.
    fatal_error: Option<CollectiveError>,
    has_left: bool,
}

impl Endpoint {
    fn new(transport: Box<dyn Transport>, rank: usize) -> Self {
        Self { transport, rank, last_failure: None, is_in_failed_step: false, fatal_error: None, has_left: false }
    }

    fn serve(&mut self, queued: &Receiver<QueuedCollective>) {
        while !self.has_left
            && let Some(collective) = queued.receive()
        {
            collective(self);
        }
    }

    /// Waits for the other ranks, checks that all have the same tag, and gives each rank's payload.
    fn rendezvous(&mut self, tag: u64, mut payload: Vec<u8>) -> Result<Vec<Vec<u8>>, CollectiveError> {
        let failure_of_this_step = self.last_failure.as_ref().filter(|_| self.is_in_failed_step);
        if let Some(error) = self.fatal_error.as_ref().or(failure_of_this_step) {
            return Err(error.clone());
        }

        let (mut tags, mut payloads) = (Vec::new(), Vec::new());
        for (rank, [tag, len]) in self.transport.all_gather([tag, payload.len() as u64]).into_iter().enumerate() {
            let mut bytes = if rank == self.rank { take(&mut payload) } else { vec![0; len as usize] };
            if len > 0 {
                self.transport.broadcast(rank, &mut bytes);
            }
            tags.push(tag);
            payloads.push(bytes);
        }

        let first_rank_with = |wanted: u64| tags.iter().position(|&tag| tag == wanted);
        let describe_failure =
            |rank: usize| format!("rank {rank} failed: {}", String::from_utf8_lossy(&payloads[rank]));
        self.last_failure = first_rank_with(FAILED).map(describe_failure);
        self.fatal_error = first_rank_with(LEAVING).map(|rank| format!("rank {rank} has left the group"));
        if let Some(error) = self.last_failure.as_ref().or(self.fatal_error.as_ref()) {
            return Err(error.clone());
        }
        if let Some(rank) = tags.iter().position(|&tag| tag != tags[0]) {
            let error = format!(
                "ranks 0 and {rank} are out of step: all must make the same calls in the same order, with the same \
                 parameters and a gradient for the same ones"
            );
            self.fatal_error = Some(error.clone());
            return Err(error);
        }
        Ok(payloads)
    }

    fn all_reduce(&mut self, tag: u64, mut buffer: SumBuffer) -> Result<SumBuffer, CollectiveError> {
        self.rendezvous(tag, Vec::new())?;
        self.transport.all_reduce(&mut buffer);
        Ok(buffer)
    }

    fn announce_failure(&mut self, cause: String) -> Result<(), CollectiveError> {
        self.rendezvous(FAILED, cause.into_bytes()).map(drop)
    }
}
