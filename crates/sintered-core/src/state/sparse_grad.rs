//! Sparse gradients of embedding tables: only the rows that a batch used, so that the cost does not grow with the
//! table.

use std::sync::Arc;

use super::cell::CellContent;
use super::{StateCell, read_atomically, write_atomically};
use crate::sparse::DistinctIds;
use crate::{Result, Tensor};

/// Some rows of a table's gradient. All other rows are zero.
#[derive(Clone)]
pub struct SparseGrad {
    /// The index of each row in the table, as an `i64` vector. A row with the index `-1` is ignored. Such padding keeps
    /// the shapes the same from batch to batch, so that the step can be compiled.
    pub ids: Tensor,
    /// One entry for each id.
    pub values: Tensor,
}

impl SparseGrad {
    /// The sum of `parts` for a table of `height` rows, which PyTorch calls coalescing. The result has distinct ids in
    /// rising order, followed by `-1`s with rows of zeros. Its values are at least `f32`.
    pub fn merged(parts: &[Self], height: usize) -> Self {
        let joined = |part: fn(&Self) -> Tensor| match parts {
            [only] => part(only),
            _ => Tensor::cat(&parts.iter().map(part).collect::<Vec<_>>(), 0),
        };
        let DistinctIds { ids, slots } = DistinctIds::of(&joined(|part| part.ids.clone()), height);
        let values = joined(|part| part.values.cast(super::widened(part.values.dtype())));
        Self { values: Self { ids: slots, values }.to_dense(ids.numel()), ids }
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
        let zeros = self.values.new_zeros([height + 1, self.values.shape()[1]]);
        zeros.index_add(0, &self.ids.lt(0).where_cond(height as i64, &self.ids), &self.values).narrow(0, 0, height)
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
