use fastrand::Rng;
use sintered_ir::backend::{InputLocation, Kernel, Memory};
use sintered_ir::expr::{Binary, Builder, Expr, Instr, Unary, Var};
use sintered_ir::op::{Concat, Fold, Map, Op, Pad, Reduction};
use sintered_ir::{AxisSet, DType, Fault, Kind, Layout, Number, Spec};

use crate::backend::CheckedKernel;
use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

const DTYPES: [DType; 8] =
    [DType::F32, DType::F64, DType::BF16, DType::F16, DType::I64, DType::I32, DType::U8, DType::Bool];

fn vector(dtype: DType, values: &[f64]) -> Array {
    Array::new(dtype, Layout::contiguous(&[values.len()]).unwrap(), values.iter().copied())
}

fn function(dtype: DType, arity: usize, instr: impl Fn(&[Var]) -> Instr) -> Map {
    let mut builder = Builder::default();
    let inputs: Vec<Var> = (0..arity).map(|_| builder.input(dtype)).collect();
    let y = builder.push(instr(&inputs));
    let dtype = builder.kind(y).dtype();
    Map::new(builder.finish(&[(y, dtype)]))
}

#[test]
fn unary_functions_keep_their_error_bounds_at_every_scale() {
    let mut rng = Rng::with_seed(1);
    let mut values = vec![
        0.0,
        -0.0,
        1.0,
        -1.0,
        0.5,
        2.5,
        88.7,
        88.8,
        -87.3,
        -104.0,
        3e38,
        f64::INFINITY,
        f64::NEG_INFINITY,
        f64::NAN,
    ];
    values.extend((0..20_000).map(|_| (rng.f64() - 0.5) * 2f64.powi(rng.i32(-6..9))));
    values.extend((0..5_000).map(|_| (rng.f64() - 0.5) * 2f64.powi(rng.i32(-100..120))));
    let x = vector(DType::F32, &values);
    for (isa, &f) in itertools::iproduct!(Isa::available().collect::<Vec<_>>(), Unary::ALL) {
        let ulps = match f {
            Unary::Exp | Unary::Log => 2.0,
            Unary::Expm1 | Unary::Log1p | Unary::Erf | Unary::Sin | Unary::Cos => 3.0,
            Unary::Tanh | Unary::Sigmoid => 4.0,
            _ => 0.5,
        };
        let y = run(isa, function(DType::F32, 1, |x| Instr::Unary(f, x[0])), &[&x]).unwrap();
        for (x, got) in x.values().into_iter().zip(y[0].values()) {
            let want = f.float()(x);
            let ulp = 2f64.powf(want.abs().log2().floor() - 23.0);
            let near = (got - want).abs() <= (ulps * ulp).max(f32::MIN_POSITIVE.into());
            assert!(
                near || got as f32 == want as f32 || (got.is_nan() && want.is_nan()),
                "{f:?}({x:e}) on {isa}: {got:e}, not {want:e}"
            );
        }
    }
}

/// Asserts that `got` is within so many units in the last place of an `f64`, or that both are too small to be normal.
#[track_caller]
fn assert_within_ulps(got: f64, want: f64, ulps: f64, case: impl std::fmt::Debug) {
    let near = (got - want).abs() <= (ulps * (want.abs().next_up() - want.abs())).max(f64::MIN_POSITIVE);
    let is_same = got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan());
    let zeros_differ = got == 0.0 && want == 0.0 && !is_same;
    assert!(is_same || (near && !zeros_differ), "{case:?}: {got:e}, not {want:e}");
}

