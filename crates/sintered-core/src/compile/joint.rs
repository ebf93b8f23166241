//! The joint graph: a function's forward pass and the backward pass of its results, traced into one graph.
//!
//! It is needed when the caller differentiates the results of a compiled function. The name and the idea are those of
//! PyTorch's AOTAutograd. `backward.rs` splits the graph into a forward and a backward program.

use std::hash::{Hash, Hasher};

use sintered_ir::Spec;
use sintered_ir::graph::Operand;

use crate::autograd::Edge;
use crate::error::InOp;
use crate::trace::{self, TraceInput};
use crate::{Backward, Device, Result, Tensor};

/// Which backward pass a caller needs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct BackwardRequest {
    /// For each result, whether it has a cotangent. The others are left out and not given zeros, since zero times an
    /// infinite derivative would be NaN.
    pub has_cotangent: Vec<bool>,
    pub gradients_of: GradientsOf,
}

/// Whose gradients a backward pass computes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum GradientsOf {
    /// Those of the function's tracked arguments and of its parameters.
    Inputs,
    /// Those of its results, which `grad` needs if one result was computed from another.
    Results,
}

/// For each gradient that was requested, its operand in the graph and the device that it belongs on. `None` if it is
/// zero.
pub(super) type TracedGradients = Vec<Option<(Operand, Device)>>;

pub(super) struct JointGraph {
    /// The distinct results that can be differentiated. They keep alive the autograd graph that was built while
    /// tracing.
    results: Vec<Tensor>,
    pub result_operands: Vec<Operand>,
    /// A placeholder for the cotangent of each result.
    cotangents: Vec<Tensor>,
    /// The edges of the function's tracked arguments and of its parameters.
    inputs: Vec<Edge>,
    /// How many of the graph's nodes, from the first, belong to the forward pass.
    pub forward_nodes: usize,
    /// The gradients of the *full* backward pass, in which every result has a cotangent. It is `None` if some op has no
    /// derivative, which is an error only if the caller goes on to need that derivative.
    pub full: Option<TracedGradients>,
    /// Whether the backward pass cannot be compiled. That is so if it gives a sparse gradient, or if it uses state,
    /// which it would have to read when it runs and not when the function is called.
    pub needs_eager: bool,
}

impl JointGraph {
    /// Adds the full backward pass of `results` to the open trace.
    pub fn trace(results: Vec<Tensor>, inputs: Vec<Edge>, has_sparse_grad: bool) -> Self {
        let state_accesses = || trace::with(|trace| trace.state_accesses).unwrap_or_default();
        let accesses_in_forward = state_accesses();
        let forward_nodes = trace::with(|trace| trace.graph.nodes.len()).unwrap_or_default();
        let cotangent = |(position, y): (usize, &Tensor)| {
            trace::placeholder(TraceInput::Cotangent(position), &Spec::new(y.dtype(), y.spec().packed()), y.device())
        };
        let cotangents = results.iter().enumerate().map(cotangent).collect();
        let result_operands = results.iter().filter_map(|y| trace::with(|trace| trace.operand(y).ok())?).collect();
        let mut joint =
            Self { results, result_operands, cotangents, inputs, forward_nodes, full: None, needs_eager: false };
        joint.full = joint.trace_request(&joint.full_request()).ok();
        joint.needs_eager = has_sparse_grad || state_accesses() > accesses_in_forward;
        joint
    }

    pub fn full_request(&self) -> BackwardRequest {
        BackwardRequest { has_cotangent: vec![true; self.results.len()], gradients_of: GradientsOf::Inputs }
    }

    /// Adds a backward pass to the open trace, which must be the one that the results came from.
    pub fn trace_request(&self, request: &BackwardRequest) -> Result<TracedGradients> {
        let targets: Vec<Edge> = match request.gradients_of {
            GradientsOf::Inputs => self.inputs.clone(),
            GradientsOf::Results => self.results.iter().filter_map(Tensor::grad_edge).cloned().collect(),
        };
        let pairs = self.results.iter().zip(&self.cotangents).zip(&request.has_cotangent);
        let roots = pairs.filter_map(|(pair, &has_cotangent)| has_cotangent.then_some(pair));
        let gradients = Backward::weighted(roots).retain_graph(true).try_grad_at(&targets)?;
        let locate = |g: Tensor| trace::with(|trace| Ok((trace.operand(&g).in_op("compile")?, g.device())));
        gradients.into_iter().map(|g| g.and_then(locate).transpose()).collect()
    }

    /// The operands of the gradients that the full backward pass computes.
    pub fn gradients(&self) -> impl Iterator<Item = &Operand> {
        self.full.iter().flat_map(gradient_operands)
    }
}

pub(super) fn gradient_operands(gradients: &TracedGradients) -> impl Iterator<Item = &Operand> {
    gradients.iter().flatten().map(|(operand, _)| operand)
}

impl Hash for JointGraph {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.forward_nodes, &self.full).hash(state);
    }
}
