//! A result that is a view of an argument, or a broadcast, is not written out.

use sintered::prelude::*;
use sintered::profile;

use crate::checks::values;

#[test]
fn views_of_arguments_run_no_kernel_and_keep_their_place_among_the_results() {
    let f = |x: &Tensor| vec![x.t(), x + 1.0, x.narrow(1, 1, 2).select(0, 1), x.clone(), x.narrow(0, 2, 0), x * 2.0];
    let compiled = compile(f);
    for start in [0.0, 10.0] {
        let x = (Tensor::arange(9).cast(DType::F32) + start).reshape([3, 3]).narrow(0, 1, 2);
        for (got, want) in compiled.call(&x).iter().zip(f(&x)) {
            assert_eq!((got.shape(), values(got)), (want.shape(), values(&want)));
        }
    }
    assert_eq!(compiled.explain(&Tensor::ones([2, 3])).unwrap().kernels(), ["map", "map"]);
}

#[test]
fn a_value_that_several_results_view_is_written_once() {
    let f = |x: &Tensor| {
        let y = x * 2.0;
        vec![y.select(0, 1), x.t(), y.t(), x + 1.0, y]
    };
    let (compiled, x) = (compile(f), Tensor::new([[1f32, 2.0], [3.0, 4.0]]));
    for (got, want) in compiled.call(&x).iter().zip(f(&x)) {
        assert_eq!((got.shape(), values(got)), (want.shape(), values(&want)));
    }
    assert_eq!(compiled.explain(&x).unwrap().kernels(), ["map", "map"]);
}

#[test]
fn a_broadcast_result_or_gradient_takes_no_memory_for_its_copies() {
    let wide = compile(|x: &Tensor| (x * 2.0).narrow(0, 1, 2).expand([1usize << 40, 2]));
    assert_eq!(values(&wide.call(&Tensor::new([1f32, 2.0, 3.0])).select(0, -1)), [4.0, 6.0]);

    let (mean, x) = (compile(|x: &Tensor| x.mean()), Tensor::ones([4, 250]).with_grad());
    let y = mean.call(&x);
    let (g, times) = profile(|| grad(&y, &[&x]).remove(0));
    assert_eq!(g.to_vec::<f32>(), [0.001; 1000]);
    assert!(times.kernels().iter().all(|kernel| !kernel.name().contains("250")), "{times}");
}

#[test]
fn a_view_that_is_returned_is_differentiated_and_does_not_follow_later_updates() {
    let w = Param::new(Tensor::new([1f32, 2.0]));
    let opt = Sgd::new([&w], 1.0);
    let step = compile(|x: &Tensor| {
        let old = w.tensor().detach().expand([2, 2]);
        opt.zero_grad();
        w.tensor().sum().backward();
        opt.step();
        (old, x.unsqueeze(0))
    });
    let (old, seen) = step.call(&w.tensor().detach());
    step.call(&Tensor::zeros([2]));
    assert_eq!([values(&old), values(&seen)], [vec![1.0, 2.0, 1.0, 2.0], vec![1.0, 2.0]]);

    let x = Tensor::ones([2, 2]).with_grad();
    let y = compile(|x: &Tensor| x.t()).call(&x) * Tensor::new([[1f32, 2.0], [3.0, 4.0]]);
    assert_eq!(values(&grad(&y.sum(), &[&x])[0]), [1.0, 3.0, 2.0, 4.0]);
}
