//! A chain of products `[batch, depth] · [depth, parts · hidden]` with one weight, and how threads share it.
//!
//! The weight is packed once, in the order in which a step reads it. Each step's left factor is the carry: a small
//! matrix that the step before wrote. Groups of sequences are independent, so with enough of them each runs all its
//! steps without meeting another. Otherwise the threads split each step by hidden unit, which also keeps each part of a
//! large weight in one core's cache.

use std::ops::Range;

use sintered_ir::Fault;
use sintered_ir::op::Precision;

use super::rows::RawRows;
use super::shape::RecurrentShape;
use crate::matmul::microkernel::{BlockProduct, multiply};
use crate::matmul::pack::pack;
use crate::matmul::prefetch::PrefetchRegion;
use crate::matmul::view::{MatrixView, Panels, ResultView, odd_line_stride, tile_vectors, tile_width};
use crate::pool;
use crate::scratch::{ThreadScratch, Workspace};
use crate::simd::{Isa, Simd, Vector};

// The sizes were measured on two cores of a Zen 3.

/// The most weights that are multiplied at once. Blocks that fit in L1 were 5% slower, since each stores its sums.
const BLOCK: usize = 1 << 14;
/// The most hidden units in a tile. Narrow tiles touch memory in runs too short for the processor to fetch ahead.
const WIDEST: usize = 256;
/// The multiply-adds of a step that is not worth sharing: about 1.5 µs.
const CHUNK: usize = 1 << 16;
/// Up to this many weights stay in L2, and so does what is fetched while they pass.
const CACHED_WEIGHTS: usize = 1 << 16;
/// Beyond this many weights, reading them all on each core costs more than meeting after each step.
const STREAMED_WEIGHTS: usize = 1 << 19;

pub(super) struct TimeLoop {
    isa: Isa,
    /// What both factors are rounded to, if they are.
    rounding: Option<Precision>,
    batch: usize,
    /// The width of the carry.
    depth: usize,
    /// The runs of hidden units in a product: one for each gate going forward, and one going back.
    parts: usize,
    hidden: usize,
    lanes: usize,
    /// The hidden units in a panel of the packed weight.
    panel: usize,
    /// How many groups the sequences form.
    groups: usize,
    /// The hidden units in a tile: whole panels.
    span: usize,
    /// Whether the threads share each step, rather than the groups.
    lockstep: bool,
}

/// A matrix with any strides.
#[derive(Clone, Copy)]
pub(super) struct StridedWeight<'a> {
    pub data: &'a [f32],
    pub strides: [usize; 2],
}

impl StridedWeight<'_> {
    fn matrix(self) -> MatrixView {
        MatrixView { data: self.data.as_ptr(), row: self.strides[0], column: self.strides[1] }
    }
}

/// Some hidden units of some sequences, at one step.
pub(super) struct StepTile {
    pub step: usize,
    pub sequences: Range<usize>,
    pub units: Range<usize>,
    /// The carry that this step multiplied, and the one that the next will.
    pub carries: [RawRows; 2],
    /// The elements from one part of a sequence's sums to the next.
    pub part: usize,
    sums: RawRows,
}

impl StepTile {
    /// A sequence's product, indexed by hidden unit. Only the tile's units exist.
    #[inline(always)]
    pub fn sums(&self, sequence: usize) -> *mut f32 {
        self.sums.at(sequence - self.sequences.start).wrapping_sub(self.units.start)
    }

    /// The tile's part of `rows`, which start at sequence 0 and hold `parts` runs of hidden units each.
    pub fn within(&self, rows: RawRows, parts: usize) -> PrefetchRegion {
        let first = rows.at(self.sequences.start).wrapping_add(self.units.start);
        PrefetchRegion::block(
            MatrixView::row_major(first, rows.stride() / parts),
            self.sequences.len() * parts,
            self.units.len(),
        )
    }
}

/// Runs `$body` in vector code for each sequence of a tile, with the span of its units.
macro_rules! each_sequence {
    ($isa:expr, $tile:expr, |$span:ident, $sequence:ident| $body:expr) => {
        with_simd!($isa, |s| s.enter(
            #[inline(always)]
            || {
                for $sequence in $tile.sequences.clone() {
                    let $span = $crate::recurrent::rows::UnitRange::new(s, &$tile.units);
                    $body;
                }
            }
        ))
    };
}

pub(super) use each_sequence;

/// What becomes of the products of the time loop.
pub(super) trait CellKernel: Sync {
    /// Whether a sequence's product is wanted at a step. If not, its sums are arbitrary.
    fn needs_product(&self, step: usize, sequence: usize) -> bool;

    /// The memory that [`CellKernel::finish`] will touch for the first time, to be fetched during the product.
    fn memory_to_prefetch(&self, tile: &StepTile) -> [PrefetchRegion; 5];

    /// Uses the tile's sums, and writes its part of the next carry.
    ///
    /// # Safety
    /// The views of `self` must be valid, and nothing else may use the tile's part of them.
    unsafe fn finish(&self, tile: &StepTile);
}

