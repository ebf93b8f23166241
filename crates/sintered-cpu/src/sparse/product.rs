//! A sparse matrix times a table.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{SparseMatmul, SparseMatmulInputs};
use sintered_ir::{DType, Fault, Spec};

use super::interleaved::{self, BLOCK, REUSE, SortedList, WINDOW};
use super::lists::{DenseShape, Lists, SparseShape};
use super::sums::{Addend, ChunkGrid, RowSums};
use super::{MULTIPLY_COST, SORTING_COST};
use crate::kernel::{Inputs, Kernel, Outputs, Selection, accept};
use crate::partition::{chunks_for, for_each_slice, tasks_to_fill_threads};
use crate::pool::Disjoint;
use crate::scratch::Workspace;
use crate::simd::{Isa, Simd};

struct SparseProduct {
    isa: Isa,
    op: SparseMatmul,
    pattern: SparseShape,
    table: DenseShape,
    grid: ChunkGrid,
    interleaves: bool,
}

pub(crate) fn select<'a>(isa: Isa, op: &'a SparseMatmul, inputs: &'a [Spec]) -> Selection<'a> {
    let SparseMatmulInputs { table, sparse, .. } = op.inputs(inputs);
    if table.dtype != DType::F32 {
        let is_reused = table.dtype.size() == 2 && sparse.ids.numel() >= REUSE * table.shape()[0];
        NoKernel::unless(!is_reused, "the table's rows are read so often that it is faster to widen it first")?;
        return super::generic::select_product(isa, op, inputs);
    }
    accept(move || prepare(isa, op, SparseShape::of(sparse), DenseShape::of(table)))
}

fn prepare(isa: Isa, op: &SparseMatmul, pattern: SparseShape, table: DenseShape) -> Box<dyn Kernel> {
    // Where rows of the table are used again and again, a chunk keeps to one block of it. Else it reads them whole.
    let work = MULTIPLY_COST * (pattern.entries * table.width.max(16)) as f64;
    let pieces_to_fill = tasks_to_fill_threads(work).div_ceil(table.width.div_ceil(BLOCK).max(1));
    let interleaves = interleaved::is_faster(table, pattern.entries / pieces_to_fill);
    let chunk = if interleaves {
        // Each chunk copies its block of the table, so it needs enough entries to repay that many times over, unless
        // threads would idle.
        let most_pieces = pattern.entries / (16 * REUSE * table.rows.max(1));
        let row_pieces = (most_pieces / pieces_to_fill).max(1) * pieces_to_fill;
        [pattern.rows.div_ceil(row_pieces), BLOCK]
    } else {
        [pattern.rows.div_ceil(chunks_for(work)).max(1), table.width]
    };
    let grid = ChunkGrid { size: [pattern.rows, table.width], chunk };
    Box::new(SparseProduct { isa, op: op.clone(), pattern, table, grid, interleaves })
}

impl SparseProduct {
    fn sort(&self, lists: Lists<'_>, order: &mut [SortedList]) {
        let limit = u32::try_from(self.table.rows).expect("a table that is interleaved is short");
        // Only the lengths are sorted, and finding those takes a vector instruction for many entries.
        let work = SORTING_COST * (self.pattern.rows + self.pattern.entries / 16) as f64;
        for_each_slice(order, WINDOW, work, &|window, order| {
            with_simd!(self.isa, |s| s.enter(
                #[inline(always)]
                || interleaved::sort(
                    lists,
                    window * WINDOW,
                    order,
                    #[inline(always)]
                    |ids| in_range(ids, limit)
                )
            ));
        });
    }
}

/// How many ids come before the first that is not below `limit`. It has no branch on where in a short list that is.
#[inline(always)]
fn in_range(ids: &[i32], limit: u32) -> usize {
    let (groups, rest) = ids.as_chunks::<32>();
    for (number, group) in groups.iter().enumerate() {
        let mut beyond = 0u32;
        for (at, &id) in group.iter().enumerate() {
            beyond |= u32::from(id as u32 >= limit) << at;
        }
        if beyond != 0 {
            return 32 * number + beyond.trailing_zeros() as usize;
        }
    }
    32 * groups.len() + rest.iter().take_while(|&&id| (id as u32) < limit).count()
}

impl Kernel for SparseProduct {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let SparseMatmulInputs { table, sparse, bias } = self.op.inputs(inputs);
        let sums = RowSums {
            isa: self.isa,
            lists: self.pattern.lists(sparse),
            source: (table.get(), self.table),
            start: bias.map_or(Addend::Zero, |bias| Addend::Bias(bias.get())),
            result: &Disjoint::new(outputs.take(0)),
        };
        if !self.interleaves {
            // SAFETY: the chunks of a grid do not overlap.
            self.grid.run(|rows, columns| unsafe { sums.run(rows, columns) });
            return Ok(());
        }
        let mut order = Workspace::new::<SortedList>(self.pattern.rows)?;
        let order = order.slice();
        self.sort(sums.lists, order);
        // SAFETY: the chunks of a grid do not overlap, and the order has each row once.
        self.grid.run(|lists, columns| unsafe { interleaved::run(&sums, &order[lists], columns) });
        Ok(())
    }
}
