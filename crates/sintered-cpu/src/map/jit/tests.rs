use fastrand::Rng;
use sintered_ir::expr::{Binary, Builder, Expr, Instr, Unary, Var};
use sintered_ir::op::{Fold, Map, Op, Reduction};
use sintered_ir::{AxisSet, DType, Layout, Number, Spec};

use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::map::MapKernel;
use crate::map::prepared::{Evaluator, PreparedMap};
use crate::map::tiles::TileGrid;
use crate::simd::{FlushDenormals, Isa};
use crate::testing::assert_close;

/// Floats after each output that must stay as they are.
const MARGIN: usize = 20;
const UNTOUCHED: f32 = 123.0;

fn jit_sets() -> Vec<Isa> {
    Isa::available().filter(|isa| isa.avx_lanes().is_some() && cfg!(any(target_os = "linux", windows))).collect()
}

/// The outputs as the interpreter gives them, and as machine code does.
fn both_ways(isa: Isa, map: &Map, specs: &[Spec], inputs: &[Vec<f32>]) -> [Vec<Vec<f32>>; 2] {
    let outputs = Op::from(map.clone()).infer(specs).unwrap();
    [false, true].map(|jit| {
        let mut prepared = PreparedMap::new(isa, map, specs, &outputs, &map.domain(specs).unwrap());
        if jit {
            prepared.use_jit();
        }
        assert_eq!(matches!(prepared.evaluator, Evaluator::Jit(..)), jit, "{map:?} on {specs:?}");
        let kernel = MapKernel { grid: TileGrid::new(&prepared, prepared.work_per_element()), prepared };
        let mut results: Vec<_> = outputs.iter().map(|spec| vec![UNTOUCHED; spec.numel() + MARGIN]).collect();
        let reads: Vec<_> = inputs.iter().map(|input| Input::Bytes(bytemuck::cast_slice(input))).collect();
        let writes = results.iter_mut().zip(&outputs).map(|(all, spec)| &mut all[..spec.numel()]);
        let mut writes: Vec<_> = writes.map(bytemuck::cast_slice_mut).collect();
        // The back end does this around every kernel. Without it, a result would depend on which thread computes it.
        let _flush = FlushDenormals::begin();
        kernel.run(Inputs(&reads), Outputs(&mut writes)).unwrap();
        results
    })
}

/// Takes its operands from anywhere among the earlier values, so that more are alive than registers hold.
fn tangled(rng: &mut Rng, inputs: usize, dtype: DType) -> Expr {
    let mut builder = Builder::default();
    let mut floats: Vec<Var> = (0..inputs).map(|_| builder.input(dtype)).collect();
    let mut masks = vec![builder.push(Instr::Binary(Binary::Lt, floats[0], floats[inputs - 1]))];
    let first = builder.push(Instr::Binary(Binary::Sub, floats[0], floats[inputs - 1]));
    floats.extend([first, builder.push(Instr::Const(Number::F32(0.5).cast(dtype)))]);
    let unary: Vec<_> = Unary::ALL.iter().filter(|f| !matches!(f, Unary::Sin | Unary::Cos)).collect();
    let arithmetic = [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max, Binary::Min];
    let comparisons = [Binary::Lt, Binary::Le, Binary::Eq, Binary::Ne, Binary::Max, Binary::Min];
    for _ in 0..rng.usize(..60) {
        let [a, b, c] = [(); 3].map(|()| floats[rng.usize(..floats.len())]);
        let [p, q] = [(); 2].map(|()| masks[rng.usize(..masks.len())]);
        let instr = match rng.u8(..12) {
            0 => Instr::Binary(comparisons[rng.usize(..4)], a, b),
            1 => Instr::Binary(comparisons[rng.usize(..6)], p, q),
            2 => Instr::Cast(a, DType::Bool),
            3 => Instr::Cast(p, dtype),
            4 => Instr::Select(p, a, b),
            5 => Instr::Select(builder.push(Instr::Binary(Binary::Le, a, b)), b, a),
            6 | 7 => Instr::Unary(*unary[rng.usize(..unary.len())], a),
            8 | 9 => Instr::Binary(arithmetic[rng.usize(..2)], c, builder.push(Instr::Binary(Binary::Mul, a, b))),
            _ => Instr::Binary(arithmetic[rng.usize(..6)], a, b),
        };
        let var = builder.push(instr);
        if builder.kind(var).is_float() { &mut floats } else { &mut masks }.push(var);
    }
    let outputs = floats.iter().filter(|&&var| var == first || rng.u8(..3) == 0);
    builder.finish(&outputs.map(|&var| (var, dtype)).collect::<Vec<_>>())
}

