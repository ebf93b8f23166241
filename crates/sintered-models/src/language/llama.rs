//! Llama.

use std::path::Path;

use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

use super::LanguageModel;
use super::decoder::{AttentionContext, Decoder, DecoderInfo, check_decoder};
use super::embeddings::{LmEmbedding, quantize};
use super::generation_config::GenerationConfig;
use super::rotary::{RotaryTables, inverse_frequencies};
use super::ties::{has_tied_head, untie_if_different};
use crate::config::{COUNT, Config, LAYERS, WIDTH};
use crate::layers::{
    Activation, AttentionDropout, NormalInit, activation, dtype_and_device_of, merge_heads, padding_row, split_heads,
};
use crate::origin::{ModelTask, Origin};
use crate::pretrained::{Architecture, Quantizer};
use crate::source::ModelFiles;
use crate::{Pretrained, keys};

/// Llama, like `transformers`' `LlamaForCausalLM`. SmolLM2 and TinyLlama have this architecture too. See Touvron et
/// al., "LLaMA: Open and Efficient Foundation Language Models" (2023).
///
/// Its methods are those of [`Pretrained`] and [`LanguageModel`].
#[derive(Debug, Module)]
pub struct Llama {
    #[module(rename = "model.embed_tokens")]
    tokens: LmEmbedding,
    #[module(rename = "model.layers")]
    blocks: Vec<LlamaLayer>,
    #[module(rename = "model.norm")]
    norm: RmsNorm,
    lm_head: Linear,
    #[module(flatten)]
    origin: Origin,
    #[module(skip)]
    inverse_frequencies: Vec<f32>,
    #[module(skip)]
    info: DecoderInfo,
}

#[derive(Debug, Module)]
struct LlamaLayer {
    input_layernorm: RmsNorm,
    self_attn: LlamaAttention,
    post_attention_layernorm: RmsNorm,
    mlp: LlamaMlp,
}

#[derive(Debug, Module)]
struct LlamaAttention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    dropout: AttentionDropout,
}

#[derive(Debug, Module)]
struct LlamaMlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    #[module(skip)]
    activation: Activation,
}

impl Decoder for Llama {
    fn decode(&self, ids: &Tensor, context: &AttentionContext<'_>) -> Tensor {
        let mut x = self.tokens.forward(ids, self.dtype_and_device().0);
        let rotary = RotaryTables::new(&self.inverse_frequencies, &context.positions, x.dtype());
        for (layer, block) in self.blocks.iter().enumerate() {
            let LlamaLayer { self_attn: attention, mlp, .. } = block;
            let y = block.input_layernorm.forward(&x);
            let [q, k, v] = [&attention.q_proj, &attention.k_proj, &attention.v_proj].map(|to| to.forward(&y));
            let parts = [rotary.apply(&q), rotary.apply(&k), v].map(|x| split_heads(&x, self.info.head_width));
            x += attention.o_proj.forward(&merge_heads(&context.attend(layer, parts, attention.dropout.options())));

            let y = block.post_attention_layernorm.forward(&x);
            x += mlp.down_proj.forward(&((mlp.activation)(&mlp.gate_proj.forward(&y)) * mlp.up_proj.forward(&y)));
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

impl Architecture for Llama {
    fn build(files: &ModelFiles) -> Result<Self> {
        let config = files.config("config.json")?;
        check_decoder(&config, "llama")?;
        config.check_keys(&keys::LLAMA)?;
        let (width, vocab) =
            (config.in_range("hidden_size", 4096, WIDTH)?, config.in_range("vocab_size", 32000, COUNT)?);
        let heads = match config.value("head_dim") {
            Some(_) => config.in_range("num_attention_heads", 32, WIDTH)?,
            None => config.divisor("num_attention_heads", 32, width)?,
        };
        let head_width = config.in_range("head_dim", width / heads, WIDTH)?;
        if !head_width.is_multiple_of(2) {
            return Err(config.error("head_dim", format!("so a head has {head_width} features, which do not pair up")));
        }
        let kv_heads = config.divisor("num_key_value_heads", heads, heads)?;
        let layers = config.in_range("num_hidden_layers", 32, LAYERS)?;
        let feedforward = config.in_range("intermediate_size", 11008, COUNT)?;
        let (eps, dropout) = (config.fraction("rms_norm_eps", 1e-6)?, config.fraction("attention_dropout", 0.0)?);
        let (attention_bias, mlp_bias) = (config.flag("attention_bias", false)?, config.flag("mlp_bias", false)?);
        let (init, activation) = (NormalInit::of(&config)?, activation(&config, "hidden_act", "silu")?);
        let max_len = config.in_range("max_position_embeddings", 2048, COUNT)?;
        let inverse_frequencies = inverse_frequencies(&config, head_width, max_len)?;

        let norm = || RmsNorm::new(width).eps(eps);
        let block = |_| LlamaLayer {
            input_layernorm: norm(),
            self_attn: LlamaAttention {
                q_proj: init.linear(width, heads * head_width, attention_bias),
                k_proj: init.linear(width, kv_heads * head_width, attention_bias),
                v_proj: init.linear(width, kv_heads * head_width, attention_bias),
                o_proj: init.linear(heads * head_width, width, attention_bias),
                dropout: AttentionDropout::new(dropout),
            },
            post_attention_layernorm: norm(),
            mlp: LlamaMlp {
                gate_proj: init.linear(width, feedforward, mlp_bias),
                up_proj: init.linear(width, feedforward, mlp_bias),
                down_proj: init.linear(feedforward, width, mlp_bias),
                activation,
            },
        };
        let (padding, tied) = (padding_row(&config, None, vocab)?, config.flag("tie_word_embeddings", false)?);
        let (tokens, lm_head) = LmEmbedding::with_head(init, [vocab, width], padding, tied);
        let generation_config = GenerationConfig::read(files, &config)?;
        let info = DecoderInfo { vocab, max_len, layers, kv_heads, head_width, generation_config, config };
        let origin = files.origin(ModelTask::LanguageModel);
        Ok(Self {
            tokens,
            blocks: (0..layers).map(block).collect(),
            norm: norm(),
            lm_head,
            origin,
            inverse_frequencies,
            info,
        })
    }

    fn adapt(&mut self, _: &ModelFiles, weights: Weights) -> Result<Weights> {
        untie_if_different(self, &weights, "model.embed_tokens.weight")?;
        Ok(weights.ignore(|name| name.ends_with("rotary_emb.inv_freq")))
    }

    fn quantize(&mut self, quantizer: Quantizer<'_>) -> Option<Result<()>> {
        let layers = self.blocks.iter_mut().flat_map(|LlamaLayer { self_attn: a, mlp: m, .. }| {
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
        let config = self.info.config.clone().with("tie_word_embeddings", has_tied_head(self));
        config.with("architectures", ["LlamaForCausalLM"])
    }

    fn save_extras(&self, folder: &Path) -> Result<()> {
        self.info.generation_config.save(folder)
    }
}

impl Pretrained for Llama {}
impl LanguageModel for Llama {}
