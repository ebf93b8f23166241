use std::sync::Arc;

use itertools::iproduct;
use sintered_ir::backend::{Backend, InputLocation, Memory};
use sintered_ir::expr::{Binary, Builder, Expr, Instr, Unary, Var};
use sintered_ir::op::{ArgReduce, Fold, Gather, Map, Op, Reduction};
use sintered_ir::{AxisSet, DType, Kind, Layout, Number, Spec};

use crate::testing::{Sample, agree, assert_near, contiguous, device, run};

const FLOATS: [f64; 14] =
    [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, 2.5, 3.0, -7.25, 300.7, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
const INTEGERS: [f64; 9] = [1.0, -1.0, 2.0, -3.0, 7.0, 64.0, -200.0, i64::MIN as f64, i64::MAX as f64];

/// The expression whose outputs `body` makes from inputs of these dtypes, each stored as its kind.
fn expr(dtypes: &[DType], body: impl FnOnce(&mut Builder, &[Var]) -> Vec<Var>) -> Expr {
    let mut builder = Builder::default();
    let inputs: Vec<Var> = dtypes.iter().map(|&dtype| builder.input(dtype)).collect();
    let outputs: Vec<_> = body(&mut builder, &inputs).iter().map(|&var| (var, builder.kind(var).dtype())).collect();
    builder.finish(&outputs)
}

/// Compares every output with the expression's reference meaning, on every pair of `values`.
fn matches_the_reference(expr: Expr, dtype: DType, values: &[f64], tolerance: f64) {
    let n = values.len();
    let [a, b] = [[n, 1], [1, n]].map(|shape| Sample::new(dtype, contiguous(&shape), values.iter().copied()));
    let map = Map { domain: Some(contiguous(&[n, n])), ..Map::new(expr.clone()) };
    let got = run(&device(), &map.into(), &[&a, &b]).unwrap();
    let point = |(&a, &b)| expr.eval(&[a, b].map(|x| Number::F64(x).cast(dtype))).unwrap();
    let want: Vec<Vec<Number>> = iproduct!(values, values).map(point).collect();
    for (output, got) in got.iter().enumerate() {
        let want: Vec<f64> = want.iter().map(|results| results[output].to_f64()).collect();
        assert_near(&got.values(), &want, tolerance, &format!("{:?} in {dtype}", expr.instr(expr.outputs()[output].0)));
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn every_function_matches_its_reference_in_every_kind() {
    let cases = [(DType::F32, &FLOATS[..]), (DType::F64, &FLOATS), (DType::I64, &INTEGERS), (DType::Bool, &[0.0, 1.0])];
    for (dtype, values) in cases {
        let kind = Kind::of(dtype);
        let all = expr(&[dtype; 2], |builder, x| {
            let unary = Unary::ALL.iter().filter(|f| f.accepts(kind)).map(|&f| Instr::Unary(f, x[0]));
            let binary = Binary::ALL.iter().filter(|f| f.accepts(kind)).map(|&f| Instr::Binary(f, x[0], x[1]));
            unary.chain(binary).map(|instr| builder.push(instr)).collect()
        });
        matches_the_reference(all, dtype, values, if dtype == DType::F32 { 1e-6 } else { 1e-14 });
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn every_dtype_converts_to_every_other() {
    use DType::*;
    let dtypes = [F32, F64, BF16, F16, I64, I32, U8, Bool];
    let values = [&FLOATS[..], &[1.00390625, 1.01171875, 65520.0, 1e-7, 3e9, -1e30, 16_777_217.0]].concat();
    for from in dtypes {
        let mut builder = Builder::default();
        let [x, _] = [from; 2].map(|dtype| builder.input(dtype));
        matches_the_reference(builder.finish(&dtypes.map(|to| (x, to))), from, &values, 0.0);
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn a_map_follows_any_strides_and_alignment() {
    let add = expr(&[DType::F32; 2], |builder, x| vec![builder.push(Instr::Binary(Binary::Add, x[0], x[1]))]);
    let strided = |shape: &[usize], strides: &[usize]| Layout::strided(shape, strides).unwrap();
    let cases = [
        (contiguous(&[1027]), contiguous(&[1027])),
        (contiguous(&[1]), contiguous(&[1])),
        (contiguous(&[0, 3]), contiguous(&[3])),
        (contiguous(&[5, 12]), contiguous(&[12])),
        (contiguous(&[5, 13]), contiguous(&[5, 1])),
        (contiguous(&[3, 64, 24]), strided(&[3, 64, 24], &[1536, 1, 64])),
        (contiguous(&[7, 9]), strided(&[7, 9], &[2, 20])),
        (contiguous(&[2; 8]), Layout::ordered(&[2; 8], &[7, 5, 3, 1, 6, 4, 2, 0]).unwrap()),
    ];
    for ((a, b), offset) in iproduct!(cases, [0, 1]) {
        let [a, b] = [(a, 0), (b, 1)].map(|(layout, seed)| Sample::random(DType::F32, layout, seed));
        agree(Map::new(add.clone()), &[&a, &Sample { offset, ..b }], 0.0);
    }
}

/// Stores `x`, and ends it in each of `folds`.
fn folding(dtype: DType, folds: &[(Reduction, AxisSet)]) -> Map {
    let folds = [None].into_iter().chain(folds.iter().map(|&(reduction, axes)| Some(Fold { reduction, axes })));
    let folds: smallvec::SmallVec<_> = folds.collect();
    Map { expr: expr(&[dtype], |_, x| vec![x[0]; folds.len()]), folds, domain: None }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn folds_agree_along_rows_columns_and_both() {
    use Reduction::*;
    let cases: [(&[usize], &[usize]); 10] = [
        (&[20_011], &[0]),
        (&[37, 130], &[1]),
        (&[3, 4096], &[1]),
        (&[1500, 12], &[0]),
        (&[9, 203], &[0]),
        (&[6, 5, 7], &[0, 2]),
        (&[6, 5, 8], &[1]),
        (&[4, 1], &[1]),
        (&[1, 1], &[0, 1]),
        (&[0, 5], &[1]),
    ];
    for (shape, axes) in cases {
        let axes: AxisSet = axes.iter().copied().collect();
        let x = Sample::random(DType::F32, contiguous(shape), 2);
        let map = folding(DType::F32, &[Sum, Mean, Variance, Max, Min, Prod].map(|reduction| (reduction, axes)));
        agree(map.clone(), &[&x], 1e-4);
        agree(map, &[&x.unaligned()], 1e-4);
    }
    let [rows, columns] = [0, 1].map(|axis| AxisSet::from_iter([axis]));
    let both = folding(DType::F32, &[(Sum, rows), (Mean, columns), (Sum, AxisSet::all(2))]);
    for shape in [[33, 20], [0, 3], [3, 0]] {
        agree(both.clone(), &[&Sample::random(DType::F32, contiguous(&shape), 3)], 1e-5);
    }
    for dtype in [DType::F64, DType::BF16, DType::I32, DType::Bool] {
        let x = Sample::random(dtype, contiguous(&[70, 5]), 4);
        agree(folding(dtype, &[Sum, Max, Min, Prod].map(|reduction| (reduction, columns))), &[&x], 1e-6);
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn a_variance_is_accurate_far_from_zero_and_after_an_outlier() {
    let values = |first: f64| (0..5000).map(move |i| if i == 0 { first } else { 1e6 + f64::from(i % 4) / 4.0 });
    for first in [1e6, -3e7] {
        let x = Sample::new(DType::F32, contiguous(&[5000]), values(first));
        let mean = values(first).sum::<f64>() / 5000.0;
        let variance = values(first).map(|x| (x - mean).powi(2)).sum::<f64>() / 5000.0;
        let got =
            run(&device(), &folding(DType::F32, &[(Reduction::Variance, AxisSet::all(1))]).into(), &[&x]).unwrap();
        assert_near(&got[1].values(), &[variance], 1e-7, "variance");
    }
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn a_search_finds_the_first_extreme_and_nan_wins() {
    for (shape, axis, largest) in iproduct!([[3, 5000], [700, 6], [2, 1]], [0, 1], [false, true]) {
        let mut rng = fastrand::Rng::with_seed(5);
        let values = std::iter::repeat_with(|| if rng.u32(..3000) == 0 { f64::NAN } else { rng.i8(..).into() });
        agree(ArgReduce { axis, largest }, &[&Sample::new(DType::F32, contiguous(&shape), values)], 0.0);
    }
    let lowest = Sample::new(DType::I64, contiguous(&[2, 40]), [f64::MIN; 80]);
    agree(ArgReduce { axis: 1, largest: true }, &[&lowest], 0.0);
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn dividing_an_integer_by_zero_fails() {
    let divide = expr(&[DType::I64; 2], |builder, x| vec![builder.push(Instr::Binary(Binary::Rem, x[0], x[1]))]);
    let x = Sample::new(DType::I64, contiguous(&[5]), [3.0, 2.0, 1.0, 4.0, 0.0]);
    let fault = run(&device(), &Map::new(divide).into(), &[&x, &x]).err().unwrap();
    assert_eq!(fault.to_string(), "integer division by zero");
}

#[test]
#[ignore = "needs a GPU or the simulator"]
fn offsets_beyond_32_bits_do_not_wrap() {
    let cuda = device();
    let apply = |op: Op, inputs: &[(&dyn Memory, &Spec)], output: &Spec| {
        let (sources, specs): (Vec<_>, Vec<_>) =
            inputs.iter().map(|&(x, spec)| (InputLocation::Memory(x, 0), spec.clone())).unzip();
        let mut memory = cuda.allocate(output.bytes()).unwrap();
        let kernel = cuda.prepare(&op, &specs, std::slice::from_ref(output)).unwrap();
        kernel.launch(&sources, &mut [Arc::get_mut(&mut memory).unwrap()]).unwrap();
        memory
    };
    let read = |memory: Arc<dyn Memory>, len: usize| {
        let mut bytes = vec![0; len];
        cuda.download(&*memory, 0, &mut bytes).map(|()| bytes).unwrap()
    };
    let bytes = |layout| Spec::new(DType::U8, layout);
    let (dense, spread) = (bytes(contiguous(&[3, 2])), bytes(Layout::strided(&[3, 2], &[1 << 31, 1]).unwrap()));
    let copy = Map::new(Expr::convert(DType::U8, DType::U8));
    let x = apply(copy.clone().into(), &[(&*cuda.upload(&[1, 2, 3, 4, 5, 6]).unwrap(), &dense)], &spread);

    assert_eq!(read(apply(copy.clone().into(), &[(&*x, &spread)], &dense), 6), [1, 2, 3, 4, 5, 6]);
    let sum = Map { folds: [Some(Fold { reduction: Reduction::Sum, axes: AxisSet::all(1) })][..].into(), ..copy };
    assert_eq!(read(apply(sum.into(), &[(&*x, &spread)], &bytes(contiguous(&[1, 2]))), 2), [9, 12]);
    let ids = Sample::new(DType::I64, contiguous(&[1, 2]), [2.0, 1.0]);
    let inputs = [(&*x, &spread), (&*cuda.upload(&ids.bytes).unwrap(), &ids.spec)];
    assert_eq!(read(apply(Gather { axis: 0 }.into(), &inputs, &bytes(contiguous(&[1, 2]))), 2), [5, 4]);
}
