//! [`custom_grad`]: functions with a derivative that the user gives, like PyTorch's `autograd.Function`.

use std::sync::Arc;

use super::node::{attach_rule, edges};
use crate::dispatch::Outputs;
use crate::error::{InOp, OrPanic, require};
use crate::{Precision, Result, Tensor, no_grad, trace, with_precision};

/// What a derivative of your own is given: the inputs and outputs of the forward pass, and the gradients of the
/// outputs.
#[derive(Debug)]
pub struct GradContext<'a> {
    saved: &'a [Tensor],
    grads: &'a [Tensor],
    wanted: &'a [bool],
}

impl GradContext<'_> {
    /// An input of the forward pass.
    pub fn input(&self, index: usize) -> &Tensor {
        &self.saved[..self.wanted.len()][index]
    }

    /// An output of the forward pass.
    pub fn output(&self, index: usize) -> &Tensor {
        &self.saved[self.wanted.len()..][index]
    }

    /// The gradient of an output; zeros if it was not used.
    pub fn grad(&self, output: usize) -> &Tensor {
        &self.grads[output]
    }

    /// Whether the backward pass needs the gradient of this input.
    pub fn needs_grad(&self, input: usize) -> bool {
        self.wanted[input]
    }
}

/// Applies `forward` to `inputs`, with `backward` as its derivative.
///
/// `backward` gives one entry for each input: a gradient like that input, or `None` for zero. Both functions are
/// written in tensor ops, so they compile and fuse like any others, and `backward` can be differentiated in turn.
/// Gradients reach only `inputs`, not what `forward` captures. Errors show `name`.
///
/// ```
/// # use sintered::{custom_grad, prelude::*};
/// /// Rounds, but passes the gradient straight through.
/// fn quantise(x: &Tensor) -> Tensor {
///     custom_grad("quantise", &[x], |x| vec![x[0].round()], |context| vec![Some(context.grad(0).clone())]).remove(0)
/// }
///
/// let x = Tensor::new([0.3f32, 1.8]).with_grad();
/// assert_eq!(grad(&quantise(&x).square().sum(), &[&x])[0].to_vec::<f32>(), [0.0, 4.0]);
/// ```
#[track_caller]
pub fn custom_grad(
    name: &'static str,
    inputs: &[&Tensor],
    forward: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
    backward: impl Fn(&GradContext<'_>) -> Vec<Option<Tensor>> + Send + Sync + 'static,
) -> Vec<Tensor> {
    let outputs = no_grad(|| forward(&inputs.iter().map(|input| input.detach()).collect::<Vec<_>>()));
    with_derivative(name, inputs, outputs.into(), move |context| Ok(backward(context))).or_panic()
}

/// Gives `outputs` the derivative `backward`, whose results are checked.
pub(crate) fn with_derivative(
    name: &'static str,
    inputs: &[&Tensor],
    outputs: Outputs,
    backward: impl Fn(&GradContext<'_>) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    if crate::is_grad_enabled() {
        trace::with(|trace| inputs.iter().try_for_each(|input| trace.check_tracked(input))).transpose().in_op(name)?;
    }
    let precision = Precision::current();
    let rule = move |grads: &[Tensor], saved: &[Tensor], wanted: &[bool]| {
        let gradients = with_precision(precision, || backward(&GradContext { saved, grads, wanted }))?;
        require!(
            gradients.len() == wanted.len(),
            name,
            "its derivative gave {} gradients for {} inputs",
            gradients.len(),
            wanted.len()
        );
        for (index, (g, x)) in gradients.iter().zip(saved).enumerate() {
            let Some(g) = g.as_ref().filter(|_| wanted[index]) else { continue };
            require!(g.is_like(x), name, "its derivative gave {g:?} as the gradient of input {index}, which is {x:?}");
        }
        Ok(gradients)
    };
    let outputs = outputs.iter().map(Tensor::detach).collect();
    Ok(attach_rule(name, edges(inputs), Some(inputs), outputs, Arc::new(rule)).into_vec())
}
