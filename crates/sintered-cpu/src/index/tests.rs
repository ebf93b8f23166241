//! The index kernels against plain loops over logical positions.

use itertools::iproduct;
use sintered_ir::backend::{InputLocation, Kernel};
use sintered_ir::expr::{Binary, Builder, Instr};
use sintered_ir::op::{ArgReduce, Combine, DistinctIds, Gather, Scatter, UpdateRows};
use sintered_ir::{DType, Fault, Layout};

use crate::backend::CheckedKernel;
use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

const DTYPES: [DType; 8] =
    [DType::F32, DType::F64, DType::BF16, DType::F16, DType::I64, DType::I32, DType::U8, DType::Bool];

pub(super) const COMBINES: [Combine; 5] =
    [Combine::Add, Combine::Replace, Combine::Multiply, Combine::Max, Combine::Min];

pub(super) fn combined(combine: Combine, total: f64, value: f64) -> f64 {
    match combine {
        Combine::Add => total + value,
        Combine::Replace => value,
        Combine::Multiply => total * value,
        Combine::Max | Combine::Min if total.is_nan() || value.is_nan() => f64::NAN,
        Combine::Max => total.max(value),
        Combine::Min => total.min(value),
    }
}

/// Contiguous, reversed in memory order, and with gaps.
fn layouts(shape: [usize; 3]) -> [Layout; 3] {
    let gaps = Layout::strided(&shape, &[2 * shape[1] * shape[2] + 3, 2 * shape[2], 2]);
    [Layout::contiguous(&shape), Layout::ordered(&shape, &[2, 1, 0]), gaps].map(Result::unwrap)
}

pub(super) fn integers(dtype: DType, layout: Layout, limit: usize, seed: u64) -> Array {
    let mut rng = fastrand::Rng::with_seed(seed);
    Array::new(dtype, layout, std::iter::repeat_with(|| rng.usize(..limit) as f64))
}

/// An index with `count` positions on `axis`: one of its own for each element, and one broadcast along the other axes.
fn indices(shape: [usize; 3], axis: usize, count: usize) -> [Array; 2] {
    let (mut sizes, mut strides) = (shape, [0; 3]);
    (sizes[axis], strides[axis]) = (count, 1);
    [Layout::contiguous(&sizes), Layout::strided(&sizes, &strides)]
        .map(|layout| integers(DType::I64, layout.unwrap(), shape[axis], 7))
}

/// The logical position in `shape` that each element of `index` names.
fn targets(shape: [usize; 3], axis: usize, index: &Array) -> Vec<usize> {
    let (inner, count) = (shape[axis + 1..].iter().product::<usize>(), index.spec.shape()[axis]);
    let target = |(at, value): (usize, f64)| (at / inner / count * shape[axis] + value as usize) * inner + at % inner;
    index.values().into_iter().enumerate().map(target).collect()
}

/// Small cases in every dtype, and cases of several chunks in the one-byte and default ones.
fn cases() -> impl Iterator<Item = (DType, [usize; 3], usize, usize)> {
    let small = iproduct!(DTYPES, [[3, 4, 5], [1, 1, 9], [2, 1, 1]], 0..3, [0, 1, 7]);
    let large = iproduct!([DType::F32, DType::U8], [[41, 13, 131]], 0..3, [90]);
    small.chain(large).chain([
        (DType::BF16, [41, 2, 700], 0, 90),
        (DType::F32, [50, 1, 31], 0, 700),
        (DType::I64, [50, 1, 1], 0, 700),
    ])
}

#[test]
fn gather_reads_the_indexed_elements() {
    let isa = Isa::chosen().unwrap();
    for (dtype, shape, axis, count) in cases() {
        for (layout, index) in iproduct!(layouts(shape), &indices(shape, axis, count)) {
            let x = integers(dtype, layout, 100, 1);
            let source = x.values();
            let want: Vec<_> = targets(shape, axis, index).into_iter().map(|at| source[at]).collect();
            let got = run(isa, Gather { axis }, &[&x, index]).unwrap();
            assert_close(&got[0].values(), &want, 0.0, (&x.spec, &index.spec, axis));
        }
    }
}

