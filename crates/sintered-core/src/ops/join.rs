//! Copies that make a larger tensor out of smaller ones.

use std::borrow::Borrow;

use sintered_ir::op::{Concat, Pad};
use sintered_ir::{Dims, Number};
use smallvec::smallvec;

use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::try_apply;
use crate::error::{InOp, OrPanic, require};
use crate::tensor::{axis_among, existing_axis, sizes};
use crate::{Integer, Result, Shape, Tensor};

impl Tensor {
    /// Joins tensors along an axis, on which alone their shapes may differ.
    #[track_caller]
    pub fn cat(tensors: &[impl Borrow<Self>], axis: impl Integer) -> Self {
        Self::try_cat(tensors, axis).or_panic()
    }

    /// As [`cat`](Self::cat), for shapes that come from outside.
    pub fn try_cat(tensors: &[impl Borrow<Self>], axis: impl Integer) -> Result<Self> {
        let mut parts: Vec<&Self> = tensors.iter().map(Borrow::borrow).collect();
        require!(!parts.is_empty(), "cat", "needs at least one tensor");
        // As in PyTorch, an empty vector joins with any shape, so it can start a tensor that grows.
        if let Some(dtype) = parts.iter().find(|part| part.shape() != [0]).map(|part| part.dtype()) {
            let keeps_all = crate::trace::is_verbatim() && parts.iter().all(|part| part.rank() == 1);
            parts.retain(|part| part.shape() != [0] || part.dtype() != dtype || keeps_all);
        }
        let axis = existing_axis("cat", axis, parts[0].shape())?;
        if let [only] = parts[..] {
            return Ok(only.clone());
        }
        Ok(try_apply("cat", Concat { axis }, &parts)?.swap_remove(0))
    }

    /// Joins tensors of one shape along a new axis.
    #[track_caller]
    pub fn stack(tensors: &[impl Borrow<Self>], axis: impl Integer) -> Self {
        Self::try_stack(tensors, axis).or_panic()
    }

    /// As [`stack`](Self::stack), for shapes that come from outside.
    pub fn try_stack(tensors: &[impl Borrow<Self>], axis: impl Integer) -> Result<Self> {
        require!(!tensors.is_empty(), "stack", "needs at least one tensor");
        let shape = tensors[0].borrow().shape();
        for (index, other) in tensors.iter().map(|part| part.borrow().shape()).enumerate() {
            require!(other == shape, "stack", "tensor {index} has shape {other:?}, but tensor 0 has {shape:?}");
        }
        let axis = axis_among("stack", axis.wide(), shape.len() + 1, shape)?;
        let slice = [&shape[..axis], &[1], &shape[axis..]].concat();
        let parts: Result<Vec<Self>> = tensors.iter().map(|part| part.borrow().try_reshape(&slice)).collect();
        parts.and_then(|parts| Self::try_cat(&parts, axis)).in_op("stack")
    }

    /// Tiles the tensor, this many times along each axis. Extra counts at the front add axes.
    #[track_caller]
    pub fn repeat(&self, counts: impl Shape) -> Self {
        self.try_repeat(&counts.list()).in_op("repeat").or_panic()
    }

    fn try_repeat(&self, counts: &[i64]) -> Result<Self> {
        let counts = sizes("repeat", counts)?;
        require!(counts.len() >= self.rank(), "repeat", "{counts:?} lacks a count for some axis of {:?}", self.shape());
        let old = std::iter::repeat_n(1, counts.len() - self.rank()).chain(self.shape().iter().copied());
        let pairs: Vec<(usize, usize)> = counts.iter().copied().zip(old).collect();
        // Each axis is split in two, the count outside the old size. Those of size 1 are left out, to keep the rank
        // low.
        let keeps_all = crate::trace::is_verbatim() && 2 * pairs.len() <= sintered_ir::MAX_RANK;
        let split = pairs.iter().flat_map(|&(count, size)| [(1, count), (size, size)]);
        let split = split.filter(|&(_, to)| to != 1 || keeps_all);
        let (from, to): (Vec<usize>, Dims) = split.unzip();
        let tiled = try_apply("repeat", sintered_ir::op::View::Expand(to), &[&self.try_reshape(from)?])?;
        tiled[0].try_reshape(pairs.iter().map(|(count, size)| count * size).collect::<Vec<_>>())
    }

    /// A tensor of `shape` that holds this one from `starts` and `steps` apart on each axis, and `value` elsewhere.
    pub(crate) fn try_embed(&self, shape: &[usize], starts: Dims, steps: Dims, value: Number) -> Result<Self> {
        if shape == self.shape() && starts.iter().all(|&start| start == 0) {
            return Ok(self.clone());
        }
        Ok(try_apply("pad", Pad { shape: shape.into(), starts, steps, value }, &[self])?.swap_remove(0))
    }
}

impl Rules for Concat {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING)
    }

    /// Each part gets its own slice of `g`.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let mut end = 0;
        let part = |(spec, &wanted): (&sintered_ir::Spec, &bool)| {
            let len = spec.shape()[self.axis];
            end += len;
            wanted.then(|| step.g().narrow(self.axis, end - len, len))
        };
        step.input_specs.iter().zip(step.wanted).map(part).collect()
    }
}

impl Rules for Pad {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING)
    }

    /// The interior of `g`.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let slice = |g: Tensor, (axis, &len)| g.try_slice(axis, self.starts[axis], len, self.steps[axis]).or_panic();
        smallvec![Some(step.input_specs[0].shape().iter().enumerate().fold(step.g().clone(), slice))]
    }
}
