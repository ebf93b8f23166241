//! A rank's membership of a job, and the collectives that run on the host.

use std::panic::resume_unwind;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use sintered_core::internal::{require, trace};

use super::{Communicator, threads};
use crate::{Generator, Result, Stateful, with_generator};

/// One rank's view of the ranks that train together.
///
/// Every rank must make the same collective calls in the same order. When one drops its group, also by returning an
/// error or panicking, the others' calls fail instead of waiting for it.
#[derive(Debug)]
pub struct Group {
    pub(crate) communicator: Communicator,
    /// The communicator's thread, if it must have finished before the process may end.
    thread: Option<JoinHandle<()>>,
}

impl Group {
    /// A rank on its own, for which every collective is free.
    pub const fn solo() -> Self {
        Self { communicator: Communicator::SOLO, thread: None }
    }

    /// Runs `rank` on `size` threads, each with its own group, and gives their results in the order of the ranks. Each
    /// builds its own model, usually on its own device. Their generators are seeded by one draw from this thread's.
    ///
    /// # Errors
    /// Unless `size` is from 1 to 1024; or with the error of the rank that failed first.
    ///
    /// # Panics
    /// If a rank does, once all have ended.
    pub fn in_threads<T: Send>(size: usize, rank: impl Fn(&Self) -> Result<T> + Sync) -> Result<Vec<T>> {
        require!((1..=1024).contains(&size), "Group::in_threads", "there can be 1 to 1024 ranks, not {size}");
        let mut communicators = Vec::new();
        for connect in threads::connectors(size) {
            communicators.push(Communicator::start(move || Ok(connect()))?.0);
        }
        let groups = communicators.into_iter().map(|communicator| Self { communicator, thread: None });

        let (seed, first_error) = (Generator::current().next_u64(), Mutex::new(None));
        let run = |group: Self| {
            let outcome = with_generator(&Generator::new(seed), || rank(&group));
            // The error is noted before the group is dropped, so it comes before the errors that the dropping causes.
            outcome.map_err(|error| _ = first_error.lock().get_or_insert(error)).ok()
        };
        let joined: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = groups.map(|group| scope.spawn(|| run(group))).collect();
            threads.into_iter().map(|thread| thread.join()).collect()
        });
        let results = joined.into_iter().filter_map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)));
        let results = results.collect();
        first_error.into_inner().map_or(Ok(results), Err)
    }

    /// Joins the MPI job that `mpirun` or `srun` started this process in. Without a launcher the job has one rank.
    /// Dropping the group ends MPI, and waits for the other ranks.
    ///
    /// # Errors
    /// If MPI has been started before in this process.
    #[cfg(feature = "mpi")]
    pub fn mpi() -> Result<Self> {
        Communicator::start(super::mpi::connect)
            .map(|(communicator, thread)| Self { communicator, thread: Some(thread) })
    }

    /// This rank's number, counted from 0.
    pub fn rank(&self) -> usize {
        self.communicator.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.communicator.size
    }

    /// An all-reduce: replaces each of `values` by its sum over the ranks.
    ///
    /// # Errors
    /// This and every other collective fails if a rank has failed, has left, or is making another call.
    #[track_caller]
    #[doc(alias = "all_reduce")]
    pub fn sum(&self, values: &mut [f64]) -> Result<()> {
        trace::forbid("Group::sum");
        self.communicator.all_reduce(values)
    }

    /// Whether `holds` is true on any rank, such as that it has been asked to stop.
    #[track_caller]
    pub fn any(&self, holds: bool) -> Result<bool> {
        let mut count = [f64::from(holds)];
        self.sum(&mut count)?;
        Ok(count[0] > 0.0)
    }

    /// Waits until every rank is here.
    pub fn barrier(&self) -> Result<()> {
        self.agree(Ok(()))
    }

    /// Gives `outcome` back if it is `Ok` on every rank, and else an error on all: for work that one rank does for the
    /// others, such as a download.
    #[track_caller]
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        trace::forbid("Group::agree");
        self.communicator.agree(outcome)
    }

    /// Gives `state` on every rank the values that it has on rank 0.
    ///
    /// # Errors
    /// If a rank's state has other names or shapes; the error lists them.
    #[track_caller]
    pub fn broadcast(&self, state: &(impl Stateful + ?Sized)) -> Result<()> {
        trace::forbid("Group::broadcast");
        if self.size() == 1 {
            return Ok(());
        }
        let values = self.communicator.broadcast_tensors("broadcast", || state.state_dict())?;
        self.agree(if self.rank() == 0 { Ok(()) } else { state.load_state_dict(values) })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.communicator.leave();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
