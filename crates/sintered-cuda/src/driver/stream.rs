//! Streams, events and CUDA graphs. The context that one belongs to must be bound when it is used.

use std::ptr;

use super::sys::{self, CUresult};
use super::{Address, Result, check, output};

/// A queue of work that does not wait for the default stream. It is kept until the process ends.
#[derive(Clone, Copy, PartialEq)]
pub struct Stream(pub sys::CUstream);

/// A point in a stream.
pub struct Event(sys::CUevent);

/// A captured sequence of launches, which one call replays. The addresses of its arguments are fixed, and it keeps no
/// memory alive.
pub struct CudaGraph(sys::CUgraphExec);

// SAFETY: streams may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}
// SAFETY: events may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}
// SAFETY: a graph may be used from any thread, one at a time, and it is not `Sync`.
unsafe impl Send for CudaGraph {}

impl Stream {
    pub fn new() -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes the handle.
        unsafe { output(|stream| sys::cuStreamCreate(stream, flags)).map(Self) }
    }

    pub fn synchronize(self) -> Result {
        // SAFETY: the stream is never destroyed.
        check(unsafe { sys::cuStreamSynchronize(self.0) })
    }

    /// Holds later work back until `event`, which may be another device's.
    pub fn wait(self, event: &Event) -> Result {
        // SAFETY: both handles are alive.
        check(unsafe { sys::cuStreamWaitEvent(self.0, event.0, 0) })
    }

    /// An event that follows all work so far.
    pub fn record_event(self) -> Result<Event> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the call writes the handle.
        let event = Event(unsafe { output(|event| sys::cuEventCreate(event, flags))? });
        event.record(self).map(|()| event)
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    /// `to` must have room. Pinned bytes must stay as they are until the copy has run; others are read at once.
    pub unsafe fn upload(self, from: &[u8], to: Address) -> Result {
        if from.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        check(unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.0) })
    }

    /// Queues a copy to the host.
    ///
    /// # Safety
    /// `from` must hold as many bytes as `to`, and the stream must be waited for while `to` is still borrowed.
    pub unsafe fn download(self, from: Address, to: &mut [u8]) -> Result {
        if to.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        check(unsafe { sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.0) })
    }

    /// Queues a copy within the device.
    ///
    /// # Safety
    /// Both ends must hold `bytes` bytes, and not overlap.
    pub unsafe fn copy(self, from: Address, to: Address, bytes: usize) -> Result {
        // SAFETY: the caller's promise.
        if bytes == 0 { Ok(()) } else { check(unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.0) }) }
    }

    /// Records the work that `enqueue` gives to this stream, which no other thread may use meanwhile, without running
    /// it.
    pub fn capture(self, enqueue: impl FnOnce() -> Result) -> Result<CudaGraph> {
        let mut graph = ptr::null_mut();
        // SAFETY: the capture is ended whatever `enqueue` returns, and the graph is destroyed once it is instantiated.
        unsafe {
            // The stricter modes would forbid other threads, and cuBLAS, to allocate or load code meanwhile.
            check(sys::cuStreamBeginCapture_v2(self.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            let enqueued = enqueue();
            let ended = check(sys::cuStreamEndCapture(self.0, &mut graph));
            let instantiated =
                enqueued.and(ended).and_then(|()| output(|out| sys::cuGraphInstantiateWithFlags(out, graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            instantiated.map(CudaGraph)
        }
    }
}

impl Event {
    /// Moves it to the end of `stream`.
    pub fn record(&self, stream: Stream) -> Result {
        // SAFETY: both handles are alive.
        check(unsafe { sys::cuEventRecord(self.0, stream.0) })
    }

    pub fn has_completed(&self) -> bool {
        // SAFETY: the handle is alive.
        unsafe { sys::cuEventQuery(self.0) == CUresult::CUDA_SUCCESS }
    }

    pub fn synchronize(&self) -> Result {
        // SAFETY: the handle is alive.
        check(unsafe { sys::cuEventSynchronize(self.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the driver keeps a pending event for as long as it needs it.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

impl CudaGraph {
    /// # Safety
    /// Every address that was captured must still be that of the buffer that it stood for.
    pub unsafe fn launch(&self, stream: Stream) -> Result {
        // SAFETY: the caller's promise.
        check(unsafe { sys::cuGraphLaunch(self.0, stream.0) })
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: launches in flight run to their end.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}
