//! Layers that look up a learned vector for each id.

use sintered_core::internal::{InOp, OrPanic, padding_row};

use super::Layer;
use super::weights::{WeightRng, with_shape_checked};
use crate::{BagMode, DType, Keep, Module, Param, Result, Tensor};

/// A learned table with a row for each id.
#[derive(Debug, Module)]
struct EmbeddingTable {
    weight: Param,
    padding_idx: Option<i64>,
    sparse_grad: bool,
    /// `padding_idx` draws the weight again from this. It is `None` once the user has supplied the weight.
    #[module(skip)]
    rng: Option<WeightRng>,
}

impl EmbeddingTable {
    /// A table that is standard normal, with zeros in the padding row.
    #[track_caller]
    fn drawn(rng: WeightRng, shape: [usize; 2], padding_idx: Option<i64>) -> Self {
        let weight = rng.lazy_param(0, &shape, move |shape| {
            let weight = Tensor::randn(shape);
            let Some(row) = padding_idx else { return weight };
            weight.masked_fill(Tensor::arange(shape[0]).eq(row).unsqueeze(1), 0.0)
        });
        Self { weight, padding_idx, sparse_grad: false, rng: Some(rng) }
    }

    #[track_caller]
    fn with_padding_idx(self, op: &str, index: i64) -> Self {
        let shape = self.weight.shape();
        let padding_idx = padding_row(op, Some(index), shape[0]).or_panic();
        match self.rng {
            Some(rng) => Self::drawn(rng, [shape[0], shape[1]], padding_idx).with_sparse_grad(self.sparse_grad),
            None => Self { padding_idx, ..self },
        }
    }

    fn with_sparse_grad(self, sparse_grad: bool) -> Self {
        if sparse_grad {
            self.weight.allow_sparse_grad();
        }
        Self { sparse_grad, ..self }
    }

    /// Whether looking these ids up gives the table a sparse gradient. Ids that are not integers are left for the op to refuse.
    fn is_sparse_for(&self, table: &Tensor, ids: &Tensor) -> bool {
        self.sparse_grad && table.requires_grad() && ids.dtype().is_integer() && ids.numel() > 0
    }

    /// These `i64` ids with `-1`, which gets no gradient, for the padding.
    fn without_padding(&self, ids: &Tensor) -> Tensor {
        self.padding_idx.map_or_else(|| ids.clone(), |padding| ids.eq(padding).where_cond(-1, ids))
    }

    /// The rows `rows_read`, whose gradient is the sparse gradient of the rows `ids`.
    fn rows_with_sparse_grad(&self, ids: &Tensor, rows_read: &Tensor) -> Result<Tensor> {
        self.weight.lookup_rows(rows_read, &self.without_padding(ids)).in_op("embedding")
    }

    fn look_up(&self, ids: &Tensor) -> Result<Tensor> {
        let table = self.weight.tensor();
        if !self.is_sparse_for(&table, ids) {
            return table.try_embedding(ids, self.padding_idx);
        }
        let flat_ids = ids.flatten().cast(DType::I64);
        self.rows_with_sparse_grad(&flat_ids, &flat_ids)?.try_reshape([ids.shape(), &table.shape()[1..]].concat())
    }

    fn pool(&self, ids: &Tensor, mode: BagMode, weights: Option<&Tensor>) -> Result<Tensor> {
        let table = self.weight.tensor();
        if !self.is_sparse_for(&table, ids) {
            return table.try_embedding_bag(ids, mode, weights, self.padding_idx);
        }
        // A sum in `f16` could overflow where the mean does not.
        let is_plain_sum = mode == BagMode::Sum || (mode == BagMode::Mean && table.dtype() != DType::F16);
        if !is_plain_sum || weights.is_some() {
            return self.pool_used_rows(&table, ids, mode, weights);
        }
        // The table is read in place, and each row of a bag gets the gradient of the bag's sum.
        let sums = table.detach().try_embedding_bag(ids, BagMode::Sum, None, self.padding_idx)?;
        let mut ids = ids.cast(DType::I64);
        if self.padding_idx.is_some() {
            // The padding must come last in each bag.
            ids = -(-self.without_padding(&ids)).sort(1).0;
        }
        let sums = self.weight.with_sparse_grad_of(&ids, sums);
        let counts = || ids.ge(0).sum_axis(Keep(1)).clamp_min(1).cast(table.dtype());
        Ok(if mode == BagMode::Mean { sums / counts() } else { sums })
    }