/// Special values, and random ones of everyday and of extreme sizes.
fn doubles(rng: &mut Rng, count: usize) -> Vec<f64> {
    let sizes = [0.0, 1.0, 0.5, 2.0, 3.0, 2.5, 709.7, 709.8, 708.3, 746.0, 1e22, 1.7e308, f64::INFINITY, f64::NAN];
    let mut values: Vec<f64> = sizes.iter().flat_map(|&x| [x, -x]).collect();
    values.extend((0..count).map(|_| (rng.f64() - 0.5) * 2f64.powi(rng.i32(-6..11))));
    values.extend((0..count / 4).map(|_| (rng.f64() - 0.5) * 2f64.powi(rng.i32(-900..1000))));
    values.extend((0..count / 4).map(|_| f64::from(rng.i32(-99999..99999)) * std::f64::consts::FRAC_PI_2));
    values
}

#[test]
fn unary_functions_of_doubles_keep_their_error_bounds_at_every_scale() {
    let values = doubles(&mut Rng::with_seed(1), 20_000);
    let x = vector(DType::F64, &values);
    for (isa, &f) in itertools::iproduct!(Isa::available().collect::<Vec<_>>(), Unary::ALL) {
        let ulps = match f {
            Unary::Exp | Unary::Log => 2.0,
            Unary::Expm1 | Unary::Log1p | Unary::Erf | Unary::Sin | Unary::Cos => 3.0,
            Unary::Tanh | Unary::Sigmoid => 4.0,
            _ => 0.0,
        };
        let y = run(isa, function(DType::F64, 1, |x| Instr::Unary(f, x[0])), &[&x]).unwrap();
        for (&x, got) in values.iter().zip(y[0].values()) {
            assert_within_ulps(got, f.float()(x), ulps, (f, x, isa));
        }
    }
}

#[test]
fn powers_and_remainders_match_the_reference_at_every_scale() {
    let values = doubles(&mut Rng::with_seed(2), 100);
    let (mut a, mut b): (Vec<f64>, Vec<f64>) = itertools::iproduct!(&values, &values).unzip();
    // Powers that are nearly as large as a float can be need the most accurate logarithm.
    let mut rng = Rng::with_seed(3);
    for base in (0..3000).map(|_| 0.5 + rng.f64()) {
        a.push(base);
        b.push(700.0 / base.ln());
    }
    let (isas, functions) = (Isa::available().collect::<Vec<_>>(), [Binary::Pow, Binary::Rem, Binary::DivFloor]);
    for (isa, f, dtype) in itertools::iproduct!(isas, functions, [DType::F64, DType::F32]) {
        let (a, b) = (vector(dtype, &a), vector(dtype, &b));
        let y = run(isa, function(dtype, 2, |x| Instr::Binary(f, x[0], x[1])), &[&a, &b]).unwrap();
        for (a, b, got) in itertools::izip!(a.values(), b.values(), y[0].values()) {
            let want = Number::F64(f.float()(a, b)).cast(dtype).to_f64();
            if dtype == DType::F64 {
                assert_within_ulps(got, want, if f == Binary::Pow { 1.0 } else { 0.0 }, (f, a, b, isa));
            } else if [a, b, want].iter().all(|&x| !(x as f32).is_subnormal()) {
                assert_within_ulps(got, want, if f == Binary::Pow { 2f64.powi(29) } else { 0.0 }, (f, a, b, isa));
            }
        }
    }
}

#[test]
fn powers_that_a_float_holds_are_exact() {
    let cases = itertools::iproduct!(-300..300i64, 0..53).filter_map(|(a, b)| Some((a, b, a.checked_pow(b)?)));
    let cases: Vec<_> = cases.filter(|&(.., power)| power.unsigned_abs() < 1 << 53).collect();
    let a = vector(DType::F64, &Vec::from_iter(cases.iter().map(|&(a, ..)| a as f64)));
    let b = vector(DType::F64, &Vec::from_iter(cases.iter().map(|&(_, b, _)| f64::from(b))));
    for isa in Isa::available() {
        let y = run(isa, function(DType::F64, 2, |x| Instr::Binary(Binary::Pow, x[0], x[1])), &[&a, &b]).unwrap();
        assert_close(&y[0].values(), &Vec::from_iter(cases.iter().map(|&(.., power)| power as f64)), 0.0, isa);
    }
}

