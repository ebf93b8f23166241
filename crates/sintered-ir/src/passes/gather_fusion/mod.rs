//! Gather fusion: runs gathers of rows, the map that reads them and the scatter that it feeds as one [`IndexedMap`].
//! Message passing then stores nothing as wide as the features for each edge, in either direction.
//!
//! ```text
//! r: [edges, 64] = gather(x, sources)                  gather(one element of x, sources), as a check
//! m: [edges, 64] = map { r * w }               =>      y = gather+map+scatter(x, sources, w, zeros, targets)
//! y = scatter(zeros, targets, m)
//! ```
//!
//! Each reader gathers the rows for itself, so the backward pass keeps the table and not the rows. There are two steps:
//!
//! | Module | Does |
//! |---|---|
//! | `recompute` | gives each reader of a cheap map of gathered rows its own copy of that map |
//! | `merge` | merges each map with its gathers, and each scatter with its map |
//!
//! `rows` recognises the gathers and scatters that move whole rows. A scatter combines its values in the same order as
//! before. A product and a sum may be rounded once where they were rounded twice, and the terms of a sum in a map may
//! be grouped differently.
//!
//! [`IndexedMap`]: crate::op::IndexedMap

mod merge;
mod recompute;
mod rows;

use self::rows::RowGathers;
use super::dead_code::eliminate_dead_code;
use super::target::Target;
use crate::graph::Graph;
use crate::op::Op;

pub(super) fn fuse_gathers(graph: Graph, target: &Target<'_>) -> Graph {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Gather(_) | Op::Scatter(_))) {
        return graph;
    }
    let costs = &target.costs.fusion;
    let streamed = rows::streamed_values(&graph, costs);
    let gathers = RowGathers::of(&graph, &streamed);
    let graph = eliminate_dead_code(recompute::recompute_messages(graph, &gathers, &streamed, costs));
    merge::keep_only_checks(eliminate_dead_code(merge::merge(graph, &gathers, target)), &gathers)
}
