//! Evaluates any expression with the reference functions, a run of elements at a time. It serves `f64` and integers.

use half::{bf16, f16};
use sintered_ir::expr::{Binary, Expr, Instr, Var};
use sintered_ir::{DType, Kind, Number};

use super::held::{held_integer, hold_integer, to_held};
use super::totals::Reductions;
use super::uniform::Uniform;
use super::view::{TileView, convert};
use crate::scratch::ThreadScratch;

const RUN: usize = 128;

pub(super) struct DivisionByZero;

/// # Safety
/// Each view must be valid for `size`, and those written, or added to, must be used by no other thread.
pub(super) unsafe fn run(
    expr: &Expr,
    uniform: &Uniform,
    numbers: &[f64],
    reductions: &Reductions,
    views: &[TileView],
    [rows, columns]: [usize; 2],
) -> Result<(), DivisionByZero> {
    let mut scratch = ThreadScratch::new::<[f64; RUN]>(expr.instrs().len());
    let values = scratch.slice::<[f64; RUN]>(expr.instrs().len());
    for (var, _) in expr.vars().filter(|&(var, _)| uniform.contains(var)) {
        values[var.index()].fill(numbers[uniform.position(var)]);
    }
    let height = (RUN / columns).max(1);
    for row in (0..rows).step_by(height) {
        for column in (0..columns).step_by(RUN) {
            let size = [height.min(rows - row), RUN.min(columns - column)];
            // SAFETY: the caller's promise, and `size` from here lies within the tile and fits a run.
            unsafe { run_once(expr, uniform, reductions, views, [row, column], size, values)? };
        }
    }
    Ok(())
}

/// Computes, stores and reduces the elements of `size` from `at`. `values` has a run for each value of the expression.
unsafe fn run_once(
    expr: &Expr,
    uniform: &Uniform,
    reductions: &Reductions,
    views: &[TileView],
    at: [usize; 2],
    size @ [rows, columns]: [usize; 2],
    values: &mut [[f64; RUN]],
) -> Result<(), DivisionByZero> {
    let len = rows * columns;
    let view_of =
        |run: &mut [f64]| TileView { start: run.as_mut_ptr().cast(), dtype: DType::F64, strides: [columns, 1] };
    for (var, instr) in expr.vars() {
        let (earlier, rest) = values.split_at_mut(var.index());
        match instr {
            _ if uniform.contains(var) => {}
            // SAFETY: the caller's promise.
            Instr::Input(input) => unsafe { load(views[input].at(at), view_of(&mut rest[0]), size) },
            _ => evaluate(expr, var, |var| &earlier[var.index()][..len], &mut rest[0][..len])?,
        }
    }
    for (output, &(var, _)) in expr.outputs().iter().enumerate() {
        let operand = expr.inputs().len() + output;
        let (run, to) = (&mut values[var.index()][..len], views[operand].at(at));
        // SAFETY: the caller has the outputs and totals of the tile to itself.
        unsafe {
            match reductions.iter().find(|reducer| reducer.operand == operand) {
                Some(reducer) => {
                    (0..rows).for_each(|row| reducer.add_row(&run[row * columns..][..columns], to.at([row, 0])))
                }
                None => store(view_of(run), to, size),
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
            Some(f) => zip(out, run(a), run(a), |x, _| hold_integer(f(held_integer(x)))),
            None => zip(out, run(a), run(a), |x, _| f.float()(x)),
        },
        Instr::Binary(f, a, b) if expr.kind(a).is_float() => match (f, f.float()) {
            (Binary::Add, _) => zip(out, run(a), run(b), |a, b| a + b),
            (Binary::Sub, _) => zip(out, run(a), run(b), |a, b| a - b),
            (Binary::Mul, _) => zip(out, run(a), run(b), |a, b| a * b),
            (Binary::Div, _) => zip(out, run(a), run(b), |a, b| a / b),
            (_, reference) if f.compares() => zip(out, run(a), run(b), |a, b| hold_integer(reference(a, b) as i64)),
            (_, reference) => zip(out, run(a), run(b), reference),
        },
        Instr::Binary(f, _, b) if f.divides() && run(b).iter().any(|&divisor| held_integer(divisor) == 0) => {
            return Err(DivisionByZero);
        }
        Instr::Binary(f, a, b) => {
            let reference = f.integer();
            zip(out, run(a), run(b), |a, b| hold_integer(reference(held_integer(a), held_integer(b))));
        }
        Instr::Select(c, a, b) => {
            let choices = run(c).iter().zip(run(a).iter().zip(run(b)));
            out.iter_mut()
                .zip(choices)
                .for_each(|(out, (&c, (&a, &b)))| *out = if held_integer(c) != 0 { a } else { b });
        }
        Instr::Cast(a, dtype) if expr.kind(a).is_float() => {
            zip(out, run(a), run(a), |x, _| to_held(Number::F64(x).cast(dtype)))
        }
        Instr::Cast(a, dtype) => zip(out, run(a), run(a), |x, _| to_held(Number::I64(held_integer(x)).cast(dtype))),
    }
    match expr.kind(var) {
        Kind::F32 => out.iter_mut().for_each(|x| *x = f64::from(*x as f32)),
        Kind::Bool => out.iter_mut().for_each(|x| *x = hold_integer((held_integer(*x) != 0).into())),
        Kind::F64 | Kind::I64 => {}
    }
    Ok(())
}

unsafe fn load(from: TileView, to: TileView, size: [usize; 2]) {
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

unsafe fn store(from: TileView, to: TileView, size: [usize; 2]) {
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
