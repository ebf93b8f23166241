//! Checking and clipping gradients between the backward pass and the step. Nothing here reads a value on the host, so
//! all of it can be part of a compiled step.

use sintered_core::internal::{Argument, OrPanic, formula, widened};
use sintered_ir::op::Reduction;

use crate::module::Parameters;
use crate::{DType, Operand, Param, Scalar, Tensor};

/// Scales the gradients of `params` by one factor, so that together they have a Euclidean norm of at most `max_norm`.
///
/// It returns the norm that they had, as a tensor of rank 0. That is `f64` if any gradient is, and otherwise `f32`.
/// Pass an infinite `max_norm` to measure the norm without clipping. As in PyTorch, a norm that is not finite ruins
/// every gradient.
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
    clip_norm(params.into(), &max_norm)
}

#[track_caller]
fn clip_norm(params: Parameters, max_norm: &dyn Operand) -> Tensor {
    check_limit("clip_grad_norm", max_norm);
    let grads = gradients(params.clone());
    let square = formula!("clip_grad_norm", |g| {
        let wide = g.cast(widened(g.dtype()));
        wide * wide
    });
    let dtype = if grads.iter().any(|(_, grad)| grad.dtype() == DType::F64) { DType::F64 } else { DType::F32 };
    let squares = grads.iter().map(|(_, grad)| square.try_total(&[grad], Reduction::Sum).or_panic().cast(dtype));
    let norm = squares.reduce(|sum, next| sum + next).unwrap_or_else(|| Tensor::zeros(())).sqrt();

    // A formula treats an `f64` of rank 0 as a plain number, so this factor can multiply gradients of any dtype.
    let factor = formula!("clip_grad_norm", |norm, limit| {
        let norm = norm.cast(DType::F64) + 1e-6;
        norm.le(limit).select(1.0, limit / norm)
    });
    // Without these handles, the gradients can be scaled in place.
    drop(grads);
    multiply(params, &factor.apply(&[&norm, max_norm]));
    norm
}

/// Clamps every element of the gradients of `params` to `-limit..=limit`. NaN stays NaN.
///
/// # Panics
/// If `limit` is negative or NaN.
#[track_caller]
pub fn clip_grad_value(params: impl Into<Parameters>, limit: impl Scalar) {
    check_limit("clip_grad_value", &limit);
    for (_, param) in params.into() {
        param.map_grad_values(formula!("clip_grad_value", |g, limit| g.maximum(-limit).minimum(limit)), &limit);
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
    for (_, param) in params.into() {
        param.map_grad_values(formula!("scale_gradient", |g, factor| g.cast(widened(g.dtype())) * factor), factor);
    }
}

/// The parameters that have a gradient, each with its values. For a sparse gradient, those are only the rows that it
/// holds.
fn gradients(params: impl Into<Parameters>) -> Vec<(Param, Tensor)> {
    params.into().into_iter().filter_map(|(_, param)| param.grad_values().map(|grad| (param, grad))).collect()
}

#[track_caller]
fn check_limit(op: &str, limit: &dyn Operand) {
    if let Argument::Number(limit) = limit.argument() {
        assert!(limit.to_f64() >= 0.0, "{op}: the limit must be at least 0, not {limit}");
    }
}
