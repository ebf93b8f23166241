//! Lets the chunks of a job write separate parts of one slice.

use std::marker::PhantomData;
use std::ops::Range;

/// Splits `data` into pieces of `len` elements, the last perhaps shorter, and runs `task` on each with its index.
#[inline]
pub(crate) fn for_each_chunk<T: Send>(data: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    // The task is passed on as a trait object, so that it is optimised once and not again inside each wrapper.
    #[inline(never)]
    fn run<T: Send>(data: &mut [T], len: usize, task: &(dyn Fn(usize, &mut [T]) + Sync)) {
        let data = Disjoint::new(data);
        // SAFETY: the pool runs each chunk once.
        super::run(data.len.div_ceil(len), |chunk| task(chunk, unsafe { data.chunk(chunk, len) }));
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

/// A mutable slice that several threads share, each keeping to its own elements.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the elements can be reached only through `unsafe` code, which promises that each is used by one thread.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), len: data.len(), borrow: PhantomData }
    }

    /// The address of the first element, for parts that are not one range.
    pub fn as_ptr(&self) -> *mut T {
        self.start
    }

    /// Panics if `range` is out of bounds.
    ///
    /// # Safety
    /// Nothing else may use these elements while the result lives.
    #[inline]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies within the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// Piece number `index`, of pieces of `len` elements, cut off at the end of the slice.
    ///
    /// # Safety
    /// As for [`Disjoint::slice`].
    #[inline]
    unsafe fn chunk(&self, index: usize, len: usize) -> &'a mut [T] {
        let bound = |index: usize| self.len.min(index.saturating_mul(len));
        // SAFETY: the caller's promise.
        unsafe { self.slice(bound(index)..bound(index + 1)) }
    }
}
