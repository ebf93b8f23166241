//! Losses, with their default settings.

use sintered::prelude::*;

use super::Entry;

pub const TABLES: &[&[Entry]] = &[LOSSES];

functions! { LOSSES, |a|
    "binary_cross_entropy" => binary_cross_entropy(&a[0], &a[1]),
    "binary_cross_entropy_with_logits" => binary_cross_entropy_with_logits(&a[0], &a[1]),
    "contrastive_loss" => contrastive_loss(&a[0], &a[1], &a[2]),
    "cosine_embedding_loss" => cosine_embedding_loss(&a[0], &a[1], &a[2]),
    "cross_entropy" => cross_entropy(&a[0], &a[1]),
    "cross_entropy/smoothed" => CrossEntropyLoss::new().label_smoothing(0.1).weight(&a[2]).forward(&a[0], &a[1]),
    "cross_entropy/soft" => cross_entropy(&a[0], &a[1]),
    "dice_loss" => dice_loss(&a[0], &a[1]),
    "focal_loss" => focal_loss(&a[0], &a[1]),
    "gaussian_nll_loss" => gaussian_nll_loss(&a[0], &a[1], &a[2]),
    "huber_loss" => huber_loss(&a[0], &a[1]),
    "info_nce_loss" => info_nce_loss(&a[0], &a[1]),
    "kl_div" => KlDivLoss::new().reduction(Reduction::BatchMean).forward(&a[0], &a[1]),
    "l1_loss" => l1_loss(&a[0], &a[1]),
    "margin_ranking_loss" => margin_ranking_loss(&a[0], &a[1], &a[2]),
    "mse_loss" => mse_loss(&a[0], &a[1]),
    "nll_loss" => nll_loss(&a[0], &a[1]),
    "poisson_nll_loss" => poisson_nll_loss(&a[0], &a[1]),
    "power_error_loss" => power_error_loss(&a[0], &a[1]),
    "smooth_l1_loss" => smooth_l1_loss(&a[0], &a[1]),
    "triplet_margin_loss" => triplet_margin_loss(&a[0], &a[1], &a[2]),
}
