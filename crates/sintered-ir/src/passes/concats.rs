//! Avoids copying for a concatenation whose parts, or whose whole, already exist.

use super::views::rewrite;
use crate::graph::{Graph, Node, Operand};
use crate::op::Op;
use crate::{Dims, Layout};

/// `cat(x[a..b], x[b..c])` → `x[a..c]`, and `cat(x, y)[within y]` → `y[..]` for a map. Bit-exact.
pub(super) fn simplify_concats(graph: Graph) -> Graph {
    let mut writers = graph.table(None);
    rewrite(graph, |graph, mut node, aliases| {
        if let Some(whole) = rejoined(&node) {
            aliases.add(node.outputs[0].value, whole, 0);
            return None;
        }
        // Only a map is sure to take whatever layout the part has.
        if let Op::Map(map) = &node.op {
            let domain = map.domain(&node.input_specs()).ok();
            let part = |input: &Operand| part_read(&graph.nodes[writers[input.value.index()]?], input);
            node.inputs = node.inputs.iter().map(|input| part(input).unwrap_or_else(|| input.clone())).collect();
            node.op = crate::op::Map { domain, ..map.clone() }.into();
        }
        node.outputs.iter().for_each(|output| writers[output.value.index()] = Some(graph.nodes.len()));
        Some(node)
    })
}

/// Each part of a concatenation, with where it goes in the result.
fn places(concat: &Node) -> Option<impl Iterator<Item = (&Operand, Layout, usize)>> {
    let Op::Concat(op) = &concat.op else { return None };
    let mut end = 0;
    Some(concat.inputs.iter().filter_map(move |part| {
        let len = part.spec.shape()[op.axis];
        end += len;
        concat.outputs[0].spec.slice(op.axis, end - len, len, 1).ok().map(|(layout, offset)| (part, layout, offset))
    }))
}

/// The first part, if the parts already lie in memory exactly as the result would.
fn rejoined(node: &Node) -> Option<&Operand> {
    let first = node.inputs.first().filter(|first| first.spec.numel() > 0)?;
    let in_place = |(part, layout, offset): (&Operand, Layout, usize)| {
        (part.value, &part.spec.layout, part.offset) == (first.value, &layout, first.offset + offset)
    };
    places(node)?.all(in_place).then_some(first)
}

/// The part of `concat` that `view` is, perhaps with broadcast axes.
fn part_read(concat: &Node, view: &Operand) -> Option<Operand> {
    let moving = |layout: &Layout| layout.axes().filter(|&(_, stride)| stride != 0).collect::<Vec<_>>();
    let (part, place, _) =
        places(concat)?.find(|(_, place, offset)| *offset == view.offset && moving(place) == moving(&view.spec))?;
    let mut steps = place.strides().iter().zip(part.spec.strides()).filter(|(old, _)| **old != 0).map(|(_, &new)| new);
    let strides: Dims =
        view.spec.strides().iter().map(|&old| if old == 0 { 0 } else { steps.next().unwrap_or(0) }).collect();
    (part.spec.numel() > 0 && view.spec.numel() > 0)
        .then_some(part.with_layout(Layout::strided(view.spec.shape(), &strides).ok()?))
}
