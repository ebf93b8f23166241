//! [`SparseTensor`]: a sparse matrix whose rows are samples with a few active features each, padded or in CSR format.

mod build;
mod compact;
mod product;

pub(crate) use compact::DistinctIds;
pub(crate) use product::Parts;

use crate::container::{Flat, FlatReader};
use crate::error::{InOp, OrPanic, require};
use crate::{DType, Device, Result, Tensor, Tensors};

/// A matrix `[rows, features]` of which only the listed entries are stored. Each is 1, unless values are given.
///
/// A feature that a row lists twice counts twice. Indices are checked once, when the tensor is made or refilled. It is
/// a [`Tensors`], so it can be part of a batch and an argument of a compiled function.
///
/// ```
/// use sintered::prelude::*;
///
/// let batch = SparseTensor::from_rows([vec![0, 2], vec![1]], 2, 3)?;
/// let table = Tensor::new([[1.0f32], [10.0], [100.0]]);
/// assert_eq!(batch.matmul(&table).to_vec::<f32>(), [101.0, 10.0]);
/// assert_eq!(batch.to_dense().to_vec::<f32>(), [1.0, 0.0, 1.0, 0.0, 1.0, 0.0]);
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone)]
pub struct SparseTensor {
    /// These three are as [`sintered_ir::op::SparseMatrix`] describes.
    ids: Tensor,
    offsets: Option<Tensor>,
    values: Option<Tensor>,
    /// For an edge list that was not sorted by row, the edge that each entry came from.
    order: Option<Tensor>,
    features: usize,
}

impl Tensors for SparseTensor {
    fn flatten(&self, flat: &mut Flat) {
        Tensors::flatten(&self.ids, flat);
        self.offsets.flatten(flat);
        self.values.flatten(flat);
        self.order.flatten(flat);
        self.features.flatten(flat);
    }

    fn rebuild(reader: &mut FlatReader<'_>) -> Self {
        Self {
            ids: Tensors::rebuild(reader),
            offsets: Tensors::rebuild(reader),
            values: Tensors::rebuild(reader),
            order: Tensors::rebuild(reader),
            features: Tensors::rebuild(reader),
        }
    }

    fn for_each_tensor(&mut self, f: &mut dyn FnMut(&mut Tensor)) {
        self.ids.for_each_tensor(f);
        self.offsets.for_each_tensor(f);
        self.values.for_each_tensor(f);
        self.order.for_each_tensor(f);
    }
}

impl SparseTensor {
    /// `[rows, features]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.parts().rows(), self.features]
    }

    /// Where the entries are.
    pub fn device(&self) -> Device {
        self.ids.device()
    }

    /// This tensor on `device`. [`Tensors::into_device`] gives an error in place of a panic.
    #[must_use]
    #[track_caller]
    pub fn to(&self, device: Device) -> Self {
        self.clone().into_device(device).or_panic()
    }

    /// Gives each entry a value, which may need a gradient.
    ///
    /// `values` is `[rows, nnz]` for padded rows, where those of padding are ignored. For CSR or an edge list it is a
    /// vector in the order in which the entries were given.
    ///
    /// # Errors
    /// If the values are not floats of that shape on this tensor's device.
    pub fn with_values(self, values: Tensor) -> Result<Self> {
        const OP: &str = "SparseTensor::with_values";
        let (got, want) = (values.shape(), self.ids.shape());
        require!(got == want, OP, "the values have shape {got:?}, but the indices have {want:?}");
        require!(values.dtype().is_float(), OP, "the values must be floats, not {}", values.dtype());
        let (theirs, ours) = (values.device(), self.device());
        require!(theirs == ours, OP, "the tensors are on {ours} and {theirs}; move one with `to`");
        let values = match &self.order {
            Some(order) => values.try_index_select(0, order).in_op(OP)?,
            None => values,
        };
        Ok(Self { values: Some(values), ..self })
    }

    /// The `len` rows from `start`, without a copy.
    ///
    /// # Panics
    /// If there are not that many.
    #[must_use]
    #[track_caller]
    pub fn narrow_rows(&self, start: usize, len: usize) -> Self {
        let [rows, _] = self.shape();
        assert!(start <= rows && len <= rows - start, "narrow_rows: {len} rows from {start} are not among {rows}");
        let cut = |x: &Tensor| x.narrow(0, start, len);
        match &self.offsets {
            Some(offsets) => Self { offsets: Some(offsets.narrow(0, start, len + 1)), ..self.clone() },
            None => Self { ids: cut(&self.ids), values: self.values.as_ref().map(cut), ..self.clone() },
        }
    }

    /// The whole matrix, in the dtype of the values or else as `f32`. Gradients flow back to the values.
    #[track_caller]
    pub fn to_dense(&self) -> Tensor {
        let one = || self.ids.new_ones(()).cast(DType::F32);
        if self.parts().offsets.is_none() && self.features > 0 {
            // Padding adds a zero to the first feature.
            let values = self.ids.ge(0).where_cond(self.values.clone().unwrap_or_else(one), 0.0);
            let zeros = values.new_zeros(()).broadcast_to(&self.shape());
            return zeros.scatter_add(1, &self.ids.cast(DType::I64).relu(), &values);
        }
        let entries = self.parts().entries();
        let values = entries.live.where_cond(self.values.as_ref().map_or_else(one, Tensor::flatten), 0.0);
        let zeros = values.new_zeros(()).broadcast_to(&self.shape());
        if zeros.numel() == 0 {
            return zeros;
        }
        let places = entries.rows * self.features as i64 + entries.ids;
        zeros.flatten().index_add(0, &places, &values).reshape(self.shape())
    }

    /// Sums, for each row, the rows of `table` that it lists, times their values: `[features, width]` gives
    /// `[rows, width]`. A row that lists nothing gives zeros.
    #[track_caller]
    pub fn matmul(&self, table: &Tensor) -> Tensor {
        self.affine(table, None).or_panic()
    }

    /// `self · table + bias`.
    #[doc(hidden)]
    pub fn affine(&self, table: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        self.check_table(table.shape())?;
        self.parts().times(table, bias)
    }

    fn check_table(&self, theirs: &[usize]) -> Result<()> {
        let ours = self.shape();
        let fits = matches!(theirs, &[features, _] if features == self.features);
        require!(fits, "matmul", "cannot multiply sparse {ours:?} by {theirs:?}: the table must be [{}, _]", ours[1]);
        Ok(())
    }

    fn parts(&self) -> Parts<'_> {
        Parts { ids: &self.ids, offsets: self.offsets.as_ref(), values: self.values.as_ref() }
    }
}

impl std::fmt::Debug for SparseTensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "SparseTensor({:?}, {})", self.shape(), self.device())
    }
}
