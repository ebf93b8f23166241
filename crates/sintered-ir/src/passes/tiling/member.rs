//! One op of a chain: how it is cut, and what tiles it requests.

use crate::graph::{Node, Operand};
use crate::op::{Cut, Join, Reduction};
use crate::pipeline::{TileFootprint, TileRequest, TilingCosts};
use crate::{Kind, Layout};

/// A node, with the way in which it is cut into tiles.
pub(super) struct Member {
    pub node: Node,
    pub cut: Cut,
    pub footprint: TileFootprint,
    pub request: TileRequest,
}

/// How the tiles together produce one output of a member.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OutputMode {
    /// Each tile writes its own rows, along this axis.
    Rows(usize),
    /// Each tile reduces its rows to a partial result, and a node after the loop reduces those.
    Partial(Reduction),
    /// Each tile adds to a running sum, the *accumulator*. This needs an op that can add its result to an input.
    Accumulated,
}

impl Member {
    /// The ways in which this node could be a member, best first.
    pub fn candidates(node: &Node, costs: &TilingCosts) -> Vec<Self> {
        let mut candidates = Vec::new();
        if node.operands().any(|operand| operand.numel() == 0) {
            return candidates;
        }
        for cut in node.op.cuts(&node.input_specs()) {
            let footprint = footprint(node, &cut);
            let Some(request) = (costs.request)(&node.op, footprint) else { continue };
            let member = Self { node: node.clone(), cut, footprint, request };
            if (0..node.outputs.len()).all(|output| member.can_tile_output(output, costs)) {
                candidates.push(member);
            }
        }
        candidates
    }

    pub fn output_mode(&self, output: usize) -> OutputMode {
        match self.cut.outputs[output] {
            Join::Along(axis) => OutputMode::Rows(axis),
            Join::Reduce(Reduction::Sum) if self.node.op.addend().is_some() => OutputMode::Accumulated,
            Join::Reduce(reduction) => OutputMode::Partial(reduction),
        }
    }

    fn can_tile_output(&self, output: usize, costs: &TilingCosts) -> bool {
        let operand = &self.node.outputs[output];
        // A 16-bit or a narrow integer result would be rounded once for each tile, and not once in all.
        let has_full_precision = operand.spec.dtype == Kind::of(operand.spec.dtype).dtype();
        match self.output_mode(output) {
            OutputMode::Rows(axis) => is_outermost(&operand.spec, axis, operand.numel()),
            OutputMode::Partial(_) => has_full_precision && operand.bytes() <= costs.max_partial_result_bytes,
            OutputMode::Accumulated => has_full_precision,
        }
    }
}

fn footprint(node: &Node, cut: &Cut) -> TileFootprint {
    let mut footprint = TileFootprint { rows: 1, cut_bytes: 0, shared_bytes: 0 };
    let mut add = |operand: &Operand, cut_axis: Option<usize>| match cut_axis {
        Some(axis) => {
            footprint.rows = footprint.rows.max(operand.spec.shape()[axis]);
            footprint.cut_bytes += operand.bytes();
        }
        None => footprint.shared_bytes = footprint.shared_bytes.max(operand.bytes()),
    };
    for (index, input) in node.inputs.iter().enumerate() {
        add(input, cut.inputs[index]);
    }
    for (index, output) in node.outputs.iter().enumerate() {
        add(output, cut.outputs[index].axis());
    }
    footprint
}

pub(super) fn largest_operand_bytes(node: &Node) -> usize {
    let mut largest = 0;
    for operand in node.operands() {
        largest = largest.max(operand.bytes());
    }
    largest
}

/// Whether `axis` of a view steps evenly through the whole of a value with this many elements. The rows of each tile
/// then lie in one contiguous part of that value, and the parts follow each other in order.
pub(super) fn is_outermost(view: &Layout, axis: usize, elements: usize) -> bool {
    view.shape()[axis] * view.strides()[axis] == elements
}
