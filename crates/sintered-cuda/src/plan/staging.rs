//! Decides the address that the kernels use for each buffer in one call, and copies to and from the staging buffers.
//!
//! A call lays the workspace out in four regions:
//!
//! ```text
//! | arena | scratch memory | host block: error flag, inputs from the host | staging buffers |
//! ```
//!
//! The offsets are the same in every call that stages the same buffers, so a captured graph finds everything again.

use super::buffers::{ARENA, BufferRole, BufferTable};
use super::tracking::{CallerLocation, TrackedBuffer};
use crate::commands::{Binding, Bindings};
use crate::driver::{Address, Result, Stream};
use crate::recipe::{SCRATCH_ALIGNMENT, VECTOR_BYTES};

/// The offsets of the regions that follow the arena, and the size of all four.
pub struct WorkspaceLayout {
    scratch: usize,
    host_block: usize,
    staging: usize,
    pub total_bytes: usize,
}

/// The addresses of the regions.
pub struct WorkspaceRegions {
    arena: Address,
    pub scratch: Address,
    /// The error flag is at its start.
    pub host_block: Address,
    staging: Address,
}

impl WorkspaceLayout {
    /// For a workspace that starts at this address.
    pub fn at(&self, start: Address) -> WorkspaceRegions {
        WorkspaceRegions {
            arena: start,
            scratch: start + self.scratch as Address,
            host_block: start + self.host_block as Address,
            staging: start + self.staging as Address,
        }
    }
}

/// Which buffers one call stages.
pub struct Staging<'a> {
    pub buffers: &'a BufferTable,
    /// Where the caller has put each of them.
    pub tracked: &'a [TrackedBuffer],
    /// Whether the call will replay a graph.
    pub use_graph: bool,
}

/// A buffer that the kernels reach through a staging buffer.
struct StagedBuffer {
    number: usize,
    /// The address of the caller's tensor.
    tensor: Address,
}

impl Staging<'_> {
    /// A tensor is staged for one of two reasons. It keeps moving, which matters only to a graph. Or it is a view that
    /// starts at an unaligned address, which matters always, since a plan's kernels are compiled for aligned buffers.
    fn staged(&self) -> impl Iterator<Item = StagedBuffer> {
        self.tracked.iter().enumerate().filter_map(|(number, tracked)| {
            let CallerLocation::Device(tensor) = tracked.location else { return None };
            let would_invalidate_graph = self.use_graph && tracked.keeps_moving;
            let is_unaligned = !tensor.is_multiple_of(VECTOR_BYTES as Address);
            (would_invalidate_graph || is_unaligned).then_some(StagedBuffer { number, tensor })
        })
    }

    pub fn workspace_layout(&self, scratch_bytes: usize, host_block_bytes: usize) -> WorkspaceLayout {
        let scratch = self.buffers.padded_bytes(ARENA);
        let host_block = scratch + scratch_bytes;
        let staging = host_block + host_block_bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        let staged_bytes: usize = self.staged().map(|staged| self.buffers.padded_bytes(staged.number)).sum();
        WorkspaceLayout { scratch, host_block, staging, total_bytes: staging + staged_bytes }
    }

    /// Fills `addresses` with the address that the kernels are to use for each buffer.
    pub fn assign_addresses(&self, regions: &WorkspaceRegions, addresses: &mut Vec<Binding>) {
        addresses.clear();
        addresses.extend(self.tracked.iter().map(|tracked| match tracked.location {
            CallerLocation::Device(tensor) => Binding::at(tensor),
            CallerLocation::HostBlock(offset) => Binding::at(regions.host_block + offset as Address),
        }));
        addresses[ARENA] = Binding::at(regions.arena);
        let mut next_free = regions.staging;
        for staged in self.staged() {
            addresses[staged.number] = Binding::at(next_free);
            next_free += self.buffers.padded_bytes(staged.number) as Address;
        }
    }

    /// Queues a copy into each staging buffer that the kernels read: those of inputs and of state.
    ///
    /// # Safety
    /// The bindings must come from [`Staging::assign_addresses`], and the caller's tensors must be alive.
    pub unsafe fn copy_in(&self, stream: Stream, bindings: &Bindings<'_>) -> Result {
        for StagedBuffer { number, tensor } in self.staged() {
            let info = self.buffers.all[number];
            if matches!(info.role, BufferRole::Input | BufferRole::State) {
                // SAFETY: the caller's promise.
                unsafe { stream.copy(tensor, bindings.buffers[number].address, info.bytes)? };
            }
        }
        Ok(())
    }

    /// Queues a copy out of each staging buffer that the kernels write: those of state and of results.
    ///
    /// # Safety
    /// As for [`Staging::copy_in`].
    pub unsafe fn copy_out(&self, stream: Stream, bindings: &Bindings<'_>) -> Result {
        for StagedBuffer { number, tensor } in self.staged() {
            let info = self.buffers.all[number];
            if matches!(info.role, BufferRole::State | BufferRole::Result) {
                // SAFETY: the caller's promise.
                unsafe { stream.copy(bindings.buffers[number].address, tensor, info.bytes)? };
            }
        }
        Ok(())
    }
}
