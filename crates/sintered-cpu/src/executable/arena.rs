//! Finds the arena for one call of a plan.
//!
//! The buffer cache is the pool of arenas: concurrent calls each take one, and a later call gets it back. But plans for
//! many lengths would ask for blocks of many sizes, which push each other out of that cache, and each new block costs a
//! page fault for every page. So a call borrows the largest arena that its thread has needed lately.

use std::cell::Cell;
use std::time::{Duration, Instant};

use sintered_ir::Fault;

use crate::memory::HostBuffer;

/// The cache has room for smaller arenas of every size, and their plans are too quick to read the clock.
const MIN_BORROWING_BYTES: usize = 1 << 20;
/// An arena is borrowed for this long after a plan last needed half of it. It then falls idle, and is freed.
const LENT_FOR: Duration = Duration::from_secs(10);

thread_local! {
    /// The bytes of the largest recent arena, and when a plan last needed half of them.
    static LARGEST: Cell<Option<(usize, Instant)>> = const { Cell::new(None) };
}

/// At least so many bytes.
pub(super) fn take(bytes: usize) -> Result<HostBuffer, Fault> {
    if bytes < MIN_BORROWING_BYTES {
        return HostBuffer::new(bytes);
    }
    let now = Instant::now();
    let lent = LARGEST.get().filter(|&(_, needed)| now - needed < LENT_FOR);
    let largest = lent.map_or(bytes, |(largest, _)| largest.max(bytes));
    if bytes >= largest / 2 {
        LARGEST.set(Some((largest, now)));
    }
    HostBuffer::recycled(largest).map_or_else(|| HostBuffer::new(bytes), Ok)
}
