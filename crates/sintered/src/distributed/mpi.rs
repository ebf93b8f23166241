//! The transport for ranks that are the processes of an MPI job. All MPI calls are made on the communicator's
//! thread.

use std::thread;
use std::time::{Duration, Instant};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};

use super::transport::{Connection, SumBuffer, Transport};
use crate::{Error, Result};

/// The most elements of one call. MPI counts in `i32`, and the sums of so few stay in cache until they are copied back.
const CHUNK: usize = 1 << 18;
/// MPI's own waits spin, which takes a core from the backward pass. Ours spin this long, and then sleep between polls.
const SPIN: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

struct MpiTransport {
    world: SimpleCommunicator,
    /// Dropping it ends MPI.
    _universe: Universe,
    /// Room for the sums of one chunk, aligned for either float type.
    sums: Vec<u64>,
}

pub(super) fn connect() -> Result<Connection> {
    let (universe, _) = mpi::initialize_with_threading(Threading::Funneled)
        .ok_or_else(|| Error::invalid("Group::mpi", "MPI can be started only once in a process"))?;
    let world = universe.world();
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    let transport = Box::new(MpiTransport { world, _universe: universe, sums: vec![0; CHUNK] });
    Ok(Connection { transport, rank, size })
}

impl MpiTransport {
    fn all_reduce_as<T: Equivalence + bytemuck::Pod>(&mut self, buffer: &mut [T]) {
        for chunk in buffer.chunks_mut(CHUNK) {
            let sums = &mut bytemuck::cast_slice_mut::<u64, T>(&mut self.sums)[..chunk.len()];
            self.world.all_reduce_into(&*chunk, sums, SystemOperation::sum());
            chunk.copy_from_slice(sums);
        }
    }
}

impl Transport for MpiTransport {
    fn all_gather(&mut self, own: [u64; 2]) -> Vec<[u64; 2]> {
        let (mut all, began) = (vec![[0; 2]; self.world.size() as usize], Instant::now());
        mpi::request::scope(|scope| {
            let mut request = self.world.immediate_all_gather_into(scope, &own[..], all.as_flattened_mut());
            while let Err(unfinished) = request.test() {
                request = unfinished;
                if began.elapsed() > SPIN {
                    thread::sleep((began.elapsed() / 16).min(LONGEST_SLEEP));
                }
            }
        });
        all
    }

    fn broadcast(&mut self, root: usize, bytes: &mut [u8]) {
        let root = self.world.process_at_rank(root as i32);
        bytes.chunks_mut(16 * CHUNK).for_each(|chunk| root.broadcast_into(chunk));
    }

    fn all_reduce(&mut self, buffer: &mut SumBuffer) {
        match buffer {
            SumBuffer::F32(buffer) => self.all_reduce_as(buffer),
            SumBuffer::F64(buffer) => self.all_reduce_as(buffer),
        }
    }
}
