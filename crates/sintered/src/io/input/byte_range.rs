//! A range of bytes that has not been read yet: part of a file, or part of an entry of a zip archive.

use std::io::{self, Read};

use flate2::Crc;
use flate2::read::DeflateDecoder;

use super::input_file::{FileReader, InputFile};
use crate::io::error::invalid;

/// A range that starts within this many bytes of its entry is read from the entry's start, so that the checksum is
/// checked. One that starts further in, such as a small view of a large storage, is read directly if it can be.
const MAX_SKIP_FOR_CHECKSUM: usize = 1 << 17;

/// How an entry of an archive lies in its file. By default it is not compressed and has no checksum.
#[derive(Clone, Copy, Default)]
pub(in crate::io) struct EntryFormat {
    pub is_deflated: bool,
    /// The CRC-32 of the whole entry, unpacked.
    pub checksum: Option<u32>,
}

/// The bytes from `start` up to `end` of an entry, counted after unpacking. A plain file counts as one entry.
#[derive(Clone)]
pub(in crate::io) struct ByteRange {
    file: InputFile,
    /// Where the entry starts in the file.
    entry_offset: usize,
    format: EntryFormat,
    start: usize,
    end: usize,
}

impl ByteRange {
    pub fn whole_file(file: &InputFile) -> Self {
        Self::whole_entry(file, 0, file.len(), EntryFormat::default())
    }

    /// The entry that starts at `offset` in `file`, and unpacks to `len` bytes.
    pub fn whole_entry(file: &InputFile, offset: usize, len: usize, format: EntryFormat) -> Self {
        Self { file: file.clone(), entry_offset: offset, format, start: 0, end: len }
    }

    pub fn file(&self) -> &InputFile {
        &self.file
    }

    pub fn len(&self) -> usize {
        self.end - self.start
    }

    /// How many bytes have to be unpacked only to reach the start of the range.
    pub fn bytes_to_unpack_first(&self) -> usize {
        if self.format.is_deflated { self.start } else { 0 }
    }

    /// All but the first `count` bytes.
    pub fn after(&self, count: usize) -> Self {
        Self { start: self.start + count.min(self.len()), ..self.clone() }
    }

    /// At most the first `count` bytes. Reading those never reaches the end of the entry, so it checks no checksum.
    pub fn first(&self, count: usize) -> Self {
        let format = EntryFormat { checksum: None, ..self.format };
        Self { end: self.start + count.min(self.len()), format, ..self.clone() }
    }

    /// Reading to the end of an entry checks its checksum.
    pub fn reader(&self) -> io::Result<impl Read + use<>> {
        let EntryFormat { is_deflated, checksum } = self.format;
        let checksum = checksum.filter(|_| is_deflated || self.start <= MAX_SKIP_FOR_CHECKSUM);
        let needs_earlier_bytes = is_deflated || checksum.is_some();
        let read_from = if needs_earlier_bytes { 0 } else { self.start };

        let packed = self.file.reader_at(self.entry_offset + read_from);
        let bytes = if is_deflated { Unpacker::Deflate(DeflateDecoder::new(packed)) } else { Unpacker::Plain(packed) };
        let mut reader = RangeReader { bytes, remaining: self.end - read_from, crc: Crc::new(), checksum };
        reader.discard(self.start - read_from)?;
        Ok(reader)
    }

    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        read_up_to(&mut self.reader()?, u64::MAX)
    }
}

/// The next `limit` bytes, or all that are left. The buffer grows as bytes arrive, so `limit` may come from a header.
pub(in crate::io) fn read_up_to(reader: &mut dyn Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

struct RangeReader {
    bytes: Unpacker,
    remaining: usize,
    /// The CRC of the bytes so far. It is computed only if there is a `checksum` to compare it with at the end.
    crc: Crc,
    checksum: Option<u32>,
}

enum Unpacker {
    Plain(FileReader),
    Deflate(DeflateDecoder<FileReader>),
}

impl RangeReader {
    fn discard(&mut self, mut count: usize) -> io::Result<()> {
        let mut buffer = vec![0; count.min(1 << 13)];
        while count > 0 {
            let chunk_len = count.min(buffer.len());
            self.read_exact(&mut buffer[..chunk_len])?;
            count -= chunk_len;
        }
        Ok(())
    }
}

impl Read for RangeReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let wanted = out.len().min(self.remaining);
        let count = match &mut self.bytes {
            _ if wanted == 0 => 0,
            Unpacker::Plain(reader) => reader.read(&mut out[..wanted])?,
            Unpacker::Deflate(reader) => reader.read(&mut out[..wanted])?,
        };
        self.remaining -= count;
        if let Some(checksum) = self.checksum {
            self.crc.update(&out[..count]);
            if self.remaining == 0 && self.crc.sum() != checksum {
                return Err(invalid("it is damaged: a checksum does not match".into()));
            }
        }
        Ok(count)
    }
}
