//! Runs a recurrence along each line of one axis of a contiguous tensor.
//!
//! Each step waits for the one before, so several lines advance together: as the lanes of vectors if they lie side by
//! side, and otherwise as a few scalar *chains*.
//!
//! A long sum is taken in *segments*, which are chains of their own. Each result is the running sum within its segment,
//! plus the totals of the segments before, which are found first (Blelloch, 1990, "Prefix Sums and Their Applications").

use std::ops::Range;

use sintered_ir::{Fault, Spec};

use super::Element;
use crate::partition::{AxisSplit, for_each_range, for_each_slice, tasks_to_fill_threads};
use crate::pool::Disjoint;
use crate::scratch::Workspace;
use crate::sequence::vectorised;
use crate::simd::Isa;

/// What one element costs in a chain and in a vector, in multiply-adds.
const CHAIN_COST: f64 = 50.0;
const VECTOR_COST: f64 = 20.0;
/// The steps of a segment. It is no power of two, so that neighbouring segments use different sets of the cache.
const SEGMENT: usize = 8400;
/// Chains that advance together. An addition takes two to four cycles.
const CHAINS: usize = 4;
/// The fewest and the most neighbouring lines that advance as vectors.
const SIDE_BY_SIDE: Range<usize> = 8..512;

type Wide<R> = <<R as Recurrence>::Element as Element>::Wide;

pub(super) trait Recurrence: Copy + Sync {
    type Element: Element;
    /// Whether it is a sum, which can be taken in segments.
    const HAS_SEGMENTS: bool;

    /// The number of elements that it can read.
    fn len(self) -> usize;

    /// The state before the first step.
    fn start() -> Wide<Self>;

    /// Advances the state over the element `at`, and gives its result. `before` is the element before it on its line.
    ///
    /// # Safety
    /// Both must be less than [`Recurrence::len`].
    unsafe fn step(self, state: &mut Wide<Self>, at: usize, before: Option<usize>) -> Wide<Self>;
}

/// A tensor as `[blocks, len, inner]`, whose lines run along the middle axis.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    isa: Isa,
    blocks: usize,
    len: usize,
    inner: usize,
    reverse: bool,
}

impl Lines {
    pub fn new(isa: Isa, x: &Spec, axis: usize, reverse: bool) -> Self {
        let (blocks, inner) = (x.shape()[..axis].iter().product(), x.shape()[axis + 1..].iter().product());
        Self { isa, blocks, len: x.shape()[axis], inner, reverse }
    }

    fn numel(&self) -> usize {
        self.blocks * self.len * self.inner
    }

    pub fn run<R: Recurrence>(&self, recurrence: R, out: &Disjoint<'_, R::Element>) -> Result<(), Fault> {
        assert!(recurrence.len().min(out.len()) >= self.numel());
        if self.numel() == 0 {
            return Ok(());
        }
        if self.inner >= SIDE_BY_SIDE.start {
            self.side_by_side(recurrence, out);
        } else if R::HAS_SEGMENTS && self.len > SEGMENT && self.blocks * self.inner < 64 * CHAINS {
            self.in_segments(recurrence, out)?;
        } else {
            self.whole_chains(recurrence, out);
        }
        Ok(())
    }

    /// The element of a line at which this step is taken, from the line's first.
    #[inline(always)]
    fn offset(self, step: usize) -> usize {
        self.inner * if self.reverse { self.len - 1 - step } else { step }
    }

    /// How far before that element the line has another, if it has.
    #[inline(always)]
    fn distance_back(self, step: usize) -> Option<usize> {
        (self.offset(step) > 0).then_some(self.inner)
    }

    /// The first element of each of these lines.
    fn starts(self, lines: Range<usize>) -> impl Iterator<Item = usize> {
        let (mut block, mut column) = (lines.start / self.inner, lines.start % self.inner);
        lines.map(move |_| {
            let first = block * self.len * self.inner + column;
            (block, column) = if column + 1 == self.inner { (block + 1, 0) } else { (block, column + 1) };
            first
        })
    }

    /// Takes `steps` steps on each chain, which is a line's first element and the step to start from. It calls `visit`
    /// with the chain's index and the outcome of each, and gives the last states.
    ///
    /// # Safety
    /// The steps must be on their lines, and `recurrence` must have all the elements.
    #[inline(always)]
    unsafe fn advance<R: Recurrence, const N: usize>(
        self,
        recurrence: R,
        chains: [(usize, usize); N],
        steps: usize,
        visit: impl Fn(usize, usize, Wide<R>),
    ) -> [Wide<R>; N] {
        let (mut states, starts) = ([R::start(); N], chains.map(|(first, from)| first + self.offset(from)));
        let (mut moved, stride) = (0usize, if self.reverse { self.inner.wrapping_neg() } else { self.inner });
        for step in 0..steps {
            for (index, state) in states.iter_mut().enumerate() {
                let (at, back) = (starts[index].wrapping_add(moved), self.distance_back(chains[index].1 + step));
                // SAFETY: the caller's promise.
                visit(index, at, unsafe { recurrence.step(state, at, back.map(|back| at - back)) });
            }
            moved = moved.wrapping_add(stride);
        }
        states
    }

