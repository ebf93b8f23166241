//! The version of the names and meanings in a file from `save`, which its metadata holds.

use std::collections::BTreeMap;

const KEY: &str = "sintered_format";
const CURRENT: u32 = 1;

/// The metadata of a file that this release saves.
pub(super) fn current_metadata() -> BTreeMap<String, String> {
    let mut metadata = BTreeMap::new();
    // Hugging Face's libraries look for `format` to learn that the layouts are PyTorch's.
    metadata.insert("format".to_owned(), "pt".to_owned());
    metadata.insert(KEY.to_owned(), CURRENT.to_string());
    metadata
}

/// Refuses a file from a later release. One without a version is from another library, and is accepted.
pub(super) fn check(metadata: &BTreeMap<String, String>) -> Result<(), String> {
    let Some(version) = metadata.get(KEY) else { return Ok(()) };
    match version.parse::<u32>() {
        Ok(number) if number <= CURRENT => Ok(()),
        _ => {
            Err(format!("its format is version {version:?}, but this Sintered reads up to {CURRENT}; use a newer one"))
        }
    }
}
