//! One checkpoint for several ranks. It holds rank 0's state, and under `sintered.ranks.R.` what differs on rank `R`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sintered_core::internal::sorting::by_name;

use super::checkpoint::{Checkpoint, with_tensor};
use crate::distributed::Link;
use crate::{Generator, Result, Stateful, Tensor};

const RANKS: &str = "sintered.ranks.";

/// On rank 0, what is to be saved of every rank's `own` state.
pub(super) fn gather(link: &Link, mut own: BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Tensor>> {
    if link.size == 1 {
        return Ok(own);
    }
    let sums: Vec<u32> = own.iter().map(|(name, tensor)| with_tensor(0, name, tensor)).collect();
    let firsts: Vec<u32> = link.broadcast("compare state", &sums)?;
    let differing = own.iter().zip(0..).filter(|&(_, place)| sums.get(place) != firsts.get(place));
    let differing = differing.map(|((name, tensor), _)| (format!("{RANKS}{}.{name}", link.rank), tensor.clone()));
    let all = link.share_tensors("save", by_name(differing))?;
    own.extend(all.into_iter().flatten());
    Ok(own)
}

/// This rank's part of the checkpoint that rank 0 `found`. A new rank gets rank 0's, with a `random` stream of its own.
pub(super) fn hand_out(
    link: &Link,
    found: Option<Checkpoint>,
    random: &str,
    path: impl Fn(u64) -> PathBuf,
) -> Result<Checkpoint> {
    // JSON has no infinity, so the score goes as bits.
    let about = found
        .as_ref()
        .map(|own| (own.step, own.best.map(|(step, score)| (step, score.to_bits())), &own.settings, &own.records));
    let (step, best, settings, records): (u64, Option<(u64, u64)>, _, _) = link.broadcast("resume", &about)?;
    let mut tensors = found.map(|own| own.tensors).unwrap_or_default();
    if link.size > 1 {
        tensors = link.broadcast_tensors("resume", || tensors)?;
    }
    let (ranks, mut tensors): (BTreeMap<_, _>, BTreeMap<_, _>) =
        tensors.into_iter().partition(|(name, _)| name.starts_with(RANKS));
    if let Some(first) = tensors.get_mut(random) {
        let generator = Generator::new(0);
        generator.load_state_dict([(String::new(), first.clone())].into())?;
        generator.branch(link.rank);
        *first = generator.state_dict().remove("").expect("a generator is one tensor");
    }
    let prefix = format!("{RANKS}{}.", link.rank);
    tensors
        .extend(ranks.into_iter().filter_map(|(name, tensor)| Some((name.strip_prefix(&prefix)?.to_owned(), tensor))));
    let best = best.map(|(step, score)| (step, f64::from_bits(score)));
    Ok(Checkpoint { path: path(step), step, best, settings, records, tensors })
}
