//! Trains NNUE networks for chess and other games, with the data formats, recipes and output files of bullet.
//!
//! The `sintered-nnue` command trains the usual chess networks from a config file. This library is for all else: your
//! own layers, features, losses and games. A network is an ordinary [`sintered`] module.
//!
//! ```
//! use sintered::prelude::*;
//! use sintered_nnue::SelfPlay;
//! use sintered_nnue::chess::Chess768;
//! use sintered_nnue::{BulletOptimizer, Curve, Data, Encoder, FeatureLayer, Network, PositionBatch, Trainer, dense};
//!
//! #[derive(Module)]
//! struct Net {
//!     l0: FeatureLayer,
//!     l1: Linear,
//! }
//!
//! impl Network for Net {
//!     fn forward(&self, batch: &PositionBatch) -> Tensor {
//!         self.l1.forward(&self.l0.forward_both(batch, Tensor::squared_clipped_relu))
//!     }
//! }
//!
//! manual_seed(0);
//! let net = Net { l0: FeatureLayer::new(768, 32), l1: dense(2 * 32, 1) };
//! // For real data: `Data::chess(["a.bf", "b.binpack"])?`.
//! let data = Data::from(SelfPlay::new(20, 0).positions(&Default::default())?);
//! let end = Trainer::new(&net, &BulletOptimizer::adamw(&net), Encoder::new(Chess768))
//!     .superbatches(4)
//!     .batches_per_superbatch(50)
//!     .batch_size(256)
//!     .lr(Curve::cosine(0.002, 0.0001))
//!     .wdl(0.0)
//!     .fit(&data)?;
//! assert!(end.loss < 0.005);
//! # Ok::<(), sintered::Error>(())
//! ```

#![forbid(unsafe_code)]
#![warn(missing_debug_implementations)]

pub mod chess;
pub mod export;
pub mod formats;

mod any_case;
mod data;
mod error;
mod existing;
mod game;
mod json;
mod net;
mod random;
mod self_play;
mod train;

#[doc(hidden)]
pub use any_case::any_case;
pub use data::{Data, Encoder, Loader, PositionBatch, Target};
pub use game::{GameResult, Inputs, OutputBuckets, Sample};
pub use net::{Activation, Architecture, ChessNetwork, FeatureLayer, Network, dense};
pub use self_play::SelfPlay;
pub use train::{BulletOptimizer, Curve, Output, Status, Time, Trainer, Tuning};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/nnue.md")]
struct Manual;
