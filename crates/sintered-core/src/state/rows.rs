//! A table's gradient held as some rows and their values, so that its cost does not depend on the table's height.

use std::sync::Arc;

use super::cell::Content;
use super::{Cell, read_together, write_together};
use crate::sparse::Distinct;
use crate::{Result, Tensor};

/// Entries of the first axis of a gradient. The rest of it is zero.
#[derive(Clone)]
pub struct Rows {
    /// An `i64` vector. An entry whose id is `-1` is ignored.
    pub ids: Tensor,
    /// One entry for each id.
    pub values: Tensor,
}

impl Rows {
    /// The sum of `parts` for a table of `height` rows: distinct ids in order, then `-1`s whose values are zeros.
    /// It is at least `f32`.
    pub fn merged(parts: &[Self], height: usize) -> Self {
        let joined = |part: fn(&Self) -> Tensor| match parts {
            [only] => part(only),
            _ => Tensor::cat(&parts.iter().map(part).collect::<Vec<_>>(), 0),
        };
        let Distinct { ids, slots } = Distinct::of(&joined(|part| part.ids.clone()), height);
        let values = joined(|part| part.values.cast(super::widened(part.values.dtype())));
        Self { values: Self { ids: slots, values }.to_dense(ids.numel()), ids }
    }

    /// From the contents of [`RowGrad::cells`].
    pub fn from_cells(contents: &[Option<Tensor>]) -> Option<Self> {
        Some(Self { ids: contents[0].clone()?, values: contents[1].clone()? })
    }

    /// As contents for [`RowGrad::cells`].
    pub fn into_cells(self) -> Result<[Option<Tensor>; 2]> {
        Ok([Some(self.ids.detach().try_pack()?), Some(self.values.detach().try_pack()?)])
    }

    /// The whole gradient of a table of `height` rows.
    pub fn to_dense(&self, height: usize) -> Tensor {
        // What is to be ignored goes to a spare row.
        let zeros = self.values.new_zeros([height + 1, self.values.shape()[1]]);
        zeros.index_add(0, &self.ids.lt(0).where_cond(height as i64, &self.ids), &self.values).narrow(0, 0, height)
    }
}

/// Where a parameter keeps such a gradient. It adds to any dense one.
pub(crate) struct RowGrad {
    ids: Arc<Cell>,
    values: Arc<Cell>,
}

impl RowGrad {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { ids: Cell::new(Content::Empty), values: Cell::new(Content::Empty) })
    }

    /// In the form that [`Rows::merged`] gives.
    pub fn read(&self) -> Option<Rows> {
        Rows::from_cells(&read_together(&self.cells(), || ()).0)
    }

    pub fn write(&self, rows: Option<Rows>) -> Result<()> {
        let contents = rows.map(Rows::into_cells).transpose()?.unwrap_or_default();
        write_together(&self.cells(), contents);
        Ok(())
    }

    pub fn cells(&self) -> [&Arc<Cell>; 2] {
        [&self.ids, &self.values]
    }
}
