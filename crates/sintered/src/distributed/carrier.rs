//! Whether gradients can go from GPU to GPU, which all ranks must find out together.

use sintered_ir::op::Carrier;

use super::Link;
use crate::{Device, Result};

const WHAT: &str = "look for NCCL";

/// NCCL's communicator, if every rank has NCCL and a GPU to itself.
#[cfg(feature = "cuda")]
pub(super) fn find(link: &Link, device: Device) -> Result<Option<Carrier>> {
    use sintered_core::internal::InOp;
    use sintered_cuda::Nccl;

    let identity = device.gpu().map_or(Ok(None), Nccl::identity).in_op("NCCL");
    let identity = identity.inspect_err(|error| link.abandon(&error.to_string()))?;
    let identities: std::collections::HashSet<_> =
        link.share(WHAT, identity.unwrap_or_default())?.into_iter().collect();
    let all_can = identities.len() == link.size && !identities.contains(&Vec::new());
    let Some(gpu) = device.gpu().filter(|_| all_can) else { return Ok(None) };
    let invitation = link.agree(if link.rank == 0 { Nccl::invitation().in_op("NCCL") } else { Ok(Vec::new()) })?;
    let nccl = Nccl::join(gpu, &link.share(WHAT, invitation)?[0], link.rank, link.size).in_op("NCCL");
    Ok(Some(std::sync::Arc::new(link.agree(nccl)?)))
}

/// None here, which ranks that were built with CUDA must be told.
#[cfg(not(feature = "cuda"))]
pub(super) fn find(link: &Link, _: Device) -> Result<Option<Carrier>> {
    link.share(WHAT, Vec::new()).map(|_| None)
}
