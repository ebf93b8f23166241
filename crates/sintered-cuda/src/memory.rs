//! Device memory: a caching allocator in front of the driver's stream-ordered pool, and the shared workspace.
//!
//! An allocation that is freed may still be in use by queued kernels. Its next owner's kernels are queued behind those,
//! on the same stream, so it can be handed out at once. The copy stream has no such order, so the allocations that it
//! fills are cached apart, each with an event that marks its last use.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};

use parking_lot::{Mutex, MutexGuard};
use sintered_ir::backend::Memory;
use sintered_ir::{Fault, Invalid, ensure};

use crate::driver::sys::{self, CUresult};
use crate::driver::{Address, Context, Event, Result, Stream, check};
use crate::error_flag::CallId;

/// Sizes are rounded up to a multiple of this.
const GRANULARITY: usize = 512;
/// The cache may hold this much even when little is in use.
const MIN_CACHE_BYTES: usize = 64 << 20;
/// With this many allocations of a size waiting for their last use, an upload waits for the oldest and takes no more.
const MAX_WAITING_UPLOADS: usize = 4;
/// The workspace grows by multiples of this, since CUDA graphs must be captured again whenever it moves.
const WORKSPACE_GRANULARITY: usize = 256 << 10;

/// How much of a device's memory this process takes, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// By tensors and workspaces.
    pub in_use: usize,
    /// The most that `in_use` has been.
    pub peak: usize,
    /// By freed allocations that are kept for reuse.
    pub cached: usize,
}

struct Allocation {
    address: Address,
    size: usize,
    /// Only for an allocation that the copy stream fills: its last use by kernels.
    last_use: Option<Event>,
}

#[derive(Default)]
struct Cache {
    usage: Usage,
    /// By size and then address, so that a loop which frees all that it takes gets the same addresses on each turn.
    for_kernels: BTreeMap<(usize, Address), Allocation>,
    /// Those that the copy stream has filled before, oldest first.
    for_uploads: VecDeque<Allocation>,
}

/// Whether an allocation of `size` bytes can serve a request without wasting more than a quarter.
fn serves(size: usize, wanted: usize) -> bool {
    (wanted..=wanted + wanted / 4).contains(&size)
}

impl Cache {
    fn take_for_kernels(&mut self, wanted: usize) -> Option<Allocation> {
        let (&smallest @ (size, _), _) = self.for_kernels.range((wanted, 0)..).next()?;
        if serves(size, wanted) { self.for_kernels.remove(&smallest) } else { None }
    }

    fn take_for_upload(&mut self, wanted: usize) -> Option<Allocation> {
        let fits = |allocation: &Allocation| serves(allocation.size, wanted);
        let oldest = self.for_uploads.iter().position(fits)?;
        let must_wait = self.for_uploads.iter().filter(|allocation| fits(allocation)).count() >= MAX_WAITING_UPLOADS;
        let is_idle = || self.for_uploads[oldest].last_use.as_ref().is_none_or(Event::has_completed);
        if must_wait || is_idle() { self.for_uploads.remove(oldest) } else { None }
    }

    /// The next allocation to give back to the driver. The largest go first.
    fn evict(&mut self) -> Option<Allocation> {
        let largest = self.for_kernels.pop_last().map(|(_, allocation)| allocation);
        let evicted = largest.or_else(|| self.for_uploads.pop_front())?;
        self.usage.cached -= evicted.size;
        Some(evicted)
    }
}

/// All the memory of one device.
pub struct Allocator {
    context: &'static Context,
    /// The stream that kernels run on.
    stream: Stream,
    copy_stream: Stream,
    cache: Mutex<Cache>,
    /// The workspace, while no call has borrowed it.
    idle_workspace: Mutex<Option<Buffer>>,
}

impl Allocator {
    pub fn new(context: &'static Context, stream: Stream, copy_stream: Stream) -> Self {
        Self { context, stream, copy_stream, cache: Mutex::default(), idle_workspace: Mutex::default() }
    }

    pub fn usage(&self) -> Usage {
        self.cache.lock().usage
    }

    pub fn reset_peak(&self) {
        let usage = &mut self.cache.lock().usage;
        usage.peak = usage.in_use;
    }

    /// A buffer with arbitrary contents, for work on the stream that kernels run on.
    pub fn allocate(&'static self, len: usize) -> Result<Buffer> {
        self.allocate_on(self.stream, len, Cache::take_for_kernels)
    }

