//! Running sums. Those of `f32` are kept in `f64`, and each is rounded as it is stored.

use bytemuck::Pod;
use sintered_ir::op::Scan;
use sintered_ir::{DType, Fault, Spec};

use crate::kernel::{Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept};
use crate::pool::for_each_chunk;

/// Elements that one chunk sums.
const CHUNK: usize = 1 << 14;
/// Sums that advance together, so that those along an outer axis read whole cache lines.
const ABREAST: usize = 256;

type Run = fn(&Scanning, Inputs<'_>, Outputs<'_, '_>);

struct Scanning {
    len: usize,
    /// The stride of the axis.
    inner: usize,
    reverse: bool,
    run: Run,
}

pub(crate) fn select<'a>(op: &'a Scan, x: &'a Spec) -> Selection<'a> {
    let run: Run = match x.dtype {
        DType::F32 => |k, i, o| k.scan(i, o, |sum: f64, x: f32| sum + f64::from(x), |sum| sum as f32),
        DType::F64 => |k, i, o| k.scan(i, o, |sum: f64, x: f64| sum + x, |sum| sum),
        DType::I64 => |k, i, o| k.scan(i, o, i64::wrapping_add, |sum| sum),
        _ => return Err(OTHER_DTYPE),
    };
    let inner = x.shape()[op.axis + 1..].iter().product();
    accept(move || Box::new(Scanning { len: x.shape()[op.axis], inner, reverse: op.reverse, run }))
}

impl Scanning {
    fn scan<T: Pod + Send + Sync, W: Pod>(
        &self,
        inputs: Inputs<'_>,
        mut outputs: Outputs<'_, '_>,
        add: impl Fn(W, T) -> W + Sync,
        narrow: impl Fn(W) -> T + Sync,
    ) {
        let (x, block) = (inputs.get::<T>(0), self.len * self.inner);
        let per_chunk = CHUNK.next_multiple_of(block);
        let places = || (0..self.len).map(|step| if self.reverse { self.len - 1 - step } else { step });
        for_each_chunk(outputs.take::<T>(0), per_chunk, |chunk, out| {
            for (out, x) in out.chunks_mut(block).zip(x[chunk * per_chunk..].chunks(block)) {
                if self.inner == 1 {
                    let mut sum = W::zeroed();
                    for place in places() {
                        sum = add(sum, x[place]);
                        out[place] = narrow(sum);
                    }
                    continue;
                }
                for first in (0..self.inner).step_by(ABREAST) {
                    let sums = &mut [W::zeroed(); ABREAST][..ABREAST.min(self.inner - first)];
                    for start in places().map(|place| place * self.inner + first) {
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

impl Kernel for Scanning {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        (self.run)(self, inputs, outputs);
        Ok(())
    }
}
