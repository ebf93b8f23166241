//! Updates some rows of tables in place. A tile of them is copied to memory that stays in cache, changed there by the
//! map kernel, and copied back.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Map, UpdateRows};
use sintered_ir::{Fault, Layout, Spec};
use smallvec::SmallVec;

use super::combiner::{Arrays, BATCH, Combiner, Offsets};
use super::{MAX_ROW_BYTES, TILE_BYTES, row_cost};
use crate::kernel::{FirstFault, Input, Inputs, Kernel, Outputs, Selection, accept};
use crate::partition::for_each_range;
use crate::pool;
use crate::scratch::ThreadScratch;
use crate::simd::Isa;

const CHECKED: &str = "the op passed its shape rule";

struct RowUpdate {
    /// For each table, what copies its rows, and the bytes of a tile of them.
    tables: Vec<(Combiner, usize)>,
    /// For each other input of the map, the bytes from one row to the next.
    row_steps: Vec<usize>,
    height: usize,
    width: usize,
    tile_rows: usize,
    row_cost: f64,
    whole_tile: Box<dyn Kernel>,
    last_tile: Option<Box<dyn Kernel>>,
}

pub(crate) fn select<'a>(isa: Isa, op: &'a UpdateRows, inputs: &'a [Spec]) -> Selection<'a> {
    let (tables, _, ids) = op.inputs(inputs);
    NoKernel::unless(tables.iter().all(|table| table.is_contiguous()), "a table is not contiguous")?;
    NoKernel::unless(tables[0].numel() > 0 && ids.numel() > 0, "a tensor is empty")?;
    let row_bytes: usize = tables.iter().map(|table| table.bytes() / table.shape()[0]).sum();
    NoKernel::unless(row_bytes <= MAX_ROW_BYTES, "one row would not stay in cache")?;
    accept(move || Box::new(RowUpdate::new(isa, op, inputs, row_bytes)))
}

impl RowUpdate {
    fn new(isa: Isa, op: &UpdateRows, inputs: &[Spec], row_bytes: usize) -> Self {
        let (tables, others, ids) = op.inputs(inputs);
        let (count, height, width) = (ids.numel(), tables[0].shape()[0], tables[0].shape()[1]);
        let tile_rows = (TILE_BYTES / row_bytes).clamp(1, BATCH.min(count));
        let others: Vec<Spec> =
            others.iter().map(|other| Spec::new(other.dtype, other.expand(&[count, width]).expect(CHECKED))).collect();
        let kernel = |rows: usize| {
            let domain = Layout::contiguous(&[rows, width]).expect(CHECKED);
            let mut specs: Vec<Spec> = tables.iter().map(|table| Spec::new(table.dtype, domain.clone())).collect();
            specs.extend(
                others.iter().map(|other| Spec::new(other.dtype, other.slice(0, 0, rows, 1).expect(CHECKED).0)),
            );
            let map = Map { domain: Some(domain), ..Map::new(op.expr.clone()) };
            pool::with_threads(1, || crate::map::prepare(isa, &map, &specs, &specs[..tables.len()]))
        };
        let tile_bytes = |table: &Spec| tile_rows * width * table.dtype.size();
        Self {
            tables: tables.iter().map(|table| (Combiner::copy(isa, table.dtype), tile_bytes(table))).collect(),
            row_steps: others.iter().map(|other| other.strides()[0] * other.dtype.size()).collect(),
            height,
            width,
            tile_rows,
            row_cost: 2.0 * row_cost(row_bytes) + (width * op.expr.instrs().len()) as f64,
            whole_tile: kernel(tile_rows),
            last_tile: (count % tile_rows > 0).then(|| kernel(count % tile_rows)),
        }
    }

    /// Updates the rows `ids`, which are at most a tile and whose other inputs start at row `first`.
    ///
    /// # Safety
    /// Each of `tables` must start a table that has these rows, and nothing else may use those meanwhile.
    unsafe fn run_tile(
        &self,
        kernel: &dyn Kernel,
        ids: &[i64],
        first: usize,
        tables: &[Arrays],
        others: &[Input<'_>],
    ) -> Result<(), Fault> {
        let bytes = self.tables.iter().map(|(_, bytes)| bytes.next_multiple_of(64)).sum();
        let mut scratch = ThreadScratch::new::<u8>(bytes);
        let (mut free, mut copies) = (scratch.slice::<u8>(bytes), SmallVec::<[&mut [u8]; 6]>::new());
        let mut rows = SmallVec::<[Offsets; BATCH]>::new();
        rows.extend(
            ids.iter()
                .enumerate()
                .map(|(number, &id)| Offsets { to: number * self.width, from: id as usize * self.width }),
        );
        for (table, (combiner, bytes)) in tables.iter().zip(&self.tables) {
            let copy = free.split_off_mut(..bytes.next_multiple_of(64)).expect("there is room for each table");
            // SAFETY: the caller's promise, and the copy has room for a tile.
            unsafe { combiner.rows(Arrays { to: copy.as_mut_ptr(), from: table.from }, &rows, self.width) };
            copies.push(&mut copy[..*bytes]);
        }

        // The map cannot fail, so the rows after a short tile may hold anything.
        let mut inputs: SmallVec<[Input<'_>; 16]> = (0..tables.len()).map(Input::Output).collect();
        inputs.extend(
            others.iter().zip(&self.row_steps).map(|(other, step)| Input::Bytes(&other.get::<u8>()[first * step..])),
        );
        let mut outputs: SmallVec<[&mut [u8]; 6]> = copies.iter_mut().map(|copy| &mut **copy).collect();
        pool::with_threads(1, || kernel.run(Inputs(&inputs), Outputs(&mut outputs)))?;
        drop(outputs);

        rows.iter_mut().for_each(|row| *row = Offsets { to: row.from, from: row.to });
        for ((table, copy), (combiner, _)) in tables.iter().zip(&copies).zip(&self.tables) {
            // SAFETY: as above.
            unsafe { combiner.rows(Arrays { to: table.to, from: copy.as_ptr() }, &rows, self.width) };
        }
        Ok(())
    }
}

impl Kernel for RowUpdate {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let (old_tables, rest) = inputs.0.split_at(self.tables.len());
        let (all_ids, others) = rest.split_last().map(|(ids, others)| (ids.get::<i64>(), others)).expect(CHECKED);
        let mut tables = SmallVec::<[Arrays; 6]>::new();
        for (old, new) in old_tables.iter().zip(outputs.0.iter_mut()) {
            old.unless_overwritten().into_iter().for_each(|old| new.copy_from_slice(old));
            let start = new.as_mut_ptr();
            tables.push(Arrays { to: start, from: start });
        }
        let mut previous = -1;
        let is_next = |&&id: &&i64| std::mem::replace(&mut previous, id) < id && (id as usize) < self.height;
        let ids = &all_ids[..all_ids.iter().take_while(is_next).count()];

        let (first_fault, tables) = (FirstFault::default(), &tables[..]);
        for_each_range(ids.len().div_ceil(self.tile_rows), self.row_cost * ids.len() as f64, &|tiles| {
            for (first, end) in tiles.map(|tile| (tile * self.tile_rows, (tile + 1) * self.tile_rows)) {
                let kernel = self.last_tile.as_ref().filter(|_| end > all_ids.len()).unwrap_or(&self.whole_tile);
                // SAFETY: the ids are in range and rise, so each row is in one tile.
                let outcome =
                    unsafe { self.run_tile(&**kernel, &ids[first..end.min(ids.len())], first, tables, others) };
                first_fault.note(first, outcome);
            }
        });
        first_fault.into_result().map_err(|(_, fault)| fault)
    }
}
