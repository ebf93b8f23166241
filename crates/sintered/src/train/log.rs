//! A run's scores on the disk. `log.csv` is the record; the TensorBoard file and the report are made from it again when
//! a run is resumed.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::report::{REFRESH_SECONDS, Report};
use super::{ConfusionMatrix, Scores, files, tensorboard};
use crate::atomic;
use crate::{Error, Result};

const CSV: &str = "log.csv";
const REPORT: &str = "report.html";
const COLUMNS: [&str; 4] = ["step", "time", "name", "value"];
const EVENTS: (&str, &str) = ("events.out.tfevents.", ".sintered");

/// Writes scores to a folder as `log.csv`, as a TensorBoard event file, and as `report.html`: one page with curves, the
/// confusion matrix and the model's summary, which reloads itself during the run.
///
/// ```
/// use sintered::train::{RunLog, Scores};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let mut log = RunLog::open(&folder, 0)?;
/// for step in 1..=3 {
///     let mut scores = Scores::new();
///     scores.set("loss", 1.0 / step as f64);
///     log.record(step, &scores)?;
/// }
/// log.finish("finished")?;
/// # Ok::<(), sintered::Error>(())
/// ```
pub struct RunLog {
    folder: PathBuf,
    csv: csv::Writer<File>,
    events: BufWriter<File>,
    /// The step that the run was resumed at, and the scores that were recorded for it before.
    recorded: (u64, Vec<String>),
    report: Report,
    reported: Option<Instant>,
}

impl RunLog {
    /// The log of a run that has had `step` steps. What the folder has of later steps is dropped, since they will be
    /// taken again. With 0, an earlier log is moved to `earlier-1` in the folder, or the next that is free. Resume the
    /// run's [`Checkpoints`](super::Checkpoints) first, which keeps other runs out.
    ///
    /// # Errors
    /// If the folder cannot be written, or has a `log.csv` that is not such a log.
    pub fn open(folder: impl AsRef<Path>, step: u64) -> Result<Self> {
        let folder = folder.as_ref();
        Self::start(folder, step).map_err(|cause| Error::file(folder, cause))
    }

    fn start(folder: &Path, step: u64) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        if step == 0 && holds_scores(folder)? {
            move_to(folder, &files::make_earlier(folder)?)?;
        }
        let (path, mut old) = (folder.join(CSV), read(folder)?);
        for name in files::names(folder)?.iter().filter(|name| is_event_file(name)) {
            fs::remove_file(folder.join(name))?;
        }

        let mut events = BufWriter::new(File::create(folder.join(format!("{}{:.0}{}", EVENTS.0, now(), EVENTS.1)))?);
        tensorboard::write_header(&mut events, now())?;
        let title = folder.file_name().unwrap_or(folder.as_os_str()).to_string_lossy().into_owned();
        let (mut report, mut recorded) = (Report::new(title), Vec::new());
        atomic::replace(&path, |out| {
            let mut kept = csv::Writer::from_writer(out);
            kept.write_record(COLUMNS)?;
            // A run that was killed may have left half a row.
            let rows = old.iter_mut().flat_map(csv::Reader::records).filter_map(|row| Row::parse(&row.ok()?));
            for row in rows.filter(|row| row.step <= step) {
                row.write(&mut kept, &mut events, &mut report)?;
                recorded.extend((row.step == step).then_some(row.name));
            }
            kept.flush()
        })?;
        events.flush()?;
        let csv = csv::Writer::from_writer(File::options().append(true).open(path)?);
        Ok(Self { folder: folder.into(), csv, events, recorded: (step, recorded), report, reported: None })
    }

    /// Gives the report a description of the model, such as its [`summary`](crate::Module::summary).
    #[must_use]
    pub fn summary(mut self, summary: impl Display) -> Self {
        self.report.summary = Some(summary.to_string());
        self
    }

    /// Logs the scores as they are after `step` steps. The report draws `val_loss` beside `loss`, and so on, and is
    /// written again every five seconds at most.
    ///
    /// # Errors
    /// If a file cannot be written.
    pub fn record(&mut self, step: u64, scores: &Scores) -> Result<()> {
        let is_new = |name: &str| step != self.recorded.0 || !self.recorded.1.iter().any(|known| known == name);
        let (time, mut fresh) = (now(), scores.iter().filter(|(name, _)| is_new(name)));
        let written = fresh.try_for_each(|(name, value)| {
            Row { step, time, name: name.into(), value }.write(&mut self.csv, &mut self.events, &mut self.report)
        });
        drop(fresh);
        written
            .and_then(|()| self.csv.flush())
            .and_then(|()| self.events.flush())
            .map_err(|cause| Error::file(&self.folder, cause))?;
        self.show_confusion(scores.confusion());
        if self.reported.is_none_or(|then| then.elapsed() >= Duration::from_secs(REFRESH_SECONDS)) {
            self.write_report()?;
        }
        Ok(())
    }

    /// Writes the report a last time, with `ending` as its state, so that it stops reloading.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn finish(mut self, ending: impl Display) -> Result<()> {
        self.report.ending = Some(ending.to_string());
        self.write_report()
    }

    pub(super) fn show_confusion(&mut self, matrix: Option<&ConfusionMatrix>) {
        self.report.confusion = matrix.cloned().or(self.report.confusion.take());
    }

    fn write_report(&mut self) -> Result<()> {
        let path = self.folder.join(REPORT);
        atomic::replace(&path, |out| write!(out, "{}", self.report)).map_err(|cause| Error::file(path, cause))?;
        self.reported = Some(Instant::now());
        Ok(())
    }
}