/// Values at the ends of each dtype's range, and halfway between those of the 16-bit floats.
fn edge_values(dtype: DType) -> Array {
    let floats =
        [0.0, 0.5, 1.00390625, 1.01171875, 1.00048828125, 1.00146484375, 3e-8, 2.9e-8, 6.1e-5, 65519.0, 65520.0];
    let large = [255.9, 3.4e38, 9.3e18, f64::INFINITY, f64::NAN];
    let integers = [1, 2, 7, 128, 255, 256, 46341, (1 << 31) - 1, 1 << 31, (1 << 51) - 1, (1 << 53) + 1, i64::MAX];
    let mut numbers: Vec<_> = floats.iter().chain(&large).flat_map(|&x| [x, -x]).map(Number::F64).collect();
    numbers.extend(integers.iter().flat_map(|&x| [x, -x]).chain([i64::MIN]).map(Number::I64));
    let mut array = Array::poisoned(Spec::contiguous(dtype, &[numbers.len()]).unwrap());
    numbers.iter().zip(array.buffer.chunks_mut(dtype.size())).for_each(|(number, bytes)| number.write(dtype, bytes));
    array
}

/// Asserts that the map gives exactly the reference's elements, of which `check` compares only the nearest `f64`s.
#[track_caller]
fn check_exactly(isa: Isa, map: &Map, inputs: &[&Array]) {
    let got = run(isa, map.clone(), inputs).unwrap().swap_remove(0);
    let elements = |x: &Array| -> Vec<Number> {
        let offsets = x.spec.expand(got.spec.shape()).unwrap().offsets().collect::<Vec<_>>();
        offsets.iter().map(|at| Number::read(x.spec.dtype, &x.buffer[at * x.spec.dtype.size()..])).collect()
    };
    let columns: Vec<_> = inputs.iter().map(|input| elements(input)).collect();
    for (at, got) in elements(&got).into_iter().enumerate() {
        let arguments: Vec<Number> = columns.iter().map(|column| column[at]).collect();
        let want = map.expr.eval(&arguments).unwrap()[0];
        let are_nan = got.to_f64().is_nan() && want.to_f64().is_nan();
        assert!(got == want || are_nan, "{map:?} of {arguments:?} on {isa}: {got}, not {want}");
    }
}

#[test]
fn conversions_round_wrap_and_saturate_as_the_reference_does() {
    for (isa, from, to) in itertools::iproduct!(Isa::available().collect::<Vec<_>>(), DTYPES, DTYPES) {
        let x = edge_values(from);
        check_exactly(isa, &Map::new(Expr::convert(from, to)), &[&x]);
        // Arithmetic brings in the interpreter and machine code, which round by themselves.
        for stored in [to, Kind::of(to).dtype()].into_iter().filter(|_| to.is_float()) {
            let mut builder = Builder::default();
            let input = builder.input(from);
            let rounded = builder.push(Instr::Cast(input, if stored == to { DType::F32 } else { to }));
            let y = builder.push(Instr::Unary(Unary::Neg, rounded));
            check_exactly(isa, &Map::new(builder.finish(&[(y, stored)])), &[&x]);
        }
    }
}

#[test]
fn narrow_integers_give_the_results_of_64_bits() {
    let isas: Vec<Isa> = Isa::available().collect();
    for (isa, dtype, &f) in itertools::iproduct!(isas, [DType::U8, DType::I32, DType::I64], Binary::ALL) {
        let (mut a, mut b) = (edge_values(dtype), edge_values(dtype));
        a.spec = Spec::contiguous(dtype, &[a.spec.numel(), 1]).unwrap();
        for divisor in b.buffer.chunks_mut(dtype.size()).filter(|bytes| f.divides() && bytes.iter().all(|&x| x == 0)) {
            Number::I64(3).write(dtype, divisor);
        }
        // The result is stored as it is, or a further step sees whether it overflowed.
        for then in [None, Some(Unary::Abs), Some(Unary::Sign), Some(Unary::Neg), Some(Unary::Relu)] {
            let mut builder = Builder::default();
            let (x, y) = (builder.input(dtype), builder.input(dtype));
            let result = builder.push(Instr::Binary(f, x, y));
            let result = builder.push(Instr::Cast(result, DType::I64));
            let result = then.map_or(result, |then| builder.push(Instr::Unary(then, result)));
            check_exactly(isa, &Map::new(builder.finish(&[(result, dtype)])), &[&a, &b]);
        }
    }
}

