//! The thread pool. A job is a number of chunks, fixed by the caller; which thread runs which is left to chance.
//!
//! Each thread starts on its own run of chunks, so that successive ops find their data in the same core's cache, and
//! then takes from the far end of the others'. The caller works too, and waits for chunks, never for threads: a worker
//! that is asleep or descheduled only means that the others do more.

mod disjoint;

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

pub(crate) use disjoint::{Disjoint, for_each_chunk, for_each_chunk_pair};
use parking_lot::Mutex;

use crate::simd::FlushDenormals;

/// The most threads that the pool can use.
pub const MAX_THREADS: usize = 512;

/// How long an idle worker polls before it sleeps. Waking one takes about 50 µs on a Zen 3 virtual machine, and the
/// gaps between the ops of a step are shorter than this.
const PATIENCE: Duration = Duration::from_micros(300);

type Task<'a> = &'a (dyn Fn(usize) + Sync);

#[repr(align(128))]
struct Lane {
    /// The unclaimed chunks: the first in the low half, and the end in the high half.
    chunks: AtomicU64,
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

#[repr(align(128))]
struct Job {
    number: AtomicUsize,
    lanes: AtomicUsize,
    task: AtomicPtr<Task<'static>>,
}

#[repr(align(128))]
struct Unfinished(AtomicUsize);

static LANES: [Lane; MAX_THREADS] =
    [const { Lane { chunks: AtomicU64::new(0), asleep: AtomicBool::new(false), thread: OnceLock::new() } };
        MAX_THREADS];
static JOB: Job =
    Job { number: AtomicUsize::new(0), lanes: AtomicUsize::new(0), task: AtomicPtr::new(std::ptr::null_mut()) };
static UNFINISHED: Unfinished = Unfinished(AtomicUsize::new(0));
static PLANS_RUNNING: AtomicUsize = AtomicUsize::new(0);
static PANIC: Mutex<Option<Box<dyn Any + Send>>> = Mutex::new(None);
/// Held by the caller of the current job. It guards the number of lanes that have a thread, counting the caller's.
static STAFFED: Mutex<usize> = Mutex::new(1);
static THREADS: LazyLock<AtomicUsize> = LazyLock::new(|| AtomicUsize::new(default_threads()));

thread_local! {
    static IN_CHUNK: Cell<bool> = const { Cell::new(false) };
}

fn default_threads() -> usize {
    match std::env::var("SINTERED_THREADS").as_deref().map(str::trim) {
        Ok("") | Err(_) => thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
        Ok(text) => text.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count)).unwrap_or_else(|| {
            panic!("SINTERED_THREADS is {text:?}, but it must be a number from 1 to {MAX_THREADS}");
        }),
    }
}

/// How many threads kernels use, counting the caller.
pub fn num_threads() -> usize {
    THREADS.load(Relaxed)
}

/// Sets how many threads kernels use, within `1..=MAX_THREADS`.
pub fn set_num_threads(count: usize) {
    THREADS.store(count.clamp(1, MAX_THREADS), Relaxed);
}

/// While this lives, a worker stays awake through gaps of several milliseconds, so a plan wakes the pool once.
pub(crate) struct StayAwake(());

