//! The backward pass: finds the nodes between the results and what is wanted, and runs their rules, newest first.

use std::sync::Arc;

use foldhash::{HashSet, HashSetExt};
use smallvec::{SmallVec, smallvec};

use super::accumulate::Contributions;
use super::anomaly::{is_watching, watch_backward};
use super::node::{Kind, Node};
use super::{Edge, Gradients};
use crate::context::Modes;
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::ops::add_reusing;
use crate::{DType, Error, Param, Result, Tensor, state, trace};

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

/// A backward pass with options.
///
/// ```
/// # use sintered::prelude::*;
/// let x = Tensor::new(2.0f32).with_grad();
/// let slope = Backward::new(&x.pow(3)).create_graph(true).grad(&[&x]).remove(0);
/// assert_eq!((slope.item(), grad(&slope, &[&x])[0].item()), (12.0, 12.0));
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing is computed until `accumulate` or `grad` is called"]
pub struct Backward {
    roots: SmallVec<[(Tensor, Option<Tensor>); 1]>,
    retain_graph: bool,
    create_graph: bool,
}

impl Backward {
    /// Differentiates `y`, which must have one element.
    pub fn new(y: &Tensor) -> Self {
        Self { roots: smallvec![(y.clone(), None)], retain_graph: false, create_graph: false }
    }

    /// Differentiates the sum of `(y * weights).sum()` over pairs of tensors of equal shape, without computing it.
    pub fn weighted<'a>(pairs: impl IntoIterator<Item = (&'a Tensor, &'a Tensor)>) -> Self {
        let roots = pairs.into_iter().map(|(y, weights)| (y.clone(), Some(weights.clone()))).collect();
        Self { roots, retain_graph: false, create_graph: false }
    }

    /// Keeps what the forward pass saved, so that another backward pass can follow.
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
        let role = |node: &Node| match node.kind {
            Kind::Param { .. } | Kind::Argument | Kind::Rows { .. } => Role::End,
            _ => Role::Link,
        };
        let mut contributions = Contributions::new();
        self.run("backward", 0, role, |node, _, g| contributions.push(node, g)).or_panic();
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
        let edges: Vec<Edge> = inputs.iter().filter_map(Tensor::origin).cloned().collect();
        assert!(self.is_tracked(), "grad: {UNTRACKED} If it is a gradient, take that with `create_graph(true)`.");
        trace::with(|trace| trace.differentiates_arguments |= self.may_continue_beyond_arguments(&edges));
        let create_graph = self.create_graph;
        let found = self.try_grad_at(&edges).or_panic();
        let found = found.into_iter().zip(&inputs).map(|(g, x)| g.unwrap_or_else(|| x.zeros_like()));
        // A constant gradient is tracked too, since its derivative really is zero.
        found.map(|g| if create_graph { g.with_grad() } else { g }).collect()
    }

    /// In a trace: whether the gradients of `inputs` would be larger if the function's arguments were computed from each
    /// other or from parameters. The trace takes those as independent.
    fn may_continue_beyond_arguments(&self, inputs: &[Edge]) -> bool {
        let is_argument = |node: &Node| matches!(node.kind, Kind::Argument);
        let wants_param = inputs.iter().any(|input| matches!(input.node.kind, Kind::Param { .. }));
        let reaches_argument =
            || reachable(self.roots.iter().filter_map(|(y, _)| y.origin()), 0).iter().any(|node| is_argument(node));
        inputs.iter().any(|input| is_argument(&input.node)) || (wants_param && reaches_argument())
    }

    /// The gradient that reaches each edge, or `None` for one that has no influence.
    pub(crate) fn try_grad_at(self, inputs: &[Edge]) -> Result<Vec<Option<Tensor>>> {
        let mut edges: Vec<(&Edge, usize)> = inputs.iter().zip(0..).collect();
        edges.sort_by_key(|(edge, _)| edge.node.order);
        let of = |node: &Node| {
            let order = node.order;
            let first = edges.partition_point(|(edge, _)| edge.node.order < order);
            edges[first..].iter().take_while(move |(edge, _)| edge.node.order == order)
        };

        let mut found = vec![None; inputs.len()];
        let collect = |node: &Node, output, g: &Tensor| {
            of(node).filter(|(edge, _)| edge.output == output).for_each(|&(_, index)| found[index] = Some(g.clone()));
        };
        let oldest = edges.first().map_or(u64::MAX, |(edge, _)| edge.node.order);
        self.run("grad", oldest, |node| if of(node).next().is_some() { Role::Target } else { Role::Link }, collect)?;
        Ok(found)
    }

    /// Hands `collect` the whole gradient of each output of each target node. No node before `oldest` is a target.
    fn run(
        self,
        op: &str,
        oldest: u64,
        role: impl Fn(&Node) -> Role,
        mut collect: impl FnMut(&Node, usize, &Tensor),
    ) -> Result<()> {
        trace::with(|trace| self.roots.iter().try_for_each(|(y, _)| trace.check_tracked(y))).transpose().in_op(op)?;
        let mut pass = Pass::plan(self.roots.iter().filter_map(|(y, _)| y.origin()), oldest, role);
        if let Some(name) = pass.visits.iter().filter(|visit| visit.continues).find_map(|visit| visit.node.freed()) {
            return Err(already_freed(op, name));
        }
        Modes { grad: self.create_graph, ..Modes::current() }.scope(|| {
            for (y, weights) in &self.roots {
                let seed = seed(op, y, weights.as_ref())?;
                y.origin().into_iter().for_each(|edge| pass.contribute(edge, seed.clone()));
            }
            while let Some(Visit { node, is_target, continues, mut cotangents, widened }) = pass.visits.pop() {
                for (output, dtype) in widened {
                    cotangents[output] = cotangents[output].take().map(|sum| sum.cast(dtype));
                }
                if is_target {
                    let totals = match &node.kind {
                        Kind::Compiled(call) => call.total_gradients(op, &cotangents)?,
                        _ => None,
                    };
                    for (output, g) in totals.as_ref().unwrap_or(&cotangents).iter().enumerate() {
                        g.iter().for_each(|g| collect(&node, output, g));
                    }
                }
                if continues && !cotangents.is_empty() {
                    let wanted: SmallVec<[bool; 8]> = node.edges.iter().map(|edge| pass.wants(edge.as_ref())).collect();
                    let run = || node.differentiate(cotangents, &wanted, self.retain_graph || self.create_graph);
                    let gradients = if is_watching() { watch_backward(node.order, run) } else { run() }?;
                    for (edge, g) in node.edges.iter().zip(gradients) {
                        edge.iter().zip(g).for_each(|(edge, g)| pass.contribute(edge, g));
                    }
                }
            }
            Ok(())
        })
    }
}

