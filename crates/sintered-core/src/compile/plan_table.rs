//! The plans that a compiled function keeps, and which of them it drops when they are too many.

use std::sync::Arc;

use foldhash::HashMap;

use super::cached_plan::CachedPlan;
use super::check_schedule::CheckSchedule;
use super::guards::lookup_key;
use crate::container::Flat;

/// By default, this many plans are kept however much memory they hold.
pub(super) const FEW_PLANS: usize = 32;

/// By default, further plans are kept while all together hold this much. The plan of a training step takes about 20 KB
/// for each of the model's parameter tensors, so a small transformer has room for some hundreds of lengths.
const MAX_BYTES: usize = 256 << 20;

/// How many plans a table keeps.
#[derive(Clone, Copy)]
pub(super) enum Capacity {
    /// As many as fit in [`MAX_BYTES`], and at least [`FEW_PLANS`].
    ByMemory,
    Plans(usize),
}

struct Entry {
    plan: Arc<CachedPlan>,
    schedule: CheckSchedule,
    /// The memory that dropping the plan would free, roughly.
    bytes: usize,
    /// The table's clock at its latest use.
    used_at: u64,
}

#[derive(Default)]
pub(super) struct PlanTable {
    /// By [`lookup_key`], so that a call does not try the plans for other shapes. In each list, the most recently used
    /// plan comes first.
    entries: HashMap<u64, Vec<Entry>>,
    len: usize,
    bytes: usize,
    /// Counts the uses of plans.
    clock: u64,
}

impl PlanTable {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The plans whose guards hold for `arguments`, not counting the guards on cells.
    pub fn candidates<'a>(&'a self, arguments: &'a Flat) -> impl Iterator<Item = &'a Arc<CachedPlan>> {
        let plans = self.entries.get(&lookup_key(arguments)).into_iter().flatten().map(|entry| &entry.plan);
        plans.filter(|plan| plan.guards.check(arguments).is_ok())
    }

    pub fn most_recently_used(&self) -> Option<&Arc<CachedPlan>> {
        self.entries.values().flatten().max_by_key(|entry| entry.used_at).map(|entry| &entry.plan)
    }

    /// The list that has `plan`, and its position there. `None` if another thread has evicted the plan meanwhile.
    fn find(&mut self, plan: &Arc<CachedPlan>) -> Option<(&mut Vec<Entry>, usize)> {
        let list = self.entries.get_mut(&plan.guards.lookup_key)?;
        let position = list.iter().position(|entry| Arc::ptr_eq(&entry.plan, plan))?;
        Some((list, position))
    }

    /// `None` if another thread has evicted the plan meanwhile.
    pub fn schedule_of(&mut self, plan: &Arc<CachedPlan>) -> Option<&mut CheckSchedule> {
        self.find(plan).map(|(list, position)| &mut list[position].schedule)
    }

    pub fn mark_as_used(&mut self, plan: &Arc<CachedPlan>) {
        self.clock += 1;
        let now = self.clock;
        if let Some((list, position)) = self.find(plan) {
            list[position].used_at = now;
            list[..=position].rotate_right(1);
        }
    }

    /// Adds `plan`, and evicts the least recently used plans beyond `capacity`.
    pub fn insert(&mut self, plan: Arc<CachedPlan>, capacity: Capacity) {
        let bytes = plan.bytes_beside(self.most_recently_used().map(Arc::as_ref));
        let schedule = if self.len < FEW_PLANS { CheckSchedule::default() } else { CheckSchedule::starting_late() };
        self.clock += 1;
        self.len += 1;
        self.bytes += bytes;
        let list = self.entries.entry(plan.guards.lookup_key).or_default();
        list.insert(0, Entry { plan, schedule, bytes, used_at: self.clock });

        while self.exceeds(capacity)
            && let Some(oldest) = self.entries.values().flatten().min_by_key(|entry| entry.used_at)
        {
            self.remove(&oldest.plan.clone());
        }
    }

    fn exceeds(&self, capacity: Capacity) -> bool {
        match capacity {
            Capacity::ByMemory => self.len > FEW_PLANS && self.bytes > MAX_BYTES,
            Capacity::Plans(plans) => self.len > plans,
        }
    }

    pub fn remove(&mut self, plan: &Arc<CachedPlan>) {
        let Some((list, position)) = self.find(plan) else { return };
        let entry = list.remove(position);
        if list.is_empty() {
            self.entries.remove(&plan.guards.lookup_key);
        }
        self.len -= 1;
        self.bytes -= entry.bytes;
    }
}
