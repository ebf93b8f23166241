//! The profiler, which times each kernel that a thread runs, eagerly or in a compiled plan.

mod lines;
mod profiler;

use std::fmt;
use std::panic::Location;
use std::time::Duration;

use sintered_ir::Spec;
use sintered_ir::op::Op;

pub use self::lines::as_one_op;
pub(crate) use self::lines::{Line, LineHistory, LineShare, note_derivative_of, note_line};
pub(crate) use self::profiler::{Launch, Profiler, is_on, note};
use crate::context::ThreadContext;

/// How many ops, and how many lines, a profile displays before its table of all kernels.
const LEADING_ROWS: usize = 10;

/// Runs `f`, and times every kernel that this thread launches meanwhile. The result sums those times by op, by the line
/// of your program that called the op, and by kernel. A compiled function may run several kernels at once, so their
/// times can add up to more than the whole.
///
/// ```
/// # use sintered::{profile, prelude::*};
/// let x = Tensor::randn([64, 64]);
/// let (_, report) = profile(|| x.matmul(&x).relu());
/// println!("{report}");
/// assert_eq!((report.kernels().len(), report.ops().len(), report.lines().len()), (2, 2, 1));
/// ```
#[track_caller]
pub fn profile<R>(f: impl FnOnce() -> R) -> (R, Profile) {
    let mut profiler = Some(Profiler::new());
    let result = ThreadContext::with(|context| context.profiler.scope(&mut profiler, f));
    let mut profiler = profiler.expect("nothing takes an open profile away");
    profiler.end_line(Location::caller());
    (result, profiler.finish())
}

#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "files"), expect(dead_code, reason = "only the Chrome trace reads it"))]
struct KernelLaunch {
    kernel: usize,
    start: Duration,
    time: Duration,
}

/// What [`profile`] measured. It displays as the ten slowest ops, the ten slowest lines, and then every kernel.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "files"), expect(dead_code, reason = "only the Chrome trace reads the events"))]
pub struct Profile {
    elapsed: Duration,
    kernels: Vec<KernelTime>,
    ops: Vec<TotalTime>,
    lines: Vec<TotalTime>,
    /// By the index that events use.
    names: Vec<String>,
    events: Vec<KernelLaunch>,
}

/// All the launches that belong to one op, or to one line.
#[derive(Clone, Debug)]
pub struct TotalTime {
    name: String,
    calls: usize,
    time: Duration,
}

impl TotalTime {
    /// An op, such as `matmul+map`, whose wording may change; or a file and a line, such as `src/main.rs:12`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many launches of kernels it had a part in.
    pub fn calls(&self) -> usize {
        self.calls
    }

    /// How long they took in all.
    pub fn time(&self) -> Duration {
        self.time
    }
}

/// All the launches of one kernel on one set of shapes.
#[derive(Clone, Debug)]
pub struct KernelTime {
    name: String,
    calls: usize,
    time: Duration,
    /// For one launch.
    flops: f64,
    bytes: usize,
}

impl KernelTime {
    fn new(op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Self {
        let (name, flops) = (op.label_with_shapes(inputs, outputs), op.flops(inputs, outputs));
        let bytes = inputs.iter().chain(outputs).map(Spec::distinct_bytes).sum();
        Self { name, calls: 0, time: Duration::ZERO, flops, bytes }
    }

    /// What it computes, and on which shapes. The wording may change.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How often it ran.
    pub fn calls(&self) -> usize {
        self.calls
    }

    /// How long it took in all.
    pub fn time(&self) -> Duration {
        self.time
    }

    /// For products, the rate of the plain algorithm's arithmetic in GFLOP/s; else 0. Winograd convolution does less
    /// than that, and so can seem to pass the processor's peak.
    pub fn gflops(&self) -> f64 {
        self.rate(self.flops)
    }

    /// The bytes of its inputs and outputs, in GB/s.
    pub fn gigabytes_per_second(&self) -> f64 {
        self.rate(self.bytes as f64)
    }

    fn rate(&self, each: f64) -> f64 {
        each * self.calls as f64 / self.time.as_nanos().max(1) as f64
    }
}

impl Profile {
    /// The kernels, slowest first.
    pub fn kernels(&self) -> &[KernelTime] {
        &self.kernels
    }

    /// The time of each op over all its shapes, slowest first.
    pub fn ops(&self) -> &[TotalTime] {
        &self.ops
    }

    /// The time of each line of the program, slowest first.
    ///
    /// The backward pass of an op belongs to the line of that op. A kernel that was fused from several lines is divided
    /// among them, by an estimate of their work. A `try_` op does not know its line, and counts towards the next op's.
    pub fn lines(&self) -> &[TotalTime] {
        &self.lines
    }

    /// Writes the first million launches as a timeline that `chrome://tracing` and Perfetto open.
    #[cfg(feature = "files")]
    pub fn save_chrome_trace(&self, path: impl AsRef<std::path::Path>) -> crate::Result<()> {
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let event = |&KernelLaunch { kernel, start, time }: &KernelLaunch| {
            let (name, start, time) = (&self.names[kernel], micros(start), micros(time));
            serde_json::json!({"name": name, "ph": "X", "ts": start, "dur": time, "pid": 0, "tid": 0})
        };
        let written = sintered_atomic::replace(path.as_ref(), |file| {
            file.write_all(b"{\"traceEvents\":[")?;
            for (index, event) in self.events.iter().map(event).enumerate() {
                write!(file, "{}\n{event}", if index == 0 { "" } else { "," })?;
            }
            file.write_all(b"\n]}\n")
        });
        written.map_err(|cause| crate::Error::file(path, cause))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ms = |time: Duration| time.as_secs_f64() * 1e3;
        let total: Duration = self.kernels.iter().map(|kernel| kernel.time).sum();
        let share = |time: Duration| 100.0 * ms(time) / ms(total).max(f64::MIN_POSITIVE);
        for (heading, totals) in [("op", &self.ops), ("line", &self.lines)] {
            writeln!(f, "{:>10} {:>6} {:>7}  {heading}", "ms", "share", "calls")?;
            for TotalTime { name, calls, time } in totals.iter().take(LEADING_ROWS) {
                writeln!(f, "{:>10.3} {:>5.1}% {calls:>7}  {name}", ms(*time), share(*time))?;
            }
            writeln!(f)?;
        }
        writeln!(f, "{:>10} {:>6} {:>7} {:>8} {:>6}  kernel", "ms", "share", "calls", "GFLOP/s", "GB/s")?;
        for kernel in &self.kernels {
            let KernelTime { name, calls, time, flops, .. } = kernel;
            let (share, bandwidth) = (share(*time), kernel.gigabytes_per_second());
            let gflops = if *flops > 0.0 { format!("{:.1}", kernel.gflops()) } else { String::new() };
            writeln!(f, "{:>10.3} {share:>5.1}% {calls:>7} {gflops:>8} {bandwidth:>6.1}  {name}", ms(*time))?;
        }
        write!(f, "{:>10.3} ms in kernels, of {:.3} ms", ms(total), ms(self.elapsed))
    }
}
