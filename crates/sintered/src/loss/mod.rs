//! Loss functions. Each has a function with PyTorch's defaults, and a builder for its options.

mod binary;
mod builder;
mod cross_entropy;
mod likelihood;
mod metric;
mod regression;

pub(crate) use binary::softplus;
pub use binary::{BceLoss, BceWithLogitsLoss, DiceLoss, FocalLoss};
pub use binary::{binary_cross_entropy, binary_cross_entropy_with_logits, dice_loss, focal_loss};
pub use cross_entropy::{CrossEntropyLoss, cross_entropy};
pub use likelihood::{KlDivLoss, NllLoss, kl_div, nll_loss};
pub use metric::{ContrastiveLoss, CosineEmbeddingLoss, InfoNceLoss, MarginRankingLoss, TripletMarginLoss};
pub use metric::{contrastive_loss, cosine_embedding_loss, info_nce_loss, margin_ranking_loss, triplet_margin_loss};
pub use regression::{GaussianNllLoss, HuberLoss, L1Loss, MseLoss, PoissonNllLoss, PowerErrorLoss, SmoothL1Loss};
pub use regression::{
    gaussian_nll_loss, huber_loss, l1_loss, mse_loss, poisson_nll_loss, power_error_loss, smooth_l1_loss,
};

/// How the losses of the individual elements or samples are reduced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean, which is NaN if there are none.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Their sum, divided by the size of the first axis. It is PyTorch's `batchmean`.
    BatchMean,
    /// They are returned as they are.
    None,
}
