//! The prefetcher: threads make numbered results ahead of time, and each result is taken by its number.
//!
//! A thread claims the next number, makes that result, and puts it in a shared queue. Since results are taken by
//! number, neither the count of threads nor their timing changes the order. A claim waits while the queue is at its
//! capacity, which bounds the memory.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex};

/// Threads that wait for room are woken once the queue's capacity, divided by this, is free.
const REFILL_DIVISOR: usize = 16;

/// Dropping it closes the queue, and waits for each thread to finish the result that it is making.
pub(super) struct Prefetcher<T> {
    queue: Arc<PrefetchQueue<T>>,
    threads: Vec<JoinHandle<()>>,
}

/// What the threads and the taker share.
pub(super) struct PrefetchQueue<T> {
    state: Mutex<QueueState<T>>,
    has_room: Condvar,
    has_result: Condvar,
}

struct QueueState<T> {
    /// The results and their numbers. They arrive nearly in order, so the one that is wanted is near the front.
    ready: VecDeque<(u64, T)>,
    next_number: u64,
    /// How many numbers are claimed and not yet taken.
    claimed: usize,
    capacity: usize,
    running_threads: usize,
    is_closed: bool,
}

impl<T: Send + 'static> Prefetcher<T> {
    /// Runs `work` on each of `threads` threads. It should [claim](PrefetchQueue::claim) numbers, which start at
    /// `first_number`, and [put](PrefetchQueue::put) their results, until it is refused a claim or has nothing left to
    /// make.
    ///
    /// If the system refuses some of the threads, the others do their share. If it refuses all, that is an error.
    pub fn start(
        first_number: u64,
        threads: usize,
        capacity: usize,
        work: impl Fn(&PrefetchQueue<T>) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        // A thread that finds nothing left to make never gives back its last claim.
        assert!((1..=capacity).contains(&threads), "a prefetcher needs a thread, and room for each thread's claim");
        let state = QueueState {
            ready: VecDeque::new(),
            next_number: first_number,
            claimed: 0,
            capacity,
            running_threads: 0,
            is_closed: false,
        };
        let queue =
            Arc::new(PrefetchQueue { state: Mutex::new(state), has_room: Condvar::new(), has_result: Condvar::new() });

        let work = Arc::new(work);
        let mut handles = Vec::new();
        for index in 0..threads {
            let (work, running) = (Arc::clone(&work), RunningThread::count_in(&queue));
            match spawn(index, Box::new(move || work(running.queue()))) {
                Ok(handle) => handles.push(handle),
                Err(refusal) if handles.is_empty() => return Err(refusal),
                Err(_) => break,
            }
        }
        Ok(Self { queue, threads: handles })
    }

    /// Waits for the result with this number. It gives `None` if all the threads have ended without making it.
    pub fn take(&self, number: u64) -> Option<T> {
        let mut state = self.queue.state.lock();
        loop {
            let index = state.ready.iter().position(|&(ready, _)| ready == number);
            if let Some((_, result)) = index.and_then(|index| state.ready.remove(index)) {
                state.claimed -= 1;
                // Waking a thread can cost more than a small result does, so a long queue is refilled in bursts.
                let room = state.capacity.saturating_sub(state.claimed);
                if room >= state.capacity / REFILL_DIVISOR {
                    self.queue.has_room.notify_one();
                }
                return Some(result);
            }
            if state.running_threads == 0 {
                return None;
            }
            self.queue.has_result.wait(&mut state);
        }
    }
}

impl<T> Drop for Prefetcher<T> {
    fn drop(&mut self) {
        self.queue.state.lock().is_closed = true;
        self.queue.has_room.notify_all();
        for thread in self.threads.drain(..) {
            // A thread that panicked has already printed why.
            let _ = thread.join();
        }
    }
}

/// It takes a box so that the standard library's spawning is compiled only once.
fn spawn(index: usize, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(format!("sintered-data-{index}")).spawn(work)
}

impl<T> PrefetchQueue<T> {
    /// Waits for room, and gives the number of the next result to make. It gives `None` once the prefetcher is dropped.
    pub fn claim(&self) -> Option<u64> {
        let mut state = self.state.lock();
        while state.claimed >= state.capacity && !state.is_closed {
            self.has_room.wait(&mut state);
        }
        if state.is_closed {
            return None;
        }
        let number = state.next_number;
        state.next_number += 1;
        state.claimed += 1;
        Some(number)
    }

    pub fn put(&self, number: u64, result: T) {
        self.state.lock().ready.push_back((number, result));
        self.has_result.notify_all();
    }

    /// Changes how many results may be in the making or waiting to be taken.
    pub fn set_capacity(&self, capacity: usize) {
        self.state.lock().capacity = capacity;
        self.has_room.notify_all();
    }
}

/// Counts a thread as running until it ends, in whatever way, so that nobody waits for its results after that.
struct RunningThread<T>(Arc<PrefetchQueue<T>>);

impl<T> RunningThread<T> {
    fn count_in(queue: &Arc<PrefetchQueue<T>>) -> Self {
        queue.state.lock().running_threads += 1;
        Self(Arc::clone(queue))
    }

    fn queue(&self) -> &PrefetchQueue<T> {
        &self.0
    }
}

impl<T> Drop for RunningThread<T> {
    fn drop(&mut self) {
        self.0.state.lock().running_threads -= 1;
        self.0.has_result.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    use super::*;

    #[test]
    fn results_come_by_number_and_never_beyond_the_capacity() {
        for (threads, capacity) in [(1, 1), (3, 3), (4, 9), (1, 40), (3, 70)] {
            let asked_for = Arc::new(AtomicU64::new(5));
            let seen_by_threads = Arc::clone(&asked_for);
            let work = move |queue: &PrefetchQueue<(u64, u64)>| {
                while let Some(number) = queue.claim().filter(|&number| number < 200) {
                    queue.put(number, (number, seen_by_threads.load(SeqCst)));
                }
            };
            let prefetcher = Prefetcher::start(5, threads, capacity, work).unwrap();
            for number in 5..200 {
                asked_for.store(number, SeqCst);
                let (made, asked_for_then) = prefetcher.take(number).unwrap();
                assert_eq!(made, number);
                assert!(made <= asked_for_then + capacity as u64, "{made} was made while at {asked_for_then}");
            }
            assert_eq!(prefetcher.take(200), None);
        }
    }
}
