//! Follows the address of each of the caller's tensors from call to call, to learn which of them keep moving.
//!
//! A CUDA graph can use a tensor in place only while its address stays the same. One move costs a new capture, which is
//! fine if it is rare, as when a checkpoint replaces a parameter. A tensor that moves twice in a short time is expected
//! to go on moving, and is better copied to a staging buffer.

use sintered_ir::Invalid;
use sintered_ir::backend::Memory;
use smallvec::SmallVec;

use super::buffers::{BufferRole, BufferTable};
use crate::driver::Address;
use crate::error_flag::CallId;
use crate::host_block::HostBlock;
use crate::memory::{Allocator, Buffer, checked_slice};

/// A tensor *keeps moving* once it has moved twice within this many calls, and until it has stayed put for as many.
const MOVE_WINDOW_CALLS: u64 = 64;

/// Where the caller has put the contents of a buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum CallerLocation {
    Device(Address),
    /// In host memory, from which it has been copied to this offset of the host block.
    HostBlock(usize),
}

/// What is known of one buffer, as of the latest call.
#[derive(Clone, Copy)]
pub struct TrackedBuffer {
    pub location: CallerLocation,
    pub keeps_moving: bool,
    /// The number of the call in which its address last changed.
    last_move: u64,
}

impl TrackedBuffer {
    /// Its first real address will count as a move. So within the first window, one move is enough to keep moving, and
    /// a new batch is staged from the second call on.
    const UNSEEN: Self = Self { location: CallerLocation::Device(0), keeps_moving: false, last_move: 0 };

    /// Notes the location in the call with this number, counting from 1.
    fn observe(&mut self, location: CallerLocation, call: u64) {
        // An input on the host reaches the same part of the workspace in every call, so it never moves.
        let is_on_device = matches!(location, CallerLocation::Device(_));
        let moves_now = is_on_device && location != self.location;
        let moved_recently = call > 1 && call - self.last_move <= MOVE_WINDOW_CALLS;
        self.keeps_moving = is_on_device && moved_recently && (moves_now || self.keeps_moving);
        self.location = location;
        if moves_now {
            self.last_move = call;
        }
    }
}

pub struct BufferTracker {
    /// One for each buffer of the [`BufferTable`]. The arena's is never updated.
    pub tracked: Vec<TrackedBuffer>,
    /// It holds the latest call's inputs that were in host memory.
    pub host_block: HostBlock,
    calls: u64,
}

/// What a call needs of its tensors after it has been queued, in order to pass failures on to their readers.
pub struct SeenTensors<'a> {
    /// The outputs that are new tensors.
    pub results: SmallVec<[&'a mut Buffer; 8]>,
    /// The latest call that could fail among those that the inputs were computed from.
    pub inputs_depend_on: CallId,
}

impl BufferTracker {
    pub fn new(buffers: &BufferTable) -> Self {
        Self { tracked: vec![TrackedBuffer::UNSEEN; buffers.all.len()], host_block: HostBlock::new(), calls: 0 }
    }

    pub fn is_first_call(&self) -> bool {
        self.calls <= 1
    }

    /// The numbers of the buffers that keep moving.
    pub fn moving_buffers(&self) -> impl Iterator<Item = usize> {
        (0..self.tracked.len()).filter(|&buffer| self.tracked[buffer].keeps_moving)
    }

    /// Notes where a new call's tensors are, and checks that each is on the right device and large enough. Inputs in
    /// host memory are copied to the host block. Each input comes with the offset at which it starts in its memory.
    pub fn observe_call<'a>(
        &mut self,
        allocator: &Allocator,
        buffers: &BufferTable,
        inputs: &mut dyn Iterator<Item = (&'a dyn Memory, usize)>,
        outputs: &mut dyn Iterator<Item = &'a mut dyn Memory>,
    ) -> Result<SeenTensors<'a>, Invalid> {
        self.calls += 1;
        self.host_block.clear();
        let mut seen = SeenTensors { results: SmallVec::new(), inputs_depend_on: CallId::NONE };
        for (index, info) in buffers.all.iter().enumerate() {
            let missing = || Invalid(format!("buffer {index} of the plan is missing"));
            let location = match info.role {
                BufferRole::Arena => continue,
                BufferRole::Input => {
                    let (memory, offset) = inputs.next().ok_or_else(missing)?;
                    if let Some(host) = memory.host() {
                        CallerLocation::HostBlock(self.host_block.push(checked_slice(host, offset, info.bytes)?))
                    } else {
                        let buffer = allocator.downcast(memory)?;
                        seen.inputs_depend_on = seen.inputs_depend_on.max(buffer.depends_on);
                        CallerLocation::Device(buffer.checked_address(offset, info.bytes)?)
                    }
                }
                BufferRole::State | BufferRole::Result => {
                    let buffer = allocator.downcast_mut(outputs.next().ok_or_else(missing)?)?;
                    let address = buffer.checked_address(0, info.bytes)?;
                    if info.role == BufferRole::Result {
                        seen.results.push(buffer);
                    }
                    CallerLocation::Device(address)
                }
            };
            self.tracked[index].observe(location, self.calls);
        }
        Ok(seen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The calls, counting from 1, after which a buffer at these addresses keeps moving.
    fn calls_in_which_it_keeps_moving(addresses: impl IntoIterator<Item = Address>) -> Vec<u64> {
        let mut buffer = TrackedBuffer::UNSEEN;
        let mut keeps_moving = |&(call, address): &(u64, Address)| {
            buffer.observe(CallerLocation::Device(address), call);
            buffer.keeps_moving
        };
        (1..).zip(addresses).filter(&mut keeps_moving).map(|(call, _)| call).collect()
    }

    #[test]
    fn a_tensor_that_is_replaced_once_after_a_long_time_is_still_used_in_place() {
        assert_eq!(calls_in_which_it_keeps_moving([[512; 100], [1024; 100]].concat()), [0; 0]);
    }

    #[test]
    fn a_tensor_keeps_moving_from_its_second_move_until_it_has_stayed_put() {
        let addresses = [512].into_iter().chain([1024; 100]);
        assert_eq!(calls_in_which_it_keeps_moving(addresses), Vec::from_iter(2..=2 + MOVE_WINDOW_CALLS));
    }
}
