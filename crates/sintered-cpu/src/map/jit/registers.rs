//! Register allocation for the recorded instructions, which have no branches.
//!
//! A value takes a *group* of registers, one for each vector that is worked on at once. When the groups run out, the
//! value whose next use is furthest away is spilled to a slot in memory. That is Belady's rule (1966, "A Study of
//! Replacement Algorithms for a Virtual-Storage Computer").

use super::record::VectorNode;

pub(super) enum AllocatedStep {
    Spill {
        group: u8,
        slot: usize,
    },
    Reload {
        group: u8,
        slot: usize,
    },
    /// A scalar argument has no group. The result's may be that of an argument which nothing reads later.
    Compute {
        node: usize,
        arguments: [Option<u8>; 4],
        result: u8,
    },
}

pub(super) struct RegisterPlan {
    /// For the nodes that some effect depends on.
    pub steps: Vec<AllocatedStep>,
    pub slots: usize,
}

struct RegisterAllocator {
    plan: RegisterPlan,
    /// For each node, the later ones that have yet to read it, the next last.
    readers: Vec<Vec<usize>>,
    /// The node that each group, and each slot, was last given.
    groups: Vec<Option<usize>>,
    slots: Vec<usize>,
}

/// `groups` must be more than any node has arguments.
pub(super) fn allocate(nodes: &[VectorNode], groups: usize) -> RegisterPlan {
    let mut readers = vec![Vec::new(); nodes.len()];
    let mut needed = Vec::new();
    for (id, node) in nodes.iter().enumerate().rev() {
        // A scalar is broadcast wherever it is used, so it needs no step of its own.
        let is_needed_vector = !readers[id].is_empty() && !node.op.is_scalar();
        if node.op.is_effect() || is_needed_vector {
            for &argument in node.arguments() {
                readers[argument].push(id);
            }
            needed.push(id);
        }
    }
    let plan = RegisterPlan { steps: Vec::new(), slots: 0 };
    let mut allocator = RegisterAllocator { plan, readers, groups: vec![None; groups], slots: Vec::new() };
    while let Some(id) = needed.pop() {
        allocator.compute(nodes, id);
    }
    RegisterPlan { slots: allocator.slots.len(), ..allocator.plan }
}

impl RegisterAllocator {
    fn compute(&mut self, nodes: &[VectorNode], node: usize) {
        let read = nodes[node].arguments();
        let mut arguments = [None; 4];
        for (group, &id) in arguments.iter_mut().zip(read) {
            if !nodes[id].op.is_scalar() {
                *group = Some(self.fetch(id, read));
            }
        }
        for &id in read {
            self.readers[id].pop();
        }
        let mut result = 0;
        if !nodes[node].op.is_effect() {
            let last_used_here =
                (0..read.len()).find_map(|at| arguments[at].filter(|_| self.readers[read[at]].is_empty()));
            result = last_used_here.unwrap_or_else(|| self.vacate(read));
            self.groups[usize::from(result)] = Some(node);
        }
        self.plan.steps.push(AllocatedStep::Compute { node, arguments, result });
    }

    /// The group that holds node `id`, after a reload if need be. None of `kept` is spilled for it.
    fn fetch(&mut self, id: usize, kept: &[usize]) -> u8 {
        if let Some(group) = self.groups.iter().position(|&held| held == Some(id)) {
            return group as u8;
        }
        let slot = self.slots.iter().position(|&held| held == id).expect("a value that left its registers was spilled");
        let group = self.vacate(kept);
        self.groups[usize::from(group)] = Some(id);
        self.plan.steps.push(AllocatedStep::Reload { group, slot });
        group
    }

    /// A group that may be overwritten, and that holds none of `kept`. Its value is spilled if it is still needed.
    fn vacate(&mut self, kept: &[usize]) -> u8 {
        const NEVER: usize = usize::MAX;
        let (mut chosen, mut furthest_use) = (None, 0);
        for (group, &held) in self.groups.iter().enumerate() {
            let next_use = match held {
                Some(id) if kept.contains(&id) => continue,
                Some(id) => self.readers[id].last().copied().unwrap_or(NEVER),
                None => NEVER,
            };
            if next_use >= furthest_use {
                (chosen, furthest_use) = (Some(group), next_use);
            }
        }
        let group = chosen.expect("there are more groups than a node has arguments");
        if let Some(id) = self.groups[group]
            && furthest_use != NEVER
            && !self.slots.contains(&id)
        {
            self.spill(id, group as u8);
        }
        group as u8
    }

    fn spill(&mut self, id: usize, group: u8) {
        let slot = self.slots.iter().position(|&old| self.readers[old].is_empty()).unwrap_or(self.slots.len());
        if slot == self.slots.len() {
            self.slots.push(id);
        }
        self.slots[slot] = id;
        self.plan.steps.push(AllocatedStep::Spill { group, slot });
    }
}
