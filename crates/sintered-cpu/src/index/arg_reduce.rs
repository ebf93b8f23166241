//! Finds the first largest or smallest element along an axis.

use bytemuck::Pod;
use half::{bf16, f16};
use sintered_ir::op::ArgReduce;
use sintered_ir::{DType, Fault, Spec};

use super::{CHUNK, Walk};
use crate::kernel::{Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept};
use crate::pool::for_each_chunk;
use crate::simd::{Isa, MAX_LANES, Register, Simd, Vector};

/// Searches that advance together, so that those across an outer axis read whole cache lines.
const ABREAST: usize = 64;
/// Contiguous `f32` rows of this length or more are searched with vectors.
const LONG_ROW: usize = 2 * MAX_LANES;

type Search = fn(&Searching, Inputs<'_>, usize, &mut [i64]);

struct Searching {
    isa: Isa,
    /// Over the result: the first element of each search.
    walk: Walk<1>,
    len: usize,
    stride: usize,
    largest: bool,
    /// Fills one line of the result, from the offset of its first search.
    search: Search,
}

pub(crate) fn select<'a>(isa: Isa, op: &'a ArgReduce, x: &'a Spec) -> Selection<'a> {
    let (len, stride) = (x.shape()[op.axis], x.strides()[op.axis]);
    let search: Search = match x.dtype {
        DType::F32 if stride == 1 && len >= LONG_ROW => Searching::long_rows,
        DType::F32 => Searching::abreast::<f32>,
        DType::F64 => Searching::abreast::<f64>,
        DType::BF16 => Searching::abreast::<bf16>,
        DType::F16 => Searching::abreast::<f16>,
        DType::I64 => Searching::abreast::<i64>,
        DType::I32 => Searching::abreast::<i32>,
        DType::U8 | DType::Bool => Searching::abreast::<u8>,
        _ => return Err(OTHER_DTYPE),
    };
    accept(move || {
        let others = (0..x.rank()).filter(|&axis| axis != op.axis);
        let walk = Walk::new(others.map(|axis| (x.shape()[axis], [x.strides()[axis]])));
        Box::new(Searching { isa, walk, len, stride, largest: op.largest, search })
    })
}

impl Searching {
    fn abreast<T: Pod + PartialOrd>(&self, inputs: Inputs<'_>, first: usize, line: &mut [i64]) {
        let (x, [step]) = (inputs.get::<T>(0), self.walk.steps());
        let is_nan = |value: T| value.partial_cmp(&value).is_none();
        for (group, winners) in line.chunks_mut(ABREAST).enumerate() {
            let x = &x[first + group * ABREAST * step..];
            let mut best = [x[0]; ABREAST];
            super::copy_line(&mut best[..winners.len()], x, step);
            winners.fill(0);
            for place in 1..self.len {
                for (at, (winner, best)) in winners.iter_mut().zip(&mut best).enumerate() {
                    let value = x[place * self.stride + at * step];
                    let holds = if self.largest { value <= *best } else { value >= *best } | is_nan(*best);
                    (*winner, *best) = std::hint::select_unpredictable(holds, (*winner, *best), (place as i64, value));
                }
            }
        }
    }

    fn long_rows(&self, inputs: Inputs<'_>, first: usize, line: &mut [i64]) {
        let (x, [step]) = (inputs.get::<f32>(0), self.walk.steps());
        let sign = if self.largest { 1.0 } else { -1.0 };
        for (at, winner) in line.iter_mut().enumerate() {
            let row = &x[first + at * step..][..self.len];
            *winner = with_simd!(self.isa, |s| s.enter(
                #[inline(always)]
                || first_largest(s, row, sign)
            )) as i64;
        }
    }
}

/// The place of the first NaN, or else of the first largest `sign · x`, in a row of at least one vector.
#[inline(always)]
fn first_largest<S: Simd>(s: S, row: &[f32], sign: f32) -> usize {
    // The last vector overlaps the one before it, which does neither pass any harm.
    let (last, signs) = (row.len() - S::LANES, s.splat(sign));
    let mut best = s.load(&row[last..]) * signs;
    let mut nans = best.ne(best);
    for vector in row.chunks_exact(S::LANES) {
        let v = s.load(vector) * signs;
        (best, nans) = (v.max(best), nans.or(v.ne(v)));
    }
    let wanted = if nans.any() { f32::NAN } else { sign * s.largest(best) };
    let mut start = last;
    for (at, vector) in row.chunks_exact(S::LANES).enumerate() {
        let v = s.load(vector);
        if v.eq(s.splat(wanted)).or(v.ne(v)).any() {
            start = at * S::LANES;
            break;
        }
    }
    start + row[start..].iter().take_while(|&&x| x != wanted && !x.is_nan()).count()
}

impl Kernel for Searching {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let per_chunk = CHUNK.div_ceil(self.len).next_multiple_of(if self.stride == 1 { 1 } else { ABREAST });
        for_each_chunk(outputs.take::<i64>(0), per_chunk, |chunk, out| {
            self.walk.fill(chunk * per_chunk, out, |[first], line| (self.search)(self, inputs, first, line));
        });
        Ok(())
    }
}
