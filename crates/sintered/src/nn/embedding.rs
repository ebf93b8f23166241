//! Layers that look up a learned vector for each id.

use sintered_core::internal::{InOp, OrPanic, padding_row};

use super::Layer;
use super::weights::{WeightRng, with_shape_checked};
use crate::{BagMode, DType, Module, Param, Result, Tensor};

/// It takes a table, ids and a padding id.
type LookupOp<'a> = &'a dyn Fn(&Tensor, &Tensor, Option<i64>) -> Result<Tensor>;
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

    /// Looks `ids` up with `op`.
    ///
    /// For a sparse gradient, it first gathers a small table with one row for each id, and gives `op` that. The
    /// gradient of the small table is then the sparse gradient of the whole one.
    #[track_caller]
    fn look_up(&self, ids: &Tensor, op: LookupOp<'_>) -> Tensor {
        let table = self.weight.tensor();
        let has_ids = ids.dtype().is_integer() && ids.numel() > 0;
        if !(self.sparse_grad && table.requires_grad() && has_ids) {
            return op(&table, ids, self.padding_idx).or_panic();
        }
        let (flat_ids, count) = (ids.flatten().cast(DType::I64), ids.numel() as i64);
        let mut small_ids = Tensor::arange(count).to(ids.device());
        let (mut rows_read, mut rows_with_grad) = (flat_ids.clone(), flat_ids.clone());
        if let Some(padding) = self.padding_idx {
            // The padding row is the last of the small table, and gets no gradient.
            rows_read = Tensor::cat(&[&flat_ids, &flat_ids.new_full([1], padding)], 0);
            rows_with_grad = rows_read.eq(padding).where_cond(-1, &rows_read);
            small_ids = flat_ids.eq(padding).where_cond(count, small_ids);
        }
        let small_table = self.weight.lookup_rows(&rows_read, &rows_with_grad).in_op("embedding").or_panic();
        op(&small_table, &small_ids.reshape(ids.shape()), self.padding_idx.map(|_| count)).or_panic()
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
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.table.look_up(ids, &Tensor::try_embedding)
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
        self.table.look_up(ids, &|table, ids, padding| table.try_embedding_bag(ids, self.mode, Some(weights), padding))
    }
}

impl Layer for EmbeddingBag {
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.table.look_up(ids, &|table, ids, padding| table.try_embedding_bag(ids, self.mode, None, padding))
    }
}
