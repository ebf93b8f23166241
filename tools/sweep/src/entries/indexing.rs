//! Gathers, scatters, embeddings and sparse products.

use sintered::ScatterReduce;
use sintered::prelude::*;

use super::Entry;
use crate::args::Args;

pub const TABLES: &[&[Entry]] = &[FUNCTIONS, LAYERS];

functions! { FUNCTIONS, |a|
    "index_select" => a[0].index_select(a.axis(), &a[1]),
    "index_add" => a[0].index_add(a.axis(), &a[1], &a[2]),
    "index_put" => a[0].index_put(&a.tensors[2..], &a[1], a.flag("accumulate")),
    "gather" => a[0].gather(a.axis(), &a[1]),
    "scatter" => a[0].scatter(a.axis(), &a[1], &a[2]),
    "scatter_add" => a[0].scatter_add(a.axis(), &a[1], &a[2]),
    "scatter_reduce" => a[0].scatter_reduce(a.axis(), &a[1], &a[2], scatter_reduce(a), true),
    "scatter_reduce/rows" => {
        let index = a[1].unsqueeze(1).expand(a[2].shape());
        a[0].scatter_reduce(0, &index, &a[2], scatter_reduce(a), true)
    },
    "one_hot" => a[0].one_hot(a.int("classes")),
    "select_block" => a[0].select_block(&a[1], a.size("blocks")),
    "embedding" => a[1].embedding(&a[0], None),
    "embedding_bag" => a[1].embedding_bag(&a[0], bag_mode(a), a.tensors.get(2), None),
    "SparseTensor::matmul" => a.sparse().matmul(&a[1]),
    "SparseTensor::to_dense" => a.sparse().to_dense(),
}

layers! { LAYERS, |a|
    "Embedding" => Embedding::new(a.size("count"), a.size("width")),
    "EmbeddingBag" => EmbeddingBag::new(a.size("count"), a.size("width")).mode(bag_mode(a)),
    "EmbeddingBag::forward_weighted" => EmbeddingBag::new(a.size("count"), a.size("width")).mode(BagMode::Sum);
        |layer| layer.forward_weighted(&a[0], &a[1]),
    "SparseLinear" => SparseLinear::new(a.size("count"), a.size("width")); |layer| layer.forward(a.sparse()),
}

/// The first input, a matrix of ids, as a sparse tensor in the format that the setting `sparse` names.
pub fn sparse_input(a: &Args) -> sintered::Result<SparseTensor> {
    let (ids, rows, nnz) = (a[0].cast(DType::I32).to_vec::<i32>(), a[0].size(0), a[0].size(1));
    if a.text("sparse") == "padded" {
        return SparseTensor::from_padded(ids, nnz, a.size("count"));
    }
    let offsets: Vec<usize> = (0..=rows).map(|row| row * nnz).collect();
    SparseTensor::from_csr(&offsets, &ids, a.size("count"))
}

fn scatter_reduce(a: &Args) -> ScatterReduce {
    use ScatterReduce::{Max, Mean, Min, Prod, Sum};
    a.choice("reduce", &[("sum", Sum), ("mean", Mean), ("prod", Prod), ("amax", Max), ("amin", Min)])
}

fn bag_mode(a: &Args) -> BagMode {
    a.choice("mode", &[("sum", BagMode::Sum), ("mean", BagMode::Mean), ("max", BagMode::Max)])
}
