//! The kernel without a scatter, whose tiles are neighbouring rows.

use sintered_ir::op::IndexedMap;
use sintered_ir::{Fault, Spec};
use smallvec::SmallVec;

use super::tiles::{TileRows, Tiles};
use crate::kernel::{FirstFault, Inputs, Kernel, Outputs};
use crate::partition::for_each_range;
use crate::pool::Disjoint;
use crate::scratch::ThreadScratch;
use crate::simd::Isa;

pub(super) struct GatheringMap {
    tiles: Tiles,
    rows: usize,
    whole_tile: Box<dyn Kernel>,
    last_tile: Option<Box<dyn Kernel>>,
    /// For each output, the bytes from one row to the next.
    row_bytes: Vec<usize>,
}

impl GatheringMap {
    pub fn new(isa: Isa, op: &IndexedMap, inputs: &[Spec], outputs: &[Spec]) -> Self {
        let tiles = Tiles::new(isa, op, inputs);
        let rest = op.rows() % tiles.rows;
        Self {
            rows: op.rows(),
            whole_tile: tiles.kernel(isa, op, outputs, tiles.rows),
            last_tile: (rest > 0).then(|| tiles.kernel(isa, op, outputs, rest)),
            row_bytes: outputs.iter().map(|output| output.strides()[0] * output.dtype.size()).collect(),
            tiles,
        }
    }
}

impl Kernel for GatheringMap {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let tiles = &self.tiles;
        tiles.check_ids(inputs)?;
        let outputs: SmallVec<[Disjoint<'_, u8>; 24]> =
            outputs.0.iter_mut().map(|output| Disjoint::new(output)).collect();
        let first_fault = FirstFault::default();
        for_each_range(self.rows.div_ceil(tiles.rows), tiles.row_cost * self.rows as f64, &|numbers| {
            let mut scratch = ThreadScratch::new::<u8>(tiles.scratch_bytes);
            for number in numbers {
                let rows = number * tiles.rows..self.rows.min((number + 1) * tiles.rows);
                let is_last = rows.end == self.rows;
                let kernel = self.last_tile.as_ref().filter(|_| is_last).unwrap_or(&self.whole_tile);
                let mut parts = SmallVec::<[&mut [u8]; 24]>::new();
                for (output, bytes) in outputs.iter().zip(&self.row_bytes) {
                    let end = if is_last { output.len() } else { rows.end * bytes };
                    // SAFETY: each tile is run once, and the rows of an output lie apart.
                    parts.push(unsafe { output.slice(rows.start * bytes..end) });
                }
                let scratch = scratch.slice(tiles.scratch_bytes);
                // SAFETY: the rows exist, and the ids have been checked.
                let outcome =
                    unsafe { tiles.run(&**kernel, &TileRows::Neighbours(rows), inputs, scratch, Outputs(&mut parts)) };
                first_fault.note(number, outcome);
            }
        });
        first_fault.into_result().map_err(|(_, fault)| fault)
    }
}
