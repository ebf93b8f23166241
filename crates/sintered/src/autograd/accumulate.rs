//! Adding what a backward pass has found to the parameters' gradients.

use std::sync::Arc;

use sintered_ir::Spec;
use smallvec::SmallVec;

use super::node::{Kind, Node};
use crate::error::require;
use crate::state::{Cell, RowGrad, Rows, change_together, widened};
use crate::{Result, Tensor};

/// The gradients that have reached the ends of the graph.
#[derive(Default)]
pub(super) struct Contributions {
    dense: Vec<Dense>,
    sparse: Vec<Sparse>,
    reached_argument: bool,
}

struct Dense {
    value: Arc<Cell>,
    grad: Arc<Cell>,
    g: Tensor,
}

/// The rows that were looked up in one table.
struct Sparse {
    grad: Arc<RowGrad>,
    height: usize,
    parts: Vec<Rows>,
}

impl Contributions {
    pub fn push(&mut self, node: &Node, g: &Tensor) {
        match &node.kind {
            Kind::Param { value, grad } => {
                self.dense.push(Dense { value: value.clone(), grad: grad.clone(), g: g.detach() });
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
    pub fn add_to_parameters(self) -> Result<()> {
        let remedy = "`detach` the argument, or call `backward` on the function's result outside it";
        require!(
            !self.reached_argument,
            "backward",
            "inside a compiled function, a gradient cannot flow on into its argument; {remedy}"
        );
        let mut terms: SmallVec<[(Tensor, Spec); 8]> = SmallVec::with_capacity(self.dense.len());
        let mut cells: SmallVec<[Arc<Cell>; 8]> = SmallVec::with_capacity(self.dense.len());
        for Dense { value, grad, g } in self.dense {
            let (spec, device) = value.describe();
            terms.push((g.try_to(device)?, spec));
            cells.push(grad);
        }
        let row_cells = self.sparse.iter().flat_map(|sparse| sparse.grad.cells());
        let all_cells: SmallVec<[&Arc<Cell>; 8]> = cells.iter().chain(row_cells).collect();

        change_together(&all_cells, |contents| {
            let (sums, rows) = contents.split_at_mut(terms.len());
            for (sum, (g, spec)) in sums.iter_mut().zip(terms) {
                let (total, dtype) = match sum {
                    // A narrow sum would soon stop growing.
                    Some(sum) => {
                        let wide = widened(spec.dtype);
                        (sum.cast(wide).try_add(g.cast(wide))?, wide)
                    }
                    None => (g, spec.dtype),
                };
                // Laid out like the parameter, so that updates run through memory in order.
                *sum = Some(total.try_conform(&Spec::new(dtype, spec.layout))?);
            }
            for (contents, Sparse { height, parts, .. }) in rows.chunks_mut(2).zip(&self.sparse) {
                let parts: Vec<Rows> = Rows::from_cells(contents).into_iter().chain(parts.iter().cloned()).collect();
                contents.clone_from_slice(&Rows::merged(&parts, *height).into_cells()?);
            }
            Ok(())
        })
    }
}
