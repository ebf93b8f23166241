//! Multi-head attention, and the transformers that are built from it.

mod attention;
mod cache;
mod config;
mod experts;
mod layers;
mod mask;
mod stacks;

pub use attention::MultiheadAttention;
pub use cache::KvCache;
pub use config::TransformerConfig;
pub use experts::MixtureOfExperts;
pub use layers::{TransformerDecoderLayer, TransformerEncoderLayer};
pub use mask::AttentionMask;
pub use stacks::{Transformer, TransformerDecoder, TransformerEncoder};
