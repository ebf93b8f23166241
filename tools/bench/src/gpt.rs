//! The `gpt` model of `peers/workloads.py`, written as a user would write it.

use sintered::prelude::*;

use crate::models::Workload;

#[derive(Module)]
struct Block {
    ln1: LayerNorm,
    qkv: Linear,
    proj: Linear,
    ln2: LayerNorm,
    up: Linear,
    down: Linear,
    heads: usize,
}

impl Block {
    fn new(width: usize, heads: usize) -> Self {
        Self {
            ln1: LayerNorm::new(width),
            qkv: Linear::new(width, 3 * width),
            proj: Linear::new(width, width),
            ln2: LayerNorm::new(width),
            up: Linear::new(width, 4 * width),
            down: Linear::new(4 * width, width),
            heads,
        }
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        let parts = self.qkv.forward(&self.ln1.forward(x)).chunk(3, -1);
        let [q, k, v] = [0, 1, 2].map(|part| parts[part].unflatten(-1, (self.heads, -1)).transpose(1, 2));
        let mixed = q.scaled_dot_product_attention(&k, &v, AttentionOptions::new().causal());
        let x = x + self.proj.forward(&mixed.transpose(1, 2).flatten_from(2));
        &x + self.down.forward(&self.up.forward(&self.ln2.forward(&x)).gelu_tanh())
    }
}

#[derive(Module)]
pub struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: Sequential,
    ln: LayerNorm,
    head: Linear,
}

impl Gpt {
    pub fn new(vocab: usize, context: usize, width: usize, heads: usize, layers: usize) -> Self {
        Self {
            tokens: Embedding::new(vocab, width),
            positions: Embedding::new(context, width),
            blocks: (0..layers).map(|_| Block::new(width, heads)).collect(),
            ln: LayerNorm::new(width),
            head: Linear::new(width, vocab).without_bias(),
        }
    }
}

impl Workload for Gpt {
    fn loss(&self, batch: &Batch) -> Tensor {
        let x = self.tokens.forward(&batch.inputs) + self.positions.weight().tensor();
        let logits = self.head.forward(&self.ln.forward(&self.blocks.forward(&x)));
        cross_entropy(&logits.flatten_axes(0, 1), &batch.targets.flatten())
    }
}
