//! Finding, reading and writing elements by index. Indices count from 0 and do not wrap.

use sintered_ir::op::{ArgReduce, Combine, Gather, Scatter, ScatterInputs};
use sintered_ir::{AxisSet, Dims, Spec};
use smallvec::smallvec;

use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, apply, try_apply};
use crate::error::{InOp, OrPanic, require};
use crate::tensor::{axis_index, axis_set};
use crate::{Axes, DType, Device, Integer, Result, Tensor};

mod sealed {
    pub trait Indices {
        /// As a tensor; a list goes to `device`.
        fn tensor(&self, device: crate::Device) -> crate::Result<crate::Tensor>;
    }
}

/// Positions along an axis: an integer [`Tensor`] of rank 0 or 1, or a slice, array or `Vec` of [`Integer`]s.
pub trait Indices: sealed::Indices {}

macro_rules! indices {
    ($([$($generics:tt)*] $indices:ty: |$this:ident, $device:pat_param| $tensor:expr;)*) => {$(
        impl<$($generics)*> Indices for $indices {}
        impl<$($generics)*> sealed::Indices for $indices {
            #[inline]
            fn tensor(&self, $device: Device) -> Result<Tensor> {
                let $this = self;
                $tensor
            }
        }
    )*};
}

indices! {
    [] Tensor: |ids, _| Ok(ids.clone());
    [I: Integer] [I]: |ids, device| Tensor::from_vec(ids.iter().map(|id| id.wide()).collect(), ids.len()).try_to(device);
    [I: Integer, const N: usize] [I; N]: |ids, device| ids[..].tensor(device);
    [I: Integer] Vec<I>: |ids, device| ids[..].tensor(device);
    [T: Indices + ?Sized] &T: |ids, device| (**ids).tensor(device);
}

impl Tensor {
    /// The index, as `i64`, of the largest element along an axis. The first of equal elements wins, and so does NaN.
    ///
    /// Over several axes, the index counts through them in row-major order.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let scores = Tensor::new([[0.1f32, 0.7, 0.2], [0.5, 0.5, 0.0]]);
    /// assert_eq!(scores.argmax(-1).to_vec::<i64>(), [1, 0]);
    /// assert_eq!(scores.argmax(Keep(-1)).shape(), [2, 1]);
    /// ```
    #[track_caller]
    pub fn argmax(&self, axes: impl Axes) -> Self {
        let (list, keep) = axes.axes();
        self.search("argmax", &list, keep, true).or_panic()
    }

    /// As [`argmax`](Self::argmax), for the smallest element.
    #[track_caller]
    pub fn argmin(&self, axes: impl Axes) -> Self {
        let (list, keep) = axes.axes();
        self.search("argmin", &list, keep, false).or_panic()
    }

    /// The entries of `axis` that `ids` lists, in that order. An entry may be listed many times.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let table = Tensor::new([[1i64, 2], [3, 4], [5, 6]]);
    /// assert_eq!(table.index_select(0, &[2, 0]).to_vec::<i64>(), [5, 6, 1, 2]);
    /// ```
    #[track_caller]
    pub fn index_select(&self, axis: impl Integer, ids: &(impl Indices + ?Sized)) -> Self {
        self.try_index_select(axis, ids).or_panic()
    }

    /// As [`index_select`](Self::index_select), for indices that come from outside.
    pub fn try_index_select(&self, axis: impl Integer, ids: &(impl Indices + ?Sized)) -> Result<Self> {
        let axis = axis_index("index_select", axis, self.shape())?;
        ids.tensor(self.device()).and_then(|ids| self.select_entries(axis, &ids)).in_op("index_select")
    }

    /// A copy with entry `j` of `values` added to entry `ids[j]`, along `axis`: the reverse of
    /// [`index_select`](Self::index_select).
    #[track_caller]
    pub fn index_add(&self, axis: impl Integer, ids: &(impl Indices + ?Sized), values: &Self) -> Self {
        self.try_index_add(axis, ids, values).or_panic()
    }

    /// As [`index_add`](Self::index_add), for indices that come from outside.
    pub fn try_index_add(&self, axis: impl Integer, ids: &(impl Indices + ?Sized), values: &Self) -> Result<Self> {
        let axis = axis_index("index_add", axis, self.shape())?;
        let index = ids.tensor(self.device()).and_then(|ids| self.entry_index(axis, &ids)).in_op("index_add")?;
        let (got, want) = (values.shape(), index.shape());
        require!(values.with_an_axis().shape() == want, "index_add", "the values have shape {got:?}, not {want:?}");
        self.scattered("index_add", axis as i64, &index, values, Combine::Add)
    }

    /// For each element of `index`, the element at the same position, except that along `axis` it is at that index.
    ///
    /// For a matrix and axis 1, `out[i][j] = self[i][index[i][j]]`. The index has this tensor's rank, and on the other
    /// axes is no larger. The result has its shape.
    #[track_caller]
    pub fn gather(&self, axis: impl Integer, index: &Self) -> Self {
        self.try_gather(axis, index).or_panic()
    }

