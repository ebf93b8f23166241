//! Checking and clipping gradients between the backward pass and the step. Nothing here reads a value on the host, so
//! all of it can be part of a compiled step.

use sintered_core::internal::{Argument, OrPanic, formula, widened};
use sintered_ir::op::Reduction;

use crate::module::Parameters;
use crate::{DType, Param, Scalar, Tensor};

/// Scales the gradients of `params` by one factor, so that together they have a Euclidean norm of at most `max_norm`.
///
/// Returns the norm that they had, with rank 0: `f64` if a gradient is, else `f32`. An infinite `max_norm` only
/// measures. A norm that is not finite spoils every gradient, as in PyTorch.
///
/// ```
/// use sintered::prelude::*;
///
/// let w = Param::new(Tensor::zeros([2]));
/// w.set_grad(Tensor::new([30.0f32, 40.0]));
/// assert_eq!(clip_grad_norm([&w], 5.0).item(), 50.0);
/// assert!((w.grad().unwrap().max().item() - 4.0).abs() < 1e-5);
/// ```
///
/// # Panics
/// If `max_norm` is negative or NaN.
#[track_caller]
pub fn clip_grad_norm(params: impl Into<Parameters>, max_norm: impl Scalar) -> Tensor {
    check_limit("clip_grad_norm", &max_norm);
    let params = params.into();
    let grads = gradients(params.clone());
    let square = formula!("clip_grad_norm", |g| {
        let wide = g.cast(widened(g.dtype()));
        wide * wide
    });
    let dtype = if grads.iter().any(|(_, grad)| grad.dtype() == DType::F64) { DType::F64 } else { DType::F32 };
    let squares = grads.iter().map(|(_, grad)| square.try_total(&[grad], Reduction::Sum).or_panic().cast(dtype));
    let norm = squares.reduce(|sum, next| sum + next).unwrap_or_else(|| Tensor::zeros(())).sqrt();

    // An `f64` of rank 0 is a plain number to a formula, and so meets gradients of any dtype.
    let factor = formula!("clip_grad_norm", |norm, limit| {
        let norm = norm.cast(DType::F64) + 1e-6;
        norm.le(limit).select(1.0, limit / norm)
    });
    multiply(params, &factor.apply(&[&norm, &max_norm]));
    norm
}

/// Clamps every element of the gradients of `params` to `-limit..=limit`. NaN stays.
///
/// # Panics
/// If `limit` is negative or NaN.
#[track_caller]
pub fn clip_grad_value(params: impl Into<Parameters>, limit: impl Scalar) {
    check_limit("clip_grad_value", &limit);
    for (param, grad) in gradients(params) {
        param.set_grad_values(
            formula!("clip_grad_value", |g, limit| g.maximum(-limit).minimum(limit)).apply(&[&grad, &limit]),
        );
    }
}

/// Whether no gradient of `params` holds an infinity or a NaN, as a `bool` tensor of rank 0.
///
/// ```
/// use sintered::prelude::*;
///
/// let w = Param::new(Tensor::zeros([2]));
/// w.tensor().sqrt().sum().backward();
/// assert_eq!(grads_are_finite([&w]).to_vec::<bool>(), [false]);
/// ```
pub fn grads_are_finite(params: impl Into<Parameters>) -> Tensor {
    let each = gradients(params).into_iter().map(|(_, grad)| grad.is_finite().all());
    each.reduce(|all, next| all.logical_and(next)).unwrap_or_else(|| Tensor::new(true))
}

/// Multiplies every gradient of `params` by an `f64` of rank 0. The products are at least `f32`, so none underflows.
#[track_caller]
pub(crate) fn multiply(params: impl Into<Parameters>, factor: &Tensor) {
    for (param, grad) in gradients(params) {
        param.set_grad_values(
            formula!("scale_gradient", |g, factor| g.cast(widened(g.dtype())) * factor).apply(&[&grad, factor]),
        );
    }
}

/// The parameters that have a gradient, with its values. One that is held as rows stays so.
fn gradients(params: impl Into<Parameters>) -> Vec<(Param, Tensor)> {
    params.into().into_iter().filter_map(|(_, param)| param.grad_values().map(|grad| (param, grad))).collect()
}

#[track_caller]
fn check_limit(op: &str, limit: &impl Scalar) {
    if let Argument::Number(limit) = limit.argument() {
        assert!(limit.to_f64() >= 0.0, "{op}: the limit must be at least 0, not {limit}");
    }
}
