//! The JSON files that describe runs and exports, each of which has a `version`.

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sintered::Result;

use crate::error::{InFile, in_file};

/// Reads a file whose version is `newest` or earlier.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<T> {
    let text = std::fs::read_to_string(path).in_file(path)?;
    let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).in_file(path)?;
    if let Some(version) = json["version"].as_u64().filter(|&version| version > newest.into()) {
        return Err(in_file(path, format!("its format is version {version}, but this Sintered reads up to {newest}")));
    }
    T::deserialize(json).in_file(path)
}

pub(crate) fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    (serde_json::to_string_pretty(value).expect("these files have only strings for keys") + "\n").into_bytes()
}
