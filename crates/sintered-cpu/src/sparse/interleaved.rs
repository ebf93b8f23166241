//! The inner loop where each row of the source is named many times.
//!
//! A narrow block of the source's columns is copied together, so that it stays in the first- or second-level cache. One
//! list's sum then fills too few registers to hide an addition's latency, so several lists are summed side by side.
//! Lists are sorted by length, so that neighbours end nearly together and their loop is predictable.

use std::ops::Range;

use super::lists::{DenseShape, Lists, counts_to_starts};
use super::sums::{Addend, RUN, RowSums};
use crate::matmul::view::LINE;
use crate::memory::STREAMED_BYTES;
use crate::scratch::ThreadScratch;
use crate::simd::{MAX_LANES, Simd, Vector, prefetch, prefetch_for_write, prefetch_near, ragged};

/// The columns in a block: two cache lines. On a Zen 4, one is slower, and so are eight.
pub(super) const BLOCK: usize = 32;
/// Lists are sorted within windows of this many, so that the result is still written roughly in order.
pub(super) const WINDOW: usize = 256;
/// The vectors that are summed at once.
const VECTORS: usize = 8;
/// A copy pays if each of its rows is then read this often, and sorting if the rows have this many columns.
pub(super) const REUSE: usize = 8;
const MIN_WIDTH: usize = 6 * BLOCK;
/// The most bytes of a copy: a core's share of the last cache.
const MAX_BYTES: usize = 4 << 20;
/// How many rows ahead the source is fetched while it is copied, and how many lists ahead their ids and results.
const SOURCE_AHEAD: usize = 32;
const LISTS_AHEAD: usize = 16;

/// Whether this loop is faster than reading the source in place, for so many entries.
pub(super) fn is_faster(source: DenseShape, entries: usize) -> bool {
    let copy_stays_in_cache = source.rows <= MAX_BYTES / size_of::<f32>() / BLOCK;
    let repays_copying = entries >= REUSE * source.rows.max(1);
    let repays_sorting = source.width >= MIN_WIDTH;
    copy_stays_in_cache && repays_copying && repays_sorting
}

/// A list, as the positions whose ids are all in range.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct SortedList {
    row: usize,
    start: usize,
    len: usize,
}

// SAFETY: it is three `usize`s in C's layout, so it has no padding and any bits are valid.
unsafe impl bytemuck::Zeroable for SortedList {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for SortedList {}

/// Fills `order` with the lists from `first` on, each window of them in order of length, by a counting sort.
/// `len` gives the length of a list's ids up to the first that is out of range.
#[inline(always)]
pub(super) fn sort(lists: Lists<'_>, first: usize, order: &mut [SortedList], len: impl Fn(&[i32]) -> usize) {
    /// Longer lists are left in any order, since their ends are a small part of them.
    const LONG: usize = 127;
    for (window, first) in order.chunks_mut(WINDOW).zip((first..).step_by(WINDOW)) {
        let (mut lens, mut next) = ([0; WINDOW], [0; LONG + 1]);
        for (row, own) in (first..).zip(&mut lens[..window.len()]) {
            *own = len(&lists.ids[lists.span(row)]);
            next[LONG.min(*own)] += 1;
        }
        counts_to_starts(&mut next);
        for (row, &len) in (first..).zip(&lens[..window.len()]) {
            window[next[LONG.min(len)]] = SortedList { row, start: lists.span(row).start, len };
            next[LONG.min(len)] += 1;
        }
    }
}

/// Does these columns of the lists in `order`.
///
/// # Safety
/// Nothing else may use those elements of the result meanwhile, and `order` must come from [`sort`] for these lists
/// and this source.
pub(super) unsafe fn run(sums: &RowSums<'_>, order: &[SortedList], columns: Range<usize>) {
    let floats = sums.source.1.rows * BLOCK;
    let mut scratch = ThreadScratch::new::<f32>(floats);
    for first in columns.clone().step_by(BLOCK) {
        let (packed, columns) = (scratch.slice(floats), first..columns.end.min(first + BLOCK));
        with_simd!(sums.isa, |s| s.enter(
            #[inline(always)]
            || {
                pack(s, sums.source, columns.clone(), packed);
                // SAFETY: the caller's promise.
                unsafe { ColumnBlock { s, sums, packed, columns }.run(order) }
            }
        ));
    }
}

#[inline(always)]
fn pack<S: Simd>(s: S, (data, source): (&[f32], DenseShape), columns: Range<usize>, packed: &mut [f32]) {
    for (row, to) in packed.chunks_exact_mut(BLOCK).enumerate() {
        let from = &data[row * source.stride..][columns.clone()];
        (0..BLOCK).step_by(16).for_each(|at| prefetch(from.as_ptr().wrapping_add(SOURCE_AHEAD * source.stride + at)));
        if let Some(whole) = from.first_chunk::<BLOCK>() {
            for vector in 0..BLOCK / S::LANES {
                s.store(&mut to[vector * S::LANES..], s.load(&whole[vector * S::LANES..]));
            }
        } else {
            to.fill(0.0);
            to[..from.len()].copy_from_slice(from);
        }
    }
}

struct ColumnBlock<'a, S> {
    s: S,
    sums: &'a RowSums<'a>,
    packed: &'a [f32],
    columns: Range<usize>,
}

