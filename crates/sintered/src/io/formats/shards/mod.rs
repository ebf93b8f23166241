//! Weights spread over several files, the shards, with a JSON index that says which shard holds each tensor.

mod index;
mod write;

use std::path::Path;

use self::index::ShardContents;
pub(in crate::io) use self::write::write;
use super::detect::list_single_file;
use crate::io::input::InputFile;
use crate::io::stored_tensor::Listing;
use crate::{Error, Result, atomic};

/// Lists the tensors that the index names, with the metadata of all its shards.
pub(super) fn list(index: &InputFile) -> Result<Listing> {
    let in_index = |cause| Error::file(index.path(), cause);
    let shards = index::parse(index).map_err(in_index)?;
    if !index.is_on_disk() {
        return Err(Error::file(index.path(), "an index must lie beside its shards"));
    }
    // The index may be a symbolic link. In Hugging Face's cache the shards are links beside it. If none is there, they
    // are looked for beside its target.
    let target = atomic::follow_links(index.path()).map_err(in_index)?;
    let has_shards_beside = shards.iter().any(|shard| index.path().with_file_name(&shard.file_name).exists());
    let beside_shards = if has_shards_beside { index.path() } else { &target };

    let mut whole = Listing::default();
    for shard in &shards {
        add_shard(&mut whole, &beside_shards.with_file_name(&shard.file_name), shard)?;
    }
    Ok(whole)
}

/// Adds to `whole` what the index expects of the shard at `path`. Any other tensor in the shard is left out.
fn add_shard(whole: &mut Listing, path: &Path, expected: &ShardContents) -> Result<()> {
    let listing = list_single_file(&InputFile::open(path)?)?;
    let mut is_missing = vec![true; expected.tensor_names.len()];
    let mut tick_off = |name: &String| match expected.tensor_names.binary_search(name) {
        Ok(position) => std::mem::replace(&mut is_missing[position], false),
        Err(_) => false,
    };
    for (name, tensor) in listing.tensors {
        if tick_off(&name) {
            whole.push(name, tensor);
        }
    }
    for (name, why) in listing.passed_over {
        if tick_off(&name) {
            whole.passed_over.insert(name, why);
        }
    }
    for (key, text) in listing.metadata {
        whole.metadata.insert(key, text);
    }
    if let Some(position) = is_missing.iter().position(|&missing| missing) {
        let name = &expected.tensor_names[position];
        return Err(Error::file(path, format!("it lacks {name:?}, which the index says that it holds")));
    }
    Ok(())
}
