//! A cuBLAS handle, and its one routine that is used.

use std::ffi::c_void;
use std::ptr;

use cudarc::cublas::sys::{self, cublasComputeType_t::*, cublasOperation_t::*, cublasStatus_t, cudaDataType};
use sintered_ir::DType;

use super::{Address, Result, Stream, failure};

/// A batch of matrices, of which either the rows or the columns are dense.
#[derive(Clone, Copy, Debug)]
pub struct Matrices<P> {
    pub start: P,
    pub dtype: DType,
    pub row_major: bool,
    /// Elements from one dense row or column to the next.
    pub leading: i32,
    /// Elements from one matrix to the next.
    pub batch_stride: i64,
}

/// `c = alpha·a·b + beta·c` for each of a batch, where `c` is `[m, n]` and row-major.
#[derive(Clone, Debug)]
pub struct Gemm<P> {
    pub a: Matrices<P>,
    pub b: Matrices<P>,
    pub c: Matrices<P>,
    pub m: i32,
    pub n: i32,
    pub k: i32,
    pub batches: i32,
    pub alpha: f64,
    pub beta: f64,
    /// Whether `f32` factors may be rounded to TF32.
    pub tf32: bool,
}

/// A cuBLAS handle. It is kept until the process ends.
pub struct Blas {
    handle: sys::cublasHandle_t,
    stream: Option<Stream>,
    workspace: (Address, usize),
}

// SAFETY: a handle may be used from any thread, one at a time, and it is not `Sync`.
unsafe impl Send for Blas {}

fn check(status: cublasStatus_t) -> Result {
    match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED | cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => Err(failure(
            format!("cuBLAS cannot start ({status:?}); the GPU is full, or the driver is older than this cuBLAS"),
        )),
        _ => Err(failure(format!("cuBLAS failed with {status:?}"))),
    }
}

fn data_type(dtype: DType) -> cudaDataType {
    match dtype {
        DType::F64 => cudaDataType::CUDA_R_64F,
        DType::BF16 => cudaDataType::CUDA_R_16BF,
        DType::F16 => cudaDataType::CUDA_R_16F,
        _ => cudaDataType::CUDA_R_32F,
    }
}

impl Blas {
    /// With a workspace of its own, cuBLAS allocates nothing while it is being captured.
    pub fn new(workspace: Address, bytes: usize) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the first call writes the handle that the second takes.
        unsafe {
            check(sys::cublasCreate_v2(&mut handle))?;
            // Otherwise the parts of a split sum may be rounded to a 16-bit result's type.
            let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            check(sys::cublasSetMathMode(handle, mode))?;
        }
        Ok(Self { handle, stream: None, workspace: (workspace, bytes) })
    }

    /// # Safety
    /// The matrices and the workspace must be device memory of the bound context, and `c` must overlap no other.
    pub unsafe fn gemm<P: Copy>(&mut self, stream: Stream, gemm: &Gemm<P>, address: impl Fn(P) -> Address) -> Result {
        let Gemm { a, b, c, m, n, k, batches, alpha, beta, tf32 } = *gemm;
        let scales = [alpha, beta];
        let narrow = scales.map(|scale| scale as f32);
        let (compute, [alpha, beta]): (_, [*const c_void; 2]) = match (a.dtype, tf32) {
            (DType::F64, _) => (CUBLAS_COMPUTE_64F, scales.each_ref().map(|scale| ptr::from_ref(scale).cast())),
            (dtype, _) => (
                if tf32 && dtype == DType::F32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F },
                narrow.each_ref().map(|scale| ptr::from_ref(scale).cast()),
            ),
        };
        // cuBLAS is column-major, so it is asked for `cᵀ = bᵀ·aᵀ`.
        let [op_a, op_b] = [a, b].map(|x| if x.row_major { CUBLAS_OP_N } else { CUBLAS_OP_T });
        let [at_a, at_b, at_c] = [a, b, c].map(|x| address(x.start) as *mut c_void);
        let [type_a, type_b, type_c] = [a, b, c].map(|x| data_type(x.dtype));
        let (handle, algorithm) = (self.handle, sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT);
        // SAFETY: the caller's promise.
        unsafe {
            if self.stream != Some(stream) {
                // Setting the stream forgets the workspace.
                check(sys::cublasSetStream_v2(handle, stream.0.cast()))?;
                check(sys::cublasSetWorkspace_v2(handle, self.workspace.0 as *mut c_void, self.workspace.1))?;
                self.stream = Some(stream);
            }
            check(if batches == 1 {
                sys::cublasGemmEx(
                    handle, op_b, op_a, n, m, k, alpha, at_b, type_b, b.leading, at_a, type_a, a.leading, beta, at_c,
                    type_c, c.leading, compute, algorithm,
                )
            } else {
                sys::cublasGemmStridedBatchedEx(
                    handle,
                    op_b,
                    op_a,
                    n,
                    m,
                    k,
                    alpha,
                    at_b,
                    type_b,
                    b.leading,
                    b.batch_stride,
                    at_a,
                    type_a,
                    a.leading,
                    a.batch_stride,
                    beta,
                    at_c,
                    type_c,
                    c.leading,
                    c.batch_stride,
                    batches,
                    compute,
                    algorithm,
                )
            })
        }
    }
}
