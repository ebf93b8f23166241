//! Recycles blocks through two levels of cache, and gives back to the system those that sit unused.
//!
//! Each thread keeps some small blocks for itself, so that threads that make many small tensors do not wait for each
//! other, as in TCMalloc (Ghemawat and Menage, 2007, "TCMalloc: Thread-Caching Malloc"). All others go to the
//! [`SharedCache`]. While that holds much, a thread of its own trims both, so even a process that does nothing shrinks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;

use super::block::{MAPPED_BYTES, MemoryBlock, SizeClass, release};
use super::shared_cache::SharedCache;

/// Further threads share the caches of earlier ones.
const THREAD_CACHES: usize = 64;
/// When a thread's cache holds this much, all of it goes to the shared one.
const THREAD_CACHE_BYTES: usize = 1 << 20;
/// The classes below this one are small.
const SMALL_CLASSES: usize = SizeClass::of(MAPPED_BYTES).index;
/// Fewer idle bytes than this are not worth a thread that trims them.
const TRIMMED_BYTES: usize = 4 << 20;

/// Its lock is all but always free, and lets another thread empty it.
#[repr(align(128))]
struct ThreadCache(Mutex<SmallBlocks>);

struct SmallBlocks {
    by_class: [Vec<(SizeClass, MemoryBlock)>; SMALL_CLASSES],
    bytes: usize,
}

pub(super) struct Recycler {
    thread_caches: [ThreadCache; THREAD_CACHES],
    shared: Mutex<SharedCache>,
    /// It changes only under the shared cache's lock.
    is_being_trimmed: AtomicBool,
    /// A block is freed once it has sat unused for one or two of these.
    trim_interval: Duration,
}

impl Recycler {
    pub const fn new(trim_interval: Duration) -> Self {
        const fn empty() -> ThreadCache {
            ThreadCache(Mutex::new(SmallBlocks { by_class: [const { Vec::new() }; SMALL_CLASSES], bytes: 0 }))
        }
        let thread_caches = [const { empty() }; THREAD_CACHES];
        let shared = Mutex::new(SharedCache::new());
        Self { thread_caches, shared, is_being_trimmed: AtomicBool::new(false), trim_interval }
    }

    fn own_cache(&self) -> &ThreadCache {
        static THREADS_SEEN: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static OWN: usize = THREADS_SEEN.fetch_add(1, Relaxed) % THREAD_CACHES;
        }
        &self.thread_caches[OWN.with(|own| *own)]
    }

    /// A block of this class or a larger one, with its class. `None` if the system has no memory for it.
    pub fn take(&self, class: SizeClass) -> Option<(SizeClass, MemoryBlock)> {
        if class.index < SMALL_CLASSES {
            let mut own = self.own_cache().0.lock();
            if let Some(block) = own.by_class[class.index].pop() {
                own.bytes -= class.capacity;
                return Some(block);
            }
        }
        self.take_idle(class).or_else(|| Some((class, self.allocate(class)?)))
    }

    /// As [`Recycler::take`], but only from the shared cache.
    pub fn take_idle(&self, class: SizeClass) -> Option<(SizeClass, MemoryBlock)> {
        self.shared.lock().take(class)
    }

    #[cold]
    fn allocate(&self, class: SizeClass) -> Option<MemoryBlock> {
        let evicted = self.shared.lock().make_room_for(class);
        drop(evicted);
        let block = MemoryBlock::new(class.capacity).or_else(|| {
            self.empty();
            MemoryBlock::new(class.capacity)
        })?;
        self.shared.lock().count_as_used(class);
        Some(block)
    }

    pub fn give_back(&'static self, class: SizeClass, block: MemoryBlock) {
        let shared = if class.index < SMALL_CLASSES {
            let mut own = self.own_cache().0.lock();
            own.by_class[class.index].push((class, block));
            own.bytes += class.capacity;
            if own.bytes < THREAD_CACHE_BYTES {
                return;
            }
            let mut shared = self.shared.lock();
            own.move_to(&mut shared);
            shared
        } else {
            let mut shared = self.shared.lock();
            shared.give_back(class, block);
            shared
        };
        if shared.idle_bytes() >= TRIMMED_BYTES && !self.is_being_trimmed.load(Relaxed) {
            self.start_trimming();
        }
    }

    /// The caller holds the shared cache's lock.
    #[cold]
    fn start_trimming(&'static self) {
        self.is_being_trimmed.store(true, Relaxed);
        // If the system refuses, blocks are freed only to make room for others.
        _ = std::thread::Builder::new().name("sintered-trim".into()).spawn(|| self.trim_until_empty());
    }

    fn trim_until_empty(&self) {
        let mut is_empty = false;
        while !is_empty {
            std::thread::sleep(self.trim_interval);
            self.gather_thread_caches();
            let mut shared = self.shared.lock();
            let evicted = shared.trim();
            is_empty = shared.idle_bytes() == 0;
            self.is_being_trimmed.store(!is_empty, Relaxed);
            drop(shared);
            release(evicted);
        }
    }

    fn gather_thread_caches(&self) {
        for cache in &self.thread_caches {
            cache.0.lock().move_to(&mut self.shared.lock());
        }
    }

    /// Frees every idle block.
    pub fn empty(&self) {
        self.gather_thread_caches();
        let evicted = self.shared.lock().evict_all();
        release(evicted);
    }
}

impl SmallBlocks {
    #[inline(never)]
    fn move_to(&mut self, shared: &mut SharedCache) {
        if std::mem::take(&mut self.bytes) == 0 {
            return;
        }
        for blocks in &mut self.by_class {
            blocks.drain(..).for_each(|(class, block)| shared.give_back(class, block));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cycle(recycler: &'static Recycler, bytes: usize, count: usize) {
        let class = SizeClass::of(bytes);
        let blocks: Vec<_> = (0..count).map(|_| recycler.take(class).unwrap()).collect();
        blocks.into_iter().for_each(|(class, block)| recycler.give_back(class, block));
    }

    fn kept_by_threads(recycler: &Recycler) -> usize {
        recycler.thread_caches.iter().map(|cache| cache.0.lock().bytes).sum()
    }

    #[test]
    fn a_thread_keeps_a_bounded_share_of_small_blocks_and_reuses_them_without_the_shared_lock() {
        static RECYCLER: Recycler = Recycler::new(Duration::from_secs(3600));
        cycle(&RECYCLER, 4096, 300);
        assert_eq!((kept_by_threads(&RECYCLER), RECYCLER.shared.lock().idle_bytes()), (44 * 4096, THREAD_CACHE_BYTES));
        let locked = RECYCLER.shared.lock();
        cycle(&RECYCLER, 4096, 44);
        drop(locked);
        RECYCLER.empty();
        assert_eq!((kept_by_threads(&RECYCLER), RECYCLER.shared.lock().idle_bytes()), (0, 0));
    }

    #[test]
    fn idle_blocks_are_freed_without_any_further_call() {
        static RECYCLER: Recycler = Recycler::new(Duration::from_millis(5));
        // The second round finds that the trimming thread has ended.
        for _ in 0..2 {
            cycle(&RECYCLER, 4096, 10);
            cycle(&RECYCLER, TRIMMED_BYTES, 3);
            let is_empty = || kept_by_threads(&RECYCLER) + RECYCLER.shared.lock().idle_bytes() == 0;
            let mut polls = (0..60_000).inspect(|_| std::thread::sleep(Duration::from_millis(1)));
            assert!(polls.any(|_| is_empty() && !RECYCLER.is_being_trimmed.load(Relaxed)));
        }
    }
}
