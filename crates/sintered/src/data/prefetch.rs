//! Numbered results made ahead on threads, and handed over in order.
//!
//! Of `n` workers, worker `w` makes the results `w`, `w + n`, `w + 2n` and so on into a bounded queue of its own.
//! Taking from the queues in turn restores the order with no sorting.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

pub(super) struct Prefetch<T> {
    /// `None` where the system refused a thread.
    queues: Vec<Option<Receiver<T>>>,
    threads: Vec<JoinHandle<()>>,
}

impl<T: Send + 'static> Prefetch<T> {
    /// Starts making the results `0..count`. Each worker gets a maker of its own, and keeps `ahead` results ready.
    pub fn start<F>(count: usize, workers: usize, ahead: usize, maker: impl Fn() -> F) -> Self
    where
        F: FnMut(usize) -> T + Send + 'static,
    {
        let workers = workers.min(count);
        let start = |worker| {
            // A worker holds one more result while it waits for room.
            let ((sender, receiver), make) = (sync_channel(ahead.min(count) - 1), maker());
            let work = move || _ = (worker..count).step_by(workers).map(make).try_for_each(|made| sender.send(made));
            let thread = thread::Builder::new().name(format!("sintered-data-{worker}")).spawn(work).ok();
            (thread.is_some().then_some(receiver), thread)
        };
        let (queues, threads): (_, Vec<_>) = (0..workers).map(start).unzip();
        Self { queues, threads: threads.into_iter().flatten().collect() }
    }

    /// Waits for result `number`; they must be asked for in order. `None` if no worker makes it.
    pub fn take(&self, number: usize) -> Option<T> {
        self.queues[number.checked_rem(self.queues.len())?].as_ref()?.recv().ok()
    }
}

impl<T> Drop for Prefetch<T> {
    /// With its queue gone, a worker stops after the result that it is making.
    fn drop(&mut self) {
        self.queues.clear();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
