//! Merges independent launches of one kernel into a single launch. NVIDIA's Apex calls this multi-tensor apply.
//!
//! An optimiser's update is one map for each parameter, all with the same source. Batching makes one launch of them:
//!
//! ```text
//! before:  update(w1)  matmul  update(w2)  update(w3)
//! after:   update(w1, w2, w3)  matmul
//! ```
//!
//! A launch that joins an earlier one runs earlier than the plan has it. So it must be independent of that one, and of
//! everything that it overtakes.

use std::ops::Range;

use crate::commands::CommandGroup;
use crate::recipe::{Array, Base, Command, Launch, MAX_COUNTERS, Ptr, Recipe};

/// How many stages back a launch looks for one to join. This keeps lowering linear in the size of the plan.
const MAX_LOOKBACK: usize = 64;

/// A read or a write, which fixes the order of the stages that share it.
pub struct Access {
    resource: Resource,
    is_write: bool,
}

enum Resource {
    Bytes { base: Base, range: Range<usize> },
    ErrorFlag,
}

impl Access {
    pub fn to_array(array: &Array, is_write: bool) -> Self {
        let Ptr { base, offset, .. } = array.ptr;
        Self { resource: Resource::Bytes { base, range: offset..offset + array.bytes() }, is_write }
    }

    pub fn to_error_flag(is_write: bool) -> Self {
        Self { resource: Resource::ErrorFlag, is_write }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = match (&self.resource, &other.resource) {
            (Resource::Bytes { base: a, range: x }, Resource::Bytes { base: b, range: y }) => {
                a == b && x.start.max(y.start) < x.end.min(y.end)
            }
            (Resource::ErrorFlag, Resource::ErrorFlag) => true,
            _ => false,
        };
        overlap && (self.is_write || other.is_write)
    }
}

/// The commands of one node or, after merging, the one launch of each of several nodes.
///
/// Stages run one after another, so they all use the same scratch memory and counters.
pub struct Stage {
    commands: Vec<Command>,
    /// Whether its commands are launches of one `BATCHABLE_KERNEL`, which others may join.
    is_batch: bool,
    accesses: Vec<Access>,
    pub scratch_bytes: usize,
    pub counters: usize,
}

impl Stage {
    /// The stage of one node. It can take part in a batch if `may_batch` and it is a single batchable launch.
    pub fn new(recipe: Recipe, accesses: Vec<Access>, may_batch: bool) -> Self {
        let Recipe { commands, scratch_bytes, counters, .. } = recipe;
        let is_batch = may_batch && matches!(commands[..], [Command::Launch(Launch { is_batchable: true, .. })]);
        Self { commands, is_batch, accesses, scratch_bytes, counters }
    }

    /// Merges this stage into the nearest of `stages` that it can join, or else appends it to them.
    pub fn add_to(self, stages: &mut Vec<Self>) {
        if self.is_batch {
            let nearest_first = stages.iter_mut().rev().take(MAX_LOOKBACK);
            let mut reachable = nearest_first.take_while(|earlier| !earlier.conflicts_with(&self));
            if let Some(batch) = reachable.find(|earlier| earlier.can_absorb(&self)) {
                return batch.absorb(self);
            }
        }
        stages.push(self);
    }

    pub fn into_groups(self) -> Vec<CommandGroup> {
        if !self.is_batch || self.commands.len() == 1 {
            return self.commands.into_iter().map(CommandGroup::Single).collect();
        }
        let launch = |command| if let Command::Launch(launch) = command { Some(launch) } else { None };
        vec![CommandGroup::Batch(self.commands.into_iter().filter_map(launch).collect())]
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        self.accesses.iter().any(|a| other.accesses.iter().any(|b| a.conflicts_with(b)))
    }

    fn can_absorb(&self, other: &Self) -> bool {
        let (Some(Command::Launch(a)), Some(Command::Launch(b))) = (self.commands.first(), other.commands.first())
        else {
            return false;
        };
        let same_kernel = a.block == b.block && a.source == b.source;
        self.is_batch && same_kernel && self.counters + other.counters <= MAX_COUNTERS
    }

    /// The members of a batch run at the same time, so the new one's scratch memory and counters are moved past those
    /// of the others.
    fn absorb(&mut self, mut other: Self) {
        let placeholders = other.commands.iter_mut().flat_map(Command::placeholders_mut);
        for ptr in placeholders.filter_map(|placeholder| placeholder.ptr_mut()) {
            match ptr.base {
                Base::Scratch => ptr.offset += self.scratch_bytes,
                Base::Counters => ptr.offset += self.counters * size_of::<u32>(),
                Base::Null | Base::Buffer(_) => {}
            }
        }
        self.commands.append(&mut other.commands);
        self.accesses.append(&mut other.accesses);
        self.scratch_bytes += other.scratch_bytes;
        self.counters += other.counters;
    }
}
