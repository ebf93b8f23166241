//! One writer for every format.

use std::io::Write;
use std::path::{Path, PathBuf};

use sintered::Result;
use sintered::atomic::Draft;

use super::{FileEntry, Format, MAX_PLIES, binpack, marlin, viri};
use crate::GameResult;
use crate::chess::Board;
use crate::error::{InFile, in_file};
use crate::existing::IfExists;

/// A binpack's chunk is closed once it has this many bytes, as Stockfish's are.
const CHUNK: usize = 1 << 20;

/// Writes a file of positions. Nothing is at its path, and nothing there is changed, until [`finish`](Self::finish).
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    file: Draft,
    if_exists: IfExists,
    format: Format,
    /// The record, line or game that is being encoded.
    unit: Vec<u8>,
    /// If that is a game, how many plies it has, and the board and the outcome of an entry that would carry it on.
    plies: usize,
    next: Option<(Board, GameResult)>,
    encoder: binpack::ChainEncoder,
    chunk: Vec<u8>,
}

impl Writer {
    /// Starts a new file.
    ///
    /// # Errors
    /// If a file that is not empty is there already, or the folder cannot be written to.
    pub fn create(path: impl AsRef<Path>, format: Format) -> Result<Self> {
        Self::start(path.as_ref(), format, IfExists::Refuse)
    }

    /// As [`create`](Self::create), for a file that replaces any that is there.
    pub fn overwrite(path: impl AsRef<Path>, format: Format) -> Result<Self> {
        Self::start(path.as_ref(), format, IfExists::Replace)
    }

    pub(super) fn start(path: &Path, format: Format, if_exists: IfExists) -> Result<Self> {
        if_exists.check(path)?;
        Ok(Self {
            path: path.into(),
            file: Draft::new(path).in_file(path)?,
            if_exists,
            format,
            unit: Vec::new(),
            plies: 0,
            next: None,
            encoder: binpack::ChainEncoder::default(),
            chunk: Vec::new(),
        })
    }

    /// Adds a position. In a format with moves, one that follows from the last is stored as a ply of the same game.
    ///
    /// # Errors
    /// If the disk is full, or the format needs a move and the entry has none.
    pub fn write(&mut self, entry: &FileEntry<'_>) -> Result<()> {
        match self.format {
            Format::Bullet => entry.position().encode(&mut self.unit),
            Format::Marlin => marlin::encode(entry, &mut self.unit),
            Format::Text => write!(self.unit, "{entry}")?,
            Format::Viri | Format::Binpack => return self.write_ply(entry),
        }
        self.end_unit()
    }

    /// Puts the file in its place.
    pub fn finish(mut self) -> Result<()> {
        self.end_unit()?;
        self.end_chunk()?;
        // Writing can take hours, in which another program may have taken the name.
        self.if_exists.check(&self.path)?;
        self.file.finish().in_file(&self.path)
    }

    fn write_ply(&mut self, entry: &FileEntry<'_>) -> Result<()> {
        let Some(played) = entry.played_move() else {
            let cause = format!("{} needs the move that was played, and `{entry}` has none", self.format);
            return Err(in_file(&self.path, cause));
        };
        let board = entry.board();
        let follows = self.next.as_ref().is_some_and(|(next, outcome)| *next == *board && *outcome == entry.outcome());
        if !follows || self.plies == MAX_PLIES {
            self.end_unit()?;
        }
        self.next = Some((board.after(played).in_file(&self.path)?, entry.outcome().flipped()));
        self.plies += 1;
        match self.format {
            Format::Viri => viri::encode(entry, played, &mut self.unit),
            _ => self.encoder.encode(entry, played, &mut self.unit),
        }
        Ok(())
    }

    fn end_unit(&mut self) -> Result<()> {
        if self.unit.is_empty() {
            return Ok(());
        }
        let mut unit = std::mem::take(&mut self.unit);
        if self.format == Format::Viri {
            unit.extend(viri::END);
        }
        self.write_unit(&unit)?;
        unit.clear();
        (self.unit, self.plies) = (unit, 0);
        Ok(())
    }

    /// Adds a record, line or game as a reader of the same format gave it.
    pub(super) fn write_unit(&mut self, unit: &[u8]) -> Result<()> {
        match self.format {
            Format::Binpack => {
                self.chunk.extend(unit);
                if self.chunk.len() >= CHUNK { self.end_chunk() } else { Ok(()) }
            }
            Format::Text => self.file.write_all(unit).and_then(|()| self.file.write_all(b"\n")).in_file(&self.path),
            Format::Bullet | Format::Marlin | Format::Viri => self.file.write_all(unit).in_file(&self.path),
        }
    }

    fn end_chunk(&mut self) -> Result<()> {
        if !self.chunk.is_empty() {
            for part in [&binpack::MAGIC[..], &(self.chunk.len() as u32).to_le_bytes(), &self.chunk] {
                self.file.write_all(part).in_file(&self.path)?;
            }
            self.chunk.clear();
        }
        Ok(())
    }
}
