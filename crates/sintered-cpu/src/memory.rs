//! Host memory for tensors: 64-byte aligned blocks that are recycled through a bounded cache.
//!
//! A recycled block keeps its old contents, so its bytes are always initialised but never zeroed twice. The cache holds
//! no more than brings the total to a quarter above the peak in use, and lets go of blocks that sit unused.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sintered_ir::Fault;
use sintered_ir::backend::Memory;

use crate::pages::Pages;

const LINE: usize = 64;
/// An operand of this many bytes comes from beyond the second-level cache.
pub(crate) const STREAMED_BYTES: usize = 256 << 10;
/// Blocks of this size or more are mapped, so that freeing them returns their pages to the system.
const MAPPED_BYTES: usize = 128 << 10;
/// The cache may always hold this much.
const ALLOWANCE: usize = 16 << 20;
/// How often the peak is forgotten, and the blocks that stayed unused since the time before are freed.
const TRIM_INTERVAL: Duration = Duration::from_secs(30);
const CLASSES: usize = 4 * usize::BITS as usize;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; LINE]);

// SAFETY: a line is bytes, as many as its alignment, so it has no padding and any bits are valid.
unsafe impl bytemuck::Zeroable for CacheLine {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for CacheLine {}

enum MemoryBlock {
    Heap(Box<[CacheLine]>),
    Mapped(Pages),
}

impl MemoryBlock {
    fn new(capacity: usize) -> Option<Self> {
        if capacity < MAPPED_BYTES {
            return bytemuck::allocation::try_zeroed_slice_box(capacity / LINE).ok().map(Self::Heap);
        }
        Pages::new(capacity).map(Self::Mapped)
    }
}

/// The size class of a request, and that class's capacity. There are four classes for each doubling.
fn classify(bytes: usize) -> (usize, usize) {
    let lines = bytes.div_ceil(LINE).max(1);
    let shift = (lines - 1).checked_ilog2().unwrap_or(0).saturating_sub(2) as usize;
    let steps = lines.div_ceil(1 << shift);
    (4 * shift + steps - 1, (steps << shift) * LINE)
}

struct IdleBlock {
    block: MemoryBlock,
    capacity: usize,
    /// The cache's clock when it was given back.
    since: u64,
}

struct BlockCache {
    /// For each class, oldest first.
    idle: [VecDeque<IdleBlock>; CLASSES],
    idle_bytes: usize,
    used_bytes: usize,
    peak_bytes: usize,
    /// Counts the blocks given back.
    clock: u64,
    last_trim: Option<(Instant, u64)>,
}

static CACHE: Mutex<BlockCache> = Mutex::new(BlockCache {
    idle: [const { VecDeque::new() }; CLASSES],
    idle_bytes: 0,
    used_bytes: 0,
    peak_bytes: 0,
    clock: 0,
    last_trim: None,
});

impl BlockCache {
    fn take(&mut self, class: usize, capacity: usize) -> Option<MemoryBlock> {
        let block = match self.idle[class].pop_back() {
            Some(idle) => {
                self.idle_bytes -= capacity;
                idle.block
            }
            None => self.allocate(capacity)?,
        };
        self.used_bytes += capacity;
        self.peak_bytes = self.peak_bytes.max(self.used_bytes);
        Some(block)
    }

    fn allocate(&mut self, capacity: usize) -> Option<MemoryBlock> {
        let used = self.used_bytes + capacity;
        let peak = self.peak_bytes.max(used);
        let room = peak - used + ALLOWANCE.max(peak / 4);
        self.evict_while(&|cache, _| cache.idle_bytes > room);
        MemoryBlock::new(capacity).or_else(|| {
            self.evict_while(&|_, _| true);
            MemoryBlock::new(capacity)
        })
    }

    fn give_back(&mut self, class: usize, capacity: usize, block: MemoryBlock) {
        self.clock += 1;
        self.used_bytes -= capacity;
        self.idle_bytes += capacity;
        self.idle[class].push_back(IdleBlock { block, capacity, since: self.clock });
        if capacity >= MAPPED_BYTES || self.clock.is_multiple_of(1024) {
            self.trim();
        }
    }

    fn trim(&mut self) {
        let (time, clock) = *self.last_trim.get_or_insert_with(|| (Instant::now(), self.clock));
        if time.elapsed() > TRIM_INTERVAL {
            self.evict_while(&|_, since| since <= clock);
            self.peak_bytes = self.used_bytes + self.idle_bytes;
            self.last_trim = None;
        }
    }

    /// When the block that has been idle longest became so, and its class.
    fn oldest(&self) -> Option<(u64, usize)> {
        (0..CLASSES).filter_map(|class| Some((self.idle[class].front()?.since, class))).min()
    }

    /// Frees the oldest block for as long as `wanted` says so, given when that block became idle.
    #[inline(never)]
    fn evict_while(&mut self, wanted: &dyn Fn(&Self, u64) -> bool) {
        while let Some((since, class)) = self.oldest()
            && wanted(self, since)
        {
            self.idle_bytes -= self.idle[class].pop_front().map_or(0, |idle| idle.capacity);
        }
    }
}

/// Gives the blocks that are kept for reuse back to the system.
pub fn empty_cache() {
    CACHE.lock().evict_while(&|_, _| true);
}

/// Bytes with arbitrary contents, aligned to 64.
pub(crate) struct HostBuffer {
    block: MemoryBlock,
    len: usize,
}

impl HostBuffer {
    pub fn new(len: usize) -> Result<Self, Fault> {
        if len > isize::MAX as usize / 2 {
            return Err(Fault::OutOfMemory(len));
        }
        let (class, capacity) = classify(len);
        let block = CACHE.lock().take(class, capacity).ok_or(Fault::OutOfMemory(len))?;
        Ok(Self { block, len })
    }
}

impl Drop for HostBuffer {
    #[inline(never)]
    fn drop(&mut self) {
        let (class, capacity) = classify(self.len);
        CACHE.lock().give_back(class, capacity, std::mem::replace(&mut self.block, MemoryBlock::Heap(Box::default())));
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.block {
            MemoryBlock::Heap(lines) => &bytemuck::cast_slice(lines)[..self.len],
            MemoryBlock::Mapped(pages) => &pages.as_slice()[..self.len],
        }
    }
}

impl DerefMut for HostBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.block {
            MemoryBlock::Heap(lines) => &mut bytemuck::cast_slice_mut(lines)[..self.len],
            MemoryBlock::Mapped(pages) => &mut pages.as_mut_slice()[..self.len],
        }
    }
}

impl Memory for HostBuffer {
    fn size(&self) -> usize {
        self.len
    }

    fn host(&self) -> Option<&[u8]> {
        Some(self)
    }

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_has_one_capacity_that_wastes_at_most_a_quarter() {
        let mut capacities = [None; CLASSES];
        for bytes in (0..100_000).chain((17..62).map(|shift| (1 << shift) + 1)) {
            let (class, capacity) = classify(bytes);
            assert!(capacity >= bytes && capacity <= bytes + bytes / 4 + LINE, "{bytes} bytes get {capacity}");
            assert_eq!(*capacities[class].get_or_insert(capacity), capacity);
        }
    }

    #[test]
    fn buffers_are_aligned_and_impossible_sizes_are_errors() {
        for len in [0, 1, 1000, MAPPED_BYTES, 2 * crate::pages::HUGE_PAGE + 4] {
            let buffer = HostBuffer::new(len).unwrap();
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % LINE), (len, 0));
        }
        assert!(matches!(HostBuffer::new(1 << 60), Err(Fault::OutOfMemory(_))));
    }
}
