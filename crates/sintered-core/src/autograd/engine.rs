//! The backward pass.
//!
//! It starts at the *roots*, which are the tensors being differentiated, and ends at the *targets*, whose gradients are
//! wanted. It first lists the nodes that lie between the two. It then visits those in reverse topological order, so
//! that all of a node's cotangents have been summed before its derivative runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashSet, HashSetExt};
use sintered_ir::op::Op;
use smallvec::{SmallVec, smallvec};

use super::accumulate::Contributions;
use super::already_freed;
use super::anomaly::{is_watching, watch_backward};
use super::node::{GradNode, NodeKind};
use super::slices::{SliceGradient, SliceGradients};
use super::{Edge, Gradients};
use crate::context::Modes;
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::ops::add_reusing;
use crate::{DType, Param, Result, Tensor, sorting, state, trace};

const UNTRACKED: &str = "the result depends on nothing that requires a gradient; is it computed under `no_grad`, from a \
                         detached tensor, or from frozen parameters only?";

mod sealed {
    pub trait Differentiable {
        fn tracked(&self) -> crate::Tensor;
    }
}

/// What a gradient can be taken with respect to: a [`Tensor`] that requires one, or a [`Param`].
pub trait Differentiable: sealed::Differentiable {}

impl Differentiable for Tensor {}
impl sealed::Differentiable for Tensor {
    fn tracked(&self) -> Tensor {
        self.clone()
    }
}

impl Differentiable for Param {}
impl sealed::Differentiable for Param {
    fn tracked(&self) -> Tensor {
        crate::enable_grad(|| self.tensor())
    }
}

impl<T: Differentiable> Differentiable for &T {}
impl<T: Differentiable> sealed::Differentiable for &T {
    fn tracked(&self) -> Tensor {
        (**self).tracked()
    }
}

/// The gradient of the one-element tensor `y` with respect to each of `inputs`. No parameter's gradient changes.
///
/// An input that `y` does not depend on gets zeros. [`Backward`] has the options.
///
/// # Panics
/// If `y` or an input requires no gradient. A gradient itself requires one only if it was taken with
/// [`create_graph`](Backward::create_graph).
///
/// ```
/// # use sintered::prelude::*;
/// let x = Tensor::new([1.0f32, 2.0]).with_grad();
/// assert_eq!(grad(&x.square().sum(), &[&x])[0].to_vec::<f32>(), [2.0, 4.0]);
/// ```
#[track_caller]
pub fn grad(y: &Tensor, inputs: &[impl Differentiable]) -> Vec<Tensor> {
    Backward::new(y).grad(inputs)
}

/// A backward pass with options, as PyTorch's `backward` and `autograd.grad` have.
///
/// ```
/// # use sintered::prelude::*;
/// let x = Tensor::new(2.0f32).with_grad();
/// let dy_dx = Backward::new(&x.pow(3)).create_graph(true).grad(&[&x]).remove(0);
/// assert_eq!((dy_dx.item(), grad(&dy_dx, &[&x])[0].item()), (12.0, 12.0));
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing is computed until `accumulate` or `grad` is called"]
pub struct Backward {
    /// Each tensor to differentiate, with its initial cotangent. `None` stands for 1.
    roots: SmallVec<[(Tensor, Option<Tensor>); 1]>,
    retain_graph: bool,
    create_graph: bool,
}

impl Backward {
    /// Differentiates `y`, which must have one element.
    pub fn new(y: &Tensor) -> Self {
        Self { roots: smallvec![(y.clone(), None)], retain_graph: false, create_graph: false }
    }

