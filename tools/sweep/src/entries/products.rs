//! Matrix products, attention, transformers and recurrent layers.

use sintered::prelude::*;

use super::{Entry, Step};
use crate::args::Args;

pub const TABLES: &[&[Entry]] = &[FUNCTIONS, LAYERS, &[("KvCache::attend", attend), ("QuantizedWeight", quantized)]];

functions! { FUNCTIONS, |a|
    "matmul" => a[0].matmul(&a[1]),
    "matmul/batched" => a[0].matmul(&a[1]),
    "matmul/vector" => a[0].matmul(&a[1]),
    "linear" => a[0].linear(&a[1], Some(&a[2])),
    "grouped_matmul" => a[0].grouped_matmul(&a[1], &a[2]),
    "outer" => a[0].outer(&a[1]),
    "einsum" => Tensor::einsum(a.text("equation"), a.tensors),
    "scaled_dot_product_attention" => {
        let options = if a.flag("causal") { AttentionOptions::new().causal() } else { AttentionOptions::new() };
        a[0].scaled_dot_product_attention(&a[1], &a[2], options)
    },
}

macro_rules! recurrent {
    ($layer:ident, $a:ident) => {
        $layer::new($a.size("inputs"), $a.size("hidden"))
            .layers($a.size("layers"))
            .bidirectional($a.flag("bidirectional"))
            .batch_first($a.flag("batch_first"))
    };
}

layers! { LAYERS, |a|
    "Linear" => Linear::new(a.size("inputs"), a.size("outputs")),
    "Linear::forward_block" => Linear::new(a.size("inputs"), a.size("outputs"));
        |layer| layer.forward_block(&a[0], &a[1], a.size("blocks")),
    "Rnn" => recurrent!(Rnn, a),
    "Gru" => recurrent!(Gru, a),
    "Lstm" => recurrent!(Lstm, a),
    "Rnn::step" => Rnn::new(a.size("inputs"), a.size("hidden")); |layer| layer.step(&a[0], Some(&a[1])).0,
    "Gru::step" => Gru::new(a.size("inputs"), a.size("hidden")); |layer| layer.step(&a[0], Some(&a[1])).0,
    "Lstm::step" => Lstm::new(a.size("inputs"), a.size("hidden"));
        |layer| layer.step(&a[0], Some(&(a[1].clone(), a[2].clone()))).0,
    "MixtureOfExperts" => MixtureOfExperts::new(a.size("width"), a.size("hidden"), a.size("experts"), 2),
    "LearnedPositions" => LearnedPositions::new(a[0].size(-2), a[0].size(-1)),
    "SinusoidalPositions" => SinusoidalPositions::new(a[0].size(-1)),
    "RotaryPositions" => RotaryPositions::new(a[0].size(-1)),
    "MultiheadAttention" => attention(a),
    "MultiheadAttention::forward_cross" => attention(a);
        |layer| layer.forward_cross(&a[0], &a[1], &a[1], &AttentionMask::none()),
    "MultiheadAttention::forward_masked" => attention(a); |layer| layer.forward_masked(&a[0], &AttentionMask::causal()),
    "MultiheadAttention::weights" => attention(a); |layer| layer.weights(&a[0], &a[1], &AttentionMask::none()),
    "TransformerEncoderLayer" => TransformerEncoderLayer::new(&config(a)),
    "TransformerEncoder" => TransformerEncoder::new(&config(a), 2).final_norm(false),
    "TransformerDecoderLayer" => TransformerDecoderLayer::new(&config(a));
        |layer| layer.forward(&a[0], &a[1], &AttentionMask::causal(), &AttentionMask::none()),
    "TransformerDecoder" => TransformerDecoder::new(&config(a), 2).final_norm(false);
        |layer| layer.forward(&a[0], &a[1], &AttentionMask::causal(), &AttentionMask::none()),
    "Transformer" => Transformer::new(&config(a), 1, 1); |layer| layer.forward(&a[1], &a[0], None),
}

fn attention(a: &Args) -> MultiheadAttention {
    MultiheadAttention::new(a.size("width"), a.size("heads"))
}

fn config(a: &Args) -> TransformerConfig {
    TransformerConfig::new(a.size("width"), a.size("heads")).feedforward(2 * a.size("width")).dropout(0.0)
}

/// One step of decoding, from a cache that the last two inputs have filled.
fn attend(a: &Args) -> Step {
    let &[batch, heads, length, width] = a[3].shape() else { panic!("keys have four axes") };
    let cache = KvCache::new(1, [batch, heads, length + 1, width]);
    cache.cast(a[0].dtype());
    cache.attend(0, &a[3], &a[3], &a[4], AttentionOptions::new());
    cache.advance(length);
    let run = move |a: &Args| vec![cache.attend(0, &a[0], &a[1], &a[2], AttentionOptions::new())];
    Step { run: Box::new(run), layer: None, updated: Vec::new() }
}

/// A linear layer whose weight is the second input, in 8 bits.
fn quantized(a: &Args) -> Step {
    let layer =
        Linear::new(a[1].size(1), a[1].size(0)).without_bias().with_quantized_weight(QuantizedWeight::new(&a[1]));
    Step { run: Box::new(move |a| vec![layer.forward(&a[0])]), layer: None, updated: Vec::new() }
}
