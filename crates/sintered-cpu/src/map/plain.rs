//! Evaluates any expression with the reference functions, a run of elements at a time. It serves `f64` and integers.
//!
//! A value is held as an `f64` or, for integers and `bool`s, as the bits of an `i64` in one.

use half::{bf16, f16};
use sintered_ir::expr::{Binary, Expr, Instr, Var};
use sintered_ir::{DType, Kind, Number};

use super::fold::Folds;
use super::place::{Place, convert};
use super::uniform::Uniform;
use crate::scratch::Local;

const RUN: usize = 128;

pub(super) struct DivisionByZero;

fn pack(x: i64) -> f64 {
    f64::from_bits(x.cast_unsigned())
}

fn unpack(x: f64) -> i64 {
    x.to_bits().cast_signed()
}

#[inline]
pub(super) fn hold(number: Number) -> f64 {
    if number.kind().is_float() { number.to_f64() } else { pack(number.to_i64()) }
}

#[inline]
pub(super) fn release(held: f64, kind: Kind) -> Number {
    if kind.is_float() { Number::F64(held) } else { Number::I64(unpack(held)) }.cast(kind.dtype())
}

/// # Safety
/// Each place must be valid for `size`, and those written, or added to, must be used by no other thread.
pub(super) unsafe fn run(
    expr: &Expr,
    uniform: &Uniform,
    numbers: &[f64],
    folds: &Folds,
    places: &[Place],
    [rows, columns]: [usize; 2],
) -> Result<(), DivisionByZero> {
    let mut scratch = Local::new::<[f64; RUN]>(expr.instrs().len());
    let values = scratch.slice::<[f64; RUN]>(expr.instrs().len());
    for (var, _) in expr.vars().filter(|&(var, _)| uniform.contains(var)) {
        values[var.index()].fill(numbers[uniform.position(var)]);
    }
    let height = (RUN / columns).max(1);
    for (row, column) in (0..rows).step_by(height).flat_map(|row| (0..columns).step_by(RUN).map(move |at| (row, at))) {
        let size = [height.min(rows - row), RUN.min(columns - column)];
        let len = size[0] * size[1];
        let held = |run: &mut [f64]| Place { start: run.as_mut_ptr().cast(), dtype: DType::F64, strides: [size[1], 1] };
        for (var, instr) in expr.vars().filter(|&(var, _)| !uniform.contains(var)) {
            let (earlier, rest) = values.split_at_mut(var.index());
            match instr {
                // SAFETY: `size` from here lies within the tile, and fits a run.
                Instr::Input(input) => unsafe { load(places[input].at([row, column]), held(&mut rest[0]), size) },
                _ => evaluate(expr, var, |var| &earlier[var.index()][..len], &mut rest[0][..len])?,
            }
        }
        for (&(var, _), operand) in expr.outputs().iter().zip(expr.inputs().len()..) {
            let (run, to) = (&mut values[var.index()][..len], places[operand].at([row, column]));
            // SAFETY: as above, and the caller has the outputs and totals of the tile to itself.
            unsafe {
                match folds.iter().zip(folds.operands()).find(|&(_, at)| at == operand) {
                    Some((fold, _)) => {
                        run.chunks(size[1]).zip(0..).for_each(|(values, row)| fold.add_row(values, to.at([row, 0])))
                    }
                    None => store(held(run), to, size),
                }
            }
        }
    }
    Ok(())
}

