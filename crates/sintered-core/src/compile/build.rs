//! From a trace to everything that later calls need.

use std::sync::Arc;

use sintered_ir::passes;

use super::Rewrite;
use super::derivative::Derivative;
use super::guards::Guards;
use super::links::Links;
use super::prelude::Stable;
use super::program::Program;
use super::traced::{Effect, StateUse, Traced};
use super::{rechecks, rewrite};
use crate::custom_op::Application;
use crate::error::InOp;
use crate::trace::{self, Origin, Prefix};
use crate::{Device, Generator, Result, Tensor};

/// A plan, with the conditions under which it holds and how it connects to the world.
///
/// The program's outputs are the stored states in order, then the function's results, then what its derivative saves.
pub(super) struct Entry {
    pub guards: Guards,
    /// In the order of their ids.
    pub states: Vec<StateUse>,
    pub state_ids: Arc<[u64]>,
    /// Each generator, or `None` for the caller's, and the blocks that a call takes from it.
    pub streams: Vec<(Option<Generator>, u64)>,
    /// Where each input of the program comes from. `None` for state that an output replaces.
    pub sources: Vec<Option<Source>>,
    pub program: Program,
    /// The device of each result.
    pub results: Vec<Device>,
    pub words: Vec<u64>,
    pub links: Links,
    pub derivative: Option<Arc<Derivative>>,
    /// Whether it takes a gradient for which its tracked arguments count as independent.
    differentiates_arguments: bool,
    /// What a later trace is compared with.
    pub signature: u64,
    pub captures: Vec<Tensor>,
    /// The positions of the captures that each call passes after its arguments, in order.
    pub varying: Vec<usize>,
    pub custom_ops: Vec<Application>,
    /// A trace with this prefix is this plan's. The prefix does not give later captures, so none of those may vary.
    pub prefix: Option<Arc<Prefix>>,
    /// The most calls from one such comparison to the next.
    pub longest_gap: u64,
}

/// An [`Origin`], with state by its position in [`Entry::states`].
#[derive(Clone)]
pub(super) enum Source {
    Argument(usize),
    State(usize),
    Constant(Tensor),
    Key(usize),
}

impl Source {
    /// `None` for what only a backward pass is given.
    pub fn of(origin: &Origin, state_ids: &[u64]) -> Option<Self> {
        match origin {
            Origin::Argument(index) => Some(Self::Argument(*index)),
            Origin::State(id) => state_ids.binary_search(id).ok().map(Self::State),
            Origin::Constant(x) => Some(Self::Constant(x.clone())),
            Origin::Key(stream) => Some(Self::Key(*stream)),
            Origin::Cotangent(_) | Origin::Saved => None,
        }
    }
}

impl Entry {
    /// Whether a gradient that the function takes may have to flow on through the graph behind these arguments, which
    /// only an eager call can follow.
    pub fn would_cut_gradient(&self, arguments: &[Tensor]) -> bool {
        self.differentiates_arguments && arguments.iter().filter_map(Tensor::origin).any(|edge| !edge.is_input())
    }

    /// `varying` lists, in order, the captured values that are to be inputs of the plan and not part of it.
    pub fn build(traced: Traced, varying: Vec<usize>, rewrites: &[Arc<Rewrite>]) -> Result<Self> {
        let captures = traced.trace.captures();
        let Traced { mut trace, guards, states, results, words, links, joint, signature, .. } = traced;
        let (device, custom_ops) = (trace.device, std::mem::take(&mut trace.custom_ops));
        let differentiates_arguments = trace.differentiates_arguments;
        let prefix = trace.prefix.take().filter(|_| varying.is_empty());
        let longest_gap = rechecks::longest_gap(&trace.graph, device);
        let state_ids: Arc<[u64]> = states.iter().map(|state| state.cell.id()).collect();
        let streams = trace.streams.iter().map(|stream| (stream.generator.clone(), stream.blocks)).collect();

        let mut origins = trace.origins.clone();
        pass_as_arguments(&mut origins, &varying);
        let (mut graph, derivative) = match joint {
            Some(joint) => {
                let (forward, derivative) = Derivative::split(trace, joint, &state_ids, rewrites)?;
                (forward, Some(Arc::new(derivative)))
            }
            None => (trace.graph, None),
        };
        trace::inline_constants(&mut graph, &mut origins);
        let mut graph = rewrite::apply_all(rewrites, graph)?;

        let mut sources = Vec::new();
        for input in passes::drop_unused_inputs(&mut graph) {
            sources.push(match Source::of(&origins[input], &state_ids) {
                Some(Source::Constant(x)) => Some(Source::Constant(x.transfer(device).in_op("compile")?)),
                Some(Source::State(state)) if states[state].effect == Effect::Updates => None,
                source => source,
            });
        }
        // In inference, weights are as good as constant. Single numbers are left out: they are what changes between
        // calls.
        let inference = derivative.is_none() && states.iter().all(|state| state.effect == Effect::None);
        let stable = |(source, &input): (&Option<Source>, _)| match source {
            Some(Source::Constant(x)) => Some(Stable::Constant(x.clone())),
            Some(Source::State(state)) if inference && graph[input].rank() > 0 => {
                Some(Stable::State(state_ids[*state]))
            }
            _ => None,
        };
        let stable: Vec<_> = sources.iter().zip(&graph.inputs).map(stable).collect();
        let program = Program::new(graph, &stable, device)?;
        Ok(Self {
            guards,
            states,
            state_ids,
            streams,
            sources,
            program,
            results,
            words,
            links,
            derivative,
            differentiates_arguments,
            signature,
            captures,
            varying,
            custom_ops,
            prefix,
            longest_gap,
        })
    }
}

/// Turns the captures at these positions into further arguments.
fn pass_as_arguments(origins: &mut [Origin], varying: &[usize]) {
    let arguments = origins.iter().filter(|origin| matches!(origin, Origin::Argument(_))).count();
    let captures = origins.iter_mut().filter(|origin| matches!(origin, Origin::Constant(_)));
    for (position, origin) in captures.enumerate() {
        if let Ok(index) = varying.binary_search(&position) {
            *origin = Origin::Argument(arguments + index);
        }
    }
}
