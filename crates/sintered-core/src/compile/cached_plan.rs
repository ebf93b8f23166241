//! Builds a plan from a trace, with everything else that later calls need in order to run it.

use std::sync::Arc;

use sintered_ir::passes;

use super::backward::CompiledBackward;
use super::check_schedule::longest_gap;
use super::guards::Guards;
use super::hoisted::InvariantInput;
use super::program::{DeviceProgram, InputKind};
use super::result_edges::ResultEdges;
use super::rewrite::{self, Rewrite};
use super::traced::{PlanInput, StateEffect, StateUse, TracedFunction};
use crate::custom_op::CustomOpCall;
use crate::error::InOp;
use crate::trace::{self, ForwardPrefix, TraceInput};
use crate::{Device, Generator, Result, Tensor};

/// One entry of a function's cache: a program, the guards under which it is valid, and where its inputs and outputs
/// belong.
///
/// The program's outputs are the new values of its cells, then the function's results, and then the values that are
/// saved for the backward pass.
pub(super) struct CachedPlan {
    pub guards: Guards,
    pub program: DeviceProgram,
    /// Where each input of the program comes from. `None` for a cell that is updated in place, and so passed as an
    /// output.
    pub inputs: Vec<Option<PlanInput>>,
    /// The cells that it uses, sorted by id.
    pub states: Vec<StateUse>,
    pub state_ids: Arc<[u64]>,
    /// Each generator that it draws from, or `None` for the caller's, with the number of blocks that a call takes.
    pub random_uses: Vec<(Option<Generator>, u64)>,
    pub custom_ops: Vec<CustomOpCall>,

    // These turn the program's outputs into the function's result.
    pub result_devices: Vec<Device>,
    pub result_structure: Vec<u64>,
    pub result_edges: ResultEdges,
    pub backward: Option<Arc<CompiledBackward>>,
    /// Whether it takes a gradient that is right only if its tracked arguments are leaves of the caller's graph.
    differentiates_arguments: bool,

    // A later trace is compared with these, to check that the plan has not gone stale.
    pub signature: u64,
    pub captures: Vec<Tensor>,
    /// The sorted positions of the captures that have been seen to change. Each call passes them as further arguments.
    pub varying_captures: Vec<usize>,
    /// A trace with this forward prefix is known to match the plan. It is `None` if any capture varies, since a trace
    /// that stops early would not supply the later ones.
    pub prefix: Option<Arc<ForwardPrefix>>,
    /// The most calls from one such check to the next.
    pub longest_gap: u64,
}

