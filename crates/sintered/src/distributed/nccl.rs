//! Connects the ranks through NCCL if all of them can, so that gradients go from GPU to GPU and not through the host.

use sintered_ir::op::Carrier;

use super::Communicator;
use crate::{Device, Result};

const PURPOSE: &str = "look for NCCL";

/// NCCL's communicator, if every rank has NCCL and a GPU to itself.
#[cfg(feature = "cuda")]
pub(super) fn connect(communicator: &Communicator, device: Device) -> Result<Option<Carrier>> {
    use sintered_core::internal::InOp;
    use sintered_cuda::Nccl;

    // A rank without a GPU or without NCCL sends an empty identity.
    let identity = device.gpu().map_or(Ok(None), Nccl::identity).in_op("NCCL");
    let identity = identity.inspect_err(|error| communicator.abort_step(&error.to_string()))?;
    let identities: std::collections::HashSet<_> =
        communicator.all_gather(PURPOSE, identity.unwrap_or_default())?.into_iter().collect();
    let all_have_own_gpu = identities.len() == communicator.size && !identities.contains(&Vec::new());
    let Some(gpu) = device.gpu().filter(|_| all_have_own_gpu) else { return Ok(None) };
    let invitation =
        communicator.agree(if communicator.rank == 0 { Nccl::invitation().in_op("NCCL") } else { Ok(Vec::new()) })?;
    let nccl = Nccl::join(gpu, &communicator.all_gather(PURPOSE, invitation)?[0], communicator.rank, communicator.size)
        .in_op("NCCL");
    Ok(Some(std::sync::Arc::new(communicator.agree(nccl)?)))
}

/// This build has no CUDA. It still takes part in the all-gather, since other ranks' builds may have it.
#[cfg(not(feature = "cuda"))]
pub(super) fn connect(communicator: &Communicator, _: Device) -> Result<Option<Carrier>> {
    communicator.all_gather(PURPOSE, Vec::new()).map(|_| None)
}
