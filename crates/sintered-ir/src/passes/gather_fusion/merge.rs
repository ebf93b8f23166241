//! Makes an [`IndexedMap`] of each map that reads gathered rows, and of each scatter whose rows nothing else needs.

use super::rows::{RowGathers, RowScatter};
use crate::graph::{Destination, Graph, Node, Operand, any_marked};
use crate::op::{GatherInputs, IndexedMap, IndexedMapInputs, Map, Op, RowSource};
use crate::passes::loop_nest::LoopNest;
use crate::passes::target::Target;
use crate::{Layout, Spec};

pub(super) fn merge(mut graph: Graph, gathers: &RowGathers, target: &Target<'_>) -> Graph {
    let is_state = graph.output_flags(Destination::is_state);
    let merger = Merger { graph: &graph, uses: graph.uses(), writers: graph.writers(), gathers, target };
    let mut nodes = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let merged = match node.op {
            // A node that updates state is better left to do that in place.
            _ if any_marked(&is_state, &node.outputs) => None,
            Op::Scatter(_) => merger.with_scatter(node),
            Op::Map(_) => merger.with_gathers(node),
            _ => None,
        };
        nodes.push(merged.filter(|merged| target.supports(merged)).unwrap_or_else(|| node.clone()));
    }
    graph.nodes = nodes;
    graph
}

struct Merger<'a> {
    graph: &'a Graph,
    uses: Vec<usize>,
    writers: Vec<Option<usize>>,
    gathers: &'a RowGathers,
    target: &'a Target<'a>,
}

impl Merger<'_> {
    fn producer(&self, operand: &Operand) -> Option<&Node> {
        Some(&self.graph.nodes[self.writers[operand.value]?])
    }

    fn sources(&self, inputs: &[Operand]) -> Vec<RowSource<Operand>> {
        let as_it_is = |input: &Operand| RowSource { values: input.clone(), ids: None };
        inputs.iter().map(|input| self.gathers.source_of(input).unwrap_or_else(|| as_it_is(input))).collect()
    }

    fn with_gathers(&self, map: &Node) -> Option<Node> {
        let nest = LoopNest::of(map).filter(|nest| self.gathers.feed(nest))?;
        let ((map, outputs), sources) = (nest.to_map(), self.sources(&nest.inputs));
        let op = IndexedMap { map, gathered: gathered(&sources), scatter: None };
        let inputs = IndexedMapInputs { sources, target: None }.into_list();
        // The gathers stay, to check the ids.
        op.gathered.contains(&true).then(|| Node { can_fail: false, ..Node::new(op, inputs, outputs) })
    }

    fn with_scatter(&self, scatter: &Node) -> Option<Node> {
        let RowScatter { combine, target, values } = RowScatter::of(scatter)?;
        let (map, inputs) = match self.gathers.writes(values.value) {
            true => (Map::copy(&values.spec), vec![values.clone()]),
            false => self.map_of_rows(values)?,
        };
        let sources = self.sources(&inputs);
        let op = IndexedMap { map, gathered: gathered(&sources), scatter: Some(combine) };
        let inputs = IndexedMapInputs { sources, target: Some(target) }.into_list();
        Some(Node { can_fail: scatter.can_fail, ..Node::new(op, inputs, scatter.outputs.clone()) })
    }

    /// The map that makes these rows and nothing else, with its inputs, if it is better run inside their scatter.
    fn map_of_rows(&self, rows: &Operand) -> Option<(Map, Vec<Operand>)> {
        let producer = self.producer(rows).filter(|producer| producer.outputs.len() == 1)?;
        let is_large = rows.bytes() >= self.target.costs.fusion.min_uncached_bytes;
        // As the epilogue of a product, the map costs nothing.
        let follows_product = producer.inputs.iter().any(|input| {
            input.bytes() >= rows.bytes() && self.producer(input).is_some_and(|node| node.op.takes_epilogue())
        });
        if !is_large || follows_product || self.uses[rows.value] > 1 || !self.graph.covers(rows) {
            return None;
        }
        let mut nest = LoopNest::of(producer)?;
        let written = &producer.outputs[0].spec;
        if !written.is_contiguous() || written.shape().first() != rows.spec.shape().first() {
            nest = nest.reshaped(&nest.outputs[0].operand.spec, &rows.spec)?;
        }
        Some((nest.to_map().0, nest.inputs))
    }
}

fn gathered(sources: &[RowSource<Operand>]) -> Vec<bool> {
    sources.iter().map(|source| source.ids.is_some()).collect()
}

/// A gather that nothing reads any more is kept only because it can fail. It then gathers one element for each id,
/// and always the same one.
pub(super) fn keep_only_checks(mut graph: Graph, gathers: &RowGathers) -> Graph {
    let (uses, mut nodes) = (graph.uses(), std::mem::take(&mut graph.nodes));
    for node in &mut nodes {
        if !node.outputs.first().is_some_and(|rows| gathers.writes(rows.value) && uses[rows.value] == 0) {
            continue;
        }
        let GatherInputs { x, index } = GatherInputs::of(&node.inputs);
        let vector = |len: usize, stride: usize| Layout::strided(&[len], &[stride]).expect("it is smaller than before");
        let count = index.spec.shape()[0];
        node.outputs = vec![graph.new_value(Spec::new(x.spec.dtype, vector(count, 1)))];
        node.inputs = vec![
            x.with_layout(vector(x.spec.shape()[0], 0)),
            index.with_layout(vector(count, index.spec.strides()[0])),
        ];
    }
    graph.nodes = nodes;
    graph
}
