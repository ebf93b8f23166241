//! Making and refilling sparse tensors from host data. This is where indices are checked.

use super::SparseTensor;
use crate::error::require;
use crate::{Error, Integer, Result, Tensor};

const OP: &str = "sparse batch";
const PADDING: i32 = -1;

impl SparseTensor {
    /// From rows of `nnz` indices each, one after another. A row ends at its first `-1`; what follows that is ignored.
    ///
    /// # Errors
    /// If an index is not below `features`, naming the sample and the index; if the indices do not make whole rows; or
    /// if `features` is above 2³¹ − 1.
    pub fn from_padded(indices: impl AsRef<[i32]>, nnz: usize, features: usize) -> Result<Self> {
        let indices = indices.as_ref();
        let whole = nnz > 0 && indices.len().is_multiple_of(nnz);
        require!(whole, OP, "{} indices do not make whole rows of {nnz}", indices.len());
        let mut batch = Self::of(Tensor::try_from_slice::<i32>(&[], [0, nnz])?, None, features)?;
        batch.refill(indices.len() / nnz, |ids| ids.copy_from_slice(indices))?;
        Ok(batch)
    }

    /// From rows that list up to `nnz` indices each. Batches with equal `nnz` and row counts share a compiled plan.
    ///
    /// # Errors
    /// If a row is longer, or an index is not in `0..features`.
    pub fn from_rows<I: Integer>(
        rows: impl IntoIterator<Item = impl AsRef<[I]>>,
        nnz: usize,
        features: usize,
    ) -> Result<Self> {
        let (mut ids, mut count) = (Vec::new(), 0);
        for row in rows {
            let row = row.as_ref();
            require!(row.len() <= nnz, OP, "sample {count} has {} features, but at most {nnz} fit", row.len());
            for &index in row {
                ids.push(checked(count, index.wide(), features)?);
            }
            count += 1;
            ids.resize(count * nnz, PADDING);
        }
        Self::of(Tensor::try_from_slice(&ids, [count, nnz])?, None, features)
    }

    /// From compressed sparse rows: row `r` lists `indices[offsets[r]..offsets[r + 1]]`. Nothing is padded, so this
    /// suits rows of very different lengths. A compiled function makes a plan for each number of entries.
    ///
    /// # Errors
    /// Unless the offsets rise from 0 to the number of indices, and every index is in `0..features`.
    pub fn from_csr(offsets: &[impl Integer], indices: &[impl Integer], features: usize) -> Result<Self> {
        let offsets: Vec<i64> = offsets.iter().map(|offset| offset.wide()).collect();
        let (ends, count) = (offsets.first().zip(offsets.last()), indices.len());
        require!(ends == Some((&0, &(count as i64))), OP, "the offsets must start at 0 and end at {count}");
        if let Some(row) = offsets.windows(2).position(|pair| pair[0] > pair[1]) {
            let (start, end) = (offsets[row], offsets[row + 1]);
            return Err(Error::invalid(OP, format_args!("sample {row} starts at offset {start} but ends at {end}")));
        }
        let mut ids = Vec::with_capacity(count);
        for (row, span) in offsets.windows(2).enumerate() {
            for index in &indices[span[0] as usize..span[1] as usize] {
                ids.push(checked(row, index.wide(), features)?);
            }
        }
        let offsets = Tensor::try_from_slice(&offsets, offsets.len())?;
        Self::of(Tensor::try_from_slice(&ids, count)?, Some(offsets), features)
    }

    /// From `(row, feature)` pairs in any order, such as the edges of a graph. Otherwise as
    /// [`from_csr`](Self::from_csr).
    ///
    /// # Errors
    /// If a pair lies outside `[rows, features]`.
    pub fn from_edges<I: Integer>(edges: &[(I, I)], rows: usize, features: usize) -> Result<Self> {
        require!(i32::try_from(rows).is_ok(), OP, "there can be at most 2^31 - 1 rows, not {rows}");
        let row = |edge: usize| edges[edge].0.wide();
        if let Some(edge) = (0..edges.len()).find(|&edge| !(0..rows as i64).contains(&row(edge))) {
            return Err(Error::invalid(OP, format_args!("edge {edge} is in row {}, but there are {rows}", row(edge))));
        }
        let mut order: Vec<i64> = (0..edges.len() as i64).collect();
        order.sort_by_key(|&edge| row(edge as usize));
        let starts = (0..=rows as i64).map(|first| order.partition_point(|&edge| row(edge as usize) < first));
        let indices: Vec<i64> = order.iter().map(|&edge| edges[edge as usize].1.wide()).collect();
        let sorted = Self::from_csr(&starts.collect::<Vec<_>>(), &indices, features)?;
        Ok(Self { order: (!order.is_sorted()).then(|| Tensor::from_slice(&order, order.len())), ..sorted })
    }

