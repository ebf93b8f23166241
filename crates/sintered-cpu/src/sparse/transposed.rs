//! The gradient of a table: the transpose of a sparse matrix times the gradient of the product.
//!
//! The rows are taken in groups whose gradients stay in cache. A [`Transposition`] lists the rows of a group that use
//! each feature, and each feature's row of the result is then added to once for the group, not once for each use.

use sintered_ir::op::{SparseMatmulGrad, SparseMatmulGradInputs};
use sintered_ir::{DType, Fault, Spec};

use super::interleaved::{self, BLOCK, SortedList, WINDOW};
use super::lists::{DenseShape, SparseShape};
use super::sums::{Addend, ChunkGrid, RowSums, block_width};
use super::transposition::Transposition;
use super::{MULTIPLY_COST, SORTING_COST};
use crate::kernel::{Input, Inputs, Kernel, Outputs, Selection, accept};
use crate::partition::{AxisSplit, chunks_for, for_each_range, for_each_slice, tasks_to_fill_threads};
use crate::pool::Disjoint;
use crate::scratch::Workspace;
use crate::simd::Isa;

/// With fewer entries for each feature, most lists of the transpose are empty or nearly so.
const MIN_ENTRIES_PER_FEATURE: usize = 2;
/// They could all have one feature, and a longer running `f32` sum drifts.
const MAX_SCATTERED_ENTRIES: usize = 1 << 16;

/// How the rows are grouped for one of the two inner loops.
struct Grouping {
    /// The floats in one block of a group's gradients, unless the features are so many that it must be larger.
    block_floats: usize,
    /// How many entries a group should have for each feature, to repay the visit to that feature's row.
    entries_per_feature: usize,
}

const IN_PLACE: Grouping = Grouping { block_floats: 128 << 10, entries_per_feature: 16 };
const INTERLEAVED: Grouping = Grouping { block_floats: 32 << 10, entries_per_feature: 32 };

impl Grouping {
    /// The rows of each of some even groups, for blocks of `block_width` columns.
    fn group_rows(&self, pattern: &SparseShape, features: usize, block_width: usize) -> usize {
        let rows_in_cache = self.block_floats / block_width;
        let rows_to_repay = features.saturating_mul(self.entries_per_feature) / pattern.nnz();
        let groups = pattern.rows.div_ceil(rows_in_cache.max(rows_to_repay)).max(1);
        pattern.rows.div_ceil(groups).max(1)
    }
}

struct TableGradient {
    isa: Isa,
    op: SparseMatmulGrad,
    pattern: SparseShape,
    gradient: DenseShape,
    /// The rows of each group.
    groups: AxisSplit,
    grid: ChunkGrid,
    interleaves: bool,
    /// How many neighbouring features are sorted together, if it interleaves.
    window: usize,
}

pub(crate) fn select<'a>(isa: Isa, op: &'a SparseMatmulGrad, inputs: &'a [Spec]) -> Selection<'a> {
    let SparseMatmulGradInputs { gradient, sparse, .. } = op.inputs(inputs);
    let entries = sparse.ids.numel();
    let is_quicker_to_scatter = entries <= MAX_SCATTERED_ENTRIES && entries < MIN_ENTRIES_PER_FEATURE * op.features;
    if gradient.dtype != DType::F32 || is_quicker_to_scatter {
        return super::generic::select_gradient(isa, op, inputs);
    }
    accept(move || prepare(isa, op, SparseShape::of(sparse), DenseShape::of(gradient)))
}

