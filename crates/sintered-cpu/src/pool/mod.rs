//! The thread pool. A *job* is a number of *chunks*, fixed by the caller; which thread runs which is left to chance.

mod disjoint;
mod slices;
mod workers;

pub(crate) use disjoint::Disjoint;
pub(crate) use slices::{for_each_chunk, for_each_chunk_pair};
pub use workers::{MAX_THREADS, num_threads, set_num_threads};
pub(crate) use workers::{StayAwake, run};
