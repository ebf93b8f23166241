//! Telling from a file's first bytes that it is in another format than its name says.
//!
//! A format is only ever suggested. A file is never read as one that nobody named.

use std::io;
use std::path::Path;

use sintered::{Error, Result};

use super::{Format, InputFile};

/// How many records, lines or games are tried.
const UNITS_TRIED: usize = 16;
const START_BYTES: usize = 1 << 16;

/// The start of a file.
struct FileStart<'a> {
    path: &'a Path,
    bytes: &'a [u8],
    size: Option<u64>,
}

/// How far a format's reader gets in the start of a file.
struct Trial {
    units: usize,
    fault: Option<Error>,
}

impl FileStart<'_> {
    fn read_as(&self, format: Format) -> Trial {
        let mut input = InputFile::new(self.path, Box::new(io::Cursor::new(self.bytes.to_vec())), self.size);
        for units in 0..UNITS_TRIED {
            match format.read(&mut input, |_| {}) {
                Ok(Some(_)) => {}
                outcome => return Trial { units, fault: outcome.err() },
            }
        }
        Trial { units: UNITS_TRIED, fault: None }
    }

    fn is(&self, format: Format) -> bool {
        let Trial { units, fault } = self.read_as(format);
        let reads_well = units > 0 && fault.is_none();
        let is_mistaken = format == Format::Marlin && self.has_a_bullet_record();
        reads_well && !is_mistaken
    }

    /// Many records of bulletformat also decode as marlinformat. The reverse all but never happens, since the squares
    /// of the kings are stored twice.
    fn has_a_bullet_record(&self) -> bool {
        self.bytes.as_chunks().0.iter().take(UNITS_TRIED).any(|record| crate::chess::Position::decode(record).is_ok())
    }

    fn format(&self) -> Option<Format> {
        Format::NAMES.into_iter().map(|(format, _)| format).find(|&format| self.is(format))
    }
}

impl Format {
    /// Refuses at once a file that is in another format, or whose size shows that it is cut.
    pub(crate) fn check_start(self, input: &mut InputFile) -> Result<()> {
        let (path, size) = (input.path().to_owned(), input.size());
        let start = FileStart { path: &path, bytes: input.peek(START_BYTES)?, size };
        // Damage in the right format is left to the reader, which first gives the positions before it.
        let actual = if start.is(self) { None } else { start.format() };
        if let Some(actual) = actual {
            let fault = start.read_as(self).fault;
            let fault = fault.unwrap_or_else(|| input.error_at(0, format_args!("it is not {self}")));
            let remedy =
                format!("rename it, give --format {actual}, or set `format = \"{actual}\"` in a config's [data]");
            let message = format!("{fault}\nThe file looks like {actual}, not {self}: {remedy}.");
            return Err(io::Error::other(message).into());
        }
        self.record_size().map_or(Ok(()), |size| input.check_records(size))
    }

    /// The format that a plain file seems to be in.
    pub(super) fn detect(path: &Path) -> Option<Self> {
        // Opening a pipe could wait for ever.
        if !path.is_file() {
            return None;
        }
        let mut input = InputFile::open(path).ok()?;
        let size = input.size();
        FileStart { path, bytes: input.peek(START_BYTES).ok()?, size }.format()
    }
}
