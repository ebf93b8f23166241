//! The `data` commands.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use sintered::Result;
use sintered_nnue::SelfPlay;
use sintered_nnue::chess::{Chess768, MaterialBuckets};
use sintered_nnue::formats::{FileEntry, Filter, Format, Mixer, Reader, Writer};
use sintered_nnue::{Encoder, Loader};

use crate::config::Config;
use crate::files::{self, read_toml, read_with_progress};
use crate::report::{StoppableProgress, Stopped, fail, in_file, say};
use crate::stats::Stats;

#[derive(Subcommand)]
pub enum Command {
    /// Count positions, results, scores and buckets, over all the files together
    Stats {
        #[command(flatten)]
        inputs: InputFiles,
        /// Count for the king buckets, output buckets and filter of this training config
        #[arg(long)]
        config: Option<PathBuf>,
    },
    /// Check every position and every move, and name the place of the first fault
    Validate(InputFiles),
    /// Print the first positions as `FEN | score | result`, from White's side
    Head {
        #[command(flatten)]
        inputs: InputFiles,
        /// How many to print
        #[arg(short = 'n', long, default_value_t = 10)]
        count: u64,
        /// Add the move that was played, where the format has it
        #[arg(long)]
        moves: bool,
    },
    /// Write the positions in another format; only games can become games
    Convert(Convert),
    /// Shuffle files of any size into one; games stay whole
    Shuffle {
        #[command(flatten)]
        mix: Mix,
        /// The most memory to use, in MiB
        #[arg(long, value_name = "MIB", default_value_t = 1024)]
        memory: u32,
    },
    /// Merge files at random into one, keeping the order of each; games stay whole
    Interleave(Mix),
    /// Play shallow games against itself, to have data to try things on
    Generate {
        /// The file to write
        output: PathBuf,
        /// Its format, if the extension does not tell it
        #[arg(long)]
        format: Option<Format>,
        /// How many games to play, of about 60 positions each
        #[arg(long, default_value_t = 1000)]
        games: usize,
        /// The same seed gives the same games
        #[arg(long, default_value_t = 0)]
        seed: u64,
        /// Replace the file if it exists
        #[arg(short, long)]
        force: bool,
    },
    /// Measure how fast the loader reads, filters, shuffles and encodes, without training
    Throughput {
        #[command(flatten)]
        inputs: InputFiles,
        /// Threads that make batches
        #[arg(long, default_value_t = 1)]
        workers: usize,
        /// How long to measure for
        #[arg(long, default_value_t = 3)]
        seconds: u16,
    },
}

#[derive(Args)]
pub struct InputFiles {
    /// Files, or folders of them: .bf (bulletformat), .mf (marlinformat), .txt, .vf (viriformat) or .binpack
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The format, whatever the extension: bulletformat, marlinformat, text, viriformat or binpack
    #[arg(long)]
    format: Option<Format>,
}

#[derive(Args)]
pub struct InputsAndOutput {
    #[command(flatten)]
    inputs: InputFiles,
    /// The file to write. Without this, the last FILE is the output, and must be new
    #[arg(short, long)]
    output: Option<PathBuf>,
    /// Replace the file that --output names if it exists
    #[arg(short, long)]
    force: bool,
}

#[derive(Args)]
pub struct Mix {
    #[command(flatten)]
    paths: InputsAndOutput,
    /// The same seed gives the same order
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Args)]
pub struct Convert {
    #[command(flatten)]
    paths: InputsAndOutput,
    /// The output's format, whatever its extension
    #[arg(long, value_name = "FORMAT")]
    to: Option<Format>,
    /// Write only what training would keep. The file has the keys of a config's [data.filter]
    #[arg(long, value_name = "RULES.toml", require_equals = true)]
    filter: Option<Option<PathBuf>>,
    /// Leave out this many positions at the start, counted after the filter
    #[arg(long, default_value_t = 0)]
    skip: u64,
    /// Write at most this many
    #[arg(long)]
    limit: Option<u64>,
}

