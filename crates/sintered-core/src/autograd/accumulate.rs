//! Gradient accumulation: adds the results of a backward pass to the parameters' gradients.

use std::sync::Arc;

use sintered_ir::Spec;
use smallvec::SmallVec;

use super::node::{GradNode, NodeKind};
use crate::error::require;
use crate::state::{SparseGrad, SparseGradCells, StateCell, update_atomically, widened};
use crate::{Device, Result, Tensor};

/// The gradients that one backward pass has found for the parameters.
pub(super) struct Contributions {
    dense: Vec<DenseContribution>,
    sparse: Vec<SparseContribution>,
    /// Whether a gradient reached an argument of a function that is being traced, which is an error.
    reached_argument: bool,
}

struct DenseContribution {
    grad: Arc<StateCell>,
    g: Tensor,
    /// The parameter's spec and device.
    spec: Spec,
    device: Device,
}

/// The gradients of all the lookups in one table.
struct SparseContribution {
    grad: Arc<SparseGradCells>,
    height: usize,
    parts: Vec<SparseGrad>,
}

impl Contributions {
    pub fn new() -> Self {
        Self { dense: Vec::with_capacity(8), sparse: Vec::new(), reached_argument: false }
    }

    pub fn push(&mut self, node: &GradNode, g: &Tensor) {
        match &node.kind {
            NodeKind::Param { value, grad } => {
                let (spec, device) = value.describe();
                self.dense.push(DenseContribution { grad: grad.clone(), g: g.detach(), spec, device });
            }
            NodeKind::SparseLookup { table, cells, ids } => {
                let rows = SparseGrad { ids: ids.clone(), values: g.detach() };
                match self.sparse.iter_mut().find(|known| Arc::ptr_eq(&known.grad, cells)) {
                    Some(known) => known.parts.push(rows),
                    None => self.sparse.push(SparseContribution {
                        grad: cells.clone(),
                        height: table.shape()[0],
                        parts: vec![rows],
                    }),
                }
            }
            _ => self.reached_argument = true,
        }
    }

    /// Adds all the gradients atomically. If that fails, none is added.
    pub fn add_to_parameters(mut self) -> Result<()> {
        let remedy = "`detach` the argument, or call `backward` on the function's result outside it";
        require!(
            !self.reached_argument,
            "backward",
            "inside a compiled function, a gradient cannot flow on into its argument; {remedy}"
        );
        for DenseContribution { g, device, .. } in
            self.dense.iter_mut().filter(|dense| dense.g.device() != dense.device)
        {
            *g = g.try_to(*device)?;
        }
        let mut all_cells: SmallVec<[&Arc<StateCell>; 8]> = self.dense.iter().map(|dense| &dense.grad).collect();
        for sparse in &self.sparse {
            all_cells.extend_from_slice(&sparse.grad.cells());
        }

        update_atomically(&all_cells, |contents| {
            let (sums, rows) = contents.split_at_mut(self.dense.len());
            for (sum, DenseContribution { g, spec, .. }) in sums.iter_mut().zip(&self.dense) {
                // A gradient has its parameter's layout, so that the optimiser reads both in memory order.
                *sum = Some(match sum {
                    None => g.try_conform(spec)?,
                    // The sum is kept in `f32`, since in 16 bits small terms would be rounded away.
                    Some(sum) => {
                        let wide = Spec::new(widened(spec.dtype), spec.layout.clone());
                        sum.cast(wide.dtype).try_add(g.cast(wide.dtype))?.try_conform(&wide)?
                    }
                });
            }
            for (contents, SparseContribution { height, parts, .. }) in rows.chunks_mut(2).zip(&self.sparse) {
                let mut all_parts = Vec::from_iter(SparseGrad::from_cells(contents));
                all_parts.extend_from_slice(parts);
                contents.clone_from_slice(&SparseGrad::merged(&all_parts, *height).into_cells()?);
            }
            Ok(())
        })
    }
}
