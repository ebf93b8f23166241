//! The binary version of CIFAR-10: files of records, each a label and three planes of 32 by 32 bytes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::Split;
use crate::{Error, Result, Tensor};

pub(super) const ARCHIVE: &str = "cifar-10-binary.tar.gz";
const RECORD: usize = 1 + 3 * 32 * 32;
/// Each real file has 10,000.
const MAX_RECORDS: usize = 100_000;

/// `u8` images and labels.
pub(super) fn read(folder: &Path, split: Split) -> Result<(Tensor, Tensor)> {
    let names: Vec<_> = match split {
        Split::Train => (1..=5).map(|number| format!("data_batch_{number}.bin")).collect(),
        Split::Test => vec!["test_batch.bin".into()],
    };
    let files = read_files(folder, &names)?;
    let images: Vec<_> = files.iter().map(|file| file.narrow(1, 1, RECORD - 1)).collect();
    let labels: Vec<_> = files.iter().map(|file| file.select(1, 0)).collect();
    Ok((Tensor::try_cat(&images, 0)?.try_reshape((-1, 3, 32, 32))?, Tensor::try_cat(&labels, 0)?))
}

/// The records of each of these files, which may be in `folder`, in the subfolder that the archive unpacks to, or still
/// in the archive.
fn read_files(folder: &Path, names: &[String]) -> Result<Vec<Tensor>> {
    for unpacked in [folder, &folder.join("cifar-10-batches-bin")] {
        if !unpacked.join(&names[0]).is_file() {
            continue;
        }
        let mut files = Vec::new();
        for name in names {
            let path = unpacked.join(name);
            let records = File::open(&path).and_then(|mut file| read_records(&mut file));
            files.push(records.map_err(|cause| Error::file(path, cause))?);
        }
        return Ok(files);
    }
    #[cfg(feature = "download")]
    if folder.join(ARCHIVE).is_file() {
        let archive = folder.join(ARCHIVE);
        return read_from_archive(&archive, names).map_err(|cause| Error::file(&archive, cause));
    }
    Err(Error::file(folder, format!("it lacks {}; unpack {ARCHIVE}, the binary version, there", names[0])))
}

/// A row of bytes for each record.
fn read_records(file: &mut dyn Read) -> io::Result<Tensor> {
    let mut bytes = Vec::new();
    let len = file.take((MAX_RECORDS * RECORD + 1) as u64).read_to_end(&mut bytes)?;
    if len == 0 || !len.is_multiple_of(RECORD) {
        let cause =
            format!("it is cut short or not CIFAR-10: it must hold 1 to {MAX_RECORDS} records of {RECORD} bytes");
        return Err(io::Error::other(cause));
    }
    Tensor::try_from_slice(&bytes, [len / RECORD, RECORD]).map_err(io::Error::other)
}

/// Reads the files out of the archive, and writes nothing.
#[cfg(feature = "download")]
fn read_from_archive(archive: &Path, names: &[String]) -> io::Result<Vec<Tensor>> {
    let mut found = vec![None; names.len()];
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(File::open(archive)?)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if let Some(index) = names.iter().position(|name| path.ends_with(name)) {
            found[index] = Some(read_records(&mut entry)?);
        }
    }
    if let Some(missing) = found.iter().position(Option::is_none) {
        return Err(io::Error::other(format!("it lacks {}", names[missing])));
    }
    Ok(found.into_iter().flatten().collect())
}
