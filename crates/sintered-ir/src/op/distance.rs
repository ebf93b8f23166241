//! The distances between two sets of points.

use super::operands::operands;
use super::{Primitive, common_float, exactly};
use crate::{Invalid, Layout, Spec, ensure};

/// The `p`-norm distance from each row of `[batch, m, width]` to each of `[batch, n, width]`, as `[batch, m, n]`. The
/// inputs may have any strides.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Distances {
    p_bits: u64,
}

impl Distances {
    /// Distances in the norm of order `p`.
    pub fn new(p: f64) -> Self {
        Self { p_bits: p.to_bits() }
    }

    /// The order of the norm.
    pub fn p(&self) -> f64 {
        f64::from_bits(self.p_bits)
    }
}

/// The shape of the distances between `a` and `b`.
fn pairs(a: &Spec, b: &Spec) -> Result<[usize; 3], Invalid> {
    let (a, b) = (a.shape(), b.shape());
    let fits = a.len() == 3 && b.len() == 3 && (a[0], a[2]) == (b[0], b[2]);
    ensure!(fits, "needs two batches of rows of one width, not shapes {a:?} and {b:?}");
    Ok([a[0], a[1], b[1]])
}

/// A subtraction and a multiply-add for each coordinate of each pair.
fn flops(inputs: &[Spec]) -> f64 {
    3.0 * inputs[0].numel() as f64 * inputs[1].shape()[1] as f64
}

impl Primitive for Distances {
    fn name(&self) -> &'static str {
        "cdist"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [a, b] = exactly(inputs)?;
        Ok(vec![Spec::contiguous(common_float(inputs)?, &pairs(a, b)?)?])
    }

    fn flops(&self, inputs: &[Spec], _: &[Spec]) -> f64 {
        flops(inputs)
    }
}

/// The gradient of the second input of [`Distances`], for [`DistancesGradInputs`]. The points are its innermost axis in
/// memory. The gradient of the first input is this with the two sets swapped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DistancesGrad {
    /// The forward op.
    pub distances: Distances,
}

operands! {
    /// The inputs of a [`DistancesGrad`], with any strides.
    pub struct DistancesGradInputs {
        /// The first set of points.
        a,
        /// The second set.
        b,
        /// The gradient of the distances.
        gradient,
        /// The forward result.
        distances,
    }
}

impl Primitive for DistancesGrad {
    fn name(&self) -> &'static str {
        "cdist_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let DistancesGradInputs { a, b, gradient, distances } = DistancesGradInputs::checked(inputs)?;
        let shape = pairs(a, b)?;
        ensure!(gradient.shape() == shape && distances.shape() == shape, "{gradient} or {distances} is not {shape:?}");
        Ok(vec![Spec::new(common_float(inputs)?, Layout::ordered(b.shape(), &[0, 2, 1])?)])
    }

    fn flops(&self, inputs: &[Spec], _: &[Spec]) -> f64 {
        flops(inputs)
    }
}