#[test]
fn scatter_combines_values_in_order() {
    for ((dtype, shape, axis, count), combine) in iproduct!(cases(), COMBINES) {
        for (layout, index) in iproduct!(layouts(shape), &indices(shape, axis, count)) {
            let x = integers(dtype, layout, 4, 1);
            // Products stay exact in every dtype.
            let limit = if combine == Combine::Multiply { 2 } else { 4 };
            let values = integers(dtype, Layout::contiguous(index.spec.shape()).unwrap(), limit, 2);
            let mut want = x.values();
            for (at, value) in targets(shape, axis, index).into_iter().zip(values.values()) {
                want[at] = combined(combine, want[at], value);
            }
            let want = Array::new(dtype, x.spec.packed(), want).values();
            for isa in Isa::available() {
                let got = run(isa, Scatter { axis, combine }, &[&x, index, &values]).unwrap();
                assert_close(&got[0].values(), &want, 0.0, (&x.spec, &index.spec, axis, combine, isa));
            }
        }
    }
}

#[test]
fn nan_wins_a_scattered_maximum_or_minimum_whenever_it_comes() {
    for (dtype, combine, isa) in
        iproduct!(&DTYPES[..4], [Combine::Max, Combine::Min], Isa::available().collect::<Vec<_>>())
    {
        let rows = |dtype, step, values: &[f64]| {
            let layout = Layout::strided(&[values.len(), 19], &[19, step]).unwrap();
            Array::new(dtype, layout, values.iter().flat_map(|&value| [value; 19]))
        };
        let (x, index) = (rows(*dtype, 1, &[f64::NAN, 0.0, 0.0]), rows(DType::I64, 0, &[0.0, 1.0, 1.0, 2.0, 2.0]));
        let values = rows(*dtype, 1, &[1.0, f64::NAN, 1.0, 1.0, f64::NAN]);
        let got = run(isa, Scatter { axis: 0, combine }, &[&x, &index, &values]).unwrap();
        assert!(got[0].values().iter().all(|value| value.is_nan()), "{dtype} {combine:?} {isa}");
    }
}

#[test]
fn distinct_ids_are_sorted_and_each_id_finds_its_own() {
    for (count, limit) in iproduct!([1, 5, 300], [1, 64, 200]) {
        let mut rng = fastrand::Rng::with_seed(4);
        let ids: Vec<f64> = (0..count).map(|_| rng.i64(-2..limit as i64 + 2) as f64).collect();
        let mut distinct: Vec<f64> = (0..limit).map(|id| id as f64).filter(|id| ids.contains(id)).collect();
        let slot = |id: &f64| distinct.iter().position(|own| own == id).map_or(-1.0, |slot| slot as f64);
        let slots: Vec<f64> = ids.iter().map(slot).collect();
        distinct.resize(count.min(limit), -1.0);
        let ids = Array::new(DType::I64, Layout::contiguous(&[count]).unwrap(), ids);
        let got = run(Isa::chosen().unwrap(), DistinctIds { limit }, &[&ids]).unwrap();
        assert_eq!([got[0].values(), got[1].values()], [distinct, slots]);
    }
}

#[test]
fn scattered_sums_do_not_stall() {
    for (dtype, count, value) in [(DType::F16, 4096, 1.0), (DType::BF16, 4096, 1.0), (DType::F32, 1 << 20, 0.1)] {
        let repeated = |dtype, len, value| Array::new(dtype, Layout::strided(&[len], &[0]).unwrap(), [value]);
        let inputs = [&repeated(dtype, 2, 0.0), &repeated(DType::I64, count, 1.0), &repeated(dtype, count, value)];
        let got = run(Isa::chosen().unwrap(), Scatter { axis: 0, combine: Combine::Add }, &inputs).unwrap();
        assert_close(&got[0].values(), &[0.0, count as f64 * value], 1e-6, dtype);
    }
}

