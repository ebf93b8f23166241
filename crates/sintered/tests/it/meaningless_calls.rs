//! Calls that have no meaning are refused by name, as PyTorch refuses them.

use sintered::prelude::*;

use crate::checks::assert_refused;

const NONE: [i64; 0] = [];

#[test]
fn empty_lists_are_refused() {
    let x = Tensor::ones([2, 1]);
    assert_refused(&["roll", "at least one shift"], || x.roll(NONE, NONE));
    assert_refused(&["unflatten", "at least one size"], || x.unflatten(1, NONE));
    assert_refused(&["interpolate", "at least one axis"], || x.interpolate(NONE, Interpolation::Nearest));
    assert_refused(&["Ema", "no parameters"], || Ema::new(Vec::<Param>::new(), 0.5));
    assert_refused(&["grad", "at least one"], || grad(&x.with_grad().sum(), &[&x; 0]));
    assert_refused(&["grad", "depends on nothing"], || Backward::weighted([]).grad(&[&x.with_grad()]));
}

#[test]
fn sizes_of_zero_are_refused_where_they_leave_nothing_to_compute() {
    let (x, images) = (Tensor::ones([3]), Tensor::ones([1, 2, 4, 4]));
    let options = ConvOptions::new();
    assert_refused(&["multinomial", "at least 1"], || x.multinomial(0, true));
    assert_refused(&["conv2d", "[0, 2, 1, 1]"], || images.conv2d(&Tensor::ones([0, 2, 1, 1]), None, options));
    assert_refused(&["conv_transpose2d", "[2, 0, 1, 1]"], || {
        images.conv_transpose2d(&Tensor::ones([2, 0, 1, 1]), None, options)
    });
    assert_refused(&["Lstm", "input size"], || Lstm::new(0, 3));
    assert_refused(&["group_norm", "more than one value"], || x.unsqueeze(0).group_norm(3, None, None, 1e-5));
    assert_refused(&["vector_norm", "no elements"], || Tensor::zeros([0]).vector_norm(0, -1.0));
}

#[test]
fn negative_and_nan_settings_are_refused() {
    let x = Tensor::ones([2, 4, 4]);
    for wrong in [-1.0, f64::NAN] {
        let shown = &wrong.to_string()[..];
        assert_refused(&["cdist", shown], || x.cdist(&x, wrong));
        assert_refused(&["is_close", shown], || x.is_close(&x, wrong, 0.0));
        assert_refused(&["is_close", shown], || x.allclose(&x, 0.0, wrong));
        assert_refused(&["cosine_similarity", shown], || x.cosine_similarity_with(&x, 0, wrong));

        let rate = Hyper::new(0.5);
        let drop = compile(|x: &Tensor| x.dropout(&rate));
        drop.call(&x);
        rate.set(wrong);
        assert_refused(&["dropout", "from 0 to 1"], || x.dropout(&rate));
        assert_refused(&["from 0 to 1"], || drop.call(&x));
    }
    assert_refused(&["layer_norm", "eps", "NaN"], || x.layer_norm([4], None, None, f64::NAN));
    assert_refused(&["group_norm", "eps", "NaN"], || x.group_norm(2, None, None, f64::NAN));
    assert_refused(&["momentum", "NaN"], || BatchNorm1d::new(4).momentum(f64::NAN).forward(&x));
    assert_refused(&["scale", "NaN"], || AttentionOptions::new().scale(f64::NAN));
    assert_refused(&["TripletMarginLoss", "eps"], || TripletMarginLoss::new().eps(f64::NAN));
    assert_refused(&["Normal", "means"], || Normal::new(&(&x * f64::NAN), &x));
    assert_refused(&["Normal", "values"], || Normal::new(&x, &x).log_prob(&(&x * f64::NAN)));
    assert_refused(&["arange", "do not lead"], || Tensor::arange((0.5, 0.0, 1.0)));
    assert_refused(&["arange", "do not lead"], || Tensor::arange((0.0, 1.0, f64::INFINITY)));
}

#[test]
fn nesterov_momentum_needs_momentum_and_no_dampening() {
    let w = Param::new(Tensor::ones([1]));
    w.set_grad(Tensor::ones([1]));
    let nesterov = || Sgd::new([&w], 0.1).nesterov(true);
    assert_refused(&["Nesterov", "needs a momentum"], || nesterov().step());
    let dampened = nesterov().momentum(0.9).dampening(0.5);
    assert_refused(&["Nesterov", "dampening"], || compile(|(): &()| dampened.step()).call(&()));
    assert_eq!(w.tensor().item(), 1.0);
}

#[test]
fn a_number_beyond_the_range_of_a_dtype_is_refused_as_a_filling() {
    let cases =
        [(DType::I64, f64::NAN), (DType::I32, 3e9), (DType::U8, 300.0), (DType::F16, -1e9), (DType::F32, 1e300)];
    for (dtype, value) in cases {
        let (x, range) = (Tensor::ones([2]).cast(dtype), &format!("beyond the range of {dtype}")[..]);
        assert_refused(&["full_like", range], || x.full_like(value));
        assert_refused(&["masked_fill", range], || x.masked_fill(x.gt(0), value));
        assert_refused(&["pad", range], || x.pad([1, 1], PadMode::Constant(value)));
    }
    let x = Tensor::ones([1]).cast(DType::F16);
    assert_eq!([65504.0, f64::NEG_INFINITY].map(|value| x.full_like(value).item()), [65504.0, f64::NEG_INFINITY]);
    assert_eq!(Tensor::full([1], i64::MAX).to_vec::<i64>(), [i64::MAX]);
}
