//! Taking numbers and runs of bytes off the front of a slice or of a file.

use std::io;

use super::byte_range::ByteRange;
use crate::io::error::invalid;

/// Holds what is left of a slice.
pub(in crate::io) struct SliceScanner<'a>(pub &'a [u8]);

impl<'a> SliceScanner<'a> {
    pub fn take(&mut self, count: usize) -> io::Result<&'a [u8]> {
        let available = self.0.len();
        self.0.split_off(..count).ok_or_else(|| cut_short(count, available))
    }

    pub fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        Ok(*self.take(N)?.first_chunk().expect("that many were taken"))
    }

    /// An unsigned little-endian number of `width` bytes, which is at most 8.
    pub fn number(&mut self, width: usize) -> io::Result<usize> {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(self.take(width)?);
        Ok(usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX))
    }

    /// Takes a length of `width` bytes, and then gives that many bytes.
    pub fn length_prefixed(&mut self, width: usize) -> io::Result<&'a [u8]> {
        let count = self.number(width)?;
        self.take(count)
    }
}

/// Holds what is left of a file, for formats that have a header before each tensor.
pub(in crate::io) struct RangeScanner(pub ByteRange);

impl RangeScanner {
    /// The next `count` bytes, which are not read.
    pub fn take(&mut self, count: usize) -> io::Result<ByteRange> {
        if count > self.0.len() {
            return Err(cut_short(count, self.0.len()));
        }
        let taken = self.0.first(count);
        self.0 = self.0.after(count);
        Ok(taken)
    }

    /// As [`SliceScanner::number`].
    pub fn number(&mut self, width: usize) -> io::Result<usize> {
        SliceScanner(&self.take(width)?.to_vec()?).number(width)
    }
}

fn cut_short(needed: usize, available: usize) -> io::Error {
    invalid(format!("it is cut short: {needed} bytes are needed, but {available} follow"))
}
