//! Joins the gradients of many slices of one tensor in one pass.
//!
//! A slice's own derivative pads its cotangent to the shape of the whole. For a loop over `n` rows, that and the sums
//! would take `n` passes over the whole. So the backward pass keeps such cotangents as they are, until it needs their sum.

use sintered_ir::op::View;
use sintered_ir::{Dims, Spec};

use crate::ops::pad_slice_gradient;
use crate::state::widened;
use crate::{Result, Tensor, sorting};

/// Up to this many overlapping slices are padded one by one, which fuses well.
const FEW: usize = 4;

/// The cotangent of `len` entries of an axis, from `start` and `step` apart.
pub(super) struct SliceGradient {
    axis: usize,
    start: usize,
    step: usize,
    g: Tensor,
}

impl SliceGradient {
    /// `None` unless the view is a slice.
    pub fn of(view: &View, g: &Tensor) -> Option<Self> {
        let &View::Slice { axis, start, step, .. } = view else { return None };
        Some(Self { axis, start, step, g: g.clone() })
    }

    fn len(&self) -> usize {
        self.g.shape()[self.axis]
    }
}

/// The cotangents of the slices of one output of a node.
pub(super) struct SliceGradients {
    whole: Spec,
    slices: Vec<SliceGradient>,
    elements: usize,
}

impl SliceGradients {
    pub fn new(whole: &Spec) -> Self {
        Self { whole: whole.clone(), slices: Vec::new(), elements: 0 }
    }

    pub fn push(&mut self, slice: SliceGradient) {
        self.elements += slice.g.numel();
        self.slices.push(slice);
    }

    /// Whether they take so much memory that they should be joined now. Each pass over the whole then still serves as
    /// many elements of slices.
    pub fn is_full(&self) -> bool {
        self.elements > self.whole.numel()
    }

    /// Tensors of the whole shape, whose sum is the gradient.
    pub fn join(mut self) -> Result<Vec<Tensor>> {
        sorting::sort_by_key(&mut self.slices, |slice| (slice.axis, slice.start));
        let mut terms = Vec::new();
        for slices in self.slices.chunk_by(|a, b| a.axis == b.axis) {
            let follow_each_other = slices.iter().all(|slice| slice.step == 1)
                && slices.windows(2).all(|pair| pair[0].start + pair[0].len() <= pair[1].start);
            if follow_each_other && slices.len() > 1 {
                terms.push(self.concatenate(slices)?);
            } else if slices.len() > FEW {
                terms.push(self.scatter(slices)?);
            } else {
                for &SliceGradient { axis, start, step, ref g } in slices {
                    terms.push(pad_slice_gradient(g, self.whole.shape(), axis, start, step)?);
                }
            }
        }
        Ok(terms)
    }

    /// Slices that follow each other, with zeros in the gaps.
    fn concatenate(&self, slices: &[SliceGradient]) -> Result<Tensor> {
        let (axis, zeros) = (slices[0].axis, Tensor::zero(&self.whole, slices[0].g.device()));
        let gap = |from: usize, to: usize| (from < to).then(|| zeros.narrow(axis, from, to - from));
        let (mut parts, mut end) = (Vec::new(), 0);
        for slice in slices {
            parts.extend(gap(end, slice.start));
            parts.push(slice.g.clone());
            end = slice.start + slice.len();
        }
        parts.extend(gap(end, self.whole.shape()[axis]));
        Tensor::try_cat(&parts, axis)
    }

    /// Any slices. Those of 16 bits are summed in `f32`.
    fn scatter(&self, slices: &[SliceGradient]) -> Result<Tensor> {
        let (axis, dtype) = (slices[0].axis, self.whole.dtype);
        let entries = |slice: &SliceGradient| (slice.start..).step_by(slice.step).take(slice.len());
        let ids: Dims = slices.iter().flat_map(entries).collect();
        let values =
            Tensor::try_cat(&slices.iter().map(|slice| &slice.g).collect::<Vec<_>>(), axis)?.cast(widened(dtype));
        let zeros = Tensor::zero(&Spec::new(values.dtype(), self.whole.layout.clone()), values.device());
        Ok(zeros.try_index_add(axis, &ids[..], &values)?.cast(dtype))
    }
}
