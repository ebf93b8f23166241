//! The kernel where an element of the result is a weighted sum of several of the input.

use std::ops::{Add, Mul, Range};

use bytemuck::Pod;
use sintered_ir::Fault;
use sintered_ir::op::Tap;

use super::copy::{Lines, copy_runs};
use super::line::{List, Piece, Source};
use super::loops::{Chunk, LineLoops};
use crate::kernel::{FirstFault, Inputs, Kernel, Outputs};
use crate::pool::Disjoint;
use crate::scratch::Workspace;
use crate::simd::{Isa, Simd};

pub(super) trait Float: Pod + Send + Sync + Add<Output = Self> + Mul<Output = Self> {
    fn rounding(x: f64) -> Self;
}

impl Float for f32 {
    #[inline(always)]
    fn rounding(x: f64) -> Self {
        x as f32
    }
}

impl Float for f64 {
    #[inline(always)]
    fn rounding(x: f64) -> Self {
        x
    }
}

struct Blends<T> {
    isa: Isa,
    loops: LineLoops,
    zero: T,
}

pub(super) fn prepare<T: Float>(isa: Isa, loops: LineLoops) -> Box<dyn Kernel> {
    Box::new(Blends { isa, loops, zero: T::zeroed() })
}

impl<T: Float> Kernel for Blends<T> {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let (x, out, line) = (inputs.get::<T>(0), Disjoint::new(outputs.take::<T>(0)), &self.loops.line);
        let tap_cost = if line.block == 1 { 30.0 } else { 4.0 };
        let cost = 12.0 * (1.0 + self.loops.lines_per_line()) + tap_cost * line.listed_taps;
        let first_fault = FirstFault::default();
        self.loops.for_each_chunk(cost, &|chunk| first_fault.note(0, self.run_chunk(chunk, x, &out)));
        first_fault.into_result().map_err(|(_, fault)| fault)
    }
}

impl<T: Float> Blends<T> {
    fn run_chunk(&self, chunk: Chunk<'_>, x: &[T], out: &Disjoint<'_, T>) -> Result<(), Fault> {
        let (line, blends_lines) = (&self.loops.line, self.loops.resamples_outer_axes());
        let mut scratch = Workspace::new::<T>(if blends_lines { self.loops.most_read() } else { 0 })?;
        chunk.for_each_batch(&mut |piece, numbers| {
            let (mut lines, mut free) = (Lines::new(), scratch.slice::<T>());
            let x = &x[piece.read.start..];
            self.loops.for_each_line(numbers, |number, taps| {
                let first = number * line.len;
                // SAFETY: each piece of each line is one task.
                let to = unsafe { out.slice(first + piece.written.start..first + piece.written.end) };
                match taps {
                    _ if piece.is_unchanged() => self.weighted_sum(to, x, taps),
                    &[Tap { source, weight: 1.0 }] => lines.push((&x[source..][..piece.read.len()], to)),
                    _ => {
                        let blended = free.split_off_mut(..piece.read.len()).expect("there is room for a batch");
                        self.weighted_sum(blended, x, taps);
                        lines.push((blended, to));
                    }
                }
            });
            copy_runs(self.isa, piece, &mut lines, self.zero);
            self.blend_listed(piece, &mut lines);
        });
        Ok(())
    }

    #[inline(never)]
    fn weighted_sum(&self, to: &mut [T], from: &[T], taps: &[Tap]) {
        with_simd!(self.isa, |s| s.enter(
            #[inline(always)]
            || weighted_sum(to, from, taps.len(), |tap| (taps[tap].source, taps[tap].weight))
        ));
    }

    fn blend_listed(&self, piece: &Piece, lines: &mut Lines<'_, T>) {
        assert!(lines.iter().all(|(from, to)| from.len() == piece.read.len() && to.len() == piece.written.len()));
        for segment in &piece.segments {
            let (Source::Listed(list), written) = (&segment.source, &segment.written) else { continue };
            if self.loops.line.block > 1 {
                lines.iter_mut().for_each(|(from, to)| self.blend_blocks(list, from, &mut to[written.clone()]));
                continue;
            }
            let (groups, rest) = lines.as_chunks_mut::<4>();
            // SAFETY: the list is one of the piece's, and the lines have its lengths.
            unsafe {
                groups.iter_mut().for_each(|group| blend_elements(list, written.clone(), group));
                rest.iter_mut().for_each(|line| blend_elements(list, written.clone(), std::array::from_mut(line)));
            }
        }
    }

    fn blend_blocks(&self, list: &List, from: &[T], to: &mut [T]) {
        with_simd!(self.isa, |s| s.enter(
            #[inline(always)]
            || {
                let mut first = 0;
                for (to, &count) in to.chunks_exact_mut(self.loops.line.block).zip(&list.counts) {
                    weighted_sum(to, from, count, |tap| (list.sources[first + tap], list.weights[first + tap]));
                    first += count;
                }
            }
        ));
    }
}

/// Resamples `N` lines side by side, which share the work of reading the taps.
///
/// # Safety
/// Each line must hold the list's sources, and the elements `written`.
unsafe fn blend_elements<T: Float, const N: usize>(
    list: &List,
    written: Range<usize>,
    lines: &mut [(&[T], &mut [T]); N],
) {
    let (from, to) = (lines.each_ref().map(|line| line.0.as_ptr()), lines.each_mut().map(|line| line.1.as_mut_ptr()));
    let mut taps = list.sources.iter().zip(&list.weights);
    for (at, &count) in written.zip(&list.counts) {
        let mut sums = [T::zeroed(); N];
        for (&source, &weight) in taps.by_ref().take(count) {
            let weight = T::rounding(weight);
            // SAFETY: the caller's promise.
            (0..N).for_each(|line| sums[line] = sums[line] + weight * unsafe { *from[line].add(source) });
        }
        // SAFETY: the caller's promise.
        (0..N).for_each(|line| unsafe { *to[line].add(at) = sums[line] });
    }
}

/// Sets `to` to the sum of `count` runs of `from`, each of which `tap` gives the start and the weight of.
#[inline(always)]
fn weighted_sum<T: Float>(to: &mut [T], from: &[T], count: usize, tap: impl Fn(usize) -> (usize, f64)) {
    /// `N` sums stay in registers while all the taps are added to them.
    #[inline(always)]
    fn sum<T: Float, const N: usize>(to: &mut [T; N], from: &[T], count: usize, tap: impl Fn(usize) -> (usize, f64)) {
        let mut sums = [T::zeroed(); N];
        for number in 0..count {
            let (source, weight) = tap(number);
            let (terms, weight) = (from[source..].first_chunk::<N>().expect("the line is whole"), T::rounding(weight));
            for at in 0..N {
                sums[at] = sums[at] + weight * terms[at];
            }
        }
        *to = sums;
    }

    /// Does as many groups of `N` as there are from `done` on, and gives how many elements are done then.
    #[inline(always)]
    fn groups<T: Float, const N: usize>(
        (to, mut done): (&mut [T], usize),
        from: &[T],
        count: usize,
        tap: impl Fn(usize) -> (usize, f64),
    ) -> usize {
        for group in to[done..].as_chunks_mut::<N>().0 {
            sum(group, from.get(done..).unwrap_or_default(), count, &tap);
            done += N;
        }
        done
    }

    let done = groups::<T, 64>((to, 0), from, count, &tap);
    let done = groups::<T, 16>((to, done), from, count, &tap);
    let done = groups::<T, 4>((to, done), from, count, &tap);
    groups::<T, 1>((to, done), from, count, &tap);
}
