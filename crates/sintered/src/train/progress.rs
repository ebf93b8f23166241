//! A progress bar, or plain lines where there is no terminal.

use std::fmt::{self, Display};
use std::io::{self, Write as _};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressState, ProgressStyle};

/// Without a terminal, this long passes between lines.
const LINE_EVERY: Duration = Duration::from_secs(10);
/// The resolution of a bar that shows a share of the work.
const SHARE_STEPS: u64 = 1000;

/// Shows the steps done, their rate and the time left: as a bar on standard error if that is a terminal, and else as a
/// line on standard output every ten seconds. Dropping it removes the bar.
///
/// ```
/// let mut progress = sintered::train::Progress::new(0, Some(100));
/// for step in 1..=100 {
///     progress.show(format_args!("loss {:.4}", 1.0 / step as f64));
///     progress.advance_to(step);
/// }
/// progress.println("done");
/// ```
pub struct Progress {
    bar: ProgressBar,
    last_line_time: Instant,
    last_line_step: u64,
}

impl Progress {
    /// For a run that has had `done` steps, of `total` if that is known.
    pub fn new(done: u64, total: Option<u64>) -> Self {
        let template = match total {
            Some(_) => "{bar:20} {pos}/{len}  {rate}  {eta} left  {wide_msg}",
            None => "step {pos}  {rate}  {wide_msg}",
        };
        Self::with_template(template, done, total)
    }

    /// A bar for work that has no steps, which [`set_share`](Self::set_share) moves. Without a terminal it shows nothing.
    #[doc(hidden)]
    pub fn labelled(label: impl Display) -> Self {
        let mut progress = Self::with_template("{msg} {wide_bar} {eta} left", 0, Some(SHARE_STEPS));
        progress.show(label);
        progress
    }

    /// Notes that this share of the work is done, from 0 to 1.
    #[doc(hidden)]
    pub fn set_share(&self, share: f64) {
        self.bar.set_position((share * SHARE_STEPS as f64) as u64);
    }

    fn with_template(template: &str, done: u64, total: Option<u64>) -> Self {
        let speed = |state: &ProgressState, out: &mut dyn fmt::Write| _ = write!(out, "{}", rate(state.per_sec()));
        let style = ProgressStyle::with_template(template).expect("the template is valid").with_key("rate", speed);
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::stderr_with_hz(5));
        let bar = bar.with_style(style).with_position(done);
        bar.reset_eta();
        Self { bar, last_line_time: Instant::now(), last_line_step: done }
    }

    /// Notes that `step` steps are done.
    pub fn advance_to(&mut self, step: u64) {
        self.bar.set_position(step);
        let is_line_due = self.last_line_time.elapsed() >= LINE_EVERY && step > self.last_line_step;
        if is_line_due && self.bar.is_hidden() {
            self.print_progress_line(step);
        }
    }

    fn print_progress_line(&mut self, step: u64) {
        let speed = (step - self.last_line_step) as f64 / self.last_line_time.elapsed().as_secs_f64();
        (self.last_line_time, self.last_line_step) = (Instant::now(), step);
        let (rate, message) = (rate(speed), self.bar.message());
        self.println(match self.bar.length() {
            Some(total) => {
                format!("step {step}/{total}  {rate}  {}  {message}", time_left(total.saturating_sub(step), speed))
            }
            None => format!("step {step}  {rate}  {message}"),
        });
    }

    /// Sets the text that follows the count, such as [`Scores`](super::Scores).
    pub fn show(&mut self, text: impl Display) {
        self.bar.set_message(printable(text));
    }

    /// Prints a line on standard output, above the bar. A closed output does not end the run.
    pub fn println(&self, line: impl Display) {
        self.bar.suspend(|| _ = writeln!(io::stdout(), "{}", printable(line)));
    }

    /// Hides the bar while `work` runs, which must not use it.
    pub(super) fn suspend<T>(&self, work: impl FnOnce() -> T) -> T {
        self.bar.suspend(work)
    }
}

/// How long `steps` more steps will take, such as `3m left`.
pub fn time_left(steps: u64, steps_a_second: f64) -> String {
    let time = Duration::try_from_secs_f64(steps as f64 / steps_a_second).unwrap_or(Duration::MAX);
    format!("{:#} left", HumanDuration(time))
}

fn rate(steps_a_second: f64) -> String {
    match steps_a_second {
        slow if slow > 0.0 && slow < 1.0 => format!("{:.1} s/step", 1.0 / slow),
        fast => format!("{fast:.1} steps/s"),
    }
}

/// Names come from users' files, and a control character in one could drive the terminal.
fn printable(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").field("done", &self.bar.position()).field("total", &self.bar.length()).finish()
    }
}
