//! The `gpt`, `vit` and `text` workloads.

use sintered::prelude::*;

use super::Workload;

/// Self-attention, from `[batch, length, 3 * width]` to `[batch, length, width]`.
pub fn attend(qkv: &Tensor, heads: usize, options: AttentionOptions) -> Tensor {
    let parts = qkv.chunk(3, -1);
    let [q, k, v] = [0, 1, 2].map(|part| parts[part].unflatten(-1, (heads, -1)).transpose(1, 2));
    q.scaled_dot_product_attention(&k, &v, options).transpose(1, 2).flatten_from(2)
}

/// A pre-norm block. A decoder's has causal attention and GPT-2's approximation of GELU.
#[derive(Module)]
struct Block {
    ln1: LayerNorm,
    qkv: Linear,
    proj: Linear,
    ln2: LayerNorm,
    up: Linear,
    down: Linear,
    heads: usize,
    is_decoder: bool,
}

impl Block {
    fn encoder(width: usize, heads: usize) -> Self {
        Self {
            ln1: LayerNorm::new(width),
            qkv: Linear::new(width, 3 * width),
            proj: Linear::new(width, width),
            ln2: LayerNorm::new(width),
            up: Linear::new(width, 4 * width),
            down: Linear::new(4 * width, width),
            heads,
            is_decoder: false,
        }
    }

    fn decoder(width: usize, heads: usize) -> Self {
        Self { is_decoder: true, ..Self::encoder(width, heads) }
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        let options = if self.is_decoder { AttentionOptions::new().causal() } else { AttentionOptions::new() };
        let x = x + self.proj.forward(&attend(&self.qkv.forward(&self.ln1.forward(x)), self.heads, options));
        let hidden = self.up.forward(&self.ln2.forward(&x));
        &x + self.down.forward(&if self.is_decoder { hidden.gelu_tanh() } else { hidden.gelu() })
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
            blocks: (0..layers).map(|_| Block::decoder(width, heads)).collect(),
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

/// A vision transformer with a class token.
#[derive(Module)]
pub struct Vit {
    patches: Conv2d,
    class_token: Param,
    positions: Param,
    blocks: Sequential,
    ln: LayerNorm,
    head: Linear,
}

impl Vit {
    pub fn new(side: usize, patch: usize, width: usize, heads: usize, layers: usize) -> Self {
        Self {
            patches: Conv2d::new(3, width, patch).stride(patch),
            class_token: Param::new(Tensor::randn([1, 1, width]) * 0.02),
            positions: Param::new(Tensor::randn([(side / patch).pow(2) + 1, width]) * 0.02),
            blocks: (0..layers).map(|_| Block::encoder(width, heads)).collect(),
            ln: LayerNorm::new(width),
            head: Linear::new(width, 10),
        }
    }
}

impl Workload for Vit {
    fn loss(&self, batch: &Batch) -> Tensor {
        let patches = self.patches.forward(&batch.inputs).flatten_from(2).transpose(1, 2);
        let class_tokens = self.class_token.tensor().expand([patches.size(0), 1, patches.size(2)]);
        let tokens = Tensor::cat(&[class_tokens, patches], 1) + self.positions.tensor();
        let logits = self.head.forward(&self.ln.forward(&self.blocks.forward(&tokens).select(1, 0)));
        cross_entropy(&logits, &batch.targets)
    }
}

/// Classifies texts by the mean of their encoded tokens. A batch is padded with token 0 to its longest text.
#[derive(Module)]
pub struct Text {
    tokens: Embedding,
    positions: Embedding,
    encoder: TransformerEncoder,
    head: Linear,
}

impl Text {
    pub fn new(vocab: usize, longest: usize, width: usize, heads: usize, layers: usize) -> Self {
        let config = TransformerConfig::new(width, heads).feedforward(4 * width).dropout(0.0).activation(Tensor::gelu);
        Self {
            tokens: Embedding::new(vocab, width),
            positions: Embedding::new(longest, width),
            encoder: TransformerEncoder::new(&config, layers),
            head: Linear::new(width, 10),
        }
    }
}

impl Workload for Text {
    fn loss(&self, batch: &Batch) -> Tensor {
        let (ids, padding) = (&batch.inputs, batch.inputs.eq(0));
        let x = self.tokens.forward(ids) + self.positions.weight().tensor().narrow(0, 0, ids.size(1));
        let encoded = self.encoder.forward_masked(&x, &AttentionMask::none().key_padding(&padding));
        let present = (!padding).cast(encoded.dtype()).unsqueeze(-1);
        let pooled = (encoded * &present).sum_axis(1) / present.sum_axis(1);
        cross_entropy(&self.head.forward(&pooled), &batch.targets)
    }
}
