//! Keeps a triangle of each matrix. Each row is one copy and one fill, and what becomes zero is never read.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::Triangle;
use sintered_ir::{Fault, Spec};

use crate::kernel::{Inputs, Kernel, Outputs, Selection, accept};
use crate::partition::for_each_slice;

/// The sizes are those of the matrices as they are stored, which may be transposed.
struct TriangleKernel {
    diagonal: i64,
    lower: bool,
    rows: usize,
    columns: usize,
    /// The bytes of one element, and of any that follow it in other matrices, as channels do.
    block: usize,
    /// The bytes from one row to the next in the input, through all the matrices.
    row_step: usize,
}

pub(crate) fn select<'a>(op: &'a Triangle, x: &'a Spec, out: &'a Spec) -> Selection<'a> {
    let (last, is_transposed) = (x.rank() - 1, out.strides()[x.rank() - 2] < out.strides()[x.rank() - 1]);
    let (outer, inner) = if is_transposed { (last, last - 1) } else { (last - 1, last) };
    let (rows, columns, block) = (x.shape()[outer], x.shape()[inner], out.strides()[inner]);
    let (row_len, row_step) = (columns * block, x.strides()[outer]);
    // Within a row the input lies as the result does, and its rows are evenly spaced.
    let expected = |stride: usize| if stride < row_len { stride } else { stride / row_len * row_step };
    let has_rows = block > 0 && out.strides()[outer] == row_len;
    let is_regular = has_rows && out.strides().iter().map(|&stride| expected(stride)).eq(x.strides().iter().copied());
    NoKernel::unless(is_regular, "the rows of the matrices are not contiguous and evenly spaced")?;
    let diagonal = op.diagonal.clamp(-(x.shape()[last - 1] as i64), x.shape()[last] as i64);
    let (diagonal, lower) = if is_transposed { (-diagonal, !op.lower) } else { (diagonal, op.lower) };
    let (block, row_step) = (block * x.dtype.size(), row_step * x.dtype.size());
    accept(move || Box::new(TriangleKernel { diagonal, lower, rows, columns, block, row_step }))
}

impl TriangleKernel {
    /// The bytes of a row that are kept.
    #[inline(always)]
    fn kept(&self, row: usize) -> std::ops::Range<usize> {
        let edge = (row as i64 + self.diagonal + i64::from(self.lower)).clamp(0, self.columns as i64) as usize;
        if self.lower { 0..edge * self.block } else { edge * self.block..self.columns * self.block }
    }

    /// Writes the result from byte `start` of row `number` on, where rows are counted through all the matrices.
    fn write(&self, x: &[u8], mut number: usize, mut start: usize, mut out: &mut [u8]) {
        let (row_bytes, mut row) = (self.columns * self.block, number % self.rows);
        while !out.is_empty() {
            let kept = self.kept(row);
            // In a tall matrix most rows are all zeros or all kept, and each such stretch is written at once.
            let is_one_stretch = kept == self.kept(self.rows - 1) && (kept.is_empty() || kept.len() == self.row_step);
            let is_whole_row = kept.is_empty() || kept.len() == row_bytes;
            let count = if is_one_stretch && is_whole_row { self.rows - row } else { 1 };
            let kept = if kept.len() == row_bytes { 0..count * row_bytes } else { kept };

            let to = out.split_off_mut(..out.len().min(count * row_bytes - start)).expect("it is no longer");
            let [first, end] = [kept.start, kept.end].map(|byte| byte.saturating_sub(start).min(to.len()));
            to[..first].fill(0);
            if first < end {
                to[first..end].copy_from_slice(&x[number * self.row_step + start..][first..end]);
            }
            to[end..].fill(0);
            (number, row, start) = (number + count, if row + count == self.rows { 0 } else { row + count }, 0);
        }
    }
}

impl Kernel for TriangleKernel {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        const LINE_BYTES: usize = 64;
        let (x, out, row_bytes) = (inputs.get::<u8>(0), outputs.take::<u8>(0), self.columns * self.block);
        let work = 1.5 * out.len() as f64 + 300.0 * (out.len() / row_bytes) as f64;
        for_each_slice(out, LINE_BYTES, work, &|line, out| {
            self.write(x, line * LINE_BYTES / row_bytes, line * LINE_BYTES % row_bytes, out);
        });
        Ok(())
    }
}