    /// Computes a vector-Jacobian product: it differentiates the sum of `(y * weights).sum()` over the pairs
    /// `(y, weights)`. The weights are PyTorch's `grad_outputs`, and must have the shape of their `y`.
    pub fn weighted<'a>(pairs: impl IntoIterator<Item = (&'a Tensor, &'a Tensor)>) -> Self {
        let roots = pairs.into_iter().map(|(y, weights)| (y.clone(), Some(weights.clone()))).collect();
        Self { roots, retain_graph: false, create_graph: false }
    }

    /// Keeps the tensors that the forward pass saved, so that another backward pass can follow.
    pub fn retain_graph(self, retain_graph: bool) -> Self {
        Self { retain_graph, ..self }
    }

    /// Tracks the results of [`grad`](Self::grad), so that they can be differentiated. It retains the graph too.
    /// A parameter's own gradient is never tracked, so [`accumulate`](Self::accumulate) refuses this.
    pub fn create_graph(self, create_graph: bool) -> Self {
        Self { create_graph, ..self }
    }

    /// Adds to the gradient of each parameter that the result depends on.
    #[track_caller]
    pub fn accumulate(self) {
        assert!(self.is_tracked(), "backward: {UNTRACKED}");
        assert!(
            !self.create_graph,
            "backward: a parameter's gradient cannot be differentiated; with `create_graph`, call `grad` on the \
             parameters, or else choose `retain_graph`"
        );
        let role = |node: &GradNode| match node.kind {
            NodeKind::Param { .. } | NodeKind::Argument | NodeKind::SparseLookup { .. } => NodeRole::FinalTarget,
            _ => NodeRole::Intermediate,
        };
        let mut contributions = Contributions::new();
        self.run("backward", 0, &role, &mut |node, _, g| contributions.push(node, g)).or_panic();
        contributions.add_to_parameters().or_panic();
    }

    fn is_tracked(&self) -> bool {
        self.roots.iter().any(|(y, _)| y.requires_grad())
    }

    /// The gradient with respect to each of `inputs`, or zeros for one that has no influence.
    #[track_caller]
    pub fn grad(self, inputs: &[impl Differentiable]) -> Vec<Tensor> {
        let inputs: Vec<Tensor> = inputs.iter().map(|input| input.tracked()).collect();
        assert!(!inputs.is_empty(), "grad: needs at least one input");
        let untracked = inputs.iter().position(|input| !input.requires_grad());
        assert!(
            untracked.is_none(),
            "grad: input {} requires no gradient; compute from `x.with_grad()`",
            untracked.unwrap_or(0)
        );
        let edges: Vec<Edge> = inputs.iter().filter_map(Tensor::grad_edge).cloned().collect();
        assert!(self.is_tracked(), "grad: {UNTRACKED} If it is a gradient, take that with `create_graph(true)`.");
        trace::with(|trace| trace.differentiates_arguments |= self.may_continue_beyond_arguments(&edges));
        let create_graph = self.create_graph;
        let found = self.try_grad_at(&edges).or_panic();
        let found = found.into_iter().zip(&inputs).map(|(g, x)| g.unwrap_or_else(|| x.zeros_like()));
        // Even a constant gradient is tracked, so that differentiating it gives zeros and not an error.
        found.map(|g| if create_graph { g.with_grad() } else { g }).collect()
    }

    /// Whether the gradients of `inputs` could also flow through the caller's graph, behind the arguments of the
    /// function that is being traced. That happens if an argument was computed from another argument or from a
    /// parameter. A trace cannot see that graph, and treats its arguments as leaves.
    fn may_continue_beyond_arguments(&self, inputs: &[Edge]) -> bool {
        let is_argument = |node: &GradNode| matches!(node.kind, NodeKind::Argument);
        let wants_param = inputs.iter().any(|input| matches!(input.node.kind, NodeKind::Param { .. }));
        let reaches_argument = || self.reachable_nodes(0).iter().any(|node| is_argument(node));
        inputs.iter().any(|input| is_argument(&input.node)) || (wants_param && reaches_argument())
    }

    fn reachable_nodes(&self, oldest: u64) -> Vec<&Arc<GradNode>> {
        reachable(&mut self.roots.iter().filter_map(|(y, _)| y.grad_edge()), oldest)
    }

    /// The gradient that reaches each of `inputs`, or `None` for one on which the roots do not depend.
    pub(crate) fn try_grad_at(self, inputs: &[Edge]) -> Result<Vec<Option<Tensor>>> {
        // The id of each input's node, with the input's index. They are sorted for binary search.
        let mut by_node: Vec<(u64, usize)> = inputs.iter().map(Edge::id).zip(0..).collect();
        sorting::sort_keyed(&mut by_node);
        let inputs_at = |node: &GradNode| {
            let from_node_on = &by_node[by_node.partition_point(|&(id, _)| id < node.id)..];
            &from_node_on[..from_node_on.partition_point(|&(id, _)| id == node.id)]
        };
        let role = |node: &GradNode| if inputs_at(node).is_empty() { NodeRole::Intermediate } else { NodeRole::Target };

        let mut found = vec![None; inputs.len()];
        let mut collect = |node: &GradNode, output, g: &Tensor| {
            for &(_, index) in inputs_at(node) {
                if inputs[index].output == output {
                    found[index] = Some(g.clone());
                }
            }
        };
        let oldest = by_node.first().map_or(u64::MAX, |&(id, _)| id);
        self.run("grad", oldest, &role, &mut collect)?;
        Ok(found)
    }

    /// Runs the backward pass, and calls `collect` with the total gradient of each output of each target. Nodes with an
    /// id below `oldest` are not searched, so none of them may be a target.
    fn run(
        self,
        op: &str,
        oldest: u64,
        role: &dyn Fn(&GradNode) -> NodeRole,
        collect: &mut dyn FnMut(&GradNode, usize, &Tensor),
    ) -> Result<()> {
        trace::with(|trace| self.roots.iter().try_for_each(|(y, _)| trace.check_tracked(y))).transpose().in_op(op)?;
        let mut traversal = Traversal::new(self.reachable_nodes(oldest), role);
        if let Some(name) =
            traversal.pending.iter().filter(|next| next.propagates).find_map(|next| next.node.freed_op())
        {
            return Err(already_freed(op, name));
        }
        // Derivatives are tensor ops, so with `create_graph` they are recorded like any others.
        Modes { grad: self.create_graph, ..Modes::current() }.scope(|| {
            for (y, weights) in &self.roots {
                let seed = seed(op, y, weights.as_ref())?;
                y.grad_edge().into_iter().for_each(|edge| traversal.add_cotangent(edge, seed.clone()));
            }
            while let Some(mut next) = traversal.pending.pop() {
                next.join_slices()?;
                let PendingNode { node, is_target, propagates, mut cotangents, widened, .. } = next;
                for (output, dtype) in widened {
                    cotangents[output] = cotangents[output].take().map(|sum| sum.cast(dtype));
                }
                if is_target {
                    let totals = match &node.kind {
                        NodeKind::Compiled(call) => call.total_gradients(op, &cotangents)?,
                        _ => None,
                    };
                    for (output, g) in totals.as_ref().unwrap_or(&cotangents).iter().enumerate() {
                        g.iter().for_each(|g| collect(&node, output, g));
                    }
                }
                if propagates && !cotangents.is_empty() && !traversal.defer_slice(&node, &cotangents)? {
                    let wanted: SmallVec<[bool; 8]> =
                        node.edges.iter().map(|edge| traversal.needs(edge.as_ref())).collect();
                    let run = || node.differentiate(cotangents, &wanted, self.retain_graph || self.create_graph);
                    let gradients = if is_watching() { watch_backward(node.id, run) } else { run() }?;
                    for (edge, g) in node.edges.iter().zip(gradients) {
                        edge.iter().zip(g).for_each(|(edge, g)| traversal.add_cotangent(edge, g));
                    }
                    crate::profile::note_derivative_of(node.id);
                }
            }
            Ok(())
        })
    }
}

