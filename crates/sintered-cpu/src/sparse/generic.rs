//! The sparse products for any float dtype, an entry at a time, in loops that the compiler makes vector code of.
//!
//! They read a 16-bit table as it is, and sum in `f32`. The gradient also serves `f32` where the features have so few
//! entries that transposing the lists would be most of the work.

use std::ops::{Add, Mul, Range};

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use sintered_ir::op::{SparseMatmul, SparseMatmulGrad, SparseMatmulGradInputs, SparseMatmulInputs, SparseMatrix};
use sintered_ir::{DType, Fault, Spec};

use super::MULTIPLY_COST;
use super::lists::{DenseShape, Lists, SparseShape};
use crate::kernel::{Input, Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept};
use crate::partition::{for_each_slice, tasks_to_fill_threads};
use crate::simd::{Isa, Simd, prefetch_near};
use crate::widen::Widen;

trait Sum: Pod + Add<Output = Self> + Mul<Output = Self> {}
impl Sum for f32 {}
impl Sum for f64 {}

/// An element of a table, with the type in which it is summed.
trait Element: Pod + Send + Sync + Widen<Self::Sum> {
    type Sum: Sum;
    fn store(to: &mut [Self], sums: &[Self::Sum]);
}

macro_rules! elements {
    ($($element:ty: $sum:ty, $store:ident;)*) => {$(
        impl Element for $element {
            type Sum = $sum;

            #[inline(always)]
            fn store(to: &mut [Self], sums: &[$sum]) {
                to.$store(sums);
            }
        }
    )*};
}

elements! {
    f64: f64, copy_from_slice;
    bf16: f32, convert_from_f32_slice;
    f16: f32, convert_from_f32_slice;
}

/// The lists of a matrix, and its values apart from them.
fn lists_and_values<'a, T: Pod>(pattern: &SparseShape, sparse: SparseMatrix<Input<'a>>) -> (Lists<'a>, &'a [T]) {
    (pattern.lists(SparseMatrix { values: None, ..sparse }), sparse.values.map_or(&[], Input::get))
}

struct Product<T> {
    isa: Isa,
    op: SparseMatmul,
    pattern: SparseShape,
    table: DenseShape,
    element: std::marker::PhantomData<T>,
}

/// For a table that is not `f32`.
pub(super) fn select_product<'a>(isa: Isa, op: &'a SparseMatmul, inputs: &'a [Spec]) -> Selection<'a> {
    fn prepare<T: Element>(isa: Isa, op: &SparseMatmul, inputs: &[Spec]) -> Box<dyn Kernel> {
        let SparseMatmulInputs { table, sparse, .. } = op.inputs(inputs);
        let (pattern, table) = (SparseShape::of(sparse), DenseShape::of(table));
        Box::new(Product::<T> { isa, op: op.clone(), pattern, table, element: std::marker::PhantomData })
    }
    let prepare = match op.inputs(inputs).table.dtype {
        DType::F64 => prepare::<f64>,
        DType::BF16 => prepare::<bf16>,
        DType::F16 => prepare::<f16>,
        _ => return Err(OTHER_DTYPE),
    };
    accept(move || prepare(isa, op, inputs))
}

/// One row of a product.
struct RowSum<'a, T> {
    ids: &'a [i32],
    /// Each is empty if there are none.
    values: &'a [T],
    bias: &'a [T],
    table: (&'a [T], DenseShape),
}

impl<T: Element> RowSum<'_, T> {
    /// Does as many blocks of `N` columns as there are from `first` on, and gives the first column that is left.
    #[inline(always)]
    fn blocks<const N: usize>(&self, result: &mut [T], mut first: usize) -> usize {
        let (table, DenseShape { rows, stride, .. }) = self.table;
        for block in result[first..].as_chunks_mut::<N>().0 {
            let mut sums = [<T::Sum as bytemuck::Zeroable>::zeroed(); N];
            let mut add = |terms: &[T], weight: Option<&T>| {
                let terms = terms[first..].first_chunk::<N>().expect("the row is whole");
                match weight {
                    None => (0..N).for_each(|at| sums[at] = sums[at] + terms[at].widen()),
                    Some(&weight) => {
                        (0..N).for_each(|at| sums[at] = sums[at] + Widen::<T::Sum>::widen(weight) * terms[at].widen())
                    }
                }
            };
            for (entry, &id) in self.ids.iter().enumerate().take_while(|&(_, &id)| (id as usize) < rows) {
                add(&table[id as usize * stride..], self.values.get(entry));
            }
            if !self.bias.is_empty() {
                add(self.bias, None);
            }
            T::store(block, &{ sums });
            first += N;
        }
        first
    }
}

impl<T: Element> Kernel for Product<T> {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let SparseMatmulInputs { table, sparse, bias } = self.op.inputs(inputs);
        let ((lists, values), width) = (lists_and_values::<T>(&self.pattern, sparse), self.table.width);
        let (table, bias) = ((table.get::<T>(), self.table), bias.map_or(&[][..], Input::get::<T>));
        let work = 2.0 * MULTIPLY_COST * (self.pattern.entries * (width + 32)) as f64;
        for_each_slice(outputs.take::<T>(0), width, work, &|first, results| {
            with_simd!(self.isa, |s| s.enter(
                #[inline(always)]
                || for (row, result) in (first..).zip(results.chunks_exact_mut(width)) {
                    let (ids, values) = (&lists.ids[lists.span(row)], values.get(lists.span(row)).unwrap_or_default());
                    let sum = RowSum { ids, values, bias, table };
                    let done = sum.blocks::<32>(result, 0);
                    let done = sum.blocks::<8>(result, done);
                    let done = sum.blocks::<4>(result, done);
                    sum.blocks::<1>(result, done);
                }
            ));
        });
        Ok(())
    }
}

