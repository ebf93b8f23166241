//! The nodes of the autograd graph, and how ops add to it.

use std::sync::Arc;

use parking_lot::Mutex;
use sintered_ir::Spec;
use smallvec::SmallVec;

use super::checkpoint::Kept;
use super::{BackwardStep, CompiledNode, Gradients, Saves, rules};
use crate::dispatch::{Call, Outputs};
use crate::state::{Cell, RowGrad, Rows};
use crate::{Device, Error, Result, Tensor, is_grad_enabled};

/// One output of a node.
#[derive(Clone)]
pub(crate) struct Edge {
    pub(super) node: Arc<Node>,
    pub(super) output: usize,
}

pub(super) struct Node {
    /// Greater than that of every node that this one depends on.
    pub order: u64,
    /// Where each input came from, if it is tracked.
    pub edges: Edges,
    pub kind: Kind,
}

pub(crate) type Edges = SmallVec<[Option<Edge>; 3]>;

/// The inputs and then the outputs, where they are kept. They are detached, so that only `edges` links nodes.
type Saved = SmallVec<[Option<Kept>; 4]>;

/// From the gradients of all outputs, the saved tensors and which inputs are wanted, to the gradients of the inputs.
pub(crate) type Rule = Arc<dyn Fn(&[Tensor], &[Tensor], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

/// What a backward pass frees becomes `None`.
pub(super) enum Kind {
    /// A tensor from `with_grad`.
    Input,
    /// An argument of a compiled function that is being traced.
    Argument,
    /// A parameter, with the cells of its value and its gradient.
    Param {
        value: Arc<Cell>,
        grad: Arc<Cell>,
    },
    Primitive {
        call: Arc<Call>,
        saved: Mutex<Option<Saved>>,
    },
    Closure {
        name: &'static str,
        outputs: Vec<(Spec, Device)>,
        rule: Mutex<Option<(Rule, Box<Saved>)>>,
    },
    /// One call of a compiled function.
    Compiled(CompiledNode),
    /// Rows of a parameter, the one input. Accumulating stops here, and adds to `held`.
    Rows {
        table: Spec,
        held: Arc<RowGrad>,
        ids: Tensor,
    },
    /// Views that together cover an axis of the one input. Their gradients are joined in one pass, where a node for
    /// each would pad its own to the whole shape.
    Parts {
        axis: usize,
        outputs: Vec<(Spec, Device)>,
    },
}

impl Edge {
    fn leaf(kind: Kind) -> Self {
        Self { node: Node::new(Edges::new(), kind), output: 0 }
    }

    pub fn input() -> Self {
        Self::leaf(Kind::Input)
    }

    pub fn argument() -> Self {
        Self::leaf(Kind::Argument)
    }

    pub fn param(value: Arc<Cell>, grad: Arc<Cell>) -> Self {
        Self::leaf(Kind::Param { value, grad })
    }

    /// Whether it is that of a tensor from `with_grad`, which depends on nothing.
    pub fn is_input(&self) -> bool {
        matches!(self.node.kind, Kind::Input)
    }

    /// When its node was made, among the ids of [`crate::trace::next_id`].
    pub fn order(&self) -> u64 {
        self.node.order
    }
}

impl PartialEq for Edge {
    fn eq(&self, other: &Self) -> bool {
        (self.order(), self.output) == (other.order(), other.output)
    }
}

pub(crate) fn edges(inputs: &[&Tensor]) -> Edges {
    inputs.iter().map(|input| input.origin().cloned()).collect()
}

/// Records `outputs` as the results of `call`, keeping what its derivative reads.
pub(crate) fn attach(call: &Arc<Call>, saves: Saves, inputs: &[&Tensor], outputs: Outputs) -> Outputs {
    let mut saved = Saved::new();
    if saves.inputs | saves.outputs != 0 {
        let keep = |mask: u64, index: usize, x: &Tensor| (mask >> index & 1 == 1).then(|| Kept::new(x));
        saved.extend(inputs.iter().enumerate().map(|(index, x)| keep(saves.inputs, index, x)));
        saved.extend(outputs.iter().enumerate().map(|(index, y)| keep(saves.outputs, index, y)));
    }
    let node = Node::new(edges(inputs), Kind::Primitive { call: call.clone(), saved: Mutex::new(Some(saved)) });
    link(&node, outputs, rules(&call.op).differentiable_outputs())
}

/// Records `outputs` as computed from inputs with these `edges`, with `rule` as the derivative, if any is tracked.
/// If `inputs` are given, they and the outputs are saved for the rule.
pub(crate) fn attach_rule(
    name: &'static str,
    edges: Edges,
    inputs: Option<&[&Tensor]>,
    outputs: Outputs,
    rule: Rule,
) -> Outputs {
    if !is_grad_enabled() || edges.iter().all(Option::is_none) {
        return outputs;
    }
    let kept = inputs.into_iter().flat_map(|inputs| inputs.iter().copied().chain(&outputs));
    let saved = Box::new(kept.map(|x| Some(Kept::new(x))).collect());
    let specs = outputs.iter().map(|output| (output.spec().clone(), output.device())).collect();
    let kind = Kind::Closure { name, outputs: specs, rule: Mutex::new(Some((rule, saved))) };
    link(&Node::new(edges, kind), outputs, usize::MAX)
}

/// Records the views `parts` as covering `axis` of `whole` in order, if that is tracked.
pub(crate) fn attach_parts(whole: &Tensor, axis: usize, parts: Outputs) -> Outputs {
    if !is_grad_enabled() || !whole.requires_grad() {
        return parts;
    }
    let outputs = parts.iter().map(|part| (part.spec().clone(), part.device())).collect();
    link(&Node::new(edges(&[whole]), Kind::Parts { axis, outputs }), parts, usize::MAX)
}

/// Records `rows` as the rows `ids` of the parameter `table`, if that is tracked.
pub(crate) fn attach_rows(table: &Tensor, held: &Arc<RowGrad>, ids: &Tensor, rows: Tensor) -> Tensor {
    if !table.requires_grad() {
        return rows;
    }
    let kind = Kind::Rows { table: table.spec().clone(), held: held.clone(), ids: ids.clone() };
    link(&Node::new(edges(&[table]), kind), smallvec::smallvec![rows], usize::MAX).swap_remove(0)
}

/// A gradient for every output: zeros for those that have none.
fn or_zeros(cotangents: Gradients, outputs: &[(Spec, Device)]) -> Vec<Tensor> {
    let complete =
        |(g, (spec, device)): (Option<Tensor>, &(Spec, Device))| g.unwrap_or_else(|| Tensor::zero(spec, *device));
    cotangents.into_iter().zip(outputs).map(complete).collect()
}

fn link(node: &Arc<Node>, mut outputs: Outputs, differentiable: usize) -> Outputs {
    for (output, y) in outputs.iter_mut().enumerate().take(differentiable).filter(|(_, y)| y.dtype().is_float()) {
        y.set_origin(Edge { node: node.clone(), output });
    }
    outputs
}

impl Node {
    pub fn new(edges: Edges, kind: Kind) -> Arc<Self> {
        Arc::new(Self { order: crate::trace::next_id(), edges, kind })
    }

    pub fn outputs(&self) -> usize {
        match &self.kind {
            Kind::Input | Kind::Argument | Kind::Param { .. } | Kind::Rows { .. } => 1,
            Kind::Primitive { call, .. } => call.outputs.len(),
            Kind::Compiled(call) => call.outputs(),
            Kind::Closure { outputs, .. } | Kind::Parts { outputs, .. } => outputs.len(),
        }
    }

    /// The op's name, if an earlier backward pass freed what it saved.
    pub fn freed(&self) -> Option<&'static str> {
        match &self.kind {
            Kind::Input | Kind::Argument | Kind::Param { .. } | Kind::Rows { .. } | Kind::Parts { .. } => None,
            Kind::Primitive { call, saved } => saved.lock().is_none().then(|| call.op.name()),
            Kind::Compiled(call) => call.is_freed().then_some(CompiledNode::NAME),
            Kind::Closure { name, rule, .. } => rule.lock().is_none().then_some(name),
        }
    }

    /// The gradients of the inputs, from those of the outputs. Unless `retain`, this frees what was saved.
    pub fn differentiate(self: &Arc<Self>, cotangents: Gradients, wanted: &[bool], retain: bool) -> Result<Gradients> {
        let race = || Error::invalid("backward", "another thread's backward pass freed this graph");
        match &self.kind {
            Kind::Input | Kind::Argument | Kind::Param { .. } => Ok(Gradients::new()),
            Kind::Primitive { call, saved } => {
                let mut slot = saved.lock();
                let keep = retain || slot.as_ref().is_some_and(Saved::is_empty);
                let saved = if keep { slot.clone() } else { slot.take() }.ok_or_else(race)?;
                drop(slot);
                let saved = self.restore(saved, rules(&call.op).differentiable_outputs())?;
                let (input_specs, output_specs) = (&call.inputs, &call.outputs);
                Ok(rules(&call.op).vjp(BackwardStep { wanted, input_specs, output_specs, cotangents, saved: &saved }))
            }
            Kind::Closure { outputs, rule, .. } => {
                let (rule, saved) = if retain { rule.lock().clone() } else { rule.lock().take() }.ok_or_else(race)?;
                let saved: Vec<Tensor> = self.restore(*saved, usize::MAX)?.into_iter().flatten().collect();
                rule(&or_zeros(cotangents, outputs), &saved, wanted).map(Gradients::from)
            }
            Kind::Compiled(call) => call.take(retain).ok_or_else(race)?.input_gradients(&cotangents),
            Kind::Rows { table, ids, .. } => {
                let dense = |values| Rows { ids: ids.clone(), values }.to_dense(table.shape()[0]);
                Ok(cotangents.into_iter().map(|g| g.map(dense)).collect())
            }
            Kind::Parts { axis, outputs } => {
                Ok(smallvec::smallvec![Some(Tensor::try_cat(&or_zeros(cotangents, outputs), *axis)?)])
            }
        }
    }

    /// The saved tensors. If the derivative is to be differentiated in turn, they get their places in the graph back.
    fn restore(self: &Arc<Self>, saved: Saved, differentiable: usize) -> Result<Gradients> {
        let (kept, mut saved) = (saved, Gradients::new());
        for kept in kept {
            saved.push(kept.map(Kept::fetch).transpose()?);
        }
        if is_grad_enabled() {
            let outputs =
                (0..self.outputs().min(differentiable)).map(|output| Some(Edge { node: self.clone(), output }));
            for (x, origin) in saved.iter_mut().zip(self.edges.iter().cloned().chain(outputs)) {
                if let (Some(x), Some(origin)) = (x.as_mut().filter(|x| x.dtype().is_float()), origin) {
                    x.set_origin(origin);
                }
            }
        }
        Ok(saved)
    }
}

/// Frees a chain of any length without recursion.
impl Drop for Node {
    fn drop(&mut self) {
        let mut pending: SmallVec<[Edge; 8]> = self.edges.drain(..).flatten().collect();
        while let Some(edge) = pending.pop() {
            if let Some(mut node) = Arc::into_inner(edge.node) {
                pending.extend(node.edges.drain(..).flatten());
            }
        }
    }
}
