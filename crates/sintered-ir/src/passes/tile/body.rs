//! Builds the plan that runs on one tile of a chain, and the node that runs it on all of them.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::smallvec;

use super::{Member, Tiler, Tiling};
use crate::expr::{self, Expr, TermType};
use crate::graph::{Destination, Graph, Node, Operand, Output, ValueId};
use crate::op::{Fold, Join, Map, Op, Reduction, Tiled};
use crate::passes::{drop_dead, epilogues, pack};
use crate::plan::Plan;
use crate::{AxisSet, Layout, Spec};

/// The most copies of a running sum. Each is one thread's work at a time, and must be cleared and merged.
const MAX_SLOTS: usize = 16;
/// All copies together have at most this share of the bytes that tiling keeps out of memory.
const SAVED_PER_SUMS: usize = 5;

/// An output of a member that something outside the chain reads.
struct Export<'a> {
    member: &'a Member,
    whole: &'a Operand,
    join: Join,
    /// Whether tiles add to it one after another, rather than each giving a part of its own.
    running: bool,
}

/// What both the full tiles and the last one need to know.
struct Chain<'a> {
    members: &'a [Member],
    tiling: Tiling,
    tiler: &'a Tiler<'a>,
    exports: Vec<Export<'a>>,
    /// The inputs of the tiled node, each with the axis along which it is cut.
    imports: Vec<(Operand, Option<usize>)>,
}

/// A plan for one tile, being put together.
#[derive(Default)]
struct Body {
    graph: Graph,
    imported: HashMap<usize, ValueId>,
    /// The running sums as each tile finds them, by the value that they stand for.
    sums: HashMap<ValueId, ValueId>,
    pieces: HashMap<ValueId, ValueId>,
}

/// Appends the chain to `graph` as one tiled node, and the nodes that pack its weights and join its sums.
pub(super) fn push_tiled(graph: &mut Graph, members: &[Member], tiling: Tiling, tiler: &Tiler<'_>) -> Option<()> {
    let mut chain = Chain { members, tiling, tiler, exports: exports(members, tiler), imports: Vec::new() };
    (!chain.exports.is_empty()).then_some(())?;
    let (tiles, rest) = (tiling.tiles(), tiling.units % tiling.units_per_tile);
    let body = chain.body(graph, tiling.units_per_tile)?;
    let last = if rest == 0 { None } else { Some(chain.body(graph, rest)?) };

    let running = chain.exports.iter().filter(|export| export.running).map(|export| export.whole.spec.bytes());
    let slots = match running.sum::<usize>() {
        0 => tiles,
        bytes => {
            let saved = members.iter().map(|member| super::cut_bytes(&member.node, &member.cut)).max()?;
            (1 << (saved / (SAVED_PER_SUMS * bytes)).clamp(1, MAX_SLOTS).ilog2()).min(tiles)
        }
    };
    let advance = |(whole, axis): &(Operand, Option<usize>)| {
        axis.map_or(0, |axis| chain.rows(whole, axis, tiling.units_per_tile) * whole.spec.strides()[axis])
    };
    let advances = chain.imports.iter().map(advance).collect();
    let op = Tiled { body: chain.plan(body), last: last.map(|last| chain.plan(last)), tiles, slots, advances };

    let (mut outputs, mut joins) = (Vec::new(), Vec::new());
    for export in &chain.exports {
        let (whole, len) = (export.whole, export.whole.spec.numel());
        let flat = |len| Layout::contiguous(&[len]).ok();
        outputs.push(match export.join {
            Join::Along(_) => whole.with_layout(flat(len)?),
            Join::Reduce(_) if export.running => whole.with_layout(flat(len)?),
            Join::Reduce(reduction) => {
                let partial = graph.new_value(Spec::new(whole.spec.dtype, flat(tiles * len)?));
                let (from, to) = (Layout::contiguous(&[tiles, len]).ok()?, Layout::contiguous(&[1, len]).ok()?);
                joins.push(Node::new(
                    join(export, reduction)?,
                    vec![partial.with_layout(from)],
                    vec![whole.with_layout(to)],
                ));
                partial
            }
        });
    }
    graph.nodes.push(Node::new(op, chain.imports.into_iter().map(|(whole, _)| whole).collect(), outputs));
    graph.nodes.extend(joins);
    Some(())
}

fn exports<'a>(members: &'a [Member], tiler: &Tiler<'_>) -> Vec<Export<'a>> {
    let mut inner_uses: HashMap<ValueId, usize> = HashMap::default();
    for input in members.iter().flat_map(|member| &member.node.inputs) {
        *inner_uses.entry(input.value).or_default() += 1;
    }
    let outputs = members.iter().flat_map(|member| {
        member.node.outputs.iter().zip(&member.cut.outputs).map(move |(whole, &join)| {
            let running = join == Join::Reduce(Reduction::Sum) && member.node.op.addend().is_some();
            Export { member, whole, join, running }
        })
    });
    outputs
        .filter(|it| tiler.uses[it.whole.value.index()] > inner_uses.get(&it.whole.value).map_or(0, |&n| n))
        .collect()
}