/// The cotangent with which the backward pass starts at the root `y`.
fn seed(op: &str, y: &Tensor, weights: Option<&Tensor>) -> Result<Tensor> {
    let Some(weights) = weights else {
        let remedy = "reduce it with `sum` or `mean`, or use `Backward::weighted`";
        require!(y.numel() == 1, op, "needs a result with one element, not shape {:?}; {remedy}", y.shape());
        return Tensor::filled(y.spec(), y.device(), 1);
    };
    require!(weights.is_like(y), op, "the weights {weights:?} do not fit the result {y:?}");
    Ok(weights.clone())
}

/// What a backward pass wants of a node.
#[derive(PartialEq)]
enum NodeRole {
    /// Nothing. It is visited only if it lies on a path to a target.
    Intermediate,
    /// Its gradient, which also flows on to any targets behind it.
    Target,
    /// Its gradient, which flows no further.
    FinalTarget,
}

/// A node that the backward pass has yet to visit.
struct PendingNode {
    node: Arc<GradNode>,
    is_target: bool,
    /// Whether some target lies behind this node, so that its derivative has to run.
    propagates: bool,
    /// The sum so far for each output. It is empty until the first gradient arrives.
    cotangents: Gradients,
    /// The 16-bit outputs whose cotangents are being summed in `f32`, each with the dtype to convert back to.
    widened: Vec<(usize, DType)>,
    /// For each output that was sliced, the cotangents of the slices that are not yet in its sum.
    slices: BTreeMap<usize, SliceGradients>,
}

