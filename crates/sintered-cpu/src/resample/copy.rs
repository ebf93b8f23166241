//! The kernel where each element of the result is a copy of one of the input, or a constant.

use bytemuck::Pod;
use sintered_ir::{DType, Fault, Number};
use smallvec::SmallVec;

use super::line::{Piece, Source};
use super::loops::{LineLoops, MAX_LINES};
use crate::kernel::{Inputs, Kernel, Outputs};
use crate::pool::Disjoint;
use crate::simd::{Isa, Simd};

/// The same piece of some lines: the elements that each reads, and those that it writes.
pub(super) type Lines<'a, T> = SmallVec<[(&'a [T], &'a mut [T]); MAX_LINES]>;

struct Copies<T> {
    isa: Isa,
    loops: LineLoops,
    fill: T,
}

pub(super) fn prepare(isa: Isa, loops: LineLoops, dtype: DType, fill: Number) -> Box<dyn Kernel> {
    let mut bytes = [0; 8];
    fill.write(dtype, &mut bytes);
    let fill = &bytes[..dtype.size()];
    match dtype.size() {
        1 => Box::new(Copies::<u8> { isa, loops, fill: bytemuck::pod_read_unaligned(fill) }),
        2 => Box::new(Copies::<u16> { isa, loops, fill: bytemuck::pod_read_unaligned(fill) }),
        4 => Box::new(Copies::<u32> { isa, loops, fill: bytemuck::pod_read_unaligned(fill) }),
        _ => Box::new(Copies::<u64> { isa, loops, fill: bytemuck::pod_read_unaligned(fill) }),
    }
}

impl<T: Pod + Send + Sync> Kernel for Copies<T> {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let (x, out, line) = (inputs.get::<T>(0), Disjoint::new(outputs.take::<T>(0)), &self.loops.line);
        let listing_cost = if line.block == 1 { 30.0 * line.listed_taps } else { 0.0 };
        self.loops.for_each_chunk(3.0 * size_of::<T>() as f64 + listing_cost, &|chunk| {
            chunk.for_each_batch(&mut |piece, numbers| {
                let mut lines = Lines::new();
                self.loops.for_each_line(numbers, |number, taps| {
                    let first = number * line.len;
                    // SAFETY: each piece of each line is one task.
                    let to = unsafe { out.slice(first + piece.written.start..first + piece.written.end) };
                    match taps.first() {
                        Some(tap) => lines.push((&x[tap.source..][piece.read.clone()], to)),
                        None => to.fill(self.fill),
                    }
                });
                copy_runs(self.isa, piece, &mut lines, self.fill);
                copy_listed(piece, line.block, &mut lines);
            });
        });
        Ok(())
    }
}

/// Writes the segments that are not listed.
#[inline(never)]
pub(super) fn copy_runs<T: Copy>(isa: Isa, piece: &Piece, lines: &mut Lines<'_, T>, fill: T) {
    for segment in &piece.segments {
        let (len, lines) = (segment.written.len(), lines.iter_mut());
        let parts = lines.map(|(from, to)| (*from, &mut to[segment.written.clone()]));
        match segment.source {
            Source::Nothing => parts.for_each(|(_, to)| to.fill(fill)),
            Source::Forward(first) => parts.for_each(|(from, to)| to.copy_from_slice(&from[first..][..len])),
            Source::Backward(first) => with_simd!(isa, |s| s.enter(
                #[inline(always)]
                || for (from, to) in parts {
                    for (to, &element) in to.iter_mut().zip(from[first..][..len].iter().rev()) {
                        *to = element;
                    }
                }
            )),
            Source::Listed(_) => {}
        }
    }
}

fn copy_listed<T: Copy>(piece: &Piece, block: usize, lines: &mut Lines<'_, T>) {
    for segment in &piece.segments {
        let Source::Listed(list) = &segment.source else { continue };
        for (from, to) in lines.iter_mut() {
            let to = &mut to[segment.written.clone()];
            assert!(from.len() == piece.read.len());
            if block == 1 {
                // SAFETY: each listed source lies within what the piece reads.
                to.iter_mut().zip(&list.sources).for_each(|(to, &source)| *to = unsafe { *from.get_unchecked(source) });
            } else {
                let blocks = to.chunks_exact_mut(block).zip(&list.sources);
                blocks.for_each(|(to, &source)| to.copy_from_slice(&from[source..][..block]));
            }
        }
    }
}
