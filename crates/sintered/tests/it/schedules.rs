//! Schedules against PyTorch's values.

use sintered::optim::Anneal;
use sintered::prelude::*;

use crate::checks::{assert_near, assert_refused};

#[test]
fn curves_have_pytorchs_rates() {
    let cases: [(Box<dyn Schedule>, [f64; 8]); 7] = [
        (Box::new(StepLr::new(1.0, 3, 0.5)), [1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25, 0.25]),
        (Box::new(MultiStepLr::new(1.0, [2, 5], 0.5)), [1.0, 1.0, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25]),
        (Box::new(LinearLr::new(0.2, 1.0, 4)), [0.2, 0.4, 0.6, 0.8, 1.0, 1.0, 1.0, 1.0]),
        (Box::new(PolynomialLr::new(1.0, 5, 2.0)), [1.0, 0.64, 0.36, 0.16, 0.04, 0.0, 0.0, 0.0]),
        (Box::new(CosineRestarts::new(1.0, 3).min_lr(0.1)), [1.0, 0.775, 0.325, 1.0, 0.775, 0.325, 1.0, 0.775]),
        (Box::new(CosineRestarts::new(1.0, 2).growth(2)), [1.0, 0.5, 1.0, 0.853553, 0.5, 0.146447, 1.0, 0.96194]),
        (
            Box::new(CosineLr::new(1.0, 5).min_lr(0.1)),
            [1.0, 0.914058, 0.689058, 0.410942, 0.185942, 0.1, 0.185942, 0.410942],
        ),
    ];
    for (schedule, expected) in cases {
        assert!((0.0..=1.0).contains(&schedule.lr(usize::MAX)));
        let unchanged = schedule.warmup(0);
        assert_near(&Tensor::from_vec((0..8).map(|step| unchanged.lr(step)).collect(), 8), &expected);
    }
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
fn a_plateau_has_pytorchs_rates_when_it_is_rebuilt_from_its_state_at_every_step() {
    let losses = [5.0, 4.6, 4.7, 4.8, 4.0, 4.0, f64::NAN, 4.0, 4.0, 4.0, 4.0, 4.0, 4.0];
    let rates = [1.0, 1.0, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2, 0.2, 0.2, 0.2];
    for sign in [1.0, -1.0] {
        let opt = Sgd::new(Linear::new(1, 1).parameters(), 1.0);
        let build = || {
            let plateau = ReduceOnPlateau::new(&opt).factor(0.5).patience(1).cooldown(1).threshold(0.1).min_lr(0.2);
            if sign < 0.0 { plateau.maximize() } else { plateau }
        };
        let mut state = build().state_dict();
        for (loss, expected) in losses.into_iter().zip(rates) {
            let (plateau, before) = (build(), opt.lr());
            plateau.load_state_dict(state).unwrap();
            assert_eq!((plateau.step(sign * loss), opt.lr()), (expected < before, expected));
            state = plateau.state_dict();
        }
    }
}

#[test]
fn impossible_settings_are_refused_by_name() {
    assert_refused(&["step_size must be at least 1"], || StepLr::new(1.0, 0, 0.5));
    assert_refused(&["gamma", "-0.5"], || ExponentialLr::new(1.0, -0.5));
    assert_refused(&["learning rate", "-1"], || CosineLr::new(-1.0, 10));
    assert_refused(&["growth must be at least 1"], || CosineRestarts::new(1.0, 10).growth(0));
}
