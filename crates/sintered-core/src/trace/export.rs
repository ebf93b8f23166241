//! Tracing a function for its graph alone, as an exporter needs.

use sintered_ir::Spec;
use sintered_ir::graph::Graph;

use super::{TraceInput, placeholder, record, with};
use crate::error::InOp;
use crate::{Device, Result, Tensor};

/// The ops of a function as they were called: nothing is fused, and no constant is folded into an expression.
#[derive(Debug)]
pub struct ExportedGraph {
    /// Its outputs are the function's results.
    pub graph: Graph,
    /// What each input of the graph stands for.
    pub inputs: Vec<ExportedInput>,
    /// Where the ops would run.
    pub device: Device,
    /// Whether the function writes a parameter or a buffer that outlives the call.
    pub changes_state: bool,
}

/// What an input of an [`ExportedGraph`] stands for.
#[derive(Debug)]
pub enum ExportedInput {
    /// The function's argument with this index.
    Argument(usize),
    /// A parameter, a buffer or a `Hyper`.
    State {
        /// As `Param::id` gives it.
        id: u64,
        /// What it holds now.
        value: Tensor,
    },
    /// A tensor that the function captured or made.
    Constant(Tensor),
    /// The key of a random op.
    RandomKey,
}

/// Traces `f` on placeholders with these specs and devices. Errors name `op`.
pub fn export_graph(
    op: &str,
    arguments: &[Spec],
    devices: &[Device],
    f: &mut dyn FnMut(Vec<Tensor>) -> Result<Vec<Tensor>>,
) -> Result<ExportedGraph> {
    let argument = |(index, spec)| placeholder(TraceInput::Argument(index), spec, devices[index]);
    let (mut trace, results) = record(|| {
        with(|trace| trace.verbatim = true);
        f(arguments.iter().enumerate().map(argument).collect())
    });
    trace.finish(&results?).in_op(op)?;

    let changes_state = trace.cells.iter().any(|(&id, cell)| cell.written && trace.is_external(id));
    let describe = |origin: &TraceInput| match origin {
        TraceInput::Argument(index) => ExportedInput::Argument(*index),
        TraceInput::State(id) => ExportedInput::State { id: *id, value: trace.cells[id].cell.value() },
        TraceInput::Constant(tensor) => ExportedInput::Constant(tensor.clone()),
        _ => ExportedInput::RandomKey,
    };
    let inputs = trace.input_sources.iter().map(describe).collect();
    Ok(ExportedGraph { graph: trace.graph, inputs, device: trace.device, changes_state })
}
