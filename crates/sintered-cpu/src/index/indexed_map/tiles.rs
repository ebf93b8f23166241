//! Brings together the rows that a tile of the map reads, and runs the map kernel on them.

use std::ops::Range;

use sintered_ir::op::{IndexedMap, Map, RowSource};
use sintered_ir::{Dims, Fault, Layout, Spec};
use smallvec::SmallVec;

use super::CHECKED;
use crate::index::bounds::IndexBounds;
use crate::index::combiner::{Arrays, BATCH, Combiner, Offsets};
use crate::index::slabs::{Entry, EntryIds, Ids};
use crate::index::{TILE_BYTES, row_cost};
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::partition::subranges;
use crate::pool;
use crate::simd::Isa;

/// One input of the map.
pub(super) struct Source {
    /// Its position among the op's inputs.
    pub input: usize,
    /// From one of its rows to the next.
    stride: usize,
    element_bytes: usize,
    /// `None` if the map reads it where it is.
    copy: Option<RowCopy>,
}

/// How a tile's rows of one input are brought together.
struct RowCopy {
    combiner: Combiner,
    /// The elements from the first of a row to the last.
    len: usize,
    lookup: Option<Lookup>,
    /// Where the copies go in the thread's scratch memory.
    bytes: Range<usize>,
}

/// The ids of the rows of a table that each row of the map reads.
struct Lookup {
    input: usize,
    bounds: IndexBounds,
    per_row: usize,
    /// From one row of the map to the next, and from one id of a row to the next.
    steps: [usize; 2],
}

/// The map, made ready for tiles.
pub(super) struct Tiles {
    pub sources: Vec<Source>,
    pub rows: usize,
    pub scratch_bytes: usize,
    /// What one row costs, in multiply-adds.
    pub row_cost: f64,
    /// What the map reads, for a whole tile.
    pub specs: Vec<Spec>,
}

/// The elements from the first of a row to its last.
pub(super) fn row_span(layout: &Layout) -> usize {
    1 + layout.axes().skip(1).map(|(size, stride)| size.saturating_sub(1) * stride).sum::<usize>()
}

pub(super) fn is_copied(op: &IndexedMap, source: &RowSource<&Spec>) -> bool {
    source.ids.is_some() || (op.scatter.is_some() && source.values.strides()[0] != 0)
}

/// The bytes that one row takes in the thread's scratch memory.
pub(super) fn row_bytes(op: &IndexedMap, inputs: &[Spec]) -> usize {
    let named = op.inputs(inputs);
    let of_source = |source: &RowSource<&Spec>| {
        let per_row = source.ids.map_or(1, |ids| ids.numel() / op.rows());
        per_row.saturating_mul(row_span(source.values) * source.values.dtype.size())
    };
    let result = named.target.map_or(0, |target| row_span(target.x) * target.x.dtype.size());
    named.sources.iter().filter(|source| is_copied(op, source)).map(of_source).fold(result, usize::saturating_add)
}

pub(super) fn first_rows(spec: &Spec, rows: usize) -> Spec {
    Spec::new(spec.dtype, spec.slice(0, 0, rows, 1).expect(CHECKED).0)
}