fn evaluate<'a>(expr: &Expr, var: Var, run: impl Fn(Var) -> &'a [f64], out: &mut [f64]) -> Result<(), DivisionByZero> {
    fn zip(out: &mut [f64], a: &[f64], b: &[f64], f: impl Fn(f64, f64) -> f64) {
        out.iter_mut().zip(a.iter().zip(b)).for_each(|(out, (&a, &b))| *out = f(a, b));
    }
    match expr.instr(var) {
        Instr::Input(_) | Instr::Const(_) => unreachable!("inputs are loaded and constants are uniform"),
        Instr::Unary(f, a) => match f.integer().filter(|_| expr.kind(a) == Kind::I64) {
            Some(f) => zip(out, run(a), run(a), |x, _| pack(f(unpack(x)))),
            None => zip(out, run(a), run(a), |x, _| f.float()(x)),
        },
        Instr::Binary(f, a, b) if expr.kind(a).is_float() => match (f, f.float()) {
            (Binary::Add, _) => zip(out, run(a), run(b), |a, b| a + b),
            (Binary::Sub, _) => zip(out, run(a), run(b), |a, b| a - b),
            (Binary::Mul, _) => zip(out, run(a), run(b), |a, b| a * b),
            (Binary::Div, _) => zip(out, run(a), run(b), |a, b| a / b),
            (_, reference) if f.compares() => zip(out, run(a), run(b), |a, b| pack(reference(a, b) as i64)),
            (_, reference) => zip(out, run(a), run(b), reference),
        },
        Instr::Binary(f, _, b) if f.divides() && run(b).iter().any(|&divisor| unpack(divisor) == 0) => {
            return Err(DivisionByZero);
        }
        Instr::Binary(f, a, b) => {
            let reference = f.integer();
            zip(out, run(a), run(b), |a, b| pack(reference(unpack(a), unpack(b))));
        }
        Instr::Select(c, a, b) => {
            let choices = run(c).iter().zip(run(a).iter().zip(run(b)));
            out.iter_mut().zip(choices).for_each(|(out, (&c, (&a, &b)))| *out = if unpack(c) != 0 { a } else { b });
        }
        Instr::Cast(a, dtype) if expr.kind(a).is_float() => {
            zip(out, run(a), run(a), |x, _| hold(Number::F64(x).cast(dtype)))
        }
        Instr::Cast(a, dtype) => zip(out, run(a), run(a), |x, _| hold(Number::I64(unpack(x)).cast(dtype))),
    }
    match expr.kind(var) {
        Kind::F32 => out.iter_mut().for_each(|x| *x = f64::from(*x as f32)),
        Kind::Bool => out.iter_mut().for_each(|x| *x = pack((unpack(*x) != 0).into())),
        Kind::F64 | Kind::I64 => {}
    }
    Ok(())
}

unsafe fn load(from: Place, to: Place, size: [usize; 2]) {
    // SAFETY: each arm reads the type of its dtype, and the rest is the caller's promise.
    unsafe {
        match from.dtype {
            DType::F64 | DType::I64 => convert(from, to, size, |x: u64| x),
            DType::F32 => convert(from, to, size, |x: f32| f64::from(x)),
            DType::BF16 => convert(from, to, size, bf16::to_f64),
            DType::F16 => convert(from, to, size, f16::to_f64),
            DType::I32 => convert(from, to, size, |x: i32| i64::from(x)),
            DType::U8 => convert(from, to, size, |x: u8| i64::from(x)),
            DType::Bool => convert(from, to, size, |x: u8| i64::from(x != 0)),
            other => unreachable!("cannot load {other}"),
        }
    }
}

unsafe fn store(from: Place, to: Place, size: [usize; 2]) {
    // SAFETY: each arm writes the type of its dtype, and the rest is the caller's promise.
    unsafe {
        match to.dtype {
            DType::F64 | DType::I64 => convert(from, to, size, |x: u64| x),
            DType::F32 => convert(from, to, size, |x: f64| x as f32),
            DType::BF16 => convert(from, to, size, |x: f64| bf16::from_f32(x as f32)),
            DType::F16 => convert(from, to, size, |x: f64| f16::from_f32(x as f32)),
            DType::I32 => convert(from, to, size, |x: i64| x as i32),
            DType::U8 | DType::Bool => convert(from, to, size, |x: i64| x as u8),
            other => unreachable!("cannot store {other}"),
        }
    }
}
