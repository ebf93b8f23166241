//! The operands of the sparse kernels: a sparse matrix as a list of ids for each row, and a dense one as rows.

use std::ops::{Add, Range};

use sintered_ir::Spec;
use sintered_ir::op::SparseMatrix;

use crate::kernel::Input;

/// The sizes of a sparse matrix.
pub(super) struct SparseShape {
    pub rows: usize,
    /// Padding included.
    pub entries: usize,
}

impl SparseShape {
    pub fn of(sparse: SparseMatrix<&Spec>) -> Self {
        Self { rows: sparse.rows(), entries: sparse.ids.numel() }
    }

    /// The mean length of a row, and at least 1.
    pub fn nnz(&self) -> usize {
        (self.entries / self.rows.max(1)).max(1)
    }

    pub fn lists<'a>(&self, sparse: SparseMatrix<Input<'a>>) -> Lists<'a> {
        Lists {
            ids: sparse.ids.get(),
            values: sparse.values.map_or(&[], Input::get),
            offsets: sparse.offsets.map_or(&[], Input::get),
            nnz: self.entries / self.rows.max(1),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Lists<'a> {
    pub ids: &'a [i32],
    /// Empty if all are 1.
    pub values: &'a [f32],
    /// Empty if every list takes `nnz` positions.
    pub offsets: &'a [i64],
    pub nnz: usize,
}

impl<'a> Lists<'a> {
    /// The positions of one list, padding included. They lie within the ids whatever the offsets hold.
    #[inline(always)]
    pub fn span(&self, list: usize) -> Range<usize> {
        if self.offsets.is_empty() {
            return list * self.nnz..(list + 1) * self.nnz;
        }
        let end = (self.offsets[list + 1] as usize).min(self.ids.len());
        (self.offsets[list] as usize).min(end)..end
    }

    /// How many positions these lists take in all.
    pub fn positions_of(&self, lists: Range<usize>) -> usize {
        if self.offsets.is_empty() { lists.len() * self.nnz } else { lists.map(|list| self.span(list).len()).sum() }
    }

    /// The id and value at each of these positions, up to the first id that is not below `limit`.
    #[inline(always)]
    pub fn entries(&self, positions: Range<usize>, limit: usize) -> impl Iterator<Item = (usize, f32)> + 'a {
        let values = self.values.get(positions.clone()).unwrap_or_default();
        let entry = move |(at, &id): (usize, &i32)| (id as usize, values.get(at).copied().unwrap_or(1.0));
        self.ids[positions].iter().enumerate().map(entry).take_while(move |&(id, _)| id < limit)
    }
}

/// The sizes of a dense matrix with contiguous rows.
#[derive(Clone, Copy)]
pub(super) struct DenseShape {
    pub rows: usize,
    pub width: usize,
    pub stride: usize,
}

impl DenseShape {
    pub fn of(spec: &Spec) -> Self {
        Self { rows: spec.shape()[0], width: spec.shape()[1], stride: spec.strides()[0] }
    }
}

/// The middle step of a counting sort: replaces the size of each bucket by where it starts.
#[inline(always)]
pub(crate) fn counts_to_starts<T: Copy + Default + Add<Output = T>>(counts: &mut [T]) {
    let mut start = T::default();
    for count in counts {
        (*count, start) = (start, start + *count);
    }
}