    fn whole_chains<R: Recurrence>(&self, recurrence: R, out: &Disjoint<'_, R::Element>) {
        for_each_range(self.blocks * self.inner, CHAIN_COST * self.numel() as f64, &|lines| {
            let (this, recurrence, out) = (*self, recurrence, out.as_ptr());
            // SAFETY: `run` checked the length of `out`, and each line is in one range.
            let store = |_, at: usize, result| unsafe { out.add(at).write(R::Element::narrow(result)) };
            let mut chains = this.starts(lines.clone()).map(|first| (first, 0));
            for _ in 0..lines.len() / CHAINS {
                let group: [_; CHAINS] = std::array::from_fn(|_| chains.next().expect("they were counted"));
                // SAFETY: these are whole lines, and `run` checked the recurrence's length.
                unsafe { this.advance(recurrence, group, this.len, store) };
            }
            for chain in chains {
                // SAFETY: likewise.
                unsafe { this.advance(recurrence, [chain], this.len, store) };
            }
        });
    }

    fn in_segments<R: Recurrence>(&self, recurrence: R, out: &Disjoint<'_, R::Element>) -> Result<(), Fault> {
        let work = CHAIN_COST * self.numel() as f64;
        let (segments, lines) = (self.len.div_ceil(SEGMENT), self.blocks * self.inner);
        // Chains are numbered segment by segment, so those of the last segment, which may be shorter, come last.
        let chain = |index: usize| {
            let line = index % lines;
            (line / self.inner * self.len * self.inner + line % self.inner, index / lines * SEGMENT)
        };
        let whole = (segments - 1) * lines;
        let mut totals = Workspace::new::<Wide<R>>(segments * lines)?;
        let totals = totals.slice::<Wide<R>>();
        for_each_slice(&mut totals[lines..], CHAINS, work / 2.0, &|first, totals| {
            for (group, totals) in (first..).zip(totals.chunks_mut(CHAINS)) {
                let chains: [_; CHAINS] = std::array::from_fn(|at| chain((group * CHAINS + at).min(whole - 1)));
                // SAFETY: these segments are whole, and `run` checked the recurrence's length.
                let sums = unsafe { self.advance(recurrence, chains, SEGMENT, |_, _, _| ()) };
                totals.copy_from_slice(&sums[..totals.len()]);
            }
        });
        // Each chain's entry held the total of the segment before it, and now gets that of all before it.
        totals[..lines].fill(R::start());
        (lines..totals.len()).for_each(|index| totals[index] = R::Element::add(totals[index - lines], totals[index]));

        let earlier = &*totals;
        for_each_range(earlier.len(), work, &|mut indices| {
            let (this, recurrence, out) = (*self, recurrence, out.as_ptr());
            // SAFETY: `run` checked the length of `out`, and each chain is in one range.
            let store = |at: usize, earlier, sum| unsafe {
                out.add(at).write(R::Element::narrow(R::Element::add(earlier, sum)))
            };
            while indices.start + CHAINS <= indices.end.min(whole) {
                let chains: [_; CHAINS] = std::array::from_fn(|at| chain(indices.start + at));
                let earlier: [_; CHAINS] = std::array::from_fn(|at| earlier[indices.start + at]);
                // SAFETY: these segments are whole.
                unsafe { this.advance(recurrence, chains, SEGMENT, |index, at, sum| store(at, earlier[index], sum)) };
                indices.start += CHAINS;
            }
            for index in indices {
                let ((first, from), earlier) = (chain(index), earlier[index]);
                let steps = SEGMENT.min(this.len - from);
                // SAFETY: the steps end with the line.
                unsafe { this.advance(recurrence, [(first, from)], steps, |_, at, sum| store(at, earlier, sum)) };
            }
        });
        Ok(())
    }

    fn side_by_side<R: Recurrence>(&self, recurrence: R, out: &Disjoint<'_, R::Element>) {
        let work = VECTOR_COST * self.numel() as f64;
        let pieces = self.inner.div_ceil(SIDE_BY_SIDE.end).max(tasks_to_fill_threads(work).div_ceil(self.blocks));
        let columns = AxisSplit::by_count(self.inner, pieces, 16);
        for_each_range(self.blocks * columns.count, work, &|tasks| {
            let mut states = [R::start(); SIDE_BY_SIDE.end];
            for task in tasks {
                let (block, columns) = (task / columns.count, columns.piece(task % columns.count));
                let (first, states) = (block * self.len * self.inner + columns.start, &mut states[..columns.len()]);
                // SAFETY: `run` checked the lengths, and each task has its own columns of its block.
                vectorised!(self.isa, unsafe { self.advance_vectors(recurrence, first, states, out.as_ptr()) });
            }
        });
    }

    /// # Safety
    /// A line must start at each of the `states.len()` elements from `first`. `recurrence` and `out` must have all the
    /// elements, and nobody else may use those lines of `out`.
    #[inline(always)]
    unsafe fn advance_vectors<R: Recurrence>(
        self,
        recurrence: R,
        first: usize,
        states: &mut [Wide<R>],
        out: *mut R::Element,
    ) {
        states.fill(R::start());
        for step in 0..self.len {
            let (start, back) = (first + self.offset(step), self.distance_back(step));
            for (column, state) in states.iter_mut().enumerate() {
                let at = start + column;
                // SAFETY: the caller's promise.
                unsafe {
                    let result = recurrence.step(state, at, back.map(|back| at - back));
                    out.add(at).write(R::Element::narrow(result));
                }
            }
        }
    }
}
