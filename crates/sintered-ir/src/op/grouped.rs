//! Products of rows that come in groups of varying sizes, each group with a matrix of its own.
//!
//! The sizes are values and not shapes, so one plan serves every routing of a mixture of experts.

use super::operands::operands;
use super::{Precision, Primitive, common_float};
use crate::{DType, Invalid, Spec, ensure};

operands! {
    /// The inputs of a [`GroupedMatmul`] or a [`GroupedMatmulGrad`]. The factors may have any strides.
    pub struct GroupedInputs {
        /// The rows of all the groups, one group after another: `[rows, k]`.
        first,
        /// The second factor.
        second,
        /// The rows in each group, as a contiguous `i64` vector. The op fails if one is negative, or if their sum is not
        /// the number of rows.
        sizes,
    }
}

/// Multiplies each group of the rows `[rows, k]` by its matrix of `[groups, k, n]`, which gives `[rows, n]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GroupedMatmul {
    /// The number formats.
    pub precision: Precision,
}

impl Primitive for GroupedMatmul {
    fn name(&self) -> &'static str {
        "grouped_matmul"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let GroupedInputs { first, second, sizes } = GroupedInputs::checked(inputs)?;
        common_float([first, second])?;
        let shapes = format_args!("cannot multiply {:?} by {:?}", first.shape(), second.shape());
        let (&[rows, k], &[groups, inner, n]) = (first.shape(), second.shape()) else {
            return Err(Invalid(format!("{shapes}: they must be [rows, k] and [groups, k, n]")));
        };
        let hint = if k == n { "; did you mean `matrices.t()`?" } else { "" };
        ensure!(k == inner, "{shapes}: inner sizes {k} and {inner} differ{hint}");
        let counted = count_groups(sizes)?;
        ensure!(counted == groups, "there are {groups} matrices, but {counted} group sizes");
        Ok(vec![Spec::contiguous(self.precision.output, &[rows, n])?])
    }

    fn can_fail(&self) -> bool {
        true
    }

    fn flops(&self, inputs: &[Spec], _: &[Spec]) -> f64 {
        flops(inputs)
    }
}

/// `firstᵀ·second` within each group of the rows of `[rows, k]` and `[rows, n]`, which gives `[groups, k, n]`. It is the
/// gradient of a [`GroupedMatmul`]'s matrices.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GroupedMatmulGrad {
    /// The number formats.
    pub precision: Precision,
}

impl Primitive for GroupedMatmulGrad {
    fn name(&self) -> &'static str {
        "grouped_matmul_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let GroupedInputs { first, second, sizes } = GroupedInputs::checked(inputs)?;
        common_float([first, second])?;
        match (first.shape(), second.shape()) {
            (&[rows, k], &[same_rows, n]) if rows == same_rows => {
                Ok(vec![Spec::contiguous(self.precision.output, &[count_groups(sizes)?, k, n])?])
            }
            _ => Err(Invalid(format!("{first} and {second} are not matrices with the same number of rows"))),
        }
    }

    fn can_fail(&self) -> bool {
        true
    }

    fn flops(&self, inputs: &[Spec], _: &[Spec]) -> f64 {
        flops(inputs)
    }
}

fn count_groups(sizes: &Spec) -> Result<usize, Invalid> {
    ensure!(sizes.rank() == 1, "the group sizes must be a vector, not shape {:?}", sizes.shape());
    ensure!(sizes.dtype == DType::I64 && sizes.is_contiguous(), "the group sizes {sizes} are not contiguous i64");
    ensure!(sizes.numel() > 0, "there must be at least one group");
    Ok(sizes.numel())
}

fn flops(inputs: &[Spec]) -> f64 {
    let GroupedInputs { first, second, .. } = GroupedInputs::of(inputs);
    2.0 * first.numel() as f64 * second.shape()[second.rank() - 1] as f64
}
