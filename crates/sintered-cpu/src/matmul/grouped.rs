//! The grouped matmul and the gradient of its matrices. Each group is an ordinary matmul, which is planned during the
//! call, since only then are its rows known.
//!
//! A large group is shared among the threads. The others are tasks, each on one thread. A matmul gives the same bits
//! either way.

use std::ops::Range;

use sintered_ir::op::{GroupedInputs, Precision};
use sintered_ir::{DType, Fault, Invalid, Spec, ensure};
use smallvec::SmallVec;

use super::blocked::BlockedMatmul;
use super::problem::{LeftFactor, MatmulProblem, StridedBatch, StridedProduct};
use super::wide;
use crate::kernel::{FirstFault, Input, Inputs, Kernel, Outputs, Selection, accept};
use crate::partition::{for_each_range, tasks_to_fill_threads};
use crate::pool::{Disjoint, with_threads};
use crate::product::{Factors, Product, require_unrounded_f32};
use crate::scratch::Workspace;
use crate::simd::Isa;

/// A group is a single task if it is at most this part of a thread's share, so that the threads finish close together.
const LARGEST_TASK: f64 = 1.0 / 3.0;
/// Going through a group's matrix takes as long as multiplying this many rows by it.
const MATRIX_COST: usize = 16;

/// Which axis of each product the groups divide.
#[derive(Clone, Copy)]
pub(crate) enum GroupedAxis {
    /// The rows of the result, as in the forward pass.
    Rows,
    /// The summed axis, as in the gradient of the matrices.
    Depth,
}

pub(crate) fn select<'a>(isa: Isa, axis: GroupedAxis, precision: Precision, inputs: &'a [Spec]) -> Selection<'a> {
    let GroupedInputs { first, second, .. } = GroupedInputs::of(inputs);
    let dtype = first.dtype;
    if (dtype, precision) != (DType::F64, Precision::of(DType::F64)) {
        require_unrounded_f32(precision, &inputs[..GroupedInputs::positions().sizes])?;
    }
    accept(move || {
        let (rows, k, n) = (first.shape()[0], first.shape()[1], second.shape()[second.rank() - 1]);
        let (first, second) = (StridedBatch::of(first), StridedBatch::of(second));
        Box::new(Grouped { isa, axis, dtype, rows, k, n, first, second })
    })
}

struct Grouped {
    isa: Isa,
    axis: GroupedAxis,
    dtype: DType,
    rows: usize,
    /// The size of each group's matrix.
    k: usize,
    n: usize,
    first: StridedBatch,
    second: StridedBatch,
}

impl Grouped {
    /// Fills `starts` with the first row of each group, and then the number of rows.
    fn find_starts(&self, sizes: &[i64], starts: &mut [usize]) -> Result<(), Invalid> {
        let mut total = 0u128;
        starts[0] = 0;
        for (group, (&size, end)) in sizes.iter().zip(&mut starts[1..]).enumerate() {
            ensure!(size >= 0, "group sizes must not be negative, but that of group {group} is {size}");
            total += size as u128;
            *end = total as usize;
        }
        ensure!(total == self.rows as u128, "the group sizes add up to {total}, but there are {} rows", self.rows);
        Ok(())
    }

    fn work(&self, rows: usize) -> f64 {
        if rows == 0 { 0.0 } else { (rows + MATRIX_COST) as f64 * (self.k * self.n) as f64 }
    }

    /// The bytes of the result that a group writes.
    fn target(&self, group: usize, rows: &Range<usize>) -> Range<usize> {
        let row_bytes = self.n * self.dtype.size();
        match self.axis {
            GroupedAxis::Rows => rows.start * row_bytes..rows.end * row_bytes,
            GroupedAxis::Depth => group * self.k * row_bytes..(group + 1) * self.k * row_bytes,
        }
    }

    fn multiply(
        &self,
        [first, second]: [&[u8]; 2],
        group: usize,
        rows: Range<usize>,
        to: &mut [u8],
    ) -> Result<(), Fault> {
        if rows.is_empty() || self.k == 0 {
            to.fill(0);
            return Ok(());
        }
        let (left, right) = (self.first.clone(), StridedBatch { batch: SmallVec::new(), ..self.second });
        let (sizes, left, right_start) = match self.axis {
            GroupedAxis::Rows => ([1, rows.len(), self.k, self.n], left, self.second.offset(group)),
            GroupedAxis::Depth => ([1, self.k, rows.len(), self.n], left.transposed(), rows.start * right.row_stride),
        };
        let size = self.dtype.size();
        let (first, second) = (&first[rows.start * self.first.row_stride * size..], &second[right_start * size..]);
        if self.dtype == DType::F64 {
            let product = wide::prepare_strided(self.isa, self.dtype, StridedProduct { sizes, left, right }, false);
            return product.run(Inputs(&[Input::Bytes(first), Input::Bytes(second)]), Outputs(&mut [to]));
        }
        let [first, second] = [first, second].map(bytemuck::cast_slice);
        let product = BlockedMatmul::new(self.isa, MatmulProblem::stacked(sizes, LeftFactor::Strided(left), right));
        product.run(
            Factors { first, second, packed: None, bias: None, alongside: &[] },
            bytemuck::cast_slice_mut(to),
            None,
        )
    }
}