/// The nodes that are targets or lie on a path to one, in topological order. They are visited from the end.
struct Traversal {
    pending: Vec<PendingNode>,
}

/// The nodes that the roots depend on, in topological order. Nodes with an id below `oldest` are left out.
pub(super) fn reachable<'a>(roots: &mut dyn Iterator<Item = &'a Edge>, oldest: u64) -> Vec<&'a Arc<GradNode>> {
    let mut seen = HashSet::with_capacity(64);
    let mut nodes: Vec<&Arc<GradNode>> = Vec::with_capacity(64);
    let mut visit = |nodes: &mut Vec<&'a Arc<GradNode>>, Edge { node, .. }: &'a Edge| {
        if node.id >= oldest && seen.insert(node.id) {
            nodes.push(node);
        }
    };
    for root in roots {
        visit(&mut nodes, root);
    }
    let mut next = 0;
    while let Some(&node) = nodes.get(next) {
        for edge in node.edges.iter().flatten() {
            visit(&mut nodes, edge);
        }
        next += 1;
    }
    nodes.sort_unstable_by_key(|node| node.id);
    nodes
}

impl Traversal {
    fn new(nodes: Vec<&Arc<GradNode>>, role: &dyn Fn(&GradNode) -> NodeRole) -> Self {
        let mut traversal = Self { pending: Vec::with_capacity(nodes.len()) };
        for node in nodes {
            let role = role(node);
            let is_target = role != NodeRole::Intermediate;
            let propagates =
                role != NodeRole::FinalTarget && node.edges.iter().any(|edge| traversal.needs(edge.as_ref()));
            if is_target || propagates {
                traversal.pending.push(PendingNode {
                    node: node.clone(),
                    is_target,
                    propagates,
                    cotangents: Gradients::new(),
                    widened: Vec::new(),
                    slices: BTreeMap::new(),
                });
            }
        }
        traversal
    }

    fn position(&self, edge: &Edge) -> Option<usize> {
        self.pending.binary_search_by_key(&edge.node.id, |pending| pending.node.id).ok()
    }

    /// Whether a gradient along `edge` can reach a target.
    fn needs(&self, edge: Option<&Edge>) -> bool {
        edge.is_some_and(|edge| self.position(edge).is_some())
    }

    fn add_cotangent(&mut self, edge: &Edge, g: Tensor) {
        if let Some(position) = self.position(edge) {
            self.pending[position].add_cotangent(edge.output, g);
        }
    }

    /// If `node` is a slice, hands its cotangent to the sliced node as it is, and returns `true`.
    fn defer_slice(&mut self, node: &GradNode, cotangents: &Gradients) -> Result<bool> {
        let NodeKind::Primitive { call, .. } = &node.kind else { return Ok(false) };
        let (Op::View(view), [Some(edge)], [Some(g)]) = (&call.op, &node.edges[..], &cotangents[..]) else {
            return Ok(false);
        };
        // An export needs the same ops at every size, and the anomaly watch needs each node's own gradient.
        let slice = SliceGradient::of(view, g).filter(|_| !trace::is_verbatim() && !is_watching());
        let (Some(slice), Some(position)) = (slice, self.position(edge)) else { return Ok(false) };
        let whole = &mut self.pending[position];
        let slices = whole.slices.entry(edge.output).or_insert_with(|| SliceGradients::new(&call.inputs[0]));
        slices.push(slice);
        if slices.is_full() {
            whole.join_slices()?;
        }
        Ok(true)
    }
}

impl PendingNode {
    fn join_slices(&mut self) -> Result<()> {
        while let Some((output, slices)) = self.slices.pop_first() {
            slices.join()?.into_iter().for_each(|g| self.add_cotangent(output, g));
        }
        Ok(())
    }

    fn add_cotangent(&mut self, output: usize, g: Tensor) {
        let Self { node, cotangents, widened, .. } = self;
        cotangents.resize(node.outputs(), None);
        let sum = &mut cotangents[output];
        *sum = Some(match sum.take() {
            // A 16-bit sum would round small terms away, so from the second term on it is kept in `f32`.
            Some(sum) if state::widened(g.dtype()) != g.dtype() => {
                if sum.dtype() == g.dtype() {
                    widened.push((output, g.dtype()));
                }
                formula!("add_gradients", |sum, g| sum.cast(DType::F32) + g.cast(DType::F32)).apply(&[&sum, &g])
            }
            Some(sum) => add_reusing(sum, g),
            None => g,
        });
    }
}
