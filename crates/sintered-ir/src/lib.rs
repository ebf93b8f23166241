//! What Sintered computes, apart from where: dtypes, layouts, scalar expressions, the primitive ops with their shape
//! rules, graphs of them, the passes that turn a graph into a plan, and the interface that a device implements.
//!
//! This crate is internal to `sintered` and promises nothing: any release may change any of it.

#![forbid(unsafe_code)]

pub mod backend;
mod dtype;
mod error;
pub mod expr;
pub mod graph;
mod layout;
pub mod op;
pub mod passes;
pub mod pipeline;
pub mod plan;

pub use dtype::{DType, Kind, Number};
pub use error::{Fault, Invalid, mixed_dtypes};
pub use layout::{AxisSet, Dims, Layout, MAX_ELEMENTS, MAX_RANK, Spec, broadcast_shapes, inverse};