#[test]
fn narrow_integers_meet_any_number_in_64_bits() {
    let (isa, functions) = (Isa::chosen().unwrap(), [Binary::Lt, Binary::Eq, Binary::Max, Binary::Min, Binary::Add]);
    for (dtype, f, number) in itertools::iproduct!([DType::U8, DType::I32], functions, [7.0, -1.0, 263.0, 3e9]) {
        let mut builder = Builder::default();
        let (x, y) = (builder.input(dtype), builder.input(DType::I64));
        let result = builder.push(Instr::Binary(f, x, y));
        let map = Map::new(builder.finish(&[(result, if f.compares() { DType::Bool } else { dtype })]));
        check_exactly(isa, &map, &[&edge_values(dtype), &vector(DType::I64, &[number])]);
    }
}

#[test]
fn binary_functions_match_the_reference_on_special_values() {
    let floats = [0.0, 1.0, -1.0, 2.5, -7.0, 0.1, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let cases = [
        (DType::F32, &floats[..]),
        (DType::F64, &floats),
        (DType::I64, &[1.0, -1.0, 3.0, -7.0]),
        (DType::Bool, &[0.0, 1.0]),
    ];
    for (isa, &f, (dtype, values)) in itertools::iproduct!(Isa::available().collect::<Vec<_>>(), Binary::ALL, cases) {
        let (a, b): (Vec<f64>, Vec<f64>) = itertools::iproduct!(values, values).unzip();
        if f.accepts(Kind::of(dtype)) {
            check(
                isa,
                &function(dtype, 2, |x| Instr::Binary(f, x[0], x[1])),
                &[vector(dtype, &a), vector(dtype, &b)],
                0.0,
            );
        }
    }
}

/// What the map gives when each element is evaluated by itself, and reductions are done in `f64`.
fn reference(map: &Map, inputs: &[Array]) -> Vec<Vec<f64>> {
    let domain = map.domain(&inputs.iter().map(|x| x.spec.clone()).collect::<Vec<_>>()).unwrap();
    let read = |x: &Array| {
        let dtype = x.spec.dtype;
        x.spec
            .expand(domain.shape())
            .unwrap()
            .offsets()
            .map(|at| Number::read(dtype, &x.buffer[at * dtype.size()..]))
            .collect()
    };
    let columns: Vec<Vec<Number>> = inputs.iter().map(read).collect();
    let rows = (0..domain.numel()).map(|i| map.expr.eval(&columns.iter().map(|x| x[i]).collect::<Vec<_>>()).unwrap());
    let rows: Vec<_> = rows.collect();
    let output = |(k, fold): (usize, &Option<Fold>)| {
        let values = rows.iter().map(|row| row[k].to_f64());
        let Some(fold) = fold else { return values.collect() };
        let kept = Layout::contiguous(&fold.axes.collapse(domain.shape())).unwrap();
        let mut groups = vec![Vec::new(); kept.numel()];
        kept.expand(domain.shape()).unwrap().offsets().zip(values).for_each(|(group, x)| groups[group].push(x));
        let mean = |xs: &[f64]| xs.iter().sum::<f64>() / xs.len() as f64;
        let reduce = |xs: &Vec<f64>| match fold.reduction {
            Reduction::Sum => xs.iter().sum(),
            Reduction::Mean => mean(xs),
            Reduction::Variance => {
                let centre = mean(xs);
                mean(&xs.iter().map(|x| (x - centre).powi(2)).collect::<Vec<_>>())
            }
            Reduction::Prod => xs.iter().product(),
            Reduction::Max => xs.iter().copied().reduce(Binary::Max.float()).unwrap(),
            Reduction::Min => xs.iter().copied().reduce(Binary::Min.float()).unwrap(),
        };
        groups.iter().map(|xs| Number::F64(reduce(xs)).cast(map.expr.outputs()[k].1).to_f64()).collect()
    };
    map.folds.iter().enumerate().map(output).collect()
}

#[track_caller]
fn check(isa: Isa, map: &Map, inputs: &[Array], tolerance: f64) {
    let specs: Vec<_> = inputs.iter().map(|x| x.spec.to_string()).collect();
    let got = run(isa, map.clone(), &inputs.iter().collect::<Vec<_>>()).unwrap();
    for (output, (got, want)) in got.iter().zip(reference(map, inputs)).enumerate() {
        assert_close(&got.values(), &want, tolerance, (isa, map, &specs, output));
    }
}

/// Small multiples of a quarter, so that short expressions are exact however they are rounded.
fn random_input(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Array {
    let shape: Vec<usize> = shape.iter().map(|&size| if rng.u8(..5) == 0 { 1 } else { size }).collect();
    let mut order: Vec<usize> = (0..shape.len()).collect();
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut order);
    }
    let gap = if rng.u8(..6) == 0 { 2 } else { 1 };
    let strides: Vec<usize> =
        Layout::ordered(&shape, &order).unwrap().strides().iter().map(|stride| stride * gap).collect();
    let value = || f64::from(rng.i32(-8..8)) / if dtype.is_float() { 4.0 } else { 1.0 };
    Array::new(dtype, Layout::strided(&shape, &strides).unwrap(), std::iter::repeat_with(value))
}

