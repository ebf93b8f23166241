//! Recording ops in a graph instead of running them.
//!
//! While a trace is open on a thread, the dispatcher gives placeholders that have a spec but no memory, and state is
//! read and written in an overlay, so that tracing changes nothing outside.

mod constants;
mod export;
mod signature;
mod state;
mod threads;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use constants::inline_constants;
pub use export::{ExportedGraph, ExportedInput, export_graph};
use foldhash::HashMap;
pub use signature::rest_is_known;
pub(crate) use signature::{Prefix, signature_hasher};
use sintered_ir::graph::{Destination, Graph, Node, Operand, Output, ValueId};
use sintered_ir::op::{Barrier, Op};
use sintered_ir::{Invalid, Spec, ensure};
pub(crate) use state::{Stream, Touched};
pub(crate) use threads::{note_state_access, watching_other_threads};
pub(crate) use values::{readable, resolved};

use crate::context::Context;
use crate::custom_op::Application;
use crate::dispatch::Outputs;
use crate::state::Flag;
use crate::tensor::Identity;
use crate::{Device, Generator, Tensor};

/// Where an input of a traced graph comes from on each call.
#[derive(Clone)]
pub(crate) enum Origin {
    /// This tensor of the function's argument.
    Argument(usize),
    /// The cell with this id.
    State(u64),
    /// One use of a number or a tensor that the function captured.
    Constant(Tensor),
    /// The seed and counter of this random stream.
    Key(usize),
    /// The gradient of this result.
    Cotangent(usize),
    /// A value that the forward pass has saved for the backward pass.
    Saved,
}

/// What a placeholder stands for.
#[derive(Clone, Copy)]
pub(crate) struct Symbol {
    trace: u64,
    value: ValueId,
}

impl Symbol {
    /// Its value in the graph of its trace.
    pub fn value(self) -> ValueId {
        self.value
    }
}

pub(crate) struct Trace {
    /// Whatever has a greater id was made inside this trace.
    id: u64,
    pub graph: Graph,
    /// One for each input of the graph.
    pub origins: Vec<Origin>,
    /// Where the ops run: the GPU, if any tensor is on one.
    pub device: Device,
    /// The state that was read or written, by id.
    pub cells: BTreeMap<u64, Touched>,
    /// The switches that were read, and their positions.
    pub flags: Vec<(Flag, bool)>,
    pub streams: Vec<Stream>,
    /// Whether it drew from a generator that it had made.
    pub made_generator: bool,
    /// The name of each op that was recorded as its decomposition, and the reason.
    pub decomposed: BTreeSet<(&'static str, &'static str)>,
    /// See [`is_verbatim`].
    pub verbatim: bool,
    /// The users' ops that were applied, in order.
    pub custom_ops: Vec<Application>,
    /// How often state was read or written, or random numbers were drawn.
    pub state_accesses: usize,
    /// Whether the function took a gradient that is right only if its tracked arguments depend on nothing.
    pub differentiates_arguments: bool,
    /// Whether it read state that an earlier trace has left holding a placeholder.
    pub found_placeholder: bool,
    /// Where the function called [`rest_is_known`], and whether it has stopped there.
    pub prefix: Option<Arc<Prefix>>,
    pub ends_early: bool,
    /// The prefix of the plan that the call expects to run.
    pub known_prefix: Option<Arc<Prefix>>,
    /// Whether any constant requires a gradient.
    captured_tracked: bool,
    /// The caller's generator, and how many scopes were open around it.
    generator: Generator,
    generator_depth: usize,
    /// The arguments themselves, if the trace serves only the call that they are for.
    arguments: Option<Vec<Tensor>>,
    /// Every placeholder that has been given out.
    issued: Vec<Identity>,
    /// The values that have been computed, because the function reads them or what follows from them.
    evaluated: HashMap<ValueId, Tensor>,
}

/// A number above all earlier ones. State, generators, autograd nodes and traces share the sequence, so that a trace
/// can tell what is older than itself.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// Whether this thread is recording ops, and not running them.
#[inline]
pub fn is_open() -> bool {
    Context::with(|context| context.trace.is_set())
}

