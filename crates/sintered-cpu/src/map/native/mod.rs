//! Runs a map as machine code made for it, so that its values stay in registers and nothing is dispatched.
//!
//! It serves maps of `f32` rows that end in stores or sums, on AVX2 and AVX-512. [`trace`] finds the instructions of a
//! program, [`registers`] places their values, [`emit`] and [`x86`] write the loops, and [`routine`] makes those
//! callable. The code depends on the expression and on which operands are broadcast, never on sizes.

mod emit;
mod registers;
mod routine;
#[cfg(test)]
mod tests;
mod trace;
mod x86;

use std::ops::Range;
use std::sync::Arc;

use routine::{Routine, Stream};
use sintered_ir::{DType, Spec};
use smallvec::SmallVec;

use super::Run;
use super::fold::Folds;
use super::machine::Code;
use super::nest::Nest;
use super::program::Program;
use crate::scratch::Local;
use crate::simd::{Isa, MAX_LANES};

/// The rows and columns that are summed in `f32`, before their sums join the 64-bit totals.
const SUMMED: [usize; 2] = [128, 2048];
/// Up to this many columns, the interpreter is faster on a Zen 4, since it lays several rows end to end.
const NARROW: usize = 24;
/// Up to this many elements, a short set-up counts for more than full vectors.
const SMALL: usize = 1024;

/// How a routine uses an operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    /// It reads or writes contiguous rows.
    Dense,
    /// It reads one value for each row.
    Row,
    /// It writes the sum of each row, and over the vector's room after that.
    RowSum,
    /// It adds each row to the one that is there.
    ColumnSum,
}

/// All that a routine depends on.
#[derive(PartialEq, Eq, Hash)]
struct Source {
    lanes: usize,
    code: Vec<Code>,
    /// The cells below this are operands.
    operands: usize,
    /// The operands that are read, then those that are stored, and then the sums.
    streams: Vec<(usize, Role)>,
    /// The cell that each sum adds up.
    folded: Vec<usize>,
}

pub(super) struct Native {
    routine: Arc<Routine>,
    /// The operands that are read or stored.
    operands: Vec<usize>,
    /// Whether each row of every operand carries on from the one before.
    end_to_end: bool,
}

impl Native {
    /// `None` if the interpreter is to run the program.
    pub fn new(isa: Isa, program: &Program, specs: &[Spec], nest: &Nest, folds: &Folds) -> Option<Self> {
        // macOS ends a signed program that runs code of its own making.
        let lanes = isa.avx_lanes().filter(|_| cfg!(any(target_os = "linux", windows)))?;
        let role = |&operand: &usize| match (specs[operand].dtype, nest.tile_strides(operand)) {
            (DType::F32, [_, 1]) => Some((operand, Role::Dense)),
            (DType::F32, [_, 0]) if program.reads.contains(&operand) => Some((operand, Role::Row)),
            _ => None,
        };
        let sums = folds.iter().zip(folds.operands()).map(|(fold, operand)| match nest.tile_strides(operand) {
            [_, 0] if fold.is_sum() => Some((operand, Role::RowSum)),
            [0, _] if fold.is_sum() => Some((operand, Role::ColumnSum)),
            _ => None,
        });
        let operands = [&program.reads[..], &program.writes].concat();
        let streams: Vec<_> = operands.iter().map(role).chain(sums).collect::<Option<_>>()?;

        let [rows, columns] = [nest.rows().size, nest.columns().size];
        let mut strides = streams.iter().map(|&(operand, _)| nest.tile_strides(operand));
        let end_to_end = strides.all(|[down, across]| down == columns * across);
        // A plain reduction has no program to run.
        let gains = (end_to_end || columns > NARROW || rows * columns <= SMALL) && !program.code.is_empty();
        gains.then_some(())?;
        let (code, folded) = (program.code.clone(), program.folded.clone());
        let routine = Routine::of(Source { lanes, code, operands: specs.len(), streams, folded })?;
        Some(Self { routine, operands, end_to_end })
    }

    /// # Safety
    /// As for [`Run::tile`], and this must have been made for the run's mapper.
    pub unsafe fn tile(&self, run: &Run<'_>, slot: usize, outer: usize, rows: Range<usize>, columns: Range<usize>) {
        let (nest, folds) = (&run.mapper.nest, &run.mapper.folds);
        let joined = self.end_to_end && columns.len() == nest.columns().size;
        let (rows, columns) = if joined {
            (rows.start..rows.end.min(rows.start + 1), 0..rows.len() * columns.len())
        } else {
            (rows, columns)
        };
        let [height, width] = if folds.is_empty() { [usize::MAX; 2] } else { SUMMED };
        let room = (columns.len().min(SUMMED[1]).max(SUMMED[0]) + MAX_LANES).next_multiple_of(MAX_LANES);
        let floats = folds.len() * room + self.routine.scratch;
        let mut local = (floats > 0).then(|| Local::new::<f32>(floats));
        let scratch = local.as_mut().map_or(&mut [][..], |local| local.slice::<f32>(floats));
        let (sums, scratch) = scratch.split_at_mut(folds.len() * room);

        for column in columns.clone().step_by(width) {
            for row in rows.clone().step_by(height) {
                let size = [height.min(rows.end - row), width.min(columns.end - column)];
                let mut streams = SmallVec::<[Stream; 32]>::new();
                for &operand in &self.operands {
                    let start = run.starts[operand].wrapping_add(4 * nest.offset(operand, outer, [row, column]));
                    streams.push(Stream { start, step: 4 * nest.rows().strides[operand] });
                }
                for (operand, sums) in folds.operands().zip(sums.chunks_exact_mut(room)) {
                    let by_row = nest.columns().strides[operand] == 0;
                    sums[..if by_row { 0 } else { size[1] }].fill(0.0);
                    streams.push(Stream { start: sums.as_mut_ptr().cast(), step: if by_row { 4 } else { 0 } });
                }
                // SAFETY: the block lies in the tile, each role was found from the nest's strides, and the sums have
                // room for a block's rows or columns and a vector more.
                unsafe { self.routine.run(&mut streams, run.splats, size, scratch.as_mut_ptr()) };
                for ((fold, operand), sums) in folds.iter().zip(folds.operands()).zip(sums.chunks_exact(room)) {
                    let strides = nest.tile_strides(operand);
                    let axis = usize::from(strides[1] != 0);
                    let totals = folds.totals_of(fold, run.totals, slot);
                    let totals = totals.wrapping_add(nest.offset(operand, outer, [row, column]));
                    // SAFETY: these are the totals of the block's rows or columns, in the caller's slot.
                    unsafe { fold.add_sums(run.mapper.isa, &sums[..size[axis]], totals, strides[axis]) };
                }
            }
        }
    }
}
