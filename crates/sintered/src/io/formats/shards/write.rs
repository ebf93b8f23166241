//! Replacing a set of shards, so that the index names a whole set at every moment.
//!
//! 1. The new shards are written in a temporary folder, so that a killed writer leaves none behind.
//! 2. They are moved to names that no file has.
//! 3. The index is replaced.
//! 4. Only then are the old index's shards removed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::index;
use crate::atomic::{self, Draft, StagingFolder};
use crate::io::encoding::byte_len;
use crate::io::formats::safetensors;
use crate::io::input::InputFile;
use crate::io::model_folder::superseded_path;
use crate::{Error, Result, Tensor};

const INDEX_ENDING: &str = ".safetensors.index.json";

type NamedTensors = BTreeMap<String, Tensor>;

/// Writes an index at `index`, and shards beside it with at most `max_bytes` of values each.
pub(in crate::io) fn write(
    tensors: &NamedTensors,
    metadata: &BTreeMap<String, String>,
    index: &Path,
    max_bytes: usize,
) -> Result<()> {
    let Some(given_stem) = stem_of(index) else {
        return Err(Error::file(index, format!("the name of an index must end in {INDEX_ENDING}")));
    };
    let in_index = |cause| Error::file(index, cause);
    let target = atomic::follow_links(index).map_err(in_index)?;
    let set = ShardSet { index, target: &target, stem: stem_of(&target).unwrap_or(given_stem) };

    let new_index = Draft::new(index).map_err(in_index)?;
    for shard in &set.shards_named_in(&target) {
        atomic::check_replaceable(shard).map_err(|cause| Error::file(shard, cause))?;
    }
    set.replace(new_index, &split_into_shards(tensors, max_bytes), metadata).map_err(in_index)
}

fn stem_of(index: &Path) -> Option<&str> {
    index.file_name()?.to_str()?.strip_suffix(INDEX_ENDING)
}

/// Fills shards in the order of the names. There is always one, to carry the metadata.
fn split_into_shards(tensors: &NamedTensors, max_bytes: usize) -> Vec<NamedTensors> {
    let mut shards = Vec::new();
    let mut shard = NamedTensors::new();
    let mut shard_bytes = 0;
    for (name, tensor) in tensors {
        if !shard.is_empty() && shard_bytes + byte_len(tensor) > max_bytes {
            shards.push(std::mem::take(&mut shard));
            shard_bytes = 0;
        }
        shard.insert(name.clone(), tensor.clone());
        shard_bytes += byte_len(tensor);
    }
    shards.push(shard);
    shards
}

/// Where an index and its shards lie.
struct ShardSet<'a> {
    /// The path that the caller gave, which may be a symbolic link.
    index: &'a Path,
    /// Where that path leads. The shards are beside this.
    target: &'a Path,
    /// What each shard's name starts with, such as `model`.
    stem: &'a str,
}

impl ShardSet<'_> {
    fn replace(
        &self,
        new_index: Draft,
        shards: &[NamedTensors],
        metadata: &BTreeMap<String, String>,
    ) -> io::Result<()> {
        let staging = StagingFolder::new(atomic::parent(self.target))?;
        for (number, shard) in shards.iter().enumerate() {
            let mut file = new_index.companion(&staged_path(&staging, number))?;
            safetensors::write(shard, metadata, &mut file)?;
            file.finish()?;
        }

        let names = self.claim_names(shards.len())?;
        let mut new_paths = Vec::new();
        for name in &names {
            new_paths.push(self.target.with_file_name(name));
        }
        let old_paths = self.switch_over(new_index, &index_text(shards, &names), &staging, &new_paths);

        // After a failure it is the new shards that no index names.
        for unused in old_paths.as_ref().unwrap_or(&new_paths) {
            // One that cannot be removed only wastes room.
            let _ = fs::remove_file(unused);
        }
        old_paths.map(drop)
    }

    /// Moves the staged shards to `new_paths`, and then puts the new index in place. Gives the files that it
    /// supersedes.
    fn switch_over(
        &self,
        mut new_index: Draft,
        text: &str,
        staging: &StagingFolder,
        new_paths: &[PathBuf],
    ) -> io::Result<Vec<PathBuf>> {
        new_index.write_all(text.as_bytes())?;
        new_index.sync()?;
        for (number, path) in new_paths.iter().enumerate() {
            fs::rename(staged_path(staging, number), path)?;
        }
        // An earlier save as a single file may have renamed an older index, whose shards are still there.
        let superseded_index = superseded_path(self.target);
        let mut old_paths = self.shards_named_in(self.target);
        old_paths.append(&mut self.shards_named_in(&superseded_index));
        old_paths.push(superseded_index);
        old_paths.retain(|path| !new_paths.contains(path));
        new_index.finish()?;
        Ok(old_paths)
    }

    /// The shards of the index at `path`, if there is one, that are named after the stem. Others may belong to another
    /// index.
    fn shards_named_in(&self, path: &Path) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        let prefix = format!("{}-", self.stem);
        if let Ok(file) = InputFile::open(path)
            && let Ok(shards) = index::parse(&file)
        {
            for shard in &shards {
                if shard.file_name.starts_with(&prefix) {
                    paths.push(path.with_file_name(&shard.file_name));
                }
            }
        }
        paths
    }

    /// Names for `count` shards that no file has, either beside the index or beside its target. The first file is
    /// created at once, so that a second writer takes other names.
    fn claim_names(&self, count: usize) -> io::Result<Vec<String>> {
        let is_taken_beside = |path: &Path, name: &str| path.with_file_name(name).symlink_metadata().is_ok();
        let mut version = 0;
        loop {
            version += 1;
            let names = self.shard_names(version, count);
            if names.iter().any(|name| is_taken_beside(self.index, name) || is_taken_beside(self.target, name)) {
                continue;
            }
            match File::create_new(self.target.with_file_name(&names[0])) {
                Ok(_) => return Ok(names),
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(cause),
            }
        }
    }

    /// Version 1 has Hugging Face's names, such as `model-00001-of-00003.safetensors`. Later ones have a `-v2` and so
    /// on.
    fn shard_names(&self, version: usize, count: usize) -> Vec<String> {
        let version = if version == 1 { String::new() } else { format!("-v{version}") };
        let mut names = Vec::new();
        for number in 1..=count {
            names.push(format!("{}{version}-{number:05}-of-{count:05}.safetensors", self.stem));
        }
        names
    }
}

fn staged_path(staging: &StagingFolder, number: usize) -> PathBuf {
    staging.path().join(number.to_string())
}

fn index_text(shards: &[NamedTensors], file_names: &[String]) -> String {
    let mut weight_map = BTreeMap::new();
    let mut total_size = 0;
    for (number, shard) in shards.iter().enumerate() {
        for (name, tensor) in shard {
            weight_map.insert(name.clone(), file_names[number].clone());
            total_size += byte_len(tensor);
        }
    }
    index::to_json(&weight_map, total_size)
}
