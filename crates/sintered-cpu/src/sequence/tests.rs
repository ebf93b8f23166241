//! The sequence kernels against plain loops.

use itertools::iproduct;
use sintered_ir::op::{
    ArgReduce, ArgSort, Check, Nonzero, OrderStatistics, ProductScan, ProductScanGrad, Scan, SearchSorted,
};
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
    for (isa, dtype, shape, axis, reverse) in
        iproduct!(Isa::available(), DTYPES, [[1, 1, 1], [3, 4, 5], [23, 7, 301]], 0..3, [false, true])
    {
        let x = drawn(dtype, &shape, &[-3.0, 0.5, 1.0, 2.0]);
        let (values, inner) = (x.values(), shape[axis + 1..].iter().product::<usize>());
        let sum = |at: usize| {
            let position = at / inner % shape[axis];
            let covered = if reverse { position..shape[axis] } else { 0..position + 1 };
            covered.map(|other| values[at - position * inner + other * inner]).sum::<f64>()
        };
        let got = run(isa, Scan { axis, reverse }, &[&x]).unwrap();
        assert_close(&got[0].values(), &(0..values.len()).map(sum).collect::<Vec<_>>(), 0.0, (&x.spec, axis, reverse));
    }
}

#[test]
fn a_long_running_sum_does_not_drift() {
    let got = run(Isa::chosen().unwrap(), Scan { axis: 0, reverse: false }, &[&drawn(DType::F32, &[1 << 20], &[0.1])]);
    assert_close(&got.unwrap()[0].values()[(1 << 20) - 1..], &[104_857.6], 1e-6, "the last sum");
}

#[test]
fn long_sums_are_right_across_their_segments() {
    for (shape, reverse) in iproduct!([[1, 60_000, 1], [2, 16_800, 3], [3, 8401, 1]], [false, true]) {
        let x = drawn(DType::F32, &shape, &[-3.0, 0.5, 1.0, 2.0]);
        let (mut want, inner) = (x.values(), shape[2]);
        for block in want.chunks_mut(shape[1] * inner) {
            if reverse {
                (inner..block.len()).rev().for_each(|at| block[at - inner] += block[at]);
            } else {
                (inner..block.len()).for_each(|at| block[at] += block[at - inner]);
            }
        }
        let got = run(Isa::chosen().unwrap(), Scan { axis: 1, reverse }, &[&x]).unwrap();
        assert_close(&got[0].values(), &want, 0.0, (shape, reverse));
    }
}

#[test]
fn running_products_and_their_gradient_hold_at_zeros() {
    let shapes = [[1, 1, 1], [9, 7, 1], [3, 6, 3], [2, 5, 37]];
    for (isa, dtype, shape) in iproduct!(Isa::available(), DTYPES, shapes) {
        let (x, g) = (drawn(dtype, &shape, &[-3.0, 0.0, 1.0, 2.0, 2.0]), drawn(dtype, &shape, &[1.0, -2.0]));
        let (xs, gs, [_, len, inner]) = (x.values(), g.values(), shape);
        let up_to = |at: usize| (at - at / inner % len * inner..=at).step_by(inner);
        let y = run(isa, ProductScan { axis: 1 }, &[&x]).unwrap().swap_remove(0);
        let want: Vec<f64> = (0..xs.len()).map(|at| up_to(at).map(|k| xs[k]).product()).collect();
        assert_close(&y.values(), &want, 0.0, (isa, &x.spec));
        if dtype.is_float() {
            let term =
                |at: usize, later: usize| gs[later] * up_to(later).filter(|&k| k != at).map(|k| xs[k]).product::<f64>();
            let slope = |at: usize| (0..len - at / inner % len).map(|step| term(at, at + step * inner)).sum();
            let got = run(isa, ProductScanGrad { axis: 1 }, &[&g, &x, &y]).unwrap();
            assert_close(&got[0].values(), &(0..xs.len()).map(slope).collect::<Vec<_>>(), 0.0, (isa, &x.spec));
        }
    }
}

const ORDERED_DTYPES: [DType; 7] = [DType::F32, DType::F64, DType::BF16, DType::F16, DType::I64, DType::I32, DType::U8];

/// Lists of values: special ones with many ties, mostly distinct ones, ones that differ in their last bits, and one.
fn populations() -> [Vec<f64>; 4] {
    let special =
        [f64::NEG_INFINITY, -7.5, -7.25, -0.0, 0.0, 1.0, 1.000_000_2, 3e9, f64::INFINITY, f64::NAN, -f64::NAN];
    let close = (0..300).map(|at| 1.0 + f64::from(at) * 1e-13).chain([-1e300]);
    [special.to_vec(), (-4000..4000).map(|at| f64::from(at) * 0.37).collect(), close.collect(), vec![4.0]]
}

