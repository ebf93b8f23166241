//! Softmax and cross-entropy against their formulas in `f64`.

use itertools::{iproduct, izip};
use sintered_ir::op::{CrossEntropy, CrossEntropyGrad, Softmax, SoftmaxGrad};
use sintered_ir::{DType, Fault, Layout};

use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

const SHAPES: [[usize; 2]; 9] =
    [[8, 25_000], [3, 1], [9, 3], [1000, 10], [8, 16], [8, 37], [8, 1024], [40, 1100], [2, 50_001]];

/// Logits far from 0, some masked. Rows 4 to 6 are all masked, hold a NaN and hold +∞.
fn logits(shape: [usize; 2]) -> Array {
    let mut rng = fastrand::Rng::with_seed(1);
    let value = |(row, column)| match (row, shape[1] - column) {
        (5, 1) => f64::NAN,
        (6, 1) => f64::INFINITY,
        // A long row has whole segments that are masked.
        _ if row == 4 || (row == 7 && (100..20_000).contains(&column)) || column % 5 == 1 => f64::NEG_INFINITY,
        _ => rng.f64() * 12.0 - 300.0,
    };
    Array::new(DType::F32, Layout::contiguous(&shape).unwrap(), iproduct!(0..shape[0], 0..shape[1]).map(value))
}

fn log_softmax(x: &Array) -> Vec<f64> {
    let row = |row: &[f64]| {
        let largest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let log_sum = row.iter().map(|x| (x - largest).exp()).sum::<f64>().ln();
        row.iter().map(|x| x - largest - log_sum).collect::<Vec<_>>()
    };
    x.values().chunks(x.spec.shape()[1]).flat_map(row).collect()
}

#[test]
fn softmax_and_its_gradient_follow_their_formulas() {
    let dtypes = [(DType::F32, 1e-6), (DType::F64, 1e-13)];
    for (isa, (dtype, tolerance), shape, log) in iproduct!(Isa::available(), dtypes, SHAPES, [false, true]) {
        if dtype == DType::F64 && shape[1] < super::ROW_COST {
            continue;
        }
        let with_dtype = |x: Array| Array::new(dtype, x.spec.layout.clone(), x.values());
        let x = with_dtype(logits(shape));
        let y = run(isa, Softmax { log }, &[&x]).unwrap().remove(0);
        // Comparing logarithms holds small probabilities to a relative error.
        let logarithms: Vec<_> = y.values().into_iter().map(|y| if log { y } else { y.ln() }).collect();
        assert_close(&logarithms, &log_softmax(&x), tolerance, (isa, shape, log));

        let gradient = with_dtype(Array::random(x.spec.layout.clone(), 2));
        let mut want = Vec::new();
        for (g, y) in gradient.values().chunks(shape[1]).zip(y.values().chunks(shape[1])) {
            let sum: f64 = izip!(g, y).map(|(g, y)| if log { *g } else { g * y }).sum();
            want.extend(izip!(g, y).map(|(g, y)| if log { g - y.exp() * sum } else { y * (g - sum) }));
        }
        let got = run(isa, SoftmaxGrad { softmax: Softmax { log } }, &[&gradient, &y]).unwrap();
        assert_close(&got[0].values(), &want, 1e-6, (isa, shape, log));
    }
}

#[test]
fn cross_entropy_and_its_gradient_follow_their_formulas() {
    for (isa, [rows, width], stride) in iproduct!(Isa::available(), SHAPES, [0, 2]) {
        let (x, loss) = (logits([rows, width]), CrossEntropy { ignore: Some(-100) });
        let class = |row: usize| (row % 4 != 1).then_some(row * 7 % width);
        let classes = (0..rows).map(|row| class(row).map_or(-100.0, |class| class as f64));
        let classes = Array::new(DType::I64, Layout::contiguous(&[rows]).unwrap(), classes);
        let (y, got) = (log_softmax(&x), run(isa, loss.clone(), &[&x, &classes]).unwrap());
        let want = (0..rows).map(|row| class(row).map_or(0.0, |class| -y[row * width + class]));
        assert_close(&got[0].values(), &Vec::from_iter(want), 1e-6, (isa, rows, width));

        let gradient = Array::random(Layout::strided(&[rows], &[stride]).unwrap(), 2);
        let g = gradient.values();
        let d_logit = |(row, column): (usize, usize)| {
            class(row).map_or(0.0, |class| g[row] * (y[row * width + column].exp() - f64::from(class == column)))
        };
        let got = run(isa, CrossEntropyGrad { loss }, &[&gradient, &x, &classes, &got[1]]).unwrap();
        let want: Vec<_> = iproduct!(0..rows, 0..width).map(d_logit).collect();
        assert_close(&got[0].values(), &want, 1e-6, (isa, rows, width));
    }
}

#[test]
fn a_class_out_of_range_is_a_fault() {
    for class in [-1, 3] {
        let classes = Array::new(DType::I64, Layout::contiguous(&[2]).unwrap(), [0.0, class as f64]);
        let got = run(Isa::chosen().unwrap(), CrossEntropy { ignore: Some(-100) }, &[&logits([2, 3]), &classes]);
        assert!(matches!(got, Err(Fault::Index { value, limit: 3 }) if value == class));
    }
}
