//! Sums over ranks: through NCCL if the ranks have it, and else through the host.
//!
//! Either way a start copies its terms out, and the sum travels while later kernels run. A wait blocks the calling
//! thread until all ranks have started, so it must not hold the device's queue: another rank may be on the same device.

use std::sync::Arc;

use sintered_ir::backend::{InputLocation, Kernel, Memory};
use sintered_ir::ensure;
use sintered_ir::op::{Collective, Phase};
use smallvec::SmallVec;

use crate::driver::{Address, Result, check, failure, sys};
use crate::gpu::Gpu;
use crate::memory::Buffer;
use crate::nccl::{Nccl, UnderWay};

const FITS: &str = "an exchange's buffer holds its parts";

fn nccl(gpu: &Gpu, op: &Collective) -> Result<Option<Arc<Nccl>>> {
    let Some(carrier) = op.exchange.carrier() else { return Ok(None) };
    let nccl = carrier.downcast::<Nccl>().ok().filter(|nccl| nccl.gpu.number == gpu.number);
    nccl.map(Some).ok_or_else(|| failure("the model has moved to another GPU; make its `DataParallel` after that"))
}

/// Each part that has any bytes: its address, its offset in the bucket, and its length.
fn spans<'a>(op: &'a Collective, parts: &'a [Address]) -> impl Iterator<Item = (Address, usize, usize)> + 'a {
    let span = |end: &mut usize, (part, &address): (&sintered_ir::Spec, &Address)| {
        *end += part.bytes();
        Some((address, *end - part.bytes(), part.bytes()))
    };
    op.parts.iter().zip(parts).scan(0, span).filter(|&(_, _, len)| len > 0)
}

/// Starts the sum of what the work so far leaves in the parts.
///
/// # Safety
/// Each of the op's parts must lie at its address, and the context must be bound.
pub unsafe fn start(gpu: &'static Gpu, op: &Collective, parts: &[Address]) -> Result {
    let Some(nccl) = nccl(gpu, op)? else {
        return op.exchange.start(&mut |terms| {
            let copied = spans(op, parts).try_for_each(|(from, offset, len)| {
                let to = terms.get_mut(offset..offset + len).expect(FITS).as_mut_ptr().cast();
                // SAFETY: both ends hold that many bytes, and the stream is waited for while `terms` is still borrowed.
                check(unsafe { sys::cuMemcpyDtoHAsync_v2(to, from, len, gpu.stream.0) })
            });
            gpu.stream.synchronize().and(copied)
        });
    };
    let (terms, dtype) = (Buffer::new(gpu, op.parts.iter().map(|part| part.bytes()).sum())?, op.parts[0].dtype);
    for (from, offset, len) in spans(op, parts) {
        // SAFETY: the caller's promise, and the window is checked.
        unsafe { gpu.stream.copy(from, terms.window(offset, len)?, len)? };
    }
    let filled = gpu.stream.mark()?;
    op.exchange.start_carried(Box::new(move || Ok(Box::new(nccl.send(terms, dtype, &filled)?))));
    Ok(())
}

/// Waits until the sums are sure to come, and queues their copies into the parts.
///
/// # Safety
/// Each address must have room for its part, which nothing else uses meanwhile, and the context must be bound.
pub unsafe fn wait(gpu: &Gpu, op: &Collective, parts: &[Address]) -> Result {
    if nccl(gpu, op)?.is_none() {
        return op.exchange.wait(&mut |sums| {
            spans(op, parts).try_for_each(|(to, offset, len)| {
                // SAFETY: the caller's promise.
                unsafe { gpu.upload(sums.get(offset..offset + len).expect(FITS), to, gpu.stream) }
            })
        });
    }
    let under_way = op.exchange.wait_carried()?.downcast::<UnderWay>().expect("`start` sent this");
    let sums = under_way.arrive()?;
    // SAFETY: the caller's promise, and the window is checked.
    spans(op, parts).try_for_each(|(to, offset, len)| unsafe { gpu.stream.copy(sums.window(offset, len)?, to, len) })
}

/// One end of a sum, outside a plan.
pub struct Alone(pub &'static Gpu, pub Collective);

impl Kernel for Alone {
    fn launch(&self, inputs: &[InputLocation<'_>], outputs: &mut [&mut dyn Memory]) -> Result {
        let Self(gpu, op) = self;
        let mut parts = SmallVec::<[Address; 16]>::new();
        for (index, part) in op.parts.iter().enumerate() {
            let place = match (op.phase, inputs.get(index), outputs.get(index)) {
                (Phase::Start, Some(&InputLocation::Memory(memory, offset)), _) => Some((memory, offset)),
                (Phase::Wait, _, Some(memory)) => Some((&**memory, 0)),
                _ => None,
            };
            ensure!(place.is_some(), "a sum over ranks lacks its part {index}");
            parts.extend(
                place.map(|(memory, offset)| Buffer::of(memory, gpu)?.window(offset, part.bytes())).transpose()?,
            );
        }
        gpu.context.bind()?;
        // SAFETY: each window has been checked, and stays borrowed until this returns.
        unsafe { if op.phase == Phase::Start { start(gpu, op, &parts) } else { wait(gpu, op, &parts) } }
    }
}
