//! Learning-rate schedules. They run on the host in every mode.

use sintered::optim::{Anneal, OneCycle, Optimizer, Schedule, Scheduler, Sgd};
use sintered::{Param, Tensor};

use super::Op;
use crate::args::Args;

pub fn find(name: &str) -> Option<Op> {
    (name == "optim.lr_scheduler.OneCycleLR").then_some(Op::Steps(|a, _| rates(a, one_cycle(a))))
}

fn one_cycle(a: &Args) -> OneCycle {
    OneCycle::new(a.exact("max_lr"), a.size("total_steps"))
        .pct_start(a.exact("pct_start"))
        .anneal(a.choice("anneal_strategy", &[("cos", Anneal::Cosine), ("linear", Anneal::Linear)]))
        .div_factor(a.exact("div_factor"))
        .final_div_factor(a.exact("final_div_factor"))
}

/// The rate that an optimiser has before each step of the scheduler.
fn rates(a: &Args, schedule: impl Schedule + 'static) -> Vec<Tensor> {
    let optimizer = Sgd::new([Param::new(Tensor::zeros(1))], 0.0);
    let scheduler = Scheduler::new(&optimizer, schedule);
    let next = |_| {
        let rate = optimizer.lr() as f32;
        scheduler.step();
        rate
    };
    vec![Tensor::from_vec((0..a.size("steps")).map(next).collect(), a.size("steps"))]
}