/// Whether the open trace is to be compared with traces at other sizes, as those of an ONNX export are. Ops then take no
/// shortcut that depends on a size being 1, on a layout, or on the kernels that a device has.
#[inline]
pub(crate) fn is_verbatim() -> bool {
    with(|trace| trace.verbatim).unwrap_or(false)
}

/// Runs `f` on the open trace, if there is one. `f` must apply no op.
#[inline]
pub(crate) fn with<R>(f: impl FnOnce(&mut Trace) -> R) -> Option<R> {
    Context::with(|context| context.trace.with(f))
}

/// Runs `f` in a new trace.
pub(crate) fn record<R>(f: impl FnOnce() -> R) -> (Trace, R) {
    record_call(None, f)
}

/// As [`record`]. A trace that is given `arguments` will serve only one call, with those, so `f` may read values.
pub(crate) fn record_call<R>(arguments: Option<Vec<Tensor>>, f: impl FnOnce() -> R) -> (Trace, R) {
    let mut trace = Some(Trace {
        generator: Generator::current(),
        generator_depth: crate::random::scope_depth(),
        id: next_id(),
        graph: Graph::default(),
        origins: Vec::new(),
        device: Device::cpu(),
        cells: BTreeMap::new(),
        flags: Vec::new(),
        streams: Vec::new(),
        made_generator: false,
        decomposed: BTreeSet::new(),
        verbatim: false,
        custom_ops: Vec::new(),
        state_accesses: 0,
        differentiates_arguments: false,
        found_placeholder: false,
        prefix: None,
        ends_early: false,
        known_prefix: None,
        captured_tracked: false,
        arguments,
        issued: Vec::new(),
        evaluated: HashMap::default(),
    });
    let result = resume(&mut trace, f);
    (trace.expect("nothing takes an open trace away"), result)
}

/// Runs `f` with `trace` open, in place of any other.
pub(crate) fn resume<R>(trace: &mut Option<Trace>, f: impl FnOnce() -> R) -> R {
    Context::with(|context| context.trace.scope(trace, f))
}

/// Runs `f` eagerly, even inside a trace.
pub fn suspended<R>(f: impl FnOnce() -> R) -> R {
    Context::with(|context| context.trace.lifted(|_| f()))
}

/// The message for something that would take effect once, while tracing, and never again.
pub(crate) fn would_freeze(remedy: &str) -> String {
    if with(|trace| trace.serves_one_call()) == Some(true) {
        return format!("this cannot be part of a compiled step; {remedy}, or give a `Trainer` `eager(true)`");
    }
    format!("inside a compiled function this would happen only once, while it is traced; {remedy}")
}

/// Panics if a trace is open.
#[inline]
#[track_caller]
pub fn forbid(op: &str) {
    assert!(!is_open(), "{op}: {}", would_freeze("do it between calls"));
}

/// The error for using a placeholder's elements.
pub(crate) fn no_elements(symbol: Symbol) -> Invalid {
    Invalid(match with(|trace| trace.id == symbol.trace) {
        Some(true) => {
            "the value is not known while a compiled function is traced; return the tensor and read it outside, \
                       or choose between values with `where_cond`"
                .into()
        }
        _ => "the tensor is a placeholder that escaped from a compiled function, or to another thread; return it from \
              that function, or give a `Trainer` `eager(true)`"
            .into(),
    })
}

/// A placeholder for an input of the open trace.
pub(crate) fn placeholder(origin: Origin, spec: &Spec, device: Device) -> Tensor {
    with(|trace| trace.input(origin, spec, device)).expect("a trace is open")
}

/// In a trace, the same elements under a name that no pass sees through. Single numbers cost nothing to share.
pub(crate) fn barrier(x: &Tensor, id: u64) -> Result<Tensor, Invalid> {
    let hidden = with(|trace| {
        (x.numel() > 1).then(|| trace.push(&Barrier { id }.into(), &[x], &[x.spec().clone()], x.device()))
    });
    hidden.flatten().map_or(Ok(x.clone()), |outputs| Ok(outputs?.swap_remove(0)))
}

