//! Tracing: recording a function's ops in a graph instead of running them.
//!
//! While a trace is open on a thread, each op adds a node to the trace's graph and returns *placeholders*, which are
//! tensors with a dtype and a shape but no memory. Whatever else the function reads becomes an input of the graph
//! ([`TraceInput`]). Writes to parameters and buffers go to the trace's own copy of the state, so tracing changes
//! nothing outside.
//!
//! Anything that existed before the trace began is called *external*. A number or a real tensor that the function uses,
//! other than its argument and state, is called *captured*.

mod constants;
mod dependencies;
mod export;
mod signature;
mod state;
mod threads;
mod values;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use constants::inline_constants;
pub(crate) use dependencies::Dependencies;
pub use export::{ExportedGraph, ExportedInput, export_graph};
use foldhash::HashMap;
pub use signature::rest_is_known;
pub(crate) use signature::{ForwardPrefix, signature_hasher};
use sintered_ir::graph::{Destination, Graph, Node, Operand, Output, ValueId};
use sintered_ir::op::{Barrier, Op};
use sintered_ir::{Invalid, Spec, ensure};
pub(crate) use state::{Precondition, RandomUse, TracedCell};
pub(crate) use threads::{note_state_access, watching_other_threads};
pub(crate) use values::{materialized, materialized_if_constant};

use crate::context::ThreadContext;
use crate::custom_op::CustomOpCall;
use crate::dispatch::Outputs;
use crate::profile::{Line, LineHistory};
use crate::state::GuardedFlag;
use crate::tensor::WeakTensor;
use crate::{Device, Generator, Tensor};

/// Where an input of a traced graph comes from on each call.
#[derive(Clone)]
pub(crate) enum TraceInput {
    /// The tensor with this index in the function's flattened argument.
    Argument(usize),
    /// The cell with this id.
    State(u64),
    /// One use of a number or a tensor that the function captured.
    Constant(Tensor),
    /// The seed and counter for the entry of [`Trace::random_uses`] with this index.
    RandomKey(usize),
    /// In a backward pass, the gradient of the result with this index.
    Cotangent(usize),
    /// In a backward pass, a value that the forward pass has saved.
    Saved,
}

/// What a placeholder stands for: one value in the graph of one trace.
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

/// A graph that is being recorded, and everything that its function has used so far.
pub(crate) struct Trace {
    /// From [`next_id`], so whatever has a lower id is external.
    id: u64,
    pub graph: Graph,
    /// Where each input of the graph comes from.
    pub input_sources: Vec<TraceInput>,
    /// Where the ops run. It is the GPU if any tensor is on one.
    pub device: Device,
    /// The cells that were read or written, by id.
    pub cells: BTreeMap<u64, TracedCell>,
    /// The flags that were read, each with the value that it had.
    pub flags: Vec<(GuardedFlag, bool)>,
    /// The external generators that were drawn from.
    pub random_uses: Vec<RandomUse>,
    /// Whether the function drew from a generator that it had made itself.
    pub made_generator: bool,
    /// The name of each op that was recorded as its decomposition, and the reason.
    pub decomposed: Vec<(&'static str, &'static str)>,
    /// See [`is_verbatim`].
    pub verbatim: bool,
    /// The users' ops that were applied, in order.
    pub custom_ops: Vec<CustomOpCall>,
    /// How often state was read or written, or random numbers were drawn.
    pub state_accesses: usize,
    /// Whether the function took a gradient that is right only if its tracked arguments are leaves of the caller's
    /// graph.
    pub differentiates_arguments: bool,
    /// Whether the function read state in which an earlier trace had left a placeholder, which is an error.
    pub found_placeholder: bool,
    /// What had been traced when the function called [`rest_is_known`], if it did.
    pub prefix: Option<Arc<ForwardPrefix>>,
    /// The prefix of the plan that this call expects to run.
    pub expected_prefix: Option<Arc<ForwardPrefix>>,
    /// Whether those two were equal, so that the function returned early.
    pub stopped_at_prefix: bool,
    /// For each value of the graph but the very latest, the line of the user's program that made it.
    pub lines: Vec<Line>,
    pub line_history: LineHistory,
    /// Whether any captured tensor requires a gradient.
    captured_tracked: bool,
    /// The caller's generator, and how many `with_generator` scopes were open when the trace began.
    generator: Generator,
    generator_depth: usize,
    /// The real arguments, if the trace serves only the one call that they are for.
    arguments: Option<Vec<Tensor>>,
    /// Every placeholder that has been made, to find those that outlive the trace.
    placeholders: Vec<WeakTensor>,
    /// The values that have been computed eagerly, because the function read their elements.
    evaluated: HashMap<ValueId, Tensor>,
}

