//! A model's folder: which of its files holds the weights, and keeping that the one that was saved last.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// What holds the weights in a model's folder, in the order in which Hugging Face's libraries look.
const USUAL_NAMES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The file of weights in `folder`. A link that leads nowhere counts, or other weights would be loaded in its place.
pub(super) fn weights_in(folder: &Path) -> Result<PathBuf> {
    let found = USUAL_NAMES.iter().map(|name| folder.join(name)).find(|path| path.symlink_metadata().is_ok());
    found.ok_or_else(|| Error::file(folder, format!("it is a folder that holds none of {}", USUAL_NAMES.join(", "))))
}

/// Where `path` goes when it is set aside.
pub(super) fn superseded(path: &Path) -> PathBuf {
    path.with_added_extension("superseded")
}

/// Once weights are at `saved`, renames each file of other weights that a reader of the folder could take instead:
/// those that are looked for first, and the index of a file that was sharded before.
///
/// A file with the same tensors stays, since one model is often saved in two forms.
pub(super) fn set_aside_rivals(saved: &Path, holds_the_same: impl Fn(&Path) -> bool) -> Result<()> {
    let Some(rank) = USUAL_NAMES.iter().position(|name| saved.ends_with(name)) else { return Ok(()) };
    let own_index = saved.with_added_extension("index.json");
    for (other_rank, name) in USUAL_NAMES.iter().enumerate() {
        let other = saved.with_file_name(name);
        let is_rival = other_rank < rank || other == own_index;
        if is_rival && other.symlink_metadata().is_ok() && !holds_the_same(&other) {
            fs::rename(&other, superseded(&other)).map_err(|cause| {
                Error::file(&other, format!("it holds older weights than those just saved; remove it by hand: {cause}"))
            })?;
        }
    }
    Ok(())
}
