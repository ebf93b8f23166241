//! One reader for every format.

use std::fmt;
use std::io;
use std::path::Path;

use sintered::Result;

use super::{FileEntry, Format, InputFile, MAX_GAME, binpack, marlin, text, viri};
use crate::chess::Position;

/// Reads a file from start to end, in a small and fixed amount of memory.
pub struct Reader {
    pub(super) input: InputFile,
    pub(super) format: Format,
}

impl Reader {
    /// Opens a file or a pipe.
    ///
    /// # Errors
    /// If it cannot be opened, it is in another format, or its size shows that it is cut.
    pub fn open(path: impl AsRef<Path>, format: Format) -> Result<Self> {
        Self::of(InputFile::open(path.as_ref())?, format)
    }

    /// Reads from memory. Errors call the bytes `name`.
    pub fn from_bytes(name: &str, bytes: Vec<u8>, format: Format) -> Result<Self> {
        let size = bytes.len() as u64;
        Self::of(InputFile::new(Path::new(name), Box::new(io::Cursor::new(bytes)), Some(size)), format)
    }

    fn of(mut input: InputFile, format: Format) -> Result<Self> {
        format.check_start(&mut input)?;
        Ok(Self { input, format })
    }

    /// Shows `visit` the next position or, in a format with moves, each position of the next game. Returns whether
    /// there was one.
    ///
    /// # Errors
    /// If the file is cut or corrupt there, or a move is illegal. `visit` may have seen the game's earlier positions.
    #[inline]
    pub fn read(&mut self, visit: impl FnMut(&FileEntry<'_>)) -> Result<bool> {
        Ok(self.format.read(&mut self.input, visit)?.is_some())
    }

    /// Shows `visit` every position that is left. It fails as [`read`](Self::read) does.
    pub fn for_each(&mut self, mut visit: impl FnMut(&FileEntry<'_>)) -> Result<()> {
        while self.read(&mut visit)? {}
        Ok(())
    }

    /// How many bytes have been read.
    pub fn offset(&self) -> u64 {
        self.input.cursor.offset
    }

    /// The size of the file, unless it is a pipe.
    pub fn size(&self) -> Option<u64> {
        self.input.size()
    }
}

impl Format {
    /// How many bytes a position takes, if that is fixed.
    pub(crate) fn record_size(self) -> Option<usize> {
        matches!(self, Self::Bullet | Self::Marlin).then_some(32)
    }

    /// Decodes the next record, line or game, and gives its bytes.
    #[inline(always)]
    pub(crate) fn read(self, input: &mut InputFile, mut visit: impl FnMut(&FileEntry<'_>)) -> Result<Option<&[u8]>> {
        let labelled = match self {
            Self::Bullet => {
                let decode = |bytes: &_| Position::decode(bytes).map(|position| visit(&FileEntry::from(&position)));
                return Ok(input.record(decode)?.map(|((), bytes)| bytes));
            }
            Self::Marlin => input.record(marlin::decode)?,
            Self::Text => input.line_skipping(text::holds_no_position, text::parse)?,
            Self::Viri if input.peek(1)?.is_empty() => None,
            Self::Viri => {
                let decoded = viri::decode(input.peek(MAX_GAME)?, visit);
                return input.take_game(decoded).map(Some);
            }
            Self::Binpack => return binpack::read(input, visit),
        };
        Ok(labelled.map(|(labelled, bytes)| {
            visit(&labelled.entry());
            bytes
        }))
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("format", &self.format).field("offset", &self.offset()).finish_non_exhaustive()
    }
}
