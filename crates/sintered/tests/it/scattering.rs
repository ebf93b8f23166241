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

#[test]
fn bags_on_the_sparse_product_match_those_that_gather() {
    let ids = Tensor::new([[1i64, 4, 1], [2, 0, 3], [2, 2, 2], [5, 2, 5]]);
    for (mode, is_weighted) in
        [(BagMode::Sum, true), (BagMode::Sum, false), (BagMode::Mean, false), (BagMode::Max, false)]
    {
        for padding in [None, Some(2)] {
            let results = |dtype| {
                // Padding is left out, whatever its row holds.
                let is_padding = Tensor::arange(6).eq(padding.unwrap_or(-1)).unsqueeze(1);
                let table = seeded(&[6, 19], 1).masked_fill(is_padding, f64::NAN).cast(dtype).with_grad();
                let weights = seeded(&[4, 3], 2).cast(dtype).with_grad();
                let y = table.embedding_bag(&ids, mode, is_weighted.then_some(&weights), padding);
                let gradients = grad(&(y.sin().sum() + weights.sum()), &[&table, &weights]);
                let of_weights = gradients[1].masked_fill(ids.eq(padding.unwrap_or(-1)), 0.0);
                Tensor::cat(&[y.flatten(), gradients[0].flatten(), of_weights.flatten()], 0)
            };
            let got = results(DType::F32);
            assert!(values(&got).iter().all(|value| value.is_finite()));
            assert_close(&got, &values(&results(DType::F64)), 1e-5, (mode, is_weighted, padding));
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
