//! Optimiser steps, and the other updates of parameters. The first half of the inputs are the parameters' values, and
//! the second half their gradients.

use sintered::prelude::*;

use super::{Entry, Step};
use crate::args::Args;

pub const TABLES: &[&[Entry]] = &[UPDATES];

/// So high that one step changes the weights by far more than the comparison's tolerance.
const LR: f64 = 0.5;

const UPDATES: &[Entry] = &[
    ("Sgd", |a| stepping(a, |params| Box::new(Sgd::new(params, LR).momentum(0.9)))),
    ("Adam", |a| stepping(a, |params| Box::new(Adam::new(params, LR)))),
    ("AdamW", |a| stepping(a, |params| Box::new(AdamW::new(params, LR).weight_decay(0.01)))),
    ("RAdam", |a| stepping(a, |params| Box::new(RAdam::new(params, LR)))),
    ("RmsProp", |a| stepping(a, |params| Box::new(RmsProp::new(params, LR)))),
    ("Adagrad", |a| stepping(a, |params| Box::new(Adagrad::new(params, LR)))),
    ("Adadelta", |a| stepping(a, |params| Box::new(Adadelta::new(params, LR)))),
    ("Lion", |a| stepping(a, |params| Box::new(Lion::new(params, LR)))),
    ("Muon", |a| stepping(a, |params| Box::new(Muon::new(params, LR).weight_decay(0.1)))),
    ("Ranger", |a| stepping(a, |params| Box::new(Ranger::new(params, LR).weight_decay(0.0).period(5)))),
    ("Lookahead", |a| stepping(a, |params| Box::new(Lookahead::new(Sgd::new(params, LR).momentum(0.9))))),
    ("Ema", |a| {
        let params = parameters(a);
        let ema = Ema::new(params.clone(), 0.99);
        updating(params, move |_| ema.update())
    }),
    ("LossScaler", |a| {
        let params = parameters(a);
        let (scaler, optimizer) =
            (LossScaler::new().initial_scale(1.0).growth(2.0, 1 << 24), Sgd::new(params.clone(), LR));
        updating(params, move |_| drop(scaler.step(&optimizer)))
    }),
    ("clip_grad_norm", |a| updating(parameters(a), |params| drop(clip_grad_norm(params.to_vec(), 1.0)))),
    ("clip_grad_value", |a| updating(parameters(a), |params| clip_grad_value(params.to_vec(), 0.5))),
    ("grads_are_finite", |a| {
        let params = parameters(a);
        Step { run: Box::new(move |_| vec![grads_are_finite(params.clone())]), layer: None, updated: Vec::new() }
    }),
];

/// Each parameter owns a copy of its value and gradient, so that it can update them in place.
fn parameters(a: &Args) -> Vec<Param> {
    let (values, gradients) = a.tensors.split_at(a.tensors.len() / 2);
    let parameter = |(value, gradient): (&Tensor, &Tensor)| {
        let param = Param::new(value * 1.0);
        param.set_grad(gradient * 1.0);
        param
    };
    values.iter().zip(gradients).map(parameter).collect()
}

fn updating(params: Vec<Param>, update: impl Fn(&[Param]) + Send + Sync + 'static) -> Step {
    let updated = params.clone();
    let run = move |_: &Args| {
        update(&params);
        Vec::new()
    };
    Step { run: Box::new(run), layer: None, updated }
}

fn stepping(a: &Args, build: fn(Vec<Param>) -> Box<dyn Optimizer>) -> Step {
    let params = parameters(a);
    let optimizer = build(params.clone());
    updating(params, move |_| optimizer.step())
}
