//! Decoding: choosing the tokens that a language model generates, by sampling or by beam search. A
//! [`KvCache`](crate::nn::KvCache) makes each step cheap.

mod beam;
mod sampler;

pub use beam::{BeamSearch, Beams, Hypothesis};
pub use sampler::Sampler;
