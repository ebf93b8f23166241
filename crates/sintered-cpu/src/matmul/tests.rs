use std::fmt::Debug;

use itertools::iproduct;
use parking_lot::Mutex;
use sintered_ir::op::{Matmul, Op, Precision};
use sintered_ir::{DType, Layout};

use crate::pool::with_threads;
use crate::product::{Factors, FinishedBlock, Product};
use crate::simd::Isa;
use crate::testing::{Array, THREAD_COUNTS, assert_close, bits, run};

/// Runs the product that `plan` gives in each way that it can be run, checks what it promises about them, and returns
/// the result.
pub(crate) fn exercise(
    plan: &dyn Fn() -> Box<dyn Product>,
    inputs: &[&Array],
    [rows, width]: [usize; 2],
    case: &(dyn Debug + Sync),
) -> Vec<f32> {
    let raw = |index: usize| inputs.get(index).map(|input| if input.buffer.is_empty() { &[] } else { input.raw() });
    let factors =
        Factors { first: raw(0).unwrap(), second: raw(1).unwrap(), packed: None, bias: raw(2), alongside: &[] };
    let bits = |values: &[f32]| bits(values.iter().map(|&x| x.into()));
    let mut plain = vec![f32::NAN; rows * width];
    with_threads(1, || plan().run(factors, &mut plain, None)).unwrap();

    // The epilogue takes each element away and leaves a mark, so one that is handed over early or twice shows.
    let check_with_epilogue = |product: &dyn Product, factors: Factors<'_>, threads: usize| {
        let taken = Mutex::new(vec![f32::NAN; plain.len()]);
        let epilogue = |block: FinishedBlock| {
            let mut taken = taken.lock();
            for (i, j) in iproduct!(0..block.rows.len(), 0..block.columns.len()) {
                // SAFETY: the element lies in the block.
                let value = unsafe { block.data.add(i * width + j).replace(-7.0) };
                taken[(block.rows.start + i) * width + block.columns.start + j] = value;
            }
        };
        let mut result = vec![f32::NAN; plain.len()];
        product.run(factors, &mut result, Some(&epilogue)).unwrap();
        assert!(result.iter().all(|&x| x == -7.0), "{case:?}: an element was missed, or written after its epilogue");
        assert!(bits(&taken.into_inner()) == bits(&plain), "{case:?}: {threads} threads gave other values");
    };
    for &threads in &THREAD_COUNTS[1..] {
        with_threads(threads, || {
            let mut product = plan();
            check_with_epilogue(&*product, factors, threads);
            // The weights may have been packed for another number of threads.
            let packer = with_threads(1, plan);
            let Some(packing) = packer.packing() else { return };
            assert_eq!(product.packing(), Some(packing));
            let mut packed = vec![f32::NAN; packing.len];
            packer.pack(factors.second, &mut packed);
            product.expect_packed();
            check_with_epilogue(&*product, Factors { packed: Some(&packed), ..factors }, threads);
        });
    }
    plain
}

#[derive(Clone, Copy, Debug)]
enum Order {
    Rows,
    Columns,
    Gapped,
    /// One row, and one matrix of the batch, repeated.
    Repeated,
}

fn random_orders(rng: &mut fastrand::Rng) -> [Order; 2] {
    [0; 2].map(|_| [Order::Rows, Order::Columns, Order::Gapped, Order::Repeated][rng.usize(..4)])
}

fn factor(batch: usize, [rows, columns]: [usize; 2], order: Order, seed: u64) -> Array {
    let strides = match order {
        Order::Rows => [rows * columns, columns, 1],
        Order::Columns => [rows * columns, 1, rows],
        Order::Gapped => [rows * (2 * columns + 3), 2 * columns + 3, 2],
        Order::Repeated => [0, 0, 1],
    };
    Array::random(Layout::strided(&[batch, rows, columns], &strides).unwrap(), seed)
}

fn reference(inputs: &[&Array], precision: Precision) -> Vec<f64> {
    let round = |x: f64| if precision.is_mixed() { precision.round(x as f32).into() } else { x };
    let (&[batch, m, k], &[_, _, n]) = (inputs[0].spec.shape(), inputs[1].spec.shape()) else { unreachable!() };
    let [a, b] = [0, 1].map(|input| inputs[input].values().into_iter().map(round).collect::<Vec<_>>());
    let bias = inputs.get(2).map_or(vec![0.0; n], |b| b.values());
    let dot = |row: usize, j: usize| (0..k).map(|p| a[row * k + p] * b[(row / m * k + p) * n + j]).sum::<f64>();
    iproduct!(0..batch * m, 0..n).map(|(row, j)| dot(row, j) + bias[j]).collect()
}

