//! GPT-2.

use std::path::Path;

use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

use super::LanguageModel;
use super::decoder::{AttentionContext, Decoder, DecoderInfo, check_decoder};
use super::embeddings::{LmEmbedding, quantize};
use super::generation_config::GenerationConfig;
use super::ties::{has_tied_head, untie_if_different};
use crate::config::{COUNT, Config, LAYERS, WIDTH};
use crate::layers::{
    Activation, AttentionDropout, NormalInit, activation, dtype_and_device_of, merge_heads, split_heads, transposed,
};
use crate::origin::{ModelTask, Origin};
use crate::pretrained::{Architecture, Quantizer};
use crate::source::ModelFiles;
use crate::{Pretrained, keys};

/// GPT-2, like `transformers`' `GPT2LMHeadModel`. See Radford et al., "Language Models are Unsupervised Multitask
/// Learners" (2019).
///
/// Its methods are those of [`Pretrained`] and [`LanguageModel`]. The matrices of its blocks are `[inputs, outputs]` in
/// files, and are transposed to those of a `Linear` in memory.
#[derive(Debug, Module)]
pub struct Gpt2 {
    #[module(rename = "transformer.wte")]
    tokens: LmEmbedding,
    #[module(rename = "transformer.wpe")]
    positions: LmEmbedding,
    dropout: Dropout,
    #[module(rename = "transformer.h")]
    blocks: Vec<Gpt2Block>,
    #[module(rename = "transformer.ln_f")]
    norm: LayerNorm,
    lm_head: Linear,
    #[module(flatten)]
    origin: Origin,
    #[module(skip)]
    info: DecoderInfo,
}

#[derive(Debug, Module)]
struct Gpt2Block {
    ln_1: LayerNorm,
    #[module(rename = "attn.c_attn")]
    qkv_proj: Linear,
    #[module(rename = "attn.c_proj")]
    attention_proj: Linear,
    ln_2: LayerNorm,
    #[module(rename = "mlp.c_fc")]
    mlp_up: Linear,
    #[module(rename = "mlp.c_proj")]
    mlp_down: Linear,
    attention_dropout: AttentionDropout,
    dropout: Dropout,
    scale: f64,
    #[module(skip)]
    activation: Activation,
}

impl Decoder for Gpt2 {
    fn decode(&self, ids: &Tensor, context: &AttentionContext<'_>) -> Tensor {
        let dtype = self.dtype_and_device().0;
        let mut x = self
            .dropout
            .forward(&(self.tokens.forward(ids, dtype) + self.positions.forward(&context.positions, dtype)));
        for (layer, block) in self.blocks.iter().enumerate() {
            let parts = block.qkv_proj.forward(&block.ln_1.forward(&x)).chunk(3, 2);
            let parts = [0, 1, 2].map(|part| split_heads(&parts[part], self.info.head_width));
            let heads = context.attend(layer, parts, block.attention_dropout.options().scale(block.scale));
            x += block.dropout.forward(&block.attention_proj.forward(&merge_heads(&heads)));

            let y = (block.activation)(&block.mlp_up.forward(&block.ln_2.forward(&x)));
            x += block.dropout.forward(&block.mlp_down.forward(&y));
        }
        self.norm.forward(&x)
    }

    fn head(&self) -> &Linear {
        &self.lm_head
    }

    fn info(&self) -> &DecoderInfo {
        &self.info
    }

    fn dtype_and_device(&self) -> (DType, Device) {
        dtype_and_device_of(self.norm.weight())
    }
}

fn is_transposed(name: &str) -> bool {
    [".c_attn.weight", ".c_proj.weight", ".c_fc.weight"].iter().any(|ending| name.ends_with(ending))
}