    /// As [`gather`](Self::gather), for indices that come from outside.
    pub fn try_gather(&self, axis: impl Integer, index: &Self) -> Result<Self> {
        let axis = axis_index("gather", axis, self.shape())?;
        let (x, wide) = (self.with_an_axis(), as_index("gather", index)?.with_an_axis());
        let x = x.corner("gather", "input", wide.shape(), Some(axis))?;
        try_apply("gather", Gather { axis }, &[&x, &wide])?[0].try_reshape(index.shape())
    }

    /// A copy with each of `values` added where [`gather`](Self::gather) would read it from.
    ///
    /// For a matrix and axis 1, `out[i][index[i][j]] += values[i][j]`. Values beyond the index's shape are not used.
    /// Sums are taken in the order of the index, so they are the same on every run.
    #[track_caller]
    pub fn scatter_add(&self, axis: impl Integer, index: &Self, values: &Self) -> Self {
        self.try_scatter_add(axis, index, values).or_panic()
    }

    /// As [`scatter_add`](Self::scatter_add), for indices that come from outside.
    pub fn try_scatter_add(&self, axis: impl Integer, index: &Self, values: &Self) -> Result<Self> {
        self.scattered("scatter_add", axis.wide(), index, values, Combine::Add)
    }

    /// As [`scatter_add`](Self::scatter_add), but each value replaces what it finds. Among equal indices the last wins,
    /// and it alone gets a gradient.
    #[track_caller]
    pub fn scatter(&self, axis: impl Integer, index: &Self, values: &Self) -> Self {
        self.try_scatter(axis, index, values).or_panic()
    }

    /// As [`scatter`](Self::scatter), for indices that come from outside.
    pub fn try_scatter(&self, axis: impl Integer, index: &Self, values: &Self) -> Result<Self> {
        self.scattered("scatter", axis.wide(), index, values, Combine::Replace)
    }

    pub(super) fn search(&self, op: &str, list: &[i64], keep: bool, largest: bool) -> Result<Self> {
        let (axes, shape) = (axis_set(op, list, self.shape())?, self.shape());
        let others = || (0..self.rank()).filter(|&axis| !axes.contains(axis));
        let rest: Dims = others().map(|axis| shape[axis]).collect();
        let (x, axis) = match axes.iter().collect::<Dims>()[..] {
            [axis] => (self.detach(), axis),
            _ => {
                let moved = self.detach().permute(others().chain(axes.iter()).collect::<Vec<_>>());
                (moved.try_reshape([&rest[..], &[axes.count(shape)]].concat()).in_op(op)?, rest.len())
            }
        };
        let shape = if keep { axes.collapse(shape) } else { rest };
        try_apply(op, ArgReduce { axis, largest }, &[&x])?[0].try_reshape(&shape[..])
    }

    /// As in PyTorch, a tensor of rank 0 is indexed as a vector of one element.
    pub(super) fn with_an_axis(&self) -> Self {
        if self.rank() == 0 { self.unsqueeze(0) } else { self.clone() }
    }

    /// The index that names whole entries of `axis`: `ids`, broadcast along the other axes.
    pub(crate) fn entry_index(&self, axis: usize, ids: &Self) -> Result<Self> {
        require!(ids.rank() <= 1, "index", "the indices must be a vector, not shape {:?}", ids.shape());
        let mut shape = Dims::from_slice(self.with_an_axis().shape());
        shape[axis] = ids.numel();
        let column = as_index("index", ids)?.try_reshape(&only_axis(axis, &shape)[..])?;
        column.spec().expand(&shape).in_op("index")?;
        Ok(column.broadcast_to(&shape))
    }

    /// The first entry alone of each axis along which the tensor is broadcast, among those that `may_cut` picks.
    pub(super) fn without_repeats(&self, may_cut: impl Fn(usize) -> bool) -> Result<Self> {
        let is_broadcast = |axis: usize| self.numel() > 0 && self.spec().strides()[axis] == 0;
        let mut cut =
            (0..self.rank()).filter(|&axis| is_broadcast(axis) && may_cut(axis) && !crate::trace::is_verbatim());
        cut.try_fold(self.clone(), |x, axis| x.try_slice(axis, 0, 1, 1))
    }

    /// Fails as [`index_select`](Self::index_select) would, unless each of these integers is in `0..limit`.
    #[doc(hidden)]
    pub fn check_ids(&self, op: &str, limit: usize) -> Result<()> {
        let zeros = Self::zero(&Spec::contiguous(DType::Bool, &[limit]).in_op(op)?, self.device());
        try_apply(op, Gather { axis: 0 }, &[&zeros, &as_index(op, self)?.flatten()]).map(drop)
    }

    /// These integers as `i64`, after [`check_ids`](Self::check_ids). An exported graph keeps only what its results
    /// depend on, so there they are looked up in a list of all the ids.
    pub(super) fn checked_ids(&self, op: &str, limit: usize) -> Result<Self> {
        if crate::trace::is_verbatim() {
            let all = Self::arange(limit).try_to(self.device())?;
            return all.try_index_select(0, &self.flatten())?.try_reshape(self.shape());
        }
        self.check_ids(op, limit).map(|()| self.cast(DType::I64))
    }

