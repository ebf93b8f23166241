//! Connects the results of a compiled call to the caller's autograd graph, so that they behave as eager results would.
//!
//! A call adds up to two nodes to that graph. One stands for the results that can still be differentiated. The other
//! stands for the results whose graph was freed by a `backward` inside the function, such as a training step's loss.
//! Differentiating one of those gives the same error as it does eagerly.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;

use super::guards::grad_alias;
use super::joint::JointGraph;
use crate::autograd::{Ancestors, CompiledCall, CompiledNode, Edge, Edges};
use crate::{Tensor, trace};

/// Where the edge of a result points.
#[derive(Clone, Copy, Hash)]
enum ResultEdge {
    /// The function returned this one of its tracked inputs unchanged, so the result has that input's edge.
    Input(usize),
    /// At this output of the node for the differentiable results.
    Differentiable(usize),
    /// At this output of the node for the freed results.
    Freed(usize),
}

/// Something outside the function to which a gradient can flow.
enum TrackedInput {
    Argument(usize),
    Param(Edge),
}

#[derive(Default)]
pub(super) struct ResultEdges {
    /// `None` for a result that requires no gradient. The list is empty if none does.
    results: Vec<Option<ResultEdge>>,
    /// The arguments come before the parameters.
    inputs: Vec<TrackedInput>,
    /// For each output of the node for differentiable results, whether it was computed from another result.
    differentiable: Arc<[bool]>,
    /// The same for the node for freed results.
    freed: Arc<[bool]>,
    /// The node for the freed results of an earlier call. It is reused once those results are gone, which saves a
    /// training step an allocation.
    reusable_freed_node: Mutex<Option<Edge>>,
}

impl ResultEdges {
    /// Classifies the results of the open trace. If any can still be differentiated, it also traces their backward
    /// pass.
    pub fn find(arguments: &[Tensor], results: &[Tensor]) -> (Self, Option<JointGraph>) {
        // A captured tensor that requires a gradient is left out here, and reported as an error by the caller.
        let is_allowed = |y: &&Tensor| trace::with(|trace| trace.check_tracked(y).is_ok()) == Some(true);
        let roots: Vec<Edge> = results.iter().filter(is_allowed).filter_map(Tensor::grad_edge).cloned().collect();
        if roots.is_empty() {
            return (Self::default(), None);
        }
        let ancestors = Ancestors::of(&roots);

        let distinct_arguments = (0..arguments.len()).filter(|&index| grad_alias(arguments, index) == Some(index));
        let is_external = |edge: &&Edge| trace::with(|trace| trace.is_external(edge.id())) == Some(true);
        let params = ancestors.params.iter().filter(is_external).cloned().map(TrackedInput::Param);
        let inputs: Vec<TrackedInput> = distinct_arguments.map(TrackedInput::Argument).chain(params).collect();
        let input_edges: Vec<Edge> = inputs.iter().filter_map(|input| input.edge(arguments)).collect();

        let (mut differentiable, mut freed) = (Vec::new(), Vec::new());
        let classify = |y: &Tensor| {
            let edge = y.grad_edge()?;
            Some(match input_edges.iter().position(|input| input == edge) {
                Some(input) => ResultEdge::Input(input),
                None if ancestors.is_freed(edge) => ResultEdge::Freed(position_or_push(&mut freed, y)),
                None => ResultEdge::Differentiable(position_or_push(&mut differentiable, y)),
            })
        };
        let results = results.iter().map(classify).collect();

        let depend_on_another = |outputs: &[Tensor]| -> Arc<[bool]> {
            outputs.iter().filter_map(Tensor::grad_edge).map(|edge| ancestors.depends_on_another_root(edge)).collect()
        };
        let edges = Self {
            results,
            inputs,
            differentiable: depend_on_another(&differentiable),
            freed: depend_on_another(&freed),
            reusable_freed_node: Mutex::default(),
        };
        if differentiable.is_empty() {
            return (edges, None);
        }
        let has_sparse_grad =
            differentiable.iter().filter_map(Tensor::grad_edge).any(|edge| ancestors.has_sparse_grad(edge));
        (edges, Some(JointGraph::trace(differentiable, input_edges, has_sparse_grad)))
    }

    /// Adds the nodes of one call, and points its results at them. `call` is its backward pass, if it has one.
    pub fn attach(&self, arguments: &[Tensor], results: &mut [Tensor], call: Option<Arc<dyn CompiledCall>>) {
        let differentiable = call
            .map(|call| CompiledNode::new(self.differentiable.clone(), Some(call)).attach(self.input_edges(arguments)));
        let freed = (!self.freed.is_empty()).then(|| self.freed_node(arguments, differentiable.as_ref()));

        for (result, target) in results.iter_mut().zip(&self.results) {
            let edge = target.and_then(|target| match target {
                ResultEdge::Input(input) => self.inputs[input].edge(arguments),
                ResultEdge::Differentiable(output) => differentiable.as_ref().map(|node| node.sibling(output)),
                ResultEdge::Freed(output) => freed.as_ref().map(|node| node.sibling(output)),
            });
            if let Some(edge) = edge {
                result.set_grad_edge(edge);
            }
        }
    }

    fn input_edges(&self, arguments: &[Tensor]) -> Edges {
        self.inputs.iter().map(|input| input.edge(arguments)).collect()
    }

    /// The node for the freed results. They may depend on any tracked input, and on the `differentiable` results.
    fn freed_node(&self, arguments: &[Tensor], differentiable: Option<&Edge>) -> Edge {
        let new_node = || {
            let mut edges = self.input_edges(arguments);
            edges.extend(differentiable.cloned().map(Some));
            CompiledNode::new(self.freed.clone(), None).attach(edges)
        };
        // A node that points only at parameters is the same for every call.
        let has_tracked_argument = matches!(self.inputs.first(), Some(TrackedInput::Argument(_)));
        if differentiable.is_some() || has_tracked_argument {
            return new_node();
        }
        let mut reusable = self.reusable_freed_node.lock();
        let unused = reusable.take().filter(Edge::is_only_handle);
        reusable.insert(unused.unwrap_or_else(new_node)).clone()
    }
}

/// The position in `distinct` of the tensor that has the same edge as `y`. If there is none, `y` is pushed.
fn position_or_push(distinct: &mut Vec<Tensor>, y: &Tensor) -> usize {
    distinct.iter().position(|other| other.grad_edge() == y.grad_edge()).unwrap_or_else(|| {
        distinct.push(y.clone());
        distinct.len() - 1
    })
}

impl TrackedInput {
    fn edge(&self, arguments: &[Tensor]) -> Option<Edge> {
        match self {
            Self::Argument(index) => arguments[*index].grad_edge().cloned(),
            Self::Param(edge) => Some(edge.clone()),
        }
    }
}

impl Hash for ResultEdges {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.results, &self.differentiable, &self.freed).hash(state);
        for input in &self.inputs {
            std::mem::discriminant(input).hash(state);
            match input {
                TrackedInput::Argument(index) => index.hash(state),
                TrackedInput::Param(edge) => edge.id().hash(state),
            }
        }
    }
}
