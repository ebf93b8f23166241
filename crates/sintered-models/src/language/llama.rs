//! Llama.

use std::path::Path;

use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

use super::defaults::Defaults;
use super::ends::{Outline, Table, quantize};
use super::rotary::{Rotations, rates};
use super::ties::{has_tied_head, untie_if_different};
use super::{Context, Decoder, LanguageModel, check_decoder};
use crate::config::{COUNT, Config, LAYERS, WIDTH};
use crate::layers::{
    Activation, AttentionDropout, Start, activation, activations_like, merge_heads, padding_row, split_heads,
};
use crate::origin::{Origin, Task};
use crate::pretrained::{Architecture, Quantizer};
use crate::source::Files;
use crate::{Pretrained, keys};

/// `transformers`' `LlamaForCausalLM`, which is also the architecture of SmolLM2 and TinyLlama.
///
/// Its methods are those of [`Pretrained`] and [`LanguageModel`].
#[derive(Debug, Module)]
pub struct Llama {
    #[module(rename = "model.embed_tokens")]
    tokens: Table,
    #[module(rename = "model.layers")]
    blocks: Vec<Block>,
    #[module(rename = "model.norm")]
    norm: RmsNorm,
    lm_head: Linear,
    #[module(flatten)]
    origin: Origin,
    #[module(skip)]
    rates: Vec<f32>,
    #[module(skip)]
    outline: Outline,
}

#[derive(Debug, Module)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

#[derive(Debug, Module)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    dropout: AttentionDropout,
}

#[derive(Debug, Module)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    #[module(skip)]
    activation: Activation,
}

impl Decoder for Llama {
    fn decode(&self, ids: &Tensor, context: &Context<'_>) -> Tensor {
        let mut x = self.tokens.forward(ids, self.activations().0);
        let rotations = Rotations::new(&self.rates, &context.positions, x.dtype());
        for (layer, block) in self.blocks.iter().enumerate() {
            let Block { self_attn: attention, mlp, .. } = block;
            let y = block.input_layernorm.forward(&x);
            let [q, k, v] = [&attention.q_proj, &attention.k_proj, &attention.v_proj].map(|to| to.forward(&y));
            let parts = [rotations.apply(&q), rotations.apply(&k), v].map(|x| split_heads(&x, self.outline.head_width));
            x += attention.o_proj.forward(&merge_heads(&context.attend(layer, parts, attention.dropout.options())));

            let y = block.post_attention_layernorm.forward(&x);
            x += mlp.down_proj.forward(&((mlp.activation)(&mlp.gate_proj.forward(&y)) * mlp.up_proj.forward(&y)));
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

impl Architecture for Llama {
    fn build(files: &Files) -> Result<Self> {
        let config = files.config("config.json")?;
        check_decoder(&config, "llama")?;
        config.check(&keys::LLAMA)?;
        let (width, vocab) = (config.within("hidden_size", 4096, WIDTH)?, config.within("vocab_size", 32000, COUNT)?);
        let heads = match config.value("head_dim") {
            Some(_) => config.within("num_attention_heads", 32, WIDTH)?,
            None => config.divisor("num_attention_heads", 32, width)?,
        };
        let head_width = config.within("head_dim", width / heads, WIDTH)?;
        if !head_width.is_multiple_of(2) {
            return Err(config.fault("head_dim", format!("so a head has {head_width} features, which do not pair up")));
        }
        let kv_heads = config.divisor("num_key_value_heads", heads, heads)?;
        let layers = config.within("num_hidden_layers", 32, LAYERS)?;
        let feedforward = config.within("intermediate_size", 11008, COUNT)?;
        let (eps, dropout) = (config.share("rms_norm_eps", 1e-6)?, config.share("attention_dropout", 0.0)?);
        let (attention_bias, mlp_bias) = (config.flag("attention_bias", false)?, config.flag("mlp_bias", false)?);
        let (start, activation) = (Start::of(&config)?, activation(&config, "hidden_act", "silu")?);
        let max_len = config.within("max_position_embeddings", 2048, COUNT)?;
        let rates = rates(&config, head_width, max_len)?;

        let norm = || RmsNorm::new(width).eps(eps);
        let block = |_| Block {
            input_layernorm: norm(),
            self_attn: Attention {
                q_proj: start.linear(width, heads * head_width, attention_bias),
                k_proj: start.linear(width, kv_heads * head_width, attention_bias),
                v_proj: start.linear(width, kv_heads * head_width, attention_bias),
                o_proj: start.linear(heads * head_width, width, attention_bias),
                dropout: AttentionDropout::new(dropout),
            },
            post_attention_layernorm: norm(),
            mlp: Mlp {
                gate_proj: start.linear(width, feedforward, mlp_bias),
                up_proj: start.linear(width, feedforward, mlp_bias),
                down_proj: start.linear(feedforward, width, mlp_bias),
                activation,
            },
        };
        let (padding, tied) = (padding_row(&config, None, vocab)?, config.flag("tie_word_embeddings", false)?);
        let (tokens, lm_head) = Table::with_head(start, [vocab, width], padding, tied);
        let defaults = Defaults::read(files, &config)?;
        let outline = Outline { vocab, max_len, layers, kv_heads, head_width, defaults, config };
        let origin = files.origin(Task::LanguageModel);
        Ok(Self { tokens, blocks: (0..layers).map(block).collect(), norm: norm(), lm_head, origin, rates, outline })
    }

    fn adapt(&mut self, _: &Files, weights: Weights) -> Result<Weights> {
        untie_if_different(self, &weights, "model.embed_tokens.weight")?;
        Ok(weights.ignore(|name| name.ends_with("rotary_emb.inv_freq")))
    }

    fn quantize(&mut self, quantizer: Quantizer<'_>) -> Option<Result<()>> {
        let layers = self.blocks.iter_mut().flat_map(|Block { self_attn: a, mlp: m, .. }| {
            [
                &mut a.q_proj,
                &mut a.k_proj,
                &mut a.v_proj,
                &mut a.o_proj,
                &mut m.gate_proj,
                &mut m.up_proj,
                &mut m.down_proj,
            ]
        });
        Some(self.tokens.quantize(quantizer).and_then(|()| quantize(layers.chain([&mut self.lm_head]), quantizer)))
    }

    fn config(&self) -> Config {
        let config = self.outline.config.clone().with("tie_word_embeddings", has_tied_head(self));
        config.with("architectures", ["LlamaForCausalLM"])
    }

    fn save_extras(&self, folder: &Path) -> Result<()> {
        self.outline.save_extras(folder)
    }
}

impl Pretrained for Llama {}
impl LanguageModel for Llama {}
