//! Binary search in sorted rows. Several searches advance together and without branches, so their loads overlap.

use std::hint::select_unpredictable;
use std::marker::PhantomData;

use bytemuck::Pod;
use sintered_ir::op::{SearchSorted, SearchSortedInputs};
use sintered_ir::{DType, Fault, Spec};

use crate::kernel::{Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept};
use crate::partition::for_each_slice;

/// What one probe costs, in multiply-adds.
const PROBE_COST: f64 = 60.0;
const SIDE_BY_SIDE: usize = 8;
/// In a row of up to this many entries, each is compared.
const SHORT_ROW: usize = 4;

struct SearchKernel<T> {
    /// The lengths of a sorted row and of a row of values.
    len: usize,
    searches: usize,
    right: bool,
    element: PhantomData<T>,
}

pub(crate) fn select<'a>(op: &'a SearchSorted, inputs: &'a [Spec]) -> Selection<'a> {
    fn of<'a, T: Pod + PartialOrd + Send + Sync>(len: usize, searches: usize, right: bool) -> Selection<'a> {
        accept(move || Box::new(SearchKernel::<T> { len, searches, right, element: PhantomData }))
    }
    let SearchSortedInputs { sorted, values } = SearchSortedInputs::of(inputs);
    let select = match sorted.dtype {
        DType::F32 => of::<f32>,
        DType::F64 => of::<f64>,
        DType::I64 => of::<i64>,
        DType::I32 => of::<i32>,
        DType::U8 | DType::Bool => of::<u8>,
        _ => return Err(OTHER_DTYPE),
    };
    select(sorted.shape()[1], values.shape()[1], op.right)
}

/// Counts the entries that come before each value. NaN is larger than any number, and a NaN value comes after all.
#[inline(always)]
fn search<T: Copy + PartialOrd>(sorted: &[T], values: &[T], out: &mut [i64], is_before: impl Fn(T, T) -> bool) {
    if sorted.len() <= SHORT_ROW {
        for (out, &value) in out.iter_mut().zip(values) {
            let is_nan = value.partial_cmp(&value).is_none();
            *out = sorted.iter().take(SHORT_ROW).map(|&entry| i64::from(is_nan | is_before(entry, value))).sum();
        }
        return;
    }
    for (values, out) in values.chunks(SIDE_BY_SIDE).zip(out.chunks_mut(SIDE_BY_SIDE)) {
        let values: [T; SIDE_BY_SIDE] = std::array::from_fn(|lane| values[lane.min(values.len() - 1)]);
        // Each answer is from its `start` to `start + left`.
        let (mut starts, mut left) = ([0; SIDE_BY_SIDE], sorted.len());
        while left > 1 {
            let half = left / 2;
            for (start, value) in starts.iter_mut().zip(values) {
                // SAFETY: `start + left` never exceeds the length.
                let entry = unsafe { *sorted.get_unchecked(*start + half) };
                *start = select_unpredictable(is_before(entry, value), *start + half, *start);
            }
            left -= half;
        }
        for ((out, start), value) in out.iter_mut().zip(starts).zip(values) {
            let is_nan = value.partial_cmp(&value).is_none();
            *out = if is_nan { sorted.len() } else { start + usize::from(is_before(sorted[start], value)) } as i64;
        }
    }
}

impl<T: Pod + PartialOrd + Send + Sync> Kernel for SearchKernel<T> {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let SearchSortedInputs { sorted, values } = SearchSortedInputs::of(inputs);
        let (sorted, values, out) = (sorted.get::<T>(), values.get::<T>(), outputs.take::<i64>(0));
        let work = PROBE_COST * out.len() as f64 * (self.len as f64 + 2.0).log2();
        for_each_slice(out, 1, work, &|mut first, mut out| {
            let (mut row, mut column) = (first / self.searches, first % self.searches);
            while !out.is_empty() {
                let (line, rest) = out.split_at_mut(out.len().min(self.searches - column));
                let (sorted, values) = (&sorted[row * self.len..][..self.len], &values[first..][..line.len()]);
                if self.right {
                    search(sorted, values, line, |entry, value| entry <= value);
                } else {
                    search(sorted, values, line, |entry, value| entry < value);
                }
                (first, out, row, column) = (first + line.len(), rest, row + 1, 0);
            }
        });
        Ok(())
    }
}
