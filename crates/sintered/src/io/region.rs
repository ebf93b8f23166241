//! A run of bytes in a file, which may be an entry of a zip archive.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};

use flate2::CrcReader;
use flate2::read::DeflateDecoder;
use zip::write::{SimpleFileOptions, StreamWriter};
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::invalid;
use super::source::Source;

/// No deflate stream unpacks to more than this many times its size.
const MAX_DEFLATE_RATIO: u64 = 1032;
/// A part that starts within this many bytes of its entry is read from the entry's start, so that the sum is checked.
const NEAR: usize = 1 << 17;
/// Each entry has a small header of its own, far from the next, so a larger buffer would be filled in vain.
const DIRECTORY_BUFFER: usize = 1 << 10;

#[derive(Clone)]
pub(super) struct Region {
    source: Source,
    /// Where the whole starts in the file, and its size when unpacked.
    start: usize,
    size: usize,
    /// How much of the unpacked whole comes before this part.
    skip: usize,
    deflated: bool,
    checksum: Option<u32>,
}

impl Region {
    pub fn whole(source: &Source) -> Self {
        Self { source: source.clone(), start: 0, size: source.len(), skip: 0, deflated: false, checksum: None }
    }

    /// The files in a zip archive, by name.
    pub fn entries(source: &Source) -> io::Result<BTreeMap<String, Self>> {
        let damaged = |cause| invalid(format!("it is a zip archive that is cut short or damaged: {cause}"));
        let mut archive =
            ZipArchive::new(BufReader::with_capacity(DIRECTORY_BUFFER, source.cursor(0))).map_err(damaged)?;
        let mut entries = BTreeMap::new();
        for index in 0..archive.len() {
            let entry = archive.by_index_raw(index).map_err(damaged)?;
            let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
            let refuse = |why: &str| Err(invalid(format!("its entry {name:?} {why}")));
            let (start, packed, size) = (entry.data_start(), entry.compressed_size(), entry.size());
            let deflated = entry.compression() == CompressionMethod::DEFLATE;
            if entry.encrypted() || !(deflated || entry.compression() == CompressionMethod::STORE) {
                return refuse("is encrypted, or packed by another method than deflate");
            }
            if start.saturating_add(packed) > source.len() as u64 {
                return refuse("is cut short");
            }
            if size > packed.saturating_mul(if deflated { MAX_DEFLATE_RATIO } else { 1 }) {
                return refuse(&format!("claims {size} bytes, which its {packed} cannot hold"));
            }
            // PyTorch writes 0 when it is told to compute no sums.
            let checksum = Some(entry.crc32()).filter(|&sum| sum != 0);
            let (start, size) = (start as usize, size as usize);
            entries.insert(name, Self { source: source.clone(), start, size, skip: 0, deflated, checksum });
        }
        Ok(entries)
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    pub fn len(&self) -> usize {
        self.size - self.skip
    }

    /// The bytes that have to be unpacked only to reach the first of these.
    pub fn approach(&self) -> usize {
        if self.deflated { self.skip } else { 0 }
    }

    /// All but the first `count` bytes.
    pub fn after(&self, count: usize) -> Self {
        Self { skip: self.skip + count.min(self.len()), ..self.clone() }
    }

    /// At most the first `count` bytes.
    pub fn first(&self, count: usize) -> Self {
        Self { size: self.skip + count.min(self.len()), checksum: None, ..self.clone() }
    }

    /// Reading to the end of an entry checks its sum.
    pub fn reader(&self) -> io::Result<Box<dyn Read>> {
        if !self.deflated && (self.checksum.is_none() || self.skip > NEAR) {
            return Ok(Box::new(self.source.cursor(self.start + self.skip).take(self.len() as u64)));
        }
        let packed = self.source.cursor(self.start);
        let plain: Box<dyn Read> = if self.deflated { Box::new(DeflateDecoder::new(packed)) } else { Box::new(packed) };
        let mut reader = Summed { bytes: CrcReader::new(plain).take(self.size as u64), checksum: self.checksum };
        io::copy(&mut reader.by_ref().take(self.skip as u64), &mut io::sink())?;
        Ok(Box::new(reader))
    }

    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader()?.read_to_end(&mut bytes).map(|_| bytes)
    }
}

struct Summed {
    bytes: io::Take<CrcReader<Box<dyn Read>>>,
    checksum: Option<u32>,
}

impl Read for Summed {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(out)?;
        if self.bytes.limit() == 0 && self.checksum.is_some_and(|sum| sum != self.bytes.get_ref().crc().sum()) {
            return Err(invalid("it is damaged: a checksum does not match".into()));
        }
        Ok(count)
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
            .compression_method(CompressionMethod::STORE);
        self.0.start_file(name, options.with_alignment(64).large_file(bytes >= 1 << 31))?;
        Ok(&mut self.0)
    }

    pub fn finish(self) -> io::Result<()> {
        Ok(self.0.finish().map(drop)?)
    }
}
