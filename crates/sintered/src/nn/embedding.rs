//! Layers that look up a learned vector for each id.

use sintered_core::internal::{InOp, OrPanic, padding_row};

use super::Layer;
use super::init::replacement;
use crate::{BagMode, DType, Generator, Module, Param, Result, Tensor, with_generator};

/// A learned table with a row for each id.
#[derive(Debug, Module)]
struct Table {
    weight: Param,
    padding_idx: Option<i64>,
    sparse_grad: bool,
    /// The stream of a weight that the layer draws itself.
    #[module(skip)]
    stream: Option<Generator>,
}

impl Table {
    /// Standard normal, with zeros in the padding row.
    #[track_caller]
    fn drawn(stream: Generator, shape: [usize; 2], padding_idx: Option<i64>) -> Self {
        let source = stream.clone();
        let weight = Param::lazy(shape, move || {
            let weight = with_generator(&source.substream(0), || Tensor::randn(shape));
            let Some(row) = padding_idx else { return weight };
            weight.masked_fill(Tensor::arange(shape[0]).eq(row).unsqueeze(1), 0.0)
        });
        Self { weight, padding_idx, sparse_grad: false, stream: Some(stream) }
    }

    #[track_caller]
    fn padded(self, op: &str, index: i64) -> Self {
        let shape = self.weight.shape();
        let padding_idx = padding_row(op, Some(index), shape[0]).or_panic();
        match self.stream {
            Some(stream) => Self::drawn(stream, [shape[0], shape[1]], padding_idx).by_rows(self.sparse_grad),
            None => Self { padding_idx, ..self },
        }
    }

    fn by_rows(self, sparse_grad: bool) -> Self {
        if sparse_grad {
            self.weight.allow_sparse_grad();
        }
        Self { sparse_grad, ..self }
    }

    /// Lets `look_up` work on a table, ids and a padding id that give the same result as this table and `ids`.
    #[track_caller]
    fn with_rows(&self, ids: &Tensor, look_up: impl FnOnce(&Tensor, &Tensor, Option<i64>) -> Result<Tensor>) -> Tensor {
        let table = self.weight.tensor();
        if !self.sparse_grad || !table.requires_grad() || !ids.dtype().is_integer() || ids.numel() == 0 {
            return look_up(&table, ids, self.padding_idx).or_panic();
        }
        // The small table has a row for each id, and one more for the padding.
        let (flat, count) = (ids.flatten().cast(DType::I64), ids.numel() as i64);
        let places = Tensor::arange(count).to(ids.device());
        let (listed, owners, places) = match self.padding_idx {
            Some(padding) => {
                let listed = Tensor::cat(&[&flat, &flat.new_full([1], padding)], 0);
                (listed.clone(), listed.eq(padding).where_cond(-1, listed), flat.eq(padding).where_cond(count, places))
            }
            None => (flat.clone(), flat, places),
        };
        let rows = self.weight.lookup_rows(&listed, &owners).in_op("embedding").or_panic();
        look_up(&rows, &places.reshape(ids.shape()), self.padding_idx.map(|_| count)).or_panic()
    }
}

macro_rules! table_methods {
    ($name:ident) => {
        /// Makes this id padding: its row starts as zeros and gets no gradient. A negative one counts from the end.
        ///
        /// # Panics
        /// If the table has no such row.
        #[must_use]
        #[track_caller]
        pub fn padding_idx(mut self, index: i64) -> Self {
            self.table = self.table.padded(stringify!($name), index);
            self
        }

        /// Uses `weight` as it is, which may be shared with another layer, such as a language model's head.
        ///
        /// # Panics
        /// If its shape is not `[count, width]`.
        #[must_use]
        #[track_caller]
        pub fn with_weight(mut self, weight: Param) -> Self {
            let weight = replacement(concat!(stringify!($name), "::with_weight"), weight, &self.weight().shape());
            self.table = Table { weight, stream: None, ..self.table }.by_rows(self.table.sparse_grad);
            self
        }

        /// Whether the table's gradient is held as just the rows that were used, so that a step costs the same however
        /// many rows there are.
        ///
        /// Accumulation and clipping keep it so, and [`Param::grad`] makes it dense. Optimisers then leave every other
        /// row alone, as `torch.optim.SparseAdam` does: it does not decay, and its momentum neither fades nor moves it.
        #[must_use]
        pub fn sparse_grad(mut self, sparse_grad: bool) -> Self {
            self.table = self.table.by_rows(sparse_grad);
            self
        }

        /// The table, `[count, width]`.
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
    table: Table,
}

impl Embedding {
    /// A table of `count` rows.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> Self {
        Self { table: Table::drawn(Generator::fork(), [count, width], None) }
    }

    table_methods!(Embedding);
}

impl Layer for Embedding {
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.table.with_rows(ids, Tensor::try_embedding)
    }
}

/// Maps bags of ids `[bags, len]` to the pooled vectors of each, `[bags, width]`. Pad short bags with `padding_idx`.
///
/// `weight` is `[count, width]` and starts standard normal.
#[derive(Debug, Module)]
#[layer_kind]
pub struct EmbeddingBag {
    #[module(flatten)]
    table: Table,
    mode: BagMode,
}

impl EmbeddingBag {
    /// A table of `count` rows that takes the mean of each bag.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> Self {
        Self { table: Table::drawn(Generator::fork(), [count, width], None), mode: BagMode::Mean }
    }

    /// How a bag is pooled.
    #[must_use]
    pub fn mode(self, mode: BagMode) -> Self {
        Self { mode, ..self }
    }

    table_methods!(EmbeddingBag);

    /// The sum of each bag's vectors times `weights`, which has the shape of `ids`. It needs [`BagMode::Sum`].
    #[track_caller]
    pub fn forward_weighted(&self, ids: &Tensor, weights: &Tensor) -> Tensor {
        self.table.with_rows(ids, |table, ids, padding| table.try_embedding_bag(ids, self.mode, Some(weights), padding))
    }
}

impl Layer for EmbeddingBag {
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.table.with_rows(ids, |table, ids, padding| table.try_embedding_bag(ids, self.mode, None, padding))
    }
}