/// The first is whole, and the others may be one row, one column or one value. Rows may have gaps between or within them, or
/// be transposed.
fn random_specs(rng: &mut Rng, count: usize, [rows, columns]: [usize; 2]) -> Vec<Spec> {
    let spec = |input: usize| {
        let shape = [rows, columns].map(|len| if input > 0 && rng.u8(..4) == 0 { 1 } else { len });
        let strides = match rng.u8(..8) {
            0 if input > 0 => [1, shape[0]],
            1 => [3 * shape[1], 3],
            _ => [shape[1] + rng.usize(..2) * 3, 1],
        };
        Spec::new(DType::F32, Layout::strided(&shape, &strides).unwrap())
    };
    (0..count).map(spec).collect()
}

#[test]
fn machine_code_gives_the_interpreters_bits_and_writes_nothing_else() {
    const SPECIAL: [f32; 6] = [0.0, -0.0, 1.0, 0.5, f32::INFINITY, f32::NAN];
    for (isa, seed) in itertools::iproduct!(jit_sets(), 0..400) {
        let rng = &mut Rng::with_seed(seed);
        let shape =
            if seed % 4 == 0 { [rng.usize(8..32), rng.usize(2..32)] } else { [rng.usize(1..5), rng.usize(2..150)] };
        let count = rng.usize(2..7);
        let (map, specs) = (Map::new(tangled(rng, count, DType::F32)), random_specs(rng, count, shape));
        let mut value = || if rng.u8(..8) == 0 { SPECIAL[rng.usize(..6)] } else { 6.0 * rng.f32() - 2.0 };
        let inputs: Vec<_> = specs.iter().map(|spec| (0..spec.span()).map(|_| value()).collect()).collect();
        let [want, got] = both_ways(isa, &map, &specs, &inputs);
        for (want, got) in want.iter().flatten().zip(got.iter().flatten()) {
            assert!(
                want.to_bits() == got.to_bits() || (want.is_nan() && got.is_nan()),
                "{seed} on {isa}: {got}, {want}"
            );
        }
    }
}

#[test]
fn short_rows_are_joined_beside_operands_that_repeat() {
    let mut builder = Builder::default();
    let (x, scale) = (builder.input(DType::F32), builder.input(DType::F32));
    let product = builder.push(Instr::Binary(Binary::Mul, x, scale));
    let mut map = Map::new(builder.finish(&[(product, DType::F32); 3]));
    for (fold, axes) in map.folds[1..].iter_mut().zip([&[0][..], &[0, 1]]) {
        *fold = Some(Fold { reduction: Reduction::Sum, axes: axes.iter().copied().collect() });
    }
    for (isa, rows, columns) in itertools::iproduct!(jit_sets(), [9, 70, 1501, 20_000], [3, 16, 24, 33, 64]) {
        let rng = &mut Rng::with_seed(1);
        let specs = [[rows, columns], [1, columns]].map(|shape| Spec::contiguous(DType::F32, &shape).unwrap());
        let inputs = specs.each_ref().map(|spec| (0..spec.span()).map(|_| rng.f32()).collect());
        let [want, got] = both_ways(isa, &map, &specs, &inputs);
        assert_eq!(got[0], want[0]);
        let sums = |outputs: &[Vec<f32>]| outputs[1..].concat().into_iter().map(f64::from).collect::<Vec<_>>();
        assert_close(&sums(&got), &sums(&want), 1e-6, (isa, rows, columns));
    }
}

