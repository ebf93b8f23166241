//! Compiled functions: they give what eager code gives, and each rule about them holds.

mod captures;
mod decompositions;
mod extending;
mod failures;
mod gradients;
mod guards;
mod message_passing;
mod plans;
mod profiles;
pub mod random_graphs;
mod scripts;
mod shapes;
mod state;
pub mod switches;
mod views;
