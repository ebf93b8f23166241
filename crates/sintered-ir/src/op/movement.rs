//! Ops that rearrange elements by position: views, concatenation, padding and triangles.

use super::{Cut, Primitive, check_axis, common_dtype, exactly};
use crate::{Dims, Invalid, Layout, Number, Spec, ensure};

/// Another layout over the same memory. No back end ever runs one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum View {
    /// See [`Layout::reshape`]; the strides must be able to express it.
    Reshape(Dims),
    /// See [`Layout::permute`].
    Permute(Dims),
    /// See [`Layout::expand`].
    Expand(Dims),
    /// See [`Layout::slice`].
    Slice {
        /// The axis that is cut.
        axis: usize,
        /// The first index kept.
        start: usize,
        /// How many are kept.
        len: usize,
        /// The distance between them.
        step: usize,
    },
}

impl View {
    /// The new layout, and how many elements after the old first element it starts.
    pub fn of(&self, layout: &Layout) -> Result<(Layout, usize), Invalid> {
        match self {
            Self::Reshape(shape) => match layout.reshape(shape)? {
                Some(layout) => Ok((layout, 0)),
                None => Err(Invalid(format!("{layout:?} cannot be viewed as {shape:?} without a copy"))),
            },
            Self::Permute(axes) => Ok((layout.permute(axes)?, 0)),
            Self::Expand(shape) => Ok((layout.expand(shape)?, 0)),
            &Self::Slice { axis, start, len, step } => layout.slice(axis, start, len, step),
        }
    }
}

impl Primitive for View {
    fn name(&self) -> &'static str {
        match self {
            Self::Reshape(_) => "reshape",
            Self::Permute(_) => "permute",
            Self::Expand(_) => "expand",
            Self::Slice { .. } => "slice",
        }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [x] = exactly(inputs)?;
        Ok(vec![Spec::new(x.dtype, self.of(x)?.0)])
    }
}

/// Joins its inputs along an axis, in the memory order of the largest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Concat {
    /// The one axis on which the inputs may differ.
    pub axis: usize,
}

impl Primitive for Concat {
    fn name(&self) -> &'static str {
        "concat"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let dtype = common_dtype(inputs)?;
        let (first, axis) = (&inputs[0], self.axis);
        check_axis(axis, first)?;
        let mut shape = Dims::from_slice(first.shape());
        for (index, part) in inputs.iter().enumerate().skip(1) {
            let agrees = |other: usize| other == axis || part.shape()[other] == shape[other];
            ensure!(
                part.rank() == first.rank() && (0..first.rank()).all(agrees),
                "tensor {index} has shape {:?} and tensor 0 has {:?}, but they may differ only on axis {axis}",
                part.shape(),
                first.shape()
            );
            shape[axis] = shape[axis].saturating_add(part.shape()[axis]);
        }
        let largest = inputs.iter().rev().max_by_key(|part| part.numel()).unwrap_or(first);
        Ok(vec![Spec::new(dtype, Layout::ordered(&shape, &largest.order())?)])
    }

    fn cuts(&self, inputs: &[Spec]) -> Vec<Cut> {
        if self.axis == 0 { Vec::new() } else { Cut::rows(inputs.len(), 1) }
    }
}

/// Places its input in a larger tensor that is otherwise constant: the reverse of slicing every axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pad {
    /// The shape of the result.
    pub shape: Dims,
    /// On each axis, where the first element goes.
    pub starts: Dims,
    /// On each axis, the distance between neighbouring elements.
    pub steps: Dims,
    /// What the rest is filled with.
    pub value: Number,
}

impl Pad {
    /// The part of `output` that an input of `shape` goes to, and its offset.
    pub fn interior(&self, output: &Layout, shape: &[usize]) -> Result<(Layout, usize), Invalid> {
        let (layout, offset) = (0..shape.len()).try_fold((output.clone(), 0), |(layout, offset), axis| {
            let (layout, more) = layout.slice(axis, self.starts[axis], shape[axis], self.steps[axis])?;
            Ok::<_, Invalid>((layout, offset + more))
        })?;
        let offset = if layout.numel() == 0 { 0 } else { offset };
        Ok((layout, offset))
    }
}

impl Primitive for Pad {
    fn name(&self) -> &'static str {
        "pad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [x] = exactly(inputs)?;
        let ranks = [self.shape.len(), self.starts.len(), self.steps.len()];
        ensure!(ranks == [x.rank(); 3], "{self:?} does not fit shape {:?}", x.shape());
        let layout = Layout::ordered(&self.shape, &x.order())?;
        self.interior(&layout, x.shape())?;
        Ok(vec![Spec::new(x.dtype, layout)])
    }
}

/// Keeps the elements on one side of a diagonal of the last two axes, and on it. The others become zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Triangle {
    /// The column minus the row, along that diagonal.
    pub diagonal: i64,
    /// Whether what lies below it is kept.
    pub lower: bool,
}

impl Primitive for Triangle {
    fn name(&self) -> &'static str {
        if self.lower { "tril" } else { "triu" }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [x] = exactly(inputs)?;
        ensure!(x.rank() >= 2, "needs a matrix or a batch of them, not shape {:?}", x.shape());
        Ok(vec![Spec::new(x.dtype, x.packed())])
    }
}
