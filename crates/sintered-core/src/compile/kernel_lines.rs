//! Finds the lines of the user's program that each kernel of a plan comes from, for the profiler.
//!
//! Passes carry no lines, but they keep the ids of the values that they do not fuse away. So a kernel does the work of
//! those traced ops that lie between its results and the values that other kernels store.

use std::ops::Range;
use std::sync::OnceLock;

use sintered_ir::graph::{Graph, Node, ValueId};
use sintered_ir::op::Op;

use crate::profile::{Line, LineShare};

/// A product does about this much arithmetic in the time that a pointwise op takes for an element.
const FLOPS_PER_ELEMENT: f64 = 32.0;

/// What a plan remembers of its trace.
#[derive(Default)]
pub(super) struct KernelLines {
    ops: Vec<TracedOp>,
    /// The inputs of all the ops.
    inputs: Vec<ValueId>,
    /// For each traced value, the op that wrote it.
    writers: Vec<Option<u32>>,
    /// They are found when the plan is first profiled.
    shares: OnceLock<Vec<Vec<LineShare>>>,
}

struct TracedOp {
    line: Option<Line>,
    /// Its estimated time, in elements of a pointwise op.
    work: f32,
    inputs: Range<u32>,
}

impl KernelLines {
    /// `lines` has the line of each value of the trace, and may end early.
    pub fn new(traced: &Graph, lines: &[Line]) -> Self {
        let mut found = Self { writers: traced.table(None), ..Self::default() };
        found.ops.reserve_exact(traced.nodes.len());
        for (position, node) in (0..).zip(&traced.nodes) {
            node.outputs.iter().for_each(|output| found.writers[output.value] = Some(position));
            let first_input = found.inputs.len() as u32;
            found.inputs.extend(node.inputs.iter().map(|input| input.value));
            let line = node.outputs.first().and_then(|output| lines.get(output.value.index())).copied();
            found.ops.push(TracedOp { line, work: work(node) as f32, inputs: first_input..found.inputs.len() as u32 });
        }
        found
    }

    /// How the time of the node at this position of `planned` divides among lines. It may have none.
    pub fn shares(&self, planned: &Graph, position: usize) -> &[LineShare] {
        &self.shares.get_or_init(|| self.find_shares(planned))[position]
    }

    fn find_shares(&self, planned: &Graph) -> Vec<Vec<LineShare>> {
        let writers = planned.writers();
        let mut is_stored: Vec<bool> = writers.iter().map(Option::is_some).collect();
        planned.inputs.iter().for_each(|&input| is_stored[input] = true);
        let mut shares: Vec<_> = planned.nodes.iter().map(|node| self.shares_of(node, &is_stored)).collect();

        // A node that a pass has added, as to pack a weight, belongs to the lines of a node that reads it.
        for (reader, node) in planned.nodes.iter().enumerate().rev() {
            for writer in node.inputs.iter().filter_map(|input| writers[input.value]) {
                if shares[writer].is_empty() {
                    shares[writer] = shares[reader].clone();
                }
            }
        }
        // One that no node reads, as the copy of a result, belongs to those of a node that it reads.
        for (reader, node) in planned.nodes.iter().enumerate() {
            if shares[reader].is_empty()
                && let Some(writer) = node.inputs.iter().find_map(|input| writers[input.value])
            {
                shares[reader] = shares[writer].clone();
            }
        }
        shares
    }

    fn shares_of(&self, kernel: &Node, is_stored: &[bool]) -> Vec<LineShare> {
        let mut shares: Vec<LineShare> = Vec::new();
        let mut pending: Vec<ValueId> = kernel.outputs.iter().map(|output| output.value).collect();
        let mut visited = foldhash::HashSet::default();
        while let Some(value) = pending.pop() {
            let writer = self.writers.get(value.index()).copied().flatten();
            let Some(op) = writer.filter(|&op| visited.insert(op)).map(|op| &self.ops[op as usize]) else { continue };
            let inputs = &self.inputs[op.inputs.start as usize..op.inputs.end as usize];
            pending.extend(inputs.iter().filter(|&&input| !is_stored[input]));
            let Some(line) = op.line.filter(|_| op.work > 0.0) else { continue };
            match shares.iter_mut().find(|share| share.is_on(line)) {
                Some(share) => share.fraction += f64::from(op.work),
                None => shares.push(LineShare { line, fraction: op.work.into() }),
            }
        }
        let total: f64 = shares.iter().map(|share| share.fraction).sum();
        shares.iter_mut().for_each(|share| share.fraction /= total);
        shares
    }
}

fn work(node: &Node) -> f64 {
    if let Op::View(_) | Op::Barrier(_) = node.op {
        return 0.0;
    }
    let elements = node.operands().map(|operand| operand.numel()).max().unwrap_or(0) as f64;
    let flops = if node.op.precision().is_some() { node.flops() } else { 0.0 };
    elements + flops / FLOPS_PER_ELEMENT
}
