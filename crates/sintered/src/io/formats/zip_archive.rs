//! Zip archives, which hold the parts of `.npz` and `.pt` files.

use std::io::{self, BufReader, Write};

use foldhash::HashMap;
use sintered_core::internal::sorting;
use zip::write::{SimpleFileOptions, StreamWriter};
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::io::error::invalid;
use crate::io::input::{ByteRange, EntryFormat, InputFile};

/// No deflate stream unpacks to more than this many times its size.
const MAX_DEFLATE_RATIO: u64 = 1032;
/// Each entry has a small header of its own, far from the next, so a larger buffer would be filled in vain.
const DIRECTORY_BUFFER_BYTES: usize = 1 << 10;

/// The entries of an archive, which have not been read yet.
pub(super) struct Archive {
    /// In alphabetical order.
    pub names: Vec<String>,
    pub entries: HashMap<String, ByteRange>,
}

impl Archive {
    /// Reads the archive's directory, and checks each entry's sizes against the length of the file.
    pub fn open(file: &InputFile) -> io::Result<Self> {
        let damaged = |cause| invalid(format!("it is a zip archive that is cut short or damaged: {cause}"));
        let reader = BufReader::with_capacity(DIRECTORY_BUFFER_BYTES, file.reader_at(0));
        let mut directory = ZipArchive::new(reader).map_err(damaged)?;
        let mut archive = Self { names: Vec::new(), entries: HashMap::default() };
        for index in 0..directory.len() {
            let entry = directory.by_index_raw(index).map_err(damaged)?;
            let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
            let refuse = |why: &str| Err(invalid(format!("its entry {name:?} {why}")));

            let is_deflated = entry.compression() == CompressionMethod::DEFLATE;
            let is_known_method = is_deflated || entry.compression() == CompressionMethod::STORE;
            if entry.encrypted() || !is_known_method {
                return refuse("is encrypted, or packed by another method than deflate");
            }
            let (packed_len, len) = (entry.compressed_size(), entry.size());
            if entry.data_start().saturating_add(packed_len) > file.len() as u64 {
                return refuse("is cut short");
            }
            let max_ratio = if is_deflated { MAX_DEFLATE_RATIO } else { 1 };
            if len > packed_len.saturating_mul(max_ratio) {
                return refuse(&format!("claims {len} bytes, which its {packed_len} cannot hold"));
            }

            // PyTorch writes 0 when it is told to compute no checksums.
            let format = EntryFormat { is_deflated, checksum: Some(entry.crc32()).filter(|&crc| crc != 0) };
            let bytes = ByteRange::whole_entry(file, entry.data_start() as usize, len as usize, format);
            if archive.entries.insert(name.clone(), bytes).is_none() {
                archive.names.push(name);
            }
        }
        sorting::sort_by(&mut archive.names, String::cmp);
        Ok(archive)
    }
}

/// Writes a zip archive without compression or dates, so that equal contents give equal bytes.
pub(super) struct ArchiveWriter<'a>(ZipWriter<StreamWriter<&'a mut dyn Write>>);

impl<'a> ArchiveWriter<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self(ZipWriter::new_stream(out))
    }

    /// Starts an entry of about `bytes`. It is aligned, for readers that map the file.
    pub fn entry(&mut self, name: &str, bytes: usize) -> io::Result<&mut dyn Write> {
        let options = SimpleFileOptions::default()
            .last_modified_time(zip::DateTime::default())
            .compression_method(CompressionMethod::STORE)
            .with_alignment(64)
            .large_file(bytes >= 1 << 31);
        self.0.start_file(name, options)?;
        Ok(&mut self.0)
    }

    pub fn finish(self) -> io::Result<()> {
        self.0.finish()?;
        Ok(())
    }
}
