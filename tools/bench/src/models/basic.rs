//! The `tiny`, `mlp`, `cnn`, `resnet` and `lstm` workloads.

use sintered::prelude::*;

use super::Workload;

/// Three linear layers.
#[derive(Module)]
pub struct Dense {
    fc1: Linear,
    fc2: Linear,
    fc3: Linear,
    #[module(skip)]
    activation: fn(&Tensor) -> Tensor,
    #[module(skip)]
    criterion: fn(&Tensor, &Tensor) -> Tensor,
}

impl Dense {
    pub fn tiny(inputs: usize, hidden: usize, outputs: usize) -> Self {
        Self {
            fc1: Linear::new(inputs, hidden),
            fc2: Linear::new(hidden, hidden),
            fc3: Linear::new(hidden, outputs),
            activation: Tensor::tanh,
            criterion: mse_loss,
        }
    }

    pub fn mlp(inputs: usize, hidden: usize, outputs: usize) -> Self {
        Self { activation: Tensor::relu, criterion: cross_entropy, ..Self::tiny(inputs, hidden, outputs) }
    }
}

impl Workload for Dense {
    fn loss(&self, batch: &Batch) -> Tensor {
        let x = (self.activation)(&self.fc1.forward(&batch.inputs));
        let x = (self.activation)(&self.fc2.forward(&x));
        (self.criterion)(&self.fc3.forward(&x), &batch.targets)
    }
}

/// Predicts each next token with a stack of LSTM layers.
#[derive(Module)]
pub struct CharLstm {
    tokens: Embedding,
    lstm: Lstm,
    head: Linear,
}

impl CharLstm {
    pub fn new(vocab: usize, width: usize, hidden: usize, layers: usize) -> Self {
        Self {
            tokens: Embedding::new(vocab, width),
            lstm: Lstm::new(width, hidden).layers(layers).batch_first(true),
            head: Linear::new(hidden, vocab),
        }
    }
}

impl Workload for CharLstm {
    fn loss(&self, batch: &Batch) -> Tensor {
        let (x, _) = self.lstm.forward(&self.tokens.forward(&batch.inputs));
        cross_entropy(&self.head.forward(&x).flatten_axes(0, 1), &batch.targets.flatten())
    }
}

fn conv3x3(inputs: usize, outputs: usize) -> Conv2d {
    Conv2d::new(inputs, outputs, 3).padding(1).without_bias()
}

#[derive(Module)]
pub struct Cnn {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    conv2: Conv2d,
    bn2: BatchNorm2d,
    fc1: Linear,
    fc2: Linear,
}

impl Cnn {
    pub fn new(side: usize, width: usize, hidden: usize) -> Self {
        Self {
            conv1: conv3x3(1, width),
            bn1: BatchNorm2d::new(width),
            conv2: conv3x3(width, 2 * width),
            bn2: BatchNorm2d::new(2 * width),
            fc1: Linear::new(2 * width * (side / 4).pow(2), hidden),
            fc2: Linear::new(hidden, 10),
        }
    }
}

impl Workload for Cnn {
    fn loss(&self, batch: &Batch) -> Tensor {
        let x = self.bn1.forward(&self.conv1.forward(&batch.inputs)).relu().max_pool2d(2);
        let x = self.bn2.forward(&self.conv2.forward(&x)).relu().max_pool2d(2);
        cross_entropy(&self.fc2.forward(&self.fc1.forward(&x.flatten_from(1)).relu()), &batch.targets)
    }
}

#[derive(Module)]
struct ResBlock {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    conv2: Conv2d,
    bn2: BatchNorm2d,
    downsample: Sequential,
}

impl ResBlock {
    fn new(inputs: usize, outputs: usize, stride: usize) -> Self {
        let mut downsample = Sequential::new();
        if stride != 1 {
            downsample.push(Conv2d::new(inputs, outputs, 1).stride(stride).without_bias());
            downsample.push(BatchNorm2d::new(outputs));
        }
        Self {
            conv1: conv3x3(inputs, outputs).stride(stride),
            bn1: BatchNorm2d::new(outputs),
            conv2: conv3x3(outputs, outputs),
            bn2: BatchNorm2d::new(outputs),
            downsample,
        }
    }
}

impl Layer for ResBlock {
    fn forward(&self, x: &Tensor) -> Tensor {
        let y = self.bn1.forward(&self.conv1.forward(x)).relu();
        (self.bn2.forward(&self.conv2.forward(&y)) + self.downsample.forward(x)).relu()
    }
}

/// ResNet-18 for small images: a 3x3 stem and no stem pooling.
#[derive(Module)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    blocks: Sequential,
    fc: Linear,
}

impl ResNet {
    pub fn new(width: usize) -> Self {
        let scales = [1, 1, 1, 2, 2, 4, 4, 8, 8];
        let blocks = scales.array_windows().map(|&[from, to]| ResBlock::new(width * from, width * to, to / from));
        Self {
            conv1: conv3x3(3, width),
            bn1: BatchNorm2d::new(width),
            blocks: blocks.collect(),
            fc: Linear::new(8 * width, 10),
        }
    }
}

impl Workload for ResNet {
    fn loss(&self, batch: &Batch) -> Tensor {
        let x = self.blocks.forward(&self.bn1.forward(&self.conv1.forward(&batch.inputs)).relu());
        cross_entropy(&self.fc.forward(&x.mean_axis([2, 3])), &batch.targets)
    }
}