impl<S: Simd> ColumnBlock<'_, S> {
    /// The vectors across a block, and the lists that are summed side by side.
    const ACROSS: usize = BLOCK / S::LANES;
    const SIDE_BY_SIDE: usize = VECTORS / Self::ACROSS;

    #[inline(always)]
    unsafe fn run(&self, order: &[SortedList]) {
        let (width, result) = (self.sums.source.1.width, self.sums.result.as_ptr().wrapping_add(self.columns.start));
        let valued = !self.sums.lists.values.is_empty();
        let mut done = 0;
        // Sorted lists take their ids out of order, which the processor does not foresee.
        let ids_are_far = size_of_val(self.sums.lists.ids) >= STREAMED_BYTES;
        // SAFETY: the caller's promise.
        unsafe {
            while let Some(lists) = order.get(done..done + Self::SIDE_BY_SIDE).filter(|_| self.columns.len() == BLOCK) {
                let ahead = done + LISTS_AHEAD;
                for later in order.get(ahead..ahead + Self::SIDE_BY_SIDE).unwrap_or_default() {
                    let ids = self.sums.lists.ids.as_ptr().wrapping_add(later.start);
                    if ids_are_far {
                        prefetch_near(ids.cast());
                        prefetch_near(ids.wrapping_add(later.len / 2).cast());
                        prefetch_near(ids.wrapping_add(later.len).cast());
                    }
                    for line in 0..BLOCK / LINE {
                        prefetch_for_write(result.wrapping_add(later.row * width + line * LINE));
                    }
                }
                if lists.iter().any(|list| list.len > RUN) {
                    self.one_by_one(lists);
                } else if valued {
                    self.side_by_side::<true>(lists);
                } else {
                    self.side_by_side::<false>(lists);
                }
                done += Self::SIDE_BY_SIDE;
            }
            self.one_by_one(&order[done..]);
        }
    }

    #[inline(always)]
    unsafe fn side_by_side<const VALUED: bool>(&self, lists: &[SortedList]) {
        let mut sums = [self.s.zero(); VECTORS];
        let common = lists.iter().fold(RUN, |least, list| least.min(list.len));
        // SAFETY: each position is one of its list's.
        unsafe {
            // With these in registers, an entry takes one load besides those of its row.
            let ids = self.sums.lists.ids.as_ptr();
            let start_of = |list: usize| ids.add(lists[list % Self::SIDE_BY_SIDE].start);
            let starts: [_; VECTORS / (BLOCK / MAX_LANES)] = std::hint::black_box(std::array::from_fn(start_of));
            for at in 0..common {
                for (number, sums) in sums.chunks_exact_mut(Self::ACROSS).enumerate() {
                    self.add::<VALUED>(*starts[number].add(at), lists[number].start + at, sums);
                }
            }
            for (list, sums) in lists.iter().zip(sums.chunks_exact_mut(Self::ACROSS)) {
                for at in common..list.len {
                    self.add::<VALUED>(*ids.add(list.start + at), list.start + at, sums);
                }
                if self.changes_result(list) {
                    self.store(list.row, BLOCK, sums, self.sums.start);
                }
            }
        }
    }

    /// An empty list leaves even the sign of a zero alone, as it does when the source is read in place.
    #[inline(always)]
    fn changes_result(&self, list: &SortedList) -> bool {
        list.len > 0 || !matches!(self.sums.start, Addend::Result)
    }

    /// For long lists, the last few, and a last block that is narrow.
    #[inline(never)]
    unsafe fn one_by_one(&self, order: &[SortedList]) {
        self.s.enter(
            #[inline(always)]
            || {
                for &SortedList { row, start, len } in order.iter().filter(|list| self.changes_result(list)) {
                    for first in (0..len.max(1)).step_by(RUN) {
                        let sums = &mut [self.s.zero(); VECTORS][..Self::ACROSS];
                        // SAFETY: the caller's promise, and each position is one of the list's.
                        unsafe {
                            for entry in start + first..start + len.min(first + RUN) {
                                let id = self.sums.lists.ids[entry];
                                match self.sums.lists.values {
                                    [] => self.add::<false>(id, entry, sums),
                                    _ => self.add::<true>(id, entry, sums),
                                }
                            }
                            let start = if first == 0 { self.sums.start } else { Addend::Result };
                            self.store(row, self.columns.len(), sums, start);
                        }
                    }
                }
            },
        );
    }

    /// # Safety
    /// The id must be in range, and the position must have a value if `VALUED`.
    #[inline(always)]
    unsafe fn add<const VALUED: bool>(&self, id: i32, entry: usize, sums: &mut [S::V]) {
        let (s, Lists { values, .. }) = (self.s, self.sums.lists);
        // SAFETY: the caller's promise, and the copy has a block for each id in range.
        unsafe {
            let row = self.packed.as_ptr().add(id as u32 as usize * BLOCK);
            for (vector, sum) in sums.iter_mut().enumerate() {
                let term = s.read(row.add(vector * S::LANES));
                *sum = if VALUED { term.mul_add(s.splat(*values.get_unchecked(entry)), *sum) } else { *sum + term };
            }
        }
    }

    /// # Safety
    /// Nothing else may use the block's `len` columns of this row of the result meanwhile.
    #[inline(always)]
    unsafe fn store(&self, row: usize, len: usize, sums: &[S::V], start: Addend<'_>) {
        let first = row * self.sums.source.1.width + self.columns.start;
        // SAFETY: the caller's promise.
        let result = unsafe { self.sums.result.slice(first..first + len) };
        for (vector, &sum) in sums.iter().enumerate() {
            let at = len.min(vector * S::LANES);
            let total = match start {
                Addend::Zero => sum,
                Addend::Bias(bias) => sum + ragged::load(self.s, &bias[self.columns.start..][..len][at..]),
                Addend::Result => sum + ragged::load(self.s, &result[at..]),
            };
            ragged::store(self.s, &mut result[at..], total);
        }
    }
}
