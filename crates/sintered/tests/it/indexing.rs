//! Indexing, pooling and losses on every dtype, at their edges, and on bad input.

use sintered::ErrorKind;
use sintered::prelude::*;

use crate::checks::{assert_close, assert_refused, values};

#[test]
fn every_dtype_can_be_indexed_by_every_integer_dtype() {
    let numbers = [DType::F32, DType::F64, DType::BF16, DType::F16, DType::I64, DType::I32, DType::U8];
    for (dtype, index_dtype) in numbers.into_iter().flat_map(|a| numbers[4..].iter().map(move |&b| (a, b))) {
        let x = Tensor::new([[1i64, 9, 3], [7, 5, 7]]).cast(dtype);
        let (ids, index) = (Tensor::new([2i64, 0]).cast(index_dtype), Tensor::new([[1i64, 1]]).cast(index_dtype));
        let results = [
            (x.index_select(1, &ids), vec![3, 1, 7, 7]),
            (x.gather(0, &index), vec![7, 5]),
            (x.scatter_add(1, &index, &x), vec![1, 19, 3, 7, 5, 7]),
            (x.scatter(0, &index, &x), vec![1, 9, 3, 1, 9, 7]),
            (x.index_add(-1, &ids, &x.narrow(1, 0, 2)), vec![10, 9, 4, 12, 5, 14]),
        ];
        for (got, want) in results {
            assert_eq!((got.dtype(), got.cast(DType::I64).to_vec::<i64>()), (dtype, want));
        }
        assert_eq!([x.argmax(1), x.argmin(1)].map(|found| found.to_vec::<i64>()), [[1, 0], [0, 1]]);
        assert_eq!(x.argmax([0, 1]).item(), 1.0);
    }
}

#[test]
fn an_index_out_of_range_names_the_op_the_value_and_the_limit() {
    let x = Tensor::zeros([3, 5]);
    let error = x.try_index_select(1, &[0, 7]).unwrap_err();
    assert_eq!(
        (error.kind(), &*error.to_string()),
        (ErrorKind::Value, "index_select: index 7 is out of range for size 5")
    );
    assert_refused(&["gather", "-1", "3"], || x.gather(0, &Tensor::new([[-1i64]])));
    assert_refused(&["scatter_add", "9", "5"], || x.scatter_add(1, &Tensor::new([[9i64]]), &x));
    assert_refused(&["index_add", "empty"], || Tensor::zeros(0).index_add(0, &[0], &Tensor::ones(1)));
    for dtype in [DType::F32, DType::F64, DType::F16] {
        assert_refused(&["cross_entropy", "8", "5"], || cross_entropy(&x.cast(dtype), &Tensor::new([0i64, 8, 1])));
    }
}

#[test]
fn arguments_that_do_not_fit_are_named() {
    let (x, images) = (Tensor::zeros([3, 5]), Tensor::zeros([1, 2, 4, 4]));
    assert_refused(&["index_select", "integers", "f32"], || x.index_select(0, &Tensor::zeros(2)));
    assert_refused(&["gather", "[4, 1]", "[3, 5]"], || x.gather(1, &Tensor::full([4, 1], 0)));
    assert_refused(&["softmax", "float", "i64"], || Tensor::arange(3).softmax(0));
    assert_refused(&["cross_entropy", "[3, 5]", "f32[3]"], || cross_entropy(&x, &Tensor::zeros(3)));
    assert_refused(&["mse_loss", "[3, 1]", "[3]"], || mse_loss(&Tensor::zeros([3, 1]), &Tensor::zeros(3)));
    assert_refused(&["conv2d", "[3, 5]"], || x.conv2d(&images, None, ConvOptions::new()));
    assert_refused(&["conv2d", "2 channels", "3"], || {
        images.conv2d(&Tensor::zeros([1, 3, 1, 1]), None, ConvOptions::new())
    });
    assert_refused(&["conv2d", "2^30"], || {
        images.conv2d(&images, None, ConvOptions::new().dilation(usize::MAX).same_padding())
    });
    assert_refused(&["max_pool2d", "5", "[1, 2, 4, 4]"], || images.max_pool2d(5));
    assert_refused(&["avg_pool2d", "stride", "0"], || images.avg_pool2d(Window::new(2).stride(0)));
    assert_refused(&["adaptive_avg_pool2d", "too large"], || images.adaptive_avg_pool2d(usize::MAX));
}

#[test]
fn masked_logits_have_no_probability_and_no_gradient() {
    for dtype in [DType::F32, DType::F64, DType::BF16] {
        let logits = Tensor::new([[0.0, f64::NEG_INFINITY, 0.0], [f64::NAN; 3]]).cast(dtype).with_grad();
        let loss = cross_entropy(&logits, &Tensor::new([2i64, -100]));
        assert_close(&loss, &[2f64.ln()], 1e-2, dtype);
        assert_close(&grad(&loss, &[&logits])[0], &[0.5, 0.0, -0.5, 0.0, 0.0, 0.0], 1e-6, dtype);
        assert_eq!(values(&logits.softmax(1))[..3], [0.5, 0.0, 0.5]);
    }
}

#[test]
fn the_mean_loss_of_no_samples_is_nan() {
    assert!(cross_entropy(&Tensor::zeros([0, 3]), &Tensor::full(0, 0)).item().is_nan());
    assert!(cross_entropy(&Tensor::zeros([2, 3]), &Tensor::full(2, -100)).item().is_nan());
}

#[test]
fn a_window_that_misses_the_image_gives_minus_infinity_and_no_gradient() {
    for dtype in [DType::F32, DType::F64] {
        let x = Tensor::ones([1, 1, 1]).cast(dtype).with_grad();
        let y = x.max_pool2d(Window::new(2).padding(1).dilation(2));
        assert_eq!([y.item(), grad(&y, &[&x])[0].item()], [f64::NEG_INFINITY, 0.0]);
    }
}
