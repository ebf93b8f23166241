//! Keeps a failed call from changing state, on a device that runs every step even after one has failed.
//!
//! There, some kernels look at a flag and write nothing after a failure. Others cannot, such as a library's matmul. If
//! the graph can fail, state that such an op computes is written by a copy, which does look. It is bit-exact, and map
//! fusion often merges the copy with another map.
//!
//! ```text
//! e = gather(table, ids)   (can fail)           e = gather(table, ids)   (can fail)
//! g = matmul(e, dy)                     =>      t = matmul(e, dy)
//! store g                                       g = copy(t)
//!                                               store g
//! ```

use crate::backend::Backend;
use crate::graph::{Destination, Graph, Node};
use crate::op::Map;

pub(super) fn guard_state_writes(mut graph: Graph, backend: &dyn Backend) -> Graph {
    if !graph.nodes.iter().any(|node| node.can_fail) {
        return graph;
    }
    let is_state = graph.output_flags(Destination::is_state);
    for mut node in std::mem::take(&mut graph.nodes) {
        let stops_after_failure = backend.stops_after_failure(&node.op);
        let mut copies = Vec::new();
        for output in &mut node.outputs {
            if is_state[output.value] && !stops_after_failure {
                let state = graph.whole(output.value);
                let temporary = graph.new_value(state.spec.clone());
                output.value = temporary.value;
                copies.push(Node::new(Map::copy(&state.spec), vec![temporary], vec![state]));
            }
        }
        graph.nodes.push(node);
        graph.nodes.append(&mut copies);
    }
    graph
}
