//! Layers, with PyTorch's defaults, initialisation and parameter names.
//!
//! Initialisation is lazy. A layer reserves a random number generator in `new`, and draws its weights only when they
//! are first read. So builder methods cost nothing, and a model that is loaded from a file never draws any.

mod activation;
mod adapter;
mod batch_norm;
mod conv;
mod dropout;
mod embedding;
mod initializer;
mod layer;
mod linear;
mod norm;
mod pooling;
mod positions;
mod quantized;
mod recurrent;
mod resize;
mod sequential;
mod shape;
mod sparse_linear;
mod transformer;
mod weights;

pub use self::activation::{
    ClippedRelu, Elu, Gelu, Glu, Hardsigmoid, Hardswish, Hardtanh, LeakyRelu, LogSigmoid, LogSoftmax, Mish, PRelu,
    Relu, Relu6, Sigmoid, Silu, Softmax, Softplus, SquaredClippedRelu, Tanh,
};
pub use self::batch_norm::{BatchNorm1d, BatchNorm2d, BatchNorm3d};
pub use self::conv::{Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d};
pub use self::dropout::{Dropout, Dropout1d, Dropout2d, Dropout3d};
pub use self::embedding::{Embedding, EmbeddingBag};
pub use self::initializer::Init;
pub use self::layer::{Identity, Layer};
pub use self::linear::Linear;
pub use self::norm::{GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, LayerNorm, RmsNorm};
pub use self::pooling::{
    AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d, AdaptiveMaxPool1d, AdaptiveMaxPool2d, AdaptiveMaxPool3d,
    AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d,
};
pub use self::positions::{LearnedPositions, RotaryPositions, SinusoidalPositions};
pub use self::quantized::QuantizedWeight;
pub use self::recurrent::{Gru, Lstm, Rnn};
pub use self::resize::{Pad, Upsample};
pub use self::sequential::Sequential;
pub use self::shape::{Flatten, FlattenAxes, Reshape};
pub use self::sparse_linear::SparseLinear;
pub use self::transformer::{
    AttentionMask, KvCache, MixtureOfExperts, MultiheadAttention, Transformer, TransformerConfig, TransformerDecoder,
    TransformerDecoderLayer, TransformerEncoder, TransformerEncoderLayer,
};
