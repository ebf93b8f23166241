//! Random number generators, and the one that each thread currently draws from.
//!
//! They are counter-based: Philox, from Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3"
//! (2011). A *block* is the 128 random bits for one value of the counter. Any block can be computed directly, so an op
//! only has to reserve a range of the counter, and can then fill its elements in any order.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sintered_ir::op::philox;

use crate::context::{ThreadContext, set_during};
use crate::trace;

/// A stream of random numbers (Philox 4x32-10): a seed, and a count of the blocks used.
///
/// Each op reserves its blocks when it is called, so its values do not depend on threads or fusion. A clone is another
/// handle to the same stream. It is `Stateful`, and saved as those two numbers.
#[derive(Clone, Debug)]
pub struct Generator(Arc<GeneratorState>);

#[derive(Debug)]
struct GeneratorState {
    id: u64,
    seed: AtomicU64,
    used: AtomicU64,
    /// Whether the seed derives from one that the program gave, and not from the system's entropy.
    is_seeded: bool,
}

/// How many [`with_generator`] scopes are open on this thread.
pub(crate) fn scope_depth() -> usize {
    ThreadContext::with(|context| context.generator_depth.get())
}

/// Restarts this thread's random numbers from `seed`.
#[track_caller]
pub fn manual_seed(seed: u64) {
    trace::forbid("manual_seed");
    ThreadContext::with(|context| context.generator.replace(Some(Generator::new(seed))));
}

/// Runs `f` with this thread drawing from `generator`.
pub fn with_generator<R>(generator: &Generator, f: impl FnOnce() -> R) -> R {
    ThreadContext::with(|ThreadContext { generator: current, generator_depth: depth, .. }| {
        set_during(depth, depth.get() + 1, || current.scope(&mut Some(generator.clone()), f))
    })
}

impl Generator {
    /// The stream of this seed, from its start.
    pub fn new(seed: u64) -> Self {
        Self::of(seed, true)
    }

    fn from_entropy() -> Self {
        Self::of(RandomState::new().hash_one(0), false)
    }

    fn of(seed: u64, is_seeded: bool) -> Self {
        Self(Arc::new(GeneratorState {
            id: trace::next_id(),
            seed: AtomicU64::new(seed),
            used: AtomicU64::new(0),
            is_seeded,
        }))
    }

    /// This generator if the program seeded it. Otherwise a generator with seed 0, so that all threads and processes
    /// agree.
    #[doc(hidden)]
    pub fn or_common(&self) -> Self {
        if self.0.is_seeded { self.clone() } else { Self::new(0) }
    }

    /// A new stream, seeded by one draw from the one that this thread is using.
    #[track_caller]
    pub fn fork() -> Self {
        let current = Self::current();
        Self::of(current.next_u64(), current.0.is_seeded)
    }

    /// A new stream that depends only on this one's seed and on `key`, not on what has been drawn.
    pub fn substream(&self, key: u64) -> Self {
        Self::of(self.word([key, 1]), self.0.is_seeded)
    }

    /// 64 random bits.
    #[track_caller]
    pub fn next_u64(&self) -> u64 {
        // A number that is drawn on the host becomes a constant of the plan, so every call would get the same one.
        let frozen = trace::with(|trace| trace.is_external(self.id()) && !trace.serves_one_call()) == Some(true);
        assert!(
            !frozen,
            "drawing on the host: {}",
            trace::would_freeze("draw a tensor, and build layers before compiling")
        );
        // Tracing does not advance the generator. Running the plan does.
        let block = match trace::with(|trace| trace.reserve(self, 1)).flatten() {
            Some((_, blocks_before)) => self.position()[1].wrapping_add(blocks_before),
            None => self.reserve(1)[1],
        };
        self.word([block, 0])
    }

    /// A number in `0..limit`, each with a probability within 2⁻⁶⁴ of the others'.
    #[track_caller]
    pub fn below(&self, limit: usize) -> usize {
        assert!(limit > 0, "Generator::below: there is no number below 0");
        ((u128::from(self.next_u64()) * limit as u128) >> 64) as usize
    }

    /// A number in `[0, 1)`.
    #[track_caller]
    pub fn uniform(&self) -> f64 {
        (self.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Puts `items` in a random order, by the Fisher–Yates shuffle.
    #[track_caller]
    pub fn shuffle<T>(&self, items: &mut [T]) {
        Self::shuffle_with(items, |last| self.below(last + 1));
    }

    /// The Fisher–Yates shuffle. `up_to(last)` must give a uniformly random number in `0..=last`.
    #[doc(hidden)]
    #[inline]
    pub fn shuffle_with<T>(items: &mut [T], mut up_to: impl FnMut(usize) -> usize) {
        for last in (1..items.len()).rev() {
            items.swap(last, up_to(last));
        }
    }

    /// The stream that this thread draws from. Until it is seeded, that is one of its own, from the system's entropy.
    #[doc(hidden)]
    pub fn current() -> Self {
        ThreadContext::with(|context| {
            context.generator.with(|current| current.clone()).unwrap_or_else(|| {
                let own = Self::from_entropy();
                context.generator.replace(Some(own.clone()));
                own
            })
        })
    }

    /// Advances the counter by `blocks`, and returns the seed and the counter's old value.
    pub(crate) fn reserve(&self, blocks: u64) -> [u64; 2] {
        [self.0.seed.load(Relaxed), self.0.used.fetch_add(blocks, Relaxed)]
    }

    /// Undoes a reservation from `first`, unless another has been made since.
    pub(crate) fn give_back(&self, first: u64, blocks: u64) {
        let _ = self.0.used.compare_exchange(first.wrapping_add(blocks), first, Relaxed, Relaxed);
    }

    /// The seed, and the count of the blocks used.
    #[doc(hidden)]
    pub fn position(&self) -> [u64; 2] {
        self.reserve(0)
    }

    #[doc(hidden)]
    pub fn set_position(&self, [seed, used]: [u64; 2]) {
        self.0.seed.store(seed, Relaxed);
        self.0.used.store(used, Relaxed);
    }

    /// Gives each rank of a distributed run its own seed, derived from the common one. Rank 0 keeps the common seed.
    #[doc(hidden)]
    pub fn branch(&self, rank: usize) {
        if rank > 0 {
            self.set_position([self.word([rank as u64, 2]), self.position()[1]]);
        }
    }

    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The first 64 bits of the block at `counter`. Its second word separates the uses: 0 for draws, 1 for substreams
    /// and 2 for ranks.
    fn word(&self, counter: [u64; 2]) -> u64 {
        let [low, high, ..] = philox(self.0.seed.load(Relaxed), counter);
        u64::from(low) | u64::from(high) << 32
    }
}
