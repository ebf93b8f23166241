//! Loss functions. Each has a function with PyTorch's defaults, and a builder for its options.

mod cross_entropy;
mod mse;

pub use cross_entropy::{CrossEntropyLoss, cross_entropy};
pub use mse::{MseLoss, mse_loss};

/// What becomes of the losses of the single elements or samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean, which is NaN if there are none.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// They are returned as they are.
    None,
}
