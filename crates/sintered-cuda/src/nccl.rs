//! NCCL, which sums buffers between GPUs without the host. It is loaded at run time, and only where it is installed.
//!
//! `cudarc`'s bindings do not look for `libnccl.so.2`, which is the only name that NVIDIA's run-time packages have.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, LazyLock};

use libloading::Library;
use sintered_ir::DType;

use crate::driver::{Address, Event, Result, Stream, failure, output, sys};
use crate::gpu::Gpu;
use crate::handle::Cuda;
use crate::memory::Buffer;

/// `ncclFloat32`, `ncclFloat64` and `ncclSum` of `nccl.h`.
const FLOAT_32: c_int = 7;
const FLOAT_64: c_int = 8;
const SUM: c_int = 0;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

type Comm = *mut c_void;

struct Functions {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> c_int,
    all_reduce: unsafe extern "C" fn(Address, Address, usize, c_int, c_int, Comm, sys::CUstream) -> c_int,
    abort: unsafe extern "C" fn(Comm) -> c_int,
    error_text: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

/// `None` if NCCL is turned off, or is not asked for and not there.
static NCCL: LazyLock<Result<Option<Functions>, String>> = LazyLock::new(|| match std::env::var("SINTERED_NCCL") {
    Ok(choice) if choice == "off" => Ok(None),
    Ok(path) => load(&path).map(Some).map_err(|cause| format!("SINTERED_NCCL is neither `off` nor NCCL: {cause}")),
    Err(_) => Ok(load("libnccl.so.2").ok()),
});

fn load(name: &str) -> Result<Functions, libloading::Error> {
    // SAFETY: NCCL may be loaded at any time, these signatures are those of all its versions 2, and the library is kept
    // with the pointers.
    unsafe {
        let library = Library::new(name)?;
        Ok(Functions {
            unique_id: *library.get(b"ncclGetUniqueId\0")?,
            init_rank: *library.get(b"ncclCommInitRank\0")?,
            all_reduce: *library.get(b"ncclAllReduce\0")?,
            abort: *library.get(b"ncclCommAbort\0")?,
            error_text: *library.get(b"ncclGetErrorString\0")?,
            _library: library,
        })
    }
}

impl Functions {
    fn get() -> Result<Option<&'static Self>> {
        NCCL.as_ref().map(Option::as_ref).map_err(failure)
    }

    fn needed() -> Result<&'static Self> {
        Self::get()?.ok_or_else(|| failure("NCCL is not installed"))
    }

    fn check(&self, status: c_int) -> Result {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL gives a terminated string that lives for good, for any status.
        let text = unsafe { CStr::from_ptr((self.error_text)(status)) }.to_string_lossy();
        Err(failure(format!("NCCL failed: {text}; NCCL_DEBUG=WARN says more, and SINTERED_NCCL=off does without it")))
    }
}

/// One rank's communicator.
pub struct Nccl {
    pub(crate) gpu: &'static Gpu,
    functions: &'static Functions,
    comm: Comm,
    /// Where all-reduces run, beside the kernels.
    stream: Stream,
}

// SAFETY: a communicator may be used from any thread, one at a time. Each rank has one thread that queues all-reduces.
unsafe impl Send for Nccl {}
// SAFETY: as above.
unsafe impl Sync for Nccl {}

impl Nccl {
    /// What tells this GPU from all others on any machine, if NCCL can be used. It takes only ranks on distinct GPUs.
    pub fn identity(cuda: Cuda) -> Result<Option<Vec<u8>>> {
        if Functions::get()?.is_none() {
            return Ok(None);
        }
        // SAFETY: each call gets a handle that the driver gave, and room for what it writes.
        let uuid = unsafe {
            let device = output(|device| sys::cuDeviceGet(device, cuda.0.context.number as i32))?;
            output(|uuid| sys::cuDeviceGetUuid_v2(uuid, device))?
        };
        Ok(Some(bytemuck::cast_slice(&uuid.bytes).to_vec()))
    }

    /// NCCL's unique id, which one rank makes, and all then [`join`](Self::join) with.
    pub fn invitation() -> Result<Vec<u8>> {
        let (functions, mut id) = (Functions::needed()?, UniqueId([0; 128]));
        // SAFETY: the call writes the id.
        functions.check(unsafe { (functions.unique_id)(&raw mut id) }).map(|()| id.0.to_vec())
    }

    /// Waits until all `size` ranks have called it.
    pub fn join(cuda: Cuda, unique_id: &[u8], rank: usize, size: usize) -> Result<Self> {
        let id = UniqueId(unique_id.try_into().map_err(|_| failure("that is not a unique id of NCCL"))?);
        let (gpu, functions, mut comm) = (cuda.0, Functions::needed()?, std::ptr::null_mut());
        gpu.context.bind()?;
        let stream = Stream::new()?;
        // SAFETY: the call writes the handle, and checks the numbers.
        functions.check(unsafe { (functions.init_rank)(&raw mut comm, size as c_int, id, rank as c_int) })?;
        Ok(Self { gpu, functions, comm, stream })
    }

    /// Queues the sum of `terms`, in place, after the event `filled`. Every rank must be about to do the same.
    pub(crate) fn all_reduce(self: Arc<Self>, terms: Buffer, dtype: DType, filled: &Event) -> Result<PendingAllReduce> {
        let (data_type, element_bytes) = if dtype == DType::F64 { (FLOAT_64, 8) } else { (FLOAT_32, 4) };
        let (at, count) = (terms.address(), terms.len() / element_bytes);
        self.gpu.context.bind()?;
        self.stream.wait(filled)?;
        // SAFETY: the buffer holds that many elements, and is not used again before the event.
        let status = unsafe { (self.functions.all_reduce)(at, at, count, data_type, SUM, self.comm, self.stream.0) };
        let pending = PendingAllReduce { done: self.stream.record_event()?, sums: terms, nccl: self };
        pending.nccl.functions.check(status).map(|()| pending)
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        let _ = self.gpu.context.bind().and_then(|()| self.stream.synchronize());
        // SAFETY: the handle is alive, and nothing is queued on it. Unlike destroying it, this waits for no other rank.
        unsafe { (self.functions.abort)(self.comm) };
    }
}

/// An all-reduce that has been queued.
pub(crate) struct PendingAllReduce {
    done: Event,
    sums: Buffer,
    nccl: Arc<Nccl>,
}

impl PendingAllReduce {
    /// Makes whatever is queued on the device's main stream from now on wait for the sums, and gives their buffer.
    pub fn order_before_kernels(&self) -> Result<&Buffer> {
        let gpu = self.nccl.gpu;
        gpu.context.bind().and_then(|()| gpu.stream.wait(&self.done)).map(|()| &self.sums)
    }
}

impl Drop for PendingAllReduce {
    /// The buffer goes back to a cache that relies on the order of the main stream, so that stream must wait for NCCL
    /// even if the step was given up.
    fn drop(&mut self) {
        let _ = self.order_before_kernels();
    }
}