/// The positions of a row's elements in stable order.
fn plain_order(row: &[f64], descending: bool) -> Vec<usize> {
    let rising = |a: f64, b: f64| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
    let mut order: Vec<usize> = (0..row.len()).collect();
    order.sort_by(|&a, &b| if descending { rising(row[b], row[a]) } else { rising(row[a], row[b]) });
    order
}

const ROW_SHAPES: [[usize; 2]; 6] = [[1, 1], [37, 3], [21, 19], [17, 128], [5, 300], [1, 5000]];

#[test]
fn sorting_is_stable_and_nan_is_largest() {
    for (dtype, [rows, len], choices, descending) in iproduct!(ORDERED_DTYPES, ROW_SHAPES, populations(), [false, true])
    {
        let x = drawn(dtype, &[rows, len], &choices);
        let orders: Vec<_> = x.values().chunks(len).map(|row| plain_order(row, descending)).collect();
        for (isa, keep) in iproduct!(Isa::available(), [0, 1, len / 5, len]) {
            let want: Vec<f64> = orders.iter().flat_map(|order| &order[..keep]).map(|&index| index as f64).collect();
            let got = run(isa, ArgSort { descending, keep }, &[&x]).unwrap();
            assert_close(&got[0].values(), &want, 0.0, (isa, &x.spec, descending, keep));
        }
    }
}

#[test]
fn order_statistics_are_those_of_a_sort_unless_a_row_has_a_nan() {
    for (isa, dtype, [rows, len], choices) in iproduct!(Isa::available(), ORDERED_DTYPES, ROW_SHAPES, populations()) {
        let x = drawn(dtype, &[rows, len], &choices);
        let (first, count) = (len / 3, len.min(2));
        let statistics = |row: &[f64]| {
            let order = plain_order(row, false);
            let has_nan = row[order[len - 1]].is_nan();
            (first..first + count).map(move |rank| order[if has_nan { len - 1 } else { rank }] as f64)
        };
        let want: Vec<f64> = x.values().chunks(len).flat_map(statistics).collect();
        let got = run(isa, OrderStatistics { first, count }, &[&x]).unwrap();
        assert_close(&got[0].values(), &want, 0.0, (isa, &x.spec));
    }
}

#[test]
fn a_few_long_searches_find_the_first_extreme() {
    let shapes = [[3000, 1], [1100, 3], [700, 40]];
    for (isa, dtype, [len, inner], choices) in iproduct!(Isa::available(), ORDERED_DTYPES, shapes, populations()) {
        let x = drawn(dtype, &[len, inner], &choices);
        let values = x.values();
        let first =
            |column: usize| plain_order(&values[column..].iter().step_by(inner).copied().collect::<Vec<_>>(), true)[0];
        let got = run(isa, ArgReduce { axis: 0, largest: true }, &[&x]).unwrap();
        assert_close(&got[0].values(), &(0..inner).map(|at| first(at) as f64).collect::<Vec<_>>(), 0.0, (isa, &x.spec));
    }
}

#[test]
fn binary_search_counts_the_entries_before_a_value() {
    let dtypes = [DType::F32, DType::F64, DType::I64, DType::I32, DType::U8];
    for (dtype, len, right) in iproduct!(dtypes, [0, 1, 8, 45], [false, true]) {
        let entry = |row: usize, at: usize| (row + at / 2) as f64;
        let entries = iproduct!(0..3, 0..len).map(|(row, at)| entry(row, at));
        let sorted = Array::new(dtype, Layout::contiguous(&[3, len]).unwrap(), entries);
        let values = drawn(dtype, &[3, 29], &[0.0, 1.0, 2.0, 4.0, 11.0, 22.0, 99.0]);
        let count = |(place, value): (usize, f64)| {
            (0..len).map(|at| entry(place / 29, at)).filter(|&entry| entry < value || (right && entry == value)).count()
                as f64
        };
        let want: Vec<f64> = values.values().into_iter().enumerate().map(count).collect();
        let got = run(Isa::chosen().unwrap(), SearchSorted { right }, &[&sorted, &values]).unwrap();
        assert_close(&got[0].values(), &want, 0.0, (dtype, len, right));
    }
}

#[test]
fn nonzero_lists_the_first_positions_and_pads_them() {
    for (shape, size) in iproduct!([[1, 1, 1], [5, 1, 7], [13, 8, 21]], [1, 20, 3000]) {
        let mask = drawn(DType::Bool, &shape, &[0.0, 1.0, 1.0]);
        let positions = iproduct!(0..shape[0], 0..shape[1], 0..shape[2]).zip(mask.values()).filter(|(_, x)| *x != 0.0);
        let indices = positions.flat_map(|((i, j, k), _)| [i, j, k].map(|index| index as f64));
        let want: Vec<f64> = indices.chain(std::iter::repeat(-5.0)).take(3 * size).collect();
        let got = run(Isa::chosen().unwrap(), Nonzero { size, fill: -5 }, &[&mask]).unwrap();
        assert_close(&got[0].values(), &want, 0.0, (shape, size));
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
