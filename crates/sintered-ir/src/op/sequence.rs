//! Ops that go through elements in order: running sums, sorting, and finding the first value that breaks a rule.

use super::operands::operands;
use super::{Primitive, check_axis, exactly};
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
        let [x] = exactly(inputs)?;
        check_axis(self.axis, x)?;
        ensure!(x.is_contiguous() && (x.dtype.is_float() || x.dtype == DType::I64), "cannot scan {x}");
        Ok(vec![x.clone()])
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
        ensure!(x.rank() == 2 && x.is_contiguous(), "expected a contiguous matrix, not {x}");
        ensure!(self.keep <= x.shape()[1], "cannot take {} of {} elements", self.keep, x.shape()[1]);
        Ok(vec![Spec::contiguous(DType::I64, &[x.shape()[0], self.keep])?])
    }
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
