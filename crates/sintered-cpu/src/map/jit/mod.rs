//! A just-in-time (JIT) compiler for maps, so that their values stay in registers and nothing is dispatched.
//!
//! It serves maps of `f32` rows that end in stores or sums, on AVX2 and AVX-512. The latter also converts `bool`s and 16-bit
//! floats as it loads and stores them. [`record`] finds the vector
//! instructions of the bytecode, [`registers`] allocates their registers, [`emit`] and [`x86`] write the loops, and
//! [`routine`] makes those callable. Strided operands go through [`staging`], and short rows become [`joined_rows`]. The code depends on the expression and on which operands are broadcast ([`key`]),
//! never on sizes. [`doubles`] records simple functions of `f64` for the same stages.

pub(super) mod doubles;
mod emit;
mod joined_rows;
mod key;
mod record;
mod registers;
mod routine;
mod staging;
#[cfg(test)]
mod tests;
mod x86;

use std::sync::Arc;

use key::{OperandRole, RoutineKey};
use routine::{Routine, RoutineSource, RowPointer};
use sintered_ir::{DType, Spec};
use smallvec::SmallVec;
use staging::RoutineOperand;

use super::bytecode::Bytecode;
use super::call::{MapCall, MapTile};
use super::copy::copy;
use super::loops::LoopNest;
use super::totals::Reductions;
use super::view::TileView;
use crate::scratch::ThreadScratch;
use crate::simd::{Isa, MAX_LANES};

/// The rows and columns that are summed in `f32`, before their sums join the 64-bit totals.
const SUMMED: [usize; 2] = [128, 2048];
/// Up to this many columns, the interpreter is faster on a Zen 4, since it lays several rows end to end.
const NARROW: usize = 24;
/// The same, if it must repeat a value or find a sum for each row by itself.
const NARROW_WITH_ROW_WORK: usize = 7;
/// Up to this many elements, a short set-up counts for more than full vectors.
const SMALL: usize = 1024;

/// The 32-bit lanes of a vector, if machine code can be made for this set and this system.
fn lanes_of_machine_code(isa: Isa) -> Option<usize> {
    // macOS ends a signed program that runs code of its own making.
    isa.avx_lanes().filter(|_| cfg!(any(target_os = "linux", windows)))
}

pub(super) struct JitKernel {
    isa: Isa,
    routine: Arc<Routine>,
    /// The operands that are read or stored.
    operands: Vec<RoutineOperand>,
    /// The most rows and columns that the routine runs at once, and the floats in each staging buffer.
    block: [usize; 2],
    buffer_len: usize,
    buffers: usize,
    /// Whether each row of every operand carries on from the one before.
    end_to_end: bool,
    /// The most rows that run as one, if they are not all end to end.
    joined_rows: usize,
}

impl JitKernel {
    /// `None` if the interpreter is to run the bytecode.
    pub fn new(
        isa: Isa,
        bytecode: &Bytecode,
        specs: &[Spec],
        loops: &LoopNest,
        reductions: &Reductions,
    ) -> Option<Self> {
        let lanes = lanes_of_machine_code(isa)?;
        let (mut operands, mut streams, mut buffers) = (Vec::new(), Vec::new(), 0);
        for &index in bytecode.reads.iter().chain(&bytecode.writes) {
            let (dtype, is_written) = (specs[index].dtype, bytecode.writes.contains(&index));
            let [_, across] = loops.tile_strides(index);
            let role = match dtype {
                DType::F32 if across == 0 && !is_written => OperandRole::Row(dtype),
                DType::BF16 | DType::F16 if across == 0 && !is_written && lanes == 16 => OperandRole::Row(dtype),
                DType::F32 => OperandRole::Dense(dtype),
                DType::BF16 | DType::F16 | DType::Bool if lanes == 16 => OperandRole::Dense(dtype),
                _ => return None,
            };
            let buffer = (role != OperandRole::Row(dtype) && across != 1).then_some(buffers);
            buffers += usize::from(buffer.is_some());
            operands.push(RoutineOperand { index, dtype, is_written, buffer });
            streams.push((index, role));
        }
        for reducer in reductions.iter() {
            let role = match loops.tile_strides(reducer.operand) {
                [_, 0] if reducer.is_sum() => OperandRole::RowSum,
                [0, _] if reducer.is_sum() => OperandRole::ColumnSum,
                _ => return None,
            };
            streams.push((reducer.operand, role));
        }

        let [rows, columns] = [loops.rows().size, loops.columns().size];
        let end_to_end = buffers == 0
            && streams.iter().all(|&(operand, _)| {
                let [down, across] = loops.tile_strides(operand);
                down == columns * across
            });
        let is_row_work = |&(operand, role): &(usize, OperandRole)| {
            matches!(role, OperandRole::Row(_) | OperandRole::RowSum) && loops.rows().strides[operand] != 0
        };
        let narrow = if streams.iter().any(is_row_work) { NARROW_WITH_ROW_WORK } else { NARROW };
        let joined_rows = if end_to_end || buffers > 0 {
            1
        } else {
            joined_rows::rows_to_join(&streams, loops, !reductions.is_empty())
        };
        let interpreter_is_faster = !end_to_end && joined_rows == 1 && columns <= narrow && rows * columns > SMALL;
        // A plain reduction has no code to compile.
        if interpreter_is_faster || bytecode.code.is_empty() {
            return None;
        }
        let (code, reduced_cells) = (bytecode.code.clone(), bytecode.reduced_cells.clone());
        let key = RoutineKey { lanes, code, operands: specs.len(), streams, reduced_cells };
        let routine = Routine::of(RoutineSource::Bytecode(key))?;
        let staged = staging::block_size(&operands, loops);
        let summed = if reductions.is_empty() { [usize::MAX; 2] } else { SUMMED };
        let block = staged.map_or(summed, |staged| [0, 1].map(|axis| staged[axis].min(summed[axis])));
        let buffer_len = staged.map_or(0, |[rows, columns]| (rows * columns).next_multiple_of(MAX_LANES) + MAX_LANES);
        Some(Self { isa, routine, operands, block, buffer_len, buffers, end_to_end, joined_rows })
    }

