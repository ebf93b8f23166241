//! The methods of [`Tensor`](crate::Tensor), by family. Each primitive's derivative and decomposition stand beside the
//! method that applies it; most methods are plain functions of others.

mod activation;
mod arithmetic;
mod attention;
mod check;
mod conv;
mod conv_forms;
mod copy;
mod cross_entropy;
mod distance;
mod dynamic;
mod einsum;
mod embedding;
mod index;
mod join;
mod map;
mod matmul;
mod norm;
mod pointwise;
mod pool;
mod random;
mod rearrange;
mod recurrent;
mod reduce;
mod resize;
mod sample_norm;
mod scan;
mod scatter;
mod slice;
mod softmax;
mod sort;
mod split;
mod view;
mod window;

pub(crate) use arithmetic::add_reusing;
pub use attention::AttentionOptions;
pub use conv::ConvOptions;
pub use embedding::BagMode;
pub(crate) use embedding::padding_row;
pub use index::Indices;
pub use norm::BatchNormOptions;
pub use pool::Window;
pub use resize::{Interpolation, PadMode};
pub use scatter::ScatterReduce;
pub use slice::{Slice, Slices};
pub use window::{Pair, PerAxis};
