//! A map run on the blocks of a product, as the product's kernel finishes them.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::Map;
use sintered_ir::{Fault, Spec};
use smallvec::SmallVec;

use super::call::{MapCall, MapTile};
use super::prepared::PreparedMap;
use crate::kernel::{Input, Inputs, Outputs};
use crate::memory::STREAMED_BYTES;
use crate::product::{Factors, FinishedBlock, Product};
use crate::simd::Isa;

pub(crate) struct MapEpilogue {
    prepared: PreparedMap,
    slots: usize,
    /// The large operands that lie as the result does, but for the result itself.
    alongside: Vec<usize>,
}

impl MapEpilogue {
    /// Whether the map can run on blocks. Its first input and its first output are the product's result, a matrix of
    /// this many columns. `slots` gives the product's [`Product::slots`], which matter only if the map has reductions.
    pub fn check(
        map: &Map,
        inputs: &[Spec],
        outputs: &[Spec],
        columns: usize,
        slots: &dyn Fn() -> usize,
    ) -> Result<(), NoKernel> {
        let result = &outputs[0];
        NoKernel::unless(result.numel() > 1, "the product is a single number")?;
        let (reductions, mut loops) = PreparedMap::reductions_and_loops(map, inputs, outputs, result);
        NoKernel::unless(loops.set_columns(columns), "an operand cannot be stepped through by the product's columns")?;
        let affordable = reductions.totals() == 0 || reductions.totals() * slots() <= (result.numel() / 8).max(4096);
        NoKernel::unless(affordable, "the partial sums of the epilogue's reductions would take too much memory")
    }

    /// For a map that has passed [`MapEpilogue::check`].
    pub fn new(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec], columns: usize, slots: usize) -> Self {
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
        Self { prepared, slots, alongside }
    }

    /// `others` are the map's inputs but for the first.
    pub fn run(
        &self,
        product: &dyn Product,
        factors: Factors<'_>,
        others: &[Input<'_>],
        outputs: Outputs<'_, '_>,
    ) -> Result<(), Fault> {
        let mut inputs = SmallVec::<[Input; 32]>::from_slice(&[Input::Output(0)]);
        inputs.extend_from_slice(others);
        let (first_output, loops) = (inputs.len(), &self.prepared.loops);
        self.prepared.run(Inputs(&inputs), outputs, self.slots, &|call| {
            let finish = |FinishedBlock { slot, rows, columns, data }: FinishedBlock| {
                assert!(slot < self.slots && columns.end <= loops.columns().size);
                // The result is reached through the product's own pointer, since that has it borrowed.
                let mut starts = SmallVec::<[*mut u8; 32]>::from_slice(call.starts);
                starts[0] = data.wrapping_sub(rows.start * loops.columns().size + columns.start).cast();
                starts[first_output] = starts[0];
                let (call, height) = (MapCall { starts: &starts, ..*call }, loops.rows().size);
                for outer in rows.start / height..rows.end.div_ceil(height) {
                    let rows = rows.start.saturating_sub(outer * height)..(rows.end - outer * height).min(height);
                    // SAFETY: blocks lie within the result and do not overlap, and a slot is on one thread at a time.
                    unsafe { self.prepared.run_tile(&call, MapTile { slot, outer, rows, columns: columns.clone() }) };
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
        })
    }
}
