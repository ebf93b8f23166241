//! Calls into the driver, NVRTC and cuBLAS. `cudarc` panics on a missing library or symbol, so [`probe`] comes first.

pub mod blas;
pub mod nvrtc;
mod stream;

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::LazyLock;

pub use cudarc::driver::sys;
use sintered_ir::Fault;
pub use stream::{CudaGraph, Event, Stream};
use sys::CUdevice_attribute::*;
use sys::CUresult;

pub type Result<T = (), E = Fault> = std::result::Result<T, E>;

/// An address in a device's memory.
pub type Address = u64;

/// CUDA 12.0, as the driver writes versions.
const OLDEST_DRIVER: i32 = 12_000;

/// An error of the driver or of one of the libraries.
pub fn failure(message: impl Into<String>) -> Fault {
    Fault::Other(message.into().into())
}

pub fn check(status: CUresult) -> Result {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver gives a terminated string that lives for good, or leaves the pointer null.
    let text = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"" } else { CStr::from_ptr(text) }
    };
    Err(failure(format!("the CUDA driver failed with {status:?}: {}", text.to_string_lossy())))
}

/// The value that a driver call writes through its first parameter.
///
/// # Safety
/// If `call` succeeds, it must have written the value.
pub unsafe fn output<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the caller's promise.
    check(call(value.as_mut_ptr())).map(|()| unsafe { value.assume_init() })
}

/// The versions of the installed libraries, and the number of GPUs.
#[derive(Clone, Copy)]
pub struct System {
    pub driver: i32,
    pub nvrtc: [i32; 2],
    pub devices: usize,
}

/// Loads the libraries, once, or says what is missing and what to do about it.
pub fn probe() -> Result<System> {
    static SYSTEM: LazyLock<Result<System, String>> = LazyLock::new(find_system);
    SYSTEM.clone().map_err(failure)
}

fn find_system() -> Result<System, String> {
    let missing = |library: &str, package: &str| {
        format!(
            "{library} was not found; install the CUDA toolkit or the pip package `{package}`, and put the folder of \
             the library on the loader's path (LD_LIBRARY_PATH, or PATH on Windows)"
        )
    };
    // SAFETY: NVIDIA's libraries may be loaded at any time. Each is called only once it has been found, and only
    // through symbols that all of its versions have until the version is known.
    unsafe {
        if !sys::is_culib_present() {
            return Err("no NVIDIA driver was found; install one, or use the CPU".into());
        }
        let driver = output(|version| sys::cuDriverGetVersion(version)).map_err(|fault| fault.to_string())?;
        let supported = format!("the NVIDIA driver supports CUDA {}.{}", driver / 1000, driver % 1000 / 10);
        if driver < OLDEST_DRIVER {
            return Err(format!("{supported}, but 12.0 is needed; update it to release 525 or later"));
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => {
                return Err("the NVIDIA driver finds no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES".into());
            }
            status => check(status).map_err(|fault| format!("{fault}; check that `nvidia-smi` works"))?,
        }
        let devices = output(|count| sys::cuDeviceGetCount(count)).map_err(|fault| fault.to_string())? as usize;
        if !cudarc::nvrtc::sys::is_culib_present() {
            return Err(missing("NVRTC", "nvidia-cuda-nvrtc"));
        }
        let nvrtc @ [major, minor] = nvrtc::version();
        if !(12..=driver / 1000).contains(&major) {
            let wanted = driver / 1000;
            return Err(format!(
                "{supported}, which does not go with NVRTC {major}.{minor}; put NVRTC {wanted} first on the loader's \
                 path, or update the older of the two"
            ));
        }
        if !cudarc::cublas::sys::is_culib_present() {
            return Err(missing("cuBLAS", "nvidia-cublas"));
        }
        Ok(System { driver, nvrtc, devices })
    }
}

/// The properties of a GPU that the choice of a kernel may depend on.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// The compute capability, as in `sm_90`.
    pub arch: usize,
    pub multiprocessors: usize,
    /// The most shared memory that a block can have, in bytes.
    pub shared_bytes: usize,
}

/// A device's primary context, which is kept until the process ends.
pub struct Context {
    /// The `n` of `cuda:n`.
    pub number: usize,
    pub raw: sys::CUcontext,
    pub name: String,
    pub hardware: Hardware,
    pub total_bytes: usize,
    /// The pool of the stream-ordered allocator, if the device has one.
    pub pool: Option<sys::CUmemoryPool>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Opens a device and binds its context. [`probe`] must have succeeded.
    pub fn new(number: usize) -> Result<Self> {
        // SAFETY: each call gets handles that the driver gave, and room for what it writes.
        unsafe {
            let device = output(|device| sys::cuDeviceGet(device, number as i32))?;
            let attribute = |which| output(|n| sys::cuDeviceGetAttribute(n, which, device)).map(|n| n as usize);
            let hardware = Hardware {
                arch: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                    + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            };
            let mut name = [0 as c_char; 256];
            check(sys::cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            let name = CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned();
            if hardware.arch < 75 {
                let (major, minor) = (hardware.arch / 10, hardware.arch % 10);
                return Err(failure(format!("{name} has compute capability {major}.{minor}, but 7.5 is needed")));
            }
            let total_bytes = output(|bytes| sys::cuDeviceTotalMem_v2(bytes, device))?;
            let raw = output(|context| sys::cuDevicePrimaryCtxRetain(context, device))?;
            check(sys::cuCtxSetCurrent(raw))?;
            let pool = (attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0)
                .then(|| output(|pool| sys::cuDeviceGetDefaultMemPool(pool, device)))
                .transpose()?;
            if let Some(pool) = pool {
                // By default the pool hands its free memory back to the system at every wait.
                let (which, mut keep) = (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
                check(sys::cuMemPoolSetAttribute(pool, which, (&raw mut keep).cast()))?;
            }
            Ok(Self { number, raw, name, hardware, total_bytes, pool })
        }
    }

    /// Makes it this thread's current context, which nearly every other call needs.
    pub fn bind(&self) -> Result {
        // SAFETY: the context is never released.
        check(unsafe { sys::cuCtxSetCurrent(self.raw) })
    }
}