impl fmt::Debug for RunLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunLog").field("folder", &self.folder).finish_non_exhaustive()
    }
}

/// The folder's CSV file after its header, if it has one.
fn read(folder: &Path) -> io::Result<Option<csv::Reader<File>>> {
    let mut reader = match File::open(folder.join(CSV)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => csv::Reader::from_reader(opened?),
    };
    if !reader.byte_headers()?.iter().eq(COLUMNS.map(str::as_bytes)) {
        return Err(io::Error::other(format!("its {CSV} lacks the header {}; move it away", COLUMNS.join(","))));
    }
    Ok(Some(reader))
}

fn is_event_file(name: &str) -> bool {
    name.starts_with(EVENTS.0) && name.ends_with(EVENTS.1)
}

fn is_log_file(name: &str) -> bool {
    [CSV, REPORT].contains(&name) || is_event_file(name)
}

/// Whether the CSV file has a row or, where there is none, one of a log's other files is left.
fn holds_scores(folder: &Path) -> io::Result<bool> {
    match read(folder)? {
        Some(mut reader) => Ok(reader.byte_records().next().is_some()),
        None => Ok(files::names(folder)?.iter().any(|name| is_log_file(name))),
    }
}

/// Whether a new log in the folder would replace an earlier one.
pub(super) fn has_earlier_run(folder: &Path) -> Result<bool> {
    holds_scores(folder).map_err(|cause| Error::file(folder, cause))
}

/// Moves a log's files to the folder `to`.
pub(super) fn move_to(folder: &Path, to: &Path) -> io::Result<()> {
    let names = files::names(folder)?;
    names.iter().filter(|name| is_log_file(name)).try_for_each(|name| fs::rename(folder.join(name), to.join(name)))
}

/// Seconds since 1970.
fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

struct Row {
    step: u64,
    time: f64,
    name: String,
    value: f64,
}

impl Row {
    fn parse(cells: &csv::StringRecord) -> Option<Self> {
        let name = cells.get(2)?;
        let name = name.strip_prefix('\'').unwrap_or(name).to_owned();
        Some(Self {
            step: cells.get(0)?.parse().ok()?,
            time: cells.get(1)?.parse().ok()?,
            name,
            value: cells.get(3)?.parse().ok()?,
        })
    }

    fn write(&self, csv: &mut csv::Writer<impl Write>, events: &mut dyn Write, report: &mut Report) -> io::Result<()> {
        let Self { step, time, name, value } = self;
        // A spreadsheet would run a cell that starts like a formula.
        let guard = if name.starts_with(['=', '+', '-', '@', '\t', '\r', '\'']) { "'" } else { "" };
        csv.write_record([step.to_string(), format!("{time:.3}"), format!("{guard}{name}"), format!("{value:?}")])?;
        report.push(*step, name, *value);
        tensorboard::write_scalar(events, *time, *step, name, *value)
    }
}
