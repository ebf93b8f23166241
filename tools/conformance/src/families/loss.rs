//! Loss functions.

use sintered::prelude::*;

use crate::args::Args;

/// Applies a loss with the case's reduction to the named tensors, by default the input and the target.
macro_rules! apply {
    ($a:ident, $loss:expr) => {
        apply!($a, $loss, "input", "target")
    };
    ($a:ident, $loss:expr, $($name:literal),+) => {
        $loss.reduction(reduction($a)).forward($($a.tensor($name)),+)
    };
}

family! { |a|
    "F.cross_entropy" => apply!(a, cross_entropy_loss(a)),
    "F.nll_loss" => apply!(a, with(a, "weight", NllLoss::new().ignore_index(a.int("ignore_index")), NllLoss::weight)),
    "F.mse_loss" => apply!(a, MseLoss::new()),
    "F.l1_loss" => apply!(a, L1Loss::new()),
    "F.huber_loss" => apply!(a, HuberLoss::new().delta(a.number("delta"))),
    "F.smooth_l1_loss" => apply!(a, SmoothL1Loss::new().beta(a.number("beta"))),
    "F.binary_cross_entropy" => apply!(a, with(a, "weight", BceLoss::new(), BceLoss::weight)),
    "F.binary_cross_entropy_with_logits" => {
        let loss = with(a, "weight", BceWithLogitsLoss::new(), BceWithLogitsLoss::weight);
        apply!(a, with(a, "pos_weight", loss, BceWithLogitsLoss::pos_weight))
    },
    "F.kl_div" => apply!(a, KlDivLoss::new().log_target(a.flag("log_target"))),
    "F.gaussian_nll_loss" => {
        apply!(a, GaussianNllLoss::new().full(a.flag("full")).eps(a.number("eps")), "input", "target", "var")
    },
    "F.poisson_nll_loss" => {
        apply!(a, PoissonNllLoss::new().log_input(a.flag("log_input")).full(a.flag("full")).eps(a.number("eps")))
    },
    "F.triplet_margin_loss" => {
        let loss = TripletMarginLoss::new().margin(a.number("margin")).p(a.number("p")).eps(a.number("eps"));
        apply!(a, loss.swap(a.flag("swap")), "anchor", "positive", "negative")
    },
    "F.cosine_embedding_loss" => {
        apply!(a, CosineEmbeddingLoss::new().margin(a.number("margin")), "input1", "input2", "target")
    },
    "F.margin_ranking_loss" => {
        apply!(a, MarginRankingLoss::new().margin(a.number("margin")), "input1", "input2", "target")
    },
}

fn reduction(a: &Args) -> Reduction {
    use Reduction::{BatchMean, Mean, Sum};
    a.choice("reduction", &[("mean", Mean), ("sum", Sum), ("batchmean", BatchMean), ("none", Reduction::None)])
}

/// Sets a tensor among a loss's options, if the case has it.
fn with<'a, L>(a: &'a Args, name: &str, loss: L, set: fn(L, &'a Tensor) -> L) -> L {
    a.optional(name).into_iter().fold(loss, set)
}

fn cross_entropy_loss(a: &Args) -> CrossEntropyLoss {
    let loss = CrossEntropyLoss::new().ignore_index(a.int("ignore_index")).label_smoothing(a.number("label_smoothing"));
    with(a, "weight", loss, CrossEntropyLoss::weight)
}
