//! Choosing the tokens that a language model generates. [`KvCache`](crate::nn::KvCache) makes each step cheap.

mod beam;
mod sampler;

pub use beam::{BeamSearch, Beams, Hypothesis};
pub use sampler::Sampler;