fn matmul(dtype: DType) -> Op {
    Matmul { precision: Precision::of(dtype) }.into()
}

fn check(inputs: &[&Array]) {
    let plain = Precision::of(DType::F32);
    check_in(inputs, plain, Isa::available());
    let with_dots = Isa::available().filter(|isa| isa.bf16_dots().is_some());
    check_in(inputs, Precision { operands: DType::BF16, ..plain }, with_dots);
}

fn check_in(inputs: &[&Array], precision: Precision, sets: impl Iterator<Item = Isa>) {
    let (op, specs) =
        (Op::from(Matmul { precision }), inputs.iter().map(|input| input.spec.clone()).collect::<Vec<_>>());
    let (outputs, want) = (op.infer(&specs).unwrap(), reference(inputs, precision));
    let &[batch, m, n] = outputs[0].shape() else { unreachable!() };
    for isa in sets {
        let plan = || crate::fused::select_product(isa, &op, &specs).unwrap()(&outputs[0]);
        let got = exercise(&plan, inputs, [batch * m, n], &(isa, &specs));
        let tolerance = 1e-6 * (1.0 + specs[0].shape()[2] as f64).sqrt();
        assert_close(&got.into_iter().map(f64::from).collect::<Vec<_>>(), &want, tolerance, (isa, &specs));
    }
}

fn check_shape([batch, m, k, n]: [usize; 4], orders: [Order; 2], biased: bool) {
    let (a, b) = (factor(batch, [m, k], orders[0], 1), factor(batch, [k, n], orders[1], 2));
    let bias = Array::random(Layout::contiguous(&[n]).unwrap(), 3);
    check(&[&a, &b, &bias][..2 + usize::from(biased)]);
}

#[test]
fn small_products_of_any_strides_match_the_reference() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..600 {
        let [m, k, n] = [1, 0, 1].map(|least| if rng.bool() { rng.usize(least..10) } else { rng.usize(least..80) });
        let orders = random_orders(&mut rng);
        check_shape([rng.usize(1..4), m, k, n], orders, rng.bool());
    }
}

#[test]
fn products_that_span_blocks_and_threads_match_the_reference() {
    let shapes = [
        [1, 130, 270, 290],
        [1, 700, 40, 50],
        [1, 20, 300, 530],
        [1, 20, 9000, 24],
        [1, 1, 700, 1100],
        [1, 5, 2100, 203],
        [1, 1100, 700, 1],
        [1, 203, 2100, 5],
        [1, 1, 70_000, 1],
        [1, 3, 70_000, 2],
        [1, 300, 1, 1100],
        [300, 9, 17, 16],
    ];
    let orders = [Order::Rows, Order::Columns];
    for (case, (shape, left, right)) in iproduct!(shapes, orders, orders).enumerate() {
        check_shape(shape, [left, right], case % 3 == 0);
    }
}

#[test]
fn packed_weights_serve_other_batch_sizes() {
    let weights = factor(1, [300, 70], Order::Columns, 1);
    for isa in Isa::available() {
        let [small, large] = [16, 900].map(|m| {
            let (op, specs) = (matmul(DType::F32), [factor(1, [m, 300], Order::Rows, 2).spec, weights.spec.clone()]);
            crate::fused::select_product(isa, &op, &specs).unwrap()(&op.infer(&specs).unwrap()[0]).packing()
        });
        assert!(small.is_some() && small == large, "{isa}");
    }
}

#[test]
fn a_nan_or_an_infinity_reaches_only_its_row_and_column() {
    for [m, k, n] in [[13, 37, 19], [2, 100, 21], [21, 100, 3]] {
        let with = |shape: [usize; 3], special: f64| {
            let values = (0..).map(|i| if i == k + 1 { special } else { (i % 3) as f64 });
            Array::new(DType::F32, Layout::contiguous(&shape).unwrap(), values)
        };
        check(&[&with([1, m, k], f64::NAN), &with([1, k, n], f64::INFINITY)]);
    }
}

#[test]
fn long_sums_stay_accurate() {
    let (k, isa) = (20_000_000, Isa::available().next().unwrap());
    for (side, value) in [(1, 1.0), (1, 0.1), (9, 0.1)] {
        let constant =
            |shape: &[usize], value| Array::new(DType::F32, Layout::strided(shape, &[0, 0]).unwrap(), [value]);
        let got = run(isa, matmul(DType::F32), &[&constant(&[side, k], value), &constant(&[k, side], 1.0)]).unwrap();
        assert_close(&got[0].values(), &vec![value * k as f64; side * side], 1e-5, side);
    }
}

