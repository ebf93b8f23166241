//! A map run on the blocks of a product, as the product's kernel finishes them.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::Map;
use sintered_ir::{Fault, Spec};
use smallvec::SmallVec;

use super::{Mapper, Run};
use crate::kernel::{Input, Inputs, Outputs};
use crate::memory::STREAMED;
use crate::product::{Factors, FinishedBlock, Product};
use crate::simd::Isa;

pub(crate) struct Epilogue {
    mapper: Mapper,
    slots: usize,
    /// The large operands that lie as the result does, but for the result itself.
    alongside: Vec<usize>,
}

impl Epilogue {
    /// Whether the map can run on blocks. Its first input and its first output are the product's result, a matrix of this
    /// many columns. `slots` gives the product's [`Product::slots`], which matter only if the map has reductions.
    pub fn check(
        map: &Map,
        inputs: &[Spec],
        outputs: &[Spec],
        columns: usize,
        slots: &dyn Fn() -> usize,
    ) -> Result<(), NoKernel> {
        let result = &outputs[0];
        NoKernel::unless(result.numel() > 1, "the product is a single number")?;
        let (folds, mut nest) = Mapper::folds_and_nest(map, inputs, outputs, result);
        NoKernel::unless(nest.set_columns(columns), "an operand cannot be stepped through by the product's columns")?;
        let affordable = folds.totals() == 0 || folds.totals() * slots() <= (result.numel() / 8).max(4096);
        NoKernel::unless(affordable, "the partial sums of the epilogue's reductions would take too much memory")
    }

    /// For a map that has passed [`Epilogue::check`].
    pub fn new(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec], columns: usize, slots: usize) -> Self {
        let mut mapper = Mapper::new(isa, map, inputs, outputs, &outputs[0]);
        assert!(mapper.nest.set_columns(columns), "the epilogue has been checked");
        mapper.make_native();
        let result = &outputs[0];
        let streamed = |&operand: &usize| {
            operand != inputs.len() && mapper.specs[operand] == *result && result.bytes() >= STREAMED
        };
        let alongside = (1..mapper.specs.len()).filter(streamed).collect();
        Self { mapper, slots, alongside }
    }

    /// `others` are the map's inputs but for the first.
    pub fn run(
        &self,
        product: &dyn Product,
        factors: Factors<'_>,
        others: &[Input<'_>],
        outputs: Outputs<'_, '_>,
    ) -> Result<(), Fault> {
        let inputs: SmallVec<[Input; 32]> = [Input::Output(0)].into_iter().chain(others.iter().copied()).collect();
        let (first_output, nest) = (inputs.len(), &self.mapper.nest);
        self.mapper.run(Inputs(&inputs), outputs, self.slots, |run| {
            let finish = |FinishedBlock { slot, rows, columns, data }: FinishedBlock| {
                assert!(slot < self.slots && columns.end <= nest.columns().size);
                // The result is reached through the product's own pointer, since that has it borrowed.
                let mut starts = SmallVec::<[*mut u8; 32]>::from_slice(run.starts);
                starts[0] = data.wrapping_sub(rows.start * nest.columns().size + columns.start).cast();
                starts[first_output] = starts[0];
                let (run, height) = (Run { starts: &starts, ..*run }, nest.rows().size);
                for outer in rows.start / height..rows.end.div_ceil(height) {
                    let rows = rows.start.saturating_sub(outer * height)..(rows.end - outer * height).min(height);
                    // SAFETY: blocks lie within the result and do not overlap, and a slot is on one thread at a time.
                    unsafe { run.tile(slot, outer, rows, columns.clone()) };
                }
            };
            let len = self.mapper.specs[first_output].numel();
            // SAFETY: this is the first output, which is dense `f32` and is reached in no other way meanwhile.
            let result = unsafe { std::slice::from_raw_parts_mut(run.starts[first_output].cast(), len) };
            let mut alongside = SmallVec::<[usize; 32]>::new();
            for address in self.alongside.iter().map(|&operand| run.starts[operand].addr()) {
                if !alongside.contains(&address) {
                    alongside.push(address);
                }
            }
            product.run(Factors { alongside: &alongside, ..factors }, result, Some(&finish))
        })
    }
}
