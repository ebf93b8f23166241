//! Taking numbers and runs of bytes off the front of a slice or of a file.

use std::io;

use super::invalid;
use super::region::Region;

/// What is left to read.
pub(super) struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    pub fn take(&mut self, count: usize) -> io::Result<&'a [u8]> {
        let there = self.0.len();
        self.0.split_off(..count).ok_or_else(|| cut_short(count, there))
    }

    pub fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        Ok(*self.take(N)?.first_chunk().expect("that many were taken"))
    }

    /// An unsigned little-endian number of up to 8 bytes.
    pub fn number(&mut self, width: usize) -> io::Result<usize> {
        let number = self.take(width)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
        Ok(usize::try_from(number).unwrap_or(usize::MAX))
    }

    /// A length of `width` bytes, and then that many bytes.
    pub fn counted(&mut self, width: usize) -> io::Result<&'a [u8]> {
        self.number(width).and_then(|count| self.take(count))
    }
}

/// What is left to read of a file, for formats that have a header before each tensor.
pub(super) struct Rest(pub Region);

impl Rest {
    /// The next `count` bytes, which are not read.
    pub fn take(&mut self, count: usize) -> io::Result<Region> {
        if count > self.0.len() {
            return Err(cut_short(count, self.0.len()));
        }
        let taken = self.0.first(count);
        self.0 = self.0.after(count);
        Ok(taken)
    }

    /// As [`Bytes::number`].
    pub fn number(&mut self, width: usize) -> io::Result<usize> {
        Bytes(&self.take(width)?.to_vec()?).number(width)
    }
}

fn cut_short(needed: usize, there: usize) -> io::Error {
    invalid(format!("it is cut short: {needed} bytes are needed, but {there} follow"))
}
