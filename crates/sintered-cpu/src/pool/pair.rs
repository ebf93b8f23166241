//! Lets the chunks of a job write matching parts of two slices.

use super::Disjoint;

/// As [`super::for_each_chunk`], for two slices with a piece length each. The first decides the number of pieces, and
/// pieces beyond the end of the second are empty.
#[inline]
pub(crate) fn for_each_chunk_pair<A: Send, B: Send>(
    (first, first_len): (&mut [A], usize),
    (second, second_len): (&mut [B], usize),
    task: impl Fn(usize, &mut [A], &mut [B]) + Sync,
) {
    let total = second.len();
    let second = Disjoint::new(second);
    super::for_each_chunk(first, first_len, |chunk, first| {
        let bound = |chunk: usize| total.min(chunk.saturating_mul(second_len));
        // SAFETY: the pool runs each chunk once, and the ranges of different chunks do not overlap.
        task(chunk, first, unsafe { second.slice(bound(chunk)..bound(chunk + 1)) });
    });
}
