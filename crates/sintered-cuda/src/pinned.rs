//! Pinned (page-locked) host memory, and the pool of it that large uploads pass through.
//!
//! The device reads pinned memory by itself, so the host need not wait for an upload, and kernels can run meanwhile.

use std::collections::VecDeque;
use std::ptr::NonNull;

use parking_lot::Mutex;

use crate::driver::{Address, Event, Result, Stream, output, sys};

/// The driver puts a copy of up to this size into the stream itself, and returns at once.
pub const MAX_INLINE_BYTES: usize = 64 << 10;
/// Longer uploads are cut into chunks, so that filling one chunk overlaps sending the one before.
const CHUNK_BYTES: usize = 8 << 20;
/// The most pinned memory that a device keeps for each size of chunk.
const MAX_POOLED_BYTES: usize = 64 << 20;

/// Host memory that the device can address. It is kept until the process ends.
pub struct Pinned {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its bytes.
unsafe impl Send for Pinned {}

impl Pinned {
    /// The context must be bound.
    pub fn zeroed(len: usize) -> Result<Self> {
        // SAFETY: the call writes the address of `len` bytes.
        unsafe {
            let start = output(|start| sys::cuMemHostAlloc(start, len, sys::CU_MEMHOSTALLOC_DEVICEMAP))?.cast::<u8>();
            start.write_bytes(0, len);
            Ok(Self { start: NonNull::new_unchecked(start), len })
        }
    }

    /// The address, which is the same on the host and on the device.
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

struct UsedChunk {
    memory: Pinned,
    /// The end of the copy that last read it.
    sent: Event,
}

/// The chunks that earlier uploads used, oldest first.
#[derive(Default)]
pub struct PinnedPool(Mutex<VecDeque<UsedChunk>>);

impl PinnedPool {
    /// Queues a copy to the device on `stream`. `from` may change as soon as this returns.
    ///
    /// # Safety
    /// `to` must have room, and the context must be bound.
    pub unsafe fn upload(&self, from: &[u8], to: Address, stream: Stream) -> Result {
        if from.len() <= MAX_INLINE_BYTES {
            // SAFETY: the caller's promise.
            return unsafe { stream.upload(from, to) };
        }
        for (bytes, to) in from.chunks(CHUNK_BYTES).zip((to..).step_by(CHUNK_BYTES)) {
            let memory = self.idle_chunk(bytes.len())?;
            // SAFETY: the chunk is idle and long enough, and is not written again until the event has completed.
            unsafe {
                memory.start().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                stream.upload(std::slice::from_raw_parts(memory.start(), bytes.len()), to)?;
            }
            let sent = stream.record_event()?;
            self.0.lock().push_back(UsedChunk { memory, sent });
        }
        Ok(())
    }

    /// A chunk of at least `len` bytes that no copy is reading.
    fn idle_chunk(&self, len: usize) -> Result<Pinned> {
        let len = len.next_power_of_two().max(2 * MAX_INLINE_BYTES);
        match self.take_reusable(len) {
            Some(UsedChunk { memory, sent }) => sent.synchronize().map(|()| memory),
            None => Pinned::zeroed(len),
        }
    }

    /// The oldest chunk of this size, if it has been sent, or if the pool is so full that it must be waited for.
    fn take_reusable(&self, len: usize) -> Option<UsedChunk> {
        let mut chunks = self.0.lock();
        let has_size = |chunk: &UsedChunk| chunk.memory.len == len;
        let oldest = chunks.iter().position(has_size)?;
        let pool_is_full = chunks.iter().filter(|chunk| has_size(chunk)).count() * len >= MAX_POOLED_BYTES;
        if pool_is_full || chunks[oldest].sent.has_completed() { chunks.remove(oldest) } else { None }
    }
}
