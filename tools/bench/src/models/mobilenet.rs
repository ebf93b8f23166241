//! The `mobilenet` workload: MobileNetV3-Small (Howard et al., 2019), without dropout.

use sintered::prelude::*;

use super::Workload;

#[derive(Clone, Copy)]
enum Activation {
    Relu,
    Hardswish,
}

/// A block's filter size, its hidden and output channels, its stride, the channels that squeeze-and-excitation squeezes
/// to (0 for none), and its activation.
type Design = (usize, usize, usize, usize, usize, Activation);

const BLOCKS: [Design; 11] = [
    (3, 16, 16, 2, 8, Activation::Relu),
    (3, 72, 24, 2, 0, Activation::Relu),
    (3, 88, 24, 1, 0, Activation::Relu),
    (5, 96, 40, 2, 24, Activation::Hardswish),
    (5, 240, 40, 1, 64, Activation::Hardswish),
    (5, 240, 40, 1, 64, Activation::Hardswish),
    (5, 120, 48, 1, 32, Activation::Hardswish),
    (5, 144, 48, 1, 40, Activation::Hardswish),
    (5, 288, 96, 2, 72, Activation::Hardswish),
    (5, 576, 96, 1, 144, Activation::Hardswish),
    (5, 576, 96, 1, 144, Activation::Hardswish),
];

fn conv_norm(inputs: usize, outputs: usize, size: usize, stride: usize, groups: usize) -> Sequential {
    let conv = Conv2d::new(inputs, outputs, size).stride(stride).padding(size / 2).groups(groups).without_bias();
    Sequential::new().then(conv).then(BatchNorm2d::new(outputs))
}

#[derive(Module)]
struct SqueezeExcite {
    fc1: Conv2d,
    fc2: Conv2d,
}

impl Layer for SqueezeExcite {
    fn forward(&self, x: &Tensor) -> Tensor {
        x * self.fc2.forward(&self.fc1.forward(&x.adaptive_avg_pool2d(1)).relu()).hardsigmoid()
    }
}

#[derive(Module)]
struct InvertedResidual {
    layers: Sequential,
    is_residual: bool,
}

impl InvertedResidual {
    fn new(inputs: usize, (size, hidden, outputs, stride, squeezed, activation): Design) -> Self {
        let activated = |layers: Sequential| match activation {
            Activation::Relu => layers.then(Relu),
            Activation::Hardswish => layers.then(Hardswish),
        };
        let mut layers = Sequential::new();
        if hidden != inputs {
            layers.push(activated(conv_norm(inputs, hidden, 1, 1, 1)));
        }
        layers.push(activated(conv_norm(hidden, hidden, size, stride, hidden)));
        if squeezed > 0 {
            layers.push(SqueezeExcite { fc1: Conv2d::new(hidden, squeezed, 1), fc2: Conv2d::new(squeezed, hidden, 1) });
        }
        layers.push(conv_norm(hidden, outputs, 1, 1, 1));
        Self { layers, is_residual: stride == 1 && inputs == outputs }
    }
}

impl Layer for InvertedResidual {
    fn forward(&self, x: &Tensor) -> Tensor {
        if self.is_residual { x + self.layers.forward(x) } else { self.layers.forward(x) }
    }
}

#[derive(Module)]
pub struct MobileNet {
    features: Sequential,
    head: Sequential,
}

impl MobileNet {
    pub fn new(classes: usize) -> Self {
        let mut features = Sequential::new().then(conv_norm(3, 16, 3, 2, 1).then(Hardswish));
        let mut inputs = 16;
        for design @ (_, _, outputs, ..) in BLOCKS {
            features.push(InvertedResidual::new(inputs, design));
            inputs = outputs;
        }
        features.push(conv_norm(inputs, 576, 1, 1, 1).then(Hardswish));
        let head = Sequential::new().then(Linear::new(576, 1024)).then(Hardswish).then(Linear::new(1024, classes));
        Self { features, head }
    }
}

impl Workload for MobileNet {
    fn loss(&self, batch: &Batch) -> Tensor {
        let pooled = self.features.forward(&batch.inputs).adaptive_avg_pool2d(1).flatten_from(1);
        cross_entropy(&self.head.forward(&pooled), &batch.targets)
    }
}
