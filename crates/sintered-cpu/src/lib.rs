//! Sintered's CPU back end: one generic source for each kernel, run on the widest instruction set that the processor
//! has, over a persistent pool of threads.
//!
//! The order of every sum depends on shapes alone, so results are bit-identical at any thread count.
//!
//! | Layer, from the top | Modules |
//! |---|---|
//! | The back end: choosing kernels, running plans, the compiler's passes | `backend`, `executable`, `tiled`, `pipeline` |
//! | Kernels made of others | `fused`, `movement`, `conv`, `attention`, `recurrent`, `narrow` |
//! | Kernels | `matmul`, `map`, `sparse`, `norm`, `softmax`, `pooling`, `index`, `resample`, `triangle`, `sequence`, `random`, `custom`, `collective` |
//! | What a kernel is | `kernel`, `product` |
//! | Threads, memory and vectors | `partition`, `pool`, `timeline`, `scratch`, `memory`, `simd` |
//!
//! This crate is internal to `sintered` and promises nothing: any release may change any of it.

#[macro_use]
mod simd;

mod attention;
mod backend;
mod collective;
mod conv;
mod custom;
mod distance;
mod executable;
mod fused;
mod index;
mod kernel;
mod map;
mod matmul;
mod memory;
mod movement;
mod narrow;
mod norm;
mod partition;
mod pipeline;
mod pool;
mod pooling;
mod product;
mod random;
mod recurrent;
mod resample;
mod scratch;
mod sequence;
mod softmax;
mod sparse;
#[cfg(test)]
mod testing;
mod tiled;
pub mod timeline;
mod triangle;
mod unoptimised;
mod widen;

pub use backend::Cpu;
pub use memory::empty_cache;
pub use pool::{MAX_THREADS, num_threads, set_num_threads};
pub use simd::Isa;
