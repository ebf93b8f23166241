//! The ops that have no decomposition, and so have a kernel for every dtype.

mod gemm;
pub mod generate;
pub mod index;
pub mod matmul;
pub mod movement;
pub mod sequence;
#[cfg(test)]
mod tests;
