//! Optimisers against their definitions in plain `f64`, and schedules against PyTorch's values.

use sintered::optim::Anneal;
use sintered::prelude::*;

use crate::checks::{assert_near, assert_refused};

const GRADIENTS: [f64; 6] = [3.0, -0.5, 0.0, 0.01, -2.0, 0.25];

/// Checks each step from a weight of 1 against `reference`, which maps the step, the weight and the gradient.
fn check<O: Optimizer>(make: impl Fn(&Param) -> O, mut reference: impl FnMut(i32, f64, f64) -> f64) {
    let (w, mut expected) = (Param::new(Tensor::ones([37])), 1.0);
    let opt = make(&w);
    for (step, gradient) in (1..).zip(GRADIENTS) {
        w.set_grad(Tensor::ones([37]) * gradient);
        opt.step();
        expected = reference(step, expected, gradient);
        assert_near(&w.tensor(), &[expected; 37]);
    }
}

#[test]
fn sgd_follows_its_definition() {
    for (momentum, dampening, nesterov) in [(0.0, 0.0, false), (0.0, 0.5, false), (0.9, 0.3, false), (0.8, 0.0, true)] {
        let mut velocity = 0.0;
        check(
            |w| Sgd::new([w], 0.1).weight_decay(0.2).dampening(dampening).momentum(momentum).nesterov(nesterov),
            |step, w, g| {
                let g = g + 0.2 * w;
                velocity = if step == 1 || momentum == 0.0 { g } else { momentum * velocity + (1.0 - dampening) * g };
                w - 0.1 * if nesterov { g + momentum * velocity } else { velocity }
            },
        );
    }
}

fn adam_reference(coupled: f64, decoupled: f64, amsgrad: bool) -> impl FnMut(i32, f64, f64) -> f64 {
    let (mut m, mut v, mut peak) = (0.0, 0.0, 0.0f64);
    move |step, w, g| {
        let g = g + coupled * w;
        (m, v) = (0.8 * m + 0.2 * g, 0.6 * v + 0.4 * g * g);
        peak = if amsgrad { peak.max(v) } else { v };
        let direction = m / (1.0 - 0.8f64.powi(step)) / ((peak / (1.0 - 0.6f64.powi(step))).sqrt() + 0.1);
        w - 0.1 * (decoupled * w + direction)
    }
}

#[test]
fn adam_and_adamw_follow_their_definitions() {
    let adam = |w: &Param| Adam::new([w], 0.1).betas(0.8, 0.6).eps(0.1).weight_decay(0.2);
    let adamw = |w: &Param| AdamW::new([w], 0.1).betas(0.8, 0.6).eps(0.1).weight_decay(0.2);
    check(adam, adam_reference(0.2, 0.0, false));
    check(adamw, adam_reference(0.0, 0.2, false));
    check(|w| adam(w).amsgrad(), adam_reference(0.2, 0.0, true));
    check(|w| adamw(w).amsgrad(), adam_reference(0.0, 0.2, true));
}

#[test]
fn a_saved_optimiser_and_schedule_resume_an_unbroken_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    for (half, expected) in [[0.899000, 0.798519, 0.748715], [0.699288, 0.674785, 0.650459]].into_iter().enumerate() {
        let w = Param::new(Tensor::new(1.0f32));
        let opt = AdamW::new([&w], 0.1);
        let scheduler = Scheduler::new(&opt, |step| 0.1 * 0.5f64.powi(step as i32 / 2));
        if half == 1 {
            load(&(&w, &opt, &scheduler), &path).unwrap();
        }
        for expected in expected {
            opt.zero_grad();
            w.tensor().square().backward();
            opt.step();
            scheduler.step();
            assert_near(&w.tensor(), &[expected]);
        }
        save(&(&w, &opt, &scheduler), &path).unwrap();
    }
}

#[test]
fn groups_have_their_own_settings_and_share_the_base_rate() {
    let params = [(); 3].map(|()| Param::new(Tensor::ones([1])));
    let [a, b, c] = &params;
    let opt = Sgd::new([a], 1.0).weight_decay(0.5).group([b]).weight_decay(0.0).lr_scale(2.0).group([c]);
    opt.set_lr(0.1);
    opt.groups().iter().next().unwrap().setting("weight_decay").unwrap().set(1.0);
    params.iter().for_each(|param| param.set_grad(Tensor::ones([1])));
    opt.step();
    for (param, expected) in params.iter().zip([0.8, 0.8, 0.85]) {
        assert_near(&param.tensor(), &[expected]);
    }
}

#[test]
fn a_parameter_without_a_gradient_is_skipped_whole() {
    let layer = Linear::new(1, 1);
    let (opt, bias) = (AdamW::new(layer.parameters(), 0.1), layer.bias().unwrap().tensor().item());
    layer.weight().set_grad(Tensor::ones([1, 1]));
    opt.step();
    let state = opt.state_dict();
    assert_eq!(layer.bias().unwrap().tensor().item(), bias);
    assert_eq!([state["groups.0.state.weight.step"].item(), state["groups.0.state.bias.step"].item()], [1.0, 0.0]);
}

#[test]
fn optimiser_state_follows_a_cast_of_its_parameter() {
    let w = Param::new(Tensor::zeros([2]));
    let opt = Sgd::new([&w], 1.0).momentum(0.5);
    w.set_grad(Tensor::ones([2]));
    opt.step();
    w.cast(DType::F64);
    opt.step();
    assert_eq!(w.tensor().to_vec::<f64>(), [-2.5; 2]);
}

#[test]
fn one_cycle_has_pytorchs_rates_and_is_finite_at_the_edges() {
    let cosine = OneCycle::new(0.03, 31);
    let linear = OneCycle::new(0.1, 63).pct_start(0.45).anneal(Anneal::Linear).div_factor(10.0).final_div_factor(100.0);
    let cases = [
        (cosine, [(0, 0.0012), (8, 0.029907264), (9, 0.02992304), (30, 1.2e-7), (99, 1.2e-7)]),
        (linear, [(0, 0.01), (27, 0.09884826), (28, 0.09812597), (61, 0.0029831168), (62, 1e-4)]),
    ];
    for (cycle, rates) in cases {
        for (step, expected) in rates {
            assert!((cycle.lr(step) / expected - 1.0).abs() < 1e-6, "{cycle:?} gives {} at {step}", cycle.lr(step));
        }
    }
    for (total, share) in [(1, 0.0), (1, 0.3), (1, 1.0), (2, 0.5), (4, 0.25), (4, 1.0)] {
        let cycle = OneCycle::new(1.0, total).pct_start(share);
        assert!((0..6).all(|step| (0.0..=1.0).contains(&cycle.lr(step))), "{cycle:?}");
    }
}

#[test]
fn impossible_settings_are_refused_by_name() {
    type Mistake = fn(&Param);
    let cases: [(Mistake, &str); 6] = [
        (|w| _ = Sgd::new([w], -0.1), "the learning rate must be finite and at least 0, not -0.1"),
        (|w| Sgd::new([w], 0.1).set_lr(f64::NAN), "not NaN"),
        (|w| _ = Sgd::new([w], 0.1).momentum(-1.0), "momentum must be"),
        (|w| _ = Adam::new([w], 0.1).betas(0.9, 1.0), "the betas must be below 1"),
        (|w| _ = Adam::new([w], 0.1).group([w]), "is in two groups"),
        (|_| _ = Adam::new(Relu.parameters(), 0.1), "no parameters"),
    ];
    for (mistake, expected) in cases {
        assert_refused(&[expected], || mistake(&Param::new(Tensor::ones([1]))));
    }
}
