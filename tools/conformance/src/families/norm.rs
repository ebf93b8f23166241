//! Normalisation.

use sintered::{BatchNormOptions, Tensor};

use super::Op;
use crate::args::Args;

pub fn find(name: &str) -> Option<Op> {
    (name == "F.batch_norm").then_some(Op::Call { call: batch_norm, updated: &["running_mean", "running_var"] })
}

fn batch_norm(a: &Args) -> Vec<Tensor> {
    let running = a.buffer("running_mean").zip(a.buffer("running_var"));
    let options =
        BatchNormOptions::new().training(a.flag("training")).momentum(a.number("momentum")).eps(a.number("eps"));
    let mut results = vec![a.input().batch_norm(running, a.optional("weight"), a.optional("bias"), options)];
    results.extend(running.into_iter().flat_map(|(mean, variance)| [mean.tensor(), variance.tensor()]));
    results
}