impl Kernel for Grouped {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let GroupedInputs { first, second, sizes } = GroupedInputs::of(inputs);
        let (factors, sizes, result) = ([first.get(), second.get()], sizes.get(), Disjoint::new(outputs.take(0)));
        let mut starts = Workspace::new::<usize>(sizes.len() + 1)?;
        self.find_starts(sizes, starts.slice())?;
        let (groups, starts) = (0..sizes.len(), starts.get::<usize>());
        let rows = |group: usize| starts[group]..starts[group + 1];
        let run_group = |group: usize| {
            // SAFETY: each group runs once, and the groups' targets do not overlap.
            let target = unsafe { result.slice(self.target(group, &rows(group))) };
            self.multiply(factors, group, rows(group), target)
        };

        let work = |group: usize| self.work(rows(group).len());
        let total_work: f64 = groups.clone().map(work).sum();
        let largest_task = LARGEST_TASK * total_work / tasks_to_fill_threads(total_work) as f64;
        let is_task = |group: &usize| work(*group) <= largest_task;
        groups.clone().filter(|group| !is_task(group)).try_for_each(run_group)?;

        let fault = FirstFault::default();
        for_each_range(groups.len(), groups.clone().filter(is_task).map(work).sum(), &|groups| {
            with_threads(1, || groups.filter(is_task).for_each(|group| fault.note(group, run_group(group))));
        });
        fault.into_result().map_err(|(_, fault)| fault)
    }
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;
    use sintered_ir::Layout;
    use sintered_ir::op::{GroupedMatmul, GroupedMatmulGrad};

    use super::*;
    use crate::testing::{Array, assert_close, run};

    #[test]
    fn both_products_match_the_reference_for_even_and_uneven_groups() {
        let dtypes = [(DType::F32, 2e-5), (DType::F64, 1e-13)];
        let all_sizes: [&[usize]; 4] = [&[5], &[0, 70, 1, 0], &[3, 4, 2, 5, 4, 3, 7, 6, 2, 4, 5, 3, 40], &[1, 0]];
        for (isa, (dtype, tolerance), sizes, [k, n], by_columns) in
            iproduct!(Isa::available(), dtypes, all_sizes, [[1, 1], [37, 70], [300, 3]], [false, true])
        {
            let precision = Precision::of(dtype);
            let random = |layout: Layout, seed| Array::new(dtype, layout.clone(), Array::random(layout, seed).values());
            let (groups, rows) = (sizes.len(), sizes.iter().sum());
            let group_of: Vec<_> = (0..groups).flat_map(|group| vec![group; sizes[group]]).collect();
            let counts =
                Array::new(DType::I64, Layout::contiguous(&[groups]).unwrap(), sizes.iter().map(|&n| n as f64));
            let [two, three]: [&[usize]; 2] = if by_columns { [&[1, 0], &[0, 2, 1]] } else { [&[0, 1], &[0, 1, 2]] };
            let x = random(Layout::ordered(&[rows, k], two).unwrap(), 1);
            let w = random(Layout::ordered(&[groups, k, n], three).unwrap(), 2);
            let g = random(Layout::ordered(&[rows, n], two).unwrap(), 3);

            let (xs, ws, gs) = (x.values(), w.values(), g.values());
            let (mut y, mut dw) = (vec![0.0; rows * n], vec![0.0; groups * k * n]);
            for (row, p, j) in iproduct!(0..rows, 0..k, 0..n) {
                let weight = (group_of[row] * k + p) * n + j;
                y[row * n + j] += xs[row * k + p] * ws[weight];
                dw[weight] += xs[row * k + p] * gs[row * n + j];
            }
            let case = (isa, sizes, k, n, by_columns);
            let got = run(isa, GroupedMatmul { precision }, &[&x, &w, &counts]).unwrap();
            assert_close(&got[0].values(), &y, tolerance, case);
            let got = run(isa, GroupedMatmulGrad { precision }, &[&x, &g, &counts]).unwrap();
            assert_close(&got[0].values(), &dw, tolerance, case);
        }
    }
}
