//! Initialisers have the moments and bounds of their definitions.

use sintered::prelude::*;

use crate::checks::{assert_near, assert_refused, values};

#[test]
fn draws_have_their_distributions_mean_deviation_and_bounds() {
    const ANY: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];
    // The shape has a fan-in of 200 and a fan-out of 1,800. The truncated moments are by integration.
    let cases = [
        (Init::xavier_uniform().gain(2.0), 0.0, 0.063246, [-0.109545, 0.109545]),
        (Init::xavier_normal(), 0.0, 0.031623, ANY),
        (Init::kaiming_uniform(), 0.0, 0.1, [-0.173206, 0.173206]),
        (Init::kaiming_normal().fan_out(), 0.0, 0.033333, ANY),
        (Init::normal(3.0, 0.5), 3.0, 0.5, ANY),
        (Init::constant(0.5), 0.5, 0.0, [0.5, 0.5]),
        (Init::truncated_normal(1.0, 0.5, 0.0, 2.0), 1.0, 0.439813, [0.0, 2.0]),
        (Init::truncated_normal(0.0, 0.02, -2.0, 2.0), 0.0, 0.02, ANY),
        (Init::truncated_normal(0.0, 1.0, f64::NEG_INFINITY, -10.0), -10.098093, 0.097187, [ANY[0], -10.0]),
    ];
    manual_seed(0);
    for (init, mean, std, [low, high]) in cases {
        let x = init.param([450, 50, 2, 2]).tensor();
        assert!((x.mean().item() - mean).abs() <= 0.015 * std, "{init:?} has mean {}", x.mean());
        assert!((x.std().item() - std).abs() <= 0.015 * std, "{init:?} has deviation {}", x.std());
        assert!(x.min().item() >= low && x.max().item() <= high, "{init:?} is out of bounds");
    }
}

#[test]
fn orthogonal_weights_have_orthonormal_rows_or_columns() {
    manual_seed(1);
    for shape in [&[1, 1][..], &[67, 67], &[5, 3, 2, 2], &[40, 9], &[0, 3]] {
        let param = Param::new(Tensor::zeros(shape).cast(DType::F64));
        Init::orthogonal().gain(2.0).apply(&param);
        let q = param.tensor().flatten_from(1) / 2.0;
        let q = if q.size(0) > q.size(1) { q.t() } else { q };
        assert_near(&q.matmul(&q.t()), &values(&Tensor::eye(q.size(0))));
    }
}

#[test]
fn impossible_settings_are_refused_by_name() {
    assert_refused(&["two axes", "[3]"], || Init::xavier_normal().param([3]));
    assert_refused(&["`fan_out` applies only"], || Init::xavier_normal().fan_out());
    assert_refused(&["std -1"], || Init::normal(0.0, -1.0));
    assert_refused(&["nothing between 1 and -1"], || Init::truncated_normal(0.0, 1.0, 1.0, -1.0));
}
