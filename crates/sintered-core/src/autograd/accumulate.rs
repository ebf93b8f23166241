//! Adding what a backward pass has found to the parameters' gradients.

use std::sync::Arc;

use sintered_ir::Spec;
use smallvec::SmallVec;

use super::node::{Kind, Node};
use crate::error::require;
use crate::state::{Cell, RowGrad, Rows, change_together, widened};
use crate::{Device, Result, Tensor};

/// The gradients that have reached the ends of the graph.
pub(super) struct Contributions {
    dense: Vec<Dense>,
    sparse: Vec<Sparse>,
    reached_argument: bool,
}

struct Dense {
    grad: Arc<Cell>,
    g: Tensor,
    /// Those of the parameter.
    spec: Spec,
    device: Device,
}

/// The rows that were looked up in one table.
struct Sparse {
    grad: Arc<RowGrad>,
    height: usize,
    parts: Vec<Rows>,
}

impl Contributions {
    pub fn new() -> Self {
        Self { dense: Vec::with_capacity(8), sparse: Vec::new(), reached_argument: false }
    }

    pub fn push(&mut self, node: &Node, g: &Tensor) {
        match &node.kind {
            Kind::Param { value, grad } => {
                let (spec, device) = value.describe();
                self.dense.push(Dense { grad: grad.clone(), g: g.detach(), spec, device });
            }
            Kind::Rows { table, held, ids } => {
                let rows = Rows { ids: ids.clone(), values: g.detach() };
                match self.sparse.iter_mut().find(|known| Arc::ptr_eq(&known.grad, held)) {
                    Some(known) => known.parts.push(rows),
                    None => {
                        self.sparse.push(Sparse { grad: held.clone(), height: table.shape()[0], parts: vec![rows] })
                    }
                }
            }
            _ => self.reached_argument = true,
        }
    }

    /// Adds all of them or none, as one step for any other thread.
    pub fn add_to_parameters(mut self) -> Result<()> {
        let remedy = "`detach` the argument, or call `backward` on the function's result outside it";
        require!(
            !self.reached_argument,
            "backward",
            "inside a compiled function, a gradient cannot flow on into its argument; {remedy}"
        );
        for Dense { g, device, .. } in self.dense.iter_mut().filter(|dense| dense.g.device() != dense.device) {
            *g = g.try_to(*device)?;
        }
        let row_cells = self.sparse.iter().flat_map(|sparse| sparse.grad.cells());
        let all_cells: SmallVec<[&Arc<Cell>; 8]> =
            self.dense.iter().map(|dense| &dense.grad).chain(row_cells).collect();

        change_together(&all_cells, |contents| {
            let (sums, rows) = contents.split_at_mut(self.dense.len());
            for (sum, Dense { g, spec, .. }) in sums.iter_mut().zip(&self.dense) {
                // Laid out like the parameter, so that updates run through memory in order.
                *sum = Some(match sum {
                    None => g.try_conform(spec)?,
                    // A narrow sum would soon stop growing.
                    Some(sum) => {
                        let wide = Spec::new(widened(spec.dtype), spec.layout.clone());
                        sum.cast(wide.dtype).try_add(g.cast(wide.dtype))?.try_conform(&wide)?
                    }
                });
            }
            for (contents, Sparse { height, parts, .. }) in rows.chunks_mut(2).zip(&self.sparse) {
                let parts: Vec<Rows> = Rows::from_cells(contents).into_iter().chain(parts.iter().cloned()).collect();
                contents.clone_from_slice(&Rows::merged(&parts, *height).into_cells()?);
            }
            Ok(())
        })
    }
}