    /// Gathers a small table of the rows that are used, and pools those. The gradient of the small table is then the
    /// sparse gradient of the whole one.
    fn pool_used_rows(&self, table: &Tensor, ids: &Tensor, mode: BagMode, weights: Option<&Tensor>) -> Result<Tensor> {
        let flat_ids = ids.flatten().cast(DType::I64);
        flat_ids.check_ids("embedding", table.shape()[0])?;
        let (mut used, mut slots) = flat_ids.distinct_ids(table.shape()[0]);
        let padding_slot = self.padding_idx.map(|padding| {
            // The padding gets one more row, whose place is known beforehand.
            let slot = used.numel() as i64;
            slots = flat_ids.eq(padding).where_cond(slot, &slots);
            used = Tensor::cat(&[&used, &used.new_full([1], -1)], 0);
            slot
        });
        let small_table = self.rows_with_sparse_grad(&used, &used.clamp_min(0))?;
        small_table.try_embedding_bag(&slots.reshape(ids.shape()), mode, weights, padding_slot)
    }
}

macro_rules! table_methods {
    ($name:ident) => {
        /// Makes `index` the padding id, whose row starts as zeros and gets no gradient. A negative index counts from
        /// the end.
        ///
        /// # Panics
        /// If the table has no such row.
        #[must_use]
        #[track_caller]
        #[inline]
        pub fn padding_idx(mut self, index: i64) -> Self {
            self.table = self.table.with_padding_idx(stringify!($name), index);
            self
        }

        /// Uses `weight` as it is, which may be shared with another layer, such as a language model's head.
        ///
        /// # Panics
        /// If its shape is not `[count, width]`.
        #[must_use]
        #[track_caller]
        #[inline]
        pub fn with_weight(mut self, weight: Param) -> Self {
            let weight =
                with_shape_checked(concat!(stringify!($name), "::with_weight"), weight, &self.weight().shape());
            self.table = EmbeddingTable { weight, rng: None, ..self.table }.with_sparse_grad(self.table.sparse_grad);
            self
        }

        /// Whether the table has a sparse gradient, which holds only the rows that were used. A training step then
        /// costs the same however many rows the table has. It is PyTorch's `sparse=True`.
        ///
        /// The gradient stays sparse through accumulation and clipping, and [`Param::grad`] returns a dense copy.
        /// Optimisers leave every other row alone, as `torch.optim.SparseAdam` does: no weight decay or momentum is
        /// applied to it.
        #[must_use]
        #[inline]
        pub fn sparse_grad(mut self, sparse_grad: bool) -> Self {
            self.table = self.table.with_sparse_grad(sparse_grad);
            self
        }

        /// The table, `[count, width]`.
        #[inline]
        pub fn weight(&self) -> &Param {
            &self.table.weight
        }
    };
}

/// Maps integer ids `[..]` to learned vectors `[.., width]`. An id outside `0..count` panics with its value.
///
/// `weight` is `[count, width]` and starts standard normal.
///
/// ```
/// use sintered::prelude::*;
///
/// let tokens = Embedding::new(100, 8).padding_idx(0);
/// let vectors = tokens.forward(&Tensor::new([[7i64, 42, 0]]));
/// assert_eq!(vectors.shape(), [1, 3, 8]);
/// assert_eq!(vectors.select(1, 2).abs().sum().item(), 0.0);
/// ```
#[derive(Debug, Module)]
#[layer_kind]
pub struct Embedding {
    #[module(flatten)]
    table: EmbeddingTable,
}

impl Embedding {
    /// A table of `count` rows.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> Self {
        Self { table: EmbeddingTable::drawn(WeightRng::reserve(), [count, width], None) }
    }

    table_methods!(Embedding);
}

impl Layer for Embedding {
    #[track_caller]
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.table.look_up(ids).or_panic()
    }
}

/// Looks up bags of ids `[bags, len]` and pools each bag's vectors, which gives `[bags, width]`. Pad short bags with
/// `padding_idx`.
///
/// `weight` is `[count, width]` and starts standard normal.
#[derive(Debug, Module)]
#[layer_kind]
pub struct EmbeddingBag {
    #[module(flatten)]
    table: EmbeddingTable,
    mode: BagMode,
}

impl EmbeddingBag {
    /// A table of `count` rows that takes the mean of each bag.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> Self {
        Self { table: EmbeddingTable::drawn(WeightRng::reserve(), [count, width], None), mode: BagMode::Mean }
    }

    /// Whether it takes the sum, the mean or the maximum of each bag.
    #[must_use]
    pub fn mode(self, mode: BagMode) -> Self {
        Self { mode, ..self }
    }

    table_methods!(EmbeddingBag);

    /// The sum of each bag's vectors times `weights`, which has the shape of `ids`. It needs [`BagMode::Sum`].
    #[track_caller]
    pub fn forward_weighted(&self, ids: &Tensor, weights: &Tensor) -> Tensor {
        self.table.pool(ids, self.mode, Some(weights)).or_panic()
    }
}

impl Layer for EmbeddingBag {
    #[track_caller]
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.table.pool(ids, self.mode, None).or_panic()
    }
}
