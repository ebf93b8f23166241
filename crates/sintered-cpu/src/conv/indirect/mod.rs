//! Convolution as a matmul whose left factor is read where it lies, through lists of addresses (Dukhan, 2019, "The
//! Indirect Convolution Algorithm"). It saves the copy that im2col makes of each pixel for each tap.
//!
//! [`images`] has the forward pass and the input gradient, [`filters`] the weight gradient, and [`microkernel`] the register
//! tile of both.

mod filters;
mod images;
mod microkernel;

pub(super) use filters::IndirectWeightGradient;
pub(super) use images::IndirectConv;
