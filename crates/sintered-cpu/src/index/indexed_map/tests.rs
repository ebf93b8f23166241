//! The fused kernels against plain loops, on small integers, whose sums are exact.

use itertools::iproduct;
use sintered_ir::expr::{Binary, Builder, Instr};
use sintered_ir::op::{Fold, IndexedMap, Map, Reduction};
use sintered_ir::{AxisSet, DType, Fault, Layout, Spec};

use crate::index::tests::{COMBINES, combined, integers};
use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

const NODES: usize = 23;

fn contiguous(shape: &[usize]) -> Layout {
    Layout::contiguous(shape).unwrap()
}

fn product(dtype: DType, shape: &[usize]) -> Map {
    let mut builder = Builder::default();
    let (a, b) = (builder.input(dtype), builder.input(dtype));
    let product = builder.push(Instr::Binary(Binary::Mul, a, b));
    Map { domain: Some(contiguous(shape)), ..Map::new(builder.finish(&[(product, dtype)])) }
}

#[test]
fn gathered_rows_are_weighted_and_scattered_in_order() {
    let dtypes = [DType::F32, DType::F64, DType::BF16, DType::I32];
    for (dtype, [edges, width], combine) in iproduct!(dtypes, [[1, 1], [7, 3], [700, 37], [300, 128]], COMBINES) {
        let table = integers(dtype, Layout::strided(&[NODES, width], &[width + 2, 1]).unwrap(), 2, 1);
        let weights = integers(dtype, Layout::strided(&[edges, width], &[1, 0]).unwrap(), 2, 2);
        let [sources, targets] =
            [3, 4].map(|seed| integers(DType::I64, Layout::strided(&[edges], &[2]).unwrap(), NODES, seed));
        let x = integers(dtype, contiguous(&[NODES, width]), 3, 5);
        let (rows, factors, from, to) = (table.values(), weights.values(), sources.values(), targets.values());
        for is_weighted in [false, true] {
            let mut want = x.values();
            for (edge, column) in iproduct!(0..edges, 0..width) {
                let weight = if is_weighted { factors[edge * width] } else { 1.0 };
                let total = &mut want[to[edge] as usize * width + column];
                *total = combined(combine, *total, weight * rows[from[edge] as usize * width + column]);
            }
            let (map, gathered, inputs) = match is_weighted {
                true => {
                    (product(dtype, &[edges, width]), vec![true, false], vec![&table, &sources, &weights, &x, &targets])
                }
                false => (
                    Map::copy(&Spec::new(dtype, contiguous(&[edges, width]))),
                    vec![true],
                    vec![&table, &sources, &x, &targets],
                ),
            };
            let op = IndexedMap { map, gathered, scatter: Some(combine) };
            for isa in Isa::available() {
                assert_close(&run(isa, op.clone(), &inputs).unwrap()[0].values(), &want, 0.0, (&op, isa));
            }
        }
    }
}

#[test]
fn bags_of_gathered_rows_are_reduced() {
    for (shape @ [bags, len, width], isa) in
        iproduct!([[1, 2, 3], [130, 5, 67], [3, 300, 4]], Isa::available().collect::<Vec<_>>())
    {
        let (table, ids) = (
            integers(DType::F32, contiguous(&[NODES, width]), 9, 1),
            integers(DType::I64, contiguous(&[bags, len]), NODES, 2),
        );
        let weights = integers(DType::F32, Layout::strided(&shape, &[len, 1, 0]).unwrap(), 9, 3);
        let (rows, places, factors, mut want) =
            (table.values(), ids.values(), weights.values(), vec![0.0; bags * width]);
        for (entry, column) in iproduct!(0..bags * len, 0..width) {
            want[entry / len * width + column] +=
                factors[entry * width] * rows[places[entry] as usize * width + column];
        }
        let mut map = product(DType::F32, &shape);
        map.folds[0] = Some(Fold { reduction: Reduction::Sum, axes: AxisSet::from_iter([1]) });
        let got = run(isa, IndexedMap { map, gathered: vec![true, false], scatter: None }, &[&table, &ids, &weights]);
        assert_close(&got.unwrap()[0].values(), &want, 0.0, (shape, isa));
    }
}

#[test]
fn no_id_out_of_range_is_followed() {
    let rows = integers(DType::F32, contiguous(&[2, 4]), 9, 1);
    let [good, bad] = [1.0, 2.0].map(|id| Array::new(DType::I64, contiguous(&[2]), [0.0, id]));
    let op = IndexedMap { map: Map::copy(&rows.spec), gathered: vec![true], scatter: Some(COMBINES[0]) };
    for [sources, targets] in [[&good, &bad], [&bad, &good]] {
        let outcome = run(Isa::chosen().unwrap(), op.clone(), &[&rows, sources, &rows, targets]);
        assert!(matches!(outcome, Err(Fault::Index { value: 2, limit: 2 })));
    }
}
