use sintered_cpu::Cpu;
use sintered_ir::expr::{self, TermType};
use sintered_ir::op::*;
use sintered_ir::{AxisSet, DType, Layout};

use super::{agree_in_f32, floats, integers};
use crate::testing::{Sample, assert_near, contiguous, device, run};

const FEATURES: usize = 13;

/// The parts of a matrix with short and empty rows, and features that repeat.
fn parts(sparsity: Sparsity, rows: usize, most: usize, dtype: DType) -> Vec<Sample> {
    let mut rng = fastrand::Rng::with_seed(0);
    let (mut ids, mut offsets) = (vec![5; if sparsity.ragged { 2 } else { 0 }], vec![2]);
    for row in 0..rows {
        ids.extend((0..rng.usize(0..=most)).map(|_| rng.i64(0..FEATURES as i64)));
        ids.resize(if sparsity.ragged { ids.len() } else { (row + 1) * most }, -1);
        offsets.push(ids.len() as i64);
    }
    ids.extend(sparsity.ragged.then_some(7));
    let shape = if sparsity.ragged { vec![ids.len()] } else { vec![rows, most] };
    let mut parts = vec![integers(DType::I32, &shape, &ids)];
    parts.extend(sparsity.ragged.then(|| integers(DType::I64, &[rows + 1], &offsets)));
    parts.extend(sparsity.valued.then(|| Sample::random(dtype, contiguous(&shape), 1)));
    parts
}

fn check(op: impl Into<Op>, dense: &[&Sample], parts: &[Sample], addend: Option<&Sample>) -> Vec<f64> {
    let inputs: Vec<&Sample> = dense.iter().copied().chain(parts).chain(addend).collect();
    agree_in_f32(op, &inputs, if dense[0].spec.dtype == DType::F32 { 1e-5 } else { 5e-3 })[0].values()
}

fn every_case(f: impl Fn(Sparsity, &[Sample], [&Sample; 2], bool)) {
    let sizes = [[37, 8, 64, 64], [9, 5, 7, 7], [20, 6, 140, 280], [3, 9, 12, 13]];
    for (case, [rows, most, width, stride]) in sizes.into_iter().flat_map(|size| [size; 4]).enumerate() {
        let sparsity = Sparsity { ragged: case % 2 == 1, valued: case % 4 >= 2 };
        let dtype = if case == 2 { DType::BF16 } else { DType::F32 };
        let matrix = |rows, seed| Sample::random(dtype, Layout::strided(&[rows, width], &[stride, 1]).unwrap(), seed);
        f(sparsity, &parts(sparsity, rows, most, dtype), [&matrix(FEATURES, 2), &matrix(rows, 3)], case % 3 == 0);
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn the_three_products_match() {
    every_case(|sparsity, parts, [table, g], adds| {
        let shape = table.spec.shape();
        check(SparseMatmul(sparsity), &[table], parts, adds.then(|| floats(&shape[1..], 4).unaligned()).as_ref());
        check(SparseMatmulGrad { sparsity, features: FEATURES }, &[g], parts, adds.then(|| floats(shape, 5)).as_ref());
        if !sparsity.valued {
            check(SparseDots(sparsity), &[g, table], parts, None);
        }
    });
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn the_deterministic_gradient_adds_in_the_order_of_the_entries() {
    super::deterministically(|| {
        every_case(|sparsity, parts, [table, g], _| {
            let got = check(SparseMatmulGrad { sparsity, features: FEATURES }, &[g], parts, None);
            if sparsity.ragged || sparsity.valued {
                return;
            }
            let (width, most, g) = (table.spec.shape()[1], parts[0].spec.shape()[1], g.values());
            let mut want = vec![0.0f32; got.len()];
            for (entry, id) in parts[0].values().into_iter().enumerate().filter(|&(_, id)| id >= 0.0) {
                (0..width)
                    .for_each(|column| want[id as usize * width + column] += g[entry / most * width + column] as f32);
            }
            assert_eq!(got, want.into_iter().map(f64::from).collect::<Vec<_>>());
        });
    });
}

/// `[relu(a) · b, a + b]`, with the second summed down its columns if `reduces`.
fn two_results(reduces: bool) -> Map {
    let types = [TermType { dtype: DType::F32, scalar: false }; 2];
    let mut map = Map::new(expr::write(&types, |terms| vec![terms[0].relu() * terms[1], terms[0] + terms[1]]).unwrap());
    map.folds[1] = reduces.then(|| Fold { reduction: Reduction::Sum, axes: AxisSet::from_iter([0]) });
    map
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn a_product_that_is_fused_with_a_map_gives_what_the_two_do() {
    let on_host = |op: Op, inputs: Vec<&Sample>| run(&Cpu, &op, &inputs).unwrap();
    let compare = |op: Op, inputs: Vec<&Sample>, want: Vec<Sample>| {
        for (got, want) in run(&device(), &op, &inputs).unwrap().iter().zip(want) {
            assert_near(&got.values(), &want.values(), 1e-5, &format!("{op:?}"));
        }
    };
    let both_ways = |sparsity: Sparsity, parts: &[Sample], [table, g]: [&Sample; 2], reduces: bool| {
        let (&[rows, width], DType::F32) = (g.spec.shape(), g.spec.dtype) else { return };
        let (bias, other) = (floats(&[width], 4), floats(&[if sparsity.ragged { rows } else { 1 }, width], 5));
        let factors: Vec<&Sample> = [table].into_iter().chain(parts).chain([&bias]).collect();
        let product = on_host(SparseMatmul(sparsity).into(), factors.clone());
        let epilogue = Some(two_results(false));
        let fused =
            Fused { product: Box::new(SparseMatmul(sparsity).into()), factors: factors.len(), packed: false, epilogue };
        let want = on_host(two_results(false).into(), vec![&product[0], &other]);
        compare(fused.into(), [&factors[..], &[&other]].concat(), want);

        let (map, product) = (two_results(reduces), SparseMatmulGrad { sparsity, features: FEATURES });
        let mut want = on_host(map.clone().into(), vec![g, &other]);
        let gradient = Box::new([want[0].spec.clone(), want[0].spec.clone()]);
        want[0] = on_host(product.clone().into(), [&want[0]].into_iter().chain(parts).collect()).remove(0);
        compare(
            FusedSparseGrad { map, output: 0, gradient, product }.into(),
            [g, &other].into_iter().chain(parts).collect(),
            want,
        );
    };
    every_case(both_ways);
    super::deterministically(|| every_case(both_ways));
}