/// A number that is greater than all earlier ones. Cells, generators, autograd nodes and traces take their ids from
/// this one sequence, so that a trace can tell what is older than itself.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// Whether this thread is recording ops, and not running them.
#[inline(never)]
pub fn is_open() -> bool {
    ThreadContext::with(|context| context.trace.is_set())
}

/// Whether ops must be recorded exactly as they are called, as the ONNX export needs in order to compare traces at
/// different sizes. Ops then take no shortcut that depends on a size being 1, on a layout, or on the kernels that a
/// device has.
#[inline(never)]
pub(crate) fn is_verbatim() -> bool {
    with(|trace| trace.verbatim).unwrap_or(false)
}

/// Calls `f` on the open trace, if there is one. The trace is borrowed meanwhile, so `f` must not apply any op.
#[inline]
pub(crate) fn with<R>(f: impl FnOnce(&mut Trace) -> R) -> Option<R> {
    ThreadContext::with(|context| context.trace.with(f))
}

/// Runs `f` in a new trace.
pub(crate) fn record<R>(f: impl FnOnce() -> R) -> (Trace, R) {
    record_call(None, f)
}

/// As [`record`]. A trace that is given the real `arguments` will serve only that one call, so `f` may read tensors'
/// values.
pub(crate) fn record_call<R>(arguments: Option<Vec<Tensor>>, f: impl FnOnce() -> R) -> (Trace, R) {
    let mut trace = Some(Trace {
        generator: Generator::current(),
        generator_depth: crate::random::scope_depth(),
        id: next_id(),
        graph: Graph::default(),
        input_sources: Vec::new(),
        device: Device::cpu(),
        cells: BTreeMap::new(),
        flags: Vec::new(),
        random_uses: Vec::new(),
        made_generator: false,
        decomposed: Vec::new(),
        verbatim: false,
        custom_ops: Vec::new(),
        state_accesses: 0,
        differentiates_arguments: false,
        found_placeholder: false,
        prefix: None,
        stopped_at_prefix: false,
        expected_prefix: None,
        lines: Vec::new(),
        line_history: LineHistory::new(),
        captured_tracked: false,
        arguments,
        placeholders: Vec::new(),
        evaluated: HashMap::default(),
    });
    let result = resume(&mut trace, f);
    (trace.expect("nothing takes an open trace away"), result)
}

/// Runs `f` with `trace` open, in place of any other.
pub(crate) fn resume<R>(trace: &mut Option<Trace>, f: impl FnOnce() -> R) -> R {
    ThreadContext::with(|context| context.trace.scope(trace, f))
}

/// Runs `f` eagerly, even inside a trace.
pub fn suspended<R>(f: impl FnOnce() -> R) -> R {
    ThreadContext::with(|context| context.trace.unset_during(|_| f()))
}

/// The message for something that would happen only once, during tracing, and not on each call as it does eagerly.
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
pub(crate) fn placeholder(source: TraceInput, spec: &Spec, device: Device) -> Tensor {
    with(|trace| trace.input(source, spec, device)).expect("a trace is open")
}

/// In a trace, a copy of `x` that the compiler's passes do not recognise as `x`. Ops on it are therefore not merged
/// with the same ops on `x`. A single number is returned as it is, since it is not worth recomputing.
pub(crate) fn barrier(x: &Tensor, id: u64) -> Result<Tensor, Invalid> {
    let hidden = with(|trace| {
        (x.numel() > 1).then(|| trace.push(&Barrier { id }.into(), &[x], &[x.spec().clone()], x.device()))
    });
    hidden.flatten().map_or(Ok(x.clone()), |outputs| Ok(outputs?.swap_remove(0)))
}

