//! Products with a sparse matrix. The tuned ones are in `f32`, and [`generic`] has the others.
//!
//! The product and the table's gradient are one loop: add up listed rows of a dense matrix in registers, one block of
//! its columns at a time. [`sums`] reads the rows in place, and [`interleaved`] from a copy where they are much reused.
//! For the gradient the lists go through a [`transposition`] first. So nothing is scattered, no atomics are needed, and
//! every sum has a fixed order, which is the same in both loops.

pub(crate) mod dots;
mod generic;
mod interleaved;
mod lists;
pub(crate) mod product;
mod sums;
#[cfg(test)]
mod tests;
pub(crate) mod transposed;
mod transposition;

pub(crate) use lists::counts_to_starts;

/// What one multiplication costs, in multiply-adds of a dense matmul, which reads far less for each.
const MULTIPLY_COST: f64 = 4.0;
/// What sorting one entry costs, likewise.
const SORTING_COST: f64 = 100.0;
