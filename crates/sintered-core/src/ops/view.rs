//! Other shapes for the same elements. These copy nothing where strides can express the result.

use sintered_ir::op::View;
use sintered_ir::{Dims, Number};
use smallvec::smallvec;

use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{apply, try_apply};
use crate::error::{InOp, OrPanic, require};
use crate::tensor::{axis_among, axis_index, axis_set, existing_axis, sizes};
use crate::{Error, Integer, Result, Shape, Tensor};

impl Tensor {
    /// The same elements, in the same order, under another shape. One size may be -1, for whatever is left.
    #[track_caller]
    pub fn reshape(&self, shape: impl Shape) -> Self {
        self.try_reshape(shape).or_panic()
    }

    /// As [`reshape`](Self::reshape), for a shape that comes from outside.
    pub fn try_reshape(&self, shape: impl Shape) -> Result<Self> {
        self.reshaped("reshape", complete(&shape.list(), self.shape())?)
    }

    fn reshaped(&self, op: &str, shape: Dims) -> Result<Self> {
        if *shape == *self.shape() {
            return Ok(self.clone());
        }
        let viewable = self.is_contiguous() || self.spec().reshape(&shape).in_op(op)?.is_some();
        let x = if viewable { self } else { &self.try_ordered(&(0..self.rank()).collect::<Dims>()).in_op(op)? };
        Ok(try_apply(op, View::Reshape(shape), &[x])?.swap_remove(0))
    }

    /// All elements as a vector.
    #[track_caller]
    pub fn flatten(&self) -> Self {
        self.reshape(self.numel())
    }

    /// Merges `axis` and all after it into one.
    #[track_caller]
    pub fn flatten_from(&self, axis: impl Integer) -> Self {
        self.flatten_axes(axis, -1)
    }

    /// Merges the axes from `first` to `last`, both included, into one.
    #[track_caller]
    pub fn flatten_axes(&self, first: impl Integer, last: impl Integer) -> Self {
        let shape = self.shape();
        let (first, last) =
            (axis_index("flatten", first, shape).or_panic(), axis_index("flatten", last, shape).or_panic());
        assert!(first <= last, "flatten: axis {first} comes after axis {last} of shape {shape:?}");
        let end = (last + 1).min(shape.len());
        let merged = [&shape[..first], &[shape[first..end].iter().product()], &shape[end..]].concat();
        self.reshaped("flatten", merged.into()).or_panic()
    }

