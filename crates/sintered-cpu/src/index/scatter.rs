//! Writes elements by index, or combines them with those that are there.
//!
//! Each place of the result belongs to one thread, which applies the values that land there in their logical order. So
//! there are no atomics, and the result does not depend on the threads.

use sintered_ir::op::{Scatter, ScatterInputs};
use sintered_ir::{Fault, Spec};
use smallvec::SmallVec;

use super::combiner::{Arrays, BATCH, IndexedLoop, Offsets};
use super::destination::Destination;
use super::row_cost;
use super::slabs::{Entry, EntryIds, Ids, Slabs};
use super::transfer::Transfer;
use crate::kernel::{Inputs, Kernel, Outputs, Selection, accept};
use crate::simd::Isa;

struct ScatterKernel {
    destination: Destination,
    sharing: Sharing,
}

/// How the threads share the result.
enum Sharing {
    /// Along an axis that is not indexed.
    Axis(Box<Transfer>),
    /// Along the indexed axis, where the values are one list of rows.
    Rows { slabs: Slabs, list: IndexedLoop, len: usize, stride: usize },
}

pub(crate) fn select<'a>(isa: Isa, op: &'a Scatter, inputs: &'a [Spec], out: &'a Spec) -> Selection<'a> {
    let inputs @ ScatterInputs { x, index, .. } = ScatterInputs::of(inputs);
    Destination::check(isa, op.combine, x)?;
    accept(move || {
        let destination = Destination::new(isa, op.combine, op.axis, x, index);
        Box::new(ScatterKernel { destination, sharing: Sharing::new(op.axis, inputs, out) })
    })
}

impl Sharing {
    fn new(indexed: usize, ScatterInputs { index, values, .. }: ScatterInputs<&Spec>, out: &Spec) -> Self {
        let loops = out.order().into_iter().map(|axis| IndexedLoop {
            size: index.shape()[axis],
            steps: Offsets { to: if axis == indexed { 0 } else { out.strides()[axis] }, from: values.strides()[axis] },
            index_step: index.strides()[axis],
        });
        let stride = out.strides()[indexed];
        let transfer = Transfer::new(loops, Offsets { to: stride, from: 0 }, out.dtype.size());
        if let Some((list, len)) = transfer.as_row_list()
            && list.steps.to == 0
            && list.size.max(out.shape()[indexed]) <= Slabs::LIMIT
        {
            let slabs = Slabs::new(list.size, out.shape()[indexed], row_cost(len * out.dtype.size()), None);
            if slabs.are_several() {
                return Self::Rows { slabs, list, len, stride };
            }
        }
        Self::Axis(Box::new(transfer))
    }
}

impl Kernel for ScatterKernel {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let ScatterInputs { x, index, values } = ScatterInputs::of(inputs);
        let (index, values) = (index.get::<i64>(), values.get::<u8>());
        self.destination.run(x, index, outputs.take(0), &|combiner, totals| {
            let arrays = &Arrays { to: totals, from: values.as_ptr() };
            match &self.sharing {
                // SAFETY: each argument spans its spec, from which the loops were made, and the indices are in range.
                Sharing::Axis(transfer) => unsafe { transfer.run(combiner, *arrays, index) },
                &Sharing::Rows { ref slabs, list, len, stride } => {
                    let targets = Ids { elements: index, step: list.index_step };
                    let row = |entry: &Entry| Offsets {
                        to: entry.target as usize * stride,
                        from: entry.position as usize * list.steps.from,
                    };
                    slabs.for_each_batch(EntryIds { targets, sources: targets }, BATCH, &|entries| {
                        let mut rows = SmallVec::<[Offsets; BATCH]>::new();
                        rows.extend(entries.iter().map(row));
                        // SAFETY: as above, and each row of the result belongs to one thread.
                        unsafe { combiner.rows(*arrays, &rows, len) };
                    })?;
                }
            }
            Ok(())
        })
    }
}