fn prepare(isa: Isa, op: &SparseMatmulGrad, pattern: SparseShape, gradient: DenseShape) -> Box<dyn Kernel> {
    let features = op.features;
    let source = DenseShape { rows: INTERLEAVED.group_rows(&pattern, features, BLOCK), ..gradient };
    let entries = source.rows * pattern.nnz();
    // Interleaving sorts the features of each group, which is a waste if most are unused.
    let interleaves = entries >= features && interleaved::is_faster(source, entries);
    let in_place_block = block_width(isa).min(gradient.width).max(1);
    let group = if interleaves { source.rows } else { IN_PLACE.group_rows(&pattern, features, in_place_block) };

    // The groups fix the order of the sums. All that follows may depend on the threads.
    let work = MULTIPLY_COST * (pattern.entries + features) as f64 * gradient.width as f64;
    let threads = tasks_to_fill_threads(work);
    let chunks = chunks_for(work).min(8 * threads);
    // A chunk that takes a share of the features reads that share of the entries, but copies the whole block if it
    // interleaves.
    let shares_to_fill = threads.div_ceil(gradient.width.div_ceil(BLOCK).max(1));
    let interleaves = interleaves && (shares_to_fill == 1 || interleaved::is_faster(source, entries / shares_to_fill));
    let block = if interleaves { BLOCK } else { in_place_block };
    let shares = if interleaves { shares_to_fill } else { chunks.div_ceil(gradient.width.div_ceil(block).max(1)) };
    // Each group has its own order within a window, so a window must lie in one share for a feature to have one thread.
    let share = features.div_ceil(shares).max(1);
    let window = AxisSplit::by_len(share, WINDOW, 1).piece_len;
    let chunk = [share.next_multiple_of(window), if chunks == 1 { gradient.width } else { block }];
    let (groups, grid) =
        (AxisSplit::by_step(pattern.rows, group), ChunkGrid { size: [features, gradient.width], chunk });
    Box::new(TableGradient { isa, op: op.clone(), pattern, gradient, groups, grid, interleaves, window })
}

impl TableGradient {
    /// Fills `order` with the features of each group in turn, sorted for [`interleaved`].
    fn sort_by_length(&self, transposition: &Transposition, order: &mut [SortedList]) {
        let (features, work) = (self.op.features, 2.0 * SORTING_COST * order.len() as f64);
        let (windows, order) = (AxisSplit::by_step(features, self.window), Disjoint::new(order));
        for_each_range(self.groups.count * windows.count, work, &|tasks| {
            for (group, window) in tasks.map(|task| (task / windows.count, windows.piece(task % windows.count))) {
                // SAFETY: each task has its own window of its group.
                let order = unsafe { order.slice(group * features + window.start..group * features + window.end) };
                interleaved::sort(transposition.of_group(group), window.start, order, <[i32]>::len);
            }
        });
    }
}

impl Kernel for TableGradient {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let SparseMatmulGradInputs { gradient, sparse, sum } = self.op.inputs(inputs);
        let result = outputs.take::<f32>(0);
        let transposition = Transposition::new(self.pattern.lists(sparse), self.groups, self.op.features)?;
        let ordered = if self.interleaves { self.op.features } else { 0 };
        let mut order = Workspace::new::<SortedList>(self.groups.count * ordered)?;
        let order = order.slice();
        if self.interleaves {
            self.sort_by_length(&transposition, order);
        }

        if let Some(sum) = sum.and_then(Input::unless_overwritten::<f32>) {
            let copy = |first: usize, to: &mut [f32]| to.copy_from_slice(&sum[first..][..to.len()]);
            for_each_slice(result, 1, 8.0 * sum.len() as f64, &copy);
        }
        let (gradient, result) = (gradient.get::<f32>(), &Disjoint::new(result));
        self.grid.run(|features, columns| {
            for (group, rows) in self.groups.pieces().enumerate() {
                let sums = RowSums {
                    isa: self.isa,
                    lists: transposition.of_group(group),
                    source: (
                        &gradient[rows.start * self.gradient.stride..],
                        DenseShape { rows: rows.len(), ..self.gradient },
                    ),
                    start: if group == 0 && sum.is_none() { Addend::Zero } else { Addend::Result },
                    result,
                };
                // SAFETY: the chunks of a grid do not overlap and are whole windows, so the order lists just this chunk's
                // features. Sorting listed only rows of this group.
                unsafe {
                    match self.interleaves {
                        true => interleaved::run(&sums, &order[group * ordered..][features.clone()], columns.clone()),
                        false => sums.run(features.clone(), columns.clone()),
                    }
                }
            }
        });
        Ok(())
    }
}
