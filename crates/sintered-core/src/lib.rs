//! The core of Sintered: tensors, ops, autograd, state, tracing and `compile`. Use it through the `sintered` crate:
//! this one is internal, and promises nothing.
//!
//! Its modules are private. [`api`] lists what users get, and [`internal`] the little more that `sintered` may use.

#![forbid(unsafe_code)]

pub mod internal;

mod autograd;
mod compile;
mod container;
mod context;
mod custom_op;
mod device;
mod dispatch;
mod error;
mod formula;
mod ops;
mod precision;
mod profile;
mod random;
mod sorting;
mod sparse;
mod state;
mod tensor;
mod trace;

use self::api::*;

/// What `sintered` gives its users, at its root.
pub mod api {
    pub use half::{bf16, f16};
    #[cfg(feature = "cuda")]
    pub use sintered_cuda::CudaKernel;
    pub use sintered_ir::DType;
    pub use sintered_ir::expr::{IntoTerm, Term};

    pub use crate::autograd::{Backward, Differentiable, GradContext, checkpoint, custom_grad, grad};
    pub use crate::autograd::{detect_anomaly, gradcheck};
    pub use crate::compile::{CompileStats, Compiled, Explanation, Rewrite, compile};
    pub use crate::container::Tensors;
    pub use crate::context::{enable_grad, evaluating, is_grad_enabled, no_grad};
    pub use crate::custom_op::{CpuInput, CpuOutput, CustomOp, TensorType};
    pub use crate::device::{Device, DeviceMemory, num_threads, set_deterministic, set_num_threads};
    pub use crate::error::{Error, ErrorKind, Result};
    pub use crate::formula::Formula;
    pub use crate::ops::{AttentionOptions, BagMode, BatchNormOptions, ConvOptions, Indices, Pair, Window};
    pub use crate::ops::{Interpolation, PadMode, PerAxis, ScatterReduce, Slice, Slices};
    pub use crate::precision::{Precision, with_precision};
    pub use crate::profile::{KernelTime, Profile, TotalTime, profile};
    pub use crate::random::{Generator, manual_seed, with_generator};
    pub use crate::sparse::SparseTensor;
    pub use crate::state::{Buffer, Hyper, Mode, Param, State};
    pub use crate::tensor::{Axes, Element, Integer, Keep, Nested, Operand, Scalar, Shape, Steps, Tensor};

    /// Values made of tensors, such as batches, and how they are taken apart and put together again.
    pub mod container {
        pub use crate::container::{Flat, FlatReader, Tensors};
    }
}