impl StayAwake {
    pub fn begin() -> Self {
        PLANS_RUNNING.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for StayAwake {
    fn drop(&mut self) {
        PLANS_RUNNING.fetch_sub(1, Relaxed);
    }
}

/// Calls `task` once for each of `0..chunks`, and returns when all have finished.
///
/// One chunk runs on the calling thread at no cost. So does a job started from inside a chunk, or while another
/// thread's job has the pool. Otherwise a job costs about a microsecond, so chunks should take tens of those.
#[inline]
pub(crate) fn run(chunks: usize, task: impl Fn(usize) + Sync) {
    start(chunks, &task);
}

/// Never inlined, so that each task is compiled once.
#[inline(never)]
fn start(chunks: usize, task: Task<'_>) {
    if chunks == 1 { task(0) } else { share(chunks, task) }
}

fn share(chunks: usize, task: Task<'_>) {
    let wanted = num_threads().min(chunks);
    let free = wanted > 1 && u32::try_from(chunks).is_ok() && !IN_CHUNK.get();
    let Some(mut staffed) = free.then(|| STAFFED.try_lock()).flatten() else { return (0..chunks).for_each(task) };
    while *staffed < wanted && hire(*staffed) {
        *staffed += 1;
    }
    let lanes = wanted.min(*staffed);

    JOB.task.store((&raw const task).cast_mut().cast(), Relaxed);
    JOB.lanes.store(lanes, Relaxed);
    UNFINISHED.0.store(chunks, Relaxed);
    for (index, lane) in LANES[..lanes].iter().enumerate() {
        let bound = |index: usize| index as u64 * chunks as u64 / lanes as u64;
        lane.chunks.store(bound(index) | bound(index + 1) << 32, Release);
    }
    JOB.number.fetch_add(1, SeqCst);
    for lane in LANES[1..lanes].iter().filter(|lane| lane.asleep.load(SeqCst)) {
        lane.thread.get().inspect(|thread| thread.unpark());
    }

    IN_CHUNK.set(true);
    work(0);
    IN_CHUNK.set(false);
    while !poll(|| UNFINISHED.0.load(Acquire) == 0) {
        thread::yield_now();
    }
    let panic = PANIC.lock().take();
    drop(staffed);
    if let Some(payload) = panic {
        resume_unwind(payload);
    }
}

/// Starts the worker of a lane. If the system refuses, the pool makes do with fewer.
fn hire(index: usize) -> bool {
    let spawned = thread::Builder::new().name(format!("sintered-{index}")).spawn(move || serve(index));
    spawned.is_ok_and(|handle| LANES[index].thread.set(handle.thread().clone()).is_ok())
}

fn serve(index: usize) {
    let _flush = FlushDenormals::begin();
    IN_CHUNK.set(true);
    let mut seen = 0;
    let mut last_needed = Instant::now();
    // Even during a plan there is a limit, or a stream of small plans that need no worker would keep one busy.
    let patience = || if PLANS_RUNNING.load(Relaxed) > 0 { 20 * PATIENCE } else { PATIENCE };
    loop {
        while !poll(|| JOB.number.load(Acquire) != seen) && last_needed.elapsed() < patience() {
            thread::yield_now();
        }
        let number = JOB.number.load(Acquire);
        if number != seen && index < JOB.lanes.load(Relaxed) {
            work(index);
            last_needed = Instant::now();
        } else if last_needed.elapsed() >= patience() {
            LANES[index].asleep.store(true, SeqCst);
            if JOB.number.load(SeqCst) == number {
                thread::park();
            }
            LANES[index].asleep.store(false, Relaxed);
        }
        seen = number;
    }
}

/// Spins for a few microseconds, or until `done`.
fn poll(done: impl Fn() -> bool) -> bool {
    (0..256).any(|_| {
        std::hint::spin_loop();
        done()
    })
}

/// Runs chunks until none is unclaimed.
fn work(own: usize) {
    let lanes = JOB.lanes.load(Relaxed).max(own + 1);
    let mut finished = 0;
    for index in (own..lanes).chain(0..own) {
        while let Some(chunk) = claim(&LANES[index], index == own) {
            // SAFETY: a claim succeeds only on chunks that `share` published after it stored this pointer, and `share`
            // does not return, nor can another job start, until the claimed chunk is counted as finished below.
            let task = unsafe { *JOB.task.load(Relaxed) };
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| task(chunk))) {
                PANIC.lock().get_or_insert(payload);
            }
            finished += 1;
        }
    }
    if finished > 0 {
        UNFINISHED.0.fetch_sub(finished, Release);
    }
}

fn claim(lane: &Lane, from_front: bool) -> Option<usize> {
    let bounds = |word: u64| (word as u32 as usize, (word >> 32) as usize);
    let shrink = |word| (bounds(word).0 < bounds(word).1).then(|| if from_front { word + 1 } else { word - (1 << 32) });
    let (first, end) = bounds(lane.chunks.fetch_update(AcqRel, Acquire, shrink).ok()?);
    Some(if from_front { first } else { end - 1 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_chunk_runs_once_with_nested_and_competing_callers() {
        let caller = || {
            for chunks in (0..40).cycle().take(2000) {
                let counts: Vec<_> = (0..chunks).map(|_| AtomicUsize::new(0)).collect();
                run(chunks, |chunk| run(3, |_| _ = counts[chunk].fetch_add(1, Relaxed)));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 3));
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(caller)));
    }

    #[test]
    fn a_panic_in_a_chunk_reaches_the_caller_and_leaves_the_pool_usable() {
        let panic = catch_unwind(|| run(8, |chunk| assert_ne!(chunk, 7, "the last chunk"))).unwrap_err();
        assert!(panic.downcast_ref::<String>().unwrap().contains("the last chunk"));
        let sum = AtomicUsize::new(0);
        run(8, |chunk| _ = sum.fetch_add(chunk, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
