//! Kinds of numerical fault that people have met in other libraries, each cut down to a small input.

use sintered::BatchNormOptions;
use sintered::prelude::*;

use crate::checks::{assert_close, seeded, values};

type Unary = fn(&Tensor) -> Tensor;

/// Compares `f` and its slope at five points, repeated so that both vector bodies and tails see each.
#[track_caller]
fn check_activation(f: Unary, y: [f64; 5], slope: [f64; 5]) {
    for (dtype, copies) in [(DType::F32, 1), (DType::F32, 13), (DType::F64, 13)] {
        let x = Tensor::new([-100.0, -14.0, 0.0, 14.0, 100.0]).cast(dtype).repeat(copies).with_grad();
        assert_close(&f(&x), &y.repeat(copies), 1e-5, dtype);
        assert_close(&grad(&f(&x).sum(), &[&x])[0], &slope.repeat(copies), 1e-5, dtype);
    }
}

#[test]
fn activations_are_right_at_the_extremes_and_at_zero() {
    let logistic = [0.0, 8.3e-7, 0.5, 0.999999, 1.0];
    check_activation(Tensor::tanh, [-1.0, -1.0, 0.0, 1.0, 1.0], [0.0, 0.0, 1.0, 0.0, 0.0]);
    check_activation(Tensor::gelu_tanh, [0.0, 0.0, 0.0, 14.0, 100.0], [0.0, 0.0, 0.5, 1.0, 1.0]);
    check_activation(Tensor::sigmoid, logistic, [0.0, 8.3e-7, 0.25, 8.3e-7, 0.0]);
    check_activation(Tensor::softplus, [0.0, 8.3e-7, std::f64::consts::LN_2, 14.000001, 100.0], logistic);
    check_activation(|x| x.elu(1), [-1.0, -0.999999, 0.0, 14.0, 100.0], [0.0, 8.3e-7, 1.0, 1.0, 1.0]);
    check_activation(Tensor::silu, [0.0, -1.164e-5, 0.0, 13.999989, 100.0], [0.0, -1.081e-5, 0.5, 1.000011, 1.0]);
    assert_eq!(Tensor::new(20.0f32).softplus_with(5, 20).item(), 20.0);
}

#[test]
fn no_activation_or_slope_overflows_on_large_inputs() {
    let activations: [Unary; 13] = [
        Tensor::tanh,
        Tensor::erf,
        Tensor::gelu,
        Tensor::gelu_tanh,
        Tensor::sigmoid,
        Tensor::log_sigmoid,
        Tensor::softplus,
        Tensor::silu,
        Tensor::mish,
        Tensor::hardswish,
        |x| x.elu(1),
        |x| x.softmax(0),
        |x| x.log_softmax(0),
    ];
    for (index, f) in activations.into_iter().enumerate() {
        for (dtype, size) in [(DType::F32, 90.0), (DType::F32, 1e12), (DType::F16, 2e4), (DType::F64, 1e12)] {
            let x = Tensor::new([-size, size]).cast(dtype).repeat(9).with_grad();
            let slope = Backward::weighted([(&f(&x), &x.ones_like())]).grad(&[&x]).remove(0);
            assert!(Tensor::cat(&[f(&x), slope], 0).is_finite().all().to_vec::<bool>()[0], "{index} at {size} {dtype}");
        }
    }
}

#[test]
fn reductions_follow_strides_and_offsets() {
    let t = Tensor::new([[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]]).t();
    assert_eq!(t.sum_axis(-1).to_vec::<f32>(), [5.0, 7.0, 9.0]);
    assert_eq!(t.mean_axis(-1).to_vec::<f32>(), [2.5, 3.5, 4.5]);
    assert_eq!(t.prod_axis(-1).to_vec::<f32>(), [4.0, 10.0, 18.0]);
    let s = Tensor::new([[1.0f32, 2.0, 3.0], [9.0, 7.0, 8.0]]).narrow(0, 1, 1);
    assert_eq!([s.argmin(-1).item(), s.argmax(-1).item()], [1.0, 0.0]);
    assert_eq!(s.argsort(-1).to_vec::<i64>(), [1, 2, 0]);
}

