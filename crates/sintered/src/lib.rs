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

#![forbid(unsafe_code)]
#![warn(missing_debug_implementations)]

// The derives name this crate as its users do.
extern crate self as sintered;

pub mod data;
pub mod distributed;
pub mod distributions;
pub mod generate;
pub mod io;
pub mod module;
pub mod nn;
pub mod optim;
pub mod train;

mod loss;

pub use distributions::{Bernoulli, Categorical, Normal};
pub use io::{load, save};
pub use loss::*;
pub use module::{Module, Stateful};
#[doc(hidden)]
pub use sintered_atomic as atomic;
#[doc(inline)]
pub use sintered_core::api::*;
pub use sintered_derive::{Module, Stateful, Tensors};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/compile.md")]
struct Compiling;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/cuda.md")]
struct Gpus;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/precision.md")]
struct MixedPrecision;

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/transformers.md")]
struct TransformersGuide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/runs.md")]
struct LongRuns;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/distributed.md")]
struct DistributedTraining;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/data.md")]
struct DataGuide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/formats.md")]
struct Formats;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/sparse.md")]
struct SparseGuide;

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
    pub use crate::train::{Accuracy, Checkpoints, Confusion, Metric, Outcome, RunState, Scores, StopSignal, Trainer};
    pub use crate::{AttentionOptions, BagMode};
    pub use crate::{Backward, checkpoint, grad, no_grad};
    pub use crate::{Bernoulli, Categorical, Normal};
    pub use crate::{Buffer, Hyper, Mode, Param, evaluating};
    pub use crate::{Compiled, compile};
    pub use crate::{ConvOptions, Interpolation, PadMode, Window};
    pub use crate::{DType, Device, Keep, SparseTensor, Tensor};
    pub use crate::{Formula, Module, Stateful, Tensors, load, save};
    pub use crate::{Generator, manual_seed, with_generator};
    pub use crate::{Precision, with_precision};
}