    /// Inserts an axis of size 1, which becomes axis `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Integer) -> Self {
        let mut shape = Dims::from_slice(self.shape());
        shape.insert(axis_among("unsqueeze", axis.wide(), self.rank() + 1, self.shape()).or_panic(), 1);
        self.reshaped("unsqueeze", shape).or_panic()
    }

    /// Removes those of the given axes that have size 1.
    #[track_caller]
    pub fn squeeze(&self, axes: impl Shape) -> Self {
        let axes = axis_set("squeeze", &axes.list(), self.shape()).or_panic();
        let kept = self.shape().iter().enumerate().filter(|&(axis, &size)| size != 1 || !axes.contains(axis));
        self.reshaped("squeeze", kept.map(|(_, &size)| size).collect()).or_panic()
    }

    /// Removes every axis of size 1.
    #[track_caller]
    pub fn squeeze_all(&self) -> Self {
        self.reshaped("squeeze_all", self.shape().iter().copied().filter(|&size| size != 1).collect()).or_panic()
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this tensor.
    #[track_caller]
    pub fn permute(&self, axes: impl Shape) -> Self {
        let axes: Result<Dims> = axes.list().iter().map(|&axis| existing_axis("permute", axis, self.shape())).collect();
        apply("permute", View::Permute(axes.or_panic()), &[self])
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, a: impl Integer, b: impl Integer) -> Self {
        let (a, b) =
            (axis_index("transpose", a, self.shape()).or_panic(), axis_index("transpose", b, self.shape()).or_panic());
        if a == b {
            return self.clone();
        }
        let mut axes: Dims = (0..self.rank()).collect();
        axes.swap(a, b);
        apply("transpose", View::Permute(axes), &[self])
    }

    /// Swaps the last two axes, which transposes a matrix or each of a batch. With fewer axes it does nothing.
    #[track_caller]
    pub fn t(&self) -> Self {
        if self.rank() < 2 { self.clone() } else { self.transpose(-2, -1) }
    }

    /// Repeats axes of size 1, and adds leading axes, without a copy. A size of -1 keeps that axis as it is.
    #[track_caller]
    pub fn expand(&self, shape: impl Shape) -> Self {
        let mut list = shape.list();
        for (size, &old) in list.iter_mut().rev().zip(self.shape().iter().rev()).filter(|(size, _)| **size == -1) {
            *size = old as i64;
        }
        self.broadcast_to(&sizes("expand", &list).or_panic())
    }

    #[track_caller]
    #[doc(hidden)]
    pub fn broadcast_to(&self, shape: &[usize]) -> Self {
        if shape == self.shape() { self.clone() } else { apply("expand", View::Expand(shape.into()), &[self]) }
    }

    /// `len` entries of `axis`, from `start`. A negative start counts from the end.
    #[track_caller]
    pub fn narrow(&self, axis: impl Integer, start: impl Integer, len: usize) -> Self {
        self.try_narrow(axis, start, len).or_panic()
    }

    /// As [`narrow`](Self::narrow), for a range that comes from outside.
    pub fn try_narrow(&self, axis: impl Integer, start: impl Integer, len: usize) -> Result<Self> {
        let (axis, start) = (existing_axis("narrow", axis, self.shape())?, start.wide());
        let first = if start < 0 { start + self.shape()[axis] as i64 } else { start };
        require!(first >= 0, "narrow", "index {start} is out of range for axis {axis} of shape {:?}", self.shape());
        self.try_slice(axis, first as usize, len, 1).in_op("narrow")
    }

    /// Entry `index` of `axis`, which the result lacks. A negative index counts from the end.
    #[track_caller]
    pub fn select(&self, axis: impl Integer, index: impl Integer) -> Self {
        let axis = existing_axis("select", axis, self.shape()).or_panic();
        let (size, index) = (self.shape()[axis] as i64, index.wide());
        assert!(
            (-size..size).contains(&index),
            "select: index {index} is out of range for axis {axis} of shape {:?}",
            self.shape()
        );
        self.narrow(axis, index, 1).squeeze(axis)
    }

    /// `len` entries of `axis`, from `start` and `step` apart.
    pub(crate) fn try_slice(&self, axis: usize, start: usize, len: usize, step: usize) -> Result<Self> {
        if (start, step) == (0, 1) && self.shape().get(axis) == Some(&len) {
            return Ok(self.clone());
        }
        Ok(try_apply("slice", View::Slice { axis, start, len, step }, &[self])?.swap_remove(0))
    }
}

/// Fills in the -1 of a shape for the elements of a tensor of shape `old`.
pub(super) fn complete(list: &[i64], old: &[usize]) -> Result<Dims> {
    let count: usize = old.iter().product();
    let Some(open) = list.iter().position(|&size| size == -1) else { return sizes("reshape", list) };
    let refuse = |why: &str| Error::invalid("reshape", format_args!("cannot reshape {old:?} to {list:?}: {why}"));
    let mut known = crate::tensor::sealed::List::from_slice(list);
    known[open] = 1;
    let mut shape =
        sizes("reshape", &known).map_err(|_| refuse("only one size may be negative, and none too large"))?;
    let rest = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    if rest == 0 || !count.is_multiple_of(rest) {
        return Err(refuse(&format!("no single size makes {count} elements")));
    }
    shape[open] = count / rest;
    Ok(shape)
}

impl Rules for View {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING)
    }

    /// Each view's reverse.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let (g, shape) = (step.g(), step.input_specs[0].shape());
        smallvec![Some(match self {
            Self::Reshape(_) => g.reshape(shape),
            Self::Expand(_) => g.sum_to(shape),
            Self::Permute(axes) => {
                let mut inverse = axes.clone();
                axes.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
                apply("permute", View::Permute(inverse), &[g])
            }
            &Self::Slice { axis, start, step, .. } => pad_slice_gradient(g, shape, axis, start, step).or_panic(),
        })]
    }
}

/// The gradient of a tensor of `shape`, from that of one slice of it.
pub(crate) fn pad_slice_gradient(
    g: &Tensor,
    shape: &[usize],
    axis: usize,
    start: usize,
    step: usize,
) -> Result<Tensor> {
    let on_axis = |value, other| (0..shape.len()).map(|a| if a == axis { value } else { other }).collect();
    g.try_embed(shape, on_axis(start, 0), on_axis(step, 1), Number::I64(0))
}
