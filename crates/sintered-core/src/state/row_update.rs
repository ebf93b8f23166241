//! Applying a formula to some rows of tables, in place, as an optimiser does with a sparse gradient.

use sintered_ir::Spec;
use sintered_ir::op::{Map, Op, UpdateRows};

use super::{State, StateValues, entries, update, update_condition, without_update_condition};
use crate::autograd::Rules;
use crate::dispatch::{try_apply, try_apply_reusing};
use crate::error::{InOp, OrPanic};
use crate::formula::term_type;
use crate::{Formula, Operand, Result, Tensor};

const OP: &str = "update_rows";

impl Rules for UpdateRows {}

impl Formula {
    /// As [`Formula::update`], for the rows `ids` of matrices. The ids are those of a [`SparseGrad`](super::SparseGrad):
    /// they rise, and may end in `-1`s. Each operand is a single number, or a matrix with a row for each id.
    #[doc(hidden)]
    #[track_caller]
    pub fn update_rows(&self, states: &[&dyn State], ids: &Tensor, operands: &[&dyn Operand]) {
        let mut others: Vec<Tensor> =
            operands.iter().map(|operand| operand.argument().into_tensor().detach()).collect();
        let condition = update_condition();
        let conditional = condition.is_some();
        others.extend(condition);
        // The expression applies the condition itself, to those rows alone.
        without_update_condition(|| self.try_update_rows(states, ids, &others, conditional)).or_panic();
    }

    fn try_update_rows(&self, states: &[&dyn State], ids: &Tensor, others: &[Tensor], conditional: bool) -> Result<()> {
        let tables: Vec<Tensor> = states.iter().map(|state| state.cell().value()).collect();
        let types: Vec<_> = tables.iter().chain(others).map(term_type).collect();
        let op = UpdateRows { expr: self.expr(&types, states.len(), conditional)? };
        let specs: Vec<Spec> = tables.iter().chain(others).chain([ids]).map(|x| x.spec().clone()).collect();
        let (device, primitive) = (tables[0].device(), Op::from(op.clone()));
        // A table that is held is not updated in place.
        drop(tables);
        if device.backend().supports(&primitive, &specs, &primitive.infer(&specs).in_op(OP)?).is_err() {
            return gather_and_scatter(op, states, ids, others);
        }
        update(OP, states, &mut |inputs: &mut StateValues| {
            inputs.extend(others.iter().chain([ids]).cloned());
            try_apply_reusing(OP, op.clone(), inputs)
        })
    }
}

/// The same from light ops. It is no decomposition, since that could not work in place.
fn gather_and_scatter(op: UpdateRows, states: &[&dyn State], ids: &Tensor, others: &[Tensor]) -> Result<()> {
    // Each `-1` repeats the last real id, so that all writes to a row agree. If there is none, they write row 0 unchanged.
    let last_real = (ids.ge(0).sum() - 1).clamp_min(0);
    let entries = Tensor::arange(ids.numel()).try_to(ids.device())?.minimum(&last_real);
    let ids = ids.index_select(0, &entries);
    let (is_real, ids) = (ids.ge(0).unsqueeze(1), ids.clamp_min(0));

    let mut terms: Vec<Tensor> = states.iter().map(|state| state.cell().value().index_select(0, &ids)).collect();
    terms.extend(
        others.iter().map(|other| if other.rank() == 2 { other.index_select(0, &entries) } else { other.clone() }),
    );
    let new_rows = try_apply(OP, Map::new(op.expr), &terms.iter().collect::<Vec<_>>())?;
    for ((&state, new), old) in states.iter().zip(new_rows).zip(&terms) {
        entries::replace(OP, state, 0, &ids, &is_real.where_cond(new, old))?;
    }
    Ok(())
}
