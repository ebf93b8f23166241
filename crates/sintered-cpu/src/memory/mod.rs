//! Host memory for tensors: 64-byte aligned blocks that are recycled through a bounded cache.
//!
//! A recycled block keeps its old contents, so its bytes are always initialised but never zeroed twice.

mod block;
mod pages;
mod recycler;
mod shared_cache;

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use block::{MemoryBlock, SizeClass};
use recycler::Recycler;
use sintered_ir::Fault;
use sintered_ir::backend::Memory;

/// An operand of this many bytes comes from beyond the second-level cache.
pub(crate) const STREAMED_BYTES: usize = 256 << 10;

/// Blocks are freed once they have sat unused for 10 to 20 seconds.
static RECYCLER: Recycler = Recycler::new(Duration::from_secs(10));

/// Gives the blocks that are kept for reuse back to the system.
pub fn empty_cache() {
    RECYCLER.empty();
}

/// Bytes with arbitrary contents, aligned to 64.
pub(crate) struct HostBuffer {
    block: MemoryBlock,
    class: SizeClass,
    len: usize,
}

impl HostBuffer {
    pub fn new(len: usize) -> Result<Self, Fault> {
        if len > isize::MAX as usize / 2 {
            return Err(Fault::OutOfMemory(len));
        }
        let (class, block) = RECYCLER.take(SizeClass::of(len)).ok_or(Fault::OutOfMemory(len))?;
        Ok(Self { block, class, len })
    }

    /// A large buffer, if the cache has one that is idle.
    pub fn recycled(len: usize) -> Option<Self> {
        let (class, block) = RECYCLER.take_idle(SizeClass::of(len.min(isize::MAX as usize / 2)))?;
        Some(Self { block, class, len })
    }
}

impl Drop for HostBuffer {
    #[inline(never)]
    fn drop(&mut self) {
        RECYCLER.give_back(self.class, std::mem::replace(&mut self.block, MemoryBlock::Heap(Box::default())));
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
    use super::block::{LINE, MAPPED_BYTES};
    use super::*;

    #[test]
    fn buffers_are_aligned_and_impossible_sizes_are_errors() {
        for len in [0, 1, 1000, MAPPED_BYTES, 2 * pages::HUGE_PAGE + 4] {
            let buffer = HostBuffer::new(len).unwrap();
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % LINE), (len, 0));
        }
        assert!(matches!(HostBuffer::new(1 << 60), Err(Fault::OutOfMemory(_))));
    }
}