fn random_expr(rng: &mut Rng, dtypes: &[DType], main: DType) -> Expr {
    let mut builder = Builder::default();
    let inputs: Vec<Var> = dtypes.iter().map(|&dtype| builder.input(dtype)).collect();
    let mut vars: Vec<Var> = inputs.iter().map(|&x| builder.push(Instr::Cast(x, main))).collect();
    vars.insert(0, builder.push(Instr::Const(Number::F64(1.5).cast(main))));
    for _ in 0..rng.usize(..7) {
        let [a, b, c] = [0; 3].map(|_| vars[rng.usize(..vars.len()).max(rng.usize(..vars.len()))]);
        let instr = match rng.u8(..8) {
            0 => Instr::Unary([Unary::Neg, Unary::Abs, Unary::Relu, Unary::Floor][rng.usize(..4)], a),
            1 => Instr::Select(builder.push(Instr::Binary(Binary::Lt, a, b)), c, b),
            2 => Instr::Cast(builder.push(Instr::Binary(Binary::Le, a, b)), main),
            3 | 4 => Instr::Binary(
                [Binary::Add, Binary::Sub][rng.usize(..2)],
                c,
                builder.push(Instr::Binary(Binary::Mul, a, vars[1])),
            ),
            _ => Instr::Binary([Binary::Add, Binary::Sub, Binary::Max, Binary::Min][rng.usize(..4)], a, b),
        };
        vars.push(builder.push(instr));
    }
    let outputs: Vec<_> = (0..rng.usize(1..4))
        .map(|k| (vars[if k == 0 { vars.len() - 1 } else { rng.usize(..vars.len()) }], main))
        .collect();
    builder.finish(&outputs)
}

