//! Traces a function once, and describes the result: its graph, its guards, what it does to state, and its signature.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use sintered_ir::graph::{Destination, Output};

use super::guards::{ContextGuard, Guards, grad_alias};
use super::joint::JointGraph;
use super::result_edges::ResultEdges;
use crate::autograd::Edge;
use crate::container::Flat;
use crate::error::{InOp, require};
use crate::state::{self, StateCell};
use crate::tensor::TensorMeta;
use crate::trace::{self, ForwardPrefix, Precondition, Trace, TraceInput, TracedCell};
use crate::{Device, Result, Tensor};

/// The user's function, on flattened values. Everything that takes one is not generic, and so is compiled only once.
pub(super) type FlatFunction<'a> = &'a dyn Fn(&Flat) -> Flat;

/// How many calls a trace has to be valid for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TraceValidity {
    /// The function is traced on every call, so it may read the values of tensors.
    OneCall,
    ManyCalls,
}

/// How a function uses one external cell.
pub(super) struct StateUse {
    pub cell: Arc<StateCell>,
    pub precondition: Precondition,
    pub effect: StateEffect,
}

/// What a call does to a cell.
#[derive(PartialEq, Hash)]
pub(super) enum StateEffect {
    OnlyReads,
    /// It leaves the cell empty, as `zero_grad` does.
    Clears,
    /// It stores a tensor like this one that does not replace an input of the graph, such as a new gradient.
    Stores(TensorMeta),
    /// It reads the old value and writes the new one to the same memory, as an optimiser does with a weight.
    UpdatesInPlace,
}

impl StateEffect {
    /// Whether the cell's new value is an output of the graph.
    pub fn is_output(&self) -> bool {
        matches!(self, Self::Stores(_) | Self::UpdatesInPlace)
    }
}

/// Where an input of a plan comes from on each call. It is a [`TraceInput`] that names state by its position.
#[derive(Clone)]
pub(super) enum PlanInput {
    Argument(usize),
    /// The cell at this position in the function's list of [`StateUse`]s.
    State(usize),
    Constant(Tensor),
    RandomKey(usize),
}

impl PlanInput {
    /// `state_ids` are the sorted ids of the function's cells. `None` for an input that only a backward pass has.
    pub fn of(source: &TraceInput, state_ids: &[u64]) -> Option<Self> {
        match source {
            TraceInput::Argument(index) => Some(Self::Argument(*index)),
            TraceInput::State(id) => state_ids.binary_search(id).ok().map(Self::State),
            TraceInput::Constant(x) => Some(Self::Constant(x.clone())),
            TraceInput::RandomKey(index) => Some(Self::RandomKey(*index)),
            TraceInput::Cotangent(_) | TraceInput::Saved => None,
        }
    }
}

/// A function that has been traced. The outputs of its graph are the new values of its cells, and then its results.
pub(super) struct TracedFunction {
    pub trace: Trace,
    pub guards: Guards,
    /// Sorted by the ids of the cells, which is the order in which they are locked.
    pub states: Vec<StateUse>,
    pub result_devices: Vec<Device>,
    /// The lengths, options, integers and `bool`s of the result.
    pub result_structure: Vec<u64>,
    pub result_edges: ResultEdges,
    /// The backward pass of the results, if the caller can differentiate any of them.
    pub joint: Option<JointGraph>,
    /// It is equal for two traces that differ in nothing but their captured values.
    pub signature: u64,
    /// Whether another thread used state meanwhile, so that a captured value may have been computed from state.
    pub other_threads_used_state: bool,
}

impl TracedFunction {
    pub fn new(f: FlatFunction<'_>, arguments: &Flat, validity: TraceValidity) -> Result<Self> {
        Self::unless_prefix_matches(f, arguments, validity, None).map(|traced| traced.expect("no prefix was expected"))
    }

    /// Traces `f`. `None` if it returned early because its forward pass was the same as `expected_prefix`.
    pub fn unless_prefix_matches(
        f: FlatFunction<'_>,
        arguments: &Flat,
        validity: TraceValidity,
        expected_prefix: Option<Arc<ForwardPrefix>>,
    ) -> Result<Option<Self>> {
        let run = || {
            trace::with(|trace| trace.expected_prefix = expected_prefix);
            let placeholders = placeholders(arguments);
            // The caller's update condition, if it has one, is passed as the last argument.
            let has_condition = ContextGuard::current().has_update_condition;
            let condition = placeholders.tensors.last().filter(|_| has_condition).cloned();
            let results = state::with_update_condition(condition, || f(&placeholders));
            let differentiation = ResultEdges::find(&placeholders.tensors, &results.tensors);
            (results, differentiation)
        };
        let (recorded, other_threads_used_state) = match validity {
            TraceValidity::OneCall => (trace::record_call(Some(arguments.tensors.clone()), run), false),
            TraceValidity::ManyCalls => trace::watching_other_threads(|| trace::record(run)),
        };
        let (mut trace, (results, (result_edges, joint))) = recorded;
        require!(
            !trace.found_placeholder,
            "compile",
            "the function has made a parameter or buffer from values that are not known while it is traced; make that \
             state before the first call, or choose `trace_every_call(true)`"
        );
        if trace.stopped_at_prefix {
            trace.fill_in_escaped()?;
            return Ok(None);
        }
        let guards = Guards::new(arguments, std::mem::take(&mut trace.flags));

        // The function's device must be settled before the new values of state are checked against it.
        results.tensors.iter().try_for_each(|x| trace.uses(x.device())).in_op("compile")?;
        let states = add_state_outputs(&mut trace)?;
        let result_devices = add_result_outputs(&mut trace, results.tensors)?;
        let result_structure = results.words;
        trace.fill_in_escaped()?;

        let hasher = &mut trace::signature_hasher();
        (&trace, &result_devices, &result_structure, &result_edges, &joint).hash(hasher);
        states.iter().for_each(|state| (state.cell.id(), &state.precondition, &state.effect).hash(hasher));
        Ok(Some(Self {
            trace,
            guards,
            states,
            result_devices,
            result_structure,
            result_edges,
            joint,
            signature: hasher.finish(),
            other_threads_used_state,
        }))
    }