impl TimeLoop {
    pub fn new(layer: &RecurrentShape, [batch, depth, parts, hidden]: [usize; 4]) -> Self {
        let (isa, precision) = (layer.isa, layer.op.precision);
        let rounding = precision.is_mixed().then_some(precision);
        let (lanes, panel) = (isa.lanes(), tile_width(isa));
        let weights = depth * parts * hidden;
        let (cached, streamed) = (weights <= CACHED_WEIGHTS, weights > STREAMED_WEIGHTS);

        // Each group reads all the weights, so the further away those are, the more sequences it needs.
        let group_sequences = if cached {
            12
        } else if streamed {
            32
        } else {
            16
        };
        let groups: usize = 1 << (batch / group_sequences).max(1).ilog2();
        // Two small groups use their weights poorly, but still beat passing the carry between cores.
        let fills_two_small_groups = batch >= if cached { 4 } else { 8 };
        let is_worth_two_threads = weights.saturating_mul(layer.steps * batch) >= 8 * CHUNK;
        let groups = if !streamed && fills_two_small_groups && is_worth_two_threads { groups.max(2) } else { groups };

        // Reading a weight takes as long as using it for about four sequences.
        let work = weights.saturating_mul(batch.max(4));
        // Each chunk fetches the whole carry from other cores, so their number grows more slowly than the work.
        let chunks = if streamed || groups == 1 { (work / CHUNK).isqrt().clamp(1, 32) } else { 1 };
        let span = (hidden.div_ceil(panel).div_ceil(1 << chunks.ilog2()) * panel).min(WIDEST);
        let lockstep = chunks > 1;
        Self { isa, rounding, batch, depth, parts, hidden, lanes, panel, groups, span, lockstep }
    }

    /// Runs `steps` steps, and finishes tiles that cover each exactly once. All of a sequence's tiles end
    /// before any of its next step begin.
    ///
    /// `first` is the carry of step 0, as rows of `depth`.
    ///
    /// # Safety
    /// `weight` must span `[depth, parts · hidden]`, and the views of `work` at these sizes.
    pub unsafe fn run(
        &self,
        weight: StridedWeight<'_>,
        first: &[f32],
        steps: usize,
        work: &dyn CellKernel,
    ) -> Result<(), Fault> {
        let mut packed = Workspace::new::<f32>(self.hidden.div_ceil(self.panel) * self.block())?;
        // SAFETY: the caller's promise.
        unsafe { self.pack(weight, packed.slice()) };
        if let Some(formats) = self.rounding {
            packed.slice::<f32>().iter_mut().for_each(|x| *x = formats.round(*x));
        }
        let packed: &[f32] = packed.slice();

        let stride = odd_line_stride(self.depth);
        let mut carries = Workspace::new::<f32>(2 * self.batch * stride)?;
        for (carry, first) in carries.slice::<f32>().chunks_mut(stride).zip(first.chunks(self.depth)) {
            carry[..self.depth].copy_from_slice(first);
        }
        let carries = RawRows::new(carries.slice(), stride);

        let spans = self.hidden.div_ceil(self.span);
        let row = odd_line_stride(self.parts * self.span);
        let room = self.batch.div_ceil(self.groups) * row;
        let tile = |sums: &mut ThreadScratch, step: usize, group: usize, span: usize| {
            let bound = |group: usize| group * self.batch / self.groups;
            let tile = StepTile {
                step,
                sequences: bound(group)..bound(group + 1),
                units: span * self.span..self.hidden.min((span + 1) * self.span),
                carries: [step, step + 1].map(|step| carries.skip(step % 2 * self.batch)),
                part: self.span,
                sums: RawRows::new(sums.slice(room), row),
            };
            let mut needed = tile.sequences.clone().filter(|&sequence| work.needs_product(step, sequence));
            if let Some(first) = needed.next() {
                self.multiply(
                    packed,
                    &tile,
                    first..needed.next_back().unwrap_or(first) + 1,
                    work.memory_to_prefetch(&tile),
                );
            }
            // SAFETY: the caller's promise, and tiles that run at once share no unit of any sequence.
            unsafe { work.finish(&tile) };
        };
        if self.lockstep {
            for step in 0..steps {
                pool::run(spans * self.groups, |chunk| {
                    tile(&mut ThreadScratch::new::<f32>(room), step, chunk % self.groups, chunk / self.groups);
                });
            }
        } else {
            pool::run(self.groups, |group| {
                let mut sums = ThreadScratch::new::<f32>(room);
                (0..steps).for_each(|step| (0..spans).for_each(|span| tile(&mut sums, step, group, span)));
            });
        }
        Ok(())
    }

    /// The packed elements for one panel's worth of hidden units: a panel for each part.
    fn block(&self) -> usize {
        self.parts * self.depth * self.panel
    }

