//! BERT's embeddings and encoder layers. Their fields are named and nested as in its weight files.

use sintered::Result;
use sintered::prelude::*;

use crate::config::{COUNT, Config, LAYERS, WIDTH};
use crate::layers::{Activation, AttentionDropout, NormalInit, activation, dtype_and_device_of};
use crate::layers::{merge_heads, padding_row, split_heads, with_key_mask};
use crate::{Tokens, keys};

#[derive(Clone, Copy, Debug)]
pub(super) struct BertSettings {
    pub width: usize,
    pub layers: usize,
    pub max_len: usize,
    pub head_dropout: f64,
    pub init: NormalInit,
    dropout: f64,
    vocab: usize,
    types: usize,
    heads: usize,
    feedforward: usize,
    eps: f64,
    attention_dropout: f64,
    activation: Activation,
    padding: Option<i64>,
}

impl BertSettings {
    pub fn of(config: &Config) -> Result<Self> {
        config.check_model_type("bert")?;
        config.check_keys(&keys::BERT)?;
        config.allow_only("is_causal", false)?;
        config.allow_only("position_embedding_type", "absolute")?;
        let (width, vocab) =
            (config.in_range("hidden_size", 768, WIDTH)?, config.in_range("vocab_size", 30522, COUNT)?);
        let dropout = config.fraction("hidden_dropout_prob", 0.1)?;
        Ok(Self {
            width,
            layers: config.in_range("num_hidden_layers", 12, LAYERS)?,
            max_len: config.in_range("max_position_embeddings", 512, COUNT)?,
            head_dropout: config.fraction("classifier_dropout", dropout)?,
            init: NormalInit::of(config)?,
            dropout,
            vocab,
            types: config.in_range("type_vocab_size", 2, COUNT)?,
            heads: config.divisor("num_attention_heads", 12, width)?,
            feedforward: config.in_range("intermediate_size", 3072, COUNT)?,
            eps: config.fraction("layer_norm_eps", 1e-12)?,
            attention_dropout: config.fraction("attention_probs_dropout_prob", 0.1)?,
            activation: activation(config, "hidden_act", "gelu")?,
            padding: padding_row(config, Some(0), vocab)?,
        })
    }

    fn norm(&self) -> LayerNorm {
        LayerNorm::new(self.width).eps(self.eps)
    }
}

#[derive(Debug, Module)]
pub(super) struct BertEmbeddings {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Embedding,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
    dropout: Dropout,
}

impl BertEmbeddings {
    pub fn new(settings: &BertSettings) -> Self {
        let table = |count| settings.init.embedding(count, settings.width);
        Self {
            word_embeddings: settings.init.token_embedding(settings.vocab, settings.width, settings.padding),
            position_embeddings: table(settings.max_len),
            token_type_embeddings: table(settings.types),
            norm: settings.norm(),
            dropout: Dropout::new(settings.dropout),
        }
    }

    pub fn dtype_and_device(&self) -> (DType, Device) {
        dtype_and_device_of(self.norm.weight())
    }

    #[track_caller]
    pub fn forward(&self, tokens: &Tokens) -> Tensor {
        let types = match &tokens.type_ids {
            Some(ids) => self.token_type_embeddings.forward(ids),
            None => self.token_type_embeddings.weight().tensor().select(0, 0),
        };
        let positions = self.position_embeddings.weight().tensor().narrow(0, 0, tokens.ids.size(1));
        let [words, types, positions] =
            [self.word_embeddings.forward(&tokens.ids), types, positions].map(|x| x.cast(self.dtype_and_device().0));
        self.dropout.forward(&self.norm.forward(&(words + types + positions)))
    }
}

/// A projection that is added to the block's input and normalised.
#[derive(Debug, Module)]
struct ResidualOutput {
    dense: Linear,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
    dropout: Dropout,
}

impl ResidualOutput {
    fn new(inputs: usize, settings: &BertSettings) -> Self {
        let dense = settings.init.linear(inputs, settings.width, true);
        Self { dense, norm: settings.norm(), dropout: Dropout::new(settings.dropout) }
    }

    fn forward(&self, x: &Tensor, input: &Tensor) -> Tensor {
        self.norm.forward(&(self.dropout.forward(&self.dense.forward(x)) + input))
    }
}

#[derive(Debug, Module)]
pub(super) struct BertLayer {
    #[module(rename = "attention.self.query")]
    query: Linear,
    #[module(rename = "attention.self.key")]
    key: Linear,
    #[module(rename = "attention.self.value")]
    value: Linear,
    #[module(rename = "attention.output")]
    attention_output: ResidualOutput,
    #[module(rename = "intermediate.dense")]
    intermediate: Linear,
    output: ResidualOutput,
    dropout: AttentionDropout,
    head_width: usize,
    #[module(skip)]
    activation: Activation,
}

impl BertLayer {
    pub fn new(settings: &BertSettings) -> Self {
        let linear = |outputs| settings.init.linear(settings.width, outputs, true);
        Self {
            query: linear(settings.width),
            key: linear(settings.width),
            value: linear(settings.width),
            attention_output: ResidualOutput::new(settings.width, settings),
            intermediate: linear(settings.feedforward),
            output: ResidualOutput::new(settings.feedforward, settings),
            dropout: AttentionDropout::new(settings.attention_dropout),
            head_width: settings.width / settings.heads,
            activation: settings.activation,
        }
    }

    pub fn forward(&self, x: &Tensor, key_mask: Option<&Tensor>) -> Tensor {
        let [q, k, v] = [&self.query, &self.key, &self.value].map(|to| split_heads(&to.forward(x), self.head_width));
        let heads = q.scaled_dot_product_attention(&k, &v, with_key_mask(self.dropout.options(), key_mask));
        let x = self.attention_output.forward(&merge_heads(&heads), x);
        self.output.forward(&(self.activation)(&self.intermediate.forward(&x)), &x)
    }
}
