//! Copies that move, repeat or blank out elements by their position.

use sintered_ir::Dims;
use sintered_ir::op::{ResampledAxis, Sampling, Triangle};
use smallvec::smallvec;

use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, apply, try_apply};
use crate::error::{InOp, OrPanic, require};
use crate::tensor::{axis_set, existing_axis};
use crate::{DType, Integer, Result, Shape, Tensor};

impl Tensor {
    /// Reverses the order of these axes' entries.
    #[track_caller]
    pub fn flip(&self, axes: impl Shape) -> Self {
        let axes = axis_set("flip", &axes.list(), self.shape()).or_panic();
        let changes = |&axis: &usize| self.shape()[axis] > 0;
        let flipped = axes.iter().filter(changes).map(|axis| self.permuted_axis(axis, Sampling::Flip));
        self.try_resample("flip", flipped.collect()).or_panic()
    }

    /// Moves the entries of each of `axes` on by its shift; those that leave one end come in at the other. With no
    /// axes, `()`, one shift moves all elements in row-major order.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::arange(4).roll(1, 0).to_vec::<i64>(), [3, 0, 1, 2]);
    /// ```
    #[track_caller]
    pub fn roll(&self, shifts: impl Shape, axes: impl Shape) -> Self {
        let (shifts, axes) = (shifts.list(), axes.list());
        if let ([shift], []) = (&shifts[..], &axes[..]) {
            return self.flatten().roll(*shift, 0).reshape(self.shape());
        }
        assert!(!shifts.is_empty(), "roll: needs at least one shift");
        assert!(shifts.len() == axes.len(), "roll: the shifts {shifts:?} do not pair up with the axes {axes:?}");
        let mut moves = vec![0; self.rank()];
        for (&shift, &axis) in shifts.iter().zip(&axes) {
            let axis = existing_axis("roll", axis, self.shape()).or_panic();
            let len = self.shape()[axis].max(1);
            moves[axis] = (moves[axis] + shift.rem_euclid(len as i64) as usize) % len;
        }
        let moved = (0..self.rank()).filter(|&axis| moves[axis] > 0);
        self.try_resample("roll", moved.map(|axis| self.permuted_axis(axis, Sampling::Roll(moves[axis]))).collect())
            .or_panic()
    }

    /// Repeats each entry of `axis` this many times in a row. [`repeat_each`](Self::repeat_each) takes a count for
    /// each.
    #[track_caller]
    pub fn repeat_interleave(&self, count: usize, axis: impl Integer) -> Self {
        let axis = existing_axis("repeat_interleave", axis, self.shape()).or_panic();
        let column = self.unsqueeze(axis + 1);
        let mut shape = Dims::from_slice(column.shape());
        shape[axis + 1] = count;
        column.spec().expand(&shape).in_op("repeat_interleave").or_panic();
        column.broadcast_to(&shape).flatten_axes(axis, axis + 1)
    }

    /// Zeroes what lies above a diagonal of the last two axes. 0 is the main one, and 1 the one above it.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::full([2, 2], true).tril(0).to_vec::<bool>(), [true, false, true, true]);
    /// ```
    #[track_caller]
    pub fn tril(&self, diagonal: impl Integer) -> Self {
        self.triangle("tril", diagonal.wide(), true).or_panic()
    }

    /// As [`tril`](Self::tril), but zeroes what lies below the diagonal.
    #[track_caller]
    pub fn triu(&self, diagonal: impl Integer) -> Self {
        self.triangle("triu", diagonal.wide(), false).or_panic()
    }

    /// The main diagonal of the last two axes, as one axis.
    #[track_caller]
    pub fn diagonal(&self) -> Self {
        assert!(self.rank() >= 2, "diagonal: needs a matrix or a batch of them, not shape {:?}", self.shape());
        let (rows, columns) = (self.size(-2), self.size(-1));
        // A matrix and its transpose have one diagonal, and the one that is stored by rows needs no copy.
        let is_by_columns = self.preferred_order().ends_with(&[self.rank() - 1, self.rank() - 2]);
        let (matrices, step) = if is_by_columns { (self.t(), rows + 1) } else { (self.clone(), columns + 1) };
        matrices.flatten_from(-2).try_slice(self.rank() - 2, 0, rows.min(columns), step).or_panic()
    }

    /// Turns each class into a new last axis of `i64` zeros, with 1 at that class.
    ///
    /// With -1 `classes` there is one more than the largest; that reads the tensor, so it cannot be compiled.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([2i64, 0]).one_hot(3).to_vec::<i64>(), [0, 0, 1, 1, 0, 0]);
    /// ```
    #[track_caller]
    pub fn one_hot(&self, classes: impl Integer) -> Self {
        self.try_one_hot(classes).or_panic()
    }

    /// As [`one_hot`](Self::one_hot), for classes that come from outside.
    pub fn try_one_hot(&self, classes: impl Integer) -> Result<Self> {
        const OP: &str = "one_hot";
        require!(self.dtype().is_integer(), OP, "classes must be integers, not {}", self.dtype());
        let mut classes = classes.wide();
        if classes == -1 && self.numel() > 0 {
            classes = self.max().try_item().in_op(OP)? as i64;
            classes = classes.saturating_add(1).max(1);
        }
        require!(classes > 0, OP, "needs at least one class, not {classes}");
        let (index, shape) = (self.cast(DType::I64).unsqueeze(-1), [self.shape(), &[classes as usize]].concat());
        index.spec().expand(&shape).in_op(OP)?;
        let [zeros, ones] = [(0, &shape[..]), (1, index.shape())].map(|(x, to)| index.new_full((), x).broadcast_to(to));
        zeros.try_scatter(-1, &index, &ones).in_op(OP)
    }

    /// An axis that keeps its size.
    fn permuted_axis(&self, axis: usize, sampling: Sampling) -> ResampledAxis {
        ResampledAxis { axis, old: self.shape()[axis], new: self.shape()[axis], sampling }
    }

    fn triangle(&self, op: &str, diagonal: i64, lower: bool) -> Result<Self> {
        require!(self.rank() >= 2, op, "needs a matrix or a batch of them, not shape {:?}", self.shape());
        let triangle = Triangle { diagonal, lower };
        if crate::trace::is_verbatim() || self.dtype() == DType::Bool && crate::trace::is_open() {
            // A mask is better fused with what it masks.
            return Ok(triangle.decompose(&[self])?.swap_remove(0));
        }
        Ok(try_apply(op, triangle, &[self])?.swap_remove(0))
    }
}

impl Rules for Triangle {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING)
    }

    /// The same triangle of `g`.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        smallvec![Some(apply("backward", self.clone(), &[step.g()]))]
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let x = inputs[0];
        let [rows, columns] = [-2, -1].map(|axis| Tensor::arange(x.size(axis)).to(x.device()));
        let diagonals = columns.try_sub(rows.unsqueeze(1))?;
        let is_kept = if self.lower { diagonals.le(self.diagonal) } else { diagonals.ge(self.diagonal) };
        Ok(smallvec![is_kept.where_cond(x, false)])
    }
}
