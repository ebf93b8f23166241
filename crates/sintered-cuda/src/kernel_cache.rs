//! The cache of compiled kernels. Each distinct source is compiled once, kept on disk, and stays loaded until the
//! process ends.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs, thread};

use foldhash::HashMap;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::driver::{Context, Result, System, check, failure, nvrtc, output, sys};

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

/// The module of one source. Whoever finds it empty compiles it, while others wait.
type ModuleCell = Arc<Mutex<Option<Module>>>;

pub struct KernelCache {
    context: &'static Context,
    system: System,
    by_source: Mutex<HashMap<String, ModuleCell>>,
    /// The dynamic shared memory that each function has been allowed, by its handle.
    shared_limits: Mutex<HashMap<usize, usize>>,
}

fn cache_folder() -> Option<PathBuf> {
    match env::var_os("SINTERED_KERNEL_CACHE") {
        Some(folder) => (!folder.is_empty()).then(|| folder.into()),
        None => Some(dirs::cache_dir()?.join("sintered").join("kernels")),
    }
}

/// The image in a file of the cache, unless it is damaged or of another version.
fn verified_image(file: &[u8]) -> Option<&[u8]> {
    let (sum, image) = file.strip_prefix(FORMAT)?.split_at_checked(32)?;
    (*Sha256::digest(image) == *sum).then_some(image)
}

fn store(path: &Path, image: &[u8]) -> std::io::Result<()> {
    fs::create_dir_all(sintered_atomic::parent(path))?;
    sintered_atomic::replace(path, |file| file.write_all(&[FORMAT, &Sha256::digest(image), image].concat()))
}

impl KernelCache {
    pub fn new(context: &'static Context, system: System) -> Self {
        Self { context, system, by_source: Mutex::default(), shared_limits: Mutex::default() }
    }

    fn cell(&self, source: &str) -> ModuleCell {
        let mut cells = self.by_source.lock();
        cells.get(source).cloned().unwrap_or_else(|| cells.entry(source.to_owned()).or_default().clone())
    }

    fn module(&self, source: &str) -> Result<Module> {
        let cell = self.cell(source);
        let mut module = cell.lock();
        match *module {
            Some(loaded) => Ok(loaded),
            None => Ok(*module.insert(self.load_or_compile(source)?)),
        }
    }

    fn load_or_compile(&self, source: &str) -> Result<Module> {
        self.context.bind()?;
        // SAFETY: the image is what NVRTC made, and the call writes the handle.
        let load = |image: &[u8]| unsafe { output(|module| sys::cuModuleLoadData(module, image.as_ptr().cast())) };
        let (arch, name, nvrtc) = (self.context.hardware.arch, &self.context.name, self.system.nvrtc);
        let key = Sha256::new().chain_update(format!("{name} {arch} {nvrtc:?}\n")).chain_update(source).finalize();
        let path = cache_folder().map(|folder| folder.join(format!("{key:x}")));
        let file = path.as_ref().and_then(|path| fs::read(path).ok());
        if let Some(Ok(module)) = file.as_deref().and_then(verified_image).map(load) {
            return Ok(Module(module));
        }
        let image = nvrtc::compile(source, arch)?;
        // A cache that cannot be written only costs the next process its compile time.
        path.inspect(|path| _ = store(path, &image));
        load(&image).map(Module)
    }

    /// Compiles those of `sources` that are new, on all cores.
    pub fn compile_all<'a>(&self, sources: impl Iterator<Item = &'a str>) -> Result {
        let mut new: Vec<&str> = sources.filter(|source| self.cell(source).lock().is_none()).collect();
        // The longest go first, since they tend to take longest.
        new.sort_unstable_by_key(|source| (std::cmp::Reverse(source.len()), *source));
        new.dedup();
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(source) = new.get(next.fetch_add(1, Relaxed)) {
                self.module(source)?;
            }
            Ok(())
        };
        if new.len() <= 1 {
            return work();
        }
        let workers = thread::available_parallelism().map_or(1, usize::from).min(new.len()) - 1;
        thread::scope(|scope| {
            // NVRTC recurses deeply on long expressions.
            let spawn = |_| thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work).ok();
            let workers: Vec<_> = (0..workers).filter_map(spawn).collect();
            let join = |worker: thread::ScopedJoinHandle<'_, Result>| {
                worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            let own = work();
            workers.into_iter().map(join).fold(own, Result::and)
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
            let mut allowed = self.shared_limits.lock();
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
        // The call came with CUDA 12.4.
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
        assert_eq!(verified_image(&file), Some(&b"abc"[..]));
        assert!((0..file.len()).all(|len| verified_image(&file[..len]).is_none()));
        assert_eq!(verified_image(&[b"sintered kernel 2\n", &file[FORMAT.len()..]].concat()), None);
    }
}
