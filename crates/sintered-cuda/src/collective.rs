//! The two ends of an all-reduce, which sums gradients over ranks: through NCCL if the ranks have it, and otherwise
//! through the host.
//!
//! Either way [`start`] copies the terms out, and the sum travels while later kernels run. [`wait`] blocks the calling
//! thread until all ranks have started, so it must not hold the device's queue: another rank may be on the same device.

use std::sync::Arc;

use sintered_ir::Invalid;
use sintered_ir::backend::{InputLocation, Kernel, Memory};
use sintered_ir::op::{Collective, Phase};
use smallvec::SmallVec;

use crate::driver::{Address, Result, failure};
use crate::gpu::Gpu;
use crate::nccl::{Nccl, PendingAllReduce};

const FITS: &str = "an exchange's buffer holds its parts";

fn nccl(gpu: &Gpu, op: &Collective) -> Result<Option<Arc<Nccl>>> {
    let Some(carrier) = op.exchange.carrier() else { return Ok(None) };
    match carrier.downcast::<Nccl>() {
        Ok(nccl) if std::ptr::eq(nccl.gpu, gpu) => Ok(Some(nccl)),
        _ => Err(failure("the model has moved to another GPU; make its `DataParallel` after that")),
    }
}

/// One of the vectors that are summed together, which lie one after another in their bucket.
struct BucketPart {
    address: Address,
    /// Where it starts in the bucket.
    offset: usize,
    bytes: usize,
}

/// The op's parts that are not empty, given the address of each.
fn bucket_parts<'a>(op: &'a Collective, addresses: &'a [Address]) -> impl Iterator<Item = BucketPart> + 'a {
    let mut end = 0;
    let parts = op.parts.iter().zip(addresses).map(move |(spec, &address)| {
        let part = BucketPart { address, offset: end, bytes: spec.bytes() };
        end += part.bytes;
        part
    });
    parts.filter(|part| part.bytes > 0)
}

/// Starts the sum of what the work so far leaves in the parts.
///
/// # Safety
/// Each of the op's parts must lie at its address, and the context must be bound.
pub unsafe fn start(gpu: &Gpu, op: &Collective, addresses: &[Address]) -> Result {
    let Some(nccl) = nccl(gpu, op)? else {
        return op.exchange.start(&mut |terms| {
            let copied = bucket_parts(op, addresses).try_for_each(|BucketPart { address, offset, bytes }| {
                let to = terms.get_mut(offset..offset + bytes).expect(FITS);
                // SAFETY: the caller's promise, and the stream is waited for while `terms` is still borrowed.
                unsafe { gpu.stream.download(address, to) }
            });
            gpu.stream.synchronize().and(copied)
        });
    };
    let terms = gpu.allocator.allocate(op.parts.iter().map(|part| part.bytes()).sum())?;
    for BucketPart { address, offset, bytes } in bucket_parts(op, addresses) {
        // SAFETY: the caller's promise, and the other address is checked.
        unsafe { gpu.stream.copy(address, terms.checked_address(offset, bytes)?, bytes)? };
    }
    let (dtype, filled) = (op.parts[0].dtype, gpu.stream.record_event()?);
    op.exchange.start_carried(Box::new(move || Ok(Box::new(nccl.all_reduce(terms, dtype, &filled)?))));
    Ok(())
}

/// Waits until the sums are sure to come, and queues their copies into the parts.
///
/// # Safety
/// Each address must have room for its part, which nothing else uses meanwhile, and the context must be bound.
pub unsafe fn wait(gpu: &Gpu, op: &Collective, addresses: &[Address]) -> Result {
    if nccl(gpu, op)?.is_none() {
        return op.exchange.wait(&mut |sums| {
            bucket_parts(op, addresses).try_for_each(|BucketPart { address, offset, bytes }| {
                // SAFETY: the caller's promise.
                unsafe { gpu.upload(sums.get(offset..offset + bytes).expect(FITS), address) }
            })
        });
    }
    let pending = op.exchange.wait_carried()?.downcast::<PendingAllReduce>().expect("`start` made this");
    let sums = pending.order_before_kernels()?;
    for BucketPart { address, offset, bytes } in bucket_parts(op, addresses) {
        // SAFETY: the caller's promise, and the other address is checked.
        unsafe { gpu.stream.copy(sums.checked_address(offset, bytes)?, address, bytes)? };
    }
    Ok(())
}

/// One end of an all-reduce, outside a plan.
pub struct CollectiveKernel {
    pub gpu: &'static Gpu,
    pub op: Collective,
}

impl Kernel for CollectiveKernel {
    fn launch(&self, inputs: &[InputLocation<'_>], outputs: &mut [&mut dyn Memory]) -> Result {
        let Self { gpu, op } = self;
        let mut addresses = SmallVec::<[Address; 16]>::new();
        for (index, part) in op.parts.iter().enumerate() {
            let (memory, offset) = match (op.phase, inputs.get(index), outputs.get(index)) {
                (Phase::Start, Some(&InputLocation::Memory(memory, offset)), _) => (memory, offset),
                (Phase::Wait, _, Some(memory)) => (&**memory, 0),
                _ => return Err(Invalid(format!("a sum over ranks lacks its part {index}")).into()),
            };
            addresses.push(gpu.allocator.downcast(memory)?.checked_address(offset, part.bytes())?);
        }
        gpu.context.bind()?;
        // SAFETY: each address has been checked, and its memory stays borrowed until this returns.
        unsafe {
            match op.phase {
                Phase::Start => start(gpu, op, &addresses),
                Phase::Wait => wait(gpu, op, &addresses),
            }
        }
    }
}
