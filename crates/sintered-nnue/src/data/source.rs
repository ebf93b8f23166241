//! [`Data`]: which positions there are to train on.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use sintered::Result;

use super::checksum::{Checksum, checksum_of_file, checksum_of_labels};
use super::interleave::InterleavedReader;
use super::part::{DataPart, PartContents, Predicate};
use crate::Sample;
use crate::chess::Position;
use crate::error::{InFile, ensure};
use crate::formats::{FileCursor, FileEntry, Filter, Format, InputFile};

/// The most positions that a shuffle buffer may hold.
const MAX_BUFFER: usize = 1 << 31;

/// Positions to train on: files of any size, or a list in memory.
///
/// A pass reads all the files side by side, each at a pace that brings them to their ends together. Training makes
/// pass after pass, through a [shuffle buffer](Self::shuffle_buffer).
#[derive(Clone)]
pub struct Data<P> {
    pub(super) parts: Vec<DataPart<P>>,
    pub(super) buffer_size: usize,
}

impl Data<Position> {
    /// Chess files, each in the format of its extension, with the [usual filter](Filter::usual) for that.
    ///
    /// # Errors
    /// If one cannot be opened, has an unknown extension, is in another format than that, or has a size that shows it
    /// to be cut.
    pub fn chess(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        paths.into_iter().try_fold(Self::default(), |data, path| {
            let format = Format::of(&path)?;
            let filter = Filter::usual(format);
            Ok(data.and(Self::chess_file(path, format, move |entry| filter.keeps(entry))?))
        })
    }

    /// The entries of a chess file for which `keep` is true. It fails as [`chess`](Self::chess) does.
    pub fn chess_file(
        path: impl AsRef<Path>,
        format: Format,
        keep: impl Fn(&FileEntry<'_>) -> bool + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut input = InputFile::open(path.as_ref())?;
        format.check_start(&mut input)?;
        let decode = move |input: &mut InputFile, out: &mut Vec<Position>| {
            let mut seen = 0;
            let bytes = format.read(input, |entry| {
                seen += 1;
                if keep(entry) {
                    out.push(entry.position());
                }
            })?;
            Ok(bytes.map(|_| seen))
        };
        DataPart::of_file(&input, format.record_size(), decode).map(Self::of)
    }
}

impl<P: Sample> Data<P> {
    /// A file of your own records, each of `N` bytes. An error from `decode` is given the file's name and the offset.
    ///
    /// # Errors
    /// If it cannot be opened, or does not hold whole records.
    pub fn records<const N: usize>(
        path: impl AsRef<Path>,
        decode: impl Fn(&[u8; N]) -> Result<P, String> + Send + Sync + 'static,
    ) -> Result<Self> {
        const { assert!(N > 0, "a record has at least one byte") };
        let input = InputFile::open(path.as_ref())?;
        input.check_records(N)?;
        let decode_record = move |input: &mut InputFile, out: &mut Vec<P>| {
            let Some((position, _)) = input.record(&decode)? else { return Ok(None) };
            out.push(position);
            Ok(Some(1))
        };
        DataPart::of_file(&input, Some(N), decode_record).map(Self::of)
    }

    /// A text file with a position on each line. `parse` is given the lines trimmed, and none that is blank or starts
    /// with `#`. Its error is given the file's name and the line.
    ///
    /// # Errors
    /// If it cannot be opened.
    pub fn lines(
        path: impl AsRef<Path>,
        parse: impl Fn(&str) -> Result<P, String> + Send + Sync + 'static,
    ) -> Result<Self> {
        let decode_line = move |input: &mut InputFile, out: &mut Vec<P>| {
            let Some((position, _)) = input.line(&parse)? else { return Ok(None) };
            out.push(position);
            Ok(Some(1))
        };
        DataPart::of_file(&InputFile::open(path.as_ref())?, None, decode_line).map(Self::of)
    }

    fn of(part: DataPart<P>) -> Self {
        Self { parts: vec![part], ..Self::default() }
    }

