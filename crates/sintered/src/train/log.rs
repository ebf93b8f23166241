//! A run's scores on the disk. `log.csv` is the record; the TensorBoard file and the report are made from it again when
//! a run is resumed.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use sintered_core::internal::sorting;

use super::report::{REFRESH_SECONDS, Report};
use super::{ConfusionMatrix, Scores, files, tensorboard};
use crate::atomic;
use crate::{Error, Result};

const CSV: &str = "log.csv";
const REPORT: &str = "report.html";
const COLUMNS: [&str; 4] = ["step", "time", "name", "value"];
/// An event file is named by these two, with the time between them.
const EVENTS_PREFIX: &str = "events.out.tfevents.";
const EVENTS_SUFFIX: &str = ".sintered";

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
    /// The step that the run was resumed at.
    start_step: u64,
    /// The scores that the file has for that step already, which are not written twice.
    logged_at_start: Vec<String>,
    report: Report,
    /// When the report was last written.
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
        let (path, old_rows) = (folder.join(CSV), rows_until(folder, step)?);
        for name in files::file_names(folder)?.iter().filter(|name| is_event_file(name)) {
            fs::remove_file(folder.join(name))?;
        }

        let mut events =
            BufWriter::new(File::create(folder.join(format!("{EVENTS_PREFIX}{:.0}{EVENTS_SUFFIX}", now())))?);
        tensorboard::write_header(&mut events, now())?;
        let title = folder.file_name().unwrap_or(folder.as_os_str()).to_string_lossy().into_owned();
        let (mut report, mut logged_at_start) = (Report::new(title), Vec::new());
        atomic::replace(&path, |out| {
            let mut kept = csv::Writer::from_writer(out);
            kept.write_record(COLUMNS)?;
            for row in old_rows {
                row.write(&mut kept, &mut events, &mut report)?;
                if row.step == step {
                    logged_at_start.push(row.name);
                }
            }
            kept.flush()
        })?;
        events.flush()?;
        let csv = csv::Writer::from_writer(File::options().append(true).open(path)?);
        Ok(Self { folder: folder.into(), csv, events, start_step: step, logged_at_start, report, reported: None })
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
        self.append(step, scores).map_err(|cause| Error::file(&self.folder, cause))?;
        self.show_confusion(scores.confusion());
        if self.reported.is_none_or(|then| then.elapsed() >= Duration::from_secs(REFRESH_SECONDS)) {
            self.write_report()?;
        }
        Ok(())
    }

    fn append(&mut self, step: u64, scores: &Scores) -> io::Result<()> {
        let time = now();
        for (name, value) in scores.iter() {
            let is_logged = step == self.start_step && self.logged_at_start.iter().any(|logged| logged == name);
            if !is_logged {
                Row { step, time, name: name.into(), value }.write(
                    &mut self.csv,
                    &mut self.events,
                    &mut self.report,
                )?;
            }
        }
        self.csv.flush()?;
        self.events.flush()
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
fn open_csv(folder: &Path) -> io::Result<Option<csv::Reader<File>>> {
    let mut reader = match File::open(folder.join(CSV)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => csv::Reader::from_reader(opened?),
    };
    if !reader.byte_headers()?.iter().eq(COLUMNS.map(str::as_bytes)) {
        return Err(io::Error::other(format!("its {CSV} lacks the header {}; move it away", COLUMNS.join(","))));
    }
    Ok(Some(reader))
}

/// The rows of the folder's CSV file up to `step`. A run that was killed may have left half a row, which is skipped.
fn rows_until(folder: &Path, step: u64) -> io::Result<impl Iterator<Item = Row> + use<>> {
    let records = open_csv(folder)?.into_iter().flat_map(csv::Reader::into_records);
    Ok(records.filter_map(|record| Row::parse(&record.ok()?)).filter(move |row| row.step <= step))
}

/// The training loss and the validation loss of a run, each as pairs of a step and a value.
#[derive(Debug, Default)]
pub struct History {
    /// The scores named `loss`.
    pub training: Vec<(u64, f64)>,
    /// The scores named `val_loss`.
    pub validation: Vec<(u64, f64)>,
}

/// The losses that the log in `folder` has up to `step`. Without a log there are none.
pub fn read_history(folder: &Path, step: u64) -> Result<History> {
    let mut history = History::default();
    for row in rows_until(folder, step).map_err(|cause| Error::file(folder, cause))? {
        match row.name.as_str() {
            "loss" => history.training.push((row.step, row.value)),
            "val_loss" => history.validation.push((row.step, row.value)),
            _ => {}
        }
    }
    Ok(history)
}

/// Replaces the log in `folder` by `history`, for a run that was logged in another format until now.
pub fn write_history(folder: &Path, history: &History) -> Result<()> {
    let (path, time) = (folder.join(CSV), now());
    let mut rows = Vec::new();
    for (name, losses) in [("loss", &history.training), ("val_loss", &history.validation)] {
        rows.extend(losses.iter().map(|&(step, value)| Row { step, time, name: name.into(), value }));
    }
    sorting::sort_by_key(&mut rows, |row| row.step);
    let written = atomic::replace(&path, |out| {
        let mut csv = csv::Writer::from_writer(out);
        csv.write_record(COLUMNS)?;
        rows.iter().try_for_each(|row| row.write_csv(&mut csv))?;
        csv.flush()
    });
    written.map_err(|cause| Error::file(path, cause))
}

fn is_event_file(name: &str) -> bool {
    name.starts_with(EVENTS_PREFIX) && name.ends_with(EVENTS_SUFFIX)
}

fn is_log_file(name: &str) -> bool {
    [CSV, REPORT].contains(&name) || is_event_file(name)
}

/// Whether the CSV file has a row or, where there is none, one of a log's other files is left.
fn holds_scores(folder: &Path) -> io::Result<bool> {
    match open_csv(folder)? {
        Some(mut reader) => Ok(reader.byte_records().next().is_some()),
        None => Ok(files::file_names(folder)?.iter().any(|name| is_log_file(name))),
    }
}

/// Whether a new log in the folder would replace an earlier one.
pub(super) fn has_earlier_run(folder: &Path) -> Result<bool> {
    holds_scores(folder).map_err(|cause| Error::file(folder, cause))
}

/// Moves a log's files to the folder `to`, which is made if there are any.
pub(super) fn move_to(folder: &Path, to: &Path) -> io::Result<()> {
    for name in files::file_names(folder)?.iter().filter(|name| is_log_file(name)) {
        fs::create_dir_all(to)?;
        fs::rename(folder.join(name), to.join(name))?;
    }
    Ok(())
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
        self.write_csv(csv)?;
        report.push(self.step, &self.name, self.value);
        tensorboard::write_scalar(events, self.time, self.step, &self.name, self.value)
    }

    fn write_csv(&self, csv: &mut csv::Writer<impl Write>) -> io::Result<()> {
        let Self { step, time, name, value } = self;
        // A spreadsheet would run a cell that starts like a formula.
        let guard = if name.starts_with(['=', '+', '-', '@', '\t', '\r', '\'']) { "'" } else { "" };
        Ok(csv.write_record([
            step.to_string(),
            format!("{time:.3}"),
            format!("{guard}{name}"),
            format!("{value:?}"),
        ])?)
    }
}
