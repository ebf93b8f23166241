//! The plans of one compiled function, and the choice among them.

use std::sync::Arc;

use parking_lot::Mutex;

use super::guards::Mismatch;
use super::{Entry, Frame, Function, Rewrite};
use crate::Result;

/// How a compiled function's cache of plans has fared.
#[derive(Clone, Debug, Default)]
pub struct CompileStats {
    hits: u64,
    traces: u64,
    plans: usize,
    last_retrace: Option<String>,
}

impl CompileStats {
    /// The calls that found a plan.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// The calls that had to trace the function and build one.
    pub fn traces(&self) -> u64 {
        self.traces
    }

    /// The plans that are kept now.
    pub fn plans(&self) -> usize {
        self.plans
    }

    /// For the last trace after the first, how its call differed from the one before. The wording may change.
    pub fn last_retrace(&self) -> Option<&str> {
        self.last_retrace.as_deref()
    }
}

pub(super) struct Cache {
    pub capacity: usize,
    pub eager_when_full: bool,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// The most recently used first.
    entries: Vec<Arc<Entry>>,
    stats: CompileStats,
}

impl Default for Cache {
    fn default() -> Self {
        Self { capacity: 32, eager_when_full: false, contents: Mutex::default() }
    }
}

impl Cache {
    pub fn clear(&mut self) {
        self.contents.get_mut().entries.clear();
    }

    pub fn stats(&self) -> CompileStats {
        let contents = self.contents.lock();
        CompileStats { plans: contents.entries.len(), ..contents.stats.clone() }
    }

    /// Runs the plan for the frame's arguments, building it if need be. False if the caller is to run eagerly.
    pub fn call(&self, frame: &mut Frame, f: Function<'_>, rewrites: &[Rewrite]) -> Result<bool> {
        // State is guarded under its locks, so a plan may still turn out not to fit once it is tried.
        let mut state_mismatch = None;
        let mut candidates = std::mem::take(&mut frame.candidates);
        let fits = |entry: &&Arc<Entry>| entry.guards.check(&frame.arguments).is_ok();
        candidates.extend(self.contents.lock().entries.iter().filter(fits).cloned());
        let found = candidates.drain(..).find_map(|entry| match frame.lock(&entry) {
            Ok(()) => Some(entry),
            Err(mismatch) => {
                state_mismatch.get_or_insert(mismatch);
                None
            }
        });
        frame.candidates = candidates;
        if let Some(entry) = found {
            self.count_hit(&entry);
            return frame.run(&entry).map(|()| true);
        }

        if self.eager_when_full && self.contents.lock().entries.len() >= self.capacity {
            return Ok(false);
        }
        // Another thread may change the state between the trace and the lock.
        loop {
            let entry = Arc::new(Entry::build(f, &frame.arguments, rewrites)?);
            self.insert(entry.clone(), frame, state_mismatch.take());
            match frame.lock(&entry) {
                Ok(()) => return frame.run(&entry).map(|()| true),
                Err(mismatch) => state_mismatch = Some(mismatch),
            }
        }
    }

    fn count_hit(&self, entry: &Arc<Entry>) {
        let Contents { entries, stats } = &mut *self.contents.lock();
        stats.hits += 1;
        if let Some(position) = entries.iter().position(|other| Arc::ptr_eq(other, entry)) {
            entries[..=position].rotate_right(1);
        }
    }

    fn insert(&self, entry: Arc<Entry>, frame: &Frame, state_mismatch: Option<Mismatch>) {
        let Contents { entries, stats } = &mut *self.contents.lock();
        let mismatch = entries.first().and_then(|last| last.guards.check(&frame.arguments).err()).or(state_mismatch);
        stats.last_retrace = mismatch.map(|mismatch| mismatch.to_string()).or(stats.last_retrace.take());
        stats.traces += 1;
        entries.insert(0, entry);
        entries.truncate(self.capacity);
    }
}
