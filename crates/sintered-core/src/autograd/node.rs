//! The nodes of the autograd graph, and how ops add to it.

use std::sync::Arc;

use parking_lot::Mutex;
use sintered_ir::Spec;
use smallvec::SmallVec;

use super::checkpoint::SavedTensor;
use super::{BackwardStep, CompiledNode, Gradients, Saves, rules};
use crate::dispatch::{Call, Outputs};
use crate::state::{SparseGrad, SparseGradCells, StateCell};
use crate::tensor::TensorMeta;
use crate::{Error, Result, Tensor, is_grad_enabled};

/// A reference to one output of a node.
#[derive(Clone)]
pub(crate) struct Edge {
    pub(super) node: Arc<GradNode>,
    pub(super) output: usize,
}

/// One op in the autograd graph, or one of its leaves.
pub(super) struct GradNode {
    /// From [`crate::trace::next_id`]. A node is made after its inputs, so sorting by id gives a topological order.
    pub id: u64,
    pub edges: Edges,
    pub kind: NodeKind,
}

/// For each input of a node, the edge to the node that computed it. `None` for an input that is not tracked.
pub(crate) type Edges = SmallVec<[Option<Edge>; 3]>;

/// The inputs and then the outputs of a node, with `None` for those that its derivative does not read. They are
/// detached, so that a node never holds a reference to itself.
type SavedTensors = SmallVec<[Option<SavedTensor>; 4]>;

