//! `f32` layer and RMS norm with their gradients. A row is finished while it is in cache, so memory is read once.
//!
//! They are from Ba, Kiros and Hinton (2016, "Layer Normalization") and Zhang and Sennrich (2019, "Root Mean Square
//! Layer Normalization").
//!
//! Norms over other axes have no kernel. Decomposed, each is two passes of the map kernel, which is as few as a kernel
//! of its own would make, and maps also fuse with their neighbours.

#[cfg(test)]
mod tests;

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Norm, NormGrad, NormGradInputs, NormInputs, NormOutputs};
use sintered_ir::{Fault, Spec};

use crate::kernel::{Input, Inputs, Kernel, Outputs, Selection, accept, require_elements, require_f32};
use crate::pool::{Disjoint, for_each_chunk_pair};
use crate::scratch::Workspace;
use crate::simd::ragged::{fill_vectors, load, store, sum_vectors};
use crate::simd::{Isa, Simd, Vector};

/// Elements in one chunk: some 10 µs of work.
const CHUNK: usize = 1 << 14;
/// Each chunk of the gradient sums into its own copy of the weight's and the bias's. These bound the copies' number,
/// and their size beside the input.
const MAX_CHUNKS: usize = 256;
const MIN_ROWS: usize = 16;

struct RowNorm {
    isa: Isa,
    gradient: bool,
    centred: bool,
    eps: f32,
    width: usize,
    per_chunk: usize,
}

const NOT_BY_ROWS: &str = "the CPU kernel normalises only rows, since maps are as fast for other axes";

pub(crate) fn select_forward<'a>(isa: Isa, op: &'a Norm, inputs: &'a [Spec]) -> Selection<'a> {
    let NormInputs { x, weight, bias } = NormInputs::of(inputs);
    check(op, inputs, x, weight)?;
    NoKernel::unless(weight == bias, "the bias is not shaped and stored as the weight is")?;
    accept(move || prepare(isa, op, x, false))
}

pub(crate) fn select_backward<'a>(isa: Isa, op: &'a NormGrad, inputs: &'a [Spec]) -> Selection<'a> {
    let NormGradInputs { x, weight, .. } = NormGradInputs::of(inputs);
    check(&op.norm, inputs, x, weight)?;
    accept(move || prepare(isa, &op.norm, x, true))
}

/// What both directions ask of a call.
fn check(norm: &Norm, inputs: &[Spec], x: &Spec, weight: &Spec) -> Result<(), NoKernel> {
    NoKernel::unless(norm.is_row_wise(x, weight), NOT_BY_ROWS)?;
    inputs.iter().try_for_each(|input| {
        require_f32(input)?;
        require_elements(input)?;
        NoKernel::unless(input.is_contiguous(), "an input is not contiguous")
    })
}

fn prepare(isa: Isa, norm: &Norm, x: &Spec, gradient: bool) -> Box<dyn Kernel> {
    let (rows, width) = (x.shape()[0], x.shape()[1]);
    let per_chunk = CHUNK.div_ceil(width).max(if gradient { MIN_ROWS.max(rows.div_ceil(MAX_CHUNKS)) } else { 1 });
    Box::new(RowNorm { isa, gradient, centred: norm.centred, eps: norm.eps.to_f64() as f32, width, per_chunk })
}

/// The mean of `x - shift`.
#[inline(always)]
fn shifted_mean<S: Simd>(s: S, x: &[f32], shift: f32) -> f32 {
    let sum = sum_vectors(
        s,
        x.len(),
        #[inline(always)]
        |range| load(s, &x[range]) - s.splat(shift),
    );
    sum / x.len() as f32
}

impl RowNorm {
    /// Writes a row's result, and gives its mean and variance.
    #[inline(always)]
    fn normalise<S: Simd>(&self, s: S, [x, weight, bias]: [&[f32]; 3], out: &mut [f32]) -> (f32, f32) {
        // Summing distances from an estimate corrects it, so a large mean costs no accuracy. The variance then takes a
        // pass of its own (the two-pass algorithm), since the row is in cache.
        let rough = if self.centred { shifted_mean(s, x, 0.0) } else { 0.0 };
        let mean = if self.centred && rough.is_finite() { rough + shifted_mean(s, x, rough) } else { rough };
        let squares = sum_vectors(
            s,
            x.len(),
            #[inline(always)]
            |range| {
                let centred = load(s, &x[range]) - s.splat(mean);
                centred * centred
            },
        );
        let variance = squares / x.len() as f32;
        let scale = s.splat((variance + self.eps).sqrt().recip());
        fill_vectors(
            s,
            out,
            #[inline(always)]
            |range| {
                let scaled = (load(s, &x[range.clone()]) - s.splat(mean)) * scale;
                scaled.mul_add(load(s, &weight[range.clone()]), load(s, &bias[range]))
            },
        );
        (mean, variance)
    }

