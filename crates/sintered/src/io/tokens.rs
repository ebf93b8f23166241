//! Files that are one long run of token ids.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use super::bytes::Bytes;
use super::encoding::{Encoding, Scalar};
use super::region::Region;
use super::source::Source;
use super::stored::{Stored, row_major};
use super::{format, invalid, npy};
use crate::atomic;
use crate::{Error, Result, Tensor};

/// The header of an llm.c shard is 256 `i32`: one of these numbers, a version, and the count of tokens.
const SHARDS: [(u32, TokenFormat); 2] = [(20_240_520, TokenFormat::U16), (20_240_801, TokenFormat::U32)];
const SHARD_HEADER_BYTES: usize = 1024;

/// How files of gzip, Zstandard, xz and Parquet start.
const PACKED: [&[u8]; 4] = [b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0", b"PAR1"];

/// How a file without a header spells each token id. Both are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TokenFormat {
    /// Two bytes, for up to 65,536 different tokens.
    U16,
    /// Four bytes.
    U32,
}

impl TokenFormat {
    fn scalar(self) -> Scalar {
        if self == Self::U16 { Scalar::U16 } else { Scalar::U32 }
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
            _ => out.write_all(&token.to_le_bytes()[..format.scalar().size()]),
        })
    });
    written.map_err(|cause| Error::file(path, cause))
}

#[derive(Clone)]
pub(crate) struct TokenFile(Stored);

impl TokenFile {
    pub fn open(path: &Path, format: TokenFormat) -> Result<Self> {
        let source = Source::open(path)?;
        let tokens = Self::list(&source, format).map_err(|cause| Error::file(path, cause))?;
        source.wait_until_changes_show();
        Ok(Self(tokens))
    }

    fn list(source: &Source, format: TokenFormat) -> io::Result<Stored> {
        let head = source.head()?;
        if head.starts_with(npy::MAGIC) {
            let array = npy::array(&Region::whole(source))?;
            return match (array.dtype(), array.shape()) {
                (dtype, [_]) if dtype.is_integer() => Ok(array),
                (dtype, shape) => Err(invalid(format!("it holds {dtype}{shape:?}, not a vector of integers"))),
            };
        }
        if let Some(cause) = format::stand_in(&head) {
            return Err(invalid(cause.into()));
        }
        let (format, values, count) = match SHARDS.iter().find(|shard| head.starts_with(&shard.0.to_le_bytes())) {
            Some(&(_, format)) => {
                let count = Bytes(&Bytes(&head).take(SHARD_HEADER_BYTES)?[8..]).number(4)?;
                let values = Region::whole(source).after(SHARD_HEADER_BYTES);
                if values.len() / format.scalar().size() > count {
                    return Err(invalid(format!("it is too long: its header says that it has {count} tokens")));
                }
                (format, values, count)
            }
            None => {
                check_plain_ids(source, &head, format)?;
                (format, Region::whole(source), source.len().div_ceil(format.scalar().size()))
            }
        };
        Stored::new(values, Encoding::little(format.scalar()), row_major(&[count])?)
    }

    pub fn len(&self) -> usize {
        self.0.shape()[0]
    }

    /// `count` tokens from `start`, as integers of some width.
    pub fn read(&self, start: usize, count: usize) -> Result<Tensor> {
        self.0.run(start, count)?.read_as(self.0.dtype(), "tokens")
    }
}

/// Any bytes are some ids, so a file of another kind would be trained on without a word. This refuses the common ones.
fn check_plain_ids(source: &Source, head: &[u8], format: TokenFormat) -> io::Result<()> {
    let cause = if is_text(head) {
        "it is text, not token ids; tokenize it, and write the ids with `io::write_tokens`"
    } else if PACKED.iter().any(|magic| head.starts_with(magic)) {
        "it is compressed or a Parquet table, not plain token ids; unpack it first"
    } else if format::list_one(source).is_ok() {
        "it is a file of tensors, not plain token ids; save the ids as one NumPy vector, or with `io::write_tokens`"
    } else if format == TokenFormat::U16 && source.len().is_multiple_of(4) && are_wide_ids(head) {
        "every second id is nearly 0, so its ids take four bytes; open it as `TokenFormat::U32`"
    } else {
        return Ok(());
    };
    Err(invalid(cause.into()))
}

/// Whether `head` is words or numbers in UTF-8. It may end inside a character.
fn is_text(head: &[u8]) -> bool {
    let text = head.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let is_printable = text.len() + 4 > head.len() && text.chars().all(|c| c.is_whitespace() || !c.is_control());
    is_printable && text.matches([' ', ',', '\n', '，', '。']).count() >= 4
}

/// Whether `head` looks like varied `u32` ids below 2¹⁸, which covers the largest vocabularies.
fn are_wide_ids(head: &[u8]) -> bool {
    let ids: BTreeSet<_> = head.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect();
    let is_varied = ids.iter().map(|id| id & 0xffff).collect::<BTreeSet<_>>().len() >= 16;
    is_varied && ids.last().is_some_and(|&largest| largest < 1 << 18)
}