#[test]
fn machine_code_for_f64_gives_the_bits_of_one_function_at_a_time() {
    const SPECIAL: [f64; 6] = [0.0, -0.0, 1.0, 0.5, f64::INFINITY, f64::NAN];
    for (isa, seed) in itertools::iproduct!(jit_sets(), 0..400) {
        let rng = &mut Rng::with_seed(seed);
        let (count, shape) = (rng.usize(2..7), [rng.usize(1..5), rng.usize(2..400)]);
        let map = Map::new(tangled(rng, count, DType::F64));
        let specs: Vec<_> =
            random_specs(rng, count, shape).into_iter().map(|x| Spec::new(DType::F64, x.layout)).collect();
        let mut value = || if rng.u8(..8) == 0 { SPECIAL[rng.usize(..6)] } else { 6.0 * rng.f64() - 2.0 };
        let inputs: Vec<Vec<_>> = specs.iter().map(|spec| (0..spec.span()).map(|_| value()).collect()).collect();
        let outputs = Op::from(map.clone()).infer(&specs).unwrap();
        let [want, got] = [false, true].map(|jit| {
            let mut prepared = PreparedMap::new(isa, &map, &specs, &outputs, &map.domain(&specs).unwrap());
            if jit {
                prepared.use_jit();
            }
            let kernel = MapKernel { grid: TileGrid::new(&prepared, prepared.work_per_element()), prepared };
            let mut results: Vec<_> = outputs.iter().map(|spec| vec![7.0f64; spec.numel() + MARGIN]).collect();
            let reads: Vec<_> = inputs.iter().map(|input| Input::Bytes(bytemuck::cast_slice(input))).collect();
            let mut writes: Vec<_> = results.iter_mut().map(|all| bytemuck::cast_slice_mut(all)).collect();
            let _flush = FlushDenormals::begin();
            kernel.run(Inputs(&reads), Outputs(&mut writes)).unwrap();
            results.concat()
        });
        for (want, got) in want.iter().zip(&got) {
            let agree = want.to_bits() == got.to_bits() || (want.is_nan() && got.is_nan());
            assert!(agree, "{seed} on {isa}: {got}, {want}");
        }
    }
}

#[test]
fn machine_code_sums_rows_columns_and_both_across_blocks() {
    // The lanes beyond the end of a row hold zeros, whose exponential must not be counted.
    let mut builder = Builder::default();
    let (a, b) = (builder.input(DType::F32), builder.input(DType::F32));
    let product = builder.push(Instr::Binary(Binary::Mul, a, b));
    let power = builder.push(Instr::Unary(Unary::Exp, product));
    let expr = builder.finish(&[power, power, power, a].map(|var| (var, DType::F32)));
    let shapes = [[2, 3], [300, 25], [7, 64], [130, 83], [3, 2100], [40, 1030]];
    for (isa, shape, seed) in itertools::iproduct!(jit_sets(), shapes, 0..12) {
        let rng = &mut Rng::with_seed(seed);
        let mut map = Map::new(expr.clone());
        for fold in &mut map.folds[1..] {
            let axes = AxisSet::from_iter([&[0][..], &[1], &[0, 1]][rng.usize(..3)].iter().copied());
            *fold = Some(Fold { reduction: [Reduction::Sum, Reduction::Mean][rng.usize(..2)], axes });
        }
        let specs = random_specs(rng, 2, shape);
        let inputs: Vec<_> = specs.iter().map(|spec| (0..spec.span()).map(|_| rng.f32()).collect()).collect();
        let [want, got] = both_ways(isa, &map, &specs, &inputs)
            .map(|outputs| outputs.into_iter().flatten().map(f64::from).collect::<Vec<_>>());
        assert_close(&got, &want, 1e-6, (isa, shape, seed));
    }
}
