//! Kernels that go through elements in order: running sums, sorting, and checks of values.

pub(crate) mod check;
pub(crate) mod scan;
pub(crate) mod sort;
#[cfg(test)]
mod tests;
