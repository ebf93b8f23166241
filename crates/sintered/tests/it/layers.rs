//! Layers: their initialisation, their state and their refusals.

use sintered::prelude::*;

use crate::checks::{assert_near, assert_refused, values};

#[test]
fn weights_fill_pytorchs_range() {
    manual_seed(0);
    let (linear, conv) = (Linear::new(100, 400), Conv2d::new(8, 400, (5, 10)).groups(4));
    assert_eq!(conv.weight().shape(), [400, 2, 5, 10]);
    for (name, param) in (linear, conv).parameters() {
        let (values, bound) = (param.tensor(), 0.1);
        let largest = values.abs().max().item();
        assert!(largest <= bound + 1e-7 && largest > 0.95 * bound, "{name} reaches {largest}");
        assert!(values.mean().item().abs() < 0.15 * bound, "{name} is not centred");
    }
}

#[test]
fn weights_depend_on_the_order_of_building_and_not_of_reading() {
    let draw = |order: [usize; 2]| {
        manual_seed(1);
        let (layers, mut values) = ([Linear::new(3, 3), Linear::new(3, 3)], [vec![], vec![]]);
        for index in order {
            values[index] = layers[index].weight().tensor().to_vec::<f32>();
        }
        (values, Tensor::rand([1]).item())
    };
    let (values, next) = draw([0, 1]);
    assert_ne!(values[0], values[1]);
    assert_eq!((values, next), draw([1, 0]));
}

#[test]
fn batch_norm_refuses_one_value_a_channel_and_keeps_its_state() {
    let (norm, x) = (BatchNorm1d::new(2), Tensor::new([[1.0f32, 2.0]]));
    assert_refused(&["batch_norm", "[1, 2]"], || norm.forward(&x));
    let state = norm.state_dict();
    assert_near(&state["running_mean"], &[0.0, 0.0]);
    assert_near(&state["running_var"], &[1.0, 1.0]);
    assert_eq!(state["num_batches_tracked"].item(), 0.0);
    assert_near(&evaluating(|| norm.forward(&x)), &[0.999995, 1.999990]);

    let norm = BatchNorm2d::new(1);
    assert_near(&norm.forward(&Tensor::new([[[[1.0f32, 3.0]]]])), &[-0.999995, 0.999995]);
    assert_near(&norm.running_mean().unwrap().tensor(), &[0.2]);
    assert_near(&norm.running_var().unwrap().tensor(), &[1.1]);
    assert_eq!(norm.state_dict()["num_batches_tracked"].item(), 1.0);
}

#[test]
fn batch_norm_without_state_uses_the_batch_in_evaluation() {
    let norm = BatchNorm1d::new(1).without_affine().without_running_stats().eps(3.0);
    norm.eval();
    assert!(norm.state_dict().is_empty());
    assert_near(&norm.forward(&Tensor::new([[1.0f32], [3.0]])), &[-0.5, 0.5]);
}

#[test]
fn a_chain_of_layers_equals_its_ops() {
    manual_seed(2);
    let conv = Conv2d::new(2, 4, 3).stride(2).padding(2).dilation(2).groups(2);
    let (x, weight, bias) = (Tensor::randn([3, 2, 15, 15]), conv.weight().tensor(), conv.bias().unwrap().tensor());
    let expected = x.conv2d(&weight, Some(&bias), ConvOptions::new().stride(2).padding(2).dilation(2).groups(2));
    let expected = expected.leaky_relu(0.1).max_pool2d(2).gelu_tanh().avg_pool2d(2).adaptive_avg_pool2d((2, 1));
    let pooled = Sequential::new().then(conv).then(LeakyRelu::new(0.1)).then(MaxPool2d::new(2)).then(Gelu::tanh());
    let chain =
        pooled.then(AvgPool2d::new(2)).then(AdaptiveAvgPool2d::new((2, 1))).then(Flatten).then(Softmax::new(-1));
    assert_eq!(chain.forward(&x).to_vec::<f32>(), expected.flatten_from(1).softmax(-1).to_vec::<f32>());
}

#[test]
fn activations_with_settings_use_them() {
    let x = Tensor::new([[-2.0f32, 0.5], [3.0, -4.0]]);
    assert_near(&Hardtanh::new(-1.0, 2.0).forward(&x), &[-1.0, 0.5, 2.0, -1.0]);
    assert_near(&Softplus::new().beta(2.0).threshold(0.9).forward(&x), &[0.009075, 0.5, 3.0, 0.000168]);
    assert_near(&Glu::new(0).forward(&x), &[-1.905148, 0.008993]);
    assert_near(&PRelu::new(1).forward(&x), &[-0.5, 0.5, 3.0, -1.0]);

    let prelu = PRelu::new(2);
    prelu.forward(&x.unsqueeze(-1)).sum().backward();
    assert_near(&prelu.weight().grad().unwrap(), &[-2.0, -4.0]);
}

