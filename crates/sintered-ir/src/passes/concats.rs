//! Avoids the copy that a concatenation makes, in two cases. Both are bit-exact.
//!
//! If the parts already lie side by side in one value, the concatenation is only a view of that value:
//!
//! ```text
//! c = concat(x[0..2], x[2..6])       =>       y = matmul(x[0..6], w)
//! y = matmul(c, w)
//! ```
//!
//! A map that reads exactly one part of a concatenation reads the original, which may leave the concatenation unused:
//!
//! ```text
//! c = concat(a, b)                   =>       c = concat(a, b)
//! y = map(the second part of c)               y = map(b)
//! ```

use super::rewriter::rewrite;
use crate::graph::{Graph, Node, Operand};
use crate::op::Op;
use crate::{Dims, Layout};

pub(super) fn simplify_concats(graph: Graph) -> Graph {
    rewrite(graph, &mut |rewriter, mut node| {
        if parts_are_in_place(&node) {
            return rewriter.alias(node.outputs[0].value, &node.inputs[0], 0);
        }
        // Only a map is sure to take whatever layout the original has.
        if let Op::Map(_) = node.op {
            node.fix_map_domain();
            for input in &mut node.inputs {
                if let Some(original) = rewriter.producer(input.value).and_then(|concat| original_of(input, concat)) {
                    *input = original;
                }
            }
        }
        rewriter.keep(node);
    })
}

/// One input of a concatenation, and where it is copied to in the result.
struct Part<'a> {
    source: &'a Operand,
    layout: Layout,
    offset: usize,
}

/// The parts of a concatenation. Any other node has none.
fn parts(node: &Node) -> Vec<Part<'_>> {
    let Op::Concat(concat) = &node.op else { return Vec::new() };
    let (mut parts, mut start) = (Vec::new(), 0);
    for source in &node.inputs {
        let len = source.spec.shape()[concat.axis];
        let (layout, offset) =
            node.outputs[0].spec.slice(concat.axis, start, len, 1).expect("the parts fill the result");
        parts.push(Part { source, layout, offset });
        start += len;
    }
    parts
}

/// Whether `node` is a concatenation whose parts already lie in memory exactly as its result would.
fn parts_are_in_place(node: &Node) -> bool {
    let parts = parts(node);
    let Some(&Part { source: first, .. }) = parts.first() else { return false };
    let is_in_place = |Part { source, layout, offset }: &Part<'_>| {
        source.value == first.value && source.offset == first.offset + offset && source.spec.layout == *layout
    };
    first.numel() > 0 && parts.iter().all(is_in_place)
}

/// If `view` is one part of the result of `concat`, perhaps with broadcast axes, the same view of that part's source.
fn original_of(view: &Operand, concat: &Node) -> Option<Operand> {
    let parts = parts(concat);
    let is_viewed =
        |part: &&Part<'_>| part.offset == view.offset && moving_axes(&part.layout) == moving_axes(&view.spec);
    let part = parts.iter().find(is_viewed)?;
    if part.source.numel() == 0 || view.numel() == 0 {
        return None;
    }
    // The axes that the view steps along are those of the part, in order. Each takes its stride in the source.
    let mut part_axes = (0..part.layout.rank()).filter(|&axis| part.layout.strides()[axis] != 0);
    let mut strides = Dims::from_slice(view.spec.strides());
    for stride in &mut strides {
        if *stride != 0 {
            *stride = part.source.spec.strides()[part_axes.next()?];
        }
    }
    Some(part.source.with_layout(Layout::strided(view.spec.shape(), &strides).ok()?))
}

/// The size and the stride of each axis that is not broadcast.
fn moving_axes(layout: &Layout) -> Vec<[usize; 2]> {
    let mut axes = Vec::new();
    for (size, stride) in layout.axes() {
        if stride != 0 {
            axes.push([size, stride]);
        }
    }
    axes
}
