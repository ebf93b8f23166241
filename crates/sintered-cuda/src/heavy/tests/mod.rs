//! The heavy kernels against the CPU's. All need a device or the simulator.

mod attention;
mod conv;
mod narrow;
mod recurrent;
mod rows;
mod sparse;

use std::cell::Cell;

use sintered_cpu::Cpu;
use sintered_ir::op::{Op, Precision};
use sintered_ir::{DType, Layout};

use crate::recipe::Recipe;
use crate::testing::{Sample, assert_near, contiguous, device, run};

thread_local! {
    static MULTIPROCESSORS: Cell<Option<usize>> = const { Cell::new(None) };
    static DETERMINISTIC: Cell<bool> = const { Cell::new(false) };
}

/// Gives a recipe this thread's settings, which leave other tests alone.
pub fn apply_test_settings(recipe: &mut Recipe) {
    recipe.hardware.multiprocessors = MULTIPROCESSORS.get().unwrap_or(recipe.hardware.multiprocessors);
    recipe.deterministic |= DETERMINISTIC.get();
}

fn deterministically(f: impl FnOnce()) {
    DETERMINISTIC.set(true);
    f();
    DETERMINISTIC.set(false);
}

/// Runs `f` with kernels chosen for one multiprocessor, so that small shapes get the tiles and loops of large ones.
fn as_if_large(f: impl FnOnce()) {
    MULTIPROCESSORS.set(Some(1));
    f();
    MULTIPROCESSORS.set(None);
}

const F32: Precision = Precision::of(DType::F32);
const TF32: Precision = Precision { tf32: true, ..F32 };
const BF16: Precision = Precision { operands: DType::BF16, ..F32 };
/// Tensors that are `f16` themselves.
const ALL_F16: Precision = Precision::of(DType::F16);

/// Before `sm_80`, other precisions run on the kernels for `f32` or as decompositions, so there is nothing to compare.
fn has_kernels_for(precision: Precision) -> bool {
    precision == F32 || device().0.context.hardware.arch >= 80
}

fn floats(shape: &[usize], seed: u64) -> Sample {
    Sample::random(DType::F32, contiguous(shape), seed)
}

fn integers(dtype: DType, shape: &[usize], values: &[i64]) -> Sample {
    Sample::new(dtype, contiguous(shape), values.iter().map(|&x| x as f64))
}

fn ordered(dtype: DType, shape: &[usize], order: &[usize], seed: u64) -> Sample {
    Sample::random(dtype, Layout::ordered(shape, order).unwrap(), seed)
}

fn changed(x: &Sample, dtype: DType, change: impl Fn(usize, f64) -> f64) -> Sample {
    Sample::new(dtype, x.spec.layout.clone(), x.values().into_iter().enumerate().map(|(at, x)| change(at, x)))
}

/// Asserts that the device gives what the CPU's `f32` kernel does on rounded factors, within `tolerance · (1 + |x|)`.
/// Gives the device's outputs.
#[track_caller]
fn agree_in_f32(op: impl Into<Op>, inputs: &[&Sample], tolerance: f64) -> Vec<Sample> {
    let op = op.into();
    let mut plain = op.clone();
    let precision = plain.formats_mut().map_or(F32, |own| std::mem::replace(own, F32));
    let factors = op.factor_positions();
    let widen = |(index, &x): (usize, &&Sample)| match x.spec.dtype.is_float() {
        true => {
            changed(x, DType::F32, |_, x| if factors.contains(&index) { precision.round(x as f32).into() } else { x })
        }
        false => x.clone(),
    };
    let wide: Vec<Sample> = inputs.iter().enumerate().map(widen).collect();
    let want = run(&Cpu, &plain, &wide.iter().collect::<Vec<_>>()).unwrap();
    if !has_kernels_for(precision) {
        return want;
    }
    let got = run(&device(), &op, inputs).unwrap();
    let specs: Vec<_> = inputs.iter().map(|x| x.spec.to_string()).collect();
    for (output, (got, want)) in got.iter().zip(want).enumerate() {
        assert_near(&got.values(), &want.values(), tolerance, &format!("output {output} of {op:?} on {specs:?}"));
    }
    got
}
