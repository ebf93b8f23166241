//! Kernels that go through elements in order: scans, sorting, searching, and checks of values.

pub(crate) mod check;
pub(crate) mod keys;
pub(crate) mod nonzero;
pub(crate) mod scan;
pub(crate) mod search;
pub(crate) mod sort;
#[cfg(test)]
mod tests;

/// Evaluates `$body`, whose plain loops the compiler then vectorises for the instruction set `$isa`.
macro_rules! vectorised {
    ($isa:expr, $body:expr) => {
        with_simd!($isa, |s| $crate::simd::Simd::enter(
            s,
            #[inline(always)]
            || $body
        ))
    };
}

pub(crate) use vectorised;

/// The positions of the set bits, from the lowest.
#[inline(always)]
fn set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    (0..mask.count_ones()).map(move |_| {
        let position = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        position
    })
}
