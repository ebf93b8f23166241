//! The `unet` workload: a U-Net predicts the noise in an image, as in denoising diffusion (Ho et al., 2020).

use sintered::prelude::*;

use super::transformers::attend;
use super::{Pair, Workload};

const GROUPS: usize = 32;
const HEADS: usize = 4;

fn conv3x3(inputs: usize, outputs: usize) -> Conv2d {
    Conv2d::new(inputs, outputs, 3).padding(1)
}

/// Residual self-attention among the pixels.
#[derive(Module)]
struct Attention {
    norm: GroupNorm,
    qkv: Linear,
    proj: Linear,
}

impl Attention {
    fn new(width: usize) -> Self {
        Self {
            norm: GroupNorm::new(GROUPS, width),
            qkv: Linear::new(width, 3 * width),
            proj: Linear::new(width, width),
        }
    }
}

impl Layer for Attention {
    fn forward(&self, x: &Tensor) -> Tensor {
        let pixels = self.norm.forward(x).flatten_from(2).transpose(1, 2);
        let mixed = attend(&self.qkv.forward(&pixels), HEADS, AttentionOptions::new());
        x + self.proj.forward(&mixed).transpose(1, 2).reshape(x.shape())
    }
}

/// A residual block that is told the time step, and then attention if it has any.
#[derive(Module)]
struct Block {
    norm1: GroupNorm,
    conv1: Conv2d,
    time: Linear,
    norm2: GroupNorm,
    conv2: Conv2d,
    shortcut: Option<Conv2d>,
    attention: Option<Attention>,
}

impl Block {
    fn new(inputs: usize, outputs: usize, time_width: usize) -> Self {
        Self {
            norm1: GroupNorm::new(GROUPS, inputs),
            conv1: conv3x3(inputs, outputs),
            time: Linear::new(time_width, outputs),
            norm2: GroupNorm::new(GROUPS, outputs),
            conv2: conv3x3(outputs, outputs),
            shortcut: (inputs != outputs).then(|| Conv2d::new(inputs, outputs, 1)),
            attention: None,
        }
    }

    fn with_attention(inputs: usize, outputs: usize, time_width: usize) -> Self {
        Self { attention: Some(Attention::new(outputs)), ..Self::new(inputs, outputs, time_width) }
    }

    fn forward(&self, x: &Tensor, time: &Tensor) -> Tensor {
        let h = self.conv1.forward(&self.norm1.forward(x).silu()) + self.time.forward(time).unsqueeze(2).unsqueeze(3);
        let shortcut = self.shortcut.as_ref().map_or_else(|| x.clone(), |conv| conv.forward(x));
        let y = self.conv2.forward(&self.norm2.forward(&h).silu()) + shortcut;
        self.attention.as_ref().map_or_else(|| y.clone(), |attention| attention.forward(&y))
    }
}

/// Three resolutions, with attention at the lower two.
#[derive(Module)]
pub struct UNet {
    time: Sequential,
    stem: Conv2d,
    down: [Block; 2],
    downsample: [Conv2d; 2],
    middle: [Block; 2],
    upsample: [Conv2d; 2],
    up: [Block; 2],
    head: Sequential,
    width: usize,
}

impl UNet {
    pub fn new(width: usize) -> Self {
        let (wide, time) = (2 * width, 4 * width);
        Self {
            time: Sequential::new().then(Linear::new(width, time)).then(Silu).then(Linear::new(time, time)).then(Silu),
            stem: conv3x3(3, width),
            down: [Block::new(width, width, time), Block::with_attention(width, wide, time)],
            downsample: [conv3x3(width, width).stride(2), conv3x3(wide, wide).stride(2)],
            middle: [Block::with_attention(wide, wide, time), Block::new(wide, wide, time)],
            upsample: [conv3x3(wide, wide), conv3x3(wide, width)],
            up: [Block::with_attention(2 * wide, wide, time), Block::new(2 * width, width, time)],
            head: Sequential::new().then(GroupNorm::new(GROUPS, width)).then(Silu).then(conv3x3(width, 3)),
            width,
        }
    }

    fn embed_time(&self, t: &Tensor) -> Tensor {
        let half = self.width / 2;
        let rates = (Tensor::arange(half).to(t.device()).cast(DType::F32) * (-10000f64.ln() / half as f64)).exp();
        let angles = t.cast(DType::F32).unsqueeze(1) * rates;
        self.time.forward(&Tensor::cat(&[angles.sin(), angles.cos()], 1))
    }
}

impl Workload<Pair> for UNet {
    fn loss(&self, batch: &Batch<Pair>) -> Tensor {
        let [noisy, t] = &batch.inputs;
        let time = self.embed_time(t);
        let (mut x, mut skips) = (self.stem.forward(noisy), Vec::new());
        for (block, downsample) in self.down.iter().zip(&self.downsample) {
            let skip = block.forward(&x, &time);
            x = downsample.forward(&skip);
            skips.push(skip);
        }
        for block in &self.middle {
            x = block.forward(&x, &time);
        }
        for ((block, upsample), skip) in self.up.iter().zip(&self.upsample).zip(skips.into_iter().rev()) {
            let larger = x.interpolate([2 * x.size(2), 2 * x.size(3)], Interpolation::Nearest);
            x = block.forward(&Tensor::cat(&[upsample.forward(&larger), skip], 1), &time);
        }
        mse_loss(&self.head.forward(&x), &batch.targets)
    }
}