/// A derivative given as a closure. It takes the cotangent of each output, the saved tensors, and for each input
/// whether its gradient is wanted. It returns the gradient of each input.
pub(crate) type BackwardFn = Arc<dyn Fn(&[Tensor], &[Tensor], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

/// What a node stands for. Each `Mutex<Option<_>>` holds what the derivative needs, until a backward pass frees it.
pub(super) enum NodeKind {
    /// A tensor from `with_grad`.
    Leaf,
    /// A tracked argument of a compiled function, while that is traced.
    Argument,
    /// A parameter, with the cells of its value and its gradient.
    Param { value: Arc<StateCell>, grad: Arc<StateCell> },
    /// A primitive op, whose derivative is its `Rules::vjp`.
    Primitive { call: Arc<Call>, saved: Mutex<Option<SavedTensors>> },
    /// An op whose derivative is a closure.
    Custom { name: &'static str, outputs: Vec<TensorMeta>, rule: Mutex<Option<(BackwardFn, Box<SavedTensors>)>> },
    /// One call of a compiled function.
    Compiled(CompiledNode),
    /// A lookup of the rows `ids` in a parameter, which is the only input. `backward` stops here and adds the cotangent
    /// to the sparse gradient in `cells`. `grad` goes on to the parameter with a dense gradient.
    SparseLookup { table: Spec, cells: Arc<SparseGradCells>, ids: Tensor },
    /// Views that together cover one axis of the only input, as `split` makes. Their cotangents are concatenated in one
    /// pass. With a node for each view, each cotangent would be padded to the input's shape.
    Split { axis: usize, outputs: Vec<TensorMeta> },
}

impl Edge {
    fn without_inputs(kind: NodeKind) -> Self {
        Self { node: GradNode::new(Edges::new(), kind), output: 0 }
    }

    pub fn leaf() -> Self {
        Self::without_inputs(NodeKind::Leaf)
    }

    pub fn argument() -> Self {
        Self::without_inputs(NodeKind::Argument)
    }

    pub fn param(value: Arc<StateCell>, grad: Arc<StateCell>) -> Self {
        Self::without_inputs(NodeKind::Param { value, grad })
    }

    /// Whether it is the edge of a tensor from `with_grad`, which depends on nothing.
    pub fn is_leaf(&self) -> bool {
        matches!(self.node.kind, NodeKind::Leaf)
    }

    /// Another output of the same node.
    pub fn sibling(&self, output: usize) -> Self {
        Self { node: self.node.clone(), output }
    }

    /// Whether nothing else refers to its node.
    pub fn is_only_handle(&self) -> bool {
        Arc::strong_count(&self.node) == 1
    }

    /// The id of its node, which tells when that was made.
    pub fn id(&self) -> u64 {
        self.node.id
    }
}

impl PartialEq for Edge {
    fn eq(&self, other: &Self) -> bool {
        (self.id(), self.output) == (other.id(), other.output)
    }
}

impl CompiledNode {
    /// Adds the node to the graph, with these `edges` for its inputs, and gives the edge of its first result.
    pub fn attach(self, edges: Edges) -> Edge {
        Edge { node: GradNode::new(edges, NodeKind::Compiled(self)), output: 0 }
    }
}

pub(crate) fn edges(inputs: &[&Tensor]) -> Edges {
    inputs.iter().map(|input| input.grad_edge().cloned()).collect()
}

/// Adds a node for a primitive op, and points `outputs` at it. It saves the tensors that `saves` lists.
pub(crate) fn attach(call: &Arc<Call>, saves: Saves, inputs: &[&Tensor], outputs: Outputs) -> Outputs {
    let mut saved = SavedTensors::new();
    if saves.inputs | saves.outputs != 0 {
        let keep = |mask: u64, index: usize, x: &Tensor| (mask >> index & 1 == 1).then(|| SavedTensor::new(x));
        saved.extend(inputs.iter().enumerate().map(|(index, x)| keep(saves.inputs, index, x)));
        saved.extend(outputs.iter().enumerate().map(|(index, y)| keep(saves.outputs, index, y)));
    }
    let node = GradNode::new(edges(inputs), NodeKind::Primitive { call: call.clone(), saved: Mutex::new(Some(saved)) });
    link(&node, outputs, rules(&call.op).differentiable_outputs())
}

/// Adds a node whose derivative is the closure `rule`, if any of `edges` is tracked. If `inputs` are given, they and
/// the outputs are saved for the rule.
pub(crate) fn attach_rule(
    name: &'static str,
    edges: Edges,
    inputs: Option<&[&Tensor]>,
    outputs: Outputs,
    rule: BackwardFn,
) -> Outputs {
    if !is_grad_enabled() || edges.iter().all(Option::is_none) {
        return outputs;
    }
    let kept = inputs.into_iter().flat_map(|inputs| inputs.iter().copied().chain(&outputs));
    let saved = Box::new(kept.map(|x| Some(SavedTensor::new(x))).collect());
    let specs = outputs.iter().map(TensorMeta::of).collect();
    let kind = NodeKind::Custom { name, outputs: specs, rule: Mutex::new(Some((rule, saved))) };
    link(&GradNode::new(edges, kind), outputs, usize::MAX)
}

/// Adds a node for the views `parts`, which cover `axis` of `whole` in order, if `whole` is tracked.
pub(crate) fn attach_parts(whole: &Tensor, axis: usize, parts: Outputs) -> Outputs {
    if !is_grad_enabled() || !whole.requires_grad() {
        return parts;
    }
    let outputs = parts.iter().map(TensorMeta::of).collect();
    link(&GradNode::new(edges(&[whole]), NodeKind::Split { axis, outputs }), parts, usize::MAX)
}

/// Adds a node for `rows`, which are the rows `ids` of the parameter `table`, if that is tracked.
pub(crate) fn attach_sparse_lookup(table: &Tensor, cells: &Arc<SparseGradCells>, ids: &Tensor, rows: Tensor) -> Tensor {
    if !table.requires_grad() {
        return rows;
    }
    let kind = NodeKind::SparseLookup { table: table.spec().clone(), cells: cells.clone(), ids: ids.clone() };
    link(&GradNode::new(edges(&[table]), kind), smallvec::smallvec![rows], usize::MAX).swap_remove(0)
}

/// A cotangent for every output, with zeros for those that got none.
fn or_zeros(cotangents: Gradients, outputs: &[TensorMeta]) -> Vec<Tensor> {
    let complete = |(g, y): (Option<Tensor>, &TensorMeta)| g.unwrap_or_else(|| Tensor::zero(&y.spec, y.device));
    cotangents.into_iter().zip(outputs).map(complete).collect()
}

/// Points the floats among the first `differentiable` of `outputs` at `node`.
fn link(node: &Arc<GradNode>, mut outputs: Outputs, differentiable: usize) -> Outputs {
    for (output, y) in outputs.iter_mut().enumerate().take(differentiable).filter(|(_, y)| y.dtype().is_float()) {
        y.set_grad_edge(Edge { node: node.clone(), output });
    }
    outputs
}

impl GradNode {
    pub fn new(edges: Edges, kind: NodeKind) -> Arc<Self> {
        Arc::new(Self { id: crate::trace::next_id(), edges, kind })
    }

    pub fn outputs(&self) -> usize {
        match &self.kind {
            NodeKind::Leaf | NodeKind::Argument | NodeKind::Param { .. } | NodeKind::SparseLookup { .. } => 1,
            NodeKind::Primitive { call, .. } => call.outputs.len(),
            NodeKind::Compiled(call) => call.outputs(),
            NodeKind::Custom { outputs, .. } | NodeKind::Split { outputs, .. } => outputs.len(),
        }
    }

    /// The op's name, if an earlier backward pass freed what it saved.
    pub fn freed_op(&self) -> Option<&'static str> {
        match &self.kind {
            NodeKind::Leaf
            | NodeKind::Argument
            | NodeKind::Param { .. }
            | NodeKind::SparseLookup { .. }
            | NodeKind::Split { .. } => None,
            NodeKind::Primitive { call, saved } => saved.lock().is_none().then(|| call.op.name()),
            NodeKind::Compiled(call) => call.is_freed().then_some(CompiledNode::NAME),
            NodeKind::Custom { name, rule, .. } => rule.lock().is_none().then_some(name),
        }
    }

    /// Computes the gradients of the `wanted` inputs from the cotangents. Unless `retain` is set, it frees the saved
    /// tensors.
    pub fn differentiate(self: &Arc<Self>, cotangents: Gradients, wanted: &[bool], retain: bool) -> Result<Gradients> {
        let freed_meanwhile = || Error::invalid("backward", "another thread's backward pass freed this graph");
        match &self.kind {
            NodeKind::Leaf | NodeKind::Argument | NodeKind::Param { .. } => Ok(Gradients::new()),
            NodeKind::Primitive { call, saved } => {
                let mut slot = saved.lock();
                // A node that saved nothing has nothing to free, so any number of backward passes can go through it.
                let keep = retain || slot.as_ref().is_some_and(SavedTensors::is_empty);
                let saved = if keep { slot.clone() } else { slot.take() }.ok_or_else(freed_meanwhile)?;
                drop(slot);
                let saved = self.restore(saved, rules(&call.op).differentiable_outputs())?;
                let (input_specs, output_specs) = (&call.inputs, &call.outputs);
                Ok(rules(&call.op).vjp(BackwardStep { wanted, input_specs, output_specs, cotangents, saved: &saved }))
            }
            NodeKind::Custom { outputs, rule, .. } => {
                let (rule, saved) =
                    if retain { rule.lock().clone() } else { rule.lock().take() }.ok_or_else(freed_meanwhile)?;
                let saved: Vec<Tensor> = self.restore(*saved, usize::MAX)?.into_iter().flatten().collect();
                rule(&or_zeros(cotangents, outputs), &saved, wanted).map(Gradients::from)
            }
            NodeKind::Compiled(call) => call.take(retain).ok_or_else(freed_meanwhile)?.input_gradients(&cotangents),
            NodeKind::SparseLookup { table, ids, .. } => {
                let dense = |values| SparseGrad { ids: ids.clone(), values }.to_dense(table.shape()[0]);
                Ok(cotangents.into_iter().map(|g| g.map(dense)).collect())
            }
            NodeKind::Split { axis, outputs } => {
                Ok(smallvec::smallvec![Some(Tensor::try_cat(&or_zeros(cotangents, outputs), *axis)?)])
            }
        }
    }

    /// Returns the saved tensors. With `create_graph`, they are linked to the graph again, so that the derivative can
    /// be differentiated in turn.
    fn restore(self: &Arc<Self>, saved: SavedTensors, differentiable: usize) -> Result<Gradients> {
        let mut tensors = Gradients::new();
        for saved in saved {
            tensors.push(saved.map(SavedTensor::fetch).transpose()?);
        }
        if is_grad_enabled() {
            let outputs =
                (0..self.outputs().min(differentiable)).map(|output| Some(Edge { node: self.clone(), output }));
            for (x, edge) in tensors.iter_mut().zip(self.edges.iter().cloned().chain(outputs)) {
                if let (Some(x), Some(edge)) = (x, edge)
                    && x.dtype().is_float()
                {
                    x.set_grad_edge(edge);
                }
            }
        }
        Ok(tensors)
    }
}

/// Drops the nodes behind this one in a loop, since recursion would overflow the stack on a long chain.
impl Drop for GradNode {
    fn drop(&mut self) {
        let mut pending: SmallVec<[Edge; 8]> = self.edges.drain(..).flatten().collect();
        while let Some(edge) = pending.pop() {
            if let Some(mut node) = Arc::into_inner(edge.node) {
                pending.extend(node.edges.drain(..).flatten());
            }
        }
    }
}