    /// A buffer that the copy stream can fill without waiting for all queued kernels. The context must be bound.
    pub fn allocate_for_upload(&'static self, len: usize) -> Result<Buffer> {
        let mut buffer = self.allocate_on(self.copy_stream, len, Cache::take_for_upload)?;
        if let Some(allocation) = &mut buffer.allocation {
            match &allocation.last_use {
                Some(last_use) => self.copy_stream.wait(last_use)?,
                None => allocation.last_use = Some(self.copy_stream.record_event()?),
            }
        }
        Ok(buffer)
    }

    /// Borrows the workspace, grown to at least `bytes` bytes. The context must be bound.
    ///
    /// Calls borrow it one at a time, while they hold the device's queue. The exception is a plan that waits for other
    /// ranks: it keeps the workspace, so a call that runs meanwhile gets another.
    pub fn workspace(&'static self, bytes: usize) -> Result<Workspace> {
        let mut buffer = self.idle_workspace.lock().take();
        if buffer.as_ref().map_or(0, Buffer::len) < bytes {
            if let Some(outgrown) = buffer.take() {
                outgrown.free_uncached();
            }
            buffer = Some(self.allocate(bytes.next_multiple_of(WORKSPACE_GRANULARITY))?);
        }
        Ok(Workspace(buffer))
    }

    /// Gives all memory that is not in use back to the system.
    pub fn empty_cache(&self) -> Result {
        self.context.bind()?;
        let workspace = self.idle_workspace.lock().take();
        drop(workspace);
        self.shrink(&mut self.cache.lock(), 0);
        self.stream.synchronize()?;
        // SAFETY: the pool is the device's own.
        self.context.pool.map_or(Ok(()), |pool| check(unsafe { sys::cuMemPoolTrimTo(pool, 0) }))
    }

    /// `memory` as a buffer, if it is on this device.
    pub fn downcast<'a>(&self, memory: &'a dyn Memory) -> Result<&'a Buffer, Invalid> {
        let buffer = (memory as &dyn Any).downcast_ref::<Buffer>();
        buffer.filter(|buffer| std::ptr::eq(buffer.allocator, self)).ok_or_else(|| self.wrong_device())
    }

    pub fn downcast_mut<'a>(&self, memory: &'a mut dyn Memory) -> Result<&'a mut Buffer, Invalid> {
        let buffer = (memory as &mut dyn Any).downcast_mut::<Buffer>();
        buffer.filter(|buffer| std::ptr::eq(buffer.allocator, self)).ok_or_else(|| self.wrong_device())
    }

    fn wrong_device(&self) -> Invalid {
        Invalid(format!("expected memory of cuda:{}", self.context.number))
    }

    fn allocate_on(
        &'static self,
        stream: Stream,
        len: usize,
        take_cached: fn(&mut Cache, usize) -> Option<Allocation>,
    ) -> Result<Buffer> {
        let mut buffer = Buffer { allocator: self, allocation: None, len, depends_on: CallId::NONE };
        if len == 0 {
            return Ok(buffer);
        }
        let size = len.next_multiple_of(GRANULARITY);
        let mut cache = self.cache.lock();
        let allocation = match take_cached(&mut cache, size) {
            Some(allocation) => {
                cache.usage.cached -= allocation.size;
                allocation
            }
            None => MutexGuard::unlocked(&mut cache, || self.allocate_from_driver(size, stream))?,
        };
        cache.usage.in_use += allocation.size;
        cache.usage.peak = cache.usage.peak.max(cache.usage.in_use);
        buffer.allocation = Some(allocation);
        Ok(buffer)
    }

    /// If the device is full, this empties the cache and tries once more.
    fn allocate_from_driver(&self, size: usize, stream: Stream) -> Result<Allocation> {
        self.context.bind()?;
        let total = self.context.total_bytes;
        if size <= total {
            self.make_room(size);
            if let Some(allocation) = self.try_driver(size, stream)? {
                return Ok(allocation);
            }
            self.empty_cache()?;
            if let Some(allocation) = self.try_driver(size, stream)? {
                return Ok(allocation);
            }
        }
        let device = format!("cuda:{}", self.context.number);
        Err(Fault::DeviceFull { device, wanted: size, in_use: self.usage().in_use, total })
    }

    /// Keeps the process, with `size` more bytes in use, within a quarter above the most that it has had in use.
    fn make_room(&self, size: usize) {
        let mut cache = self.cache.lock();
        let in_use = cache.usage.in_use + size;
        let peak = cache.usage.peak.max(in_use);
        self.shrink(&mut cache, (peak + peak / 4 - in_use).max(MIN_CACHE_BYTES));
    }

    /// Gives cached allocations back to the driver until at most `keep` bytes are left.
    fn shrink(&self, cache: &mut Cache, keep: usize) {
        while cache.usage.cached > keep
            && let Some(allocation) = cache.evict()
        {
            self.free_to_driver(allocation);
        }
    }

    /// `None` if the device is full. The allocation can be used on `stream` at once.
    fn try_driver(&self, size: usize, stream: Stream) -> Result<Option<Allocation>> {
        let mut address = 0;
        // SAFETY: either call writes the address.
        let status = unsafe {
            match self.context.pool {
                Some(_) => sys::cuMemAllocAsync(&mut address, size, stream.0),
                None => sys::cuMemAlloc_v2(&mut address, size),
            }
        };
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Ok(None);
        }
        check(status).map(|()| Some(Allocation { address, size, last_use: None }))
    }

    /// A failure here means that the context is lost, which every later call reports.
    fn free_to_driver(&self, allocation: Allocation) {
        // SAFETY: the allocation is freed once, after all work that is queued on it.
        unsafe {
            match self.context.pool {
                Some(_) => sys::cuMemFreeAsync(allocation.address, self.stream.0),
                None => sys::cuMemFree_v2(allocation.address),
            };
        }
    }

    fn free_to_cache(&self, mut allocation: Allocation) {
        let record = |last_use: &Event| self.context.bind().and_then(|()| last_use.record(self.stream)).is_ok();
        allocation.last_use = allocation.last_use.filter(record);
        let mut cache = self.cache.lock();
        cache.usage.in_use -= allocation.size;
        cache.usage.cached += allocation.size;
        if allocation.last_use.is_some() {
            cache.for_uploads.push_back(allocation);
        } else {
            cache.for_kernels.insert((allocation.size, allocation.address), allocation);
        }
    }
}

