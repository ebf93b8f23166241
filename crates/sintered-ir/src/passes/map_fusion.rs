//! Map fusion: merges maps, so that a chain of pointwise ops and the reductions that end it make one pass over memory.
//!
//! This is greedy loop fusion (Kennedy and McKinley, 1993, "Maximizing Loop Parallelism and Improving Data Locality via
//! Loop Fusion and Distribution"). The nodes are visited in order. The map being visited is the *consumer*, and a map
//! that writes one of its inputs is a *producer*. Three rewrites are tried on the consumer, in this order and again
//! after each success, until none applies. [`Fuser`] keeps the nodes that have been visited, and knows which merges
//! keep the graph in order. [`LoopNest`] does the merging itself.
//!
//! **1. Recompute an input.** The consumer gets a copy of a cheap producer's instructions, and so reads less. The
//! producer stays for its other readers.
//!
//! ```text
//! a = map { relu(x) }                    a = map { relu(x) }
//! b = matmul(a, w)              =>       b = matmul(a, w)
//! c = map { a * x + b }                  c = map { relu(x) * x + b }
//! ```
//!
//! **2. Merge with a producer** (vertical fusion). Both become one map. It stores the producer's results only if some
//! other node reads them. If such a reader stands between the two, the merged map must run where the producer did, and
//! is not rewritten any further.
//!
//! ```text
//! a = map { exp(x) }
//! b = map { a * 2 }             =>       s = map { sum(exp(x) * 2) }
//! s = map { sum(b) }
//! ```
//!
//! **3. Merge with a sibling** (horizontal fusion). An earlier map that only reduces a large value joins a consumer
//! that reads the same value, so that it is read once.
//!
//! ```text
//! s = map { sum(g) }            =>       s, d = map { sum(g), g * y }
//! d = map { g * y }
//! ```
//!
//! Views are no longer nodes by now, but layouts of operands. Maps merge even if one reads the other's result transposed
//! or reshaped, since one can take on the loops of the other ([`LoopNest::reshaped`]).
//!
//! A reduced result is complete only when the loops end, so a map never merges with the
//! producer of a reduction that it reads. A map that can fail, through integer division, is left alone.
//!
//! A value of a 16-bit dtype is still rounded where it used to be stored. A product and a sum may be rounded once where
//! they were rounded twice, and the terms of a sum may be grouped differently.

use super::fuser::{self, Fuser, Placed};
use super::loop_nest::LoopNest;
use crate::graph::{Graph, Operand};
use crate::pipeline::FusionCosts;

pub(super) fn fuse_maps(graph: Graph, costs: &FusionCosts) -> Graph {
    fuser::fuse(graph, &|fuser, node| match LoopNest::of(&node) {
        Some(consumer) => fuse_and_place(fuser, consumer, costs),
        None => fuser.append(node),
    })
}

/// The consumer after one rewrite, and what the rewrite did.
enum Rewritten {
    /// It computes one of its inputs itself.
    Recomputed(LoopNest),
    /// It also does the work of the producer at `position`, which must be removed.
    MergedWithProducer { merged: LoopNest, position: usize, has_earlier_readers: bool },
    /// It also does the work of the sibling at `position`, which must be removed.
    MergedWithSibling { merged: LoopNest, position: usize },
}

/// Rewrites `consumer` for as long as that is possible, and then adds it to the graph.
fn fuse_and_place(fuser: &mut Fuser, mut consumer: LoopNest, costs: &FusionCosts) {
    // The result takes the position of the latest-standing producer that it replaces, if its inputs exist by then. The
    // inputs of that producer then need to be kept no longer than before.
    let mut preferred_position = None;
    while let Some(rewritten) = (RewriteSearch { fuser, consumer: &consumer, costs }).first_rewrite() {
        match rewritten {
            Rewritten::Recomputed(nest) => consumer = nest,
            Rewritten::MergedWithProducer { merged, position, has_earlier_readers } => {
                if has_earlier_readers {
                    // Readers of the producer stand before the consumer, and need the result at this very position.
                    // `can_merge` has checked that all its inputs exist by then. The rewriting stops here, because
                    // another merge could add an input that is written later.
                    return fuser.replace(position, merged.into_node());
                }
                fuser.remove(position);
                preferred_position = preferred_position.max(Some(position));
                consumer = merged;
            }
            Rewritten::MergedWithSibling { merged, position } => {
                fuser.remove(position);
                consumer = merged;
            }
        }
    }
    fuser.place(consumer.into_node(), preferred_position);
}

