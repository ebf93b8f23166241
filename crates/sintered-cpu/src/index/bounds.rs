//! Checks that the elements of an index lie on an axis, before any is followed.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sintered_ir::{Fault, Spec};

use super::{ELEMENT_COST, StridedLoops};
use crate::partition::for_each_range;
use crate::simd::{Isa, Simd};

pub(super) struct IndexBounds {
    isa: Isa,
    /// Over the elements in logical order, visiting those that are broadcast once.
    logical: StridedLoops<1>,
    /// Over the same elements in memory order.
    stored: StridedLoops<1>,
    limit: usize,
}

impl IndexBounds {
    pub fn new(isa: Isa, index: &Spec, limit: usize) -> Self {
        let loops = |order: &[usize]| {
            let axes = order.iter().map(|&axis| (index.shape()[axis], [index.strides()[axis]]));
            StridedLoops::new(axes.filter(|&(size, [stride])| size == 0 || stride != 0))
        };
        let logical_order: Vec<usize> = (0..index.rank()).collect();
        Self { isa, logical: loops(&logical_order), stored: loops(&index.order()), limit }
    }

    /// Fails with the first element that is out of range.
    pub fn check(&self, index: &[i64]) -> Result<(), Fault> {
        let (count, all_fit) = (self.stored.len(), AtomicBool::new(true));
        for_each_range(count, ELEMENT_COST * count as f64, &|points| {
            if !self.all_fit(index, points) {
                all_fit.store(false, Relaxed);
            }
        });
        if all_fit.into_inner() { Ok(()) } else { Err(self.first_fault(index)) }
    }

    fn all_fit(&self, index: &[i64], points: Range<usize>) -> bool {
        // The sign bit is set if an index is negative, or if it exceeds the last place.
        let (last, [step], mut signs) = (self.limit as i64 - 1, self.stored.steps(), 0);
        let note = |signs: i64, &value: &i64| signs | value | last.wrapping_sub(value);
        self.stored.for_each_line_dyn(points, &mut |[first], len| {
            signs |= match step {
                0 | 1 => with_simd!(self.isa, |s| s.enter(
                    #[inline(always)]
                    || index[first..][..len].iter().fold(0, note)
                )),
                _ => index[first..].iter().step_by(step).take(len).fold(0, note),
            };
        });
        signs >= 0
    }

    #[cold]
    fn first_fault(&self, index: &[i64]) -> Fault {
        let (limit, mut outside) = (self.limit, None);
        // As unsigned, a negative index is too large.
        visit_all(&self.logical, index, |value| outside = outside.or((value as u64 >= limit as u64).then_some(value)));
        Fault::Index { value: outside.expect("one was just seen"), limit }
    }

    /// At least as many as the times that any one value occurs, not counting those that broadcasting repeats. Values
    /// are counted by their low bits.
    pub fn most_repeats(&self, index: &[i64]) -> usize {
        const COUNTERS: usize = 1024;
        let mut counts = [0usize; COUNTERS];
        visit_all(&self.stored, index, |value| counts[value as usize % COUNTERS] += 1);
        counts.into_iter().max().unwrap_or(0)
    }
}

fn visit_all(loops: &StridedLoops<1>, index: &[i64], mut visit: impl FnMut(i64)) {
    let [step] = loops.steps();
    loops
        .for_each_line_dyn(0..loops.len(), &mut |[first], len| (0..len).for_each(|at| visit(index[first + at * step])));
}
