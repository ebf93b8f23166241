//! The formats of files of tensors. Each has a `list`, which turns a file's header into a [`Listing`] and reads no
//! values, and most have a `write`.

mod detect;
mod fastnn;
pub(super) mod npy;
pub(super) mod pytorch;
pub(super) mod safetensors;
pub(super) mod shards;
mod zip_archive;

use std::io;

use self::detect::FileFormat;
pub(super) use self::detect::{failed_download, list_single_file};
use super::error::invalid;
use super::input::InputFile;
use super::stored_tensor::Listing;
use crate::{Error, Result};

/// Lists a file of tensors, or all the shards of an index. It is an error if all that it holds is passed over.
pub(super) fn list(file: &InputFile) -> Result<Listing> {
    let in_file = |cause: io::Error| Error::file(file.path(), cause);
    let listing = match FileFormat::of(&file.head().map_err(in_file)?) {
        FileFormat::ShardIndex => shards::list(file)?,
        _ => list_single_file(file)?,
    };
    if listing.tensors.is_empty()
        && let Some((name, why)) = listing.passed_over.iter().next()
    {
        let cause =
            if name.is_empty() { why.clone() } else { format!("it has no tensor that can be read; {name:?}: {why}") };
        return Err(in_file(invalid(cause)));
    }
    Ok(listing)
}
