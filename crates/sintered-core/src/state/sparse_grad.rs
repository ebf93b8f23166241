//! Sparse gradients of embedding tables: only the rows that a batch used, so that the cost does not grow with the
//! table.

use std::sync::Arc;

use super::cell::CellContent;
use super::{StateCell, read_atomically, write_atomically};
use crate::sparse::{DistinctIds, Parts};
use crate::{DType, Result, Tensor};

/// Some rows of a table's gradient. All other rows are zero.
#[derive(Clone)]
pub struct SparseGrad {
    /// The index of each row in the table, as an `i64` vector. A row with the index `-1` is ignored. Such padding keeps
    /// the shapes the same from batch to batch, so that the step can be compiled.
    ///
    /// Until it is merged it may also be a matrix, as for bags. Each row of values then goes to all the ids in that row of
    /// the matrix, where no other id may follow a `-1`.
    pub ids: Tensor,
    /// One row for each id, or for each row of ids.
    pub values: Tensor,
}

impl SparseGrad {
    /// The sum of `parts` for a table of `height` rows, which PyTorch calls coalescing. The result has distinct ids in
    /// rising order, followed by `-1`s with rows of zeros. Its values are at least `f32`.
    pub fn merged(parts: &[Self], height: usize) -> Self {
        let wide = |values: Tensor| values.cast(super::widened(values.dtype()));
        let (all_ids, values) = match parts {
            [only] => (only.ids.clone(), wide(only.values.clone())),
            _ => {
                let (ids, values): (Vec<_>, Vec<_>) =
                    parts.iter().map(Self::by_single_ids).map(|part| (part.ids, wide(part.values))).unzip();
                (Tensor::cat(&ids, 0), Tensor::cat(&values, 0))
            }
        };
        let DistinctIds { ids, slots } = DistinctIds::of(&all_ids.flatten(), height);
        // The sparse matrix that adds each row to its slots leaves out those that are -1.
        let slots = slots.cast(DType::I32).reshape([all_ids.size(0), Self::ids_per_row(&all_ids)]);
        let placing = Parts { ids: &slots, offsets: None, values: None };
        Self { values: placing.transposed_times(&values, ids.numel()), ids }
    }

    fn ids_per_row(ids: &Tensor) -> usize {
        ids.shape().get(1).copied().unwrap_or(1)
    }

    /// The same gradient with a vector of ids.
    fn by_single_ids(&self) -> Self {
        Self { ids: self.ids.flatten(), values: self.values.repeat_interleave(Self::ids_per_row(&self.ids), 0) }
    }

    /// From the contents of `SparseGradCells::cells`.
    pub fn from_cells(contents: &[Option<Tensor>]) -> Option<Self> {
        Some(Self { ids: contents[0].clone()?, values: contents[1].clone()? })
    }

    /// As contents for `SparseGradCells::cells`.
    pub fn into_cells(self) -> Result<[Option<Tensor>; 2]> {
        Ok([Some(self.ids.detach().try_pack()?), Some(self.values.detach().try_pack()?)])
    }

    /// The whole gradient of a table of `height` rows.
    pub fn to_dense(&self, height: usize) -> Tensor {
        // Padding is added to an extra row, which is then cut off.
        let Self { ids, values } = self.by_single_ids();
        let zeros = values.new_zeros([height + 1, values.shape()[1]]);
        zeros.index_add(0, &ids.lt(0).where_cond(height as i64, &ids), &values).narrow(0, 0, height)
    }
}

/// The cells in which a parameter keeps its sparse gradient. The whole gradient is this plus any dense one.
pub(crate) struct SparseGradCells {
    ids: Arc<StateCell>,
    values: Arc<StateCell>,
}

impl SparseGradCells {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { ids: StateCell::new(CellContent::Empty), values: StateCell::new(CellContent::Empty) })
    }

    /// In the form that [`SparseGrad::merged`] gives.
    pub fn read(&self) -> Option<SparseGrad> {
        SparseGrad::from_cells(&read_atomically(&self.cells(), &mut || ()))
    }

    pub fn write(&self, rows: Option<SparseGrad>) -> Result<()> {
        let mut contents = rows.map(SparseGrad::into_cells).transpose()?.unwrap_or_default();
        write_atomically(&self.cells(), &mut contents);
        Ok(())
    }

    pub fn cells(&self) -> [&Arc<StateCell>; 2] {
        [&self.ids, &self.values]
    }
}