/// A consumer, with what it takes to decide on the rewrites. Deciding changes nothing in the graph.
struct RewriteSearch<'a> {
    fuser: &'a Fuser,
    consumer: &'a LoopNest,
    costs: &'a FusionCosts,
}

/// A producer and the consumer with loops of one shape, in which the consumer reads each element of their connecting
/// value in the iteration that writes it.
struct Aligned {
    producer: LoopNest,
    consumer: LoopNest,
}

impl RewriteSearch<'_> {
    /// Tries each rewrite on each input, and gives the first that is both legal and worthwhile.
    fn first_rewrite(&self) -> Option<Rewritten> {
        for rewrite in [Self::recompute_input, Self::merge_with_producer, Self::merge_with_sibling] {
            for input in &self.consumer.inputs {
                if let Some(rewritten) = rewrite(self, input) {
                    return Some(rewritten);
                }
            }
        }
        None
    }

    /// Rewrite 1. The backward pass of a normalised activation then needs no stored copy of that activation.
    fn recompute_input(&self, input: &Operand) -> Option<Rewritten> {
        let (fuser, costs) = (self.fuser, self.costs);
        let producer = fuser.producer(input.value)?;
        if producer.node.inputs.is_empty() {
            return self.inline_constant(producer, input);
        }
        // Without other readers so far, the producer is better merged. A single number costs nothing to read.
        if !fuser.has_earlier_readers(producer.node) || input.numel() == 1 {
            return None;
        }

        // The producer's inputs are the *sources* of `input`, and one is *major* unless it is negligible beside `input`.
        // Recomputing can pay only if a major source is at hand, in one of two ways:
        // - The consumer reads it anyway.
        // - It stays alive anyway, and `input` can then be freed earlier. That needs a consumer that only reduces and is
        //   the last reader of `input`, and an `input` that is too big for the cache.
        let is_major = |operand: &Operand| operand.span() * costs.negligible_read_ratio > input.span();
        let frees_input = self.consumer.only_reduces()
            && !fuser.is_used_later(input.value)
            && input.bytes() >= costs.min_uncached_bytes;
        let is_at_hand = |source: &Operand| {
            self.consumer.input_of(source.value).is_some() || (frees_input && fuser.is_used_later(source.value))
        };
        if !producer.node.inputs.iter().any(|source| is_major(source) && is_at_hand(source)) {
            return None;
        }

        let Aligned { producer, consumer } = self.align_with(producer, input)?;
        let copy = producer.with_only_outputs(&|value| value == input.value);
        let is_cheap =
            copy.expr.cost(costs.slow_instruction_cost) <= costs.max_recomputed_cost && !copy.needs_64_bits();
        // Without its other outputs, the copy might fuse a multiply and an add that the original rounds apart. The two
        // must agree to the last bit, or `x - max(x)` could exceed 0.
        let rounds_alike = copy.multiply_add_count(input.value) == producer.multiply_add_count(input.value);
        if !is_cheap || !rounds_alike {
            return None;
        }

        let fused = copy.followed_by(&consumer, &|_| false);
        let major_reads = |nest: &LoopNest| nest.inputs.iter().filter(|operand| is_major(operand)).count();
        let (before, after) = (major_reads(&consumer), major_reads(&fused));
        let gains = after < before || (after == before && frees_input);
        (gains && self.is_within_limits(&fused)).then_some(Rewritten::Recomputed(fused))
    }

    /// Rewrite 1 for a producer without inputs, which fills `input` with one number. That always pays.
    fn inline_constant(&self, producer: Placed<'_>, input: &Operand) -> Option<Rewritten> {
        let mut constant = LoopNest::of(producer.node)?.with_only_outputs(&|value| value == input.value);
        if constant.only_reduces() {
            return None;
        }
        // All elements are equal, so it does not matter which view of them the consumer reads.
        constant.outputs[0].operand = input.clone();
        Some(Rewritten::Recomputed(constant.followed_by(self.consumer, &|_| false)))
    }

    /// Rewrite 2.
    fn merge_with_producer(&self, input: &Operand) -> Option<Rewritten> {
        let fuser = self.fuser;
        let placed = fuser.producer(input.value)?;
        if !fuser.can_merge(placed, &self.consumer.inputs) {
            return None;
        }
        let Aligned { producer, consumer } = self.align_with(placed, input)?;
        // A 64-bit map would slow an `f32` one down, unless they work on a single element.
        if producer.needs_64_bits() != consumer.needs_64_bits() && input.numel() > 1 {
            return None;
        }
        let merged = producer.followed_by(&consumer, &|value| fuser.is_used_elsewhere(value));
        // A result of the producer that is still an input is needed in another iteration than the one that writes it,
        // as in `a + a.t()` or `a - a.mean()`.
        let reads_own_output = placed.node.writes_any(&merged.inputs);
        if reads_own_output || !self.is_within_limits(&merged) {
            return None;
        }
        let has_earlier_readers = fuser.has_earlier_readers(placed.node);
        Some(Rewritten::MergedWithProducer { merged, position: placed.position, has_earlier_readers })
    }

    /// Rewrite 3. The only candidate is the most recently placed node that reads the value of `input`.
    fn merge_with_sibling(&self, input: &Operand) -> Option<Rewritten> {
        if input.bytes() < self.costs.min_uncached_bytes {
            return None;
        }
        let placed = self.fuser.last_reader(input.value)?;
        // The sibling moves to the consumer, so nothing up to there may need its results.
        if self.fuser.has_earlier_readers(placed.node) || placed.node.writes_any(&self.consumer.inputs) {
            return None;
        }
        let sibling = LoopNest::of(placed.node)?;
        // The results of a reduction are small, so it adds no stream of writes to the consumer's loops.
        if !sibling.only_reduces() || sibling.needs_64_bits() || self.consumer.needs_64_bits() {
            return None;
        }
        let shared = sibling.inputs.iter().find(|own| own.value == input.value && own.offset == input.offset)?;
        let merged = sibling.reshaped(&shared.spec, &input.spec)?.followed_by(self.consumer, &|_| true);
        self.is_within_limits(&merged).then_some(Rewritten::MergedWithSibling { merged, position: placed.position })
    }

    /// Reshapes the consumer to the loops of the map that stores `input`, or else that map to the loops of the
    /// consumer.
    fn align_with(&self, producer: Placed<'_>, input: &Operand) -> Option<Aligned> {
        let output = producer.node.output_index(input.value)?;
        let producer = LoopNest::of(producer.node)?;
        if !producer.outputs[output].is_elementwise() {
            return None;
        }
        // Offsets need no comparing: a node writes its whole value, and `reshaped` accepts only views of all of it.
        let (as_written, as_read) = (&producer.outputs[output].operand.spec, &input.spec);
        Some(match self.consumer.reshaped(as_read, as_written) {
            Some(consumer) => Aligned { producer, consumer },
            None => Aligned { producer: producer.reshaped(as_written, as_read)?, consumer: self.consumer.clone() },
        })
    }

    /// The limits keep the kernel efficient. They also bound the cost of each merge, which keeps this pass linear.
    fn is_within_limits(&self, nest: &LoopNest) -> bool {
        let operands = nest.inputs.len() + nest.outputs.len();
        nest.expr.instrs().len() <= self.costs.max_instructions && operands <= self.costs.max_operands
    }
}