impl Trace {
    /// Whether the cell, generator or autograd node with this id existed before the trace began.
    pub fn is_external(&self, id: u64) -> bool {
        id < self.id
    }

    /// Whether the function is traced again for its next call, so that nothing that it reads can go stale.
    pub fn serves_one_call(&self) -> bool {
        self.arguments.is_some()
    }

    /// Gives `line` the values that have no line yet.
    pub fn end_line(&mut self, line: Line) {
        self.lines.resize(self.graph.values.len(), line);
        self.line_history.push(line);
    }

    fn input(&mut self, source: TraceInput, spec: &Spec, device: Device) -> Tensor {
        self.input_sources.push(source);
        let value = self.graph.add_input(spec.clone()).value;
        self.new_placeholder(spec.clone(), device, value)
    }

    fn new_placeholder(&mut self, spec: Spec, device: Device, value: ValueId) -> Tensor {
        let placeholder = Tensor::placeholder(spec, device, Symbol { trace: self.id, value });
        self.placeholders.push(placeholder.downgrade());
        placeholder
    }

    /// Notes that the function has a tensor on `device`. Using two GPUs is an error.
    pub fn uses(&mut self, device: Device) -> Result<(), Invalid> {
        ensure!(
            device.is_cpu() || self.device.is_cpu() || device == self.device,
            "a compiled function runs on one device, but this one uses {} and {device}",
            self.device
        );
        self.device = if device.is_cpu() { self.device } else { device };
        Ok(())
    }

    /// A placeholder for the same value as `x`, which reports `device` as its device.
    pub fn moved(&mut self, x: &Tensor, device: Device) -> Result<Tensor, Invalid> {
        let value = self.uses(device).and_then(|()| self.operand(x))?.value;
        Ok(self.new_placeholder(x.spec().clone(), device, value))
    }

    /// Adds a node, and gives placeholders for its results.
    pub fn push(&mut self, op: &Op, inputs: &[&Tensor], outputs: &[Spec], device: Device) -> Result<Outputs, Invalid> {
        self.uses(device)?;
        let inputs = inputs.iter().map(|input| self.operand(input)).collect::<Result<_, _>>()?;
        let written: Vec<Operand> = outputs.iter().map(|spec| self.graph.new_value(spec.clone())).collect();
        let placeholders = written.iter().map(|y| self.new_placeholder(y.spec.clone(), device, y.value)).collect();
        self.graph.nodes.push(Node::new(op.clone(), inputs, written));
        Ok(placeholders)
    }

    /// The graph's operand for `x`. A tensor that is not a placeholder is captured, as a new constant input.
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
                self.input_sources.push(TraceInput::Constant(x.detach()));
                Ok(self.graph.add_input(x.spec().clone()))
            }
        }
    }

    /// Makes `results` the outputs of the graph, and inlines its constants. The trace must no longer be open.
    pub fn finish(&mut self, results: &[Tensor]) -> Result<(), Invalid> {
        for result in results {
            let operand = self.operand(result)?;
            self.graph.outputs.push(Output { operand, destination: Destination::Fresh });
        }
        inline_constants(&mut self.graph, &mut self.input_sources);
        Ok(())
    }

    /// Refuses a captured tensor that requires a gradient, since that gradient would have to flow into a graph outside
    /// the trace.
    pub fn check_tracked(&self, x: &Tensor) -> Result<(), Invalid> {
        let is_captured = x.symbol().is_none();
        let has_external_graph = x.grad_edge().is_some_and(|edge| self.is_external(edge.id()));
        ensure!(
            !(is_captured && has_external_graph),
            "a compiled function captured {x:?}, whose gradient would be lost; pass it as an argument, call \
             `Param::tensor` inside the function, `detach` it, or give a `Trainer` `eager(true)`"
        );
        Ok(())
    }
}
