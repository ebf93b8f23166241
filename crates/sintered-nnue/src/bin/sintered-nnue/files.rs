//! The files that the user names: reading TOML, listing files of positions with their formats, and reading those.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use sintered::{Error, Result};
use sintered_nnue::Data;
use sintered_nnue::chess::Position;
use sintered_nnue::formats::{Filter, Format, Reader};

use crate::report::{StoppableProgress, in_file};

const MAX_TOML: u64 = 1 << 20;
/// The progress bar moves, and Ctrl-C is noticed, after this many bytes of a file.
const BYTES_PER_UPDATE: u64 = 1 << 20;

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TOML + 1).read_to_end(&mut bytes))
        .map_err(|cause| in_file(path, cause))?;
    match str::from_utf8(&bytes) {
        _ if bytes.len() as u64 > MAX_TOML => Err(in_file(path, "a TOML file of at most 1 MiB is expected here")),
        Ok(text) => toml::from_str(text).map_err(|cause| in_file(path, cause.to_string().trim_end())),
        Err(_) => Err(in_file(path, "a TOML file is expected here, saved as UTF-8")),
    }
}

/// `option` is how the user could name the format.
pub fn format_of(path: &Path, format: Option<Format>, option: &str) -> Result<Format> {
    format.map_or_else(|| Format::of(path), Ok).map_err(|cause| Error::other(format!("{cause} with {option}")))
}

/// Each file with its format. A folder stands for the files in it that are not hidden, in the order of their names.
pub fn list(paths: &[PathBuf], format: Option<Format>, option: &str) -> Result<Vec<(PathBuf, Format)>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.metadata().map_err(|cause| in_file(path, cause))?.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = fs::read_dir(path)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .map_err(|cause| in_file(path, cause))?;
        let shown = entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        let mut inside: Vec<_> = shown.map(fs::DirEntry::path).filter(|path| !path.is_dir()).collect();
        if inside.is_empty() {
            return Err(in_file(path, "the folder has no files"));
        }
        inside.sort();
        files.extend(inside);
    }
    files.into_iter().map(|path| format_of(&path, format, option).map(|format| (path, format))).collect()
}

/// `rules` replace those of each format's usual filter.
pub fn open_data(files: Vec<(PathBuf, Format)>, rules: Filter) -> Result<Data<Position>> {
    files.into_iter().try_fold(Data::default(), |data, (path, format)| {
        let filter = rules.or(Filter::usual(format));
        Ok(data.and(Data::chess_file(path, format, move |entry| filter.keeps(entry))?))
    })
}

/// Calls `read_some` with a file's reader until it gives `false`, and shows a progress bar meanwhile.
pub fn read_with_progress(
    path: &Path,
    format: Format,
    mut read_some: impl FnMut(&mut Reader) -> Result<bool>,
) -> Result<()> {
    let mut reader = Reader::open(path, format)?;
    let progress = StoppableProgress::new(path.display())?;
    let mut shown_offset = 0;
    while read_some(&mut reader)? {
        if reader.offset() - shown_offset > BYTES_PER_UPDATE {
            shown_offset = reader.offset();
            progress.update(reader.size().map_or(0.0, |size| shown_offset as f64 / size as f64))?;
        }
    }
    // A pipe also ends when Ctrl-C stops the program that feeds it, and that must not pass for the end of the data.
    progress.update(1.0)
}
