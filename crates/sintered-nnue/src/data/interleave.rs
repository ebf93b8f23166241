//! Reading all the parts of the data side by side, at paces that bring them to their ends together.

use sintered::{Error, Result};

use super::part::{DataPart, POSITIONS_PER_TURN, PartContents};
use crate::Sample;
use crate::formats::{FileCursor, InputFile};

/// One pass over the data, in progress. What it reads next depends on its cursors alone.
pub(super) struct InterleavedReader<P> {
    parts: Vec<OpenPart<P>>,
}

struct OpenPart<P> {
    part: DataPart<P>,
    /// `None` for a part in memory.
    input: Option<InputFile>,
    cursor: FileCursor,
}

impl<P: Sample> InterleavedReader<P> {
    /// Opens each part at its start.
    pub fn open(parts: &[DataPart<P>]) -> Result<Self> {
        let open = |part: &DataPart<P>| {
            let input = match part.contents {
                PartContents::File(_) => Some(InputFile::open(&part.path)?),
                PartContents::Memory(_) => None,
            };
            Ok(OpenPart { part: part.clone(), input, cursor: part.start })
        };
        Ok(Self { parts: parts.iter().map(open).collect::<Result<_>>()? })
    }

    /// Where it is in each part.
    pub fn cursors(&self) -> Vec<FileCursor> {
        self.parts.iter().map(|open| open.cursor).collect()
    }

    pub fn seek(&mut self, cursors: &[FileCursor]) {
        for (open, &cursor) in self.parts.iter_mut().zip(cursors) {
            open.cursor = cursor;
        }
    }

    /// Starts another pass.
    pub fn rewind(&mut self) {
        for open in &mut self.parts {
            open.cursor = open.part.start;
        }
    }

    pub fn has_ended(&self) -> bool {
        self.furthest_behind().is_none()
    }

    /// Appends a few positions from the part that is furthest behind, unless all have ended.
    pub fn read_turn(&mut self, out: &mut Vec<P>) -> Result<()> {
        self.furthest_behind().map_or(Ok(()), |index| self.parts[index].read_turn(out))
    }

    /// The error for a whole pass that gave nothing.
    pub fn no_positions_error(&self) -> Error {
        let cause = "no position is left to train on: none is there, or all are filtered or held out";
        match &self.parts[..] {
            [only] => Error::file(&only.part.path, cause),
            _ => Error::other(cause),
        }
    }

    /// The first of the parts that have the largest share left.
    fn furthest_behind(&self) -> Option<usize> {
        let shares_left = self.parts.iter().map(|open| open.part.share_left(open.cursor));
        let unfinished = shares_left.enumerate().filter_map(|(index, share)| Some((index, share?)));
        // Of equal shares, `min_by` gives the first where `max_by` would give the last.
        unfinished.min_by(|(_, a), (_, b)| b.total_cmp(a)).map(|(index, _)| index)
    }
}

impl<P: Sample> OpenPart<P> {
    fn read_turn(&mut self, out: &mut Vec<P>) -> Result<()> {
        let first_new = out.len();
        match &self.part.contents {
            PartContents::File(decode_turn) => {
                let input = self.input.as_mut().expect("a file is opened with the reader");
                if input.cursor != self.cursor {
                    input.seek(self.cursor)?;
                }
                decode_turn(input, self.part.end, out)?;
                self.cursor = input.cursor;
            }
            PartContents::Memory(positions) => {
                out.extend(positions[self.cursor.offset as usize..].iter().take(POSITIONS_PER_TURN));
                self.cursor.offset += (out.len() - first_new) as u64;
            }
        }
        for keep in &self.part.filters {
            out.extract_if(first_new.., |position| !keep(position)).for_each(drop);
        }
        Ok(())
    }
}
