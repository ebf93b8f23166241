//! Shuffling and interleaving files. Records, lines and games are checked, and then copied as they are.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use sintered::{Result, atomic};

use super::{Format, Reader, Writer};
use crate::error::{InFile, ensure};
use crate::existing::IfExists;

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
    if_exists: IfExists,
    random: fastrand::Rng,
    progress: OnProgress<'a>,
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
        Ok(Self { readers, sizes, format, if_exists: IfExists::Refuse, random, progress: Box::new(|_| Ok(())) })
    }

    /// Whether the output may replace a file, which may be one of the inputs.
    #[must_use]
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { if_exists: if overwrite { IfExists::Replace } else { IfExists::Refuse }, ..self }
    }

    /// Is called now and then with the share of the work that is done. An error from it ends the work.
    #[must_use]
    pub fn on_progress(self, callback: impl FnMut(f64) -> Result<()> + 'a) -> Self {
        Self { progress: Box::new(callback), ..self }
    }

    /// Keeps each file's own order, and draws from them at random so that they run out together. Returns how many
    /// positions there were.
    pub fn interleave(mut self, output: impl AsRef<Path>) -> Result<u64> {
        let mut writer = Writer::start(output.as_ref(), self.format, self.if_exists)?;
        let mut bytes_left = self.sizes;
        let mut total_left: u64 = bytes_left.iter().sum();
        let counter = ByteCounter::new(total_left, self.progress);
        let mut positions = 0;
        while total_left > 0 {
            let chosen = file_of_byte(self.random.u64(..total_left), &bytes_left);
            let input = &mut self.readers[chosen].input;
            let start = input.cursor.offset;
            let taken = match self.format.read(input, |_| positions += 1)? {
                Some(unit) => {
                    writer.write_unit(unit)?;
                    bytes_left[chosen].min(input.cursor.offset - start)
                }
                // Only blank lines or the like were left.
                None => bytes_left[chosen],
            };
            bytes_left[chosen] -= taken;
            total_left -= taken;
            counter.add(taken)?;
        }
        writer.finish().map(|()| positions)
    }

    /// Makes every order equally likely, holding about `memory` bytes at most, which must be 1 MiB or more. Returns how
    /// many positions there were.
    ///
    /// What does not fit is dealt into temporary files beside the output, which need a little more room than it does.
    pub fn shuffle(self, output: impl AsRef<Path>, memory: u64) -> Result<u64> {
        ensure!(memory >= 1 << 20, "shuffling needs at least 1 MiB of memory, not {memory} bytes");
        let Self { readers, sizes, format, if_exists, random, progress } = self;
        let (output, size) = (output.as_ref(), sizes.iter().sum::<u64>());
        // Each byte counts once when it is read and once when it is written.
        let counter = &ByteCounter::new(2 * size, progress);
        let mut shuffler =
            Shuffler { writer: Writer::start(output, format, if_exists)?, output, memory, random, counter };
        let (mut readers, mut positions) = (readers.into_iter(), 0);
        shuffler.shuffle(size, &mut |each| {
            for mut reader in &mut readers {
                while let Some(unit) = format.read(&mut reader.input, |_| positions += 1)? {
                    each(unit)?;
                    counter.add(unit.len() as u64)?;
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

/// Which file a byte is in, if files of these sizes were joined.
fn file_of_byte(mut byte: u64, sizes: &[u64]) -> usize {
    let mut file = 0;
    while byte >= sizes[file] {
        byte -= sizes[file];
        file += 1;
    }
    file
}

/// Counts bytes, and reports after each MiB.
struct ByteCounter<'a> {
    done: Cell<u64>,
    total: u64,
    report: RefCell<OnProgress<'a>>,
}

impl<'a> ByteCounter<'a> {
    fn new(total: u64, report: OnProgress<'a>) -> Self {
        Self { done: Cell::new(0), total, report: RefCell::new(report) }
    }

    fn add(&self, bytes: u64) -> Result<()> {
        let before = self.done.get();
        let after = before + bytes;
        self.done.set(after);
        let is_same_mib = before >> 20 == after >> 20;
        if is_same_mib { Ok(()) } else { self.report.borrow_mut()(after as f64 / self.total as f64) }
    }
}

type OnProgress<'a> = Box<dyn FnMut(f64) -> Result<()> + 'a>;
/// Calls its argument with each of some records, lines or games.
type ForEachUnit<'a> = &'a mut dyn FnMut(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

struct Shuffler<'a, 'm> {
    counter: &'a ByteCounter<'m>,
    writer: Writer,
    output: &'a Path,
    memory: u64,
    random: fastrand::Rng,
}

impl Shuffler<'_, '_> {
    /// Writes units of `size` bytes in all in a random order.
    ///
    /// What does not fit in memory is dealt into piles at random, and each pile is then shuffled. That makes every
    /// order equally likely (Rao, 1961, "Generation of random permutations of given number of elements using random
    /// sampling numbers").
    fn shuffle(&mut self, size: u64, units: ForEachUnit<'_>) -> Result<()> {
        // A unit has about 32 bytes or more, and its range takes 16 more.
        let needed = size.saturating_add(size / 2);
        if needed <= self.memory {
            return self.shuffle_in_memory(size as usize, units);
        }
        // With an eighth to spare, a pile that comes out a little large still fits.
        let pile_count = (needed + needed / 8).div_ceil(self.memory).min(MAX_PILES);
        let output = self.output;
        let mut piles = Vec::new();
        for _ in 0..pile_count {
            piles.push(Pile::beside(output)?);
        }
        units(&mut |unit| piles[self.random.u64(..pile_count) as usize].add(unit))?;
        for mut pile in piles {
            self.shuffle(pile.size, &mut |each| pile.for_each(each))?;
        }
        Ok(())
    }

    fn shuffle_in_memory(&mut self, size: usize, units: ForEachUnit<'_>) -> Result<()> {
        let (mut bytes, mut ranges) = (Vec::with_capacity(size), Vec::with_capacity(size / 32));
        units(&mut |unit| {
            ranges.push(bytes.len()..bytes.len() + unit.len());
            bytes.extend_from_slice(unit);
            Ok(())
        })?;
        crate::random::shuffle(&mut self.random, &mut ranges);
        for range in ranges {
            self.counter.add(range.len() as u64)?;
            self.writer.write_unit(&bytes[range])?;
        }
        Ok(())
    }
}

/// A temporary file of units, each after its length.
struct Pile<'a> {
    file: BufWriter<File>,
    /// The bytes of the units alone.
    size: u64,
    /// The pile has no name of its own, so errors name this file.
    output: &'a Path,
}

impl<'a> Pile<'a> {
    fn beside(output: &'a Path) -> Result<Self> {
        let file = tempfile::tempfile_in(atomic::parent(output)).in_file(output)?;
        Ok(Self { file: BufWriter::new(file), size: 0, output })
    }

    fn add(&mut self, unit: &[u8]) -> Result<()> {
        self.size += unit.len() as u64;
        self.file.write_all(&(unit.len() as u32).to_le_bytes()).in_file(self.output)?;
        self.file.write_all(unit).in_file(self.output)
    }

    fn for_each(&mut self, visit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        // Seeking also writes out what is buffered.
        self.file.rewind().in_file(self.output)?;
        let mut file = BufReader::new(self.file.get_ref());
        let (mut length, mut unit) = ([0; 4], Vec::new());
        while !file.fill_buf().in_file(self.output)?.is_empty() {
            file.read_exact(&mut length).in_file(self.output)?;
            unit.resize(u32::from_le_bytes(length) as usize, 0);
            file.read_exact(&mut unit).in_file(self.output)?;
            visit(&unit)?;
        }
        Ok(())
    }
}