#[test]
fn a_scatter_in_place_writes_nothing_if_an_index_is_out_of_range() {
    let vector = |dtype, values: [f64; 3]| Array::new(dtype, Layout::contiguous(&[3]).unwrap(), values);
    let (mut x, values) = (vector(DType::F32, [1.0, 2.0, 3.0]), vector(DType::F32, [10.0, 20.0, 30.0]));
    let mut scatter = |index: [f64; 3]| {
        let (op, index) = (Scatter { axis: 0, combine: Combine::Add }.into(), vector(DType::I64, index));
        let specs = [x.spec.clone(), index.spec.clone(), values.spec.clone()];
        let kernel = CheckedKernel::new(Isa::chosen().unwrap(), &op, &specs, &specs[..1]).unwrap();
        let sources = [
            InputLocation::Output(0),
            InputLocation::Memory(&index.buffer, 0),
            InputLocation::Memory(&values.buffer, 0),
        ];
        kernel.launch(&sources, &mut [&mut x.buffer])
    };
    assert!(matches!(scatter([0.0, -1.0, 3.0]), Err(Fault::Index { value: -1, limit: 3 })));
    assert!(matches!(scatter([0.0, 1.0, 3.0]), Err(Fault::Index { value: 3, limit: 3 })));
    scatter([2.0, 0.0, 2.0]).unwrap();
    assert_eq!(x.values(), [21.0, 2.0, 43.0]);
}

#[test]
fn arg_reduce_finds_the_first_extreme_and_nan_wins() {
    let small = iproduct!(DTYPES, [[3, 4, 5], [1, 1, 1], [2, 70, 37]]);
    for ((dtype, shape), axis, largest) in iproduct!(small.chain([(DType::F32, [90, 3, 301])]), 0..3, [true, false]) {
        for layout in layouts(shape) {
            let mut rng = fastrand::Rng::with_seed(3);
            let draw = || if rng.u8(..) == 0 { f64::NAN } else { rng.u8(..100).into() };
            let x = Array::new(dtype, layout, std::iter::repeat_with(draw));
            let (values, inner) = (x.values(), shape[axis + 1..].iter().product::<usize>());
            let search = |at: usize| {
                let value = |position: usize| values[(at / inner * shape[axis] + position) * inner + at % inner];
                let rank = |value: f64| if largest { -value } else { value } as i64 - 1000 * i64::from(value.is_nan());
                (0..shape[axis]).min_by_key(|&position| rank(value(position))).unwrap() as f64
            };
            let want: Vec<_> = (0..values.len() / shape[axis]).map(search).collect();
            for isa in Isa::available() {
                let got = run(isa, ArgReduce { axis, largest }, &[&x]).unwrap();
                assert_close(&got[0].values(), &want, 0.0, (&x.spec, axis, largest, isa));
            }
        }
    }
}

#[test]
fn rows_are_updated_up_to_the_first_id_that_does_not_rise() {
    let mut builder = Builder::default();
    let [a, b, step] = [DType::F32, DType::BF16, DType::F32].map(|dtype| builder.input(dtype));
    let sum = builder.push(Instr::Binary(Binary::Add, b, step));
    let op = UpdateRows { expr: builder.finish(&[(sum, DType::F32), (a, DType::BF16)]) };
    for (used, width, after) in iproduct!([0, 1, 290, 300], [1, 37], [-1.0, 0.0, 700.0]) {
        let [a, b] = [(DType::F32, 1), (DType::BF16, 2)]
            .map(|(dtype, seed)| integers(dtype, Layout::contiguous(&[700, width]).unwrap(), 50, seed));
        let steps = integers(DType::F32, Layout::contiguous(&[300, width]).unwrap(), 50, 3);
        let id = |at: usize| {
            if at < used {
                2.0 * at as f64
            } else if used == 0 {
                -1.0
            } else {
                after
            }
        };
        let ids = Array::new(DType::I64, Layout::contiguous(&[300]).unwrap(), (0..300).map(id));
        let (mut want_a, mut want_b, by) = (a.values(), b.values(), steps.values());
        for (at, column) in iproduct!(0..used, 0..width) {
            let place = 2 * at * width + column;
            (want_a[place], want_b[place]) = (want_b[place] + by[at * width + column], want_a[place]);
        }
        for isa in Isa::available() {
            let got = run(isa, op.clone(), &[&a, &b, &steps, &ids]).unwrap();
            assert!([got[0].values(), got[1].values()] == [&want_a[..], &want_b], "{used} rows of {width} on {isa}");
        }
    }
}
