//! Sorting, scans, searches, distances, the order of an `einsum`, and the gradients of many slices.

use sintered::prelude::*;
use sintered::{gradcheck, profile};
use sintered_core::internal::decompose;
use sintered_ir::op::{Nonzero, Op, OrderStatistics, ProductScan, SearchSorted};

use crate::checks::{assert_close, seeded, values};

fn doubles(shape: &[usize], seed: u64) -> Tensor {
    seeded(shape, seed).cast(DType::F64)
}

fn decomposed(op: impl Into<Op>, inputs: &[&Tensor]) -> Tensor {
    decompose(&op.into(), inputs).unwrap().swap_remove(0)
}

/// Checks the first and second derivatives against finite differences, and compiled against eager.
#[track_caller]
fn assert_derivatives(inputs: &[&Tensor], f: impl Fn(&[Tensor]) -> Tensor + Send + Sync) {
    let gradients = |xs: &[Tensor]| {
        let tracked: Vec<Tensor> = xs.iter().map(Tensor::with_grad).collect();
        let gradients = Backward::new(&f(&tracked).sin().sum()).create_graph(true).grad(&tracked);
        Tensor::cat(&gradients.iter().map(Tensor::flatten).collect::<Vec<_>>(), 0)
    };
    gradcheck(&f, inputs).unwrap();
    gradcheck(|xs| sintered::enable_grad(|| gradients(xs)), inputs).unwrap();
    let inputs: Vec<Tensor> = inputs.iter().map(|&x| x.clone()).collect();
    let first_order = |xs: &Vec<Tensor>| {
        let tracked: Vec<Tensor> = xs.iter().map(Tensor::with_grad).collect();
        Tensor::cat(&grad(&f(&tracked).sin().sum(), &tracked).iter().map(Tensor::flatten).collect::<Vec<_>>(), 0)
    };
    let want = values(&gradients(&inputs));
    assert_close(&first_order(&inputs), &want, 1e-9, "eager");
    assert_close(&compile(first_order).call(&inputs), &want, 1e-9, "compiled");
}

#[test]
fn a_layout_changes_no_sort_scan_or_median() {
    let x = (seeded(&[3, 4, 5, 6], 1) * 5).round();
    let strided = x.permute([2, 0, 3, 1]).contiguous().permute([1, 3, 0, 2]);
    for dtype in [DType::F32, DType::BF16, DType::I32] {
        for axis in 0..4 {
            let results = |x: &Tensor| {
                let (x, (sorted, order)) = (x.cast(dtype), x.cast(dtype).sort(axis));
                assert_eq!(values(&x.gather(axis, &order)), values(&sorted));
                assert_eq!(values(&x.median(axis)), values(&sorted.select(axis, (x.size(axis) - 1) / 2)));
                [order, x.topk(2, axis).1, x.cumsum(axis), x.cumprod(axis)].map(|y| (y.shape().to_vec(), values(&y)))
            };
            assert_eq!(results(&strided), results(&x), "{dtype}, axis {axis}");
        }
    }
}

#[test]
fn decompositions_give_what_kernels_give() {
    let x = (seeded(&[7, 9], 2) * 3).round();
    let with_nans = x.masked_fill(seeded(&[7, 9], 3).gt(0.8), f64::NAN);
    let middle = with_nans.gather(1, &decomposed(OrderStatistics { first: 4, count: 1 }, &[&with_nans]));
    assert_eq!(format!("{}", middle.squeeze(1)), format!("{}", with_nans.median(1)));
    assert_eq!(values(&decomposed(ProductScan { axis: 1 }, &[&x])), values(&x.cumprod(1)));
    let sorted = with_nans.sort(1).0;
    for (right, found) in [(false, sorted.searchsorted(&with_nans)), (true, sorted.searchsorted_right(&with_nans))] {
        assert_eq!(values(&decomposed(SearchSorted { right }, &[&sorted, &with_nans])), values(&found));
    }
    for size in [0, 5, 70] {
        assert_eq!(
            values(&decomposed(Nonzero { size, fill: -7 }, &[&x.gt(0)])),
            values(&x.gt(0).nonzero_static(size, -7))
        );
    }
}

#[test]
fn nonzero_with_a_fixed_size_compiles() {
    let positions = compile(|x: &Tensor| x.nonzero_static(2, -1));
    let call = |x: [[f32; 2]; 2]| positions.call(&Tensor::new(x)).to_vec::<i64>();
    assert_eq!(call([[0.0, f32::NAN], [3.0, 4.0]]), [0, 1, 1, 0]);
    assert_eq!(call([[-0.0, 0.0], [0.0, 1.0]]), [1, 1, -1, -1]);
    assert_eq!(positions.stats().traces(), 1);
    assert_eq!(Tensor::zeros([0, 3]).nonzero_static(1, 9).to_vec::<i64>(), [9, 9]);
    assert_eq!(Tensor::new(1.0).nonzero().shape(), [1, 0]);
}

#[test]
fn a_running_product_is_differentiated_at_zeros() {
    let x = doubles(&[3, 6], 4).masked_fill(Tensor::arange(18).remainder(4).eq(1).reshape([3, 6]), 0);
    for axis in [0, 1] {
        assert_derivatives(&[&x], |x| x[0].cumprod(axis));
    }
}

