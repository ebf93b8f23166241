//! Running sums. Those of `f32` are kept in `f64`, and each is rounded as it is stored.

use bytemuck::Pod;
use sintered_ir::op::Scan;
use sintered_ir::{DType, Fault, Spec};

use crate::kernel::{Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept};
use crate::pool::for_each_chunk;

/// Elements that one chunk sums.
const CHUNK: usize = 1 << 14;
/// Sums that advance together, so that those along an outer axis read whole cache lines.
const SIDE_BY_SIDE: usize = 256;

type ScanFn = fn(&ScanKernel, Inputs<'_>, Outputs<'_, '_>);

struct ScanKernel {
    len: usize,
    /// The stride of the axis.
    inner: usize,
    reverse: bool,
    run: ScanFn,
}

pub(crate) fn select<'a>(op: &'a Scan, x: &'a Spec) -> Selection<'a> {
    let run: ScanFn = match x.dtype {
        DType::F32 => |kernel, inputs, outputs| {
            kernel.scan(inputs, outputs, |sum: f64, x: f32| sum + f64::from(x), |sum| sum as f32)
        },
        DType::F64 => |kernel, inputs, outputs| kernel.scan(inputs, outputs, |sum: f64, x: f64| sum + x, |sum| sum),
        DType::I64 => |kernel, inputs, outputs| kernel.scan(inputs, outputs, i64::wrapping_add, |sum| sum),
        _ => return Err(OTHER_DTYPE),
    };
    let inner = x.shape()[op.axis + 1..].iter().product();
    accept(move || Box::new(ScanKernel { len: x.shape()[op.axis], inner, reverse: op.reverse, run }))
}

impl ScanKernel {
    fn scan<T: Pod + Send + Sync, W: Pod>(
        &self,
        inputs: Inputs<'_>,
        mut outputs: Outputs<'_, '_>,
        add: impl Fn(W, T) -> W + Sync,
        narrow: impl Fn(W) -> T + Sync,
    ) {
        let (x, block) = (inputs.get::<T>(0), self.len * self.inner);
        let per_chunk = CHUNK.next_multiple_of(block);
        let positions = || (0..self.len).map(|step| if self.reverse { self.len - 1 - step } else { step });
        for_each_chunk(outputs.take::<T>(0), per_chunk, |chunk, out| {
            for (out, x) in out.chunks_mut(block).zip(x[chunk * per_chunk..].chunks(block)) {
                if self.inner == 1 {
                    let mut sum = W::zeroed();
                    for position in positions() {
                        sum = add(sum, x[position]);
                        out[position] = narrow(sum);
                    }
                    continue;
                }
                for first in (0..self.inner).step_by(SIDE_BY_SIDE) {
                    let sums = &mut [W::zeroed(); SIDE_BY_SIDE][..SIDE_BY_SIDE.min(self.inner - first)];
                    for start in positions().map(|position| position * self.inner + first) {
                        for ((sum, out), &x) in sums.iter_mut().zip(&mut out[start..]).zip(&x[start..]) {
                            *sum = add(*sum, x);
                            *out = narrow(*sum);
                        }
                    }
                }
            }
        });
    }
}

impl Kernel for ScanKernel {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        (self.run)(self, inputs, outputs);
        Ok(())
    }
}
