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

use foldhash::HashMap;

use super::rewriter::rewrite;
use crate::graph::{Graph, Operand};
use crate::op::Op;

pub(super) fn eliminate_common_subexpressions(graph: Graph) -> Graph {
    let mut first_positions: HashMap<(Op, Vec<Operand>), usize> = HashMap::default();
    rewrite(graph, &mut |rewriter, node| {
        let nodes = &rewriter.graph.nodes;
        let position = *first_positions.entry((node.op.clone(), node.inputs.clone())).or_insert(nodes.len());
        match nodes.get(position) {
            // Some ops can write their outputs in several layouts, and the readers of each expect their own.
            Some(first) if first.output_specs() == node.output_specs() => {
                for (index, original) in first.outputs.clone().iter().enumerate() {
                    rewriter.alias(node.outputs[index].value, original, 0);
                }
            }
            _ => rewriter.keep(node),
        }
    })
}
