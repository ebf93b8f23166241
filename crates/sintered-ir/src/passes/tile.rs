//! Runs chains of row-wise ops one tile of the batch at a time. What passes between them then stays in one core's
//! cache, and what nothing else reads never takes more memory than a tile.
//!
//! A sum over the batch is taken for each tile and then over the tiles, in order, so it depends on shapes alone.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::smallvec;

use super::{drop_dead, epilogues, pack};
use crate::backend::Backend;
use crate::expr::Expr;
use crate::graph::{Destination, Graph, Node, Operand, Output, ValueId};
use crate::op::{Cut, Fold, Join, Map, Op, Tiled};
use crate::plan::Plan;
use crate::{AxisSet, Kind, Spec};

/// A node joins a chain only if it has an operand of this many tiles' worth of bytes. Smaller ones stay in cache
/// anyway.
const MIN_TILES: usize = 8;
/// The fewest rows of a matrix product in a tile. With fewer, reading the weights dominates.
const MIN_PRODUCT_ROWS: usize = 24;
/// How many nodes may wait for a chain to end. It bounds how far their inputs' lives are stretched.
const MAX_WAITING: usize = 16;

struct Member {
    node: Node,
    cut: Cut,
}

#[derive(Default)]
struct Chain {
    members: Vec<Member>,
    /// Nodes that depend on the chain but are no part of it.
    waiting: Vec<Node>,
    /// What the chain and the waiting nodes write, and whether each tile's piece of it is complete within that tile.
    written: HashMap<ValueId, bool>,
}

pub(super) fn tile_chains(mut graph: Graph, backend: &dyn Backend) -> Graph {
    let Some(budget) = backend.tile_bytes() else { return graph };
    let tiler = Tiler { backend, budget, uses: graph.uses() };
    let mut is_updated = graph.table(false);
    for output in graph.outputs.iter().filter(|output| matches!(output.destination, Destination::Replaces(_))) {
        is_updated[output.operand.value.index()] = true;
    }

    let mut chain = Chain::default();
    for node in std::mem::take(&mut graph.nodes) {
        let in_place = node.outputs.iter().any(|output| is_updated[output.value.index()]);
        let cuts = if in_place { Vec::new() } else { tiler.cuts(&node) };
        let depends = node.inputs.iter().any(|input| chain.written.contains_key(&input.value));
        if let Some(cut) = cuts.iter().find(|cut| depends && chain.accepts(&graph, &node, cut)) {
            chain.add(node, cut.clone());
        } else if let Some(cut) = cuts.into_iter().next() {
            tiler.close(&mut graph, std::mem::take(&mut chain));
            chain.add(node, cut);
        } else if depends && chain.waiting.len() < MAX_WAITING && !is_large(&node, budget) {
            chain.written.extend(node.outputs.iter().map(|output| (output.value, false)));
            chain.waiting.push(node);
        } else {
            if depends || is_large(&node, budget) {
                tiler.close(&mut graph, std::mem::take(&mut chain));
            }
            graph.nodes.push(node);
        }
    }
    tiler.close(&mut graph, chain);
    graph
}

fn is_large(node: &Node, budget: usize) -> bool {
    node.inputs.iter().chain(&node.outputs).any(|operand| operand.spec.bytes() >= MIN_TILES * budget)
}

/// Whether cutting `axis` evenly cuts a span of `elements` into equal runs, in order.
fn is_outermost(spec: &Spec, axis: usize, elements: usize) -> bool {
    spec.shape()[axis] * spec.strides()[axis] == elements
}

impl Chain {
    /// Whether each tile of `node` reads only that tile's own pieces of what the chain writes.
    fn accepts(&self, graph: &Graph, node: &Node, cut: &Cut) -> bool {
        node.inputs.iter().zip(&cut.inputs).all(|(input, axis)| match (self.written.get(&input.value), *axis) {
            (None, _) => true,
            (Some(true), Some(axis)) => {
                let (spec, row) = (&input.spec, input.spec.strides()[axis]);
                is_outermost(spec, axis, graph[input.value].span())
                    && input.offset + spec.span() <= spec.shape()[axis] * row
            }
            (Some(_), _) => false,
        })
    }

