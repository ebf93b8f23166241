//! Common subexpression elimination: computes once what the graph computes twice.
//!
//! ```text
//! a = map { sin(x) }               a = map { sin(x) }
//! b = map { sin(x) }       =>      y = map { a + a }
//! y = map { a + b }
//! ```
//!
//! This is value numbering (Cocke and Schwartz, 1970, "Programming Languages and Their Compilers"): a hash table finds
//! an earlier node with the same op and inputs. It is bit-exact. Two random ops are never equal, since their counters
//! differ.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::rewriter::rewrite;
use crate::graph::{Graph, Node};

pub(super) fn eliminate_common_subexpressions(graph: Graph) -> Graph {
    // The key is a hash, so that no node is copied. A collision only misses a chance.
    let mut first_positions: HashMap<u64, usize> = HashMap::default();
    first_positions.reserve(graph.nodes.len());
    rewrite(graph, &mut |rewriter, node| {
        let (nodes, key) = (&rewriter.graph.nodes, FixedState::default().hash_one((&node.op, &node.inputs)));
        match nodes.get(*first_positions.entry(key).or_insert(nodes.len())) {
            Some(first) if computes_the_same(first, &node) => {
                for (index, original) in first.outputs.clone().iter().enumerate() {
                    rewriter.alias(node.outputs[index].value, original, 0);
                }
            }
            _ => rewriter.keep(node),
        }
    })
}

fn computes_the_same(a: &Node, b: &Node) -> bool {
    // Some ops can write their outputs in several layouts, and the readers of each expect their own.
    a.op == b.op && a.inputs == b.inputs && a.output_specs() == b.output_specs()
}