impl Trace {
    /// Whether something with this id existed before the trace began.
    pub fn is_outside(&self, id: u64) -> bool {
        id < self.id
    }

    /// Whether the function is traced again for its next call, so that nothing that it reads can go stale.
    pub fn serves_one_call(&self) -> bool {
        self.arguments.is_some()
    }

    fn input(&mut self, origin: Origin, spec: &Spec, device: Device) -> Tensor {
        self.origins.push(origin);
        let value = self.graph.add_input(spec.clone()).value;
        self.issue(spec.clone(), device, value)
    }

    fn issue(&mut self, spec: Spec, device: Device, value: ValueId) -> Tensor {
        let placeholder = Tensor::placeholder(spec, device, Symbol { trace: self.id, value });
        self.issued.push(placeholder.identity());
        placeholder
    }

    /// Notes that a tensor of the function is on `device`.
    pub fn uses(&mut self, device: Device) -> Result<(), Invalid> {
        ensure!(
            device.is_cpu() || self.device.is_cpu() || device == self.device,
            "a compiled function runs on one device, but this one uses {} and {device}",
            self.device
        );
        self.device = if device.is_cpu() { self.device } else { device };
        Ok(())
    }

    /// A placeholder for the same value that says it is on `device`.
    pub fn moved(&mut self, x: &Tensor, device: Device) -> Result<Tensor, Invalid> {
        let value = self.uses(device).and_then(|()| self.operand(x))?.value;
        Ok(self.issue(x.spec().clone(), device, value))
    }

    /// Adds a node, and gives placeholders for its results.
    pub fn push(&mut self, op: &Op, inputs: &[&Tensor], outputs: &[Spec], device: Device) -> Result<Outputs, Invalid> {
        self.uses(device)?;
        let inputs = inputs.iter().map(|input| self.operand(input)).collect::<Result<_, _>>()?;
        let written: Vec<Operand> = outputs.iter().map(|spec| self.graph.new_value(spec.clone())).collect();
        let placeholders = written.iter().map(|y| self.issue(y.spec.clone(), device, y.value)).collect();
        self.graph.nodes.push(Node::new(op.clone(), inputs, written));
        Ok(placeholders)
    }

    /// How the graph refers to a tensor. One that is not a placeholder becomes a constant.
    pub fn operand(&mut self, x: &Tensor) -> Result<Operand, Invalid> {
        self.uses(x.device())?;
        match x.symbol() {
            Some(symbol) => {
                ensure!(
                    symbol.trace == self.id,
                    "the tensor is a placeholder from another trace; pass it as an argument, or keep it in a `Buffer`"
                );
                Ok(Operand { value: symbol.value, spec: x.spec().clone(), offset: 0 })
            }
            None => {
                self.captured_tracked |= x.requires_grad();
                self.origins.push(Origin::Constant(x.detach()));
                Ok(self.graph.add_input(x.spec().clone()))
            }
        }
    }

    /// Makes `results` the outputs of a closed trace's graph, and writes its constants into it.
    pub fn finish(&mut self, results: &[Tensor]) -> Result<(), Invalid> {
        for result in results {
            let operand = self.operand(result)?;
            self.graph.outputs.push(Output { operand, destination: Destination::Fresh });
        }
        inline_constants(&mut self.graph, &mut self.origins);
        Ok(())
    }

    /// Refuses a tensor whose gradient would have to flow into a graph outside the trace.
    pub fn check_tracked(&self, x: &Tensor) -> Result<(), Invalid> {
        ensure!(
            x.symbol().is_some() || !x.origin().is_some_and(|edge| self.is_outside(edge.order())),
            "a compiled function captured {x:?}, whose gradient would be lost; pass it as an argument, call \
             `Param::tensor` inside the function, `detach` it, or give a `Trainer` `eager(true)`"
        );
        Ok(())
    }
}
