//! Ops that find, read or write elements by index. Indices are `i64` and count from 0; they do not wrap.

use super::operands::operands;
use super::{Primitive, check_axis, common_dtype, exactly};
use crate::expr::Expr;
use crate::{AxisSet, DType, Invalid, Layout, Spec, ensure};

/// The index of the first largest or smallest element along an axis, which stays with size 1. NaN wins.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ArgReduce {
    /// The axis searched.
    pub axis: usize,
    /// Whether the largest is sought.
    pub largest: bool,
}

impl Primitive for ArgReduce {
    fn name(&self) -> &'static str {
        if self.largest { "argmax" } else { "argmin" }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [x] = exactly(inputs)?;
        check_axis(self.axis, x)?;
        ensure!(
            x.shape()[self.axis] > 0,
            "axis {} of shape {:?} holds no elements to choose from",
            self.axis,
            x.shape()
        );
        Ok(vec![Spec::contiguous(DType::I64, &AxisSet::from_iter([self.axis]).collapse(x.shape()))?])
    }
}

/// `out[.., j, ..] = x[.., index[.., j, ..], ..]`, for [`GatherInputs`].
///
/// An index that is broadcast along the other axes selects whole slices, as an embedding does. The result then keeps the
/// memory order of `x`, so that the channels of a pixel move as one. Otherwise it takes that of the index.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gather {
    /// The axis indexed.
    pub axis: usize,
}

operands! {
    /// The inputs of a [`Gather`], whose shapes differ only on its axis.
    pub struct GatherInputs {
        /// What is read.
        x,
        /// Where it is read, in the shape of the result.
        index,
    }
}

impl Primitive for Gather {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let GatherInputs { x, index } = GatherInputs::checked(inputs)?;
        check_index(x, index, self.axis)?;
        let is_broadcast = index.axes().any(|(size, stride)| size > 1 && stride == 0);
        let order = if is_broadcast { x.order() } else { index.order() };
        Ok(vec![Spec::new(x.dtype, Layout::ordered(index.shape(), &order)?)])
    }

    fn can_fail(&self) -> bool {
        true
    }
}

/// What a [`Scatter`] does with the element that it finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    /// Adds to it.
    Add,
    /// Replaces it. Among equal indices, the last wins.
    Replace,
    /// Multiplies it.
    Multiply,
    /// Keeps the larger. NaN wins.
    Max,
    /// Keeps the smaller. NaN wins.
    Min,
}

impl Combine {
    /// Whether every back end has a kernel for it. The others have a decomposition.
    pub fn is_light(self) -> bool {
        matches!(self, Self::Add | Self::Replace)
    }
}

/// A copy of `x` with `values[.., j, ..]` combined into `[.., index[.., j, ..], ..]`, for [`ScatterInputs`].
///
/// In place, it touches only those elements, and none if an index is out of range.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    /// The axis indexed.
    pub axis: usize,
    /// How values are combined, in the order of `j`.
    pub combine: Combine,
}

operands! {
    /// The inputs of a [`Scatter`].
    pub struct ScatterInputs {
        /// What the result starts as. The output may overwrite it.
        x,
        /// Where each value goes. Its shape differs from that of `x` only on the op's axis.
        index,
        /// In the shape of the index.
        values,
    }
}

impl Primitive for Scatter {
    fn name(&self) -> &'static str {
        "scatter"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let ScatterInputs { x, index, values } = ScatterInputs::checked(inputs)?;
        check_index(x, index, self.axis)?;
        ensure!(
            index.shape() == values.shape(),
            "the index has shape {:?}, but the values have {:?}",
            index.shape(),
            values.shape()
        );
        Ok(vec![Spec::new(common_dtype([x, values])?, x.packed())])
    }

    fn may_overwrite(&self, input: usize, _output: usize) -> bool {
        input == ScatterInputs::positions().x
    }

    fn can_fail(&self) -> bool {
        true
    }
}

/// The distinct values of a contiguous vector of ids, in results whose shapes are fixed: [`DistinctIdsOutputs`]. An id
/// outside `0..limit` stands for none.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DistinctIds {
    /// How many ids there could be.
    pub limit: usize,
}

operands! {
    /// The outputs of a [`DistinctIds`].
    pub struct DistinctIdsOutputs {
        /// The distinct ids in rising order, padded with `-1` to the largest number that there could be.
        distinct,
        /// For each of the given ids, its index among those, or `-1`.
        slots,
    }
}

impl Primitive for DistinctIds {
    fn name(&self) -> &'static str {
        "distinct_ids"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [ids] = exactly(inputs)?;
        ensure!(*ids == Spec::contiguous(DType::I64, &[ids.numel()])?, "expected a contiguous i64 vector, not {ids}");
        Ok(vec![Spec::contiguous(DType::I64, &[ids.numel().min(self.limit)])?, ids.clone()])
    }
}

/// Copies of some tables of one shape, in each of which the rows that a list of ids names are replaced by an expression
/// of those rows. In place, it touches no others.
///
/// The inputs are the tables, the expression's other inputs, which broadcast to `[ids, columns]`, and the ids, as a
/// contiguous vector. The list ends before the first id that is out of range or not above the one before, so the op cannot
/// fail, and [`DistinctIds`] gives such a list.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct UpdateRows {
    /// It has one output for each table.
    pub expr: Expr,
}

impl UpdateRows {
    /// The tables, the other inputs of the expression, and the ids.
    pub fn inputs<'a, T>(&self, items: &'a [T]) -> (&'a [T], &'a [T], &'a T) {
        let (tables, ids) = (self.expr.outputs().len(), self.expr.inputs().len());
        (&items[..tables], &items[tables..ids], &items[ids])
    }
}

impl Primitive for UpdateRows {
    fn name(&self) -> &'static str {
        "update_rows"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let (terms, results) = (self.expr.inputs(), self.expr.outputs());
        let counts_fit = inputs.len() == terms.len() + 1 && (1..=terms.len()).contains(&results.len());
        ensure!(counts_fit && !self.expr.can_fail(), "{:?} cannot update rows from {inputs:?}", self.expr);
        ensure!(inputs.iter().zip(terms).all(|(input, &dtype)| input.dtype == dtype), "expected dtypes {terms:?}");
        let (tables, others, ids) = self.inputs(inputs);
        ensure!(*ids == Spec::contiguous(DType::I64, &[ids.numel()])?, "expected a contiguous i64 vector, not {ids}");
        let fits = |(table, &(_, dtype)): (&Spec, _)| {
            table.rank() == 2 && table.shape() == tables[0].shape() && table.dtype == dtype
        };
        ensure!(
            tables.iter().zip(results).all(fits),
            "{tables:?} are not matrices of one shape, with the dtypes of their results"
        );
        for other in others {
            other.expand(&[ids.numel(), tables[0].shape()[1]])?;
        }
        Ok(tables.iter().map(|table| Spec::new(table.dtype, table.packed())).collect())
    }

    fn may_overwrite(&self, input: usize, output: usize) -> bool {
        input == output
    }
}

fn check_index(x: &Spec, index: &Spec, axis: usize) -> Result<(), Invalid> {
    check_axis(axis, x)?;
    ensure!(index.dtype == DType::I64, "indices must be integers, not {}", index.dtype);
    let same_size = |other: usize| other == axis || x.shape()[other] == index.shape()[other];
    ensure!(
        x.rank() == index.rank() && (0..x.rank()).all(same_size),
        "an index of shape {:?} does not fit shape {:?} outside axis {axis}",
        index.shape(),
        x.shape()
    );
    Ok(())
}
