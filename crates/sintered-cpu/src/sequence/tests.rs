//! The sequence kernels against plain loops. They are the same code on every instruction set.

use itertools::iproduct;
use sintered_ir::op::{ArgSort, Check, Scan};
use sintered_ir::{DType, Layout};

use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

const DTYPES: [DType; 3] = [DType::F32, DType::F64, DType::I64];

fn drawn(dtype: DType, shape: &[usize], choices: &[f64]) -> Array {
    let mut rng = fastrand::Rng::with_seed(5);
    let values = std::iter::repeat_with(|| choices[rng.usize(..choices.len())]);
    Array::new(dtype, Layout::contiguous(shape).unwrap(), values)
}

#[test]
fn scan_sums_from_either_end_of_any_axis() {
    for (dtype, shape, axis, reverse) in iproduct!(DTYPES, [[1, 1, 1], [3, 4, 5], [23, 7, 301]], 0..3, [false, true]) {
        let x = drawn(dtype, &shape, &[-3.0, 0.5, 1.0, 2.0]);
        let (values, inner) = (x.values(), shape[axis + 1..].iter().product::<usize>());
        let sum = |at: usize| {
            let position = at / inner % shape[axis];
            let covered = if reverse { position..shape[axis] } else { 0..position + 1 };
            covered.map(|other| values[at - position * inner + other * inner]).sum::<f64>()
        };
        let got = run(Isa::chosen().unwrap(), Scan { axis, reverse }, &[&x]).unwrap();
        assert_close(&got[0].values(), &(0..values.len()).map(sum).collect::<Vec<_>>(), 0.0, (&x.spec, axis, reverse));
    }
}

#[test]
fn a_long_running_sum_does_not_drift() {
    let got = run(Isa::chosen().unwrap(), Scan { axis: 0, reverse: false }, &[&drawn(DType::F32, &[1 << 20], &[0.1])]);
    assert_close(&got.unwrap()[0].values()[(1 << 20) - 1..], &[104_857.6], 1e-6, "the last sum");
}

#[test]
fn sorting_is_stable_and_nan_is_largest() {
    let choices =
        [f64::NEG_INFINITY, -7.5, -7.25, -0.0, 0.0, 1.0, 1.000_000_2, 3e9, f64::INFINITY, f64::NAN, -f64::NAN];
    for (dtype, [rows, len], descending) in iproduct!(DTYPES, [[1, 1], [700, 19], [3, 5000]], [false, true]) {
        let x = drawn(dtype, &[rows, len], &choices);
        for keep in [0, 1, len / 2, len] {
            let first = |row: &[f64]| {
                let rising = |a: f64, b: f64| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
                let mut order: Vec<usize> = (0..len).collect();
                order.sort_by(|&a, &b| if descending { rising(row[b], row[a]) } else { rising(row[a], row[b]) });
                order.into_iter().take(keep).map(|index| index as f64)
            };
            let want: Vec<f64> = x.values().chunks(len).flat_map(first).collect();
            let got = run(Isa::chosen().unwrap(), ArgSort { descending, keep }, &[&x]).unwrap();
            assert_close(&got[0].values(), &want, 0.0, (&x.spec, descending, keep));
        }
    }
}

#[test]
fn a_check_shows_the_first_value_that_fails() {
    let x = Array::new(DType::F32, Layout::ordered(&[2, 2], &[1, 0]).unwrap(), [1.0, -2.5, -3.0, 4.0]);
    let check = |holds: [f64; 4]| {
        let holds = Array::new(DType::Bool, Layout::contiguous(&[2, 2]).unwrap(), holds);
        run(Isa::chosen().unwrap(), Check { rule: "it must be positive" }, &[&holds, &x]).err().map(|e| e.to_string())
    };
    assert_eq!(check([1.0; 4]), None);
    assert_eq!(check([1.0, 0.0, 0.0, 1.0]).unwrap(), "it must be positive, but one is -2.5");
}