#[test]
fn distances_have_their_derivatives_in_every_order() {
    for p in [0.5, 1.0, 2.0, 3.0, f64::INFINITY] {
        for (a, b) in [(doubles(&[7, 2], 5), doubles(&[6, 2], 6)), (doubles(&[2, 1, 3, 2], 7), doubles(&[2, 2, 2], 8))]
        {
            let plain = (a.unsqueeze(-2) - b.unsqueeze(-3)).vector_norm(-1, p);
            assert_eq!(a.cdist(&b, p).shape(), plain.shape());
            assert_close(&a.cdist(&b, p), &values(&plain), 1e-12, p);
            assert_derivatives(&[&a, &b], |x| x[0].cdist(&x[1], p));
        }
    }
}

#[test]
fn near_points_keep_their_distance_and_equal_ones_get_no_gradient() {
    let far = (seeded(&[40, 8], 9).cast(DType::F32) + 1000).with_grad();
    let moved = far.detach() + Tensor::new([0.0f32, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0 / 1024.0]);
    assert_eq!(values(&far.cdist(&moved, 2.0).diagonal()), [1.0 / 1024.0; 40]);
    assert_eq!(values(&grad(&far.cdist(&far, 2.0).diagonal().sum(), &[&far])[0]), [0.0; 320]);
}

#[test]
fn distances_in_several_tiles_equal_those_of_each_part() {
    let (a, b) = (seeded(&[512, 32], 10), seeded(&[300, 32], 11).with_grad());
    let (whole, part) = (a.cdist(&b, 3.0), a.cdist(&b.narrow(0, 250, 50), 3.0));
    assert_close(&whole.narrow(1, 250, 50), &values(&part), 1e-6, "distances");
    let [whole, part] = [whole, part].map(|y| grad(&y.sum(), &[&b])[0].narrow(0, 250, 50));
    assert_close(&whole, &values(&part), 1e-4, "gradient");
}

#[test]
fn empty_and_single_operands_give_what_pytorch_does() {
    assert_eq!(values(&Tensor::ones([1, 0]).cdist(&Tensor::ones([2, 0]), f64::INFINITY)), [0.0; 2]);
    assert_eq!(Tensor::ones([5, 0, 10]).flip(0).shape(), [5, 0, 10]);
    assert_eq!(Tensor::new(2.0f32).cosine_similarity(&Tensor::new(-4.0f32), 0).item(), -1.0);
}

#[test]
fn a_long_bincount_counts_every_element() {
    let ids = Tensor::arange(100_003).remainder(7);
    assert_eq!(ids.bincount(None, 8).to_vec::<i64>(), [14_287, 14_286, 14_286, 14_286, 14_286, 14_286, 14_286, 0]);
    let sums = ids.cast(DType::I32).bincount(Some(&ids.cast(DType::F32)), 0);
    assert_eq!(values(&sums), (0..7).map(|id| 14_286.0 * f64::from(id)).collect::<Vec<_>>());
}

#[test]
fn einsum_multiplies_in_a_cheap_order() {
    // From left to right, the first product would have 2⁴⁰ elements.
    let (x, w) = (Tensor::ones([1024, 1024]), Tensor::eye(1024));
    assert_eq!(Tensor::einsum("ia,jb,ab->", &[&x, &x, &w]).item(), f64::from(1 << 30));

    let sizes = [2, 7, 3, 6, 2, 5, 4, 3];
    let chain: Vec<Tensor> = (0..7).map(|at| doubles(&sizes[at..at + 2], at as u64)).collect();
    let want = chain[1..].iter().fold(chain[0].clone(), |product, x| product.matmul(x));
    let shuffled = [3, 0, 6, 2, 5, 1, 4].map(|at| &chain[at]);
    assert_close(&Tensor::einsum("de,ab,gh,cd,fg,bc,ef->ah", &shuffled), &values(&want), 1e-12, "a chain");
}

type Slicing = fn(&Tensor) -> Vec<Tensor>;

const SLICINGS: [Slicing; 5] = [
    |x| (0..x.size(0)).map(|row| x.select(0, row)).collect(),
    |x| (1..x.size(0)).step_by(3).rev().map(|row| x.narrow(0, row, 1)).chain([x.clone()]).collect(),
    |x| (0..x.size(0) - 2).map(|row| x.narrow(0, row, 3)).collect(),
    |x| (0..x.size(0)).flat_map(|row| [x.select(0, row / 2), x.narrow(0, row, 0)]).collect(),
    |x| vec![x.slice_axis(0, 1.., 5), x.select(1, 0), x.slice_axis(0, .., 7), x.select(1, 2)],
];

fn weighted_total(slices: &[Tensor]) -> Tensor {
    Tensor::stack(&slices.iter().zip(1..).map(|(x, weight)| (x * weight).sin().sum()).collect::<Vec<_>>(), 0).sum()
}

#[test]
fn the_gradients_of_many_slices_add_up() {
    for slicing in SLICINGS {
        assert_derivatives(&[&doubles(&[9, 3], 12)], |x| weighted_total(&slicing(&x[0])));
    }
}

#[test]
fn slices_in_a_loop_make_a_few_passes_over_the_whole() {
    let x = seeded(&[96, 5], 13).with_grad();
    for slicing in SLICINGS {
        let total = weighted_total(&slicing(&x));
        let (_, profile) = profile(|| grad(&total, &[&x]));
        let on_whole = profile.kernels().iter().filter(|kernel| kernel.name().contains("[96, 5]"));
        let passes: usize = on_whole.map(|kernel| kernel.calls()).sum();
        assert!((1..=12).contains(&passes), "{profile}");
    }
}
