//! A model's folder: finding the file that holds its weights, and making sure that it is the one that was saved last.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// What holds the weights in a model's folder, in the order in which Hugging Face's libraries look.
const USUAL_NAMES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The file of weights in `folder`. A link that leads nowhere counts, or other weights would be loaded in its place.
pub(super) fn weights_in(folder: &Path) -> Result<PathBuf> {
    for name in USUAL_NAMES {
        let path = folder.join(name);
        if path.symlink_metadata().is_ok() {
            return Ok(path);
        }
    }
    Err(Error::file(folder, format!("it is a folder that holds none of {}", USUAL_NAMES.join(", "))))
}

/// The name that a file of weights gets when newer ones supersede it.
pub(super) fn superseded_path(path: &Path) -> PathBuf {
    path.with_added_extension("superseded")
}

/// Once weights are at `saved`, renames each file of other weights that a reader of the folder could take instead:
/// those that are looked for first, and the index of a file that was sharded before.
///
/// A file with the same tensors stays, since one model is often saved in two forms.
pub(super) fn rename_superseded(saved: &Path, has_same_tensors: &dyn Fn(&Path) -> bool) -> Result<()> {
    let Some(own_position) = USUAL_NAMES.iter().position(|name| saved.ends_with(name)) else { return Ok(()) };
    let own_index = saved.with_added_extension("index.json");
    for (position, name) in USUAL_NAMES.iter().enumerate() {
        let other = saved.with_file_name(name);
        let could_be_loaded_instead = position < own_position || other == own_index;
        if could_be_loaded_instead && other.symlink_metadata().is_ok() && !has_same_tensors(&other) {
            fs::rename(&other, superseded_path(&other)).map_err(|cause| {
                Error::file(&other, format!("it holds older weights than those just saved; remove it by hand: {cause}"))
            })?;
        }
    }
    Ok(())
}
