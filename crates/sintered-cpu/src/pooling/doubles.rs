//! `f64` pooling and its gradients, as plain loops over each pixel's channels, which the compiler vectorises.

use sintered_ir::op::{MaxPoolGradInputs, MaxPoolOutputs};

use super::PoolingKind;
use super::loops::{PixelPosition, PoolingLoops};
use crate::kernel::{Inputs, Outputs};

pub(super) fn run(loops: &PoolingLoops, kind: &PoolingKind, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) {
    let divisor = |[down, across]: &[Vec<f32>; 2], at: PixelPosition| f64::from(down[at.y]) * f64::from(across[at.x]);
    match kind {
        PoolingKind::Max => {
            let (x, MaxPoolOutputs { values, indices }) = (inputs.get::<f64>(0), MaxPoolOutputs::of(outputs));
            loops.for_each_tap(
                (values.take(), f64::NEG_INFINITY),
                indices.take(),
                #[inline(always)]
                |values, indices, offset, from, _| {
                    for ((best, index), &value) in values.iter_mut().zip(indices).zip(&x[offset..]) {
                        let keeps_best = ((value <= *best) | best.is_nan()) & (*index >= 0);
                        (*best, *index) = if keeps_best { (*best, *index) } else { (value, from.index as i32) };
                    }
                },
            );
        }
        PoolingKind::MaxGrad => {
            let MaxPoolGradInputs { gradient, indices } = MaxPoolGradInputs::of(inputs);
            let (gradient, indices) = (gradient.get::<f64>(), indices.get::<i32>());
            loops.for_each_tap(
                (outputs.take(0), 0.0),
                &mut [],
                #[inline(always)]
                |sums, _, offset, _, to| {
                    for ((sum, &g), &index) in sums.iter_mut().zip(&gradient[offset..]).zip(&indices[offset..]) {
                        *sum += if index == to.index as i32 { g } else { 0.0 };
                    }
                },
            );
        }
        // A mean and its gradient differ only in which of the two pixels is the window.
        PoolingKind::Avg(counts) | PoolingKind::AvgGrad(counts) => {
            let (source, is_gradient) = (inputs.get::<f64>(0), matches!(kind, PoolingKind::AvgGrad(_)));
            let values = outputs.take(0);
            loops.for_each_tap(
                (&mut *values, 0.0),
                &mut [],
                #[inline(always)]
                |sums, _, offset, from, _| {
                    let share = if is_gradient { divisor(counts, from).recip() } else { 1.0 };
                    sums.iter_mut().zip(&source[offset..]).for_each(|(sum, &x)| *sum += x * share);
                },
            );
            if !is_gradient {
                loops.divide_pixels(values, &|at| divisor(counts, at));
            }
        }
    }
}