impl CachedPlan {
    /// The captured values at the sorted positions `varying_captures` become inputs of the plan. The others become
    /// constants.
    pub fn build(traced: TracedFunction, varying_captures: Vec<usize>, rewrites: &[Arc<Rewrite>]) -> Result<Self> {
        let TracedFunction {
            mut trace,
            guards,
            states,
            result_devices,
            result_structure,
            result_edges,
            joint,
            signature,
            ..
        } = traced;
        let (device, differentiates_arguments) = (trace.device, trace.differentiates_arguments);
        let captures = trace.captures();
        let custom_ops = std::mem::take(&mut trace.custom_ops);
        let prefix = trace.prefix.take().filter(|_| varying_captures.is_empty());
        let (traced_ops, lines) = (trace.graph.nodes.len(), trace.lines.clone());
        let state_ids: Arc<[u64]> = states.iter().map(|state| state.cell.id()).collect();
        let random_uses = trace.random_uses.iter().map(|used| (used.generator.clone(), used.blocks)).collect();

        let mut input_sources = trace.input_sources.clone();
        pass_as_arguments(&mut input_sources, &varying_captures);
        let (mut graph, backward) = match joint {
            Some(joint) => {
                let (forward, backward) = CompiledBackward::partition(trace, joint, &state_ids, rewrites)?;
                (forward, Some(Arc::new(backward)))
            }
            None => (trace.graph, None),
        };
        trace::inline_constants(&mut graph, &mut input_sources);
        let mut graph = rewrite::apply_all(rewrites, graph)?;

        let mut inputs = Vec::new();
        for input in passes::drop_unused_inputs(&mut graph) {
            inputs.push(match PlanInput::of(&input_sources[input], &state_ids) {
                Some(PlanInput::Constant(x)) => Some(PlanInput::Constant(x.transfer(device).in_op("compile")?)),
                Some(PlanInput::State(state)) if states[state].effect == StateEffect::UpdatesInPlace => None,
                input => input,
            });
        }

        // In inference, weights rarely change, so what depends only on them can be hoisted. That does not hold for
        // state of rank 0, such as a `Hyper`, which may well change on every call.
        let is_inference = backward.is_none() && states.iter().all(|state| state.effect == StateEffect::OnlyReads);
        let kind = |(input, &value): (&Option<PlanInput>, _)| match input {
            Some(PlanInput::Argument(_)) => InputKind::Argument,
            Some(PlanInput::Constant(x)) => InputKind::Invariant(InvariantInput::Constant(x.clone())),
            Some(PlanInput::State(state)) if is_inference && graph[value].rank() > 0 => {
                InputKind::Invariant(InvariantInput::State(state_ids[*state]))
            }
            _ => InputKind::Other,
        };
        let kinds: Vec<_> = inputs.iter().zip(&graph.inputs).map(kind).collect();
        let program = DeviceProgram::new(graph, &kinds, &lines, device)?;
        Ok(Self {
            guards,
            longest_gap: longest_gap(traced_ops, &program.main.plan.graph, device),
            program,
            inputs,
            states,
            state_ids,
            random_uses,
            custom_ops,
            result_devices,
            result_structure,
            result_edges,
            backward,
            differentiates_arguments,
            signature,
            captures,
            varying_captures,
            prefix,
        })
    }

    /// The memory that keeping this plan costs, roughly, beside keeping an `earlier` one of the same function.
    ///
    /// A constant that both hold is free. With no earlier plan that cannot be told, and all constants are taken as such.
    pub fn bytes_beside(&self, earlier: Option<&Self>) -> usize {
        let programs = self.program.main.bytes() + self.backward.as_ref().map_or(0, |backward| backward.bytes());
        let mut seen: foldhash::HashSet<usize> =
            earlier.unwrap_or(self).held_memory().map(|(address, _)| address).collect();
        let constants = self.held_memory().filter(|&(address, _)| seen.insert(address)).map(|(_, bytes)| bytes);
        size_of::<Self>() + programs + constants.sum::<usize>()
    }

    /// The address and the bytes of each captured tensor and each hoisted result.
    fn held_memory(&self) -> impl Iterator<Item = (usize, usize)> {
        let tensors = self.captures.iter().filter_map(|x| Some(x.memory().ok().filter(|_| x.rank() > 0)?.0));
        let tensors = tensors.map(|memory| (std::ptr::from_ref(memory).addr(), memory.size()));
        tensors.chain(self.program.hoisted.held_memory())
    }

    /// Whether a gradient that the function takes may have to flow on through the graph that computed these arguments.
    /// Only an eager call can follow it there.
    pub fn would_cut_gradient(&self, arguments: &[Tensor]) -> bool {
        self.differentiates_arguments && arguments.iter().filter_map(Tensor::grad_edge).any(|edge| !edge.is_leaf())
    }
}

/// Turns the captures at the sorted positions `varying` into arguments, which follow the function's own.
fn pass_as_arguments(input_sources: &mut [TraceInput], varying: &[usize]) {
    let arguments = input_sources.iter().filter(|source| matches!(source, TraceInput::Argument(_))).count();
    let captures = input_sources.iter_mut().filter(|source| matches!(source, TraceInput::Constant(_)));
    for (position, source) in captures.enumerate() {
        if let Ok(index) = varying.binary_search(&position) {
            *source = TraceInput::Argument(arguments + index);
        }
    }
}