    /// Each chunk reads neighbouring rows or neighbouring columns, whichever are contiguous.
    unsafe fn pack(&self, weight: StridedWeight<'_>, packed: &mut [f32]) {
        let (rows, units) = match weight.strides {
            [_, 1] => ((CHUNK / 2).div_ceil(self.parts * self.hidden).next_multiple_of(16), self.hidden),
            _ => (self.depth, (CHUNK / 2).div_ceil(self.block()) * self.panel),
        };
        let (packed, down) = (RawRows::new(packed, self.panel), self.depth.div_ceil(rows));
        pool::run(down * self.hidden.div_ceil(units), |chunk| {
            let (row, unit) = (chunk % down * rows, chunk / down * units);
            for part in 0..self.parts {
                let from = weight.matrix().at(row, part * self.hidden + unit);
                let data = packed.at((unit / self.panel * self.parts + part) * self.depth + row);
                let to = Panels { data, row: self.panel, panel: self.block() };
                // SAFETY: the rectangle lies in the caller's weight, and no other chunk writes its panels.
                unsafe { pack(self.isa, from, rows.min(self.depth - row), units.min(self.hidden - unit), to) };
            }
        });
    }

    /// Writes the sums of `sequences`, which are among the tile's.
    fn multiply(&self, packed: &[f32], tile: &StepTile, sequences: Range<usize>, ahead: [PrefetchRegion; 5]) {
        let deepest = self.depth.min(BLOCK / self.panel);
        // What is fetched any earlier is pushed out again by the weights.
        let mut blocks = tile.units.len().div_ceil(self.panel) * self.parts * self.depth.div_ceil(deepest);
        let fetching = blocks.min(CACHED_WEIGHTS / (deepest * self.panel));
        let mut ahead = ahead.map(|ahead| ahead.over(fetching));
        let mut left = MatrixView::row_major(tile.carries[0].at(sequences.start), tile.carries[0].stride());
        // The carry itself stays whole, since it is also the state.
        let len = sequences.len() * self.depth;
        let mut rounding = self.rounding.map(|formats| (formats, ThreadScratch::new::<f32>(len)));
        if let Some((formats, room)) = &mut rounding {
            let rounded = room.slice::<f32>(len);
            for (sequence, to) in sequences.clone().zip(rounded.chunks_mut(self.depth)) {
                // SAFETY: the carry has `depth` elements for each sequence, and nothing writes it during this step.
                let row = unsafe { std::slice::from_raw_parts(tile.carries[0].at(sequence), self.depth) };
                to.iter_mut().zip(row).for_each(|(to, &x)| *to = formats.round(x));
            }
            left = MatrixView::row_major(rounded.as_ptr(), self.depth);
        }
        for unit in tile.units.clone().step_by(self.panel) {
            let n = self.panel.min(self.hidden - unit).next_multiple_of(self.lanes);
            let block = &packed[unit / self.panel * self.block()..][..self.block()];
            for (part, panel) in block.chunks_exact(self.depth * self.panel).enumerate() {
                let sums = tile.sums(sequences.start).wrapping_add(part * tile.part + unit);
                if self.batch == 1 {
                    // SAFETY: the carry has `depth` elements, and the tile has room for whole panels.
                    with_simd!(self.isa, |s| unsafe { multiply_row(s, left.data, panel, sums) });
                    continue;
                }
                for start in (0..self.depth).step_by(deepest) {
                    let k = deepest.min(self.depth - start);
                    let right = Panels::packed(panel[start * self.panel..].as_ptr(), k, self.panel);
                    let target = ResultView::new(sums, tile.sums.stride()).accumulating(start > 0);
                    let block = BlockProduct { m: sequences.len(), k, n, left: left.at(0, start), right, target };
                    blocks -= 1;
                    // SAFETY: as above, and nothing writes this carry during this step.
                    unsafe { multiply(self.isa, &block, if blocks < fetching { &mut ahead } else { &mut [] }) };
                }
            }
        }
    }
}

/// One row times one panel. A register tile would have too few sums to hide the latency of an FMA, so neighbouring rows
/// of the panel get sums of their own.
///
/// # Safety
/// `left` must have an element for each row of the panel, and `to` room for one row.
unsafe fn multiply_row<S: Simd>(s: S, left: *const f32, panel: &[f32], to: *mut f32) {
    const CHAINS: usize = 4;
    s.enter(
        #[inline(always)]
        || {
            let (vectors, mut sums) = (tile_vectors::<S>(), [[s.zero(); 4]; CHAINS]);
            let depth = panel.len() / (vectors * S::LANES);
            // SAFETY: the caller's promise, and `k` is a row of the panel.
            unsafe {
                let add = {
                    #[inline(always)]
                    |sums: &mut [S::V; 4], k: usize| {
                        for (j, sum) in sums[..vectors].iter_mut().enumerate() {
                            let weights = s.read(panel.as_ptr().add((k * vectors + j) * S::LANES));
                            *sum = s.splat(*left.add(k)).mul_add(weights, *sum);
                        }
                    }
                };
                for round in 0..depth / CHAINS {
                    for (chain, sums) in sums.iter_mut().enumerate() {
                        add(sums, round * CHAINS + chain);
                    }
                }
                for k in depth - depth % CHAINS..depth {
                    add(&mut sums[0], k);
                }
                let [a, b, c, d] = sums;
                for j in 0..vectors {
                    s.write(to.add(j * S::LANES), (a[j] + b[j]) + (c[j] + d[j]));
                }
            }
        },
    );
}
