//! Captures a plan's commands as CUDA graphs, and remembers the addresses that they are valid for.

use super::lower::{LoweredPlan, LoweringOptions};
use crate::commands::Bindings;
use crate::driver::{Address, CudaGraph, Result, Stream};
use crate::gpu::{Gpu, Queue};
use crate::memory::Buffer;

/// One CUDA graph for each segment of a plan. A plan without all-reduces has one segment.
pub struct CapturedGraphs {
    /// `None` for a segment without commands.
    graphs: Vec<Option<CudaGraph>>,
    options: LoweringOptions,
    /// The address of each buffer at the capture.
    addresses: Vec<Address>,
    /// The batched launches read this at every replay, and a graph does not keep it alive.
    _batch_tables: Buffer,
}

impl CapturedGraphs {
    /// Records the launches on these addresses. No kernel runs.
    pub fn capture(gpu: &Gpu, queue: &mut Queue, lowered: &LoweredPlan, bindings: &Bindings<'_>) -> Result<Self> {
        let batch_tables = lowered.upload_batch_tables(gpu, bindings)?;
        let bindings = Bindings { batch_tables: batch_tables.address(), ..*bindings };
        let stream = gpu.capture_stream;
        let mut graphs = Vec::new();
        for segment in &lowered.segments {
            // SAFETY: the stream only records the launches.
            let launch = || unsafe { lowered.commands.launch(segment.commands.clone(), queue, stream, &bindings) };
            graphs.push(if segment.commands.is_empty() { None } else { Some(stream.capture(launch)?) });
        }
        let addresses = bindings.buffers.iter().map(|binding| binding.address).collect();
        Ok(Self { graphs, options: lowered.options, addresses, _batch_tables: batch_tables })
    }

    /// Whether a capture of these commands on these addresses would record the same graphs again.
    ///
    /// Comparing the buffers is enough. The scratch memory and the error flag lie at fixed distances from the arena,
    /// which is one of the buffers, and the device's counters never move.
    pub fn is_valid_for(&self, lowered: &LoweredPlan, bindings: &Bindings<'_>) -> bool {
        let addresses = bindings.buffers.iter().map(|binding| &binding.address);
        self.options == lowered.options && self.addresses.iter().eq(addresses)
    }

    /// Queues all the commands of the segment with this index.
    ///
    /// # Safety
    /// The graphs must be [valid](Self::is_valid_for) for the addresses of the current call.
    pub unsafe fn replay(&self, segment: usize, stream: Stream) -> Result {
        match &self.graphs[segment] {
            // SAFETY: the caller's promise.
            Some(graph) => unsafe { graph.launch(stream) },
            None => Ok(()),
        }
    }
}