#[test]
fn every_op_gives_a_view_what_it_gives_a_copy() {
    let ops: [Unary; 16] = [
        |x| x.exp() * x,
        |x| x.var_axis([0, 3]),
        |x| x.max_axis(2),
        |x| x.argmax(1),
        |x| x.argmin([2, 3]),
        |x| x.softmax(1) + x.log_softmax(-1),
        |x| x.matmul(&x.t()),
        |x| x.conv2d(x, Some(&x.flatten_from(1).select(1, 1)), ConvOptions::new().padding(1)),
        |x| x.max_pool2d(2) + x.avg_pool2d(2),
        |x| x.batch_norm(None, None, None, BatchNormOptions::new().training(true)),
        |x| x.index_select(2, &[3, 0, 3]),
        |x| x.gather(3, &x.gt(0).cast(DType::I64)),
        |x| x.scatter_add(1, &x.gt(0).cast(DType::I32), x),
        |x| cross_entropy(x, &x.select(1, 0).gt(0).cast(DType::U8)),
        |x| Tensor::cat(&[x, x], 2),
        |x| x.cast(DType::F16).flatten(),
    ];
    let base = seeded(&[4, 5, 6, 9, 2], 1).cast(DType::F32);
    let whole = base.select(-1, 0).contiguous();
    let views = [
        base.select(-1, 1),
        whole.narrow(0, 1, 3),
        whole.narrow(3, 2, 5),
        whole.permute([0, 3, 1, 2]).narrow(0, 2, 2),
        whole.permute([3, 2, 1, 0]),
        whole.narrow(2, 1, 1).expand([4, 5, 6, 9]),
    ];
    for (view, x) in views.iter().enumerate() {
        let copy = Tensor::from_vec(x.to_vec::<f32>(), x.shape());
        for (index, op) in ops.iter().enumerate() {
            assert_close(&op(x), &values(&op(&copy)), 1e-4, ("view", view, "op", index));
        }
    }
}

#[test]
fn a_deep_graph_is_walked_and_dropped_on_a_small_stack() {
    let chain = |x: &Tensor| (0..200_000).fold(x.clone(), |y, _| y + 1);
    let work = move || {
        let x = Tensor::new(1.0f32).with_grad();
        let y = chain(&x);
        assert_eq!([y.item(), grad(&y, &[&x])[0].item()], [200_001.0, 1.0]);
        drop(chain(&x));
        // Here each node also saves a tensor.
        drop((0..100_000).fold(x.clone(), |y, _| y * &x));
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(work).unwrap().join().unwrap();
}

#[test]
fn a_shared_node_is_walked_once() {
    let x = Tensor::new(1.0f32).with_grad();
    let y = (0..60).fold(x.clone(), |y, _| (&y + &y) * 0.5);
    assert_eq!([y.item(), grad(&y, &[&x])[0].item()], [1.0, 1.0]);
}

#[test]
fn long_sums_do_not_stall() {
    let ones = Tensor::ones([20_000_000, 2]);
    assert_eq!(ones.sum_axis(0).to_vec::<f32>(), [2e7; 2]);
    assert_eq!(ones.mean_axis(0).to_vec::<f32>(), [1.0; 2]);
    let tenths = Tensor::full(10_000_000, 0.1);
    assert_close(&tenths.sum(), &[1e6], 1e-5, "sum");
    assert_close(&(tenths.mean() * 10), &[1.0], 1e-5, "mean");
    for dtype in [DType::F16, DType::BF16] {
        assert_eq!(Tensor::ones(4096).cast(dtype).sum().item(), 4096.0);
        assert_eq!(Tensor::full(4096, 100).cast(dtype).mean().item(), 100.0);
    }
}

#[test]
fn long_sums_inside_other_ops_do_not_stall() {
    const LEN: usize = 1 << 21;
    for (dtype, len, tolerance) in [(DType::F32, LEN, 1e-4), (DType::F16, 1 << 14, 2e-3), (DType::BF16, 1 << 14, 1e-2)]
    {
        let tenths = Tensor::full(len, 0.1).cast(dtype);
        let (one, firsts) = (tenths.new_ones(1).with_grad(), Tensor::full(len, 0));
        let sums = [
            grad(&(&one * &tenths).sum(), &[&one]).remove(0),
            tenths.matmul(&tenths.ones_like()),
            tenths.new_zeros(1).index_add(0, &firsts, &tenths),
            tenths.reshape([1, 1, len]).avg_pool2d((1, len)) * len,
            tenths.softmax(0).narrow(0, 0, 1).cast(DType::F64).reciprocal() * 0.1,
            cross_entropy(&tenths.new_zeros([len, 2]), &firsts).cast(DType::F64) * (0.1 * len as f64 / 2f64.ln()),
        ];
        for (index, sum) in sums.iter().enumerate() {
            assert_close(sum, &[0.1 * len as f64], tolerance, (dtype, index));
        }
    }
}

#[test]
fn a_large_mean_does_not_spoil_a_variance() {
    let x = Tensor::new([40000.0f32, 40001.0, 40002.0, 40003.0]);
    assert_close(&x.var(), &[1.666667], 1e-5, "var");
    let columns = x.unsqueeze(1).repeat([5000, 19]);
    assert_close(&columns.var_with(0, 0.0), &[1.25; 19], 1e-5, "columns");
    assert_close(&columns.t().contiguous().std_with(1, 0.0), &[1.25f64.sqrt(); 19], 1e-5, "rows");

    let normalised = |x: &Tensor| x.batch_norm(None, None, None, BatchNormOptions::new().training(true));
    assert_close(&normalised(&x.unsqueeze(1)), &[-1.341635, -0.447212, 0.447212, 1.341635], 1e-5, "batch norm");
    assert_eq!(normalised(&Tensor::full([256, 1], 1234.0)).to_vec::<f32>(), [0.0; 256]);
}
