//! Loss functions.

use sintered::prelude::*;

use crate::args::Args;

family! { |a|
    "F.cross_entropy" => cross_entropy_loss(a).forward(a.input(), a.tensor("target")),
    "F.mse_loss" => MseLoss::new().reduction(reduction(a)).forward(a.input(), a.tensor("target")),
}

fn reduction(a: &Args) -> Reduction {
    a.choice("reduction", &[("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)])
}

fn cross_entropy_loss(a: &Args) -> CrossEntropyLoss {
    let loss = CrossEntropyLoss::new()
        .ignore_index(a.int("ignore_index"))
        .label_smoothing(a.number("label_smoothing"))
        .reduction(reduction(a));
    a.optional("weight").into_iter().fold(loss, CrossEntropyLoss::weight)
}
