//! One device, opened once and kept until the process ends.
//!
//! All threads share its one stream of kernels. So memory that is freed can be used again at once, and one workspace
//! serves every op and plan.

use parking_lot::{Mutex, MutexGuard};

use crate::driver::blas::Blas;
use crate::driver::{self, Address, Context, Result, Stream, failure};
use crate::error_flag::ErrorLog;
use crate::kernel_cache::KernelCache;
use crate::memory::{Allocator, Buffer};
use crate::pinned::PinnedPool;
use crate::recipe::MAX_COUNTERS;

pub struct Gpu {
    pub context: &'static Context,
    /// Where kernels run.
    pub stream: Stream,
    /// Where large tensors arrive from the host while kernels run.
    pub copy_stream: Stream,
    /// Where CUDA graphs are captured, so that other threads can go on waiting for `stream` meanwhile.
    pub capture_stream: Stream,
    pub allocator: &'static Allocator,
    pub pinned: PinnedPool,
    pub kernels: KernelCache,
    queue: Mutex<Queue>,
}

/// The right to queue kernels on a device, with what they share. A thread locks it for all the launches of one op or
/// plan, so that those of two threads are never interleaved.
#[derive(Default)]
pub struct Queue {
    pub errors: ErrorLog,
    counters: Option<Buffer>,
    /// The handle, and the buffer that it works in.
    blas: Option<(Blas, Buffer)>,
}

impl Gpu {
    pub fn open(number: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let system = driver::probe()?;
        let mut open = OPEN.lock();
        if let Some(gpu) = open.iter().find(|gpu| gpu.context.number == number) {
            return Ok(gpu);
        }
        if number >= system.devices {
            let known = match system.devices {
                1 => "the only one is cuda:0".into(),
                count => format!("there are {count}, numbered from 0"),
            };
            return Err(failure(format!("there is no such GPU; {known}")));
        }
        let context = &*Box::leak(Box::new(Context::new(number)?));
        let (stream, copy_stream) = (Stream::new()?, Stream::new()?);
        let gpu = Box::leak(Box::new(Self {
            context,
            stream,
            copy_stream,
            capture_stream: Stream::new()?,
            allocator: Box::leak(Box::new(Allocator::new(context, stream, copy_stream))),
            pinned: PinnedPool::default(),
            kernels: KernelCache::new(context, system),
            queue: Mutex::default(),
        }));
        open.push(gpu);
        Ok(gpu)
    }

    /// Binds the context to this thread, and keeps other threads from launching kernels.
    pub fn lock_queue(&self) -> Result<MutexGuard<'_, Queue>> {
        self.context.bind().map(|()| self.queue.lock())
    }

    /// Waits for all work so far, and gives the queue, whose error log then knows which of that work failed.
    pub fn synchronize(&self) -> Result<MutexGuard<'_, Queue>> {
        self.synchronize_after(|| Ok(()))
    }

    /// As [`Gpu::synchronize`], but also waits for what `enqueue` adds to the stream. Other threads can launch kernels
    /// while this one waits.
    pub fn synchronize_after(&self, enqueue: impl FnOnce() -> Result) -> Result<MutexGuard<'_, Queue>> {
        let latest_queued = self.lock_queue()?.errors.latest();
        enqueue()?;
        self.stream.synchronize()?;
        let mut queue = self.queue.lock();
        queue.errors.read_reports(latest_queued);
        Ok(queue)
    }

    /// Queues a copy from the host, in order with the kernels. `from` may change as soon as this returns.
    ///
    /// # Safety
    /// `to` must have room, and the context must be bound.
    pub unsafe fn upload(&self, from: &[u8], to: Address) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.pinned.upload(from, to, self.stream) }
    }
}

impl Queue {
    /// The address of [`MAX_COUNTERS`] 32-bit zeros. See [`Recipe::counters`](crate::recipe::Recipe::counters).
    pub fn counters(&mut self, gpu: &Gpu) -> Result<Address> {
        if let Some(counters) = &self.counters {
            return Ok(counters.address());
        }
        let counters = gpu.allocator.allocate(MAX_COUNTERS * size_of::<u32>())?;
        // SAFETY: the buffer holds that many words.
        driver::check(unsafe { driver::sys::cuMemsetD32Async(counters.address(), 0, MAX_COUNTERS, gpu.stream.0) })?;
        Ok(self.counters.insert(counters).address())
    }

    /// cuBLAS is started on first use, which must not be during a capture.
    pub fn blas(&mut self, gpu: &Gpu) -> Result<&mut Blas> {
        let started = match self.blas.take() {
            Some(started) => started,
            None => {
                // These are the sizes that the cuBLAS manual recommends.
                let buffer =
                    gpu.allocator.allocate(if gpu.context.hardware.arch >= 90 { 32 << 20 } else { 4 << 20 })?;
                (Blas::new(buffer.address(), buffer.len())?, buffer)
            }
        };
        Ok(&mut self.blas.insert(started).0)
    }
}