impl Tiles {
    pub fn new(isa: Isa, op: &IndexedMap, inputs: &[Spec]) -> Self {
        let bytes = row_bytes(op, inputs);
        let rows = (TILE_BYTES / bytes.max(1)).clamp(1, op.rows());
        let rows = if op.scatter.is_some() { rows.min(BATCH) } else { rows };
        let arithmetic = op.domain().numel() / op.rows() * op.map.expr.instrs().len();
        let row_cost = row_cost(bytes) + arithmetic as f64;
        let mut tiles = Self { sources: Vec::new(), rows, scratch_bytes: 0, row_cost, specs: Vec::new() };
        for (source, positions) in op.inputs(inputs).sources.iter().zip(op.inputs(0..).sources) {
            let values = source.values;
            let lookup = source.ids.zip(positions.ids).map(|(ids, input)| Lookup {
                input,
                bounds: IndexBounds::new(isa, ids, values.shape()[0]),
                per_row: ids.numel() / op.rows(),
                steps: [ids.strides()[0], ids.strides().get(1).copied().unwrap_or(0)],
            });
            let (len, per_row) = (row_span(values), lookup.as_ref().map_or(1, |lookup| lookup.per_row));
            let copy = is_copied(op, source).then(|| {
                let bytes = tiles.reserve(rows * per_row * len * values.dtype.size());
                RowCopy { combiner: Combiner::copy(isa, values.dtype), len, lookup, bytes }
            });
            let mut strides = Dims::from_slice(values.strides());
            if copy.is_some() {
                strides[0] = per_row * len;
            }
            if strides.len() < op.domain().rank() {
                strides.insert(1, len);
            }
            let layout = Layout::strided(op.domain().shape(), &strides).expect(CHECKED);
            tiles.specs.push(first_rows(&Spec::new(values.dtype, layout), rows));
            let (stride, element_bytes) = (values.strides()[0], values.dtype.size());
            tiles.sources.push(Source { input: positions.values, stride, element_bytes, copy });
        }
        tiles
    }

    /// Takes more of the thread's scratch memory.
    pub fn reserve(&mut self, bytes: usize) -> Range<usize> {
        let start = self.scratch_bytes;
        self.scratch_bytes += bytes.next_multiple_of(64);
        start..start + bytes
    }

    /// The map kernel for a tile of so many rows, on one thread.
    pub fn kernel(&self, isa: Isa, op: &IndexedMap, outputs: &[Spec], rows: usize) -> Box<dyn Kernel> {
        let cut = |specs: &[Spec]| specs.iter().map(|spec| first_rows(spec, rows)).collect::<Vec<_>>();
        let domain = op.domain().slice(0, 0, rows, 1).expect(CHECKED).0.packed();
        let map = Map { domain: Some(domain), ..op.map.clone() };
        pool::with_threads(1, || crate::map::prepare(isa, &map, &cut(&self.specs), &cut(outputs)))
    }

    pub fn check_ids(&self, inputs: Inputs<'_>) -> Result<(), Fault> {
        let mut lookups = self.sources.iter().filter_map(|source| source.copy.as_ref()?.lookup.as_ref());
        lookups.try_for_each(|lookup| lookup.bounds.check(inputs.get(lookup.input)))
    }

    /// The first ids, other than `targets`, that name one row of a table for each row of the map. Failing that, `targets`.
    pub fn other_ids<'a>(&self, inputs: Inputs<'a>, targets: Ids<'a>) -> Ids<'a> {
        self.sources
            .iter()
            .filter_map(|source| source.single_ids(inputs))
            .find(|ids| !ids.is(targets))
            .unwrap_or(targets)
    }

    /// Runs `kernel` on these rows of the map, which are at most a tile.
    ///
    /// # Safety
    /// The rows must exist, and the ids must have been checked.
    pub unsafe fn run(
        &self,
        kernel: &dyn Kernel,
        rows: &TileRows<'_>,
        inputs: Inputs<'_>,
        scratch: &mut [u8],
        outputs: Outputs<'_, '_>,
    ) -> Result<(), Fault> {
        for source in &self.sources {
            let Some(RowCopy { combiner, len, bytes, .. }) = &source.copy else { continue };
            let arrays =
                Arrays { to: scratch[bytes.clone()].as_mut_ptr(), from: inputs.get::<u8>(source.input).as_ptr() };
            // SAFETY: the caller's promise, and the scratch memory has room for a tile.
            source.list_rows(inputs, rows, |copy| copy * len, |rows| unsafe { combiner.rows(arrays, rows, *len) });
        }
        // Where the rows are sorted, only inputs that are the same for all of them are not copied.
        let first = if let TileRows::Neighbours(rows) = rows { rows.start } else { 0 };
        let mut reads = SmallVec::<[Input<'_>; 24]>::new();
        for Source { input, stride, element_bytes, copy } in &self.sources {
            reads.push(Input::Bytes(match copy {
                Some(copy) => &scratch[copy.bytes.clone()],
                None => &inputs.get::<u8>(*input)[first * stride * element_bytes..],
            }));
        }
        pool::with_threads(1, || kernel.run(Inputs(&reads), outputs))
    }
}

/// The rows of the map that make a tile.
pub(super) enum TileRows<'a> {
    Neighbours(Range<usize>),
    Sorted(&'a [Entry], EntryIds<'a>),
}