impl Architecture for Gpt2 {
    fn build(files: &ModelFiles) -> Result<Self> {
        let config = files.config("config.json")?;
        check_decoder(&config, "gpt2")?;
        config.check_keys(&keys::GPT2)?;
        // As in `transformers`, the key that other models use takes precedence over GPT-2's own.
        let key = |common, own| if config.value(common).is_some() { common } else { own };
        let width = config.in_range(key("hidden_size", "n_embd"), 768, WIDTH)?;
        let heads = config.divisor(key("num_attention_heads", "n_head"), 12, width)?;
        let layers = config.in_range(key("num_hidden_layers", "n_layer"), 12, LAYERS)?;
        let max_len = config.in_range(key("max_position_embeddings", "n_positions"), 1024, COUNT)?;
        let (vocab, feedforward) =
            (config.in_range("vocab_size", 50257, COUNT)?, config.in_range("n_inner", 4 * width, COUNT)?);
        let (attention_dropout, dropout) = (config.fraction("attn_pdrop", 0.1)?, config.fraction("resid_pdrop", 0.1)?);
        let (eps, head_width) = (config.fraction("layer_norm_epsilon", 1e-5)?, width / heads);
        let scale = if config.flag("scale_attn_weights", true)? { (head_width as f64).sqrt().recip() } else { 1.0 };
        let by_layer = config.flag("scale_attn_by_inverse_layer_idx", false)?;
        let (init, activation) = (NormalInit::of(&config)?, activation(&config, "activation_function", "gelu_new")?);
        // As in the paper, the layers that add to the residual stream are scaled down by the square root of their
        // number.
        let residual_init = NormalInit(init.0 / (2.0 * layers as f64).sqrt());

        let norm = || LayerNorm::new(width).eps(eps);
        let block = |layer: usize| Gpt2Block {
            ln_1: norm(),
            qkv_proj: init.linear(width, 3 * width, true),
            attention_proj: residual_init.linear(width, width, true),
            ln_2: norm(),
            mlp_up: init.linear(width, feedforward, true),
            mlp_down: residual_init.linear(feedforward, width, true),
            attention_dropout: AttentionDropout::new(attention_dropout),
            dropout: Dropout::new(dropout),
            scale: if by_layer { scale / (layer + 1) as f64 } else { scale },
            activation,
        };
        let (tokens, lm_head) =
            LmEmbedding::with_head(init, [vocab, width], None, config.flag("tie_word_embeddings", true)?);
        let generation_config = GenerationConfig::read(files, &config)?;
        Ok(Self {
            tokens,
            positions: LmEmbedding::Plain(init.embedding(max_len, width)),
            dropout: Dropout::new(config.fraction("embd_pdrop", 0.1)?),
            blocks: (0..layers).map(block).collect(),
            norm: norm(),
            lm_head,
            origin: Origin { is_transposed, ..files.origin(ModelTask::LanguageModel) },
            info: DecoderInfo { vocab, max_len, layers, kv_heads: heads, head_width, generation_config, config },
        })
    }

    /// The oldest checkpoints lack the prefix `transformer.`, and also hold each layer's causal mask.
    fn adapt(&mut self, _: &ModelFiles, weights: Weights) -> Result<Weights> {
        let has_prefix = |name: &str| name.starts_with("transformer.") || name.starts_with("lm_head.");
        let weights = weights
            .ignore(|name| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias"))
            .rename(|name| if has_prefix(name) { name.into() } else { format!("transformer.{name}") });
        untie_if_different(self, &weights, "transformer.wte.weight")?;
        Ok(transposed(weights, is_transposed))
    }

    fn quantize(&mut self, quantizer: Quantizer<'_>) -> Option<Result<()>> {
        let layers = self
            .blocks
            .iter_mut()
            .flat_map(|b| [&mut b.qkv_proj, &mut b.attention_proj, &mut b.mlp_up, &mut b.mlp_down]);
        let tables = self.tokens.quantize(quantizer).and_then(|()| self.positions.quantize(quantizer));
        Some(tables.and_then(|()| quantize(layers.chain([&mut self.lm_head]), quantizer)))
    }

    fn export(&self, name: String, tensor: Tensor) -> (String, Tensor) {
        let tensor = if is_transposed(&name) { tensor.t() } else { tensor };
        (name, tensor)
    }

    fn config(&self) -> Config {
        let config = self.info.config.clone().with("tie_word_embeddings", has_tied_head(self));
        config.with("architectures", ["GPT2LMHeadModel"])
    }

    fn save_extras(&self, folder: &Path) -> Result<()> {
        self.info.generation_config.save(folder)
    }
}

impl Pretrained for Gpt2 {}
impl LanguageModel for Gpt2 {}
