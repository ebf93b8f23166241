//! How the results of a compiled call join their caller's autograd graph, so that they stand where eager ones would.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;

use super::guards::tracking;
use super::joint::Joint;
use crate::autograd::{CompiledCall, CompiledNode, Edge, Edges, Survey};
use crate::{Tensor, trace};

/// What the gradient of a result flows to.
#[derive(Clone, Copy, Hash)]
enum Link {
    /// The result is this target itself.
    Target(usize),
    /// It is this output of the call's node.
    Computed(usize),
    /// A backward pass inside the function has freed its graph. It is this output of a node that refuses another.
    Freed(usize),
}

/// What a gradient can flow on to, outside the function.
enum Target {
    Argument(usize),
    Param(Edge),
}

#[derive(Default)]
pub(super) struct Links {
    /// `None` for a result that requires no gradient. It is empty if none does.
    results: Vec<Option<Link>>,
    targets: Vec<Target>,
    /// For each output of the two nodes, whether it was computed from another result.
    computed: Arc<[bool]>,
    freed: Arc<[bool]>,
    /// The node for the freed results of an earlier call. It serves again once those are gone, which saves a training
    /// step an allocation.
    spare: Mutex<Option<Edge>>,
}

impl Links {
    /// Sorts the results of the open trace, and traces the backward pass of those that can still have one.
    pub fn find(arguments: &[Tensor], results: &[Tensor]) -> (Self, Option<Joint>) {
        let is_usable = |y: &&Tensor| trace::with(|trace| trace.check_tracked(y).is_ok()) == Some(true);
        let edges: Vec<Edge> = results.iter().filter(is_usable).filter_map(Tensor::origin).cloned().collect();
        if edges.is_empty() {
            return (Self::default(), None);
        }
        let survey = Survey::of(&edges);

        let distinct_arguments = (0..arguments.len()).filter(|&index| tracking(arguments, index) == Some(index));
        let is_outside = |edge: &&Edge| trace::with(|trace| trace.is_outside(edge.order())) == Some(true);
        let params = survey.params.iter().filter(is_outside).cloned().map(Target::Param);
        let targets: Vec<Target> = distinct_arguments.map(Target::Argument).chain(params).collect();
        let target_edges: Vec<Edge> = targets.iter().filter_map(|target| target.edge(arguments)).collect();

        let (mut computed, mut freed) = (Vec::new(), Vec::new());
        let mut link = |y: &Tensor| {
            let edge = y.origin()?;
            Some(match target_edges.iter().position(|target| target == edge) {
                Some(target) => Link::Target(target),
                None if survey.is_freed(edge) => Link::Freed(place_among(&mut freed, y)),
                None => Link::Computed(place_among(&mut computed, y)),
            })
        };
        let links = results.iter().map(&mut link).collect();

        let build_on_another = |roots: &[Tensor]| -> Arc<[bool]> {
            roots.iter().filter_map(Tensor::origin).map(|edge| survey.builds_on_another(edge)).collect()
        };
        let links = Self {
            results: links,
            targets,
            computed: build_on_another(&computed),
            freed: build_on_another(&freed),
            spare: Mutex::default(),
        };
        let reads_rows = computed.iter().filter_map(Tensor::origin).any(|edge| survey.reads_rows(edge));
        (links, (!computed.is_empty()).then(|| Joint::trace(computed, target_edges, reads_rows)))
    }

    /// Gives the results of one call their places in the graph.
    pub fn attach(&self, arguments: &[Tensor], results: &mut [Tensor], call: Option<Arc<dyn CompiledCall>>) {
        let target_edges = || -> Edges { self.targets.iter().map(|target| target.edge(arguments)).collect() };
        let computed = call.map(|call| CompiledNode::attach(target_edges(), self.computed.clone(), Some(call)));
        let new_freed = || {
            let mut edges = target_edges();
            edges.extend(computed.clone().map(Some));
            CompiledNode::attach(edges, self.freed.clone(), None)
        };
        let same_on_each_call = computed.is_none() && !matches!(self.targets.first(), Some(Target::Argument(_)));
        let freed = (!self.freed.is_empty()).then(|| {
            if !same_on_each_call {
                return new_freed();
            }
            let mut spare = self.spare.lock();
            let unused = spare.take().filter(Edge::is_only_handle);
            spare.insert(unused.unwrap_or_else(new_freed)).clone()
        });

        for (result, link) in results.iter_mut().zip(&self.results) {
            let edge = link.and_then(|link| match link {
                Link::Target(target) => self.targets[target].edge(arguments),
                Link::Computed(output) => computed.as_ref().map(|node| node.sibling(output)),
                Link::Freed(output) => freed.as_ref().map(|node| node.sibling(output)),
            });
            edge.into_iter().for_each(|edge| result.set_origin(edge));
        }
    }
}

/// The position of `y`, or of a tensor with its place in the graph, among `distinct`. It is added if it is new.
fn place_among(distinct: &mut Vec<Tensor>, y: &Tensor) -> usize {
    distinct.iter().position(|other| other.origin() == y.origin()).unwrap_or_else(|| {
        distinct.push(y.clone());
        distinct.len() - 1
    })
}

impl Target {
    fn edge(&self, arguments: &[Tensor]) -> Option<Edge> {
        match self {
            Self::Argument(index) => arguments[*index].origin().cloned(),
            Self::Param(edge) => Some(edge.clone()),
        }
    }
}

impl Hash for Links {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.results, &self.computed, &self.freed).hash(state);
        for target in &self.targets {
            match target {
                Target::Argument(index) => (false, *index as u64).hash(state),
                Target::Param(edge) => (true, edge.order()).hash(state),
            }
        }
    }
}
