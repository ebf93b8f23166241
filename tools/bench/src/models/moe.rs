//! The `moe` workload: a language model whose feed-forward layers are mixtures of experts, as in Mixtral.

use sintered::prelude::*;

use super::transformers::attend;
use super::{Sizes, Workload};
use crate::Result;

const EPS: f64 = 1e-5;

#[derive(Module)]
struct Block {
    norm1: RmsNorm,
    qkv: Linear,
    proj: Linear,
    norm2: RmsNorm,
    mixture: MixtureOfExperts,
    heads: usize,
}

impl Block {
    fn new(sizes: &Sizes) -> Result<Self> {
        let width = sizes.get("width")?;
        Ok(Self {
            norm1: RmsNorm::new(width).eps(EPS),
            qkv: Linear::new(width, 3 * width).without_bias(),
            proj: Linear::new(width, width).without_bias(),
            norm2: RmsNorm::new(width).eps(EPS),
            mixture: MixtureOfExperts::new(width, sizes.get("hidden")?, sizes.get("experts")?, sizes.get("top_k")?),
            heads: sizes.get("heads")?,
        })
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        let mixed = attend(&self.qkv.forward(&self.norm1.forward(x)), self.heads, AttentionOptions::new().causal());
        let x = x + self.proj.forward(&mixed);
        &x + self.mixture.forward(&self.norm2.forward(&x))
    }
}

#[derive(Module)]
pub struct Moe {
    tokens: Embedding,
    positions: Embedding,
    blocks: Sequential,
    norm: RmsNorm,
    head: Linear,
}

impl Moe {
    pub fn new(sizes: &Sizes) -> Result<Self> {
        let (vocab, width) = (sizes.get("vocab")?, sizes.get("width")?);
        Ok(Self {
            tokens: Embedding::new(vocab, width),
            positions: Embedding::new(sizes.get("context")?, width),
            blocks: (0..sizes.get("layers")?).map(|_| Block::new(sizes)).collect::<Result<_>>()?,
            norm: RmsNorm::new(width).eps(EPS),
            head: Linear::new(width, vocab).without_bias(),
        })
    }
}

impl Workload for Moe {
    fn loss(&self, batch: &Batch) -> Tensor {
        let x = self.tokens.forward(&batch.inputs) + self.positions.weight().tensor();
        let logits = self.head.forward(&self.norm.forward(&self.blocks.forward(&x)));
        cross_entropy(&logits.flatten_axes(0, 1), &batch.targets.flatten())
    }
}
