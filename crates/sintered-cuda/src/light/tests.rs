use itertools::iproduct;
use sintered_ir::op::*;
use sintered_ir::{DType, Layout, Number};

use crate::recipe::{Array, Base, Ptr, Recipe};
use crate::select::write_recipe;
use crate::testing::{Sample, agree, contiguous, device};

/// Indices below `limit`.
fn indices(layout: Layout, limit: usize) -> Sample {
    let mut rng = fastrand::Rng::with_seed(limit as u64);
    Sample::new(DType::I64, layout, std::iter::repeat_with(|| rng.usize(..limit) as f64))
}

/// For a `[6, 8]` array: an axis, and an index along it that is dense, transposed or shared by whole rows. The last two
/// are out of range.
fn index_cases() -> Vec<(usize, Sample)> {
    let strided = |shape: [usize; 2], strides: [usize; 2]| Layout::strided(&shape, &strides).unwrap();
    vec![
        (0, indices(strided([300, 8], [1, 0]), 6)),
        (0, indices(strided([1, 8], [0, 0]), 6)),
        (0, indices(strided([5, 8], [1, 5]), 6)),
        (1, indices(contiguous(&[6, 11]), 8)),
        (1, indices(strided([6, 3], [0, 1]), 8)),
        (1, indices(contiguous(&[6, 0]), 8)),
        (0, indices(strided([40, 8], [1, 0]), 9)),
        (1, Sample::new(DType::I64, strided([6, 2], [1, 6]), [0., 1., 2., -4., 9., 1., 0., 0., 8., 0., 0., 0.])),
    ]
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn gathers_agree_and_report_the_first_bad_index() {
    for (dtype, (axis, index)) in iproduct!([DType::F32, DType::I64, DType::F16, DType::Bool], index_cases()) {
        let x = Sample::random(dtype, contiguous(&[6, 8]), 0);
        agree(Gather { axis }, &[&x, &index], 0.0);
        agree(Gather { axis }, &[&x.unaligned(), &index], 0.0);
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn scatters_agree_and_the_last_replacement_wins() {
    let dtypes = [DType::F32, DType::F64, DType::I64, DType::I32, DType::U8, DType::Bool, DType::BF16];
    for (dtype, (axis, index), combine) in iproduct!(dtypes, index_cases(), [Combine::Add, Combine::Replace]) {
        // Small whole numbers, whose sums are exact in any order and at any width.
        let whole = |shape: &[usize]| Sample::new(dtype, contiguous(shape), indices(contiguous(shape), 3).values());
        agree(Scatter { axis, combine }, &[&whole(&[6, 8]), &index, &whole(index.spec.shape())], 0.0);
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn joins_and_padding_agree() {
    let parts = [[2, 3], [2, 0], [2, 8]].map(|shape| Sample::random(DType::F32, contiguous(&shape), 1));
    agree(Concat { axis: 1 }, &parts.each_ref(), 0.0);
    let [shape, starts, steps] = [[5, 20], [1, 2], [3, 2]].map(|dims| dims[..].into());
    agree(Pad { shape, starts, steps, value: Number::F64(1.5) }, &[&parts[2]], 0.0);
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn scans_agree_over_several_levels_of_chunks() {
    let shapes = [[2, 2500, 1], [2, 70, 3], [3, 1, 2], [2, 0, 2]];
    for (dtype, shape, reverse) in iproduct!([DType::F32, DType::I64], shapes, [false, true]) {
        agree(Scan { axis: 1, reverse }, &[&Sample::random(dtype, contiguous(&shape), 2)], 1e-5);
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn sorts_are_stable_over_several_merges() {
    let cases = [([1, 4200], 4200), ([2, 1100], 7), ([2, 257], 257), ([90, 3], 2), ([3, 100], 100), ([2, 5], 0)];
    for ((shape, keep), descending) in iproduct!(cases, [false, true]) {
        let mut rng = fastrand::Rng::with_seed(3);
        let special = [f64::NAN, -f64::NAN, 0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY];
        let values = std::iter::repeat_with(|| special.get(rng.usize(..60)).copied().unwrap_or(rng.i8(..).into()));
        agree(ArgSort { descending, keep }, &[&Sample::new(DType::F32, contiguous(&shape), values)], 0.0);
    }
    for dtype in [DType::F64, DType::I64] {
        agree(ArgSort { descending: true, keep: 300 }, &[&Sample::random(dtype, contiguous(&[1, 300]), 4)], 0.0);
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn a_check_shows_the_first_value_that_breaks_its_rule() {
    let x = Sample::random(DType::F32, Layout::strided(&[30, 20], &[1, 30]).unwrap(), 5);
    for limit in [0.9, 2.0] {
        let holds = Sample::new(DType::Bool, contiguous(&[30, 20]), x.values().iter().map(|&x| f64::from(x < limit)));
        agree(Check { rule: "it must be small" }, &[&holds, &x], 0.0);
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn random_bits_are_those_of_the_cpu() {
    let key = Sample::new(DType::I64, contiguous(&[2]), [-77.0, -3.0]);
    let cases = [(Distribution::Uniform, 0.0), (Distribution::Bits, 0.0), (Distribution::Normal, 1e-5)];
    for ((distribution, tolerance), len) in iproduct!(cases, [1, 1024, 1031]) {
        agree(Random { distribution, shape: [len][..].into(), skip: 1 }, &[&key], tolerance);
    }
    agree(Iota { len: 300 }, &[], 0.0);
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn products_agree_for_any_strides() {
    let left = [[15, 5, 1], [15, 1, 3], [40, 8, 1], [0, 5, 1], [60, 20, 2], [5, 0, 1]];
    let right = [[20, 4, 1], [0, 4, 1], [0, 1, 5], [0, 8, 2], [1, 8, 2]];
    for (a, b, dtype, biased) in iproduct!(left, right, [DType::F32, DType::F64, DType::I64], [false, true]) {
        let sample =
            |shape: &[usize], strides: &[usize]| Sample::random(dtype, Layout::strided(shape, strides).unwrap(), 6);
        let inputs = [sample(&[2, 3, 5], &a), sample(&[2, 5, 4], &b), sample(&[4], &[1])];
        agree(Matmul { precision: Precision::of(dtype) }, &inputs.each_ref()[..2 + usize::from(biased)], 1e-5);
    }
    for [m, k, n] in [[1, 5, 1], [1, 1, 4], [3, 0, 2], [0, 3, 2], [4, 1, 1]] {
        let [a, b] = [[m, k], [k, n]].map(|shape| Sample::random(DType::F32, contiguous(&shape), 7));
        agree(Matmul { precision: Precision::of(DType::F32) }, &[&a, &b], 1e-5);
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn a_transposed_or_padded_factor_is_not_copied() {
    let array = |buffer, shape: [usize; 2], strides: [usize; 2]| Array {
        ptr: Ptr::start(Base::Buffer(buffer)),
        spec: sintered_ir::Spec::new(DType::F32, Layout::strided(&shape, &strides).unwrap()),
    };
    let mut recipe = Recipe::new(device().0.context.hardware, false);
    let (factors, product) = ([array(0, [3, 5], [1, 7]), array(1, [5, 4], [9, 1])], array(2, [3, 4], [4, 1]));
    let op = Matmul { precision: Precision::of(DType::F32) }.into();
    write_recipe(&mut recipe, &op, &factors, &[product]).unwrap();
    assert_eq!((recipe.commands.len(), recipe.scratch_bytes), (1, 0));
}