impl Source {
    fn lookup(&self) -> Option<&Lookup> {
        self.copy.as_ref()?.lookup.as_ref()
    }

    /// Its ids, if each row of the map has one.
    fn single_ids<'a>(&self, inputs: Inputs<'a>) -> Option<Ids<'a>> {
        let lookup = self.lookup().filter(|lookup| lookup.per_row == 1)?;
        Some(Ids { elements: inputs.get(lookup.input), step: lookup.steps[0] })
    }

    /// Gives `visit`, a batch at a time, the rows of this input that a tile reads. The `n`th goes `to(n)`.
    #[inline(always)]
    pub fn list_rows(
        &self,
        inputs: Inputs<'_>,
        rows: &TileRows<'_>,
        to: impl Fn(usize) -> usize,
        visit: impl Fn(&[Offsets]),
    ) {
        let count = match rows {
            TileRows::Neighbours(rows) => rows.len(),
            TileRows::Sorted(entries, _) => entries.len(),
        };
        let mut batch = [Offsets::default(); BATCH];
        for numbers in subranges(0..count * self.lookup().map_or(1, |lookup| lookup.per_row), BATCH) {
            let batch = &mut batch[..numbers.len()];
            self.find_rows(inputs, rows, numbers.start, batch);
            batch.iter_mut().zip(numbers).for_each(|(row, number)| row.to = to(number));
            visit(batch);
        }
    }

    /// Sets where each of the rows that a tile reads, from its `first` on, lies in this input.
    #[inline(never)]
    fn find_rows(&self, inputs: Inputs<'_>, rows: &TileRows<'_>, first: usize, batch: &mut [Offsets]) {
        #[inline(always)]
        fn fill(batch: &mut [Offsets], stride: usize, rows: impl Iterator<Item = usize>) {
            batch.iter_mut().zip(rows).for_each(|(offsets, row)| offsets.from = row * stride);
        }
        let (stride, single_ids) = (self.stride, self.single_ids(inputs));
        match (rows, self.lookup(), single_ids) {
            (TileRows::Neighbours(rows), _, Some(ids)) => {
                fill(batch, stride, (rows.start + first..).map(|row| ids.get(row)))
            }
            (TileRows::Sorted(entries, carried), _, Some(ids)) if ids.is(carried.targets) => {
                fill(batch, stride, entries[first..].iter().map(|entry| entry.target as usize));
            }
            (TileRows::Sorted(entries, carried), _, Some(ids)) if ids.is(carried.sources) => {
                fill(batch, stride, entries[first..].iter().map(|entry| entry.source as usize));
            }
            (TileRows::Neighbours(rows), None, _) => fill(batch, stride, rows.start + first..),
            (TileRows::Sorted(entries, _), None, _) => {
                fill(batch, stride, entries[first..].iter().map(|entry| entry.position as usize))
            }
            (_, Some(&Lookup { input, per_row, steps: [down, across], .. }), _) => {
                let (ids, mut number, mut within) = (inputs.get::<i64>(input), first / per_row, first % per_row);
                for offsets in batch {
                    let row = match rows {
                        TileRows::Neighbours(rows) => rows.start + number,
                        TileRows::Sorted(entries, _) => entries[number].position as usize,
                    };
                    offsets.from = ids[row * down + within * across] as usize * stride;
                    (number, within) = if within + 1 == per_row { (number + 1, 0) } else { (number, within + 1) };
                }
            }
        }
    }
}
