//! The map kernel, which runs every pointwise op, copy and reduction.
//!
//! When a map is [`prepared`], [`loops`] turns the operands' layouts into loops, [`tile_axes`] chooses two of them, and
//! [`tiles`] cuts those into *tiles* for the threads. As an [`epilogue`], it takes its tiles from a product instead, or from
//! [`cells`] of its result. On each call, [`uniform`] first computes what is the same at every element. Each
//! tile then goes to one evaluator:
//!
//! | Evaluator | Serves |
//! |---|---|
//! | a [`copy`] | one input stored unchanged |
//! | machine code ([`jit`]) | [`bytecode`], with sums at most, on AVX2 and AVX-512 |
//! | the [`interpreter`], fed by [`feeder`] | any other bytecode: `f32` and `bool` values, with any dtype and strides |
//! | [`reduce_rows`] | plain reductions along contiguous `f32` rows |
//! | [`typed`], with the loops of [`lanewise`] and some machine code | `f64`, integers, and maps that only convert or only combine `bool`s |
//!
//! A reduction ends in 64-bit [`totals`], to which [`reduce_vectors`] adds the interpreter's values.
//!
//! Two kinds of map are first rewritten, since their rows would be short: a reduction over a few values is [`unrolled`],
//! and a small input that is broadcast along the innermost axis is [`expanded`]. Every map is first cut down by [`simplify`].

mod bytecode;
mod call;
mod cells;
mod concatenation;
mod copy;
mod epilogue;
mod expanded;
mod feeder;
mod held;
mod interpreter;
mod jit;
mod lanewise;
mod loops;
mod opcode;
mod prepared;
mod reduce_rows;
mod reduce_vectors;
mod simplify;
#[cfg(test)]
mod tests;
mod tile_axes;
mod tiles;
mod totals;
mod typed;
mod uniform;
mod unrolled;
mod view;

use call::MapCall;
pub(crate) use concatenation::SideBySideCopies;
pub(crate) use epilogue::MapEpilogue;
use expanded::WithExpandedInputs;
use prepared::{PreparedMap, Starts};
use sintered_ir::op::Map;
use sintered_ir::{Fault, Layout, Spec};
use tiles::TileGrid;
use totals::Slots;
use unrolled::UnrolledReduction;

use crate::kernel::{Inputs, Kernel, Outputs};
use crate::partition::for_each_range;
use crate::simd::Isa;

/// The kernel for a map. The outputs may have any layouts in which their elements do not overlap.
pub(crate) fn prepare(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec]) -> Box<dyn Kernel> {
    let domain = leading_layout(map, inputs, outputs);
    if let Some(kernel) = UnrolledReduction::new(isa, map, inputs, outputs, &domain) {
        return Box::new(kernel);
    }
    match WithExpandedInputs::new(isa, map, inputs, outputs, &domain) {
        Some(kernel) => Box::new(kernel),
        None => Box::new(MapKernel::new(isa, map, inputs, outputs, &domain)),
    }
}

fn prepare_alone(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec], domain: &Layout) -> PreparedMap {
    let mut prepared = PreparedMap::new(isa, map, inputs, outputs, domain);
    tile_axes::choose(&mut prepared.loops, inputs.len(), &prepared.reductions);
    prepared.use_jit();
    prepared
}

/// The layout whose order the loops follow: that of the first stored output, so that writes are in order.
fn leading_layout(map: &Map, inputs: &[Spec], outputs: &[Spec]) -> Layout {
    match map.folds.iter().position(Option::is_none) {
        Some(stored) => outputs[stored].packed(),
        None => map.domain(inputs).expect("the map passed its shape rule"),
    }
}

/// A map that is an op by itself, not the epilogue of a product.
struct MapKernel {
    prepared: PreparedMap,
    grid: TileGrid,
}

impl MapKernel {
    /// The loops follow the order of `domain` in memory.
    fn new(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec], domain: &Layout) -> Self {
        let prepared = prepare_alone(isa, map, inputs, outputs, domain);
        Self { grid: TileGrid::new(&prepared, prepared.work_per_element()), prepared }
    }

    /// # Safety
    /// As for [`PreparedMap::run`].
    unsafe fn run_at(&self, starts: &[*mut u8]) -> Result<(), Fault> {
        let tasks_are_slots = self.grid.slots > 1 && self.grid.tasks() == self.grid.slots;
        let slots = Slots { count: self.grid.slots, are_cleared_by_tasks: tasks_are_slots };
        let run_tiles = |call: &MapCall<'_>| {
            for_each_range(self.grid.tasks(), self.grid.work, &|tasks| {
                if tasks_are_slots {
                    // SAFETY: each task is in one range, and no other task uses its slot.
                    tasks.clone().for_each(|slot| unsafe { self.prepared.reductions.clear_slot(call.totals, slot) });
                }
                // SAFETY: the tiles of all tasks cover the domain once, and those of tasks that share a slot add to
                // different totals.
                self.grid.for_each_tile(tasks, |tile| unsafe { self.prepared.run_tile(call, tile) });
            });
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.prepared.run(starts, slots, &run_tiles) }
    }
}

impl Kernel for MapKernel {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let mut starts = Starts::new();
        self.prepared.locate(inputs, &mut outputs, &mut starts);
        // SAFETY: these are the starts of borrowed operands, whose lengths have been checked.
        unsafe { self.run_at(&starts) }
    }
}
