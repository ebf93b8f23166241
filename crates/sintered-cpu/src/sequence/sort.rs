//! Sorts rows. Each element becomes one unsigned key, with its rank in the high half and its index in the low half, so
//! that an unstable sort of integers gives a stable sort of the elements.

use bytemuck::Pod;
use sintered_ir::op::ArgSort;
use sintered_ir::{DType, Fault, Spec};

use crate::kernel::{Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept};
use crate::pool::for_each_chunk_pair;
use crate::scratch::Workspace;

/// Elements that one chunk sorts.
const CHUNK: usize = 1 << 12;

type SortFn = fn(&SortKernel, Inputs<'_>, Outputs<'_, '_>) -> Result<(), Fault>;

struct SortKernel {
    rows: usize,
    len: usize,
    op: ArgSort,
    run: SortFn,
}

pub(crate) fn select<'a>(op: &'a ArgSort, x: &Spec) -> Selection<'a> {
    let (rows, len) = (x.shape()[0], x.shape()[1]);
    let run: SortFn = match x.dtype {
        DType::F32 if u32::try_from(len).is_ok() => {
            |kernel, inputs, outputs| kernel.sort::<f32, u64>(inputs, outputs, single_rank)
        }
        DType::F32 => |kernel, inputs, outputs| kernel.sort::<f32, u128>(inputs, outputs, single_rank),
        DType::F64 => |kernel, inputs, outputs| kernel.sort::<f64, u128>(inputs, outputs, double_rank),
        DType::I64 => {
            |kernel, inputs, outputs| kernel.sort::<i64, u128>(inputs, outputs, |x| (x ^ i64::MIN).cast_unsigned())
        }
        _ => return Err(OTHER_DTYPE),
    };
    accept(move || Box::new(SortKernel { rows, len, op: op.clone(), run }))
}

/// A number that orders floats as sorting does. Adding 0 makes -0 equal to it.
fn double_rank(x: f64) -> u64 {
    let bits = (x + 0.0).to_bits().cast_signed();
    if x.is_nan() { u64::MAX } else { (bits ^ (bits >> 63 | i64::MIN)).cast_unsigned() }
}

/// As [`double_rank`], in the top 32 bits.
fn single_rank(x: f32) -> u64 {
    let bits = (x + 0.0).to_bits().cast_signed();
    if x.is_nan() { u64::MAX } else { u64::from((bits ^ (bits >> 31 | i32::MIN)).cast_unsigned()) << 32 }
}

trait SortKey: Pod + Ord + Send {
    /// Keeps as many of the top bits of `rank` as fill half the key.
    fn new(rank: u64, index: usize) -> Self;
    fn index(self) -> i64;
}

impl SortKey for u64 {
    fn new(rank: u64, index: usize) -> Self {
        rank >> 32 << 32 | index as Self
    }

    fn index(self) -> i64 {
        (self as u32).into()
    }
}

impl SortKey for u128 {
    fn new(rank: u64, index: usize) -> Self {
        Self::from(rank) << 64 | index as Self
    }

    fn index(self) -> i64 {
        self as i64
    }
}

impl SortKernel {
    fn sort<T: Pod + Sync, K: SortKey>(
        &self,
        inputs: Inputs<'_>,
        mut outputs: Outputs<'_, '_>,
        rank: impl Fn(T) -> u64 + Sync,
    ) -> Result<(), Fault> {
        let (x, len, keep) = (inputs.get::<T>(0), self.len, self.op.keep);
        let (rows, flip) = (CHUNK.div_ceil(len), if self.op.descending { u64::MAX } else { 0 });
        let mut keys = Workspace::new::<K>(self.rows.div_ceil(rows) * len)?;
        for_each_chunk_pair((outputs.take::<i64>(0), rows * keep), (keys.slice::<K>(), len), |chunk, out, keys| {
            for (out, row) in out.chunks_mut(keep).zip(x[chunk * rows * len..].chunks(len)) {
                for (index, (key, &x)) in keys.iter_mut().zip(row).enumerate() {
                    *key = K::new(rank(x) ^ flip, index);
                }
                if keep < len {
                    keys.select_nth_unstable(keep);
                }
                keys[..keep].sort_unstable();
                out.iter_mut().zip(&*keys).for_each(|(out, key)| *out = key.index());
            }
        });
        Ok(())
    }
}

impl Kernel for SortKernel {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        (self.run)(self, inputs, outputs)
    }
}
