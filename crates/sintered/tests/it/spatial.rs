//! Convolution, pooling and resizing layers of every rank, against PyTorch's modules.

use sintered::prelude::*;

use crate::checks::{assert_near, assert_refused};

/// `sin(rate · i)` for each position `i`, in `f64`.
fn wave(shape: &[usize], rate: f64) -> Tensor {
    Tensor::from_vec((0..shape.iter().product()).map(|i: usize| (rate * i as f64).sin()).collect(), shape)
}

fn checksum(x: &Tensor, rate: f64) -> Tensor {
    (x * wave(x.shape(), rate)).sum()
}

/// A layer and the shape of its input, with PyTorch's number of outputs, their checksum and that of all gradients.
type Case = (Box<dyn Layer>, &'static [usize], [f64; 3]);

#[test]
fn layers_give_pytorchs_outputs_and_gradients_in_both_modes() {
    #[rustfmt::skip]
    let cases: [Case; 18] = [
        (Box::new(Conv1d::new(4, 6, 3).stride(2).padding(1).groups(2)), &[2, 4, 9], [60.0, 1.886437, 1.382421]),
        (Box::new(Conv1d::new(4, 6, 3).padding(1).causal().dilation(2)), &[2, 4, 9], [108.0, -0.110209, -2.591458]),
        (Box::new(Conv3d::new(4, 2, (2, 3, 1)).stride((2, 1, 2)).padding(1).groups(2)), &[2, 4, 5, 4, 3], [144.0, 0.993850, 1.599809]),
        (Box::new(ConvTranspose1d::new(4, 6, 3).stride(3).output_padding(1).groups(2)), &[2, 4, 5], [192.0, 85.919268, 1.292962]),
        (Box::new(ConvTranspose2d::new(3, 2, (2, 3)).stride(2).padding(1).dilation(2)), &[2, 3, 4, 5], [308.0, -7.747515, -0.625829]),
        (Box::new(BatchNorm3d::new(3)), &[2, 3, 2, 3, 2], [72.0, 8.034560, 4.650238]),
        (Box::new(MaxPool1d::new(Window::new(3).stride(2).padding(1))), &[2, 3, 8], [24.0, 2.545141, -2.565997]),
        (Box::new(AvgPool1d::new(3)), &[2, 3, 8], [12.0, -0.346995, -1.235450]),
        (Box::new(AdaptiveMaxPool1d::new(3)), &[2, 3, 8], [18.0, 0.801744, 2.659596]),
        (Box::new(AdaptiveAvgPool1d::new(3)), &[2, 3, 8], [18.0, -0.248546, -0.202706]),
        (Box::new(AdaptiveMaxPool2d::new((2, 3))), &[2, 3, 5, 7], [36.0, 2.589976, 0.399551]),
        (Box::new(MaxPool3d::new(Window::new((2, 3, 2)).padding(1).ceil_mode(true))), &[2, 3, 5, 6, 4], [162.0, 1.938772, 3.090537]),
        (Box::new(AvgPool3d::new(Window::new(3).padding(1).count_include_pad(false))), &[3, 5, 6, 4], [24.0, -0.021477, 0.005041]),
        (Box::new(AdaptiveMaxPool3d::new((2, 4, 3))), &[2, 3, 5, 6, 4], [144.0, -0.852878, 4.218710]),
        (Box::new(AdaptiveAvgPool3d::new((2, 4, 3))), &[2, 3, 5, 6, 4], [144.0, -1.149249, 0.092795]),
        (Box::new(Upsample::by((2, 3))), &[2, 3, 2, 3], [216.0, 0.065112, 1.199470]),
        (Box::new(Upsample::to(5).mode(Interpolation::Bilinear { align_corners: false })), &[2, 3, 2, 3], [150.0, 0.197183, -0.080371]),
        (Box::new(Pad::new([1, 2], PadMode::Reflect)), &[2, 3, 4], [42.0, 1.203419, 3.117311]),
    ];
    for (layer, shape, expected) in cases {
        layer.cast(DType::F64);
        layer.parameters().iter().for_each(|(_, param)| param.set(wave(&param.shape(), 0.7) + 0.5));
        let summarise = |x: &Tensor| {
            let mut inputs = vec![x.with_grad()];
            inputs.extend(layer.parameters().iter().map(|(_, param)| param.tensor()));
            let y = layer.forward(&inputs[0]);
            let loss = checksum(&y, 0.4);
            let grads = grad(&loss, &inputs).iter().map(|g| checksum(g, 0.9)).reduce(|a, b| a + b).unwrap();
            Tensor::stack(&[Tensor::new(y.numel() as f64), loss.detach(), grads], 0)
        };
        assert_near(&summarise(&wave(shape, 1.3)), &expected);
        assert_near(&compile(summarise).call(&wave(shape, 1.3)), &expected);
    }
}

#[test]
fn a_transposed_convolution_takes_its_fan_from_its_outputs_as_pytorchs_does() {
    manual_seed(0);
    let layer = ConvTranspose1d::new(8, 200, 4).groups(2);
    assert_eq!(layer.weight().shape(), [8, 100, 4]);
    for (name, param) in layer.parameters() {
        assert!((0.047..0.0501).contains(&param.tensor().abs().max().item()), "{name}");
    }
}

#[test]
fn impossible_settings_are_refused_by_name() {
    assert_refused(&["Conv1d", "stride must be at least 1"], || Conv1d::new(1, 1, 3).stride(0));
    assert_refused(&["Conv3d", "dilation", "[1, 0, 1]"], || Conv3d::new(1, 1, 3).dilation((1, 0, 1)));
    assert_refused(&["MaxPool1d", "padding 2 is more than half"], || MaxPool1d::new(Window::new(3).padding(2)));
    assert_refused(&["AvgPool3d", "window size"], || AvgPool3d::new(0));
    assert_refused(&["max_pool3d", "depth", "[4, 4]"], || MaxPool3d::new(2).forward(&Tensor::ones([4, 4])));
    assert_refused(&["Upsample", "at least 1"], || Upsample::by(0));
    assert_refused(&["Upsample", "[1, 1, 4]"], || Upsample::by((2, 2)).forward(&Tensor::ones([1, 1, 4])));
    assert_refused(&["Pad", "pair"], || Pad::new([1], PadMode::Reflect));
}