/// Memory on one device, which goes back to the cache when it is dropped.
pub struct Buffer {
    allocator: &'static Allocator,
    /// `None` if there are no bytes.
    allocation: Option<Allocation>,
    len: usize,
    /// The latest call that could fail among those that the contents were computed from. Reading the buffer reports
    /// that call's failure.
    pub depends_on: CallId,
}

impl Buffer {
    pub fn address(&self) -> Address {
        self.allocation.as_ref().map_or(0, |allocation| allocation.address)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of `bytes` bytes at `offset`, if the buffer has them.
    pub fn checked_address(&self, offset: usize, bytes: usize) -> Result<Address, Invalid> {
        checked_offset(self.len, offset, bytes).map(|offset| self.address() + offset as Address)
    }

    /// Frees a buffer of a size that will not be asked for again. The context must be bound.
    fn free_uncached(mut self) {
        if let Some(allocation) = self.allocation.take() {
            self.allocator.cache.lock().usage.in_use -= allocation.size;
            self.allocator.free_to_driver(allocation);
        }
    }
}

/// `bytes` bytes from `offset` into host memory, if it has them.
pub fn checked_slice(host: &[u8], offset: usize, bytes: usize) -> Result<&[u8], Invalid> {
    checked_offset(host.len(), offset, bytes).map(|offset| &host[offset..][..bytes])
}

fn checked_offset(len: usize, offset: usize, bytes: usize) -> Result<usize, Invalid> {
    // An empty view may start past the end of its memory.
    let offset = if bytes == 0 { 0 } else { offset };
    ensure!(offset.saturating_add(bytes) <= len, "{bytes} bytes do not fit in the buffer");
    Ok(offset)
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take() {
            self.allocator.free_to_cache(allocation);
        }
    }
}

impl Memory for Buffer {
    fn size(&self) -> usize {
        self.len
    }

    fn host(&self) -> Option<&[u8]> {
        None
    }

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        None
    }
}

/// Temporary memory for one call, borrowed from the [`Allocator`] until this is dropped.
///
/// It can be returned as soon as the call's work is queued, since the next borrower's work is queued behind it. So one
/// buffer serves every op and plan of a device, and stays at one address unless it has to grow.
pub struct Workspace(Option<Buffer>);

impl Workspace {
    pub fn address(&self) -> Address {
        self.0.as_ref().map_or(0, Buffer::address)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if let Some(buffer) = self.0.take() {
            let allocator = buffer.allocator;
            let displaced = allocator.idle_workspace.lock().replace(buffer);
            drop(displaced);
        }
    }
}
