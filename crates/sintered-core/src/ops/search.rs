//! Binary search in sorted rows.

use sintered_ir::op::{SearchSorted, SearchSortedInputs};
use smallvec::smallvec;

use crate::autograd::Rules;
use crate::dispatch::{Outputs, try_apply_named};
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::{Result, Tensor};

impl Tensor {
    /// For each of `values`, the first index at which it could go into the last axis and keep that in rising order.
    ///
    /// This tensor is a sorted vector, or a batch of them with the leading axes of `values`.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let (edges, values) = (Tensor::new([1i64, 3, 5]), Tensor::new([0i64, 3, 9]));
    /// assert_eq!(edges.searchsorted(&values).to_vec::<i64>(), [0, 1, 3]);
    /// assert_eq!(edges.searchsorted_right(&values).to_vec::<i64>(), [0, 2, 3]);
    /// ```
    #[track_caller]
    pub fn searchsorted(&self, values: &Self) -> Self {
        self.search_sorted(values, false).in_op("searchsorted").or_panic()
    }

    /// As [`searchsorted`](Self::searchsorted), with the last such index.
    #[track_caller]
    pub fn searchsorted_right(&self, values: &Self) -> Self {
        self.search_sorted(values, true).in_op("searchsorted_right").or_panic()
    }

    fn search_sorted(&self, values: &Self, right: bool) -> Result<Self> {
        let (shape, wanted) = (self.shape(), values.shape());
        let batched = shape.len() > 1 && shape.len() == wanted.len() && wanted.starts_with(&shape[..shape.len() - 1]);
        require!(shape.len() == 1 || batched, "", "cannot look up values of shape {wanted:?} in shape {shape:?}");
        let sought = if batched { values.detach() } else { values.detach().flatten() };
        let inputs = SearchSortedInputs { sorted: &self.detach().try_rows()?, values: &sought.try_rows()? };
        let op = SearchSorted { right };
        // The decomposition compares by a formula, which has the rules for mixing dtypes.
        let found = if self.dtype() == values.dtype() {
            try_apply_named("searchsorted", op, inputs)?
        } else {
            op.decompose(&[inputs.sorted, inputs.values])?
        };
        found[0].try_reshape(wanted)
    }
}

impl Rules for SearchSorted {
    /// Settles each answer bit by bit, from the highest.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let SearchSortedInputs { sorted, values } = SearchSortedInputs::of(inputs.iter().copied());
        let advance = formula!("searchsorted", |found, next, len, entry, sought, right| {
            let is_before = right.select(entry.le(sought), entry.lt(sought)) | sought.ne(sought);
            (is_before & next.le(len)).select(next, found)
        });
        let (mut found, len) = (Tensor::full(values.shape(), 0).try_to(sorted.device())?, sorted.size(-1));
        for bit in (0..usize::BITS - len.leading_zeros()).rev() {
            let next = &found + (1usize << bit);
            let entry = sorted.try_gather(-1, &(next.clamp_max(len) - 1))?;
            found = advance.try_apply_all(&[&found, &next, &len, &entry, values, &self.right])?.swap_remove(0);
        }
        Ok(smallvec![found])
    }
}