impl Command {
    pub fn run(self, out: &mut impl Write) -> Result<()> {
        match self {
            Self::Stats { inputs, config } => stats(&inputs, config, out),
            Self::Validate(inputs) => validate(&inputs),
            Self::Head { inputs, count, moves } => head(&inputs, count, moves, out),
            Self::Convert(convert) => convert.run(),
            Self::Shuffle { mix, memory } => mix.run(|mixer, output| mixer.shuffle(output, u64::from(memory) << 20)),
            Self::Interleave(mix) => mix.run(|mixer, output| mixer.interleave(output)),
            Self::Generate { output, format, games, seed, force } => {
                let mut writer = writer(&output, files::format_of(&output, format, "--format")?, force)?;
                let (progress, mut count) = (StoppableProgress::new("playing")?, 0);
                SelfPlay::new(games, seed).for_each(|entry| {
                    count += 1;
                    progress.update(count as f64 / 100.0 / games as f64).and_then(|()| writer.write(entry))
                })?;
                drop(progress);
                writer.finish().map(|()| say_written(count, &output))
            }
            Self::Throughput { inputs, workers, seconds } => throughput(&inputs, workers, seconds, out),
        }
    }
}

impl InputFiles {
    fn list(&self) -> Result<Vec<(PathBuf, Format)>> {
        files::list(&self.files, self.format, "--format")
    }
}

impl InputsAndOutput {
    fn resolve(mut self) -> Result<(Vec<(PathBuf, Format)>, PathBuf)> {
        let output = match (self.output, &self.inputs.files[..]) {
            (Some(output), _) => output,
            (None, [_, .., last]) if last.exists() => {
                return Err(in_file(
                    last,
                    "it exists, so it is not taken for the output; to replace it, use --output and --force",
                ));
            }
            (None, [_, _, ..]) => self.inputs.files.pop().expect("there are two"),
            (None, _) => return fail("name the file to write with --output"),
        };
        Ok((self.inputs.list()?, output))
    }
}

fn writer(path: &Path, format: Format, force: bool) -> Result<Writer> {
    if force { Writer::overwrite(path, format) } else { Writer::create(path, format) }
}

fn say_written(positions: u64, output: &Path) {
    say(format!("wrote {positions} positions to {}", output.display()));
}

fn stats(inputs: &InputFiles, config: Option<PathBuf>, out: &mut impl Write) -> Result<()> {
    let config = config.map(|path| Config::load(Some(&path))).transpose()?;
    let material = MaterialBuckets::new(config.as_ref().map_or(8, |config| config.network.output_buckets))?;
    let mut stats = Stats::new(material, config.as_ref().map(|config| config.network.inputs()).transpose()?);
    for (path, format) in inputs.list()? {
        let filter =
            config.as_ref().map_or_else(Filter::default, |config| config.data.filter).or(Filter::usual(format));
        read_with_progress(&path, format, |reader| {
            let more = reader.read(|entry| stats.add(entry, filter.keeps(entry)))?;
            if format.has_moves() {
                *stats.games.get_or_insert(0) += u64::from(more);
            }
            Ok(more)
        })?;
    }
    Ok(stats.print(out)?)
}

/// Checks every file, even after one has failed.
fn validate(inputs: &InputFiles) -> Result<()> {
    let mut faults = Vec::new();
    for (path, format) in inputs.list()? {
        let mut outcomes = [0u64; 3];
        let checked =
            read_with_progress(&path, format, |reader| reader.read(|entry| outcomes[entry.outcome() as usize] += 1));
        match (checked, outcomes.iter().sum::<u64>()) {
            (Err(error), _) if error.downcast_ref::<Stopped>().is_some() => return Err(error),
            (Err(error), _) => faults.push(error.to_string()),
            (Ok(()), 0) => faults.push(in_file(&path, "it has no positions").to_string()),
            (Ok(()), count) => {
                let [losses, draws, wins] = outcomes.map(|some| 100.0 * some as f64 / count as f64);
                let results = format!("the mover wins {wins:.1}%, draws {draws:.1}% and loses {losses:.1}%");
                say(format!("{}: {count} valid positions; {results}", path.display()));
            }
        }
    }
    if faults.is_empty() { Ok(()) } else { fail(faults.join("\nerror: ")) }
}

