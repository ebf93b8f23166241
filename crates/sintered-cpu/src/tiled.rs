//! Runs a plan on each tile of a batch. A tile stays on one thread, with an arena in that core's cache.

use parking_lot::Mutex;
use sintered_ir::op::Tiled;
use sintered_ir::{Fault, Spec};
use smallvec::SmallVec;

use crate::executable::Steps;
use crate::kernel::{Inputs, Kernel, Outputs};
use crate::pool::{self, Disjoint};
use crate::scratch::Local;
use crate::simd::Isa;

struct Tiles {
    body: Steps,
    count: usize,
    /// In bytes.
    advances: Vec<usize>,
}

pub(crate) fn prepare(isa: Isa, op: &Tiled, inputs: &[Spec]) -> Option<Box<dyn Kernel>> {
    let advances = op.advances.iter().zip(inputs).map(|(advance, input)| advance * input.dtype.size()).collect();
    Some(Box::new(Tiles { body: Steps::new(isa, &op.body).ok()?, count: op.tiles, advances }))
}

impl Kernel for Tiles {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let outputs: SmallVec<[_; 32]> =
            outputs.0.iter_mut().map(|all| (all.len() / self.count, Disjoint::new(all))).collect();
        let first_failure = Mutex::new(None);
        pool::run(self.count, |tile| {
            let inputs =
                self.advances.iter().enumerate().map(|(index, advance)| &inputs.get::<u8>(index)[tile * advance..]);
            // SAFETY: the pool runs each tile once, and each has its own piece of each output.
            let outputs = outputs.iter().map(|(len, all)| unsafe { all.slice(tile * len..(tile + 1) * len) });
            let mut arena = Local::new::<u8>(self.body.arena_bytes());
            if let Err((_, fault)) = self.body.run(inputs, outputs, arena.slice(self.body.arena_bytes()), None) {
                let mut first = first_failure.lock();
                if first.as_ref().is_none_or(|&(earlier, _)| tile < earlier) {
                    *first = Some((tile, fault));
                }
            }
        });
        first_failure.into_inner().map_or(Ok(()), |(_, fault)| Err(fault))
    }
}
