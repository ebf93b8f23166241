//! The nodes of the autograd graph, and how ops add to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use sintered_ir::Spec;
use smallvec::SmallVec;

use super::{Gradients, Saves, Step, rules};
use crate::dispatch::{Call, Outputs};
use crate::state::Cell;
use crate::{Device, Tensor, is_grad_enabled};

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
    pub edges: SmallVec<[Option<Edge>; 3]>,
    pub kind: Kind,
}

type Rule = Arc<dyn Fn(&[Tensor]) -> Vec<Option<Tensor>> + Send + Sync>;

pub(super) enum Kind {
    /// A tensor from `with_grad`.
    Input,
    /// A parameter, with the cells of its value and its gradient.
    Param { value: Arc<Cell>, grad: Arc<Cell> },
    /// Saved tensors are detached, so that only `edges` links nodes. `None` once a backward pass has freed them.
    Primitive { call: Arc<Call>, saved: Mutex<Option<Gradients>> },
    /// A derivative given as a closure, from the gradients of all outputs to those of the inputs.
    Closure { name: &'static str, outputs: Vec<(Spec, Device)>, rule: Mutex<Option<Rule>> },
}

impl Edge {
    pub fn input() -> Self {
        Self { node: Node::new(&[], Kind::Input), output: 0 }
    }

    pub fn param(value: Arc<Cell>, grad: Arc<Cell>) -> Self {
        Self { node: Node::new(&[], Kind::Param { value, grad }), output: 0 }
    }
}

/// Records `outputs` as the results of `call`, keeping what its derivative reads.
pub(crate) fn attach(call: &Arc<Call>, saves: Saves, inputs: &[&Tensor], outputs: Outputs) -> Outputs {
    let mut saved = Gradients::new();
    if saves.inputs | saves.outputs != 0 {
        let keep = |mask: u64, index: usize, x: &Tensor| (mask >> index & 1 == 1).then(|| x.detach());
        saved.extend(inputs.iter().enumerate().map(|(index, x)| keep(saves.inputs, index, x)));
        saved.extend(outputs.iter().enumerate().map(|(index, y)| keep(saves.outputs, index, y)));
    }
    let node = Node::new(inputs, Kind::Primitive { call: call.clone(), saved: Mutex::new(Some(saved)) });
    link(&node, outputs, rules(&call.op).differentiable_outputs())
}

/// Records `outputs` as computed from `inputs`, with `rule` as the derivative, if anything is being tracked.
pub(crate) fn attach_rule(
    name: &'static str,
    inputs: &[&Tensor],
    outputs: Outputs,
    rule: impl Fn(&[Tensor]) -> Vec<Option<Tensor>> + Send + Sync + 'static,
) -> Outputs {
    if !is_grad_enabled() || !inputs.iter().any(|input| input.requires_grad()) {
        return outputs;
    }
    let specs = outputs.iter().map(|output| (output.spec().clone(), output.device())).collect();
    let kind = Kind::Closure { name, outputs: specs, rule: Mutex::new(Some(Arc::new(rule))) };
    link(&Node::new(inputs, kind), outputs, usize::MAX)
}

fn link(node: &Arc<Node>, mut outputs: Outputs, differentiable: usize) -> Outputs {
    for (output, y) in outputs.iter_mut().enumerate().take(differentiable).filter(|(_, y)| y.dtype().is_float()) {
        y.set_origin(Edge { node: node.clone(), output });
    }
    outputs
}

impl Node {
    fn new(inputs: &[&Tensor], kind: Kind) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let edges = inputs.iter().map(|input| input.origin().cloned()).collect();
        Arc::new(Self { order: NEXT.fetch_add(1, Relaxed), edges, kind })
    }

    pub fn outputs(&self) -> usize {
        match &self.kind {
            Kind::Input | Kind::Param { .. } => 1,
            Kind::Primitive { call, .. } => call.outputs.len(),
            Kind::Closure { outputs, .. } => outputs.len(),
        }
    }

    /// The op's name, if an earlier backward pass freed what it saved.
    pub fn freed(&self) -> Option<&'static str> {
        match &self.kind {
            Kind::Input | Kind::Param { .. } => None,
            Kind::Primitive { call, saved } => saved.lock().is_none().then(|| call.op.name()),
            Kind::Closure { name, rule, .. } => rule.lock().is_none().then_some(name),
        }
    }

    /// The gradients of the inputs, from those of the outputs. Unless `retain`, this frees what was saved.
    pub fn differentiate(self: &Arc<Self>, cotangents: Gradients, wanted: &[bool], retain: bool) -> Gradients {
        const RACE: &str = "backward: another thread's backward pass freed this graph";
        match &self.kind {
            Kind::Input | Kind::Param { .. } => Gradients::new(),
            Kind::Primitive { call, saved } => {
                let mut slot = saved.lock();
                let keep = retain || slot.as_ref().is_some_and(Gradients::is_empty);
                let mut saved = if keep { slot.clone() } else { slot.take() }.expect(RACE);
                drop(slot);
                if is_grad_enabled() {
                    self.reattach(&mut saved, rules(&call.op).differentiable_outputs());
                }
                let (input_specs, output_specs) = (&call.inputs, &call.outputs);
                rules(&call.op).vjp(Step { wanted, input_specs, output_specs, cotangents, saved: &saved })
            }
            Kind::Closure { outputs, rule, .. } => {
                let rule = if retain { rule.lock().clone() } else { rule.lock().take() }.expect(RACE);
                let or_zeros = |(g, (spec, device)): (Option<Tensor>, &(Spec, Device))| {
                    g.unwrap_or_else(|| Tensor::zero(spec, *device))
                };
                rule(&cotangents.into_iter().zip(outputs).map(or_zeros).collect::<Vec<_>>()).into()
            }
        }
    }

    /// Gives saved tensors their places in the graph back, so that the derivative can be differentiated in turn.
    fn reattach(self: &Arc<Self>, saved: &mut [Option<Tensor>], differentiable: usize) {
        let outputs = (0..self.outputs().min(differentiable)).map(|output| Some(Edge { node: self.clone(), output }));
        for (x, origin) in saved.iter_mut().zip(self.edges.iter().cloned().chain(outputs)) {
            if let (Some(x), Some(origin)) = (x.as_mut().filter(|x| x.dtype().is_float()), origin) {
                x.set_origin(origin);
            }
        }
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
