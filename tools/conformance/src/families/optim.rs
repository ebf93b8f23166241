//! Optimisers. One function takes a gradient and makes a step, and is called for each gradient in turn.

use sintered::optim::{Adam, AdamW, Optimizer, Sgd};
use sintered::{Param, Tensor};

use super::Op;
use crate::args::Args;
use crate::run::Mode;

/// The two forms of Adam take the same settings.
macro_rules! adam {
    ($optimizer:ident, $a:ident, $param:ident) => {{
        let adam = $optimizer::new([$param], $a.exact("lr"))
            .weight_decay($a.exact("weight_decay"))
            .betas($a.exact("beta1"), $a.exact("beta2"))
            .eps($a.exact("eps"));
        if $a.flag("amsgrad") { adam.amsgrad() } else { adam }
    }};
}

pub fn find(name: &str) -> Option<Op> {
    Some(Op::Steps(match name {
        "optim.SGD" => |a, mode| steps(a, mode, |param| sgd(a, param)),
        "optim.Adam" => |a, mode| steps(a, mode, |param| adam!(Adam, a, param)),
        "optim.AdamW" => |a, mode| steps(a, mode, |param| adam!(AdamW, a, param)),
        _ => return None,
    }))
}

fn sgd(a: &Args, param: &Param) -> Sgd {
    Sgd::new([param], a.exact("lr"))
        .weight_decay(a.exact("weight_decay"))
        .momentum(a.exact("momentum"))
        .dampening(a.exact("dampening"))
        .nesterov(a.flag("nesterov"))
}

/// The parameter after each step.
fn steps<O: Optimizer>(a: &Args, mode: Mode, build: impl FnOnce(&Param) -> O) -> Vec<Tensor> {
    let param = Param::new(a.tensor("param").clone());
    let optimizer = build(&param);
    let step = mode.function(|gradient| {
        param.set_grad(gradient.first().cloned());
        optimizer.step();
        vec![param.tensor().detach()]
    });
    a.list("gradients").iter().flat_map(|gradient| step(&vec![gradient.clone()])).collect()
}