#[test]
fn random_maps_match_the_reference_on_every_route() {
    const SHAPES: [&[usize]; 17] = [
        &[],
        &[5],
        &[0, 3],
        &[4200],
        &[70, 3],
        &[9, 32],
        &[33, 96],
        &[3, 200],
        &[130, 64],
        &[2, 67, 17],
        &[3, 2, 5, 7],
        &[2, 2100],
        &[300, 2, 3],
        &[5, 140, 7],
        &[2, 60, 9, 4],
        &[18, 3, 11, 2, 2],
        &[150, 29],
    ];
    let isas: Vec<Isa> = Isa::available().collect();
    for seed in 0..2500 {
        let rng = &mut Rng::with_seed(seed);
        let shape = if seed % 100 == 0 { &[3, 700, 40] } else { SHAPES[rng.usize(..SHAPES.len())] };
        let main = [DType::F32, DType::F32, DType::F32, DType::F64, DType::I64][rng.usize(..5)];
        let dtypes: Vec<_> =
            (0..rng.usize(1..4)).map(|_| if rng.u8(..4) == 0 { DTYPES[rng.usize(..8)] } else { main }).collect();
        let mut inputs: Vec<_> = dtypes.iter().map(|&dtype| random_input(rng, dtype, shape)).collect();
        // Fusion gives every operand the map's shape.
        if seed % 3 == 0 {
            inputs.iter_mut().for_each(|input| input.spec.layout = input.spec.expand(shape).unwrap());
        }
        let mut map = Map {
            domain: rng.bool().then(|| Layout::contiguous(shape).unwrap()),
            ..Map::new(random_expr(rng, &dtypes, main))
        };
        for fold in map.folds.iter_mut() {
            let choices = [Reduction::Sum, Reduction::Max, Reduction::Min, Reduction::Mean, Reduction::Variance];
            let reduction = choices[rng.usize(
                ..if shape.contains(&0) {
                    1
                } else if main.is_float() {
                    5
                } else {
                    3
                },
            )];
            *fold =
                (rng.u8(..3) == 0).then(|| Fold { reduction, axes: (0..shape.len()).filter(|_| rng.bool()).collect() });
        }
        check(isas[seed as usize % isas.len()], &map, &inputs, 1e-5);
    }
}

#[test]
fn every_reduction_over_every_choice_of_axes_matches_the_reference() {
    use Reduction::{Max, Mean, Min, Prod, Sum, Variance};
    let isas: Vec<Isa> = Isa::available().collect();
    let shapes = [[2, 33, 9, 4], [70, 2, 3, 5], [3, 17, 2, 20]];
    let cases = itertools::iproduct!(shapes, 0..16, [Sum, Mean, Variance, Prod, Max, Min], DTYPES);
    for (seed, (shape, axes, reduction, dtype)) in cases.enumerate() {
        let rng = &mut Rng::with_seed(seed as u64);
        if !dtype.is_float() && matches!(reduction, Mean | Variance) {
            continue;
        }
        let mut order = [0, 1, 2, 3];
        rng.shuffle(&mut order);
        let value = || match reduction {
            Prod if dtype.is_float() => [1.0, -1.0, 1.0, 1.03125][rng.usize(..4)],
            Prod => f64::from(u8::from(rng.u16(..500) != 0)),
            _ => f64::from(rng.i8(-3..100)),
        };
        let x = Array::new(dtype, Layout::ordered(&shape, &order).unwrap(), std::iter::repeat_with(value));
        let result =
            if dtype == DType::Bool && matches!(reduction, Sum | Prod) { DType::I64 } else { Kind::of(dtype).dtype() };
        let mut map = Map::new(Expr::convert(dtype, result));
        map.folds[0] = Some(Fold { reduction, axes: (0..4).filter(|axis| axes >> axis & 1 == 1).collect() });
        check(isas[rng.usize(..isas.len())], &map, &[x], 1e-5);
    }
}

#[test]
fn copies_between_any_two_orders_place_each_element() {
    let isas: Vec<Isa> = Isa::available().collect();
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let shape = [(); 3].map(|()| [2, 3, 4, 7, 9, 16, 37, 141][rng.usize(..8)]);
        let dtype = [DType::U8, DType::F16, DType::F32, DType::I64][rng.usize(..4)];
        let (x, mut order) = (random_input(rng, dtype, &shape[seed as usize % 2..]), [0, 1, 2]);
        rng.shuffle(&mut order);
        if shape.iter().product::<usize>() < 50_000 {
            let copy = Map::copy(&Spec::new(dtype, Layout::ordered(&shape, &order).unwrap()));
            check_exactly(isas[rng.usize(..isas.len())], &copy, &[&x]);
        }
    }
}

