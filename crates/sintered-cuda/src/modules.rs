//! Compiled code: each distinct source is compiled once, kept on disk, and loaded for good.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs, thread};

use foldhash::HashMap;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::driver::{Result, check, failure, nvrtc, output, sys};
use crate::gpu::Gpu;

/// A file of the cache is this line, the SHA-256 of the image, and the image.
const FORMAT: &[u8] = b"sintered kernel 1\n";

/// A kernel that can be launched.
#[derive(Clone, Copy)]
pub struct Function(pub sys::CUfunction);

#[derive(Clone, Copy)]
struct Module(sys::CUmodule);

// SAFETY: the driver's handles may be used from any thread, and modules are never unloaded.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}
// SAFETY: as above.
unsafe impl Send for Module {}

/// One source. Whoever finds it empty compiles it, while others wait.
type Slot = Arc<Mutex<Option<Module>>>;

#[derive(Default)]
pub struct Modules {
    by_source: Mutex<HashMap<String, Slot>>,
    /// The dynamic shared memory that functions have been allowed, by their handle.
    allowed: Mutex<HashMap<usize, usize>>,
}

fn cache_folder() -> Option<PathBuf> {
    match env::var_os("SINTERED_KERNEL_CACHE") {
        Some(folder) => (!folder.is_empty()).then(|| folder.into()),
        None => Some(dirs::cache_dir()?.join("sintered").join("kernels")),
    }
}

/// The image in a file of the cache, unless it is damaged or of another version.
fn unwrap_image(file: &[u8]) -> Option<&[u8]> {
    let (sum, image) = file.strip_prefix(FORMAT)?.split_at_checked(32)?;
    (*Sha256::digest(image) == *sum).then_some(image)
}

fn store(path: &Path, image: &[u8]) -> std::io::Result<()> {
    fs::create_dir_all(sintered_atomic::parent(path))?;
    sintered_atomic::replace(path, |file| file.write_all(&[FORMAT, &Sha256::digest(image), image].concat()))
}

impl Gpu {
    fn slot(&self, source: &str) -> Slot {
        let mut slots = self.modules.by_source.lock();
        slots.get(source).cloned().unwrap_or_else(|| slots.entry(source.to_owned()).or_default().clone())
    }

    fn module(&self, source: &str) -> Result<Module> {
        let slot = self.slot(source);
        let mut module = slot.lock();
        module.map_or_else(|| self.build(source).map(|built| *module.insert(built)), Ok)
    }

    fn build(&self, source: &str) -> Result<Module> {
        self.context.bind()?;
        // SAFETY: the image is what NVRTC made, and the call writes the handle.
        let load = |image: &[u8]| unsafe { output(|module| sys::cuModuleLoadData(module, image.as_ptr().cast())) };
        let (arch, name, nvrtc) = (self.context.hardware.arch, &self.context.name, self.system.nvrtc);
        let key = Sha256::new().chain_update(format!("{name} {arch} {nvrtc:?}\n")).chain_update(source).finalize();
        let path = cache_folder().map(|folder| folder.join(format!("{key:x}")));
        let file = path.as_ref().and_then(|path| fs::read(path).ok());
        if let Some(Ok(module)) = file.as_deref().and_then(unwrap_image).map(load) {
            return Ok(Module(module));
        }
        let image = nvrtc::compile(source, arch)?;
        // A cache that cannot be written only costs the next process its compile time.
        path.inspect(|path| _ = store(path, &image));
        load(&image).map(Module)
    }

    /// Compiles those of `sources` that are new, on all cores.
    pub fn compile_all<'a>(&self, sources: impl Iterator<Item = &'a str>) -> Result {
        let mut new: Vec<&str> = sources.filter(|source| self.slot(source).lock().is_none()).collect();
        // The longest go first, since they tend to take longest.
        new.sort_unstable_by_key(|source| (std::cmp::Reverse(source.len()), *source));
        new.dedup();
        let next = AtomicUsize::new(0);
        let work =
            || std::iter::from_fn(|| new.get(next.fetch_add(1, Relaxed))).try_for_each(|s| self.module(s).map(drop));
        if new.len() <= 1 {
            return work();
        }
        let helpers = thread::available_parallelism().map_or(1, usize::from).min(new.len()) - 1;
        thread::scope(|scope| {
            // NVRTC recurses deeply on long expressions.
            let spawn = |_| thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work).ok();
            let helpers: Vec<_> = (0..helpers).filter_map(spawn).collect();
            let join = |helper: thread::ScopedJoinHandle<'_, Result>| {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            let own = work();
            helpers.into_iter().map(join).fold(own, Result::and)
        })
    }

    /// The kernel called `name` in `source`, allowed `shared` bytes of dynamic shared memory.
    pub fn function(&self, source: &str, name: &str, shared: usize) -> Result<Function> {
        let module = self.module(source)?;
        self.context.bind()?;
        let missing = || failure(format!("the source has no kernel `{name}`; declare it `extern \"C\" __global__`"));
        let symbol = CString::new(name).map_err(|_| missing())?;
        // SAFETY: the module is loaded, and the call writes the handle.
        let function = unsafe { output(|function| sys::cuModuleGetFunction(function, module.0, symbol.as_ptr())) };
        let function = function.map_err(|_| missing())?;
        // Static shared memory counts towards the default limit of 48 KiB too, so ask well below it.
        if shared > 16 << 10 {
            let mut allowed = self.modules.allowed.lock();
            let allowed = allowed.entry(function.addr()).or_default();
            if *allowed < shared {
                let which = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                // SAFETY: the function is loaded.
                check(unsafe { sys::cuFuncSetAttribute(function, which, shared as i32) })?;
                *allowed = shared;
            }
        }
        Ok(Function(function))
    }

    /// The size of each parameter of a kernel, if the driver can tell.
    pub fn parameter_sizes(&self, function: Function) -> Option<Vec<usize>> {
        let size = |index| {
            let mut offset = 0;
            // SAFETY: the function is loaded, the driver has the symbol, and the call writes the size.
            unsafe { output(|size| sys::cuFuncGetParamInfo(function.0, index, &mut offset, size)).ok() }
        };
        (self.system.driver >= 12_040).then(|| (0..).map_while(size).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cached_image_is_used_only_if_it_is_whole_and_of_this_version() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new").join("kernel");
        store(&path, b"abc").unwrap();
        let file = fs::read(path).unwrap();
        let fixture = b"sintered kernel 1\n\xba\x78\x16\xbf\x8f\x01\xcf\xea\x41\x41\x40\xde\x5d\xae\x22\x23\
                        \xb0\x03\x61\xa3\x96\x17\x7a\x9c\xb4\x10\xff\x61\xf2\x00\x15\xadabc";
        assert_eq!(file, fixture);
        assert_eq!(unwrap_image(&file), Some(&b"abc"[..]));
        assert!((0..file.len()).all(|len| unwrap_image(&file[..len]).is_none()));
        assert_eq!(unwrap_image(&[b"sintered kernel 2\n", &file[FORMAT.len()..]].concat()), None);
    }
}