    /// These positions and those of `other`, interleaved.
    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.parts.extend(other.parts);
        self
    }

    /// Only the positions for which `keep` is true.
    #[must_use]
    pub fn filter(mut self, keep: impl Fn(&P) -> bool + Send + Sync + 'static) -> Self {
        let keep: Predicate<P> = Arc::new(keep);
        self.parts.iter_mut().for_each(|part| part.filters.push(keep.clone()));
        self
    }

    /// How many positions are shuffled together: 1,048,576 by default, and at most 2³¹. With 0 they come in order.
    ///
    /// The batches of one buffer are trained on while the next is filled, so twice this many are in memory.
    #[must_use]
    pub fn shuffle_buffer(self, positions: usize) -> Self {
        Self { buffer_size: positions, ..self }
    }

    /// The first `count` positions of a pass, or all if there are fewer.
    ///
    /// # Errors
    /// If a file is corrupt.
    pub fn first(&self, count: usize) -> Result<Vec<P>> {
        self.clone().hold_out(count)
    }

    /// Takes `count` positions from the starts of the files, for validation. Training sees none of their games.
    ///
    /// # Errors
    /// If a file is corrupt.
    pub fn hold_out(&mut self, count: usize) -> Result<Vec<P>> {
        let mut reader = InterleavedReader::open(&self.parts)?;
        let mut positions = Vec::new();
        while positions.len() < count && !reader.has_ended() {
            reader.read_turn(&mut positions)?;
        }
        positions.truncate(count);
        for (part, cursor) in self.parts.iter_mut().zip(reader.cursors()) {
            part.start = cursor;
        }
        Ok(positions)
    }

    /// About where each part is after this many positions. Unless all have records of a fixed size, that cannot be
    /// known without reading them, and it gives their starts.
    pub(super) fn cursors_after(&self, positions: u128) -> Vec<FileCursor> {
        let total_records: Option<u64> = self.parts.iter().map(DataPart::record_count).sum();
        let cursor_in = |part: &DataPart<P>| {
            let total = u128::from(total_records?);
            let into_pass = positions.checked_rem(total)?;
            let skipped = (u128::from(part.record_count()?) * into_pass / total) as u64;
            Some(FileCursor { offset: part.start.offset + skipped * part.stride?, context: 0 })
        };
        self.parts.iter().map(|part| cursor_in(part).unwrap_or(part.start)).collect()
    }

    /// What must be the same for a run to resume. The files may move to another folder.
    pub(crate) fn fingerprint(&self) -> String {
        let describe = |part: &DataPart<P>| format!("{} from {} to {}", part.name(), part.start.offset, part.end);
        let parts: Vec<String> = self.parts.iter().map(describe).collect();
        format!("{}, shuffled by {}", parts.join(", "), self.buffer_size)
    }

    /// What the [fingerprint](Self::fingerprint) cannot see: the contents of each part.
    pub(crate) fn checksums(&self) -> Result<Vec<Checksum>> {
        let checksum = |part: &DataPart<P>| {
            let crc32c = match &part.contents {
                PartContents::File(_) => {
                    checksum_of_file(&part.path, part.end, self.parts.len()).in_file(&part.path)?
                }
                PartContents::Memory(positions) => checksum_of_labels(positions),
            };
            Ok(Checksum { name: part.name(), crc32c })
        };
        self.parts.iter().map(checksum).collect()
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.parts.is_empty(), "there is no data to train on");
        let size = self.buffer_size;
        ensure!(size <= MAX_BUFFER, "a shuffle buffer holds at most {MAX_BUFFER} positions, not {size}");
        Ok(())
    }
}

/// No positions.
impl<P> Default for Data<P> {
    fn default() -> Self {
        Self { parts: Vec::new(), buffer_size: 1 << 20 }
    }
}

impl<P: Sample> From<Vec<P>> for Data<P> {
    fn from(positions: Vec<P>) -> Self {
        Self::of(DataPart::in_memory(positions))
    }
}

impl<P> fmt::Debug for Data<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.parts.iter().map(|part| &part.path)).finish()
    }
}
