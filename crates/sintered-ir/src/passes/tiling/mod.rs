//! Loop tiling: runs a chain of ops on one tile of the batch at a time, so that what passes between them stays in
//! cache. A value that nothing outside the chain reads then never takes more memory than one tile of it.
//!
//! ```text
//! h: [16384, 256] = matmul(x, w1)               y, sums = tiled(x, w1, w2), for each of 64 tiles:
//! y: [16384, 16] = matmul(h, w2)       =>           h: [256, 256] = matmul(this tile of x, w1)
//! s = map { sum(h) }                                this tile of y = matmul(h, w2)
//!                                                   this tile's element of sums = map { sum(h) }
//!                                               s = map { sum(sums) }
//! ```
//!
//! This is tiling (Wolf and Lam, 1991, "A Data Locality Optimizing Algorithm") of the outermost loop of each op,
//! followed by fusion of those loops. Map fusion cannot do it, since these ops are not all maps. The terms of a sum
//! over the batch are grouped differently, in an order that depends on shapes alone.
//!
//! # Terms
//!
//! - A [`Cut`](crate::op::Cut) is one way to run an op on tiles. An operand is *cut* if each tile has its own rows of
//!   it, as of `x` above, and *shared* if every tile reads all of it, as of `w1`, or adds to all of it.
//! - A *chain* is the ops that will run in one loop. They are its *members*.
//! - A *task* is a run of neighbouring tiles. Tasks run in parallel. Where an op adds each tile's result to a running
//!   sum, each task has an *accumulator* of its own, and these are added up at the end.
//! - The back end *requests* a size of tile for each op, and a chain uses the largest request among its members. Most
//!   ops want tiles that fit the cache. An op with a high cost for each call, such as a sparse product with a large
//!   table, wants fewer, larger ones, which are *coarse*. They overflow a core's own cache, but stay in the shared one
//!   and still save memory.
//!
//! # Steps
//!
//! | Module | Decides |
//! |---|---|
//! | `member` | in which ways one op can be cut, and what tiles it requests |
//! | this one, with `chain` | which ops form a chain, in one greedy sweep over the graph |
//! | `tile_count` | whether tiling a chain pays, and how many tiles it gets |
//! | `body` | the plan that runs on one tile |
//! | `emit` | the nodes that take the place of the chain |

mod body;
mod chain;
mod emit;
mod member;
mod tile_count;

use self::chain::Chain;
use self::member::{Member, largest_operand_bytes};
use super::target::Target;
use crate::graph::{Destination, Graph, Node, any_marked};
use crate::pipeline::TilingCosts;

pub(super) fn tile_loops(mut graph: Graph, target: &Target<'_>) -> Graph {
    let Some(costs) = &target.costs.tiling else { return graph };
    let uses = graph.uses();
    let is_updated_in_place = graph.output_flags(|destination| matches!(destination, Destination::Replaces(_)));
    let nodes = std::mem::take(&mut graph.nodes);
    let mut tiler = Tiler { target, costs, uses, is_updated_in_place, chain: Chain::new(&graph), graph };
    for node in nodes {
        tiler.visit(node);
    }
    tiler.finish_chain();
    tiler.graph
}

/// The state of the sweep. One chain is open at a time, and it is added to the graph only when it is finished.
struct Tiler<'a> {
    target: &'a Target<'a>,
    costs: &'a TilingCosts,
    /// For each value, how many operands read it in the graph before tiling.
    uses: Vec<usize>,
    /// For each value, whether it overwrites an input of the graph, as the update of a weight does.
    is_updated_in_place: Vec<bool>,
    /// The new graph, with the nodes that run before the open chain.
    graph: Graph,
    chain: Chain,
}

impl Tiler<'_> {
    /// Puts the next node inside the open chain, before it or after it.
    fn visit(&mut self, node: Node) {
        let is_large = self.is_large(&node);
        let reads_chain = self.chain.is_read_by(&node);

        // Calling a small node's kernel once for each tile costs more than it saves, unless the node reads a chain whose
        // tiles are coarse, and so few.
        let is_worth_tiling = is_large || (reads_chain && self.is_coarse(self.chain.tile_bytes()));
        // A tiled node writes new memory, so an update in place stays out.
        let may_be_tiled = is_worth_tiling && !any_marked(&self.is_updated_in_place, &node.outputs);
        let mut candidates = if may_be_tiled { Member::candidates(&node, self.costs) } else { Vec::new() };

        if let Some(index) = candidates.iter().position(|candidate| self.can_join(candidate, reads_chain)) {
            self.chain.add(candidates.swap_remove(index));
        } else if is_large {
            // A large node that cannot join ends the chain. It starts the next one if it can be cut at all.
            self.finish_chain();
            match candidates.into_iter().next() {
                Some(best) => self.chain.add(best),
                None => self.graph.nodes.push(node),
            }
        } else if !reads_chain {
            // A small node that needs nothing from the chain runs before it.
            self.graph.nodes.push(node);
        } else if self.chain.deferred_count() < self.costs.max_deferred_nodes {
            // One that needs the chain's results runs after it, and the chain stays open for later nodes.
            self.chain.defer(node);
        } else {
            self.finish_chain();
            self.graph.nodes.push(node);
        }
    }

    /// Whether a node moves so much memory that it must either join the open chain or end it.
    fn is_large(&self, node: &Node) -> bool {
        let bytes = largest_operand_bytes(node);
        // Ending a chain with coarse tiles sends its huge operands to memory, which a far smaller node is not worth.
        let is_small_beside_chain = self.is_coarse(self.chain.tile_bytes())
            && bytes < self.chain.largest_operand_bytes() / self.costs.small_op_ratio;
        bytes >= self.costs.min_uncached_bytes && !is_small_beside_chain
    }

    fn is_coarse(&self, tile_bytes: usize) -> bool {
        tile_bytes >= self.costs.min_coarse_tile_bytes
    }

    /// Whether it is both useful and legal for a node, cut in this way, to join the open chain.
    fn can_join(&self, candidate: &Member, reads_chain: bool) -> bool {
        // A node that reads nothing of the chain gains nothing from it yet. It still joins if both want coarse tiles of
        // the same rows, as two layers on one batch do, since a later node is likely to combine their results.
        let runs_alongside = self.is_coarse(candidate.request.tile_bytes)
            && self.is_coarse(self.chain.tile_bytes())
            && self.chain.members().iter().any(|member| member.footprint.rows == candidate.footprint.rows);
        (reads_chain || runs_alongside) && self.chain.has_inputs_in_each_tile(&self.graph, candidate)
    }

    /// Adds the open chain to the graph, as a loop if that pays and as it was otherwise, and leaves an empty chain
    /// open.
    fn finish_chain(&mut self) {
        let tile_count = tile_count::choose(&self.chain, self.costs);
        let (members, mut deferred) = self.chain.take_nodes();
        let is_tiled = tile_count.is_some_and(|tile_count| {
            emit::push_loop(&mut self.graph, &members, tile_count, &self.uses, self.target, self.costs)
        });
        if !is_tiled {
            for member in members {
                self.graph.nodes.push(member.node);
            }
        }
        self.graph.nodes.append(&mut deferred);
    }
}
