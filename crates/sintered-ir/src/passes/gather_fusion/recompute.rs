//! A *message* is a streamed value that a cheap map makes of gathered rows. Each of its readers gets a copy of that
//! map, so that it need not be stored. The gradient of a maximum over edges has one:
//!
//! ```text
//! won = map { rows == largest }                    won1 = map { rows == largest }
//! ties = scatter(zeros, targets, won)      =>      ties = scatter(zeros, targets, won1)
//! d = map { won * shares }                         d = map { (rows == largest) * shares }
//! ```

use super::rows::{RowGathers, RowScatter};
use crate::graph::{Graph, Node, Operand, ValueId};
use crate::op::ScatterInputs;
use crate::passes::loop_nest::LoopNest;
use crate::passes::rewriter::{Rewriter, rewrite};
use crate::pipeline::FusionCosts;

/// Storing a message and reading it back from main memory takes as long as this many times the instructions that map
/// fusion would recompute.
const COST_FACTOR: usize = 6;

/// Rows shorter than a cache line, such as attention scores, take longer to gather again than to read in order.
const MIN_ROW_BYTES: usize = 64;

pub(super) fn recompute_messages(graph: Graph, gathers: &RowGathers, streamed: &[bool], costs: &FusionCosts) -> Graph {
    let mut messages = Messages { recipes: graph.table(None), gathers, costs };
    rewrite(graph, &mut |rewriter, mut node| {
        if let Some(mut nest) = LoopNest::of(&node) {
            while let Some(merged) = nest.inputs.iter().find_map(|input| messages.inline(&nest, input)) {
                node = merged.clone().into_node();
                nest = merged;
            }
            for output in nest.outputs.iter().filter(|output| output.is_elementwise() && streamed[output.operand.value])
            {
                messages.recipes[output.operand.value] = messages.recipe(&nest, &output.operand);
            }
        } else {
            messages.recompute_scattered_rows(rewriter, &mut node);
        }
        rewriter.keep(node);
    })
}

struct Messages<'a> {
    /// For each message, the map that makes it and nothing else.
    recipes: Vec<Option<LoopNest>>,
    gathers: &'a RowGathers,
    costs: &'a FusionCosts,
}

impl Messages<'_> {
    /// The part of `nest` that makes `output`, if that is a message.
    fn recipe(&self, nest: &LoopNest, output: &Operand) -> Option<LoopNest> {
        let rows = output.spec.shape().first().copied().unwrap_or(1);
        if !self.gathers.feed(nest) || output.bytes() / rows < MIN_ROW_BYTES {
            return None;
        }
        let (recipe, costs) = (nest.with_only_outputs(&|value| value == output.value), self.costs);
        let is_minor = |input: &Operand| input.bytes() * costs.negligible_read_ratio <= output.bytes();
        let reads_little = recipe.inputs.iter().all(|input| self.gathers.writes(input.value) || is_minor(input));
        let is_cheap = recipe.expr.cost(costs.slow_instruction_cost) <= COST_FACTOR * costs.max_recomputed_cost;
        (reads_little && is_cheap && rounds_alike(&recipe, nest, output.value)).then_some(recipe)
    }

    /// `reader`, making `input` itself if that is a message.
    fn inline(&self, reader: &LoopNest, input: &Operand) -> Option<LoopNest> {
        let recipe = self.recipes[input.value].as_ref()?;
        let (as_written, as_read) = (&recipe.outputs[0].operand.spec, &input.spec);
        let (recipe, reader) = match reader.reshaped(as_read, as_written) {
            Some(reader) => (recipe.clone(), reader),
            None => (recipe.reshaped(as_written, as_read)?, reader.clone()),
        };
        let merged = recipe.followed_by(&reader, &|_| false);
        let fits = merged.expr.instrs().len() <= self.costs.max_instructions
            && merged.inputs.len() + merged.outputs.len() <= self.costs.max_operands;
        let is_exact = rounds_alike(&recipe, &recipe.followed_by(&reader, &|_| true), input.value);
        (fits && is_exact && merged.input_of(input.value).is_none()).then_some(merged)
    }

    /// If `node` scatters a message, has it read a copy of its own.
    fn recompute_scattered_rows(&self, rewriter: &mut Rewriter, node: &mut Node) {
        let Some(recipe) = RowScatter::of(node).and_then(|scatter| self.recipes[scatter.values.value].as_ref()) else {
            return;
        };
        let (map, outputs) = recipe.to_map();
        let copy = rewriter.push(map.into(), recipe.inputs.clone(), &outputs[0].spec);
        node.inputs[ScatterInputs::positions().values].value = copy.value;
    }
}

/// Whether two nests give `value` the same bits. The gradient of a maximum compares a recomputed value with the original.
fn rounds_alike(a: &LoopNest, b: &LoopNest, value: ValueId) -> bool {
    a.multiply_add_count(value) == b.multiply_add_count(value)
}
