//! The `dlrm` workload: a recommender with bags of embeddings and their pairwise dots (Naumov et al., 2019).

use sintered::prelude::*;

use super::{Pair, Workload};

const DENSE_FEATURES: usize = 13;

fn mlp(inputs: usize, hidden: usize, outputs: usize) -> Sequential {
    (Sequential::new().then(Linear::new(inputs, hidden)).then(Relu))
        .then(Linear::new(hidden, hidden / 2))
        .then(Relu)
        .then(Linear::new(hidden / 2, outputs))
}

#[derive(Module)]
pub struct Dlrm {
    tables: Vec<EmbeddingBag>,
    bottom: Sequential,
    top: Sequential,
    /// Where each pair of different features is, in the flattened matrix of their dots.
    #[module(skip)]
    pairs: Vec<usize>,
}

impl Dlrm {
    pub fn new(tables: usize, rows: usize, width: usize, hidden: usize) -> Self {
        let features = tables + 1;
        let pairs: Vec<_> = (0..features).flat_map(|row| (0..row).map(move |column| row * features + column)).collect();
        Self {
            tables: (0..tables).map(|_| EmbeddingBag::new(rows, width).mode(BagMode::Sum).sparse_grad(true)).collect(),
            bottom: mlp(DENSE_FEATURES, hidden, width).then(Relu),
            top: mlp(width + pairs.len(), hidden, 1),
            pairs,
        }
    }
}

impl Workload<Pair> for Dlrm {
    fn loss(&self, batch: &Batch<Pair>) -> Tensor {
        let [x, ids] = &batch.inputs;
        let dense = self.bottom.forward(x);
        let mut features = vec![dense.clone()];
        features.extend(self.tables.iter().zip(ids.unbind(0)).map(|(table, bags)| table.forward(&bags)));
        let features = Tensor::stack(&features, 1);
        let dots = features.matmul(&features.t()).flatten_from(1).index_select(1, &self.pairs[..]);
        binary_cross_entropy_with_logits(&self.top.forward(&Tensor::cat(&[dense, dots], 1)), &batch.targets)
    }
}
