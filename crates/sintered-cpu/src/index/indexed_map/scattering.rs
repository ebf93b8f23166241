//! The kernel with a scatter, whose tiles are rows that land in one slab of the result.

use std::ops::Range;

use sintered_ir::op::{IndexedMap, Map};
use sintered_ir::{Fault, Spec};
use smallvec::SmallVec;

use super::CHECKED;
use super::tiles::{TileRows, Tiles, first_rows};
use crate::index::combiner::{Arrays, BATCH, Combiner, Offsets};
use crate::index::destination::Destination;
use crate::index::slabs::{Entry, EntryIds, Ids, Slabs};
use crate::kernel::{FirstFault, Inputs, Kernel, Outputs};
use crate::scratch::ThreadScratch;
use crate::simd::Isa;

pub(super) struct ScatteringMap {
    tiles: Tiles,
    /// The map's kernel, and where its results go in the scratch memory. `None` if it only copies rows of its one input,
    /// which are then combined from where they are.
    map: Option<(Box<dyn Kernel>, Range<usize>)>,
    destination: Destination,
    slabs: Slabs,
    /// The positions of `x` and of the scatter's ids among the inputs, and the stride of those ids.
    x: usize,
    ids: (usize, usize),
    row_len: usize,
}

impl ScatteringMap {
    pub fn new(isa: Isa, op: &IndexedMap, inputs: &[Spec]) -> Self {
        let (named, positions) = (op.inputs(inputs), op.inputs(0..).target.expect("it scatters"));
        let (target, combine) = named.target.zip(op.scatter).expect("it scatters");
        let mut tiles = Tiles::new(isa, op, inputs);

        let results = Spec::contiguous(target.x.dtype, &op.result_shape(0)).expect(CHECKED);
        let tile_of_results = first_rows(&results, tiles.rows);
        let only_copies = op.map == Map { domain: op.map.domain.clone(), ..Map::copy(&results) }
            && tiles.specs[0] == tile_of_results
            && named.sources[0].ids.is_some_and(|ids| ids.rank() == 1);
        let map = (!only_copies).then(|| {
            (tiles.kernel(isa, op, std::slice::from_ref(&results), tiles.rows), tiles.reserve(tile_of_results.bytes()))
        });
        Self {
            map,
            destination: Destination::new(isa, combine, 0, target.x, target.ids),
            slabs: Slabs::new(op.rows(), target.x.shape()[0], tiles.row_cost, Some(results.bytes() / op.rows())),
            x: positions.x,
            ids: (positions.ids, target.ids.strides()[0]),
            row_len: results.numel() / op.rows(),
            tiles,
        }
    }

    /// # Safety
    /// The entries must be at most a tile of rows that exist, and all ids must have been checked. Nothing else may use
    /// the rows of the totals that they land on.
    unsafe fn run_tile(
        &self,
        (entries, ids): (&[Entry], EntryIds<'_>),
        inputs: Inputs<'_>,
        combiner: &Combiner,
        totals: &Arrays,
    ) -> Result<(), Fault> {
        let (rows, len) = (&TileRows::Sorted(entries, ids), self.row_len);
        let to = |number: usize| entries[number].target as usize * len;
        let Some((kernel, results)) = &self.map else {
            let source = &self.tiles.sources[0];
            let arrays = Arrays { from: inputs.get::<u8>(source.input).as_ptr(), ..*totals };
            // SAFETY: the caller's promise.
            source.list_rows(inputs, rows, to, |rows| unsafe { combiner.rows(arrays, rows, len) });
            return Ok(());
        };
        let mut scratch = ThreadScratch::new::<u8>(self.tiles.scratch_bytes);
        let (copies, results) = scratch.slice::<u8>(results.end).split_at_mut(results.start);
        // The map always runs on a whole tile. It cannot fail, so the rows after a short one may hold anything.
        // SAFETY: the caller's promise.
        unsafe { self.tiles.run(&**kernel, rows, inputs, copies, Outputs(&mut [&mut *results])) }?;
        let mut rows = SmallVec::<[Offsets; BATCH]>::new();
        rows.extend((0..entries.len()).map(|number| Offsets { to: to(number), from: number * len }));
        // SAFETY: the caller's promise, and the results are a tile of contiguous rows.
        unsafe { combiner.rows(Arrays { from: results.as_ptr(), ..*totals }, &rows, len) };
        Ok(())
    }
}

impl Kernel for ScatteringMap {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        self.tiles.check_ids(inputs)?;
        let targets = Ids { elements: inputs.get(self.ids.0), step: self.ids.1 };
        let ids = EntryIds { targets, sources: self.tiles.other_ids(inputs, targets) };
        let batch = if self.map.is_some() { self.tiles.rows } else { BATCH };
        self.destination.run(inputs.0[self.x], targets.elements, outputs.take(0), &|combiner, totals| {
            let (totals, first_fault) = (&Arrays { to: totals, from: std::ptr::null() }, FirstFault::default());
            self.slabs.for_each_batch(ids, batch, &|entries| {
                // SAFETY: all ids have been checked, and each row of the result belongs to one thread.
                let outcome = unsafe { self.run_tile((entries, ids), inputs, combiner, totals) };
                first_fault.note(entries[0].position as usize, outcome);
            })?;
            first_fault.into_result().map_err(|(_, fault)| fault)
        })
    }
}
