//! Timing, and the line of JSON that every contender prints, as in `peers/timing.py`.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sintered::Device;

pub const CHECKED_STEPS: usize = 5;

/// For how long work is repeated.
#[derive(Clone, Copy)]
pub enum Span {
    /// And at least thrice.
    Time(Duration),
    /// Exactly so often, which is at least once.
    Steps(usize),
    /// Once for each of so many batches. They differ in cost, so their mean counts, and not their median.
    Batches(usize),
}

/// Runs the checked steps as the warm-up, then times further steps.
pub fn report(step: impl Fn() -> f64, span: Span, device: Device) -> Value {
    let start = Instant::now();
    let mut losses = vec![step()];
    let first = start.elapsed();
    device.reset_peak_memory();
    losses.extend((1..CHECKED_STEPS).map(|_| step()));
    json!({
        "step_ms": average_over(step, span) * 1e3,
        "first_step_ms": first.as_secs_f64() * 1e3,
        "losses": losses,
        "peak_rss_mb": peak_rss_mb(),
        "peak_device_mb": device.memory().filter(|_| !device.is_cpu()).map(|memory| memory.peak as f64 / 1048576.0),
    })
}

/// The median time of `work`, repeated for `time` and at least thrice.
pub fn median_seconds<T>(work: impl Fn() -> T, time: Duration) -> f64 {
    average_over(work, Span::Time(time))
}

fn average_over<T>(work: impl Fn() -> T, span: Span) -> f64 {
    let (fewest, time) = match span {
        Span::Time(time) => (3, time),
        Span::Steps(count) | Span::Batches(count) => (count, Duration::ZERO),
    };
    let (begin, mut times) = (Instant::now(), Vec::new());
    while times.len() < fewest || begin.elapsed() < time {
        let start = Instant::now();
        std::hint::black_box(work());
        times.push(start.elapsed().as_secs_f64());
    }
    match span {
        Span::Batches(count) => times.iter().sum::<f64>() / count as f64,
        _ => median(&mut times),
    }
}

/// Of one value at least.
pub fn median(times: &mut [f64]) -> f64 {
    times.sort_by(f64::total_cmp);
    times[(times.len() - 1) / 2].midpoint(times[times.len() / 2])
}

/// This program's peak resident memory, where the system has Linux's `/proc`.
pub fn peak_rss_mb() -> Option<f64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    let kilobytes: f64 = field("VmHWM:").or_else(|| field("VmRSS:"))?.split_whitespace().next()?.parse().ok()?;
    Some(kilobytes / 1024.0)
}