#[test]
fn outputs_can_overwrite_inputs_that_other_outputs_still_read() {
    let isas: Vec<Isa> = Isa::available().collect();
    for (isa, dtype, shape) in itertools::iproduct!(isas, [DType::F32, DType::F64], [[1, 100_003], [3, 999], [999, 3]])
    {
        let mut builder = Builder::default();
        let (a, b) = (builder.input(dtype), builder.input(dtype));
        let sum = builder.push(Instr::Binary(Binary::Add, a, b));
        let mut map = Map::new(builder.finish(&[(sum, dtype), (a, dtype), (b, dtype)]));
        let axes = AxisSet::from_iter([usize::from(shape[0] != 3)]);
        map.folds[2] = Some(Fold { reduction: Reduction::Sum, axes });

        let layout = Layout::contiguous(&shape).unwrap();
        let mut arrays =
            [1, 2].map(|seed| Array::new(dtype, layout.clone(), Array::random(layout.clone(), seed).values()));
        let (want, specs) = (reference(&map, &arrays), arrays.each_ref().map(|x| x.spec.clone()));
        let op = Op::from(map.clone());
        let outputs = op.infer(&specs).unwrap();
        let mut total = Array::poisoned(outputs[2].clone());
        let [a, b] = arrays.each_mut().map(|x| &mut x.buffer as &mut dyn Memory);
        let kernel = CheckedKernel::new(isa, &op, &specs, &outputs).unwrap();
        kernel.launch(&[InputLocation::Output(0), InputLocation::Output(1)], &mut [a, b, &mut total.buffer]).unwrap();
        for (got, want) in arrays.iter().chain([&total]).zip(&want) {
            assert_close(&got.values(), want, 1e-6, (isa, dtype, shape));
        }
    }
}

#[test]
fn a_variance_is_accurate_beside_a_large_mean_along_either_axis() {
    let mut rng = Rng::with_seed(3);
    let x = [Array::new(
        DType::F32,
        Layout::contiguous(&[900, 70]).unwrap(),
        std::iter::repeat_with(|| 4e4 + rng.f64() * 4.0),
    )];
    for (isa, axis) in itertools::iproduct!(Isa::available().collect::<Vec<_>>(), 0..2) {
        let mut map = Map::new(Expr::convert(DType::F32, DType::F32));
        map.folds[0] = Some(Fold { reduction: Reduction::Variance, axes: AxisSet::from_iter([axis]) });
        check(isa, &map, &x, 1e-5);
    }
}

#[test]
fn dividing_an_integer_by_zero_is_a_fault() {
    let (x, isa) = (vector(DType::I64, &[3.0, 0.0]), Isa::chosen().unwrap());
    let result = run(isa, function(DType::I64, 2, |x| Instr::Binary(Binary::Rem, x[0], x[1])), &[&x, &x]);
    assert!(matches!(result, Err(Fault::DivisionByZero)));
}

#[test]
fn concatenating_and_padding_place_each_element() {
    let isa = Isa::chosen().unwrap();
    let a = Array::new(DType::I32, Layout::ordered(&[2, 2], &[1, 0]).unwrap(), [1.0, 2.0, 3.0, 4.0]);
    let b = Array::new(DType::I32, Layout::contiguous(&[2, 1]).unwrap(), [5.0, 6.0]);
    assert_eq!(run(isa, Concat { axis: 1 }, &[&b, &a]).unwrap()[0].values(), [5.0, 1.0, 2.0, 6.0, 3.0, 4.0]);
    let pad =
        Pad { shape: [3, 2][..].into(), starts: [0, 1][..].into(), steps: [2, 1][..].into(), value: Number::I64(9) };
    assert_eq!(run(isa, pad, &[&b]).unwrap()[0].values(), [9.0, 5.0, 9.0, 9.0, 9.0, 6.0]);
}