#[test]
fn empty_results_are_accepted() {
    for (isa, [batch, m, n]) in iproduct!(Isa::available(), [[0, 2, 2], [2, 0, 2], [2, 2, 0]]) {
        let (a, b) = (factor(batch, [m, 3], Order::Rows, 1), factor(batch, [3, n], Order::Rows, 2));
        assert_eq!(run(isa, matmul(DType::F32), &[&a, &b]).unwrap()[0].spec.shape(), [batch, m, n]);
    }
}

#[test]
fn batches_of_tiny_products_match_the_reference() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..150 {
        let [m, k, n] = [0; 3].map(|_| if rng.u8(..4) > 0 { rng.usize(1..7) } else { rng.usize(1..40) });
        check_shape([rng.usize(16..70), m, k, n], random_orders(&mut rng), rng.bool());
    }
}

#[test]
fn bf16_products_are_rounded_once() {
    let mut rng = fastrand::Rng::with_seed(3);
    for (isa, _) in iproduct!(Isa::available().filter(|isa| isa.bf16_dots().is_some()), 0..60) {
        let ([m, k, n], orders) = ([0; 3].map(|_| rng.usize(4..90)), random_orders(&mut rng));
        let narrow = |from: Array| Array::new(DType::BF16, from.spec.layout.clone(), from.values());
        let (a, b) = (narrow(factor(2, [m, k], orders[0], 1)), narrow(factor(2, [k, n], orders[1], 2)));
        let bias = narrow(Array::random(Layout::contiguous(&[n]).unwrap(), 3));
        let inputs = &[&a, &b, &bias][..rng.usize(2..4)];
        let got = run(isa, matmul(DType::BF16), inputs).unwrap();
        assert_close(&got[0].values(), &reference(inputs, Precision::of(DType::BF16)), 1.0 / 256.0, [m, k, n]);
    }
}

/// Whole numbers make every sum exact, in whatever order it is taken.
#[test]
fn f64_and_i64_match_the_reference_exactly() {
    let mut rng = fastrand::Rng::with_seed(2);
    let large = [[1, 40, 300, 290], [1, 9, 5000, 11], [1, 2, 1100, 150], [2, 150, 1100, 1], [1, 7, 40, 1100]];
    let mut shapes = large.repeat(6);
    shapes
        .extend((0..300).map(|_| [1, 1, 0, 1].map(|least| least + [rng.usize(..4), rng.usize(..40)][rng.usize(..2)])));
    for [batch, m, k, n] in shapes {
        let (dtype, orders) = ([DType::F64, DType::I64][rng.usize(..2)], random_orders(&mut rng));
        let whole =
            |from: Array| Array::new(dtype, from.spec.layout.clone(), from.values().iter().map(|x| (x * 99.0).round()));
        let (a, b) = (whole(factor(batch, [m, k], orders[0], 1)), whole(factor(batch, [k, n], orders[1], 2)));
        let bias = whole(Array::random(Layout::contiguous(&[n]).unwrap(), 3));
        let inputs = &[&a, &b, &bias][..rng.usize(2..4)];
        let want = reference(inputs, Precision::of(dtype));
        for isa in Isa::available() {
            assert!(run(isa, matmul(dtype), inputs).unwrap()[0].values() == want, "{isa} {} {}", a.spec, b.spec);
        }
    }
}

#[test]
fn f64_has_the_same_bits_on_any_threads_and_i64_wraps() {
    let isa = Isa::available().next().unwrap();
    for ([m, k, n], order) in iproduct!([[70, 300, 100], [9, 5000, 11], [90, 70, 2]], [Order::Rows, Order::Columns]) {
        let inexact =
            |from: Array| Array::new(DType::F64, from.spec.layout.clone(), from.values().iter().map(|x| x / 3.0));
        let inputs = [&inexact(factor(1, [m, k], Order::Rows, 1)), &inexact(factor(1, [k, n], order, 2))];
        let got = run(isa, matmul(DType::F64), &inputs).unwrap();
        assert_close(&got[0].values(), &reference(&inputs, Precision::of(DType::F64)), 1e-13, [m, k, n]);
    }
    let one = |value| Array::new(DType::I64, Layout::contiguous(&[1, 1]).unwrap(), [value]);
    assert_eq!(run(isa, matmul(DType::I64), &[&one(2f64.powi(62)), &one(2.0)]).unwrap()[0].raw::<i64>(), [i64::MIN]);
}