    fn select_entries(&self, axis: usize, ids: &Self) -> Result<Self> {
        let index = self.entry_index(axis, ids)?;
        let entries = try_apply("index_select", Gather { axis }, &[&self.with_an_axis(), &index])?.swap_remove(0);
        if self.rank() == 0 { entries.try_reshape(()) } else { Ok(entries) }
    }

    /// The part that an index of shape `index` covers, from the start of every axis but `whole`.
    pub(super) fn corner(&self, op: &str, role: &str, index: &[usize], whole: Option<usize>) -> Result<Self> {
        let cut = || (0..index.len()).filter(|&axis| Some(axis) != whole);
        let fits = self.rank() == index.len() && cut().all(|axis| index[axis] <= self.shape()[axis]);
        let hint = if index.len() == self.rank() { "" } else { "; it needs as many axes" };
        require!(fits, op, "an index of shape {index:?} does not fit the {role} of shape {:?}{hint}", self.shape());
        cut().try_fold(self.clone(), |x, axis| x.try_slice(axis, 0, index[axis], 1))
    }

    pub(super) fn scattered(&self, op: &str, axis: i64, index: &Self, values: &Self, combine: Combine) -> Result<Self> {
        let axis = axis_index(op, axis, self.shape())?;
        let (x, index) = (self.with_an_axis(), as_index(op, index)?.with_an_axis());
        let values = values.with_an_axis().corner(op, "values", index.shape(), None)?;
        let corner = x.corner(op, "input", index.shape(), Some(axis))?;
        require!(x.shape()[axis] > 0 || index.numel() == 0, op, "axis {axis} of shape {:?} is empty", x.shape());
        let mut y = try_apply(op, Scatter { axis, combine }, &[&corner, &index, &values])?.swap_remove(0);
        // Puts back what lies beyond the index, one axis at a time.
        for (axis, (&have, &want)) in corner.shape().iter().zip(x.shape()).enumerate().filter(|(_, (a, b))| a != b) {
            let rest = x.corner(op, "input", y.shape(), Some(axis))?.try_slice(axis, have, want - have, 1)?;
            y = Self::try_cat(&[y, rest], axis).in_op(op)?;
        }
        y.try_reshape(self.shape())
    }
}

/// `shape` with size 1 on every other axis.
fn only_axis(axis: usize, shape: &[usize]) -> Dims {
    (0..shape.len()).filter(|&other| other != axis).collect::<AxisSet>().collapse(shape)
}

fn as_index(op: &str, index: &Tensor) -> Result<Tensor> {
    require!(index.dtype().is_integer(), op, "indices must be integers, not {}", index.dtype());
    if index.dtype() == DType::I64 {
        return Ok(index.clone());
    }
    Ok(index.without_repeats(|_| true)?.cast(DType::I64).broadcast_to(index.shape()))
}

impl Rules for ArgReduce {}

impl Rules for Gather {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING.input(1))
    }

    /// Each element gets the sum of the gradients of its copies.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let zeros = Tensor::zero(&step.input_specs[0], step.g().device());
        let scatter = Scatter { axis: self.axis, combine: Combine::Add };
        smallvec![Some(apply("backward", scatter, &[&zeros, step.input(1), step.g()])), None]
    }
}

impl Rules for Scatter {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        match self.combine {
            Combine::Add => Some(Saves::NOTHING.input_if(wanted[2], 1)),
            Combine::Replace => Some(Saves::NOTHING.input(1)),
            Combine::Multiply => Some(Saves::inputs(ScatterInputs { x: true, index: true, values: true })),
            // `scatter_reduce` gives these a derivative, which depends on whether the old element takes part.
            Combine::Max | Combine::Min => None,
        }
    }

    /// A value gets the gradient of the element that it went to. What was replaced gets none.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let (g, axis, specs) = (step.g(), self.axis, step.input_specs);
        let gather = |x: &Tensor| apply("backward", Gather { axis }, &[x, step.input(1)]);
        if self.combine == Combine::Add {
            return smallvec![step.wanted[0].then(|| g.clone()), None, step.wanted[2].then(|| gather(g))];
        }
        if self.combine == Combine::Multiply {
            return super::scatter::product_gradients(axis, &step);
        }
        let replace = |x: &Tensor, values: &Tensor| apply("backward", self.clone(), &[x, step.input(1), values]);
        let survivors = || {
            let shape = specs[1].shape();
            let turn = Tensor::arange(shape[axis]).to(g.device()).reshape(&only_axis(axis, shape)[..]);
            let last = replace(&turn.new_zeros(g.shape()), &turn.broadcast_to(shape));
            gather(&last).eq(&turn).where_cond(gather(g), 0)
        };
        let untouched = || replace(g, &Tensor::zero(&specs[2], g.device()));
        smallvec![step.wanted[0].then(untouched), None, step.wanted[2].then(survivors)]
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        Ok(smallvec![super::scatter::by_sorting(self, ScatterInputs::of(inputs.iter().copied()))?])
    }
}
