//! One checkpoint for several ranks. It holds rank 0's state, and under `sintered.ranks.R.` what differs on rank `R`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sintered_core::internal::sorting::by_name;

use super::checkpoint::{Best, Checkpoint, append_tensor};
use super::files;
use crate::distributed::Communicator;
use crate::{Generator, Result, Stateful, Tensor};

const RANKS: &str = "sintered.ranks.";
/// The name under which the calling thread's generator is saved.
pub(super) const RANDOM: &str = "sintered.random";

/// Collects the tensors to be saved from every rank's `own`. Only rank 0's result is complete.
pub(super) fn gather(
    communicator: &Communicator,
    mut own: BTreeMap<String, Tensor>,
) -> Result<BTreeMap<String, Tensor>> {
    if communicator.size == 1 {
        return Ok(own);
    }
    // Most tensors are the same on all ranks, so checksums are compared first, and only those that differ are sent.
    let checksums: Vec<u32> = own.iter().map(|(name, tensor)| append_tensor(0, name, tensor)).collect();
    let checksums_of_rank_0: Vec<u32> = communicator.broadcast("compare state", &checksums)?;
    let mut differing = BTreeMap::new();
    for (index, (name, tensor)) in own.iter().enumerate() {
        if checksums.get(index) != checksums_of_rank_0.get(index) {
            differing.insert(format!("{RANKS}{}.{name}", communicator.rank), tensor.clone());
        }
    }
    own.extend(communicator.all_gather_tensors("save", differing)?.into_iter().flatten());
    Ok(own)
}

/// All of a checkpoint but its tensors, on its way to the other ranks as JSON.
#[derive(Serialize, Deserialize)]
struct Header {
    step: u64,
    /// The step and the bits of the score, since JSON has no infinity.
    best: Option<(u64, u64)>,
    settings: BTreeMap<String, String>,
    records: BTreeMap<String, String>,
}

/// Gives this rank its part of the checkpoint that rank 0 has `read` from `folder`.
///
/// A rank that the saved run did not have gets rank 0's state, but a random stream of its own.
pub(super) fn scatter(communicator: &Communicator, read: Option<Checkpoint>, folder: &Path) -> Result<Checkpoint> {
    let (mut header, mut tensors) = (None, BTreeMap::new());
    if let Some(Checkpoint { step, best, settings, records, tensors: all, .. }) = read {
        let best = best.map(|Best { step, score }| (step, score.to_bits()));
        (header, tensors) = (Some(Header { step, best, settings, records }), all);
    }
    let Header { step, best, settings, records } = communicator.broadcast("resume", &header)?;
    if communicator.size > 1 {
        tensors = communicator.broadcast_tensors("resume", || tensors)?;
    }

    let own_prefix = format!("{RANKS}{}.", communicator.rank);
    let (mut own, mut common) = (Vec::new(), BTreeMap::new());
    for (name, tensor) in tensors {
        if let Some(name) = name.strip_prefix(&own_prefix) {
            own.push((name.to_owned(), tensor));
        } else if !name.starts_with(RANKS) {
            common.insert(name, tensor);
        }
    }
    let mut tensors = common;
    if let Some(random) = tensors.get_mut(RANDOM) {
        let generator = Generator::new(0);
        generator.load_state_dict(by_name([(String::new(), random.clone())]))?;
        generator.branch(communicator.rank);
        *random = generator.state_dict().into_values().next().expect("a generator is one tensor");
    }
    tensors.extend(own);

    let best = best.map(|(step, bits)| Best { step, score: f64::from_bits(bits) });
    Ok(Checkpoint { path: files::path(folder, step), step, best, settings, records, tensors })
}
