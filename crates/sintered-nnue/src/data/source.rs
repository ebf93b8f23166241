//! Where positions come from, and one pass over all of those places at once.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sintered::{Error, Result};

use super::checksum::{Checksum, checksum_of_file, checksum_of_labels};
use crate::Sample;
use crate::chess::Position;
use crate::error::{InFile, ensure, in_file};
use crate::formats::{Cursor, Entry, Filter, Format, Input};

/// How many positions are read from one file before another has its turn.
const TURN: usize = 256;
/// The most positions that a shuffle buffer may hold.
const MAX_BUFFER: usize = 1 << 31;

/// Positions to train on: files of any size, or a list in memory.
///
/// A pass reads all the files side by side, each at a pace that brings them to their ends together. Training makes
/// pass after pass, through a [shuffle buffer](Self::shuffle_buffer).
#[derive(Clone)]
pub struct Data<P> {
    parts: Vec<Part<P>>,
    pub(super) buffer: usize,
}

#[derive(Clone)]
struct Part<P> {
    path: PathBuf,
    origin: Origin<P>,
    filters: Vec<Keep<P>>,
    /// What lies before it is held out.
    start: Cursor,
    /// In bytes or, in memory, in positions.
    end: u64,
    /// How far apart its positions are, if that is fixed.
    stride: Option<u64>,
}

impl<P> Part<P> {
    fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().display().to_string()
    }
}

type Keep<P> = Arc<dyn Fn(&P) -> bool + Send + Sync>;
/// Decodes a turn's positions, stopping at the offset that it is given.
type Decode<P> = Arc<dyn Fn(&mut Input, u64, &mut Vec<P>) -> Result<()> + Send + Sync>;

#[derive(Clone)]
enum Origin<P> {
    File(Decode<P>),
    Memory(Arc<Vec<P>>),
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
        keep: impl Fn(&Entry<'_>) -> bool + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut input = Input::open(path.as_ref())?;
        format.check_start(&mut input)?;
        Self::file(&input, format.record_size(), move |input, out| {
            let mut seen = 0;
            let unit = format.read(input, |entry| {
                seen += 1;
                if keep(entry) {
                    out.push(entry.position());
                }
            })?;
            Ok(unit.map(|_| seen))
        })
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
        let input = Input::open(path.as_ref())?;
        input.check_records(N)?;
        Self::file(&input, Some(N), move |input, out| {
            Ok(input.record(&decode)?.map(|(position, _)| out.push(position)).map(|()| 1))
        })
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
        Self::file(&Input::open(path.as_ref())?, None, move |input, out| {
            Ok(input.line(&parse)?.map(|(position, _)| out.push(position)).map(|()| 1))
        })
    }

    /// `read` decodes one record, line or game, and says how many positions it saw.
    fn file(
        input: &Input,
        record: Option<usize>,
        read: impl Fn(&mut Input, &mut Vec<P>) -> Result<Option<usize>> + Send + Sync + 'static,
    ) -> Result<Self> {
        let decode = move |input: &mut Input, end: u64, out: &mut Vec<P>| {
            let mut seen = 0;
            while seen < TURN && input.cursor.offset < end {
                match read(input, out)? {
                    Some(count) => seen += count.max(1),
                    None if input.cursor.offset < end => return Err(input.fault(0, "the file was cut while in use")),
                    None => {}
                }
            }
            Ok(())
        };
        Ok(Self::of(input.path(), Origin::File(Arc::new(decode)), input.known_size()?, record.map(|size| size as u64)))
    }

    fn of(path: &Path, origin: Origin<P>, end: u64, stride: Option<u64>) -> Self {
        let part = Part { path: path.into(), origin, filters: Vec::new(), start: Cursor::default(), end, stride };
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
        let keep: Keep<P> = Arc::new(keep);
        self.parts.iter_mut().for_each(|part| part.filters.push(keep.clone()));
        self
    }

    /// How many positions are shuffled together: 1,048,576 by default, and at most 2³¹. With 0 they come in order.
    ///
    /// One buffer is filled while another is used, so twice this many are in memory.
    #[must_use]
    pub fn shuffle_buffer(self, positions: usize) -> Self {
        Self { buffer: positions, ..self }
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
        let (mut pass, mut positions) = (Pass::open(self.clone(), &self.starts())?, Vec::new());
        while positions.len() < count && pass.turn(&mut positions)? {}
        positions.truncate(count);
        self.parts.iter_mut().zip(pass.cursors).for_each(|(part, cursor)| part.start = cursor);
        Ok(positions)
    }

    pub(super) fn starts(&self) -> Vec<Cursor> {
        self.parts.iter().map(|part| part.start).collect()
    }

