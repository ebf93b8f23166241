//! The pieces that the models share: initialisation, activations, and helpers for attention.

use sintered::Result;
use sintered::io::Weights;
use sintered::prelude::*;

use crate::config::Config;

pub(crate) type Activation = fn(&Tensor) -> Tensor;

/// The activation that `key` names, as `transformers` names them.
pub(crate) fn activation(config: &Config, key: &str, default: &str) -> Result<Activation> {
    let choices: [(&str, Activation); 7] = [
        ("gelu", Tensor::gelu),
        ("gelu_new", Tensor::gelu_tanh),
        ("gelu_fast", Tensor::gelu_tanh),
        ("gelu_pytorch_tanh", Tensor::gelu_tanh),
        ("relu", Tensor::relu),
        ("silu", Tensor::silu),
        ("swish", Tensor::silu),
    ];
    config.choice(key, Some(default), &choices)
}

/// The initialisation that `transformers` uses: normal weights with this standard deviation, and biases of zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NormalInit(pub f64);

impl NormalInit {
    pub fn of(config: &Config) -> Result<Self> {
        config.fraction("initializer_range", 0.02).map(Self)
    }

    fn matrix(self, shape: [usize; 2]) -> Param {
        Init::normal(0.0, self.0).param(shape)
    }

    pub fn linear(self, inputs: usize, outputs: usize, bias: bool) -> Linear {
        let layer = Linear::new(inputs, outputs).with_weight(self.matrix([outputs, inputs]));
        if bias { layer.with_bias(Init::constant(0.0).param(outputs)) } else { layer.without_bias() }
    }

    pub fn embedding(self, count: usize, width: usize) -> Embedding {
        Embedding::new(count, width).with_weight(self.matrix([count, width]))
    }

    /// An embedding of tokens. The row of the padding token starts as zeros, and gets no gradient from a lookup.
    pub fn token_embedding(self, count: usize, width: usize, padding: Option<i64>) -> Embedding {
        let table = self.embedding(count, width);
        let Some(row) = padding else { return table };
        let drawn = table.weight().clone();
        let zeroed = move || drawn.tensor().detach().masked_fill(Tensor::arange(count).eq(row).unsqueeze(1), 0.0);
        table.with_weight(Param::lazy([count, width], zeroed)).padding_idx(row)
    }
}

/// The row of `pad_token_id` in a table of `vocab` tokens, if it has one. A negative id counts from the end.
pub(crate) fn padding_row(config: &Config, default: Option<i64>, vocab: usize) -> Result<Option<i64>> {
    let id = if config.is_null("pad_token_id") { None } else { config.get("pad_token_id")?.or(default) };
    let vocab = vocab as i64;
    Ok(id.filter(|id| (-vocab..vocab).contains(id)).map(|id| id.rem_euclid(vocab)))
}

/// Transposes the matrices that have these names.
pub(crate) fn transposed(weights: Weights, chosen: fn(&str) -> bool) -> Weights {
    weights.transform(chosen, |weight| Ok(if weight.rank() == 2 { weight.t() } else { weight.clone() }))
}

/// Dropout of attention weights.
#[derive(Debug, Module)]
pub(crate) struct AttentionDropout {
    rate: f64,
    mode: Mode,
}

impl AttentionDropout {
    pub fn new(rate: f64) -> Self {
        Self { rate, mode: Mode::new() }
    }

    pub fn options(&self) -> AttentionOptions {
        AttentionOptions::new().dropout(if self.rate > 0.0 && self.mode.is_training() { self.rate } else { 0.0 })
    }
}

/// Lets every query see only the keys that are true in `key_mask`, which is `[batch, keys]`.
pub(crate) fn with_key_mask(options: AttentionOptions, key_mask: Option<&Tensor>) -> AttentionOptions {
    match key_mask {
        Some(key_mask) => options.mask(&key_mask.unsqueeze(1).unsqueeze(1)),
        None => options,
    }
}

/// `[batch, length, features]` to `[batch, heads, length, head_width]`.
pub(crate) fn split_heads(x: &Tensor, head_width: usize) -> Tensor {
    x.unflatten(2, [x.size(2) / head_width, head_width]).transpose(1, 2)
}

pub(crate) fn merge_heads(x: &Tensor) -> Tensor {
    x.transpose(1, 2).flatten_from(2)
}

/// The dtype and device of a model's activations, given the weight of one of its norms. The matrices cannot tell, since
/// they may be held in fewer bits.
pub(crate) fn dtype_and_device_of(scale: Option<&Param>) -> (DType, Device) {
    let scale = scale.expect("the models' norms have a scale");
    (scale.dtype(), scale.device())
}

/// The names of a new head's classes.
#[track_caller]
pub(crate) fn new_labels(op: &str, labels: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    let labels: Vec<String> = labels.into_iter().map(Into::into).collect();
    assert!(!labels.is_empty(), "{op}: a head needs at least one label");
    labels
}

/// Casts and moves a new part of a model, such as a head, to match the model's activations.
#[track_caller]
pub(crate) fn converted_to<M: Module>(part: M, (dtype, device): (DType, Device)) -> M {
    part.cast(dtype);
    part.to_device(device).unwrap_or_else(|error| panic!("{error}"));
    part
}
