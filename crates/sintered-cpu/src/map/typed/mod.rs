//! The evaluator for `f64`, integers and `bool`s. It applies one function at a time to a short run of elements, as the
//! vectorised interpreters of databases do (Boncz, Zukowski and Nes, 2005, "MonetDB/X100: Hyper-Pipelining Query
//! Execution").
//!
//! A run lies in an operand's own memory if that is dense, and otherwise in a buffer that stays in the first-level cache.

mod fusion;
mod program;
mod reduce;

use fusion::FusedSteps;
pub(super) use fusion::Fusion;
pub(super) use program::Program;
use program::{RunId, Step};
use smallvec::SmallVec;

use super::copy::copy;
use super::lanewise::Arrays;
use super::totals::Reductions;
use super::uniform::Uniform;
use super::view::TileView;
use crate::scratch::ThreadScratch;
use crate::simd::Isa;

/// A run has this many rows if an operand is transposed, so that whole cache lines of that are used.
const TRANSPOSED_ROWS: usize = 8;
/// Every program's buffers hold this many elements.
const LEAST_RUN: usize = 256;

pub(super) struct DivisionByZero;

/// A program at work on one tile.
pub(super) struct Evaluation<'a> {
    pub isa: Isa,
    pub program: &'a Program,
    pub reductions: &'a Reductions,
    /// The inputs, and then the outputs.
    pub views: &'a [TileView],
    pub inputs: usize,
}

impl Evaluation<'_> {
    /// # Safety
    /// Each view must be valid for the tile, and those written, or added to, must be used by no other thread.
    pub unsafe fn run(
        &self,
        uniform: &Uniform,
        numbers: &[f64],
        [rows, columns]: [usize; 2],
    ) -> Result<(), DivisionByZero> {
        let Program { runs, splats, fused, buffers, buffer_bytes, run_len, .. } = self.program;
        // The routines' spilled registers follow the buffers.
        let bytes = buffers * buffer_bytes + fused.iter().map(|steps| steps.routine.scratch_bytes()).max().unwrap_or(0);
        let mut scratch = ThreadScratch::new::<u8>(bytes);
        let buffers = scratch.slice::<u8>(bytes).as_mut_ptr();
        let mut places = SmallVec::<[*mut u8; 128]>::new();
        places.extend(runs.iter().map(|run| buffers.wrapping_add(run.buffer * buffer_bytes)));

        let is_transposed = self.views.iter().any(|view| view.is_transposed());
        let least_height = if is_transposed { TRANSPOSED_ROWS.min(rows) } else { 1 };
        // Each tile fills the splats anew, which should be a small part of its work.
        let run_len = if splats.is_empty() {
            *run_len
        } else {
            (rows * columns / 8).next_power_of_two().clamp(LEAST_RUN, *run_len)
        };
        let width = columns.min(run_len / least_height);
        let height = rows.min(run_len / width);
        for &(var, run) in splats {
            let first = TileView { start: places[run], dtype: runs[run].dtype, strides: [0; 2] };
            // SAFETY: the buffer holds a run.
            unsafe {
                first.write(uniform.number(numbers, var));
                copy(self.isa, first, TileView { strides: [0, 1], ..first }, [1, height * width]);
            }
        }
        for row in (0..rows).step_by(height) {
            for column in (0..columns).step_by(width) {
                let size = [height.min(rows - row), width.min(columns - column)];
                // SAFETY: the caller's promise, and `size` from here lies within the tile and fits a run.
                unsafe { self.run_steps([row, column], size, numbers, buffers, &mut places)? };
            }
        }
        Ok(())
    }

    /// Computes, stores and reduces the elements of `size` from `at`. `places` says where each run lies.
    unsafe fn run_steps(
        &self,
        at: [usize; 2],
        size: [usize; 2],
        numbers: &[f64],
        buffers: *mut u8,
        places: &mut [*mut u8],
    ) -> Result<(), DivisionByZero> {
        let Self { isa, program: Program { steps, runs, fused, buffer_bytes, .. }, reductions, views, inputs } = *self;
        let len = size[0] * size[1];
        let buffer = |run: RunId| buffers.wrapping_add(runs[run].buffer * buffer_bytes);
        let dense = |run: RunId, start: *mut u8| TileView { start, dtype: runs[run].dtype, strides: [size[1], 1] };
        let place_of_result = |run: RunId| {
            let output = runs[run].output.map(|output| views[output].at(at));
            output.filter(|output| output.is_dense(size)).map_or(buffer(run), |output| output.start)
        };
        for &step in steps {
            // SAFETY: the views are valid for `size` from `at`, and a buffer holds a run. A step's result has a buffer
            // or an output to itself: an input that lies in an output has been read before anything is written there.
            unsafe {
                match step {
                    Step::Load { input, to } => {
                        let is_overwritten = views[inputs..].iter().any(|output| output.start == views[input].start);
                        let from = views[input].at(at);
                        if from.is_dense(size) && (self.program.is_one_routine || !is_overwritten) {
                            places[to] = from.start;
                        } else {
                            places[to] = buffer(to);
                            copy(isa, from, dense(to, places[to]), size);
                        }
                    }
                    Step::Fused(index) => {
                        let FusedSteps { routine, operands, reads, writes } = &fused[index];
                        writes.iter().for_each(|&run| places[run] = place_of_result(run));
                        let spills = buffers.wrapping_add(self.program.buffers * buffer_bytes);
                        let in_place = operands.iter().map(|&input| views[input].at(at));
                        let arrays = in_place.chain(reads.iter().chain(writes).map(|&run| dense(run, places[run])));
                        routine.run(arrays, numbers, if operands.is_empty() { [1, len] } else { size }, spills);
                    }
                    Step::Apply { function, arguments, to, .. } => {
                        places[to] = place_of_result(to);
                        function(
                            isa,
                            Arrays { out: places[to], arguments: arguments.map(|run| places[run].cast_const()), len },
                        );
                    }
                    Step::CheckDivisors(from) => {
                        if std::slice::from_raw_parts(places[from].cast::<i64>(), len).contains(&0) {
                            return Err(DivisionByZero);
                        }
                    }
                    Step::Store { from, output } => {
                        let to = views[output].at(at);
                        if to.start != places[from] {
                            copy(isa, dense(from, places[from]), to, size);
                        }
                    }
                    Step::Reduce { from, reduction } => {
                        let reducer = reductions.get(reduction);
                        reducer.add_run(isa, dense(from, places[from]), size, views[reducer.operand].at(at));
                    }
                }
            }
        }
        Ok(())
    }
}