/// The map that reduces the tiles' parts. For a mean those are sums, since tiles may differ in size.
fn join(export: &Export<'_>, reduction: Reduction) -> Option<Map> {
    let (dtype, node) = (export.whole.spec.dtype, &export.member.node);
    let (expr, reduction) = match (&node.op, reduction) {
        (Op::Map(map), Reduction::Mean) => {
            let count = map.domain(&node.input_specs()).ok()?.numel() / export.whole.spec.numel();
            (expr::write(&[TermType { dtype, scalar: false }], |sum| vec![sum[0] / count as f64]).ok()?, Reduction::Sum)
        }
        _ => (Expr::convert(dtype, dtype), reduction),
    };
    Some(Map { folds: smallvec![Some(Fold { reduction, axes: AxisSet::from_iter([0]) })], ..Map::new(expr) })
}

impl Chain<'_> {
    /// The entries of `axis` in this many units.
    fn rows(&self, operand: &Operand, axis: usize, units: usize) -> usize {
        operand.spec.shape()[axis] / self.tiling.units * units
    }

    fn piece(&self, operand: &Operand, axis: Option<usize>, units: usize) -> Option<Spec> {
        let Some(axis) = axis else { return Some(operand.spec.clone()) };
        Some(Spec::new(operand.spec.dtype, operand.spec.slice(axis, 0, self.rows(operand, axis, units), 1).ok()?.0))
    }

    fn import(&mut self, body: &mut Body, whole: &Operand, axis: Option<usize>, piece: Spec) -> Operand {
        let import = (whole.clone(), axis);
        let index = self.imports.iter().position(|known| *known == import).unwrap_or_else(|| {
            self.imports.push(import);
            self.imports.len() - 1
        });
        let value = *body.imported.entry(index).or_insert_with(|| body.graph.new_value(piece).value);
        body.graph.whole(value)
    }

    /// The members on a tile of this many units. Weights are packed in `outer`.
    fn body(&mut self, outer: &mut Graph, units: usize) -> Option<Body> {
        let (mut body, backend) = (Body::default(), self.tiler.backend);
        for Member { node, cut } in self.members {
            let mut part = node.clone();
            for (input, &axis) in part.inputs.iter_mut().zip(&cut.inputs) {
                let spec = self.piece(input, axis, units)?;
                *input = match body.pieces.get(&input.value) {
                    Some(&value) => Operand { value, spec, offset: input.offset },
                    None => self.import(&mut body, input, axis, spec),
                };
            }
            for (output, join) in part.outputs.iter_mut().zip(&cut.outputs) {
                let whole = std::mem::replace(output, body.graph.new_value(self.piece(output, join.axis(), units)?));
                body.pieces.insert(whole.value, output.value);
                if self.exports.iter().any(|export| export.running && *export.whole == whole) {
                    let sum = body.graph.new_value(whole.spec);
                    body.sums.insert(whole.value, sum.value);
                    part.inputs.push(sum);
                }
            }
            if let Op::Map(map) = &mut part.op {
                let domain = map.domain(&node.input_specs()).ok()?;
                let axis = domain.order().into_iter().find(|&axis| domain.shape()[axis] > 1)?;
                map.domain = Some(domain.slice(axis, 0, domain.shape()[axis] / self.tiling.units * units, 1).ok()?.0);
                for fold in map.folds.iter_mut().flatten().filter(|fold| fold.axes.contains(axis)) {
                    fold.reduction = if fold.reduction == Reduction::Mean { Reduction::Sum } else { fold.reduction };
                }
            }
            let (inputs, outputs) = (part.input_specs(), part.output_specs());
            (part.op.check(&inputs, &outputs).is_ok() && backend.supports(&part.op, &inputs, &outputs).is_ok())
                .then_some(())?;
            if let Some(packing) = pack::packing(&part, backend).filter(|_| cut.inputs[1].is_none()) {
                let packed = pack::push_pack(outer, &part, node.inputs[1].clone(), packing);
                let packed = self.import(&mut body, &packed, None, packed.spec.clone());
                part = pack::with_packed(part, packed);
            }
            body.graph.nodes.push(part);
        }
        Some(body)
    }

    /// Gives the body every import as an input, in order, and the exports as outputs.
    fn plan(&self, Body { mut graph, imported, sums, pieces }: Body) -> Arc<Plan> {
        for (index, (whole, _)) in self.imports.iter().enumerate() {
            let unused = Spec::contiguous(whole.spec.dtype, &[0]).expect("an empty vector has a layout");
            let input = imported.get(&index).copied().unwrap_or_else(|| graph.new_value(unused).value);
            graph.inputs.push(input);
        }
        for export in &self.exports {
            let destination = sums.get(&export.whole.value).map_or(Destination::Fresh, |&sum| {
                graph.inputs.push(sum);
                Destination::Replaces(graph.inputs.len() - 1)
            });
            graph.outputs.push(Output { operand: graph.whole(pieces[&export.whole.value]), destination });
        }
        Arc::new(Plan::new(drop_dead(epilogues::fuse_epilogues(graph, self.tiler.backend))))
    }
}
