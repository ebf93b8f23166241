//! One file of training data, or one list in memory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sintered::Result;

use crate::formats::{FileCursor, InputFile};

/// How many positions are read from one part before another has its turn.
pub(super) const POSITIONS_PER_TURN: usize = 256;

#[derive(Clone)]
pub(super) struct DataPart<P> {
    pub path: PathBuf,
    pub contents: PartContents<P>,
    pub filters: Vec<Predicate<P>>,
    /// What lies before it is held out.
    pub start: FileCursor,
    /// In bytes or, in memory, in positions.
    pub end: u64,
    /// How far apart its positions are, if that is fixed.
    pub stride: Option<u64>,
}

#[derive(Clone)]
pub(super) enum PartContents<P> {
    File(DecodeTurn<P>),
    Memory(Arc<Vec<P>>),
}

pub(super) type Predicate<P> = Arc<dyn Fn(&P) -> bool + Send + Sync>;

/// Appends one turn's positions to a list, stopping at the offset that it is given.
type DecodeTurn<P> = Arc<dyn Fn(&mut InputFile, u64, &mut Vec<P>) -> Result<()> + Send + Sync>;

impl<P> DataPart<P> {
    /// `decode` reads one record, line or game into the list, and says how many positions it saw, kept or not. It gives
    /// `None` at the end of the file.
    pub fn of_file(
        input: &InputFile,
        record_size: Option<usize>,
        decode: impl Fn(&mut InputFile, &mut Vec<P>) -> Result<Option<usize>> + Send + Sync + 'static,
    ) -> Result<Self> {
        // The loop is inside the boxed closure, so that `decode` is inlined into it.
        let decode_turn = move |input: &mut InputFile, end: u64, out: &mut Vec<P>| {
            let mut seen = 0;
            while seen < POSITIONS_PER_TURN && input.cursor.offset < end {
                match decode(input, out)? {
                    Some(count) => seen += count.max(1),
                    None if input.cursor.offset < end => return Err(input.error_at(0, "the file was cut while in use")),
                    None => {}
                }
            }
            Ok(())
        };
        let stride = record_size.map(|size| size as u64);
        Ok(Self::new(input.path(), PartContents::File(Arc::new(decode_turn)), input.known_size()?, stride))
    }

    pub fn in_memory(positions: Vec<P>) -> Self {
        let count = positions.len() as u64;
        Self::new(Path::new("positions in memory"), PartContents::Memory(Arc::new(positions)), count, Some(1))
    }

    fn new(path: &Path, contents: PartContents<P>, end: u64, stride: Option<u64>) -> Self {
        Self { path: path.into(), contents, filters: Vec::new(), start: FileCursor::default(), end, stride }
    }

    /// The file's name, without its folder.
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().display().to_string()
    }

    /// How many records it has that are not held out, if they have a fixed size.
    pub fn record_count(&self) -> Option<u64> {
        Some((self.end - self.start.offset) / self.stride?)
    }

    /// The share of it that lies after `cursor`, or `None` if nothing does.
    pub fn share_left(&self, cursor: FileCursor) -> Option<f64> {
        (cursor.offset < self.end).then(|| (self.end - cursor.offset) as f64 / (self.end - self.start.offset) as f64)
    }
}
