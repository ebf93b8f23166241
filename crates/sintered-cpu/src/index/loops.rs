//! Steps through `N` strided tensors of one shape together, a line at a time.

use std::ops::Range;

use sintered_ir::MAX_RANK;

/// The size of an axis, and each tensor's stride along it.
type LoopAxis<const N: usize> = (usize, [usize; N]);

pub(super) struct StridedLoops<const N: usize> {
    /// Innermost first.
    outer: Vec<LoopAxis<N>>,
    line: LoopAxis<N>,
}

impl<const N: usize> StridedLoops<N> {
    /// From axes listed outermost first. Neighbours that every tensor crosses evenly become one.
    pub fn new(axes: impl DoubleEndedIterator<Item = LoopAxis<N>>) -> Self {
        let mut merged = Vec::<LoopAxis<N>>::new();
        for (size, strides) in axes.rev().filter(|&(size, _)| size != 1) {
            match merged.last_mut() {
                Some((inner, steps)) if steps.map(|step| step * *inner) == strides => *inner *= size,
                _ => merged.push((size, strides)),
            }
        }
        let line = if merged.is_empty() { (1, [0; N]) } else { merged.remove(0) };
        Self { outer: merged, line }
    }

    /// The number of points.
    pub fn len(&self) -> usize {
        self.outer.iter().map(|axis| axis.0).product::<usize>() * self.line.0
    }

    /// Each tensor's stride within a line.
    pub fn steps(&self) -> [usize; N] {
        self.line.1
    }

    /// Calls `visit`, in order, with the offsets and the length of each piece of a line among `points`.
    #[inline(always)]
    pub fn for_each_line(&self, points: Range<usize>, mut visit: impl FnMut([usize; N], usize)) {
        if points.is_empty() {
            return;
        }
        let (mut rest, mut skipped) = (points.start / self.line.0, points.start % self.line.0);
        let (mut position, mut offsets) = ([0; MAX_RANK], [0; N]);
        for (at, &(size, strides)) in position.iter_mut().zip(&self.outer) {
            (*at, rest) = (rest % size, rest / size);
            offsets = moved(offsets, strides, *at);
        }
        let mut left = points.len();
        while left > 0 {
            let len = left.min(self.line.0 - skipped);
            visit(moved(offsets, self.line.1, skipped), len);
            (left, skipped) = (left - len, 0);
            for (at, &(size, strides)) in position.iter_mut().zip(&self.outer) {
                (*at, offsets) = (*at + 1, moved(offsets, strides, 1));
                if *at < size {
                    break;
                }
                (*at, offsets) = (0, moved(offsets, strides, size.wrapping_neg()));
            }
        }
    }

    /// As [`StridedLoops::for_each_line`], with a call for each line, so that the loops are compiled once for all that
    /// use this.
    #[inline(never)]
    pub fn for_each_line_dyn(&self, points: Range<usize>, visit: &mut dyn FnMut([usize; N], usize)) {
        self.for_each_line(points, visit);
    }
}

/// `offsets` after `by` steps of `strides`. A negative number of steps wraps.
#[inline(always)]
fn moved<const N: usize>(offsets: [usize; N], strides: [usize; N], by: usize) -> [usize; N] {
    std::array::from_fn(|tensor| offsets[tensor].wrapping_add(strides[tensor].wrapping_mul(by)))
}
