//! Vectors of `f32` on each instruction set, behind one safe interface.
//!
//! A value of a [`Simd`] type proves that the processor has that set, and so does any [`Vector`] made through it.
//! Generic code gets the set's instructions only once it is inlined into [`Simd::enter`], so every function and closure
//! between `enter` and the vector operations must be `#[inline(always)]`. A missed one is right, but many times slower.
//!
//! [`vector`] has the traits, a module for each set implements them, and [`isa`] chooses among the sets at run time.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod denormals;
mod fold;
#[macro_use]
mod isa;
pub(crate) mod math;
pub(crate) mod math64;
mod multiplier;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
#[cfg(any(test, not(target_arch = "x86_64")))]
pub(crate) mod portable;
mod prefetch;
pub(crate) mod ragged;
#[cfg(target_arch = "x86_64")]
pub(crate) mod sse2;
#[cfg(test)]
mod tests;
mod vector;

pub(crate) use denormals::FlushDenormals;
pub(crate) use fold::{fold, largest_number};
pub(crate) use isa::DetectedIsa;
pub use isa::Isa;
pub(crate) use multiplier::Multiplier;
pub(crate) use prefetch::{prefetch, prefetch_for_write, prefetch_near};
pub(crate) use vector::{ConcreteVector, MAX_LANES, Simd, Splat, Vector};
