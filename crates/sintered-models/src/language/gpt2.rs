//! GPT-2.

use std::path::Path;

use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

use super::defaults::Defaults;
use super::ends::{Outline, Table, quantize};
use super::ties::{has_tied_head, untie_if_different};
use super::{Context, Decoder, LanguageModel, check_decoder};
use crate::config::{COUNT, Config, LAYERS, WIDTH};
use crate::layers::{
    Activation, AttentionDropout, Start, activation, activations_like, merge_heads, split_heads, transposed,
};
use crate::origin::{Origin, Task};
use crate::pretrained::{Architecture, Quantizer};
use crate::source::Files;
use crate::{Pretrained, keys};

/// `transformers`' `GPT2LMHeadModel`.
///
/// Its methods are those of [`Pretrained`] and [`LanguageModel`]. The matrices of its blocks are `[inputs, outputs]` in
/// files, and are transposed to those of a `Linear` in memory.
#[derive(Debug, Module)]
pub struct Gpt2 {
    #[module(rename = "transformer.wte")]
    tokens: Table,
    #[module(rename = "transformer.wpe")]
    positions: Table,
    dropout: Dropout,
    #[module(rename = "transformer.h")]
    blocks: Vec<Block>,
    #[module(rename = "transformer.ln_f")]
    norm: LayerNorm,
    lm_head: Linear,
    #[module(flatten)]
    origin: Origin,
    #[module(skip)]
    outline: Outline,
}

#[derive(Debug, Module)]
struct Block {
    ln_1: LayerNorm,
    #[module(rename = "attn.c_attn")]
    project: Linear,
    #[module(rename = "attn.c_proj")]
    mix: Linear,
    ln_2: LayerNorm,
    #[module(rename = "mlp.c_fc")]
    expand: Linear,
    #[module(rename = "mlp.c_proj")]
    contract: Linear,
    attention_dropout: AttentionDropout,
    dropout: Dropout,
    scale: f64,
    #[module(skip)]
    activation: Activation,
}

impl Decoder for Gpt2 {
    fn decode(&self, ids: &Tensor, context: &Context<'_>) -> Tensor {
        let dtype = self.activations().0;
        let mut x = self
            .dropout
            .forward(&(self.tokens.forward(ids, dtype) + self.positions.forward(&context.positions, dtype)));
        for (layer, block) in self.blocks.iter().enumerate() {
            let parts = block.project.forward(&block.ln_1.forward(&x)).chunk(3, 2);
            let parts = [0, 1, 2].map(|part| split_heads(&parts[part], self.outline.head_width));
            let heads = context.attend(layer, parts, block.attention_dropout.options().scale(block.scale));
            x += block.dropout.forward(&block.mix.forward(&merge_heads(&heads)));

            let y = (block.activation)(&block.expand.forward(&block.ln_2.forward(&x)));
            x += block.dropout.forward(&block.contract.forward(&y));
        }
        self.norm.forward(&x)
    }

    fn head(&self) -> &Linear {
        &self.lm_head
    }

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn activations(&self) -> (DType, Device) {
        activations_like(self.norm.weight())
    }
}

fn is_transposed(name: &str) -> bool {
    [".c_attn.weight", ".c_proj.weight", ".c_fc.weight"].iter().any(|ending| name.ends_with(ending))
}

impl Architecture for Gpt2 {
    fn build(files: &Files) -> Result<Self> {
        let config = files.config("config.json")?;
        check_decoder(&config, "gpt2")?;
        config.check(&keys::GPT2)?;
        // The names that other models use come before GPT-2's own.
        let key = |common, own| if config.value(common).is_some() { common } else { own };
        let width = config.within(key("hidden_size", "n_embd"), 768, WIDTH)?;
        let heads = config.divisor(key("num_attention_heads", "n_head"), 12, width)?;
        let layers = config.within(key("num_hidden_layers", "n_layer"), 12, LAYERS)?;
        let max_len = config.within(key("max_position_embeddings", "n_positions"), 1024, COUNT)?;
        let (vocab, feedforward) =
            (config.within("vocab_size", 50257, COUNT)?, config.within("n_inner", 4 * width, COUNT)?);
        let (attention_dropout, dropout) = (config.share("attn_pdrop", 0.1)?, config.share("resid_pdrop", 0.1)?);
        let (eps, head_width) = (config.share("layer_norm_epsilon", 1e-5)?, width / heads);
        let scale = if config.flag("scale_attn_weights", true)? { (head_width as f64).sqrt().recip() } else { 1.0 };
        let by_layer = config.flag("scale_attn_by_inverse_layer_idx", false)?;
        let (start, activation) = (Start::of(&config)?, activation(&config, "activation_function", "gelu_new")?);
        // What is added to the residual stream starts smaller, by the root of the number of additions.
        let residual = Start(start.0 / (2.0 * layers as f64).sqrt());

        let norm = || LayerNorm::new(width).eps(eps);
        let block = |layer: usize| Block {
            ln_1: norm(),
            project: start.linear(width, 3 * width, true),
            mix: residual.linear(width, width, true),
            ln_2: norm(),
            expand: start.linear(width, feedforward, true),
            contract: residual.linear(feedforward, width, true),
            attention_dropout: AttentionDropout::new(attention_dropout),
            dropout: Dropout::new(dropout),
            scale: if by_layer { scale / (layer + 1) as f64 } else { scale },
            activation,
        };
        let (tokens, lm_head) =
            Table::with_head(start, [vocab, width], None, config.flag("tie_word_embeddings", true)?);
        let defaults = Defaults::read(files, &config)?;
        Ok(Self {
            tokens,
            positions: Table::Plain(start.embedding(max_len, width)),
            dropout: Dropout::new(config.share("embd_pdrop", 0.1)?),
            blocks: (0..layers).map(block).collect(),
            norm: norm(),
            lm_head,
            origin: Origin { is_transposed, ..files.origin(Task::LanguageModel) },
            outline: Outline { vocab, max_len, layers, kv_heads: heads, head_width, defaults, config },
        })
    }

    /// The first checkpoints have no prefix, and hold each layer's causal mask.
    fn adapt(&mut self, _: &Files, weights: Weights) -> Result<Weights> {
        let has_prefix = |name: &str| name.starts_with("transformer.") || name.starts_with("lm_head.");
        let weights = weights
            .ignore(|name| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias"))
            .rename(|name| if has_prefix(name) { name.into() } else { format!("transformer.{name}") });
        untie_if_different(self, &weights, "transformer.wte.weight")?;
        Ok(transposed(weights, is_transposed))
    }

    fn quantize(&mut self, quantizer: Quantizer<'_>) -> Option<Result<()>> {
        let layers = self.blocks.iter_mut().flat_map(|b| [&mut b.project, &mut b.mix, &mut b.expand, &mut b.contract]);
        let tables = self.tokens.quantize(quantizer).and_then(|()| self.positions.quantize(quantizer));
        Some(tables.and_then(|()| quantize(layers.chain([&mut self.lm_head]), quantizer)))
    }

    fn export(&self, name: String, tensor: Tensor) -> (String, Tensor) {
        let tensor = if is_transposed(&name) { tensor.t() } else { tensor };
        (name, tensor)
    }

    fn config(&self) -> Config {
        let config = self.outline.config.clone().with("tie_word_embeddings", has_tied_head(self));
        config.with("architectures", ["GPT2LMHeadModel"])
    }

    fn save_extras(&self, folder: &Path) -> Result<()> {
        self.outline.save_extras(folder)
    }
}

impl Pretrained for Gpt2 {}
impl LanguageModel for Gpt2 {}
