//! Shuffling and interleaving files. Records, lines and games are checked, and then copied as they are.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use sintered::Result;

use super::{Format, Reader, Writer};
use crate::draft;
use crate::error::{InFile, ensure};
use crate::existing::Existing;

/// How many temporary files one round of a shuffle deals into. Systems allow as few as 256 open files.
const MAX_PILES: u64 = 64;

/// Copies files of one format into one file, in another order. Games stay whole.
///
/// An output that exists is refused, unless the mixer is told to [`overwrite`](Self::overwrite) it. If a file is
/// corrupt or the output cannot be written, what was at the output's path is still there.
pub struct Mixer<'a> {
    readers: Vec<Reader>,
    sizes: Vec<u64>,
    format: Format,
    existing: Existing,
    random: fastrand::Rng,
    progress: Report<'a>,
}

impl<'a> Mixer<'a> {
    /// Opens the files.
    ///
    /// # Errors
    /// As for [`Reader::open`], or if one is a pipe.
    pub fn open(inputs: &[impl AsRef<Path>], format: Format, seed: u64) -> Result<Self> {
        let readers: Vec<_> = inputs.iter().map(|path| Reader::open(path, format)).collect::<Result<_>>()?;
        let sizes = readers.iter().map(|reader| reader.input.known_size()).collect::<Result<_>>()?;
        let random = crate::random::fast_generator(seed, 0);
        Ok(Self { readers, sizes, format, existing: Existing::Keep, random, progress: Box::new(|_| Ok(())) })
    }

    /// Whether the output may replace a file, which may be one of the inputs.
    #[must_use]
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { existing: if overwrite { Existing::Replace } else { Existing::Keep }, ..self }
    }

    /// Is called now and then with the share of the work that is done. An error from it ends the work.
    #[must_use]
    pub fn on_progress(self, callback: impl FnMut(f64) -> Result<()> + 'a) -> Self {
        Self { progress: Box::new(callback), ..self }
    }

    /// Keeps each file's own order, and draws from them at random so that they run out together. Returns how many
    /// positions there were.
    pub fn interleave(mut self, output: impl AsRef<Path>) -> Result<u64> {
        let (mut writer, mut left) = (Writer::start(output.as_ref(), self.format, self.existing)?, self.sizes);
        let (mut total, mut positions) = (left.iter().sum::<u64>(), 0);
        let meter = Meter::new(total, self.progress);
        while total > 0 {
            let (mut draw, mut chosen) = (self.random.u64(..total), 0);
            while draw >= left[chosen] {
                (draw, chosen) = (draw - left[chosen], chosen + 1);
            }
            let input = &mut self.readers[chosen].input;
            let (before, unit) = (input.cursor.offset, self.format.read(input, |_| positions += 1)?);
            let taken = match unit {
                Some(unit) => writer.write_unit(unit).map(|()| left[chosen].min(input.cursor.offset - before))?,
                None => left[chosen],
            };
            (left[chosen], total) = (left[chosen] - taken, total - taken);
            meter.add(taken)?;
        }
        writer.finish().map(|()| positions)
    }

    /// Makes every order equally likely, holding about `memory` bytes at most, which must be 1 MiB or more. Returns how
    /// many positions there were.
    ///
    /// What does not fit is dealt into temporary files beside the output, which need a little more room than it does.
    pub fn shuffle(self, output: impl AsRef<Path>, memory: u64) -> Result<u64> {
        ensure!(memory >= 1 << 20, "shuffling needs at least 1 MiB of memory, not {memory} bytes");
        let Self { readers, sizes, format, existing, random, progress } = self;
        let (output, size) = (output.as_ref(), sizes.iter().sum::<u64>());
        let meter = &Meter::new(2 * size, progress);
        let mut shuffler = Shuffler { writer: Writer::start(output, format, existing)?, output, memory, random, meter };
        let (mut readers, mut positions) = (readers.into_iter(), 0);
        shuffler.shuffle(size, &mut |each| {
            for mut reader in &mut readers {
                while let Some(unit) = format.read(&mut reader.input, |_| positions += 1)? {
                    each(unit)?;
                    meter.add(unit.len() as u64)?;
                }
            }
            Ok(())
        })?;
        shuffler.writer.finish().map(|()| positions)
    }
}

impl fmt::Debug for Mixer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mixer").field("readers", &self.readers).finish_non_exhaustive()
    }
}

/// Counts bytes, and reports after each MiB.
struct Meter<'a> {
    done: Cell<u64>,
    total: u64,
    report: RefCell<Report<'a>>,
}

impl<'a> Meter<'a> {
    fn new(total: u64, report: Report<'a>) -> Self {
        Self { done: Cell::new(0), total, report: RefCell::new(report) }
    }

    fn add(&self, bytes: u64) -> Result<()> {
        let (before, after) = (self.done.replace(self.done.get() + bytes), self.done.get());
        if before >> 20 == after >> 20 { Ok(()) } else { self.report.borrow_mut()(after as f64 / self.total as f64) }
    }
}

type Report<'a> = Box<dyn FnMut(f64) -> Result<()> + 'a>;
/// Calls its argument with each of some units.
type Units<'a> = &'a mut dyn FnMut(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

struct Shuffler<'a, 'm> {
    meter: &'a Meter<'m>,
    writer: Writer,
    output: &'a Path,
    memory: u64,
    random: fastrand::Rng,
}

impl Shuffler<'_, '_> {
    /// Dealing into piles at random, and then shuffling each, makes every order equally likely.
    fn shuffle(&mut self, size: u64, units: Units<'_>) -> Result<()> {
        // A unit has about 32 bytes or more, and its range takes 16 more.
        let needed = size.saturating_add(size / 2);
        if needed <= self.memory {
            let (mut bytes, mut ranges) = (Vec::with_capacity(size as usize), Vec::with_capacity(size as usize / 32));
            units(&mut |unit| {
                ranges.push(bytes.len()..bytes.len() + unit.len());
                bytes.extend_from_slice(unit);
                Ok(())
            })?;
            crate::random::shuffle(&mut self.random, &mut ranges);
            return ranges.into_iter().try_for_each(|range| {
                self.meter.add(range.len() as u64)?;
                self.writer.write_unit(&bytes[range])
            });
        }

        let (count, output) = ((needed + needed / 8).div_ceil(self.memory).min(MAX_PILES), self.output);
        let pile = |_| Ok((BufWriter::new(tempfile::tempfile_in(draft::parent(output)).in_file(output)?), 0));
        let mut piles: Vec<(BufWriter<File>, u64)> = (0..count).map(pile).collect::<Result<_>>()?;
        units(&mut |unit| {
            let (file, size) = &mut piles[self.random.u64(..count) as usize];
            *size += unit.len() as u64;
            file.write_all(&(unit.len() as u32).to_le_bytes()).and_then(|()| file.write_all(unit)).in_file(output)
        })?;
        for (file, size) in piles {
            let mut file = BufReader::new(file.into_inner().in_file(output)?);
            file.rewind().in_file(output)?;
            self.shuffle(size, &mut |each| {
                let (mut length, mut unit) = ([0; 4], Vec::new());
                while !file.fill_buf().in_file(output)?.is_empty() {
                    file.read_exact(&mut length).in_file(output)?;
                    unit.resize(u32::from_le_bytes(length) as usize, 0);
                    file.read_exact(&mut unit).in_file(output)?;
                    each(&unit)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
