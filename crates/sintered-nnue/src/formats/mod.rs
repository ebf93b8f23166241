//! Files of chess positions: reading, filtering, writing, shuffling and interleaving them.
//!
//! Every reader checks all that it reads, and holds little of the file at a time. An error names the file, and the byte
//! offset or the line.
//!
//! ```
//! use sintered_nnue::SelfPlay;
//! use sintered_nnue::formats::{Filter, Format, Reader, Writer};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("games.binpack");
//! let mut writer = Writer::create(&path, Format::Binpack)?;
//! SelfPlay::new(2, 0).for_each(|entry| writer.write(entry))?;
//! writer.finish()?;
//!
//! let (filter, mut quiet) = (Filter::usual(Format::Binpack), Vec::new());
//! let mut reader = Reader::open(&path, Format::Binpack)?;
//! reader.for_each(|entry| quiet.extend(filter.keeps(entry).then(|| entry.position())))?;
//! assert!(quiet.iter().all(|position| !position.board().in_check()));
//! # Ok::<(), sintered::Error>(())
//! ```

// Within this module, a *unit* is what a format stores as one piece: a record, a line or a game.

mod binpack;
mod detect;
mod entry;
mod filter;
mod input;
mod marlin;
mod mix;
mod reader;
mod text;
mod viri;
mod writer;

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use sintered::{Error, Result};

pub use self::entry::FileEntry;
pub use self::filter::Filter;
pub(crate) use self::input::{FileCursor, InputFile};
pub use self::mix::Mixer;
pub use self::reader::Reader;
pub use self::writer::Writer;
use crate::error::in_file;

/// No game is longer than this many bytes, in either format that holds games.
const MAX_GAME: usize = 64 + 4 * MAX_PLIES;
const MAX_PLIES: usize = 1 << 16;

/// A format for chess positions. It is parsed from its name or one of its extensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// bulletformat: 32 bytes a position, as the mover sees it. `.bf`, `.bullet` or `.bulletformat`.
    Bullet,
    /// marlinformat: 32 bytes a position, with rights and counters. `.mf`, `.marlin` or `.marlinformat`.
    Marlin,
    /// Lines of `FEN | score | result`, from White's side. `.txt` or `.text`.
    Text,
    /// viriformat: games, at 4 bytes a position. `.vf`, `.viri` or `.viriformat`.
    Viri,
    /// Stockfish's binpack: games, at about 2.5 bytes a position. `.binpack`.
    Binpack,
}

impl Format {
    /// Each format with its names. The first is the one that is displayed.
    const NAMES: [(Self, &[&str]); 5] = [
        (Self::Bullet, &["bulletformat", "bullet", "bf"]),
        (Self::Marlin, &["marlinformat", "marlin", "mf"]),
        (Self::Text, &["text", "txt"]),
        (Self::Viri, &["viriformat", "viri", "vf"]),
        (Self::Binpack, &["binpack"]),
    ];

    /// The format that a file's extension stands for, in any letter case.
    ///
    /// # Errors
    /// If it stands for none. `.bin` and `.data` are used for several.
    pub fn of(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let format = path.extension().and_then(|extension| extension.to_str()?.parse().ok());
        let advice = "use .bf, .mf, .txt, .vf or .binpack, or name the format";
        format.ok_or_else(|| {
            let hint = Self::detect(path).map(|format| format!(", but it looks like {format}")).unwrap_or_default();
            in_file(path, format!("its extension does not tell its format{hint}; {advice}"))
        })
    }

    /// Whether it holds games with their moves, and not single positions.
    pub fn has_moves(self) -> bool {
        matches!(self, Self::Viri | Self::Binpack)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        for (format, names) in Self::NAMES {
            if names.iter().any(|known| known.eq_ignore_ascii_case(name)) {
                return Ok(format);
            }
        }
        let known = Self::NAMES.map(|(_, names)| names[0]).join(", ");
        Err(Error::other(format!("{name:?} is not one of the formats: {known}")))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1[0])
    }
}

/// What is wrong with a game.
struct GameError {
    /// How many bytes into the game the damage is.
    offset: usize,
    cause: String,
}

impl GameError {
    #[cold]
    fn at(offset: usize, cause: impl Into<String>) -> Self {
        Self { offset, cause: cause.into() }
    }
}