    /// # Safety
    /// This must have been made for these loops and reductions, and the call must be their map's. The tile must lie
    /// within the loops, and no other thread may use its elements or their totals in its slot.
    pub unsafe fn run_tile(&self, loops: &LoopNest, reductions: &Reductions, call: &MapCall<'_>, tile: MapTile) {
        if self.joined_rows_of(loops, &tile) > 1 {
            // SAFETY: the caller's promise.
            return unsafe { self.run_joined_rows(loops, reductions, call, tile) };
        }
        let MapTile { slot, outer, mut rows, mut columns } = tile;
        if self.end_to_end && columns.len() == loops.columns().size {
            // The whole tile is one long row.
            columns = 0..rows.len() * columns.len();
            rows.end = rows.end.min(rows.start + 1);
        }
        let [height, width] = self.block;
        let room = (columns.len().min(SUMMED[1]).max(SUMMED[0]) + MAX_LANES).next_multiple_of(MAX_LANES);
        let floats = reductions.len() * room + self.buffers * self.buffer_len + self.routine.scratch;
        let mut local = (floats > 0).then(|| ThreadScratch::new::<f32>(floats));
        let scratch = local.as_mut().map_or(&mut [][..], |local| local.slice::<f32>(floats));
        let (sums, scratch) = scratch.split_at_mut(reductions.len() * room);
        let (buffers, scratch) = scratch.split_at_mut(self.buffers * self.buffer_len);
        let buffers = buffers.as_mut_ptr();

        for column in columns.clone().step_by(width) {
            for row in rows.clone().step_by(height) {
                let size = [height.min(rows.end - row), width.min(columns.end - column)];
                let mut streams = SmallVec::<[RowPointer; 40]>::new();
                let staged = |operand: RoutineOperand| {
                    let start = buffers.wrapping_add(operand.buffer? * self.buffer_len).cast();
                    Some(TileView { start, dtype: operand.dtype, strides: [size[1], 1] })
                };
                for &operand in &self.operands {
                    let view = operand.view(loops, call, outer, [row, column]);
                    if let Some(buffer) = staged(operand).filter(|_| !operand.is_written) {
                        // SAFETY: the block lies in the tile, and fits the buffer.
                        unsafe { copy(self.isa, view, buffer, size) };
                    }
                    let TileView { start, dtype, strides: [down, _] } = staged(operand).unwrap_or(view);
                    streams.push(RowPointer { start, step: dtype.size() * down });
                }
                for (operand, sums) in reductions.operands().zip(sums.chunks_exact_mut(room)) {
                    let by_row = loops.columns().strides[operand] == 0;
                    sums[..if by_row { 0 } else { size[1] }].fill(0.0);
                    streams.push(RowPointer { start: sums.as_mut_ptr().cast(), step: if by_row { 4 } else { 0 } });
                }
                // SAFETY: the block lies in the tile, each role was found from the loops' strides, and the sums have
                // room for a block's rows or columns and a vector more.
                unsafe { self.routine.run(&mut streams, call.splats, size, scratch.as_mut_ptr()) };
                for &operand in self.operands.iter().filter(|operand| operand.is_written) {
                    if let Some(buffer) = staged(operand) {
                        // SAFETY: as above, and the caller has the tile to itself.
                        unsafe { copy(self.isa, buffer, operand.view(loops, call, outer, [row, column]), size) };
                    }
                }
                for (reducer, sums) in reductions.iter().zip(sums.chunks_exact(room)) {
                    let strides = loops.tile_strides(reducer.operand);
                    let axis = usize::from(strides[1] != 0);
                    let totals = reductions.totals_of(reducer, call.totals, slot);
                    let totals = totals.wrapping_add(loops.offset(reducer.operand, outer, [row, column]));
                    // SAFETY: these are the totals of the block's rows or columns, in the caller's slot.
                    unsafe { reducer.add_sums(self.isa, &sums[..size[axis]], totals, strides[axis]) };
                }
            }
        }
    }
}
