//! The reductions of `scatter_reduce` and of `embedding_bag`, at their edges.

use sintered::prelude::*;
use sintered::{ScatterReduce, gradcheck};

use crate::checks::{assert_close, assert_refused, seeded, values};

#[test]
fn a_broadcast_index_gives_what_its_copy_does() {
    use ScatterReduce::{Max, Mean, Min, Prod, Sum};
    for (reduce, own) in [Sum, Mean, Prod, Max, Min].into_iter().flat_map(|reduce| [(reduce, false), (reduce, true)]) {
        for (dtype, columns) in [(DType::F64, 3), (DType::F64, 2), (DType::BF16, 3), (DType::I32, 3), (DType::U8, 2)] {
            let [x, given] = [(4, 1), (5, 2)].map(|(rows, seed)| (seeded(&[rows, 3], seed).abs() * 4.0).cast(dtype));
            let index = Tensor::new([[2i32], [0], [2], [2], [3]]).expand([5, columns]);
            let [got, want] =
                [&index, &index.contiguous()].map(|index| x.scatter_reduce(0, index, &given, reduce, own));
            assert_close(&got, &values(&want), 0.0, (reduce, own, dtype));
            assert_eq!(values(&got.select(0, 1)), values(&x.select(0, 1)));
        }
    }
}

#[test]
fn products_with_zeros_have_first_and_second_derivatives() {
    let index = Tensor::new([0i64, 0, 1, 1, 1, 2, 2, 2, 3, 3]);
    let (x, given) =
        (Tensor::new([2.0, 3.0, 0.5, 0.0, 7.0]), Tensor::new([1.5, -2.0, 0.0, 3.0, 2.0, 0.0, 0.0, 4.0, 0.0, 5.0]));
    for own in [false, true] {
        let product = |inputs: &[Tensor]| inputs[0].scatter_reduce(0, &index, &inputs[1], ScatterReduce::Prod, own);
        gradcheck(product, &[&x, &given]).unwrap();
        let slopes =
            |inputs: &[Tensor]| Tensor::cat(&Backward::new(&product(inputs).sum()).create_graph(true).grad(inputs), 0);
        gradcheck(slopes, &[&x, &given]).unwrap();
    }
}

#[test]
fn ties_share_the_gradient_of_a_maximum_even_at_minus_infinity() {
    let (x, given) = (Tensor::new([1.0, 9.0]).with_grad(), Tensor::new([1.0, 1.0, f64::NEG_INFINITY]).with_grad());
    let gradients = |own| {
        let y = x.scatter_reduce(0, &Tensor::new([0i64, 0, 1]), &given, ScatterReduce::Max, own);
        Tensor::cat(&grad(&y.sum(), &[&x, &given]), 0)
    };
    assert_close(&gradients(false), &[0.0, 0.0, 0.5, 0.5, 1.0], 0.0, "without the old element");
    assert_close(&gradients(true), &[1.0 / 3.0, 1.0, 1.0 / 3.0, 1.0 / 3.0, 0.0], 1e-15, "with it");
}

/// A bag of each row of `ids`, from ordinary ops.
fn plain_bags(table: &Tensor, ids: &Tensor, mode: BagMode, weights: Option<&Tensor>, padding: Option<i64>) -> Tensor {
    let (present, rows) = (ids.ne(padding.unwrap_or(-1)).unsqueeze(-1), table.embedding(ids, None));
    let kept = present.where_cond(&rows, 0.0);
    match (mode, weights) {
        (BagMode::Max, _) => present.any_axis(1).where_cond(present.where_cond(rows, -9.0).max_axis(1), 0.0),
        (BagMode::Mean, _) => kept.sum_axis(1) / present.sum_axis(1).clamp_min(1).cast(table.dtype()),
        (_, Some(weights)) => (kept * weights.unsqueeze(-1)).sum_axis(1),
        _ => kept.sum_axis(1),
    }
}

#[test]
fn bags_and_their_dense_and_sparse_gradients_match_ordinary_ops() {
    let ids = Tensor::new([[1i64, 4, 1], [2, 0, 3], [2, 2, 2], [5, 2, 5]]);
    let modes = [(BagMode::Sum, true), (BagMode::Sum, false), (BagMode::Mean, false), (BagMode::Max, false)];
    for ((mode, is_weighted), padding) in modes.into_iter().flat_map(|mode| [(mode, None), (mode, Some(2))]) {
        // Padding is left out, whatever its row holds. The numbers are exact in every dtype.
        let is_padding = Tensor::arange(6).eq(padding.unwrap_or(-1)).unsqueeze(1);
        let [table, weights, g] =
            [([6, 45], 1), ([4, 3], 2), ([4, 45], 3)].map(|(shape, seed)| (seeded(&shape, seed) * 4.0).round() / 4.0);
        let table = (table + Tensor::arange(6).unsqueeze(1).cast(DType::F64) / 32.0)
            .masked_fill(is_padding, f64::NAN)
            .with_grad();
        let want = plain_bags(&table, &ids, mode, is_weighted.then_some(&weights), padding);
        let want_gradient = grad(&(&want * &g).sum(), &[&table]).remove(0);
        for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 1e-6), (DType::BF16, 2e-2), (DType::F16, 2e-3)] {
            for (is_sparse, learns_weights) in [(false, false), (true, false), (true, true)] {
                let mut layer = EmbeddingBag::new(6, 45).mode(mode).with_weight(Param::new(table.detach().cast(dtype)));
                layer = padding.into_iter().fold(layer, EmbeddingBag::padding_idx).sparse_grad(is_sparse);
                let weights = if learns_weights { weights.cast(dtype).with_grad() } else { weights.cast(dtype) };
                let got = if is_weighted { layer.forward_weighted(&ids, &weights) } else { layer.forward(&ids) };
                (&got * g.cast(dtype)).sum().backward();
                let case = (mode, is_weighted, padding, dtype, is_sparse, learns_weights);
                assert_close(&got, &values(&want), tolerance, case);
                assert_close(&layer.weight().grad().unwrap(), &values(&want_gradient), tolerance, case);
            }
        }
    }
}

#[test]
fn a_bag_refuses_an_id_that_would_wrap_or_end_it() {
    for id in [-1i64, 6, 1 << 32] {
        let (ids, facts) = (Tensor::new([[0, id]]), ["embedding", &format!("index {id} is out of range for size 6")]);
        assert_refused(&facts, || Tensor::ones([6, 2]).embedding_bag(&ids, BagMode::Sum, None, None));
        assert_refused(&facts, || EmbeddingBag::new(6, 2).sparse_grad(true).forward(&ids));
    }
}
