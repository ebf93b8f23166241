//! Ops that go through elements in order: scans, sorting, searching, and finding the first value that breaks a rule.

use super::operands::operands;
use super::{Primitive, check_axis, common_dtype, common_float, exactly};
use crate::{DType, Invalid, Spec, ensure};

/// The running sum along an axis of a contiguous tensor of floats or `i64`. Its error does not grow with the length.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    /// The axis summed along.
    pub axis: usize,
    /// Whether the sum starts at the end.
    pub reverse: bool,
}

impl Primitive for Scan {
    fn name(&self) -> &'static str {
        "cumsum"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        scanned(self.axis, inputs)
    }
}

fn scanned(axis: usize, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
    let [x] = exactly(inputs)?;
    check_axis(axis, x)?;
    ensure!(x.is_contiguous() && (x.dtype.is_float() || x.dtype == DType::I64), "cannot scan {x}");
    Ok(vec![x.clone()])
}

/// The running product along an axis of a contiguous tensor of floats or `i64`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ProductScan {
    /// The axis multiplied along.
    pub axis: usize,
}

impl Primitive for ProductScan {
    fn name(&self) -> &'static str {
        "cumprod"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        scanned(self.axis, inputs)
    }
}

/// The gradient of a [`ProductScan`]'s input, for [`ProductScanGradInputs`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ProductScanGrad {
    /// The axis multiplied along.
    pub axis: usize,
}

operands! {
    /// The inputs of a [`ProductScanGrad`], which are contiguous and have one shape.
    pub struct ProductScanGradInputs {
        /// The gradient of the running products.
        gradient,
        /// The forward input.
        x,
        /// The running products.
        y,
    }
}

impl Primitive for ProductScanGrad {
    fn name(&self) -> &'static str {
        "cumprod_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let ProductScanGradInputs { gradient, x, y } = ProductScanGradInputs::checked(inputs)?;
        common_float(inputs)?;
        ensure!(gradient == x && y == x, "{gradient} and {y} must both be {x}");
        scanned(self.axis, &inputs[..1])
    }
}

/// The indices of the first elements of each row of a contiguous matrix, in sorted order.
///
/// Equal elements keep their order, and NaN is the largest value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ArgSort {
    /// Whether the largest comes first.
    pub descending: bool,
    /// How many indices each row of the result has.
    pub keep: usize,
}

impl Primitive for ArgSort {
    fn name(&self) -> &'static str {
        "argsort"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [x] = exactly(inputs)?;
        check_rows(x)?;
        ensure!(self.keep <= x.shape()[1], "cannot take {} of {} elements", self.keep, x.shape()[1]);
        Ok(vec![Spec::contiguous(DType::I64, &[x.shape()[0], self.keep])?])
    }
}

fn check_rows(x: &Spec) -> Result<(), Invalid> {
    ensure!(x.rank() == 2 && x.is_contiguous(), "expected a contiguous matrix, not {x}");
    Ok(())
}

/// Some neighbouring columns of a rising [`ArgSort`], as a median or a quantile needs. In a row with a NaN, each is the
/// index of the last NaN.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OrderStatistics {
    /// The first rank, from 0.
    pub first: usize,
    /// How many ranks there are.
    pub count: usize,
}

impl Primitive for OrderStatistics {
    fn name(&self) -> &'static str {
        "order_statistics"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [x] = exactly(inputs)?;
        check_rows(x)?;
        ensure!(self.first.saturating_add(self.count) <= x.shape()[1], "the rows of {x} do not have {self:?}");
        Ok(vec![Spec::contiguous(DType::I64, &[x.shape()[0], self.count])?])
    }
}

/// For each value, the first index at which it could go into its sorted row, for [`SearchSortedInputs`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SearchSorted {
    /// Whether it is the last such index instead.
    pub right: bool,
}

operands! {
    /// The inputs of a [`SearchSorted`]: contiguous matrices with one dtype and as many rows.
    pub struct SearchSortedInputs {
        /// Rows in rising order.
        sorted,
        /// What is sought in each row.
        values,
    }
}

impl Primitive for SearchSorted {
    fn name(&self) -> &'static str {
        "searchsorted"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let SearchSortedInputs { sorted, values } = SearchSortedInputs::checked(inputs)?;
        inputs.iter().try_for_each(check_rows)?;
        common_dtype(inputs)?;
        ensure!(sorted.shape()[0] == values.shape()[0], "cannot look up {values} in {sorted}");
        Ok(vec![Spec::contiguous(DType::I64, values.shape())?])
    }
}

/// The positions of the first true elements of a contiguous mask that has at least one axis, as `[size, rank]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Nonzero {
    /// The rows of the result.
    pub size: usize,
    /// What the rows hold that are left over.
    pub fill: i64,
}

impl Primitive for Nonzero {
    fn name(&self) -> &'static str {
        "nonzero"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [mask] = exactly(inputs)?;
        ensure!(mask.dtype == DType::Bool && mask.is_contiguous() && mask.rank() > 0, "{mask} is no contiguous mask");
        Ok(vec![Spec::contiguous(DType::I64, &[self.size, mask.rank()])?])
    }
}

/// How many of the bytes of a mask, which are 0 or 1, are 1.
pub fn count_true(mask: &[u8]) -> usize {
    // A sum of so few fits in a byte, so vectors of bytes can take it.
    mask.chunks(128).map(|bytes| usize::from(bytes.iter().fold(0u8, |sum, &byte| sum.wrapping_add(byte)))).sum()
}

/// Fails unless a rule holds for every element, for [`CheckInputs`]. The error shows the first element that breaks it.
/// The result is a single `true`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    /// What must hold, such as "a variance must not be negative".
    pub rule: &'static str,
}

operands! {
    /// The inputs of a [`Check`], which have one shape.
    pub struct CheckInputs {
        /// Whether the rule holds for each element, contiguous.
        holds,
        /// The elements.
        x,
    }
}

impl Primitive for Check {
    fn name(&self) -> &'static str {
        "check"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let CheckInputs { holds, x } = CheckInputs::checked(inputs)?;
        ensure!(*holds == Spec::contiguous(DType::Bool, x.shape())?, "{holds} is not a verdict on each of {x}");
        Ok(vec![Spec::contiguous(DType::Bool, &[])?])
    }

    fn can_fail(&self) -> bool {
        true
    }
}
