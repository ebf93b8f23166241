//! BERT, and the ways of pooling its hidden states into one vector.

mod classifier;
mod layers;

pub use classifier::BertClassifier;
pub(crate) use classifier::has_other_head;
use layers::{BertEmbeddings, BertLayer, BertSettings};
use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

use crate::config::Config;
use crate::origin::{ModelTask, Origin};
use crate::pretrained::Architecture;
use crate::source::ModelFiles;
use crate::{Pretrained, Tokens};

/// The BERT encoder, like `transformers`' `BertModel`. It can load a checkpoint with any head, and leaves the head out.
///
/// See Devlin et al., "BERT: Pre-training of Deep Bidirectional Transformers for Language Understanding" (2018).
#[derive(Debug, Module)]
pub struct Bert {
    embeddings: BertEmbeddings,
    #[module(rename = "encoder.layer")]
    blocks: Vec<BertLayer>,
    /// Only a classifier uses it, and checkpoints of masked language models lack it.
    #[module(rename = "pooler.dense")]
    pooler: Option<Linear>,
    #[module(flatten)]
    origin: Origin,
    #[module(skip)]
    settings: BertSettings,
    #[module(skip)]
    config: Config,
}

impl Bert {
    /// The last layer's hidden states: `[batch, length]` gives `[batch, length, width]`.
    ///
    /// # Panics
    /// If there are more tokens than [`max_len`](Self::max_len), or an id is outside the vocabulary.
    #[track_caller]
    pub fn forward(&self, tokens: impl Into<Tokens>) -> Tensor {
        self.run(&tokens.into(), drop)
    }

    /// The output of the embeddings, and then that of each layer.
    #[track_caller]
    pub fn hidden_states(&self, tokens: impl Into<Tokens>) -> Vec<Tensor> {
        let mut states = Vec::new();
        let last = self.run(&tokens.into(), |state| states.push(state));
        states.push(last);
        states
    }

    /// The size of a hidden state, which is `hidden_size` in its config.
    pub fn width(&self) -> usize {
        self.settings.width
    }

    /// The most tokens that a text may have.
    pub fn max_len(&self) -> usize {
        self.settings.max_len
    }

    /// Where its activations are.
    #[cfg(feature = "text")]
    pub(crate) fn device(&self) -> Device {
        self.embeddings.dtype_and_device().1
    }

    #[track_caller]
    fn run(&self, tokens: &Tokens, mut on_hidden_state: impl FnMut(Tensor)) -> Tensor {
        tokens.checked_len(self.max_len());
        let (key_mask, mut x) = (tokens.bool_mask(), self.embeddings.forward(tokens));
        for block in &self.blocks {
            let next = block.forward(&x, key_mask.as_ref());
            on_hidden_state(std::mem::replace(&mut x, next));
        }
        x
    }

    fn new_pooler(&self) -> Linear {
        self.settings.init.linear(self.width(), self.width(), true)
    }
}

/// Renames the tensors of older checkpoints, and drops the position ids and the heads for pre-training.
fn update_legacy_names(weights: Weights) -> Weights {
    let rename = |name: &str| name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias");
    weights.rename(rename).ignore(|name| name.ends_with("embeddings.position_ids") || name.starts_with("cls."))
}

impl Architecture for Bert {
    fn build(files: &ModelFiles) -> Result<Self> {
        let config = files.config("config.json")?;
        let settings = BertSettings::of(&config)?;
        let (embeddings, blocks) =
            (BertEmbeddings::new(&settings), (0..settings.layers).map(|_| BertLayer::new(&settings)));
        let origin = files.origin(ModelTask::Features);
        let bert = Self { embeddings, blocks: blocks.collect(), pooler: None, origin, settings, config };
        Ok(Self { pooler: Some(bert.new_pooler()), ..bert })
    }

    fn adapt(&mut self, _: &ModelFiles, weights: Weights) -> Result<Weights> {
        let has_head = weights.names().any(|name| name.starts_with("bert."));
        let weights = update_legacy_names(if has_head { weights.within("bert.") } else { weights });
        self.pooler.take_if(|_| !weights.names().any(|name| name.starts_with("pooler.")));
        Ok(weights)
    }

    fn config(&self) -> Config {
        self.config.clone().with("architectures", ["BertModel"])
    }
}

impl Pretrained for Bert {}

/// How the hidden states of a text become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pooling {
    /// The hidden state of the first token, `[CLS]`.
    First,
    /// The mean over the tokens.
    Mean,
    /// Each feature's largest value among the tokens.
    Max,
}

impl Pooling {
    /// Pools `hidden`, the states `[batch, length, width]` of `tokens`, into `[batch, width]`. Padding is left out.
    #[track_caller]
    pub fn apply(self, hidden: &Tensor, tokens: &Tokens) -> Tensor {
        match (self, tokens.bool_mask().map(|key_mask| key_mask.unsqueeze(2))) {
            (Self::First, None) => hidden.select(1, 0),
            (Self::First, Some(key_mask)) => {
                let first = key_mask.cast(DType::I64).argmax(1).unsqueeze(1);
                hidden.gather(1, &first.expand([hidden.size(0), 1, hidden.size(2)])).squeeze(1)
            }
            (Self::Mean, None) => hidden.mean_axis(1),
            (Self::Max, None) => hidden.max_axis(1),
            (Self::Mean, Some(key_mask)) => {
                key_mask.where_cond(hidden, 0.0).sum_axis(1) / key_mask.cast(hidden.dtype()).sum_axis(1).clamp_min(1.0)
            }
            (Self::Max, Some(key_mask)) => key_mask.where_cond(hidden, f64::NEG_INFINITY).max_axis(1),
        }
    }
}
