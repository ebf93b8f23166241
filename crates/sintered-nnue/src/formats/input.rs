//! A file that is read through a buffer, and knows its offset for errors and for resuming.

use std::fmt::Display;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use sintered::{Error, Result};

use super::GameError;
use crate::error::{InFile, in_file};

const MIN_BUFFER: usize = 1 << 16;
const MAX_LINE: usize = 4096;

pub(crate) trait ReadSeek: Read + Seek + Send {}
impl<T: Read + Seek + Send> ReadSeek for T {}

/// A point between two records, lines or games.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FileCursor {
    pub offset: u64,
    /// In text, how many lines lie before it. In a binpack, where its chunk ends.
    pub context: u64,
}

pub(crate) struct InputFile {
    path: PathBuf,
    bytes: Box<dyn ReadSeek>,
    /// Unknown for a pipe.
    size: Option<u64>,
    buffer: Vec<u8>,
    /// The part of the buffer that is read from the file and not yet taken.
    start: usize,
    end: usize,
    ended: bool,
    pub cursor: FileCursor,
}

impl InputFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).in_file(path)?;
        let metadata = file.metadata().in_file(path)?;
        if metadata.is_dir() {
            return Err(in_file(path, "is a folder, not a file"));
        }
        Ok(Self::new(path, Box::new(file), metadata.is_file().then_some(metadata.len())))
    }

    pub fn new(path: &Path, bytes: Box<dyn ReadSeek>, size: Option<u64>) -> Self {
        let (buffer, cursor) = (Vec::new(), FileCursor::default());
        Self { path: path.into(), bytes, size, buffer, start: 0, end: 0, ended: false, cursor }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> Option<u64> {
        self.size
    }

    /// The size of a file that can be read more than once.
    pub fn known_size(&self) -> Result<u64> {
        self.size.ok_or_else(|| in_file(&self.path, "is not a plain file, and its size is needed"))
    }

    /// Refuses at once a file that would fail only at its end.
    pub fn check_records(&self, record: usize) -> Result<()> {
        let Some(size) = self.size else { return Ok(()) };
        match size % record as u64 {
            0 => Ok(()),
            rest => Err(self.cut_record(size - rest, rest as usize, record)),
        }
    }

    pub fn seek(&mut self, cursor: FileCursor) -> Result<()> {
        self.bytes.seek(SeekFrom::Start(cursor.offset)).in_file(&self.path)?;
        (self.start, self.end) = (0, 0);
        self.ended = false;
        self.cursor = cursor;
        Ok(())
    }

    /// The next `count` bytes, or all that are left.
    #[inline(always)]
    pub fn peek(&mut self, count: usize) -> Result<&[u8]> {
        if self.end - self.start < count && !self.ended {
            self.refill(count)?;
        }
        Ok(&self.buffer[self.start..self.end.min(self.start + count)])
    }

    /// Steps over bytes that have been peeked at, and gives them.
    #[inline]
    pub fn take(&mut self, count: usize) -> &[u8] {
        self.start += count;
        self.cursor.offset += count as u64;
        &self.buffer[self.start - count..self.start]
    }

    #[cold]
    fn refill(&mut self, count: usize) -> Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        // A small file needs room only for itself, and for one more byte to find its end by.
        let whole_file = self.size.and_then(|size| usize::try_from(size).ok()?.checked_add(1)).unwrap_or(usize::MAX);
        let wanted = (2 * count).max(MIN_BUFFER).min(whole_file);
        self.buffer.resize(wanted.max(self.buffer.len()), 0);
        while self.end < count && !self.ended {
            match self.bytes.read(&mut self.buffer[self.end..]) {
                Ok(read) => (self.end, self.ended) = (self.end + read, read == 0),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(self.error_at(self.end, error)),
            }
        }
        Ok(())
    }

    /// Decodes the next record of a fixed size, and gives it with its bytes.
    #[inline(always)]
    pub fn record<const N: usize, T, E: Display>(
        &mut self,
        decode: impl FnOnce(&[u8; N]) -> Result<T, E>,
    ) -> Result<Option<(T, &[u8])>> {
        let bytes = self.peek(N)?;
        match (bytes.first_chunk().map(decode), bytes.len()) {
            (Some(Ok(value)), _) => Ok(Some((value, self.take(N)))),
            (Some(Err(cause)), _) => Err(self.error_at(0, cause)),
            (None, 0) => Ok(None),
            (None, left) => Err(self.cut_record(self.cursor.offset, left, N)),
        }
    }

    /// Parses the next line that is neither blank nor a `#` comment, and gives it with its bytes, without the ending.
    pub fn line<T>(&mut self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<(T, &[u8])>> {
        self.line_skipping(|_| false, parse)
    }

    /// As [`line`](Self::line), passing over the lines for which `skip` is true too.
    pub fn line_skipping<T>(
        &mut self,
        skip: impl Fn(&str) -> bool,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<(T, &[u8])>> {
        loop {
            let bytes = self.peek(MAX_LINE + 2)?;
            if bytes.is_empty() {
                return Ok(None);
            }
            let length = bytes.iter().position(|byte| matches!(byte, b'\n' | b'\r')).unwrap_or(bytes.len());
            let ending = if bytes[length..].starts_with(b"\r\n") { 2 } else { usize::from(length < bytes.len()) };
            // Files that were joined have a byte-order mark in the middle.
            let mark = if bytes.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
            let parsed = match str::from_utf8(&bytes[mark..length]).map(str::trim) {
                _ if length > MAX_LINE => Err(format!("it is longer than {MAX_LINE} bytes")),
                Ok(line) if line.is_empty() || line.starts_with('#') || skip(line) => {
                    self.take(length + ending);
                    self.cursor.context += 1;
                    continue;
                }
                Ok(line) if !line.contains('\0') => parse(line),
                _ => Err("it is not UTF-8 text; save the file as UTF-8".to_owned()),
            };
            self.cursor.context += 1;
            return match parsed {
                Ok(value) => Ok(Some((value, &self.take(length + ending)[mark..length]))),
                Err(cause) => Err(in_file(&self.path, format_args!("line {}: {cause}", self.cursor.context))),
            };
        }
    }

    /// Steps over a game and gives its bytes, if `decoded` is its length. Otherwise it says where the game is damaged.
    #[inline]
    pub(super) fn take_game(&mut self, decoded: Result<usize, GameError>) -> Result<&[u8]> {
        match decoded {
            Ok(length) => Ok(self.take(length)),
            Err(GameError { offset, cause }) => Err(self.error_at(offset, cause)),
        }
    }

    /// An error at this many bytes past the cursor.
    #[cold]
    pub fn error_at(&self, ahead: usize, cause: impl Display) -> Error {
        in_file(&self.path, format_args!("byte offset {}: {cause}", self.cursor.offset + ahead as u64))
    }

    fn cut_record(&self, offset: u64, left: usize, size: usize) -> Error {
        in_file(
            &self.path,
            format_args!("byte offset {offset}: the file is cut: its last record has {left} of {size} bytes"),
        )
    }
}
