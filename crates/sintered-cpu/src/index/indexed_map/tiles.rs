//! Brings together the rows that a tile of the map reads, and runs the map kernel on them.

use std::ops::Range;

use sintered_ir::op::{IndexedMap, Map, RowSource};
use sintered_ir::{Dims, Fault, Layout, Spec};
use smallvec::SmallVec;

use super::CHECKED;
use crate::index::bounds::IndexBounds;
use crate::index::combiner::{Arrays, BATCH, Combiner, Offsets};
use crate::index::row_cost;
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::pool;
use crate::simd::Isa;

/// The bytes of a tile's rows in all its operands.
const TILE_BYTES: usize = 64 << 10;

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

    /// Runs `kernel` on these rows of the map, which are at most a tile. Inputs that are not copied start at `first`.
    ///
    /// # Safety
    /// The rows must exist, and the ids must have been checked.
    pub unsafe fn run(
        &self,
        kernel: &dyn Kernel,
        (first, rows): (usize, impl Iterator<Item = usize> + Clone),
        inputs: Inputs<'_>,
        scratch: &mut [u8],
        outputs: Outputs<'_, '_>,
    ) -> Result<(), Fault> {
        for source in &self.sources {
            let Some(RowCopy { combiner, len, bytes, .. }) = &source.copy else { continue };
            let arrays =
                Arrays { to: scratch[bytes.clone()].as_mut_ptr(), from: inputs.get::<u8>(source.input).as_ptr() };
            // SAFETY: the caller's promise, and the scratch memory has room for a tile.
            source.list_rows(
                inputs,
                rows.clone(),
                |copy| copy * len,
                |rows| unsafe { combiner.rows(arrays, rows, *len) },
            );
        }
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

impl Source {
    /// Gives `visit`, a batch at a time, the rows of this input that these rows of the map read. The `n`th goes `to(n)`.
    #[inline(always)]
    pub fn list_rows(
        &self,
        inputs: Inputs<'_>,
        rows: impl Iterator<Item = usize>,
        to: impl Fn(usize) -> usize,
        visit: impl Fn(&[Offsets]),
    ) {
        let (mut batch, mut listed) = ([Offsets::default(); BATCH], 0);
        let mut list = |row: usize| {
            batch[listed % BATCH] = Offsets { to: to(listed), from: row * self.stride };
            listed += 1;
            if listed % BATCH == 0 {
                visit(&batch);
            }
        };
        match self.copy.as_ref().and_then(|copy| copy.lookup.as_ref()) {
            None => rows.for_each(list),
            Some(&Lookup { input, per_row, steps: [down, across], .. }) => {
                let ids = inputs.get::<i64>(input);
                rows.for_each(|row| (0..per_row).for_each(|at| list(ids[row * down + at * across] as usize)));
            }
        }
        visit(&batch[..listed % BATCH]);
    }
}