/// As [`Reader::read`], for a `visit` that can fail.
fn try_read(reader: &mut Reader, mut visit: impl FnMut(&FileEntry<'_>) -> Result<()>) -> Result<bool> {
    let mut visited = Ok(());
    let more = reader.read(|entry| {
        if visited.is_ok() {
            visited = visit(entry);
        }
    });
    visited.and(more)
}

fn head(inputs: &InputFiles, mut left: u64, moves: bool, out: &mut impl Write) -> Result<()> {
    for (path, format) in inputs.list()? {
        let (mut reader, mut more) = (Reader::open(path, format)?, true);
        while more && left > 0 {
            more = try_read(&mut reader, |entry| {
                let Some(fewer) = left.checked_sub(1) else { return Ok(()) };
                left = fewer;
                let played = entry.played_move().filter(|_| moves).map(|played| format!(" | {played}"));
                Ok(writeln!(out, "{entry}{}", played.unwrap_or_default())?)
            })?;
        }
    }
    Ok(())
}

impl Convert {
    fn run(self) -> Result<()> {
        let force = self.paths.force;
        let (inputs, output) = self.paths.resolve()?;
        let to = files::format_of(&output, self.to, "--to")?;
        let rules = self.filter.map(|path| path.map_or(Ok(Filter::default()), |path| read_toml(&path))).transpose()?;
        for (path, format) in &inputs {
            if to.has_moves() && !format.has_moves() {
                return Err(in_file(path, format!("{format} has no moves, so it cannot become {to}")));
            } else if output.canonicalize().is_ok_and(|output| path.canonicalize().is_ok_and(|path| path == output)) {
                return Err(in_file(path, "it cannot be both an input and the output"));
            }
        }
        let wanted = self.skip..self.skip.saturating_add(self.limit.unwrap_or(u64::MAX));
        let (mut writer, mut seen, mut written) = (writer(&output, to, force)?, 0, 0);
        for (path, format) in inputs {
            let filter = rules.map(|rules| rules.or(Filter::usual(format)));
            read_with_progress(&path, format, |reader| {
                let more = try_read(reader, |entry| {
                    if filter.is_none_or(|filter| filter.keeps(entry)) {
                        if wanted.contains(&seen) {
                            written += 1;
                            writer.write(entry)?;
                        }
                        seen += 1;
                    }
                    Ok(())
                })?;
                Ok(more && seen < wanted.end)
            })?;
        }
        writer.finish().map(|()| say_written(written, &output))
    }
}

impl Mix {
    fn run(self, mix: impl FnOnce(Mixer<'_>, &PathBuf) -> Result<u64>) -> Result<()> {
        let force = self.paths.force;
        let (inputs, output) = self.paths.resolve()?;
        let format = inputs[0].1;
        let written = Format::of(&output).ok().map(|format| (output.clone(), format));
        if let Some((path, other)) = inputs.iter().chain(&written).find(|(_, other)| *other != format) {
            return Err(in_file(
                path,
                format!("it is {other}, but the first file is {format}; use `data convert` for that"),
            ));
        }
        let (paths, progress) =
            (Vec::from_iter(inputs.iter().map(|(path, _)| path)), StoppableProgress::new(output.display())?);
        let mixer = Mixer::open(&paths, format, self.seed)?.overwrite(force);
        let positions = mix(mixer.on_progress(move |share| progress.update(share)), &output)?;
        say_written(positions, &output);
        Ok(())
    }
}

fn throughput(inputs: &InputFiles, workers: usize, seconds: u16, out: &mut impl Write) -> Result<()> {
    const BATCH: usize = 16_384;
    let data = files::open_data(inputs.list()?, Filter::default())?;
    let mut loader = Loader::new(data, Encoder::new(Chess768), BATCH).workers(workers);
    let (start, mut positions) = (Instant::now(), 0.0);
    while positions == 0.0 || start.elapsed() < Duration::from_secs(seconds.into()) {
        loader.next_batch()?;
        positions += BATCH as f64;
    }
    Ok(writeln!(out, "positions a second: {:.0}", positions / start.elapsed().as_secs_f64())?)
}