    /// About where the passes are after this many positions, if records of a fixed size make that plain.
    pub(super) fn cursors_after(&self, positions: u128) -> Option<Vec<Cursor>> {
        let count = |part: &Part<P>| Some(u128::from((part.end - part.start.offset) / part.stride?));
        let total = self.parts.iter().map(count).sum::<Option<u128>>().filter(|&total| total > 0)?;
        let cursor = |part: &Part<P>| {
            let skipped = (count(part)? * (positions % total) / total) as u64;
            Some(Cursor { offset: part.start.offset + skipped * part.stride?, context: 0 })
        };
        self.parts.iter().map(cursor).collect()
    }

    /// What must be the same for a run to resume. The files may move to another folder.
    pub(crate) fn fingerprint(&self) -> String {
        let describe = |part: &Part<P>| format!("{} from {} to {}", part.name(), part.start.offset, part.end);
        format!("{}, shuffled by {}", self.parts.iter().map(describe).collect::<Vec<_>>().join(", "), self.buffer)
    }

    /// What the [fingerprint](Self::fingerprint) cannot see: the contents of each part.
    pub(crate) fn checksums(&self) -> Result<Vec<Checksum>> {
        let checksum = |part: &Part<P>| {
            let crc32c = match &part.origin {
                Origin::File(_) => checksum_of_file(&part.path, part.end, self.parts.len()).in_file(&part.path)?,
                Origin::Memory(positions) => checksum_of_labels(positions),
            };
            Ok(Checksum { name: part.name(), crc32c })
        };
        self.parts.iter().map(checksum).collect()
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.parts.is_empty(), "there is no data to train on");
        ensure!(
            self.buffer <= MAX_BUFFER,
            "a shuffle buffer holds at most {MAX_BUFFER} positions, not {}",
            self.buffer
        );
        Ok(())
    }
}

/// No positions.
impl<P> Default for Data<P> {
    fn default() -> Self {
        Self { parts: Vec::new(), buffer: 1 << 20 }
    }
}

impl<P: Sample> From<Vec<P>> for Data<P> {
    fn from(positions: Vec<P>) -> Self {
        let count = positions.len() as u64;
        Self::of(Path::new("positions in memory"), Origin::Memory(Arc::new(positions)), count, Some(1))
    }
}

impl<P> fmt::Debug for Data<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.parts.iter().map(|part| &part.path)).finish()
    }
}

/// A pass in progress. What it reads next depends on its cursors alone.
pub(super) struct Pass<P> {
    data: Data<P>,
    inputs: Vec<Option<Input>>,
    pub cursors: Vec<Cursor>,
}

impl<P: Sample> Pass<P> {
    pub fn open(data: Data<P>, cursors: &[Cursor]) -> Result<Self> {
        let open = |part: &Part<P>| matches!(part.origin, Origin::File(_)).then(|| Input::open(&part.path)).transpose();
        Ok(Self { inputs: data.parts.iter().map(open).collect::<Result<_>>()?, data, cursors: cursors.to_vec() })
    }

    pub fn rewind(&mut self) {
        self.cursors = self.data.starts();
    }

    /// Reads a little of the part that is furthest behind. Returns `false` if all have ended.
    pub fn turn(&mut self, out: &mut Vec<P>) -> Result<bool> {
        let Some(index) = self.behind() else { return Ok(false) };
        let (part, cursor, old) = (&self.data.parts[index], &mut self.cursors[index], out.len());
        match (&part.origin, &mut self.inputs[index]) {
            (Origin::File(decode), Some(input)) => {
                if input.cursor != *cursor {
                    input.seek(*cursor)?;
                }
                decode(input, part.end, out)?;
                *cursor = input.cursor;
            }
            (Origin::Memory(positions), _) => {
                out.extend(positions[cursor.offset as usize..].iter().take(TURN));
                cursor.offset += (out.len() - old) as u64;
            }
            (Origin::File(_), None) => unreachable!("files are opened with the pass"),
        }
        for keep in &part.filters {
            out.extract_if(old.., |position| !keep(position)).for_each(drop);
        }
        Ok(true)
    }

    pub fn has_ended(&self) -> bool {
        self.behind().is_none()
    }

    /// The error for a pass that gave nothing.
    pub fn empty(&self) -> Error {
        let cause = "no position is left to train on: none is there, or all are filtered or held out";
        match &self.data.parts[..] {
            [only] => in_file(&only.path, cause),
            _ => Error::other(cause),
        }
    }

    fn behind(&self) -> Option<usize> {
        let left = self.data.parts.iter().zip(&self.cursors).enumerate().filter(|(_, (part, at))| at.offset < part.end);
        let shares =
            left.map(|(i, (part, at))| (i, (part.end - at.offset) as f64 / (part.end - part.start.offset) as f64));
        shares.min_by(|a, b| b.1.total_cmp(&a.1)).map(|(index, _)| index)
    }
}
