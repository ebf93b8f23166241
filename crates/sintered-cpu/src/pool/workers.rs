//! The worker threads, and how they share the chunks of a job.
//!
//! Each thread has a queue with its own run of chunks, so that successive ops find their data in the same core's cache.
//! When that is empty it takes from the far end of the others': work stealing (Blumofe and Leiserson, 1999, "Scheduling
//! Multithreaded Computations by Work Stealing"). The caller works too, and waits for chunks, never for threads: a
//! worker that is asleep or descheduled only means that the others do more.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::simd::FlushDenormals;

/// The most threads that the pool can use.
pub const MAX_THREADS: usize = 512;

/// How long an idle worker polls before it sleeps. Waking one takes about 50 µs on a Zen 3 virtual machine, and the
/// gaps between the ops of a step are shorter than this.
const SPIN_TIME: Duration = Duration::from_micros(300);

type ChunkFn<'a> = &'a (dyn Fn(usize) + Sync);

/// What belongs to one thread. The caller's is the first. Like the two below, it has its cache lines to itself.
#[repr(align(128))]
struct WorkerQueue {
    /// The unclaimed chunks: the first in the low half, and the end in the high half.
    chunks: AtomicU64,
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

/// The pool runs one job at a time.
#[repr(align(128))]
struct CurrentJob {
    /// Counts the jobs. A worker watches it for a change.
    number: AtomicUsize,
    /// How many threads take part.
    threads: AtomicUsize,
    task: AtomicPtr<ChunkFn<'static>>,
}

/// How many chunks of the job have not finished.
#[repr(align(128))]
struct Unfinished(AtomicUsize);

static QUEUES: [WorkerQueue; MAX_THREADS] =
    [const { WorkerQueue { chunks: AtomicU64::new(0), asleep: AtomicBool::new(false), thread: OnceLock::new() } };
        MAX_THREADS];
static JOB: CurrentJob = CurrentJob {
    number: AtomicUsize::new(0),
    threads: AtomicUsize::new(0),
    task: AtomicPtr::new(std::ptr::null_mut()),
};
static UNFINISHED: Unfinished = Unfinished(AtomicUsize::new(0));
static PLANS_RUNNING: AtomicUsize = AtomicUsize::new(0);
static PANIC: Mutex<Option<Box<dyn Any + Send>>> = Mutex::new(None);
/// Held by the caller of the current job. It guards the number of threads that exist, counting the caller.
static SPAWNED: Mutex<usize> = Mutex::new(1);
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
    run_dyn(chunks, &task);
}

/// Never inlined, so that each task is compiled once.
#[inline(never)]
fn run_dyn(chunks: usize, task: ChunkFn<'_>) {
    if chunks == 1 { task(0) } else { run_in_parallel(chunks, task) }
}

fn run_in_parallel(chunks: usize, task: ChunkFn<'_>) {
    let wanted = num_threads().min(chunks);
    // A queue counts its chunks in 32 bits.
    let can_share = wanted > 1 && u32::try_from(chunks).is_ok() && !IN_CHUNK.get();
    let pool = if can_share { SPAWNED.try_lock() } else { None };
    let Some(mut spawned) = pool else { return (0..chunks).for_each(task) };
    while *spawned < wanted && spawn_worker(*spawned) {
        *spawned += 1;
    }
    let threads = wanted.min(*spawned);

    JOB.task.store((&raw const task).cast_mut().cast(), Relaxed);
    JOB.threads.store(threads, Relaxed);
    UNFINISHED.0.store(chunks, Relaxed);
    for (index, queue) in QUEUES[..threads].iter().enumerate() {
        let bound = |index: usize| index as u64 * chunks as u64 / threads as u64;
        queue.chunks.store(bound(index) | (bound(index + 1) << 32), Release);
    }
    JOB.number.fetch_add(1, SeqCst);
    for queue in QUEUES[1..threads].iter().filter(|queue| queue.asleep.load(SeqCst)) {
        queue.thread.get().inspect(|thread| thread.unpark());
    }

    IN_CHUNK.set(true);
    run_chunks(0);
    IN_CHUNK.set(false);
    while !spin_until(|| UNFINISHED.0.load(Acquire) == 0) {
        thread::yield_now();
    }
    let panic = PANIC.lock().take();
    drop(spawned);
    if let Some(payload) = panic {
        resume_unwind(payload);
    }
}

/// Spawns the worker of a queue. If the system refuses, the pool makes do with fewer.
fn spawn_worker(index: usize) -> bool {
    let spawned = thread::Builder::new().name(format!("sintered-{index}")).spawn(move || worker_loop(index));
    spawned.is_ok_and(|handle| QUEUES[index].thread.set(handle.thread().clone()).is_ok())
}

/// Spins while jobs come often, and parks when they stop.
fn worker_loop(index: usize) {
    let _flush = FlushDenormals::begin();
    IN_CHUNK.set(true);
    let mut seen = 0;
    let mut last_needed = Instant::now();
    // Even during a plan there is a limit, or a stream of small plans that need no worker would keep one busy.
    let spin_time = || if PLANS_RUNNING.load(Relaxed) > 0 { 20 * SPIN_TIME } else { SPIN_TIME };
    loop {
        while !spin_until(|| JOB.number.load(Acquire) != seen) && last_needed.elapsed() < spin_time() {
            thread::yield_now();
        }
        let number = JOB.number.load(Acquire);
        if number != seen && index < JOB.threads.load(Relaxed) {
            run_chunks(index);
            last_needed = Instant::now();
        } else if last_needed.elapsed() >= spin_time() {
            // Either `run_in_parallel` sees this flag and unparks the thread, or the thread sees the new job.
            QUEUES[index].asleep.store(true, SeqCst);
            if JOB.number.load(SeqCst) == number {
                thread::park();
            }
            QUEUES[index].asleep.store(false, Relaxed);
        }
        seen = number;
    }
}

/// Spins for a few microseconds, or until `done`.
fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..256).any(|_| {
        std::hint::spin_loop();
        done()
    })
}

/// Runs chunks until none is unclaimed.
fn run_chunks(own: usize) {
    let threads = JOB.threads.load(Relaxed).max(own + 1);
    let mut finished = 0;
    for index in (own..threads).chain(0..own) {
        while let Some(chunk) = claim(&QUEUES[index], index == own) {
            // SAFETY: a claim succeeds only on chunks that `run_in_parallel` published after it stored this pointer,
            // and `run_in_parallel` does not return, nor can another job start, until the claimed chunk is counted as
            // finished below.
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

/// Takes one chunk off a queue. Its owner takes from the front, and other threads steal from the back.
fn claim(queue: &WorkerQueue, from_front: bool) -> Option<usize> {
    let unpack = |word: u64| word as u32 as usize..(word >> 32) as usize;
    let shrink = |word: u64| match unpack(word).is_empty() {
        true => None,
        false if from_front => Some(word + 1),
        false => Some(word - (1 << 32)),
    };
    let unclaimed = unpack(queue.chunks.fetch_update(AcqRel, Acquire, shrink).ok()?);
    Some(if from_front { unclaimed.start } else { unclaimed.end - 1 })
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
