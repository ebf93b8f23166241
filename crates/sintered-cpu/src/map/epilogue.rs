//! A map run on the blocks of a product, as the product's kernel finishes them.

use std::ops::Range;
use std::sync::atomic::AtomicU32;

use sintered_ir::backend::NoKernel;
use sintered_ir::op::Map;
use sintered_ir::{Fault, Spec};
use smallvec::SmallVec;

use super::call::{MapCall, MapTile};
use super::cells::CellGrid;
use super::prepared::{PreparedMap, Starts};
use super::totals::Slots;
use crate::kernel::{Input, Inputs, Outputs};
use crate::memory::STREAMED_BYTES;
use crate::product::{Factors, FinishedBlock, Product};
use crate::scratch::Workspace;
use crate::simd::Isa;

pub(crate) struct MapEpilogue {
    prepared: PreparedMap,
    /// Only a map with reductions needs them.
    cells: Option<CellGrid>,
    /// The large operands that lie as the result does, but for the result itself.
    alongside: Vec<usize>,
}

impl MapEpilogue {
    /// Whether the map can run on blocks. Its first input and its first output are the product's result, a matrix of
    /// this many columns.
    pub fn check(map: &Map, inputs: &[Spec], outputs: &[Spec], columns: usize) -> Result<(), NoKernel> {
        let result = &outputs[0];
        NoKernel::unless(result.numel() > 1, "the product is a single number")?;
        let (reductions, mut loops) = PreparedMap::reductions_and_loops(map, inputs, outputs, result);
        NoKernel::unless(loops.set_columns(columns), "an operand cannot be stepped through by the product's columns")?;
        let affordable = reductions.is_empty() || CellGrid::new(&loops, &reductions, result.numel()).is_some();
        NoKernel::unless(affordable, "the partial sums of the epilogue's reductions would take too much memory")
    }

    /// For a map that has passed [`MapEpilogue::check`].
    pub fn new(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec], columns: usize) -> Self {
        let mut prepared = PreparedMap::new(isa, map, inputs, outputs, &outputs[0]);
        assert!(prepared.loops.set_columns(columns), "the epilogue has been checked");
        prepared.use_jit();
        let result = &outputs[0];
        let mut alongside = Vec::new();
        for (operand, spec) in prepared.specs.iter().enumerate() {
            let is_the_result = operand == 0 || operand == inputs.len();
            if !is_the_result && spec == result && spec.bytes() >= STREAMED_BYTES {
                alongside.push(operand);
            }
        }
        let cells = (!prepared.reductions.is_empty()).then(|| {
            CellGrid::new(&prepared.loops, &prepared.reductions, result.numel()).expect("it has been checked")
        });
        Self { prepared, cells, alongside }
    }

    /// `others` are the map's inputs but for the first.
    pub fn run(
        &self,
        product: &dyn Product,
        factors: Factors<'_>,
        others: &[Input<'_>],
        mut outputs: Outputs<'_, '_>,
    ) -> Result<(), Fault> {
        let mut inputs = SmallVec::<[Input; 32]>::from_slice(&[Input::Output(0)]);
        inputs.extend_from_slice(others);
        let (first_output, loops) = (inputs.len(), &self.prepared.loops);
        let no_slots = Slots { count: 0, are_cleared_by_tasks: false };
        let (slots, cells) = self.cells.as_ref().map_or((no_slots, 1), |grid| (grid.slots(), grid.cells()));
        // A small product would notice the workspace.
        let (one_counter, mut counters) = ([AtomicU32::new(0)], None);
        let finished = if cells > 1 { counters.insert(Workspace::new::<u32>(cells)?).counters() } else { &one_counter };
        let run_product = |call: &MapCall<'_>| {
            let finish = |FinishedBlock { rows, columns, data }: FinishedBlock| {
                assert!(columns.end <= loops.columns().size);
                // The result is reached through the product's own pointer, since that has it borrowed.
                let mut starts = SmallVec::<[*mut u8; 32]>::from_slice(call.starts);
                starts[0] = data.wrapping_sub(rows.start * loops.columns().size + columns.start).cast();
                starts[first_output] = starts[0];
                let (call, height) = (MapCall { starts: &starts, ..*call }, loops.rows().size);
                let run = |slot: usize, [rows, columns]: [Range<usize>; 2]| {
                    if slots.are_cleared_by_tasks {
                        // SAFETY: this is a cell, and no other in its slot has these columns.
                        unsafe { self.prepared.reductions.clear_columns(call.totals, slot, &columns) };
                    }
                    for outer in rows.start / height..rows.end.div_ceil(height) {
                        let rows = rows.start.saturating_sub(outer * height)..(rows.end - outer * height).min(height);
                        let tile = MapTile { slot, outer, rows, columns: columns.clone() };
                        // SAFETY: blocks and cells lie within the result, are finished, and do not overlap. Cells that
                        // share a slot add to different totals.
                        unsafe { self.prepared.run_tile(&call, tile) };
                    }
                };
                match &self.cells {
                    Some(grid) => grid.complete([rows, columns], finished, &run),
                    None => run(0, [rows, columns]),
                }
            };
            let len = self.prepared.specs[first_output].numel();
            // SAFETY: this is the first output, which is dense `f32` and is reached in no other way meanwhile.
            let result = unsafe { std::slice::from_raw_parts_mut(call.starts[first_output].cast(), len) };
            let mut alongside = SmallVec::<[usize; 32]>::new();
            for address in self.alongside.iter().map(|&operand| call.starts[operand].addr()) {
                if !alongside.contains(&address) {
                    alongside.push(address);
                }
            }
            product.run(Factors { alongside: &alongside, ..factors }, result, Some(&finish))
        };
        let mut starts = Starts::new();
        self.prepared.locate(Inputs(&inputs), &mut outputs, &mut starts);
        // SAFETY: these are the starts of borrowed operands, whose lengths have been checked.
        unsafe { self.prepared.run(&starts, slots, &run_product) }
    }
}
