//! The primitive behind flipping, rolling, padding and interpolating, with its derivative and decomposition.

use sintered_ir::op::{Resample, ResampledAxis, Sampling};
use smallvec::smallvec;

use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, apply, try_apply};
use crate::{Result, Tensor};

impl Tensor {
    /// Resamples these axes, none of which may be empty.
    pub(super) fn try_resample(&self, op: &str, axes: Vec<ResampledAxis>) -> Result<Self> {
        if axes.is_empty() {
            return Ok(self.clone());
        }
        let resample = Resample { axes, transposed: false };
        if crate::trace::is_verbatim() {
            return Ok(resample.decompose(&[self])?.swap_remove(0));
        }
        Ok(try_apply(op, resample, &[self])?.swap_remove(0))
    }
}

impl Rules for Resample {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING)
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        smallvec![Some(apply("backward", Self { transposed: !self.transposed, ..self.clone() }, &[step.g()]))]
    }

    /// One axis at a time.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let resampled = |x: Tensor, axis: &ResampledAxis| match axis.sampling {
            Sampling::Flip => gathered(&x, axis),
            Sampling::Roll(shift) => {
                let (len, shift) = (axis.old, shift % axis.old);
                let moved = if self.transposed { len - shift } else { shift };
                Tensor::try_cat(
                    &[x.narrow(axis.axis, len - moved, moved), x.narrow(axis.axis, 0, len - moved)],
                    axis.axis,
                )
            }
            _ if self.transposed => scattered(&x, axis),
            _ => gathered(&x, axis),
        };
        Ok(smallvec![self.axes.iter().try_fold(inputs[0].clone(), resampled)?])
    }
}

/// One tap of every new entry: its source, and unless the axis only copies its weight, shaped to multiply `x`.
fn tap_column(x: &Tensor, axis: &ResampledAxis, tap: usize) -> Result<(Tensor, Option<Tensor>)> {
    let sources = Tensor::from_fill(axis.new, |sources: &mut [i64]| {
        sources.iter_mut().enumerate().for_each(|(at, source)| *source = axis.taps(at)[tap].source as i64);
        Ok(())
    });
    let weights = || {
        let shape: Vec<usize> = (axis.axis..x.rank()).map(|own| if own == axis.axis { axis.new } else { 1 }).collect();
        let weights = (0..axis.new).map(|at| axis.taps(at)[tap].weight).collect();
        Tensor::from_vec::<f64>(weights, &shape).cast(x.dtype()).try_to(x.device())
    };
    Ok((sources?.try_to(x.device())?, axis.blends().then(weights).transpose()?))
}

/// A sum over the taps of entries that are gathered.
fn gathered(x: &Tensor, axis: &ResampledAxis) -> Result<Tensor> {
    let term = |tap: usize| {
        let (sources, weights) = tap_column(x, axis, tap)?;
        let entries = x.try_index_select(axis.axis, &sources)?;
        weights.map_or(Ok(entries.clone()), |weights| entries.try_mul(weights))
    };
    (1..axis.taps(0).len()).try_fold(term(0)?, |sum, tap| sum.try_add(term(tap)?))
}

/// The transpose of [`gathered`].
fn scattered(g: &Tensor, axis: &ResampledAxis) -> Result<Tensor> {
    let mut shape = g.shape().to_vec();
    shape[axis.axis] = axis.old;
    (0..axis.taps(0).len()).try_fold(g.new_zeros(shape), |sum, tap| {
        let (sources, weights) = tap_column(g, axis, tap)?;
        sum.try_index_add(axis.axis, &sources, &weights.map_or(Ok(g.clone()), |weights| g.try_mul(weights))?)
    })
}
