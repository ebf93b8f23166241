//! The distance kernels against plain loops.

use itertools::iproduct;
use sintered_ir::op::{Distances, DistancesGrad};
use sintered_ir::{DType, Layout};

use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

/// Small whole numbers, so that some points coincide and some coordinates tie.
fn points(dtype: DType, shape: [usize; 3], order: &[usize], seed: u64) -> Array {
    let mut rng = fastrand::Rng::with_seed(seed);
    Array::new(dtype, Layout::ordered(&shape, order).unwrap(), std::iter::repeat_with(|| rng.i8(-2..3).into()))
}

#[test]
fn distances_and_their_gradient_match_plain_loops() {
    let sizes = [[1, 1, 6, 1], [2, 7, 37, 2], [1, 261, 9, 3], [1, 5, 33, 259]];
    let cases = iproduct!(Isa::available(), [DType::F32, DType::F64], [1.0, 2.0], sizes, [[0, 1, 2], [2, 0, 1]]);
    for (isa, dtype, p, [batch, m, n, width], order) in cases {
        let case = (isa, dtype, p, [batch, m, n, width], order);
        let [a, b, g] = [([batch, m, width], 1), ([batch, n, width], 2), ([batch, m, n], 3)]
            .map(|(shape, seed)| points(dtype, shape, &order, seed));
        let (av, bv, gv) = (a.values(), b.values(), g.values());
        let difference =
            |set: usize, i: usize, j: usize, k: usize| bv[(set * n + j) * width + k] - av[(set * m + i) * width + k];
        let distance =
            |(set, i, j)| (0..width).map(|k| difference(set, i, j, k).abs().powf(p)).sum::<f64>().powf(1.0 / p);
        let want: Vec<f64> = iproduct!(0..batch, 0..m, 0..n).map(distance).collect();
        let got = run(isa, Distances::new(p), &[&a, &b]).unwrap();
        assert_close(&got[0].values(), &want, 1e-6, case);

        let slope = |set: usize, i: usize, j: usize, k: usize| match difference(set, i, j, k) {
            0.0 => 0.0,
            d => d.signum() * (d.abs() / want[(set * m + i) * n + j]).powf(p - 1.0),
        };
        let sum = |(set, j, k)| (0..m).map(|i| gv[(set * m + i) * n + j] * slope(set, i, j, k)).sum();
        let want: Vec<f64> = iproduct!(0..batch, 0..n, 0..width).map(sum).collect();
        let got = run(isa, DistancesGrad { distances: Distances::new(p) }, &[&a, &b, &g, &got[0]]).unwrap();
        assert_close(&got[0].values(), &want, 1e-5, case);
    }
}
