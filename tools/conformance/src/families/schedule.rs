//! Learning-rate schedules. They run on the host in every mode.

use sintered::optim::Anneal;
use sintered::prelude::*;

use super::Op;
use crate::args::Args;

pub fn find(name: &str) -> Option<Op> {
    Some(Op::Steps(match name.strip_prefix("optim.lr_scheduler.")? {
        "StepLR" => |a, _| rates(a, StepLr::new(a.exact("lr"), a.size("step_size"), a.exact("gamma"))),
        "ExponentialLR" => |a, _| rates(a, ExponentialLr::new(a.exact("lr"), a.exact("gamma"))),
        "CosineAnnealingLR" => {
            |a, _| rates(a, CosineLr::new(a.exact("lr"), a.size("T_max")).min_lr(a.exact("eta_min")))
        }
        "LinearLR" => |a, _| rates(a, linear(a)),
        "OneCycleLR" => |a, _| rates(a, one_cycle(a)),
        _ => return None,
    }))
}

fn linear(a: &Args) -> LinearLr {
    let [from, to] = ["start_factor", "end_factor"].map(|factor| a.exact("lr") * a.exact(factor));
    LinearLr::new(from, to, a.size("total_iters"))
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