#[test]
fn reshape_keeps_the_batch_axis_even_when_it_is_empty() {
    for batch in [0, 3] {
        assert_eq!(Reshape::new((2, -1)).forward(&Tensor::ones([batch, 4, 3])).shape(), [batch, 2, 6]);
    }
}

#[test]
fn channel_dropout_drops_whole_channels_anew_on_each_call() {
    manual_seed(3);
    let cases: [(Box<dyn Layer>, &[usize]); 3] = [
        (Box::new(Dropout1d::new(0.75)), &[400, 6]),
        (Box::new(Dropout2d::new(0.75)), &[20, 20, 2, 3]),
        (Box::new(Dropout3d::new(0.75)), &[20, 20, 1, 2, 3]),
    ];
    for (layer, shape) in cases {
        let (x, compiled) = (Tensor::ones(shape), compile(|x: &Tensor| layer.forward(x)));
        let draws = [layer.forward(&x), compiled.call(&x), compiled.call(&x)];
        let sums = draws.map(|y| values(&y.reshape([400, 6]).sum_axis(1)));
        for sums in &sums {
            assert!(sums.iter().all(|sum| [0.0, 24.0].contains(sum)));
            assert!((70..130).contains(&sums.iter().filter(|&&sum| sum > 0.0).count()));
        }
        assert_ne!(sums[1], sums[2]);
        layer.eval();
        assert_eq!(values(&compiled.call(&x)), values(&x));
    }
}

#[test]
fn an_adapter_joins_the_state_and_reaches_compiled_functions() {
    let scaling = |by: f64| Linear::new(1, 1).without_bias().with_weight(Init::constant(by).param([1, 1]));
    let (model, x) = (Sequential::new().then(scaling(2.0)).then(scaling(3.0)), Tensor::ones([1, 1]));
    let compiled = compile(|x: &Tensor| model.forward(x));
    assert_eq!(compiled.call(&x).item(), 6.0);
    for (by, expected) in [(1.0, 12.0), (2.0, 20.0)] {
        let mut names = Vec::new();
        Linear::for_each_in(&model, |name, layer| {
            names.push(name.to_owned());
            layer.set_adapter(scaling(by));
        });
        assert_eq!(names, ["0", "1"]);
        assert_eq!([model.forward(&x).item(), compiled.call(&x).item()], [expected; 2]);
    }
    assert!(model.state_dict().keys().eq(["0.adapter.weight", "0.weight", "1.adapter.weight", "1.weight"]));

    let copy = model.deep_copy();
    Linear::for_each_in(&model, |_, layer| assert!(layer.take_adapter().is_some()));
    assert_eq!([compiled.call(&x).item(), copy.forward(&x).item()], [6.0, 20.0]);
}

#[test]
fn impossible_settings_are_refused_by_name() {
    let cases: [(fn(), &str); 9] = [
        (|| _ = Hardtanh::new(1.0, 0.0), "the lower bound 1 is above"),
        (|| _ = Reshape::new((-1, -1)), "[-1, -1] may have one size of -1"),
        (|| _ = PRelu::new(3).forward(&Tensor::ones([2, 4])), "expected [n, 3, ..], not [2, 4]"),
        (|| _ = Dropout2d::new(0.5).forward(&Tensor::ones([2, 4])), "expected [n, c, h, w], not [2, 4]"),
        (|| _ = Conv2d::new(4, 6, 3).groups(4), "4 groups do not divide both 4 input and 6 output"),
        (|| _ = Conv2d::new(4, 6, 0), "the kernel must not be empty"),
        (|| _ = Dropout::new(1.5), "between 0 and 1, not 1.5"),
        (|| _ = Linear::new(2, 3).with_weight(Param::new(Tensor::ones([2, 3]))), "[2, 3], but [3, 2] is needed"),
        (|| _ = BatchNorm2d::new(3).forward(&Tensor::ones([2, 3])), "`[n, c, h, w]` with c = 3, but got [2, 3]"),
    ];
    for (mistake, expected) in cases {
        assert_refused(&[expected], mistake);
    }
}