    /// The trace that later calls would give. It traces `f` again if this first run has changed what they will find.
    pub fn steady_state(self, f: FlatFunction<'_>, arguments: &Flat) -> Result<Self> {
        let trace = &self.trace;
        let validity = if trace.serves_one_call() { TraceValidity::OneCall } else { TraceValidity::ManyCalls };
        // State that the function made on its first run and kept, as with a `OnceLock`, is external on its second run.
        let made_state = trace.cells.keys().any(|&id| !trace.is_external(id)) || trace.made_generator;
        let traced = if made_state { Self::new(f, arguments, validity)? } else { self };
        if traced.move_counters_to_device()? { Self::new(f, arguments, validity) } else { Ok(traced) }
    }

    /// Moves the single numbers that a function on a GPU updates on the host, such as step counts, to that GPU. It
    /// returns whether there were any.
    fn move_counters_to_device(&self) -> Result<bool> {
        let device = self.trace.device;
        let mut moved_any = false;
        for state in &self.states {
            let Precondition::Holds(old) = &state.precondition else { continue };
            if state.effect.is_output() && old.spec.rank() == 0 && old.device != device {
                state.cell.convert("compile", &|_, target| *target = device)?;
                moved_any = true;
            }
        }
        Ok(moved_any)
    }

    /// Whether the function has to run eagerly, because a compiled backward pass of its results could differ from
    /// eager's.
    pub fn needs_eager(&self) -> bool {
        let Some(joint) = &self.joint else { return false };
        // A backward program runs some time after its call, so it cannot take values that are different in each call.
        let varies_by_call = self.trace.serves_one_call() || self.trace.custom_ops.iter().any(|op| op.has_fields());
        varies_by_call || joint.needs_eager
    }
}

/// A placeholder for each argument. It requires a gradient if the argument does, and aliases share their autograd node.
fn placeholders(arguments: &Flat) -> Flat {
    let mut placeholders = Flat { tensors: Vec::new(), words: arguments.words.clone() };
    for (index, x) in arguments.tensors.iter().enumerate() {
        let placeholder = trace::placeholder(TraceInput::Argument(index), x.spec(), x.device());
        let earlier_edge = |first: usize| placeholders.tensors.get(first).and_then(Tensor::grad_edge).cloned();
        let edge =
            grad_alias(&arguments.tensors, index).map(|first| earlier_edge(first).unwrap_or_else(Edge::argument));
        placeholders.tensors.push(placeholder.with_grad_edge(edge));
    }
    placeholders
}

/// Makes `results` outputs of the graph, and returns their devices. It drops them, so that they do not count as
/// escaped.
fn add_result_outputs(trace: &mut Trace, results: Vec<Tensor>) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    for result in results {
        trace.check_tracked(&result).in_op("compile")?;
        let operand = trace.operand(&result).in_op("compile")?;
        trace.graph.outputs.push(Output { operand, destination: Destination::Fresh });
        devices.push(result.device());
    }
    Ok(devices)
}

/// Makes the new value of each external cell an output of the graph, and returns how each such cell is used.
fn add_state_outputs(trace: &mut Trace) -> Result<Vec<StateUse>> {
    let mut input_of_cell = foldhash::HashMap::default();
    for (input, source) in trace.input_sources.iter().enumerate() {
        if let TraceInput::State(id) = source {
            input_of_cell.insert(*id, input);
        }
    }
    let mut external: Vec<TracedCell> = Vec::new();
    for traced in trace.cells.values() {
        if trace.is_external(traced.cell.id()) {
            external.push(traced.clone());
        }
    }
    for traced in &external {
        if let Some(new_value) = &traced.current
            && traced.written
        {
            trace.uses(new_value.device()).in_op("compile")?;
        }
    }

    let mut states = Vec::with_capacity(external.len());
    for TracedCell { cell, precondition, current, written } in external {
        let effect = match current {
            _ if !written => StateEffect::OnlyReads,
            None => StateEffect::Clears,
            Some(value) => add_state_output(trace, &value, &precondition, input_of_cell.get(&cell.id()).copied())?,
        };
        states.push(StateUse { cell, precondition, effect });
    }
    Ok(states)
}

/// Makes a cell's new `value` an output. `old_input` is the graph's input for its old value, if the function read that.
fn add_state_output(
    trace: &mut Trace,
    value: &Tensor,
    precondition: &Precondition,
    old_input: Option<usize>,
) -> Result<StateEffect> {
    require!(
        value.device() == trace.device || value.rank() == 0,
        "compile",
        "a function that runs on {} changes state on {}; move that state with `to_device`",
        trace.device,
        value.device()
    );
    let meta = TensorMeta { spec: value.spec().clone(), device: trace.device };
    let fits_old_memory = matches!(precondition, Precondition::Holds(old) if *old == meta);
    let (destination, effect) = match old_input {
        Some(input) if fits_old_memory => (Destination::Replaces(input), StateEffect::UpdatesInPlace),
        _ => (Destination::State, StateEffect::Stores(meta)),
    };
    let operand = trace.operand(value).in_op("compile")?;
    trace.graph.outputs.push(Output { operand, destination });
    Ok(effect)
}
