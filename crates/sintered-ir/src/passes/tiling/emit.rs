//! Replaces a chain in the outer graph. In order, it adds the nodes that pack shared weights, one [`Tiled`] node, and
//! the nodes that reduce the tiles' partial results.

use super::body::{LiveIn, LiveOut, Loop};
use super::member::{Member, OutputMode};
use super::tile_count::TileCount;
use crate::expr::{self, Expr, TermType};
use crate::graph::{Graph, Node, Operand};
use crate::op::{Fold, Map, Op, Reduction, Tiled};
use crate::passes::target::Target;
use crate::pipeline::TilingCosts;
use crate::{AxisSet, Layout, Spec};

/// Appends the members to `graph` as a loop, and says whether it could. If not, the graph is as it was.
///
/// `uses` counts the readers of each value in the graph before tiling.
pub(super) fn push_loop(
    graph: &mut Graph,
    members: &[Member],
    tile_count: TileCount,
    uses: &[usize],
    target: &Target<'_>,
    costs: &TilingCosts,
) -> bool {
    let mut tiled = Loop { target, members, tile_count, live_ins: Vec::new(), live_outs: live_outs(members, uses) };
    let (node_count, value_count) = (graph.nodes.len(), graph.values.len());
    let Some(op) = tiled_op(graph, &mut tiled, costs) else {
        graph.nodes.truncate(node_count);
        graph.values.truncate(value_count);
        return false;
    };

    // The tiled node sees each output as a vector: the tiles' parts one after another, or else their sum.
    let (mut outputs, mut final_reductions) = (Vec::new(), Vec::new());
    for live_out in &tiled.live_outs {
        let (whole, len) = (live_out.operand, live_out.operand.numel());
        match live_out.mode {
            OutputMode::Rows(_) | OutputMode::Accumulated => outputs.push(whole.with_layout(contiguous(&[len]))),
            OutputMode::Partial(reduction) => {
                let partials = graph.new_value(Spec::new(whole.spec.dtype, contiguous(&[op.tiles * len])));
                let from = partials.with_layout(contiguous(&[op.tiles, len]));
                let to = whole.with_layout(contiguous(&[1, len]));
                final_reductions.push(Node::new(final_reduction(live_out, reduction), vec![from], vec![to]));
                outputs.push(partials);
            }
        }
    }
    let mut inputs = Vec::new();
    for live_in in tiled.live_ins {
        inputs.push(live_in.operand);
    }
    graph.nodes.push(Node::new(op, inputs, outputs));
    graph.nodes.append(&mut final_reductions);
    true
}

fn contiguous(shape: &[usize]) -> Layout {
    Layout::contiguous(shape).expect("it is about as large as an operand of the chain")
}

/// The outputs of the members that have a reader outside the chain.
fn live_outs<'a>(members: &'a [Member], uses: &[usize]) -> Vec<LiveOut<'a>> {
    let mut outside_uses = uses.to_vec();
    for member in members {
        for input in &member.node.inputs {
            outside_uses[input.value] -= 1;
        }
    }
    let mut live_outs = Vec::new();
    for member in members {
        for (index, operand) in member.node.outputs.iter().enumerate() {
            let mode = member.output_mode(index);
            // An accumulator is an input of the body that only an output can replace, so it is always kept.
            if outside_uses[operand.value] > 0 || mode == OutputMode::Accumulated {
                live_outs.push(LiveOut { producer: &member.node, operand, mode });
            }
        }
    }
    live_outs
}

/// Builds the bodies and the op that runs them. `None` if a body cannot be built, or if the loop would have no results.
fn tiled_op(outer: &mut Graph, tiled: &mut Loop<'_>, costs: &TilingCosts) -> Option<Tiled> {
    if tiled.live_outs.is_empty() {
        return None;
    }
    let tile_count = tiled.tile_count;
    let body = tiled.build_body(outer, tile_count.units_per_tile)?;
    let short_body = match tile_count.units_in_short_tile() {
        Some(units) => Some(tiled.build_body(outer, units)?),
        None => None,
    };
    let mut input_strides = Vec::new();
    for LiveIn { operand, cut_axis } in &tiled.live_ins {
        input_strides.push(cut_axis.map_or(0, |axis| {
            let rows = tile_count.rows_in_tile(operand.spec.shape()[axis], tile_count.units_per_tile);
            rows * operand.spec.strides()[axis]
        }));
    }
    Some(Tiled {
        body: tiled.plan_body(body),
        last: short_body.map(|body| tiled.plan_body(body)),
        tiles: tile_count.tiles(),
        tasks: task_count(tiled, costs),
        input_strides,
    })
}

/// Into how many tasks the tiles are divided. Threads share the tasks, so more is better, but each task has its own
/// copy of the accumulators to clear and to merge. The count never depends on the number of threads, so results do not
/// either.
fn task_count(tiled: &Loop<'_>, costs: &TilingCosts) -> usize {
    let mut accumulator_bytes = 0;
    for live_out in &tiled.live_outs {
        if live_out.mode == OutputMode::Accumulated {
            accumulator_bytes += live_out.operand.bytes();
        }
    }
    if accumulator_bytes == 0 {
        return tiled.tile_count.tiles();
    }
    // Tiling keeps about as many bytes out of main memory as the largest member touches.
    let mut saved_bytes = 0;
    for member in tiled.members {
        saved_bytes = saved_bytes.max(member.footprint.cut_bytes);
    }
    let affordable_copies = saved_bytes / (costs.min_saving_per_accumulator_byte * accumulator_bytes);
    // A power of two divides evenly among the usual numbers of threads.
    let copies = 1 << affordable_copies.clamp(1, costs.max_accumulator_copies).ilog2();
    tiled.tile_count.tiles().min(copies)
}

/// The map that reduces a matrix, with one row of partial results for each tile, to the result for the whole batch.
fn final_reduction(live_out: &LiveOut<'_>, reduction: Reduction) -> Map {
    let LiveOut { producer, operand, .. } = live_out;
    let (expr, reduction) = match (&producer.op, reduction) {
        // The partial results of a mean are sums.
        (Op::Map(map), Reduction::Mean) => {
            let domain = map.domain(&producer.input_specs()).expect("the map passed its shape rule");
            (divide_by(operand, domain.numel() / operand.numel()), Reduction::Sum)
        }
        _ => (Expr::convert(operand.spec.dtype, operand.spec.dtype), reduction),
    };
    let mut map = Map::new(expr);
    map.folds[0] = Some(Fold { reduction, axes: AxisSet::from_iter([0]) });
    map
}

fn divide_by(like: &Operand, count: usize) -> Expr {
    let sum = TermType { dtype: like.spec.dtype, scalar: false };
    expr::write(&[sum], |terms| vec![terms[0] / count as f64]).expect("a mean is a float")
}