    fn add(&mut self, node: Node, cut: Cut) {
        let outputs = node.outputs.iter().zip(&cut.outputs);
        self.written.extend(outputs.map(|(output, join)| (output.value, matches!(join, Join::Along(_)))));
        self.members.push(Member { node, cut });
    }
}

impl Member {
    /// The operands that are cut, each with its axis.
    fn cut_operands(&self) -> impl Iterator<Item = (&Operand, usize)> {
        let outputs = self.node.outputs.iter().zip(&self.cut.outputs);
        let outputs = outputs
            .filter_map(|(output, join)| if let Join::Along(axis) = join { Some((output, *axis)) } else { None });
        self.node.inputs.iter().zip(&self.cut.inputs).filter_map(|(input, axis)| Some((input, (*axis)?))).chain(outputs)
    }

    fn rows(&self) -> usize {
        self.cut_operands().map(|(operand, axis)| operand.spec.shape()[axis]).max().unwrap_or(1)
    }

    fn cut_bytes(&self) -> usize {
        self.cut_operands().map(|(operand, _)| operand.spec.bytes()).sum()
    }
}

struct Tiler<'a> {
    backend: &'a dyn Backend,
    budget: usize,
    uses: Vec<usize>,
}

impl Tiler<'_> {
    /// The cuts of a large node for which all that each tile needs whole, or sums into, is small beside the tile.
    fn cuts(&self, node: &Node) -> Vec<Cut> {
        if !is_large(node, self.budget) || node.inputs.iter().chain(&node.outputs).any(|x| x.spec.numel() == 0) {
            return Vec::new();
        }
        let suits = |cut: &Cut| {
            let shared = node
                .inputs
                .iter()
                .zip(&cut.inputs)
                .all(|(input, axis)| axis.is_some() || input.spec.bytes() <= self.budget);
            shared
                && node.outputs.iter().zip(&cut.outputs).all(|(Operand { spec, .. }, join)| match *join {
                    Join::Along(axis) => is_outermost(spec, axis, spec.numel()),
                    Join::Reduce(_) => spec.bytes() <= self.budget / 8 && spec.dtype == Kind::of(spec.dtype).dtype(),
                })
        };
        node.op.cuts(&node.input_specs()).into_iter().filter(suits).collect()
    }

    /// Adds the chain to the graph, tiled if that keeps something large out of memory.
    fn close(&self, graph: &mut Graph, chain: Chain) {
        let mark = (graph.nodes.len(), graph.values.len());
        if self.tiles(&chain.members).and_then(|tiles| self.push_tiled(graph, &chain.members, tiles)).is_none() {
            graph.nodes.truncate(mark.0);
            graph.values.truncate(mark.1);
            graph.nodes.extend(chain.members.into_iter().map(|member| member.node));
        }
        graph.nodes.extend(chain.waiting);
    }

    /// The fewest equal tiles that fit the budget, or else as many as there can be if those nearly do.
    fn tiles(&self, members: &[Member]) -> Option<usize> {
        // A product hands its result to a map in cache without any tiling.
        let gains = |(index, writer): (usize, &Member)| {
            let large = |input: &Operand| {
                input.spec.bytes() >= MIN_TILES * self.budget
                    && writer.node.outputs.iter().any(|output| output.value == input.value)
            };
            let epilogue =
                |reader: &Member| writer.node.op.precision().is_some() && matches!(reader.node.op, Op::Map(_));
            members[index + 1..]
                .iter()
                .take(MAX_WAITING)
                .any(|reader| reader.node.inputs.iter().any(large) && !epilogue(reader))
        };
        members.iter().enumerate().any(gains).then_some(())?;

        let wanted = members.iter().map(Member::cut_bytes).max()?.div_ceil(self.budget);
        let most = |member: &Member| {
            member.rows() / if matches!(member.node.op, Op::Matmul(_)) { MIN_PRODUCT_ROWS } else { 1 }
        };
        let most = members.iter().map(most).min()?.min(4 * wanted);
        let even = |tiles: &usize| members.iter().all(|member| member.rows().is_multiple_of(*tiles));
        (wanted..=most).find(even).or_else(|| (MIN_TILES.max(wanted / 4)..=most.min(wanted)).rev().find(even))
    }

    fn push_tiled(&self, graph: &mut Graph, members: &[Member], tiles: usize) -> Option<()> {
        let mut body = Graph::default();
        let (mut inputs, mut advances): (Vec<Operand>, Vec<usize>) = (Vec::new(), Vec::new());
        let mut pieces: HashMap<ValueId, ValueId> = HashMap::default();
        let mut inner_uses: HashMap<ValueId, usize> = HashMap::default();
        let piece = |operand: &Operand, axis: Option<usize>| {
            let Some(axis) = axis else { return Some((operand.spec.clone(), 0)) };
            let rows = operand.spec.shape()[axis] / tiles;
            let (layout, _) = operand.spec.slice(axis, 0, rows, 1).ok()?;
            Some((Spec::new(operand.spec.dtype, layout), rows * operand.spec.strides()[axis]))
        };
        let mut import = |body: &mut Graph, whole: &Operand, (spec, advance): (Spec, usize)| {
            let same = |at: &usize| inputs[*at] == *whole && advances[*at] == advance && body[body.inputs[*at]] == spec;
            if let Some(at) = (0..inputs.len()).find(same) {
                return body.whole(body.inputs[at]);
            }
            inputs.push(whole.clone());
            advances.push(advance);
            body.add_input(spec)
        };

        for Member { node, cut } in members {
            let mut part = node.clone();
            for (input, &axis) in part.inputs.iter_mut().zip(&cut.inputs) {
                let (spec, advance) = piece(input, axis)?;
                *inner_uses.entry(input.value).or_default() += 1;
                *input = match pieces.get(&input.value) {
                    Some(&value) => Operand { value, spec, offset: input.offset },
                    None => import(&mut body, input, (spec, advance)),
                };
            }
            for (output, join) in part.outputs.iter_mut().zip(&cut.outputs) {
                let (spec, _) = piece(output, if let Join::Along(axis) = *join { Some(axis) } else { None })?;
                let whole = std::mem::replace(output, body.new_value(spec));
                pieces.insert(whole.value, output.value);
            }
            if let Op::Map(map) = &mut part.op {
                let domain = map.domain(&node.input_specs()).ok()?;
                let axis = domain.order().into_iter().find(|&axis| domain.shape()[axis] > 1)?;
                map.domain = Some(domain.slice(axis, 0, domain.shape()[axis] / tiles, 1).ok()?.0);
            }
            self.backend.supports(&part.op, &part.input_specs(), &part.output_specs()).then_some(())?;
            if let Some(packing) = pack::packing(&part, self.backend).filter(|_| cut.inputs[1].is_none()) {
                let packed = pack::push_pack(graph, &part, node.inputs[1].clone(), packing);
                part = pack::with_packed(part, import(&mut body, &packed, (packed.spec.clone(), 0)));
            }
            body.nodes.push(part);
        }

        let (mut outputs, mut joins) = (Vec::new(), Vec::new());
        let all = members.iter().flat_map(|member| member.node.outputs.iter().zip(&member.cut.outputs));
        for (whole, join) in
            all.filter(|(x, _)| self.uses[x.value.index()] > inner_uses.get(&x.value).map_or(0, |&n| n))
        {
            let operand = body.whole(pieces[&whole.value]);
            let stacked = Spec::contiguous(whole.spec.dtype, &[tiles, operand.spec.numel()]).ok()?;
            body.outputs.push(Output { operand, destination: Destination::Fresh });
            outputs.push(match *join {
                Join::Along(_) => whole.with_layout(stacked.layout),
                Join::Reduce(reduction) => {
                    let partial = graph.new_value(stacked);
                    let folds = smallvec![Some(Fold { reduction, axes: AxisSet::from_iter([0]) })];
                    let join = Map { folds, ..Map::new(Expr::convert(whole.spec.dtype, whole.spec.dtype)) };
                    let flat = crate::Layout::contiguous(&[1, whole.spec.numel()]).ok()?;
                    joins.push(Node::new(join, vec![partial.clone()], vec![whole.with_layout(flat)]));
                    partial
                }
            });
        }
        (!outputs.is_empty()).then_some(())?;
        let body = Arc::new(Plan::new(drop_dead(epilogues::fuse_epilogues(body, self.backend))));
        graph.nodes.push(Node::new(Tiled { body, tiles, advances }, inputs, outputs));
        graph.nodes.extend(joins);
        Some(())
    }
}
