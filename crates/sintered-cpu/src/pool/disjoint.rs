//! Lets the chunks of a job write separate parts of one slice.

use std::marker::PhantomData;
use std::ops::Range;

/// Splits `data` into pieces of `len` elements, the last perhaps shorter, and runs `task` on each with its index.
#[inline]
pub(crate) fn for_each_chunk<T: Send>(data: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    let total = data.len();
    let data = Disjoint::new(data);
    super::run(total.div_ceil(len), |chunk| {
        // SAFETY: the pool runs each chunk once, and the ranges of different chunks do not overlap.
        task(chunk, unsafe { data.slice(chunk * len..total.min((chunk + 1) * len)) });
    });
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
}
