//! The ops that have a decomposition. That runs in their place for `f64`, for empty tensors, and beyond the limits that
//! each module's `select` functions state.

pub mod attention;
mod common;
pub mod conv;
pub mod narrow;
pub mod norm;
pub mod pooling;
pub mod recurrent;
mod rows;
pub mod softmax;
pub mod sparse;
#[cfg(test)]
pub mod tests;
mod tiles;

pub use common::check_specs;
