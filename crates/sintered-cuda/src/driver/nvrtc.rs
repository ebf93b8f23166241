//! Compiles CUDA C with NVRTC. The result is machine code (a CUBIN), because a driver refuses PTX from an NVRTC that is
//! newer than itself.

use std::ffi::CString;
use std::ptr;

use cudarc::nvrtc::sys::{self, nvrtcResult};

use super::{Result, failure};

/// The major and minor version. NVRTC must be present.
pub fn version() -> [i32; 2] {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are to integers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
    [major, minor]
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program was created, and is not used again.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

fn check(status: nvrtcResult) -> Result {
    if status == nvrtcResult::NVRTC_SUCCESS { Ok(()) } else { Err(failure(format!("NVRTC failed with {status:?}"))) }
}

/// The CUBIN of `text` for `sm_{arch}`.
pub fn compile(text: &str, arch: usize) -> Result<Vec<u8>> {
    let text = CString::new(text).map_err(|_| failure("CUDA source cannot hold a zero byte"))?;
    let target = CString::new(format!("-arch=sm_{arch}")).expect("digits are not zero bytes");
    // Without the last, a generic lambda counts as host code.
    let options = [target.as_ptr(), c"-std=c++17".as_ptr(), c"-default-device".as_ptr()];
    let (mut raw, mut size) = (ptr::null_mut(), 0);
    // SAFETY: the strings outlive the program, and each buffer has the size that NVRTC asked for.
    unsafe {
        check(sys::nvrtcCreateProgram(&mut raw, text.as_ptr(), c"kernel.cu".as_ptr(), 0, ptr::null(), ptr::null()))?;
        let program = Program(raw);
        let status = sys::nvrtcCompileProgram(program.0, options.len() as i32, options.as_ptr());
        if status != nvrtcResult::NVRTC_SUCCESS {
            check(sys::nvrtcGetProgramLogSize(program.0, &mut size))?;
            let mut log = vec![0u8; size + 1];
            check(sys::nvrtcGetProgramLog(program.0, log.as_mut_ptr().cast()))?;
            let remedy = match status {
                nvrtcResult::NVRTC_ERROR_INVALID_OPTION => "; this GPU needs a newer NVRTC",
                nvrtcResult::NVRTC_ERROR_BUILTIN_OPERATION_FAILURE => "; put NVRTC's own folder on the loader's path",
                _ => "",
            };
            let log = String::from_utf8_lossy(&log);
            let log = log.trim_end_matches(['\0', '\n']);
            return Err(failure(format!("NVRTC cannot compile a kernel for sm_{arch}{remedy}:\n{log}")));
        }
        check(sys::nvrtcGetCUBINSize(program.0, &mut size))?;
        let mut image = vec![0u8; size];
        check(sys::nvrtcGetCUBIN(program.0, image.as_mut_ptr().cast()))?;
        Ok(image)
    }
}
