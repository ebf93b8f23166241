//! Files that are one long run of token ids.

use std::io;
use std::path::Path;

use super::encoding::{ElementType, Encoding};
use super::error::invalid;
use super::formats::{self, npy};
use super::input::{ByteRange, InputFile, SliceScanner};
use super::stored_tensor::{StoredTensor, row_major};
use crate::atomic;
use crate::{Error, Result, Tensor};

/// The header of an llm.c shard is 256 `i32`: one of these magic numbers, a version, and the count of tokens.
const LLMC_MAGIC_U16: &[u8] = &20_240_520u32.to_le_bytes();
const LLMC_MAGIC_U32: &[u8] = &20_240_801u32.to_le_bytes();
const LLMC_HEADER_BYTES: usize = 1024;
const LLMC_COUNT_OFFSET: usize = 8;

/// How files of gzip, Zstandard, xz and Parquet start.
const COMPRESSED_MAGICS: [&[u8]; 4] = [b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0", b"PAR1"];

/// How a file without a header stores each token id. Both are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TokenFormat {
    /// Two bytes, for up to 65,536 different tokens.
    U16,
    /// Four bytes.
    U32,
}

impl TokenFormat {
    fn element(self) -> ElementType {
        if self == Self::U16 { ElementType::U16 } else { ElementType::U32 }
    }
}

/// Writes token ids atomically, for a `TokenDataset`. They need not fit in memory.
///
/// # Errors
/// If an id is too large for the format, or the file cannot be written. What was at `path` before is then still there.
pub fn write_tokens(tokens: impl IntoIterator<Item = u32>, format: TokenFormat, path: impl AsRef<Path>) -> Result<()> {
    let written = atomic::replace(path.as_ref(), |out| {
        tokens.into_iter().try_for_each(|token| match format {
            TokenFormat::U16 if token > u16::MAX.into() => Err(invalid(format!("the token {token} needs `U32`"))),
            _ => out.write_all(&token.to_le_bytes()[..format.element().size()]),
        })
    });
    written.map_err(|cause| Error::file(path, cause))
}

/// An open file of token ids: a NumPy vector, a shard of llm.c, or plain ids without a header.
#[derive(Clone)]
pub(crate) struct TokenFile(StoredTensor);

impl TokenFile {
    /// `format` matters only if the file has no header.
    pub fn open(path: &Path, format: TokenFormat) -> Result<Self> {
        let file = InputFile::open(path)?;
        let tokens = locate_tokens(&file, format).map_err(|cause| Error::file(path, cause))?;
        file.wait_until_changes_show();
        Ok(Self(tokens))
    }

    pub fn len(&self) -> usize {
        self.0.shape()[0]
    }

    /// `count` tokens from `start`, as integers of some width.
    pub fn read(&self, start: usize, count: usize) -> Result<Tensor> {
        self.0.narrow(start, count)?.read_as(self.0.dtype(), "tokens")
    }
}

fn locate_tokens(file: &InputFile, format: TokenFormat) -> io::Result<StoredTensor> {
    let head = file.head()?;
    if head.starts_with(npy::MAGIC) {
        let array = npy::array(&ByteRange::whole_file(file))?;
        return match (array.dtype(), array.shape()) {
            (dtype, [_]) if dtype.is_integer() => Ok(array),
            (dtype, shape) => Err(invalid(format!("it holds {dtype}{shape:?}, not a vector of integers"))),
        };
    }
    if head.starts_with(LLMC_MAGIC_U16) {
        return llmc_shard(file, &head, TokenFormat::U16);
    }
    if head.starts_with(LLMC_MAGIC_U32) {
        return llmc_shard(file, &head, TokenFormat::U32);
    }
    check_plain_ids(file, &head, format)?;
    vector_of_ids(ByteRange::whole_file(file), format, file.len().div_ceil(format.element().size()))
}

fn llmc_shard(file: &InputFile, head: &[u8], format: TokenFormat) -> io::Result<StoredTensor> {
    let header = SliceScanner(head).take(LLMC_HEADER_BYTES)?;
    let count = SliceScanner(&header[LLMC_COUNT_OFFSET..]).number(4)?;
    let values = ByteRange::whole_file(file).after(LLMC_HEADER_BYTES);
    if values.len() / format.element().size() > count {
        return Err(invalid(format!("it is too long: its header says that it has {count} tokens")));
    }
    vector_of_ids(values, format, count)
}

fn vector_of_ids(values: ByteRange, format: TokenFormat, count: usize) -> io::Result<StoredTensor> {
    StoredTensor::new(values, Encoding::little_endian(format.element()), row_major(&[count])?)
}

/// Any bytes can be read as ids, so a file of another kind would be trained on with no error. This refuses the common
/// ones.
fn check_plain_ids(file: &InputFile, head: &[u8], format: TokenFormat) -> io::Result<()> {
    let cause = if let Some(cause) = formats::failed_download(head) {
        cause
    } else if is_text(head) {
        "it is text, not token ids; tokenize it, and write the ids with `io::write_tokens`"
    } else if COMPRESSED_MAGICS.iter().any(|magic| head.starts_with(magic)) {
        "it is compressed or a Parquet table, not plain token ids; unpack it first"
    } else if formats::list_single_file(file).is_ok() {
        "it is a file of tensors, not plain token ids; save the ids as one NumPy vector, or with `io::write_tokens`"
    } else if format == TokenFormat::U16 && file.len().is_multiple_of(4) && are_wide_ids(head) {
        "every second id is nearly 0, so its ids take four bytes; open it as `TokenFormat::U32`"
    } else {
        return Ok(());
    };
    Err(invalid(cause.into()))
}

/// Whether `head` is words or numbers in UTF-8. It may end inside a character.
fn is_text(head: &[u8]) -> bool {
    let text = head.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    if text.len() + 4 <= head.len() {
        return false;
    }
    let mut separators = 0;
    for character in text.chars() {
        if character.is_control() && !character.is_whitespace() {
            return false;
        }
        separators += usize::from(matches!(character, ' ' | ',' | '\n' | '，' | '。'));
    }
    separators >= 4
}

/// Whether `head` looks like varied `u32` ids below 2¹⁸, which covers the largest vocabularies.
fn are_wide_ids(head: &[u8]) -> bool {
    const FEWEST_DISTINCT: usize = 16;
    let mut distinct_low_halves = Vec::new();
    for &bytes in head.as_chunks().0 {
        let id = u32::from_le_bytes(bytes);
        if id >= 1 << 18 {
            return false;
        }
        let low_half = id as usize & 0xffff;
        if !distinct_low_halves.contains(&low_half) {
            distinct_low_halves.push(low_half);
        }
    }
    distinct_low_halves.len() >= FEWEST_DISTINCT
}