struct Gradient<T> {
    isa: Isa,
    op: SparseMatmulGrad,
    pattern: SparseShape,
    gradient: DenseShape,
    element: std::marker::PhantomData<T>,
}

/// For `f32` and `f64`.
pub(super) fn select_gradient<'a>(isa: Isa, op: &'a SparseMatmulGrad, inputs: &'a [Spec]) -> Selection<'a> {
    fn prepare<T: Sum + Send + Sync>(isa: Isa, op: &SparseMatmulGrad, inputs: &[Spec]) -> Box<dyn Kernel> {
        let SparseMatmulGradInputs { gradient, sparse, .. } = op.inputs(inputs);
        let (pattern, gradient) = (SparseShape::of(sparse), DenseShape::of(gradient));
        Box::new(Gradient::<T> { isa, op: op.clone(), pattern, gradient, element: std::marker::PhantomData })
    }
    let prepare = match op.inputs(inputs).gradient.dtype {
        DType::F32 => prepare::<f32>,
        DType::F64 => prepare::<f64>,
        _ => return Err(OTHER_DTYPE),
    };
    accept(move || prepare(isa, op, inputs))
}

/// An entry that lands among one thread's features.
#[derive(Clone, Copy, Default)]
struct Term {
    /// Counted from the first of those.
    feature: usize,
    row: usize,
    position: usize,
}

impl<T: Sum + Send + Sync> Gradient<T> {
    /// Adds the entries of these features to `result`, which has their rows. They are first listed without a branch,
    /// since the processor could not predict which they are.
    fn add_entries(
        &self,
        (lists, values): (Lists<'_>, &[T]),
        gradient: &[T],
        features: Range<usize>,
        result: &mut [T],
    ) {
        let (mut terms, mut listed) = ([Term::default(); 256], 0);
        for row in 0..self.pattern.rows {
            for position in lists.span(row).take_while(|&position| (lists.ids[position] as usize) < self.op.features) {
                let feature = (lists.ids[position] as usize).wrapping_sub(features.start);
                terms[listed] = Term { feature, row, position };
                listed += usize::from(feature < features.len());
                if listed == terms.len() {
                    self.add_terms(&terms, values, gradient, result);
                    listed = 0;
                }
            }
        }
        self.add_terms(&terms[..listed], values, gradient, result);
    }

    #[inline(never)]
    fn add_terms(&self, terms: &[Term], values: &[T], gradient: &[T], result: &mut [T]) {
        const TERMS_AHEAD: usize = 12;
        let DenseShape { width, stride, .. } = self.gradient;
        with_simd!(self.isa, |s| s.enter(
            #[inline(always)]
            || for (number, term) in terms.iter().enumerate() {
                let later = terms.get(number + TERMS_AHEAD).unwrap_or(term);
                prefetch_near(result.as_ptr().wrapping_add(later.feature * width).cast());
                prefetch_near(gradient.as_ptr().wrapping_add(later.row * stride).cast());
                let (sums, row) =
                    (&mut result[term.feature * width..][..width], &gradient[term.row * stride..][..width]);
                match values.get(term.position) {
                    None => add_row(sums, row, |term| term),
                    Some(&value) => add_row(sums, row, |term| value * term),
                }
            }
        ));
    }
}

#[inline(always)]
fn add_row<T: Sum>(sums: &mut [T], row: &[T], scaled: impl Fn(T) -> T) {
    let ((sum_blocks, last_sums), (row_blocks, last_terms)) = (sums.as_chunks_mut::<8>(), row.as_chunks::<8>());
    for (sums, &terms) in sum_blocks.iter_mut().zip(row_blocks) {
        let mut block = *sums;
        (0..8).for_each(|at| block[at] = block[at] + scaled(terms[at]));
        *sums = block;
    }
    last_sums.iter_mut().zip(last_terms).take(7).for_each(|(sum, &term)| *sum = *sum + scaled(term));
}

impl<T: Sum + Send + Sync> Kernel for Gradient<T> {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let SparseMatmulGradInputs { gradient, sparse, sum } = self.op.inputs(inputs);
        let (matrix, width) = (lists_and_values::<T>(&self.pattern, sparse), self.gradient.width);
        let work = 3.0 * MULTIPLY_COST * ((self.pattern.entries + self.op.features) * width) as f64;
        // Each task reads all the ids, so there is only one for each thread.
        let share = self.op.features.div_ceil(tasks_to_fill_threads(work));
        for_each_slice(outputs.take::<T>(0), share * width, work, &|task, result| {
            let features = task * share..task * share + result.len() / width;
            match sum.map(Input::unless_overwritten::<T>) {
                None => result.fill(T::zeroed()),
                Some(Some(sum)) => result.copy_from_slice(&sum[features.start * width..features.end * width]),
                Some(None) => {}
            }
            self.add_entries(matrix, gradient.get(), features, result);
        });
        Ok(())
    }
}