    /// Makes this a batch of `rows` padded rows without values, on the CPU, whose indices `fill` writes as for
    /// [`from_padded`](Self::from_padded). They start as `-1`.
    ///
    /// Nothing is allocated if no clone or row slice is alive, and the buffer has held as many rows before.
    ///
    /// # Errors
    /// If an index is out of range, which leaves every row empty; or if this was made from CSR or edges.
    pub fn refill(&mut self, rows: usize, fill: impl FnOnce(&mut [i32])) -> Result<()> {
        self.refill_ids(rows, fill)?;
        self.values = None;
        Ok(())
    }

    /// As [`refill`](Self::refill), with an `f32` value for each index. The values start as 0.
    pub fn refill_with_values(&mut self, rows: usize, fill: impl FnOnce(&mut [i32], &mut [f32])) -> Result<()> {
        let shape = [rows, self.nnz()?];
        let mut values = self.values.take().unwrap_or_else(|| Tensor::zeros([0]));
        let numbers = values.recycle::<f32>(&shape)?;
        numbers.fill(0.0);
        self.refill_ids(rows, |ids| fill(ids, numbers))?;
        self.values = Some(values);
        Ok(())
    }

    fn refill_ids(&mut self, rows: usize, fill: impl FnOnce(&mut [i32])) -> Result<()> {
        let nnz = self.nnz()?;
        let ids = self.ids.recycle::<i32>(&[rows, nnz])?;
        self.values = None;
        ids.fill(PADDING);
        fill(ids);
        if is_well_formed(ids, nnz, self.features) {
            return Ok(());
        }
        check_and_pad(ids, nnz, self.features).inspect_err(|_| ids.fill(PADDING))
    }

    fn nnz(&self) -> Result<usize> {
        require!(self.offsets.is_none(), OP, "only padded rows can be refilled, not CSR or edges");
        Ok(self.ids.shape()[1])
    }

    fn of(ids: Tensor, offsets: Option<Tensor>, features: usize) -> Result<Self> {
        require!(i32::try_from(features).is_ok(), OP, "there can be at most 2^31 - 1 features, not {features}");
        Ok(Self { ids, offsets, values: None, order: None, features })
    }
}

fn checked(sample: usize, index: i64, features: usize) -> Result<i32> {
    let fits = usize::try_from(index).is_ok_and(|index| index < features);
    require!(fits, OP, "sample {sample} has feature {index}, but the input has {features} features");
    Ok(index as i32)
}

/// Whether each row has only features in range, followed only by padding.
///
/// A loader runs this on every batch, so it has no branch that depends on the data. It counts the positions where a
/// feature follows padding. The rows are well formed if each such position is the start of a row.
fn is_well_formed(ids: &[i32], nnz: usize, features: usize) -> bool {
    // The sign bit is set if `before` is negative and `id` is not.

    let follows_padding = |before: i32, id: i32| (before & !id) as u32 >> 31;
    let in_range = ids.iter().fold(true, |all, &id| all & (id >= PADDING) & (id < features as i32));
    let later = ids.get(1..).unwrap_or_default();
    let anywhere =
        ids.iter().zip(later).fold(0u32, |count, (&before, &id)| count.wrapping_add(follows_padding(before, id)));
    let starts = (nnz..ids.len()).step_by(nnz.max(1));
    in_range && anywhere == starts.fold(0u32, |count, at| count.wrapping_add(follows_padding(ids[at - 1], ids[at])))
}

/// Checks each row up to its first `-1`, and pads the rest.
fn check_and_pad(ids: &mut [i32], nnz: usize, features: usize) -> Result<()> {
    ids.chunks_mut(nnz).enumerate().try_for_each(|(sample, row)| {
        let len = row.iter().position(|&id| id == PADDING).unwrap_or(nnz);
        row[len..].fill(PADDING);
        row[..len].iter().try_for_each(|&id| checked(sample, id.into(), features).map(drop))
    })
}
