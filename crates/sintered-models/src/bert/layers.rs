//! BERT's embeddings and blocks. The nesting is that of the names in its files.

use sintered::Result;
use sintered::prelude::*;

use crate::config::{COUNT, Config, LAYERS, WIDTH};
use crate::layers::{Activation, AttentionDropout, Start, activation, activations_like};
use crate::layers::{merge_heads, padding_row, seeing, split_heads};
use crate::{Tokens, keys};

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub width: usize,
    pub layers: usize,
    pub max_len: usize,
    pub head_dropout: f64,
    pub start: Start,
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

impl Settings {
    pub fn of(config: &Config) -> Result<Self> {
        config.of_type("bert")?;
        config.check(&keys::BERT)?;
        config.only("is_causal", false)?;
        config.only("position_embedding_type", "absolute")?;
        let (width, vocab) = (config.within("hidden_size", 768, WIDTH)?, config.within("vocab_size", 30522, COUNT)?);
        let dropout = config.share("hidden_dropout_prob", 0.1)?;
        Ok(Self {
            width,
            layers: config.within("num_hidden_layers", 12, LAYERS)?,
            max_len: config.within("max_position_embeddings", 512, COUNT)?,
            head_dropout: config.share("classifier_dropout", dropout)?,
            start: Start::of(config)?,
            dropout,
            vocab,
            types: config.within("type_vocab_size", 2, COUNT)?,
            heads: config.divisor("num_attention_heads", 12, width)?,
            feedforward: config.within("intermediate_size", 3072, COUNT)?,
            eps: config.share("layer_norm_eps", 1e-12)?,
            attention_dropout: config.share("attention_probs_dropout_prob", 0.1)?,
            activation: activation(config, "hidden_act", "gelu")?,
            padding: padding_row(config, Some(0), vocab)?,
        })
    }

    fn norm(&self) -> LayerNorm {
        LayerNorm::new(self.width).eps(self.eps)
    }
}

#[derive(Debug, Module)]
pub(super) struct Embeddings {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Embedding,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
    dropout: Dropout,
}

impl Embeddings {
    pub fn new(settings: &Settings) -> Self {
        let table = |count| settings.start.embedding(count, settings.width);
        Self {
            word_embeddings: settings.start.tokens(settings.vocab, settings.width, settings.padding),
            position_embeddings: table(settings.max_len),
            token_type_embeddings: table(settings.types),
            norm: settings.norm(),
            dropout: Dropout::new(settings.dropout),
        }
    }

    pub fn activations(&self) -> (DType, Device) {
        activations_like(self.norm.weight())
    }

    #[track_caller]
    pub fn forward(&self, tokens: &Tokens) -> Tensor {
        let types = match &tokens.type_ids {
            Some(ids) => self.token_type_embeddings.forward(ids),
            None => self.token_type_embeddings.weight().tensor().select(0, 0),
        };
        let positions = self.position_embeddings.weight().tensor().narrow(0, 0, tokens.ids.size(1));
        let [words, types, positions] =
            [self.word_embeddings.forward(&tokens.ids), types, positions].map(|x| x.cast(self.activations().0));
        self.dropout.forward(&self.norm.forward(&(words + types + positions)))
    }
}

/// A projection that is added to the block's input and normalised.
#[derive(Debug, Module)]
struct Output {
    dense: Linear,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
    dropout: Dropout,
}

impl Output {
    fn new(inputs: usize, settings: &Settings) -> Self {
        let dense = settings.start.linear(inputs, settings.width, true);
        Self { dense, norm: settings.norm(), dropout: Dropout::new(settings.dropout) }
    }

    fn forward(&self, x: &Tensor, input: &Tensor) -> Tensor {
        self.norm.forward(&(self.dropout.forward(&self.dense.forward(x)) + input))
    }
}

#[derive(Debug, Module)]
pub(super) struct Block {
    #[module(rename = "attention.self.query")]
    query: Linear,
    #[module(rename = "attention.self.key")]
    key: Linear,
    #[module(rename = "attention.self.value")]
    value: Linear,
    #[module(rename = "attention.output")]
    mix: Output,
    #[module(rename = "intermediate.dense")]
    expand: Linear,
    output: Output,
    dropout: AttentionDropout,
    head_width: usize,
    #[module(skip)]
    activation: Activation,
}

impl Block {
    pub fn new(settings: &Settings) -> Self {
        let linear = |outputs| settings.start.linear(settings.width, outputs, true);
        Self {
            query: linear(settings.width),
            key: linear(settings.width),
            value: linear(settings.width),
            mix: Output::new(settings.width, settings),
            expand: linear(settings.feedforward),
            output: Output::new(settings.feedforward, settings),
            dropout: AttentionDropout::new(settings.attention_dropout),
            head_width: settings.width / settings.heads,
            activation: settings.activation,
        }
    }

    pub fn forward(&self, x: &Tensor, present: Option<&Tensor>) -> Tensor {
        let [q, k, v] = [&self.query, &self.key, &self.value].map(|to| split_heads(&to.forward(x), self.head_width));
        let heads = q.scaled_dot_product_attention(&k, &v, seeing(self.dropout.options(), present));
        let x = self.mix.forward(&merge_heads(&heads), x);
        self.output.forward(&(self.activation)(&self.expand.forward(&x)), &x)
    }
}
