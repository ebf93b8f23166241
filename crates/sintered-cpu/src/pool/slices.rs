//! Jobs whose chunks each write one piece of a slice.

use super::disjoint::Disjoint;
use super::workers;

/// Splits `data` into pieces of `len` elements, the last perhaps shorter, and runs `task` on each with its index.
#[inline]
pub(crate) fn for_each_chunk<T: Send>(data: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    // The task is passed on as a trait object, so that it is optimised once and not again inside each wrapper.
    #[inline(never)]
    fn run<T: Send>(data: &mut [T], len: usize, task: &(dyn Fn(usize, &mut [T]) + Sync)) {
        let chunks = data.len().div_ceil(len);
        let data = Disjoint::new(data);
        // SAFETY: the pool runs each chunk once.
        workers::run(chunks, |chunk| task(chunk, unsafe { data.chunk(chunk, len) }));
    }
    run(data, len, &task);
}

/// As [`for_each_chunk`], for two slices with a piece length each. The first decides the number of pieces, and pieces
/// beyond the end of the second are empty.
#[inline]
pub(crate) fn for_each_chunk_pair<A: Send, B: Send>(
    first: (&mut [A], usize),
    second: (&mut [B], usize),
    task: impl Fn(usize, &mut [A], &mut [B]) + Sync,
) {
    type PairTask<'a, A, B> = &'a (dyn Fn(usize, &mut [A], &mut [B]) + Sync);

    #[inline(never)]
    fn run<A: Send, B: Send>(first: (&mut [A], usize), second: (&mut [B], usize), task: PairTask<'_, A, B>) {
        let (second, second_len) = (Disjoint::new(second.0), second.1);
        // SAFETY: the pool runs each chunk once.
        for_each_chunk(first.0, first.1, |chunk, first| task(chunk, first, unsafe { second.chunk(chunk, second_len) }));
    }
    run(first, second, &task);
}
