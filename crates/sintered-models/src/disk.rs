//! Reading and writing the small text files of a model.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sintered::{Error, Result, atomic};

/// The largest tokenizers take about 35 MB.
const MAX_TEXT_BYTES: u64 = 128 << 20;

/// A file of text, without any byte order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let (file, mut text) = (File::open(path)?, String::new());
        if file.metadata()?.len() > MAX_TEXT_BYTES {
            return Err(io::Error::other(format!("it is above the limit of {MAX_TEXT_BYTES} bytes")));
        }
        file.take(MAX_TEXT_BYTES).read_to_string(&mut text)?;
        if text.starts_with("version https://git-lfs") {
            return Err(io::Error::other(
                "it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
            ));
        }
        Ok(text.trim_start_matches('\u{feff}').to_owned())
    };
    read().map_err(|cause| Error::file(path, cause))
}

/// Makes a folder, with any parents.
pub(crate) fn make_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).map_err(|cause| Error::file(folder, cause))
}

/// Replaces a file atomically.
pub(crate) fn write_text(path: &Path, text: &str) -> Result<()> {
    make_folder(atomic::parent(path))?;
    atomic::replace(path, |out| out.write_all(text.as_bytes())).map_err(|cause| Error::file(path, cause))
}
