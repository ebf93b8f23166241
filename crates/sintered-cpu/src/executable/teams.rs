//! Estimates the work of a plan's nodes, to form waves and to share the threads among the nodes of each.
//!
//! Each node gets a *team* of neighbouring threads, in proportion to its work, and its kernel is cut for that team. A
//! thread whose team has finished steals from the others, which makes up for a wrong estimate.

use sintered_ir::graph::Node;
use sintered_ir::op::{Fused, Map, Op};
use sintered_ir::plan::WaveLimits;

use crate::partition::{BARRIER_WORK, tasks_to_fill_threads};
use crate::simd::Isa;
use crate::{conv, pool};

/// The limits for the threads that exist. `None` if there is only one.
pub(crate) fn wave_limits() -> Option<WaveLimits> {
    /// It takes ever more work to fill a machine, since each further thread also makes every task less efficient. A node
    /// that can fill it had better run alone: each thread then reads the rows that it wrote in the node before.
    const WORK_PER_THREAD_CUBED: f64 = 0.7e6;
    /// About a core's second-level cache.
    const BYTES_PER_THREAD: usize = 1 << 20;
    /// Larger waves would undo what recomputing activations saves.
    const MAX_BYTES: usize = 16 << 20;

    let threads = pool::num_threads();
    let max_work = WORK_PER_THREAD_CUBED * ((threads - 1) as f64).powi(3);
    (threads > 1).then_some(WaveLimits { work, max_work, max_bytes: MAX_BYTES.min(threads * BYTES_PER_THREAD) })
}

/// A node's time on one thread, in multiply-adds. `None` for one that must run on the calling thread: a user's kernel
/// may rely on that, and a collective blocks.
fn work(node: &Node) -> Option<f64> {
    /// Calling a kernel.
    const LAUNCH: f64 = 20e3;

    let elements = node.operands().map(|operand| operand.numel()).max().unwrap_or(0) as f64;
    let bytes = node.operands().map(|operand| operand.spec.distinct_bytes()).sum::<usize>() as f64;
    let of_map = |map: &Map, elements: f64| 1.5 * elements * map.expr.instrs().len() as f64;
    let of_product = || convolution_work(node).unwrap_or(node.flops() / 2.0);
    let arithmetic = match &node.op {
        Op::Custom(_) | Op::Collective(_) => return None,
        Op::Tiled(op) => return Some(op.tiles as f64 * op.body.graph.nodes.iter().map(work).sum::<Option<f64>>()?),
        // Packing reads its input in the wrong order, and may transform it.
        Op::Pack(_) => 24.0 * elements,
        Op::Map(map) => of_map(map, elements),
        Op::IndexedMap(op) => 16.0 * op.domain().numel() as f64 + of_map(&op.map, op.domain().numel() as f64),
        Op::Fused(Fused { epilogue: Some(map), .. }) => of_product() + of_map(map, node.outputs[0].numel() as f64),
        _ if node.flops() > 0.0 => of_product(),
        _ => 16.0 * elements,
    };
    Some(LAUNCH + arithmetic + 2.0 * bytes)
}

/// A convolution may need far less arithmetic than its definition has.
fn convolution_work(node: &Node) -> Option<f64> {
    let (op, factors) = match &node.op {
        Op::Fused(fused) => (&*fused.product, fused.factors),
        op => (op, node.inputs.len()),
    };
    let (conv, direction) = op.as_conv()?;
    Some(conv::work(Isa::chosen().ok()?, conv, direction, &node.input_specs()[..factors], &node.outputs[0].spec))
}

/// How the threads are shared among the nodes of one wave.
pub(super) struct Teams {
    pub of_nodes: Vec<Team>,
    /// The threads of all the teams.
    pub seats: usize,
    /// That of all the nodes, in multiply-adds.
    pub work: f64,
}

pub(super) struct Team {
    pub first_seat: usize,
    /// How many threads the kernel is cut for. A small team's are more than its seats.
    pub threads: usize,
}

impl Teams {
    /// `None` if the nodes should run one after another.
    pub fn new(nodes: &[Node]) -> Option<Self> {
        let works: Vec<f64> = nodes.iter().map(work).collect::<Option<_>>()?;
        let (total, largest) = (works.iter().sum::<f64>(), works.iter().fold(0.0, |a: f64, &b| a.max(b)));
        let seats = tasks_to_fill_threads(total);
        if seats == 1 || total - largest < BARRIER_WORK {
            return None;
        }
        let (mut of_nodes, mut earlier_seats) = (Vec::new(), 0.0f64);
        for share in works.iter().map(|work| work / total * seats as f64) {
            // The estimate for a small node can be far off. Cutting it finely costs little, and lets others steal.
            let threads = share.max((3.0 * share + 1.0).min(seats as f64 / 3.0));
            // Most kernels have a round number of tasks, which a team that is just short of it would run in two turns.
            let eighth = (seats as f64 / 8.0).max(1.0);
            let threads = if eighth > 1.0 { (threads / eighth - 0.2).ceil() * eighth } else { threads };
            let first_seat = (earlier_seats.round() as usize).min(seats - 1);
            of_nodes.push(Team { first_seat, threads: (threads.round() as usize).clamp(1, seats) });
            earlier_seats += share;
        }
        Some(Self { of_nodes, seats, work: total })
    }
}
