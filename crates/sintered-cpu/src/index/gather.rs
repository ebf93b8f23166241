//! Reads elements by index.

use sintered_ir::op::{Gather, GatherInputs};
use sintered_ir::{Fault, Spec};

use super::bounds::IndexBounds;
use super::combiner::{Arrays, Combiner, IndexedLoop, Offsets};
use super::transfer::Transfer;
use crate::kernel::{Inputs, Kernel, Outputs};
use crate::simd::Isa;

struct GatherKernel {
    bounds: IndexBounds,
    transfer: Transfer,
    copy: Combiner,
    /// Whether `x` is one element, broadcast. Such a gather only checks its indices.
    is_uniform: bool,
}

pub(crate) fn prepare(isa: Isa, op: &Gather, inputs: &[Spec], out: &Spec) -> Box<dyn Kernel> {
    let GatherInputs { x, index } = GatherInputs::of(inputs);
    let loops = out.order().into_iter().map(|axis| IndexedLoop {
        size: out.shape()[axis],
        steps: Offsets { to: out.strides()[axis], from: if axis == op.axis { 0 } else { x.strides()[axis] } },
        index_step: index.strides()[axis],
    });
    Box::new(GatherKernel {
        bounds: IndexBounds::new(isa, index, x.shape()[op.axis]),
        transfer: Transfer::new(loops, Offsets { to: 0, from: x.strides()[op.axis] }, x.dtype.size()),
        copy: Combiner::copy(isa, x.dtype),
        is_uniform: x.is_uniform(),
    })
}

impl Kernel for GatherKernel {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let GatherInputs { x, index } = GatherInputs::of(inputs);
        let (x, out) = (x.get::<u8>(), outputs.take::<u8>(0));
        self.bounds.check(index.get())?;
        if self.is_uniform && x.iter().all(|&byte| byte == x[0]) {
            out.fill(x[0]);
            return Ok(());
        }
        // SAFETY: each argument spans its spec, from which the loops were made, and the indices are in range.
        unsafe { self.transfer.run(&self.copy, Arrays { to: out.as_mut_ptr(), from: x.as_ptr() }, index.get()) };
        Ok(())
    }
}
