//! The backward passes of a function's results, traced after the function into the same graph.

use std::hash::{Hash, Hasher};

use sintered_ir::Spec;
use sintered_ir::graph::Operand;

use crate::autograd::Edge;
use crate::error::InOp;
use crate::trace::{self, Origin};
use crate::{Backward, Device, Result, Tensor};

/// Which backward pass a caller needs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Request {
    /// For each result, whether it has a gradient. The others take no part: a zero in their place would still be
    /// multiplied by their slopes, which may be infinite.
    pub seeded: Vec<bool>,
    pub wanted: Wanted,
}

/// Whose gradients a backward pass gives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Wanted {
    /// The function's arguments and parameters.
    Targets,
    /// Its results.
    Results,
}

/// Where a backward pass leaves each gradient that it gives, and the device that this belongs on.
pub(super) type TracedGradients = Vec<Option<(Operand, Device)>>;

pub(super) struct Joint {
    /// The distinct results that can be differentiated, with the autograd graph that their trace has built.
    results: Vec<Tensor>,
    /// How the graph refers to each.
    pub result_operands: Vec<Operand>,
    /// A placeholder for the gradient of each.
    cotangents: Vec<Tensor>,
    targets: Vec<Edge>,
    /// How many of the graph's nodes, from the first, are the function's own.
    pub forward_nodes: usize,
    /// The backward pass of all the results. An op without a derivative is an error only if a caller goes on to need it.
    pub full: Option<TracedGradients>,
    /// Whether the backward pass gives gradients as rows, or uses state, which it must find as that is by then.
    pub needs_eager: bool,
}

impl Joint {
    /// Traces the backward pass of all of `results` in the open trace.
    pub fn trace(results: Vec<Tensor>, targets: Vec<Edge>, reads_rows: bool) -> Self {
        let progress = || trace::with(|trace| (trace.graph.nodes.len(), trace.state_accesses)).unwrap_or_default();
        let (forward_nodes, accesses_before) = progress();
        let cotangent = |(position, y): (usize, &Tensor)| {
            trace::placeholder(Origin::Cotangent(position), &Spec::new(y.dtype(), y.spec().packed()), y.device())
        };
        let cotangents = results.iter().enumerate().map(cotangent).collect();
        let result_operands = results.iter().filter_map(|y| trace::with(|trace| trace.operand(y).ok())?).collect();
        let joint =
            Self { results, result_operands, cotangents, targets, forward_nodes, full: None, needs_eager: false };
        let full = joint.trace_request(&joint.full_request()).ok();
        let (_, accesses) = progress();
        Self { full, needs_eager: reads_rows || accesses > accesses_before, ..joint }
    }

    pub fn full_request(&self) -> Request {
        Request { seeded: vec![true; self.results.len()], wanted: Wanted::Targets }
    }

    /// Adds a backward pass to the open trace, which must be the one that the results are from.
    pub fn trace_request(&self, request: &Request) -> Result<TracedGradients> {
        let edges: Vec<Edge> = match request.wanted {
            Wanted::Targets => self.targets.clone(),
            Wanted::Results => self.results.iter().filter_map(Tensor::origin).cloned().collect(),
        };
        let pairs = self.results.iter().zip(&self.cotangents).zip(&request.seeded);
        let seeded = pairs.filter_map(|(pair, &seeded)| seeded.then_some(pair));
        let gradients = Backward::weighted(seeded).retain_graph(true).try_grad_at(&edges)?;
        let locate = |g: Tensor| trace::with(|trace| Ok((trace.operand(&g).in_op("compile")?, g.device())));
        gradients.into_iter().map(|g| g.and_then(locate).transpose()).collect()
    }

    /// What the full backward pass gives.
    pub fn gradients(&self) -> impl Iterator<Item = &Operand> {
        self.full.iter().flatten().flatten().map(|(operand, _)| operand)
    }
}

impl Hash for Joint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.forward_nodes, &self.full).hash(state);
    }
}
