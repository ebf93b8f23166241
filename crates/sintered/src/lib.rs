//! Deep learning in Rust, with PyTorch's meaning.
//!
//! ```
//! use sintered::prelude::*;
//!
//! let x = Tensor::new([[1.0f32, 2.0], [3.0, 4.0]]);
//! let w = Param::new(Tensor::ones([2, 1]));
//! let loss = x.matmul(&w.tensor()).square().mean();
//! loss.backward();
//! assert_eq!(loss.item(), 29.0);
//! assert_eq!(w.grad().unwrap().to_vec::<f32>(), [24.0, 34.0]);
//! ```
//!
//! A bug in the calling code, such as a wrong shape, panics at the caller's line. Files, data and devices give a
//! [`Result`].
//!
//! # Features
//!
//! A program that only runs a model, or trains in a loop of its own, builds much sooner with `default-features = false`.
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `files` | on | [`save`], [`load`] and the rest of [`io`]; CSV, token and standard data sets; saving a profile |
//! | `onnx` | on | [`OnnxExport`](io::OnnxExport) |
//! | `distributed` | on | [`distributed`]: data-parallel training |
//! | `trainer` | on | [`train`]: the trainer, checkpoints, metrics and logs. It needs `files` and `distributed`. |
//! | `signals` | on | [`StopSignal`](train::StopSignal). The trainer catches Ctrl-C and SIGTERM, and saves a checkpoint before it stops. |
//! | `cuda` | off | NVIDIA GPUs |
//! | `download` | off | Fetching the standard data sets |
//! | `image` | off | Image files and folders |
//! | `mpi` | off | Distributed training over MPI |

#![forbid(unsafe_code)]
#![warn(missing_debug_implementations)]
// Layers, loaders and files have private parts that only the trainer or the ONNX export calls. The default build finds
// what nobody does.
#![cfg_attr(not(all(feature = "onnx", feature = "trainer")), allow(dead_code, unused_imports))]

// The derives name this crate as its users do.
extern crate self as sintered;

pub mod data;
#[cfg(feature = "distributed")]
pub mod distributed;
pub mod distributions;
pub mod generate;
#[cfg(feature = "files")]
pub mod io;
pub mod module;
pub mod nn;
pub mod optim;
#[cfg(feature = "trainer")]
pub mod train;

mod loss;

pub use distributions::{Bernoulli, Categorical, Normal};
#[cfg(feature = "files")]
pub use io::{load, save};
pub use loss::*;
pub use module::{Module, Stateful};
#[cfg(feature = "files")]
#[doc(hidden)]
pub use sintered_atomic as atomic;
#[doc(inline)]
pub use sintered_core::api::*;
pub use sintered_derive::{Module, Stateful, Tensors};

/// Runs the Rust snippets of the manual as tests. `tests/it/docs.rs` checks that no page is left out.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../README.md")]
    struct Readme;
    #[doc = include_str!("../../../CONTRIBUTING.md")]
    struct Contributing;
    #[doc = include_str!("../../../docs/architecture.md")]
    struct ArchitecturePage;
    #[doc = include_str!("../../../docs/compile.md")]
    struct CompilePage;
    #[doc = include_str!("../../../docs/cuda.md")]
    struct CudaPage;
    #[doc = include_str!("../../../docs/data.md")]
    struct DataPage;
    #[doc = include_str!("../../../docs/distributed.md")]
    struct DistributedPage;
    #[doc = include_str!("../../../docs/formats.md")]
    struct FormatsPage;
    #[doc = include_str!("../../../docs/guide.md")]
    struct GuidePage;
    #[doc = include_str!("../../../docs/ops.md")]
    struct OpsPage;
    #[doc = include_str!("../../../docs/performance.md")]
    struct PerformancePage;
    #[doc = include_str!("../../../docs/precision.md")]
    struct PrecisionPage;
    #[doc = include_str!("../../../docs/recurrent.md")]
    struct RecurrentPage;
    #[doc = include_str!("../../../docs/runs.md")]
    struct RunsPage;
    #[doc = include_str!("../../../docs/sparse.md")]
    struct SparsePage;
    #[doc = include_str!("../../../docs/training.md")]
    struct TrainingPage;
    #[doc = include_str!("../../../docs/transformers.md")]
    struct TransformersPage;
}

/// The names that most programs use.
pub mod prelude {
    pub use crate::data::{Batch, BatchContext, DataLoader, Dataset, ItemDataset, TensorDataset};
    pub use crate::generate::{BeamSearch, Sampler};
    pub use crate::loss::*;
    pub use crate::nn::*;
    pub use crate::optim::{
        Adadelta, Adagrad, Adam, AdamW, ConstantLr, CosineLr, CosineRestarts, Ema, ExponentialLr, LinearLr, Lion,
        Lookahead, LossScaler, MultiStepLr, Muon, OneCycle, Optimizer, PolynomialLr, RAdam, Ranger, ReduceOnPlateau,
        RmsProp, Schedule, Scheduler, Sgd, StepLr, clip_grad_norm, clip_grad_value, grads_are_finite,
    };
    #[cfg(feature = "signals")]
    pub use crate::train::StopSignal;
    #[cfg(feature = "trainer")]
    pub use crate::train::{Accuracy, Checkpoints, Confusion, Metric, Outcome, RunState, Scores, Trainer};
    pub use crate::{AttentionOptions, BagMode};
    pub use crate::{Backward, checkpoint, grad, no_grad};
    pub use crate::{Bernoulli, Categorical, Normal};
    pub use crate::{Buffer, Hyper, Mode, Param, evaluating};
    pub use crate::{Compiled, compile};
    pub use crate::{ConvOptions, Interpolation, PadMode, Window};
    pub use crate::{DType, Device, Keep, SparseTensor, Tensor};
    pub use crate::{Formula, Module, Stateful, Tensors};
    pub use crate::{Generator, manual_seed, with_generator};
    pub use crate::{Precision, with_precision};
    #[cfg(feature = "files")]
    pub use crate::{load, save};
}
