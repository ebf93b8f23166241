//! Copies of whole tensors: from the host, to the host, and between devices.

use crate::driver::{Result, check, sys};
use crate::gpu::Gpu;
use crate::memory::Buffer;
use crate::pinned::MAX_INLINE_BYTES;

/// A new buffer that holds `bytes` for all later kernels.
///
/// A large upload goes on the copy stream, so it overlaps the kernels that are already queued.
pub fn from_host(gpu: &Gpu, bytes: &[u8]) -> Result<Buffer> {
    gpu.context.bind()?;
    if bytes.len() <= MAX_INLINE_BYTES {
        let buffer = gpu.allocator.allocate(bytes.len())?;
        // SAFETY: the buffer has that length.
        unsafe { gpu.upload(bytes, buffer.address())? };
        return Ok(buffer);
    }
    let buffer = gpu.allocator.allocate_for_upload(bytes.len())?;
    // SAFETY: the buffer has that length.
    let sent = unsafe { gpu.pinned.upload(bytes, buffer.address(), gpu.copy_stream) };
    // Even after a failure, the buffer must not be reused before the chunks that were queued have arrived.
    gpu.stream.wait(&gpu.copy_stream.record_event()?)?;
    sent.map(|()| buffer)
}

/// Fills `to` once all work so far has run. Fails if a call that made `from` failed, or an earlier one on this thread.
pub fn to_host(gpu: &Gpu, from: &Buffer, offset: usize, to: &mut [u8]) -> Result {
    let address = from.checked_address(offset, to.len())?;
    // SAFETY: the buffer holds that many bytes, and the stream is waited for while `to` is still borrowed.
    let mut queue = gpu.synchronize_after(|| unsafe { gpu.stream.download(address, to) })?;
    queue.errors.check_earlier_calls(from.depends_on)
}

/// A new buffer on `target` with `bytes` bytes from `offset` into a buffer of `source`.
pub fn between(source: &Gpu, target: &Gpu, from: &Buffer, offset: usize, bytes: usize) -> Result<Buffer> {
    let address = from.checked_address(offset, bytes)?;
    let buffer = target.allocator.allocate(bytes)?;
    // Only its own device knows whether a call failed, so that must be settled before the contents leave it.
    if source.lock_queue()?.errors.may_have_failed(from.depends_on) {
        source.synchronize()?.errors.check_earlier_calls(from.depends_on)?;
    }
    if bytes == 0 {
        return Ok(buffer);
    }
    let written = source.stream.record_event()?;
    target.context.bind()?;
    target.stream.wait(&written)?;
    let (into, out_of) = (target.context.raw, source.context.raw);
    // SAFETY: both ends hold that many bytes, and the source's stream waits for the copy before it reuses them.
    check(unsafe { sys::cuMemcpyPeerAsync(buffer.address(), into, address, out_of, bytes, target.stream.0) })?;
    let read = target.stream.record_event()?;
    source.context.bind()?;
    source.stream.wait(&read)?;
    Ok(buffer)
}
