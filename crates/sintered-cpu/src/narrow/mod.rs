//! Products of `f32` activations with `bf16`, `f16` or block-scaled 8-bit weights.
//!
//! A few rows of activations [`stream`] the weights through registers. More rows go through [`panels`].

#![expect(clippy::needless_range_loop, reason = "counted loops over arrays of vectors unroll into registers")]

mod arguments;
mod panels;
mod stream;
#[cfg(test)]
mod tests;
mod weights;

use std::marker::PhantomData;

use arguments::{NarrowArguments, ResultRectangle};
use half::{bf16, f16};
use sintered_ir::op::{NarrowMatmul, NarrowMatmulInputs};
use sintered_ir::{DType, Fault, Spec};
use weights::{BLOCK, NarrowElement, NarrowWeights};

use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::matmul::view::{LINE, TILE_ROWS};
use crate::partition::AxisSplit;
use crate::pool::{self, Disjoint};
use crate::simd::Isa;

/// Up to this many rows are streamed.
const FEW_ROWS: usize = 8;
/// Bytes of weights that are worth a task when they are streamed.
const TASK_BYTES: usize = 96 << 10;
/// The fewest weights of a row that a task reads when it goes down the columns.
const SHORTEST_RUN: usize = 4 * BLOCK;
/// Rows are shared out until there are this many tasks, but each task widens its weights anew, which costs as much as
/// multiplying about eight rows.
const ENOUGH_TASKS: usize = 16;
const FEWEST_TASK_ROWS: usize = 128;

pub(crate) fn prepare(isa: Isa, op: &NarrowMatmul, inputs: &[Spec], outputs: &[Spec]) -> Box<dyn Kernel> {
    let NarrowMatmulInputs { x, weights, .. } = NarrowMatmulInputs::of(inputs, |spec| spec.dtype);
    let (m, k, n) = (x.shape()[0], x.shape()[1], outputs[0].shape()[1]);
    let (dtype, transposed) = (weights.dtype, op.transposed);
    let (rows, columns) = if m <= FEW_ROWS {
        let width = TASK_BYTES / (k * dtype.size()).max(1);
        let (least, unit) = if transposed { (LINE, LINE) } else { (SHORTEST_RUN, BLOCK) };
        // An even number of tasks divides among two threads however few they are.
        let count = n.div_ceil(width.max(least));
        let count = if count > 1 { count.next_multiple_of(2) } else { 1 };
        (AxisSplit::by_count(m, 1, 1), AxisSplit::by_count(n, count, unit))
    } else {
        let width = if n >= ENOUGH_TASKS * panels::WIDTH { panels::WIDTH } else { BLOCK };
        let columns = AxisSplit::by_len(n, width, BLOCK);
        let row_pieces = ENOUGH_TASKS.div_ceil(columns.count).min(m / FEWEST_TASK_ROWS);
        (AxisSplit::by_count(m, row_pieces, TILE_ROWS), columns)
    };
    Box::new(NarrowProduct { isa, dtype, transposed, k, rows, columns })
}

/// A task is one piece of the result's rows and one of its columns.
struct NarrowProduct {
    isa: Isa,
    dtype: DType,
    transposed: bool,
    k: usize,
    rows: AxisSplit,
    columns: AxisSplit,
}

impl NarrowProduct {
    fn run_as<N: NarrowElement>(&self, inputs: Inputs<'_>, result: &mut [f32]) {
        let (m, k, n, transposed) = (self.rows.len, self.k, self.columns.len, self.transposed);
        let NarrowMatmulInputs { x, weights, scales, bias } = NarrowMatmulInputs::of(inputs, |_| self.dtype);
        let scales = scales.map_or(&[][..], Input::get);
        let weights = NarrowWeights { values: weights.get::<N>(), scales, columns: if transposed { k } else { n } };
        let call = &NarrowArguments { x: x.get(), weights, bias: bias.map(Input::get), transposed, m, k, n };
        assert_eq!(result.len(), m * n);
        let result = Disjoint::new(result);
        pool::run(self.rows.count * self.columns.count, |task| {
            let rows = self.rows.piece(task / self.columns.count);
            let columns = self.columns.piece(task % self.columns.count);
            let (result, borrow) = (result.as_ptr(), PhantomData);
            let out = &mut ResultRectangle { result, width: n, rows: rows.clone(), columns: columns.clone(), borrow };
            match (m <= FEW_ROWS, transposed) {
                (true, true) => with_simd!(self.isa, |s| stream::dots(s, call, columns, out)),
                (true, false) => with_simd!(self.isa, |s| stream::sums(s, call, columns, out)),
                (false, _) => panels::multiply(self.isa, call, [rows, columns], out),
            }
        });
    }
}

impl Kernel for NarrowProduct {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        match self.dtype {
            DType::BF16 => self.run_as::<bf16>(inputs, outputs.take(0)),
            DType::F16 => self.run_as::<f16>(inputs, outputs.take(0)),
            _ => self.run_as::<i8>(inputs, outputs.take(0)),
        }
        Ok(())
    }
}