fn seed(op: &str, y: &Tensor, weights: Option<&Tensor>) -> Result<Tensor> {
    let Some(weights) = weights else {
        let remedy = "reduce it with `sum` or `mean`, or use `Backward::weighted`";
        require!(y.numel() == 1, op, "needs a result with one element, not shape {:?}; {remedy}", y.shape());
        return Tensor::filled(y.spec(), y.device(), 1);
    };
    let fits = (weights.dtype(), weights.shape(), weights.device()) == (y.dtype(), y.shape(), y.device());
    require!(fits, op, "the weights {weights:?} do not fit the result {y:?}");
    Ok(weights.clone())
}

/// What a backward pass wants of a node.
#[derive(PartialEq)]
enum Role {
    /// Nothing, unless it leads to a target.
    Link,
    /// Its gradient.
    Target,
    /// Its gradient, which goes no further.
    End,
}

struct Visit {
    node: Arc<Node>,
    is_target: bool,
    /// Whether some target lies beyond this node, so that its rule has to run.
    continues: bool,
    /// Empty until a gradient arrives.
    cotangents: Gradients,
    /// The 16-bit outputs whose gradients are being summed in `f32`, since a narrow sum would soon stop growing.
    widened: Vec<(usize, DType)>,
}

/// The nodes that are targets or lead to one, oldest first.
struct Pass {
    visits: Vec<Visit>,
}

/// The nodes from `oldest` on that the roots depend on, oldest first.
pub(super) fn reachable<'a>(roots: impl Iterator<Item = &'a Edge>, oldest: u64) -> Vec<&'a Arc<Node>> {
    let mut seen = HashSet::with_capacity(64);
    let mut is_new = |node: &&Arc<Node>| node.order >= oldest && seen.insert(node.order);
    let mut nodes: Vec<&Arc<Node>> = Vec::with_capacity(64);
    nodes.extend(roots.map(|edge| &edge.node).filter(&mut is_new));
    let mut next = 0;
    while let Some(&node) = nodes.get(next) {
        nodes.extend(node.edges.iter().flatten().map(|edge| &edge.node).filter(&mut is_new));
        next += 1;
    }
    nodes.sort_unstable_by_key(|node| node.order);
    nodes
}

/// The error for a backward pass that needs what an earlier one has freed.
pub(super) fn already_freed(op: &str, name: &str) -> Error {
    let remedy = "pass `retain_graph(true)` to the first `Backward`, or run the forward pass again";
    Error::invalid(op, format_args!("an earlier backward pass freed what {name} saved; {remedy}"))
}

impl Pass {
    fn plan<'a>(roots: impl Iterator<Item = &'a Edge>, oldest: u64, role: impl Fn(&Node) -> Role) -> Self {
        let nodes = reachable(roots, oldest);

        let mut pass = Self { visits: Vec::with_capacity(nodes.len()) };
        for node in nodes {
            let role = role(node);
            let is_target = role != Role::Link;
            let continues = role != Role::End && node.edges.iter().any(|edge| pass.wants(edge.as_ref()));
            if is_target || continues {
                pass.visits.push(Visit {
                    node: node.clone(),
                    is_target,
                    continues,
                    cotangents: Gradients::new(),
                    widened: Vec::new(),
                });
            }
        }
        pass
    }

    fn position(&self, edge: &Edge) -> Option<usize> {
        self.visits.binary_search_by_key(&edge.node.order, |visit| visit.node.order).ok()
    }

    fn wants(&self, edge: Option<&Edge>) -> bool {
        edge.is_some_and(|edge| self.position(edge).is_some())
    }

    fn contribute(&mut self, edge: &Edge, g: Tensor) {
        let Some(position) = self.position(edge) else { return };
        let Visit { cotangents, widened, .. } = &mut self.visits[position];
        cotangents.resize(edge.node.outputs(), None);
        let sum = &mut cotangents[edge.output];
        *sum = Some(match sum.take() {
            Some(sum) if state::widened(g.dtype()) != g.dtype() => {
                widened.extend((sum.dtype() == g.dtype()).then_some((edge.output, g.dtype())));
                formula!("add_gradients", |sum, g| sum.cast(DType::F32) + g.cast(DType::F32)).apply(&[&sum, &g])
            }
            Some(sum) => add_reusing(sum, g),
            None => g,
        });
    }
}
