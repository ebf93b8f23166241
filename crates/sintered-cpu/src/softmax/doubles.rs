//! Softmax and its gradient in `f64`, a row at a time, in plain loops that the compiler makes vectors of.

use sintered_ir::Fault;
use sintered_ir::op::SoftmaxGradInputs;

use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::partition::for_each_slice;
use crate::simd::{Isa, Simd, fold, largest_number, math64};

pub(super) struct DoubleSoftmax {
    pub isa: Isa,
    pub log: bool,
    pub is_gradient: bool,
    pub width: usize,
    pub work: f64,
}

#[inline(always)]
fn sum(values: &[f64]) -> f64 {
    fold(values, 0.0, |x| x, |a, b| a + b)
}

/// Fills `out` with `e^(x - shift)`.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, x: &[f64], shift: f64, out: &mut [f64]) {
    for (power, x) in out.iter_mut().zip(x) {
        *power = math64::exp_on(s, x - shift);
    }
}

#[inline(always)]
fn softmax<S: Simd>(s: S, log: bool, x: &[f64], out: &mut [f64]) {
    let largest = largest_number(x);
    exponentiate(s, x, largest, out);
    if log {
        let log_sum = sum(out).ln();
        out.iter_mut().zip(x).for_each(|(y, x)| *y = x - largest - log_sum);
    } else {
        let inverse_sum = sum(out).recip();
        out.iter_mut().for_each(|y| *y *= inverse_sum);
    }
}

/// `g - eʸ Σ g` for the logarithm, and otherwise `y (g - Σ g y)`.
#[inline(always)]
fn gradient<S: Simd>(s: S, log: bool, [g, y]: [&[f64]; 2], out: &mut [f64]) {
    if log {
        let total = sum(g);
        exponentiate(s, y, 0.0, out);
        out.iter_mut().zip(g).for_each(|(dx, g)| *dx = g - *dx * total);
    } else {
        out.iter_mut().zip(g).zip(y).for_each(|((product, g), y)| *product = g * y);
        let total = sum(out);
        out.iter_mut().zip(g).zip(y).for_each(|((dx, g), y)| *dx = y * (g - total));
    }
}

impl Kernel for DoubleSoftmax {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let &Self { isa, log, is_gradient, width, work } = self;
        let gradient_inputs = is_gradient.then(|| SoftmaxGradInputs::of(inputs.into_iter().map(Input::get::<f64>)));
        for_each_slice(outputs.take::<f64>(0), width, work, &|first, out| {
            with_simd!(isa, |s| s.enter(
                #[inline(always)]
                || for (out, row) in out.chunks_exact_mut(width).zip(first..) {
                    let row = row * width..(row + 1) * width;
                    match &gradient_inputs {
                        Some(inputs) => gradient(s, log, [&inputs.gradient[row.clone()], &inputs.y[row]], out),
                        None => softmax(s, log, &inputs.get(0)[row], out),
                    }
                }
            ));
        });
        Ok(())
    }
}
