//! Checking derivatives against finite differences.

use super::Backward;
use crate::error::require;
use crate::{DType, Result, Tensor, enable_grad};

const OP: &str = "gradcheck";
const STEP: f64 = 1e-6;

/// Checks the derivative of each element of `f(inputs)`, by each element of each float input, against a central
/// difference. The error names the first that is off by more than 1e-5 plus 0.1%, which are PyTorch's tolerances.
///
/// Floats must be `f64`, and away from any kink. Keep them small: `f` runs twice for each element.
///
/// ```
/// # use sintered::{gradcheck, prelude::*};
/// let x = Tensor::new([0.5f64, -1.5]);
/// assert!(gradcheck(|x| x[0].tanh() * &x[0], &[&x]).is_ok());
/// assert!(gradcheck(|x| x[0].tanh() * x[0].detach(), &[&x]).is_err());
/// ```
pub fn gradcheck(f: impl Fn(&[Tensor]) -> Tensor, inputs: &[&Tensor]) -> Result<()> {
    let floats: Vec<usize> = (0..inputs.len()).filter(|&input| inputs[input].dtype().is_float()).collect();
    require!(!floats.is_empty(), OP, "needs a float input");
    let mut point: Vec<Tensor> = inputs.iter().map(|x| x.detach()).collect();
    for &input in &floats {
        let dtype = inputs[input].dtype();
        require!(dtype == DType::F64, OP, "input {input} is {dtype}, too coarse for differences; cast it to f64");
        point[input] = point[input].with_grad();
    }
    let y = enable_grad(|| f(&point));
    require!(y.dtype() == DType::F64, OP, "the result must be f64, not {}", y.dtype());
    for input in floats {
        let x = &point[input];
        let gradient = |output| match y.requires_grad() {
            true => Backward::weighted([(&y, &one_hot_like(&y, output))]).retain_graph(true).grad(&[x])[0].try_to_vec(),
            false => Ok(vec![0.0; x.numel()]),
        };
        let gradients: Vec<Vec<f64>> = (0..y.numel()).map(gradient).collect::<Result<_>>()?;
        for element in 0..x.numel() {
            let moved = |by: f64| {
                let mut point = point.clone();
                point[input] = (x.detach() + one_hot_like(x, element) * by).with_grad();
                enable_grad(|| f(&point)).detach()
            };
            let numerical = ((moved(STEP) - moved(-STEP)) / (2.0 * STEP)).try_to_vec::<f64>()?;
            for (output, (want, row)) in numerical.into_iter().zip(&gradients).enumerate() {
                require!(
                    want.is_finite() && (row[element] - want).abs() <= 1e-5 + 1e-3 * want.abs(),
                    OP,
                    "the derivative of element {output} of the result by element {element} of input {input} is {}, \
                     but finite differences give {want}",
                    row[element]
                );
            }
        }
    }
    Ok(())
}

/// Zeros like `x`, with 1 at one element.
fn one_hot_like(x: &Tensor, element: usize) -> Tensor {
    Tensor::arange(x.numel()).eq(element).cast(x.dtype()).reshape(x.shape()).to(x.device())
}