    /// Writes the gradient of a row, and adds to those of the weight and the bias, which `sums` holds in turn.
    ///
    /// With `x̂` the normalised row and `ĝ = g · weight`, `∂x = (ĝ - mean(ĝ) - x̂ · mean(ĝ · x̂)) / σ`. RMS norm has no
    /// `mean(ĝ)`.
    #[inline(always)]
    fn row_gradient<S: Simd>(
        &self,
        s: S,
        [g, x, weight]: [&[f32]; 3],
        moments: [f32; 2],
        sums: &mut [f32],
        out: &mut [f32],
    ) {
        let (mean, scale) = (s.splat(moments[0]), s.splat((moments[1] + self.eps).sqrt().recip()));
        let ((weight_sums, bias_sums), count) = (sums.split_at_mut(x.len()), x.len() as f32);
        let mean_gx = sum_vectors(
            s,
            x.len(),
            #[inline(always)]
            |range| {
                let g = load(s, &g[range.clone()]);
                let product = g * ((load(s, &x[range.clone()]) - mean) * scale);
                for (sums, term) in [(&mut weight_sums[range.clone()], product), (&mut bias_sums[range.clone()], g)] {
                    store(s, sums, load(s, sums) + term);
                }
                product * load(s, &weight[range])
            },
        );
        let mean_g = sum_vectors(
            s,
            if self.centred { x.len() } else { 0 },
            #[inline(always)]
            |range| load(s, &g[range.clone()]) * load(s, &weight[range]),
        );
        let (mean_gx, mean_g) = (s.splat(mean_gx / count), s.splat(mean_g / count));
        fill_vectors(
            s,
            out,
            #[inline(always)]
            |range| {
                let scaled = (load(s, &x[range.clone()]) - mean) * scale;
                scaled.neg_mul_add(mean_gx, load(s, &g[range.clone()]) * load(s, &weight[range]) - mean_g) * scale
            },
        );
    }

    fn forward<S: Simd>(&self, s: S, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) {
        let (inputs, outputs, width) = (NormInputs::of(inputs), NormOutputs::of(outputs), self.width);
        let [x, weight, bias] = [inputs.x, inputs.weight, inputs.bias].map(Input::get::<f32>);
        let (y, means) = (outputs.y.take(), outputs.mean.take());
        let variances = Disjoint::new(outputs.variance.take::<f32>());
        for_each_chunk_pair((y, self.per_chunk * width), (means, self.per_chunk), |chunk, y, means| {
            let first = chunk * self.per_chunk;
            // SAFETY: each chunk runs once, and has its own rows.
            let variances = unsafe { variances.slice(first..first + means.len()) };
            s.enter(
                #[inline(always)]
                || {
                    for (at, y) in y.chunks_exact_mut(width).enumerate() {
                        let row = [&x[(first + at) * width..][..width], &weight[..width], &bias[..width]];
                        (means[at], variances[at]) = self.normalise(s, row, y);
                    }
                },
            );
        });
    }

    fn backward<S: Simd>(&self, s: S, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let NormGradInputs { gradient: g, x, weight, mean: means, variance: variances } =
            NormGradInputs::of(inputs.into_iter().map(Input::get::<f32>));
        let (gradients, width) = (NormInputs::of(outputs), self.width);
        let len = means.len().div_ceil(self.per_chunk) * 2 * width;
        let mut partials = Workspace::new::<f32>(len)?;
        let partials = &mut partials.slice::<f32>()[..len];
        for_each_chunk_pair((gradients.x.take(), self.per_chunk * width), (partials, 2 * width), |chunk, out, sums| {
            sums.fill(0.0);
            s.enter(
                #[inline(always)]
                || {
                    for (out, at) in out.chunks_exact_mut(width).zip(chunk * self.per_chunk..) {
                        let row = [&g[at * width..][..width], &x[at * width..][..width], &weight[..width]];
                        self.row_gradient(s, row, [means[at], variances[at]], sums, out);
                    }
                },
            );
        });
        let (sums, rest) = partials.split_at_mut(2 * width);
        for part in rest.chunks_exact(2 * width) {
            sums.iter_mut().zip(part).for_each(|(sum, term)| *sum += term);
        }
        gradients.weight.take().copy_from_slice(&sums[..width]);
        gradients.bias.take().copy_from_slice(&sums[width..]);
        Ok(())
    }
}

impl Kernel for RowNorm {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        if self.gradient {
            return with_simd!(self.isa, |s| self.backward(s, inputs, outputs));
        }
        with_simd!(self.isa, |s| self.forward(s, inputs, outputs));
        Ok(())
    }
}
