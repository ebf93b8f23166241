//! Weights spread over several files, with a JSON index that says which file holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde_json::json;
use sintered_core::internal::sorting::by_name;

use super::encoding::byte_len;
use super::safetensors::MAX_HEADER_BYTES;
use super::source::Source;
use super::stored::Listing;
use super::{TensorFile, folder, format, invalid, safetensors};
use crate::atomic::{self, Draft, Staging};
use crate::{Error, Result, Tensor};

const INDEX_ENDING: &str = ".safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The names of the tensors in each shard.
fn parse(index: &Source) -> io::Result<BTreeMap<String, BTreeSet<String>>> {
    if index.len() > MAX_HEADER_BYTES {
        return Err(invalid(format!("it is JSON, and above the limit of {MAX_HEADER_BYTES} bytes for an index")));
    }
    let text = index.bytes(0, index.len())?;
    let index: Index = serde_json::from_slice(text.strip_prefix(format::BYTE_ORDER_MARK).unwrap_or(&text))
        .map_err(|cause| invalid(format!("it is JSON, but not an index of shards: {cause}")))?;
    let mut shards = BTreeMap::<_, BTreeSet<_>>::new();
    for (tensor, shard) in index.weight_map {
        let inside =
            Path::new(&shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if !inside || shard.is_empty() || shard.contains('\\') {
            return Err(invalid(format!("the shard {shard:?} is not inside the index's folder")));
        }
        shards.entry(shard).or_default().insert(tensor);
    }
    Ok(shards)
}

/// Lists the tensors that the index names, with the metadata of all its shards.
pub(super) fn list(index: &Source) -> Result<Listing> {
    let shards = parse(index).map_err(|cause| Error::file(index.path(), cause))?;
    if !index.is_on_disk() {
        return Err(Error::file(index.path(), "an index must lie beside its shards"));
    }
    // In Hugging Face's cache an index is a link, and so are the shards beside it. A link on its own stands for the set.
    let target = atomic::follow_links(index.path()).map_err(|cause| Error::file(index.path(), cause))?;
    let has_shards_beside = shards.keys().any(|shard| index.path().with_file_name(shard).exists());
    let home = if has_shards_beside { index.path() } else { &target };

    let mut whole = Listing::default();
    for (shard, mut names) in shards {
        let path = home.with_file_name(shard);
        let Listing { tensors, metadata, passed_over, .. } = format::list_one(&Source::open(&path)?)?;
        whole.tensors.extend(tensors.into_iter().filter(|(name, _)| names.remove(name)));
        whole.passed_over.extend(passed_over.into_iter().filter(|(name, _)| names.remove(name)));
        whole.metadata.extend(metadata);
        if let Some(name) = names.first() {
            return Err(Error::file(path, format!("it lacks {name:?}, which the index says that it holds")));
        }
    }
    Ok(whole)
}

/// Writes the shards in a temporary folder, moves them to names that are free, replaces the index, and only then removes
/// the old index's shards. So the index names a whole set at every moment, and a killed writer leaves no shard behind.
pub(super) fn write(file: &TensorFile, index: &Path, max_bytes: usize) -> Result<()> {
    let stem = stem_of(index);
    let stem = stem.ok_or_else(|| Error::file(index, format!("the name of an index must end in {INDEX_ENDING}")))?;
    let in_index = |cause| Error::file(index, cause);
    let target = atomic::follow_links(index).map_err(in_index)?;
    let stem = stem_of(&target).unwrap_or(stem);
    let mut new_index = Draft::new(index).map_err(in_index)?;
    for shard in own_shards(&target, stem) {
        atomic::check_replaceable(&shard).map_err(|cause| Error::file(shard, cause))?;
    }

    let groups = group(&file.tensors, max_bytes);
    let staging = Staging::new(atomic::parent(&target)).map_err(in_index)?;
    let staged: Vec<_> = (0..groups.len()).map(|number| staging.path().join(number.to_string())).collect();
    for (group, path) in groups.iter().zip(&staged) {
        let mut shard = new_index.companion(path).map_err(in_index)?;
        safetensors::write(group.iter().copied(), &file.metadata, &mut shard).map_err(in_index)?;
        shard.finish().map_err(in_index)?;
    }

    let names = claim_names(index, &target, stem, groups.len()).map_err(in_index)?;
    let placed = groups.iter().zip(&names).flat_map(|(group, shard)| group.iter().map(move |&(name, _)| (name, shard)));
    let total: usize = file.tensors.values().map(byte_len).sum();
    let text = json!({ "metadata": { "total_size": total }, "weight_map": by_name(placed) });
    let shards: Vec<_> = names.iter().map(|name| target.with_file_name(name)).collect();
    let set_aside = folder::superseded(&target);
    let commit = || {
        writeln!(new_index, "{text:#}")?;
        new_index.sync()?;
        staged.iter().zip(&shards).try_for_each(|(from, to)| fs::rename(from, to))?;
        let mut old = [own_shards(&target, stem), own_shards(&set_aside, stem), vec![set_aside]].concat();
        old.retain(|path| !shards.contains(path));
        new_index.finish().map(|()| old)
    };
    let replaced = commit();
    for unused in replaced.as_ref().unwrap_or(&shards) {
        // A shard that stays behind wastes room, but no index names it.
        let _ = fs::remove_file(unused);
    }
    replaced.map(drop).map_err(in_index)
}

fn stem_of(index: &Path) -> Option<&str> {
    index.file_name()?.to_str()?.strip_suffix(INDEX_ENDING)
}

/// The shards of the index at `path`, if there is one, that are named after `stem`. Others may belong to another index.
fn own_shards(path: &Path, stem: &str) -> Vec<PathBuf> {
    let shards = Source::open(path).ok().and_then(|index| parse(&index).ok()).unwrap_or_default();
    shards.keys().filter(|name| name.starts_with(&format!("{stem}-"))).map(|name| path.with_file_name(name)).collect()
}

/// Fills shards in the order of the names. There is always one, to carry the metadata.
fn group(tensors: &BTreeMap<String, Tensor>, max_bytes: usize) -> Vec<Vec<(&String, &Tensor)>> {
    let (mut groups, mut open, mut used) = (Vec::new(), Vec::new(), 0);
    for (name, tensor) in tensors {
        if !open.is_empty() && used + byte_len(tensor) > max_bytes {
            groups.push(std::mem::take(&mut open));
            used = 0;
        }
        open.push((name, tensor));
        used += byte_len(tensor);
    }
    groups.push(open);
    groups
}

/// Names for `count` shards that are free both beside the index and beside the `target` that it links to. The first is
/// created at once, so that a second writer takes others.
fn claim_names(index: &Path, target: &Path, stem: &str, count: usize) -> io::Result<Vec<String>> {
    let is_taken =
        |name: &String| [index, target].iter().any(|path| path.with_file_name(name).symlink_metadata().is_ok());
    let mut round = 0;
    loop {
        round += 1;
        let mark = if round == 1 { String::new() } else { format!("-v{round}") };
        let name = |number| format!("{stem}{mark}-{number:05}-of-{count:05}.safetensors");
        let names: Vec<_> = (1..=count).map(name).collect();
        if names.iter().any(is_taken) {
            continue;
        }
        match File::create_new(target.with_file_name(&names[0])) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
            claimed => return claimed.map(|_| names),
        }
    }
}
