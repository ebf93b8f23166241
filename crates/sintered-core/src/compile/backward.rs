//! The backward programs of a compiled function whose results are differentiated by its caller.
//!
//! The joint graph is partitioned into a forward and a backward program, and each call saves the values that cross from
//! one to the other. A caller may differentiate only some of the results, or want the gradient of a result. Each such
//! backward pass is traced when it is first needed, and becomes a further program that reads the same saved values.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use sintered_ir::graph::{Destination, Graph, Node, Operand, Output, ValueId};
use sintered_ir::op::Op;
use sintered_ir::{Spec, passes};

use super::joint::{BackwardRequest, GradientsOf, JointGraph, TracedGradients, gradient_operands};
use super::program::{DeviceProgram, InputKind, move_to_devices};
use super::rewrite::{self, Rewrite};
use super::traced::PlanInput;
use crate::autograd::{self, CompiledCall, Gradients};
use crate::error::{InOp, require};
use crate::trace::{self, Dependencies, Trace, TraceInput};
use crate::{Device, Error, Result, Tensor, is_grad_enabled};

const REMEDY: &str = "take that derivative inside the compiled function, or call the function eagerly";

/// All the backward programs of one plan.
pub(super) struct CompiledBackward {
    joint: JointGraph,
    /// The inputs of the function that each call saves.
    saved_inputs: Vec<PlanInput>,
    /// The position of each value among those that a call saves: first those inputs, and then the forward program's
    /// values.
    saved_positions: HashMap<ValueId, usize>,
    rewrites: Vec<Arc<Rewrite>>,
    cache: Mutex<BackwardCache>,
}

#[derive(Default)]
struct BackwardCache {
    /// The function's trace, to which further backward passes are added.
    trace: Option<Trace>,
    programs: HashMap<BackwardRequest, Arc<BackwardProgram>>,
}

pub(super) struct BackwardProgram {
    pub program: DeviceProgram,
    inputs: Vec<(BackwardInput, Spec)>,
    /// The device of each requested gradient. `None` for one that is zero, and so is not an output of the program.
    gradient_devices: Vec<Option<Device>>,
}

/// Where an input of a backward program comes from.
enum BackwardInput {
    /// The call's saved tensor at this position.
    Saved(usize),
    Constant(Tensor),
    /// The cotangent of the result with this index.
    Cotangent(usize),
}

fn values_of(operands: &mut dyn Iterator<Item = &Operand>) -> Vec<ValueId> {
    operands.map(|operand| operand.value).collect()
}

/// The values that are written by those of `nodes` that `is_included` accepts.
fn values_written_by(nodes: &[Node], is_included: fn(&Node) -> bool) -> Vec<ValueId> {
    let mut values = Vec::new();
    for node in nodes.iter().filter(|node| is_included(node)) {
        values.extend(node.outputs.iter().map(|output| output.value));
    }
    values
}

/// The nodes of the joint graph that a call runs: those that its outputs need, and all that can fail, as they would
/// eagerly.
fn forward_graph(graph: &Graph, forward_nodes: usize) -> Graph {
    let mut wanted = values_written_by(&graph.nodes[..forward_nodes], |node| node.can_fail);
    wanted.extend(graph.outputs.iter().map(|output| output.operand.value));
    let nodes = Dependencies::of(graph, &wanted, &|_| false).cloned_nodes();
    Graph { nodes, values: graph.values.clone(), inputs: graph.inputs.clone(), outputs: graph.outputs.clone() }
}

impl CompiledBackward {
    /// Partitions the joint graph, and compiles the full backward pass. It also returns the forward graph, whose
    /// outputs are those of the trace, followed by the values to save.
    pub fn partition(
        trace: Trace,
        joint: JointGraph,
        state_ids: &[u64],
        rewrites: &[Arc<Rewrite>],
    ) -> Result<(Graph, Self)> {
        let graph = &trace.graph;
        let mut forward = forward_graph(graph, joint.forward_nodes);

        // A call saves the forward values that the full backward pass reads. A view is not saved, since that would copy
        // it. The backward pass takes the view again from the value behind it.
        let mut saved_values =
            values_written_by(&forward.nodes, |node| !matches!(node.op, Op::View(_) | Op::Barrier(_)));
        let mut can_be_saved = graph.table(false);
        saved_values.iter().for_each(|value| can_be_saved[value.index()] = true);
        let full_pass =
            Dependencies::of(graph, &values_of(&mut joint.gradients()), &|value| can_be_saved[value.index()]);
        saved_values.retain(|&value| full_pass.needs(value));
        for &value in &saved_values {
            forward.outputs.push(Output { operand: graph.whole(value), destination: Destination::Fresh });
        }

        // With several results, a later backward pass may need a value that the full one does not. It recomputes that
        // from the inputs, so all the inputs behind the results are saved too.
        let has_several_results = joint.result_operands.len() > 1;
        let behind_results = has_several_results
            .then(|| Dependencies::of(graph, &values_of(&mut joint.result_operands.iter()), &|_| false));
        let (mut saved_inputs, mut input_values) = (Vec::new(), Vec::new());
        for (&value, source) in graph.inputs.iter().zip(&trace.input_sources) {
            let is_needed = full_pass.needs(value) || behind_results.as_ref().is_some_and(|behind| behind.needs(value));
            match PlanInput::of(source, state_ids) {
                // A backward program has its own copy of each constant.
                None | Some(PlanInput::Constant(_)) => {}
                Some(input) if is_needed => {
                    saved_inputs.push(input);
                    input_values.push(value);
                }
                Some(_) => {}
            }
        }

        input_values.append(&mut saved_values);
        let saved_positions = input_values.into_iter().zip(0..).collect();
        let backward =
            Self { joint, saved_inputs, saved_positions, rewrites: rewrites.to_vec(), cache: Mutex::default() };
        if let Some(gradients) = &backward.joint.full {
            let program = Arc::new(backward.compile(&trace, gradients)?);
            backward.cache.lock().programs.insert(backward.joint.full_request(), program);
        }
        backward.cache.lock().trace = Some(trace);
        Ok((forward, backward))
    }

    /// The program of the full backward pass, unless some op has no derivative.
    pub fn full_program(&self) -> Option<Arc<BackwardProgram>> {
        self.cache.lock().programs.get(&self.joint.full_request()).cloned()
    }

    /// The memory that its trace and its programs hold, roughly.
    pub fn bytes(&self) -> usize {
        let BackwardCache { trace, programs } = &*self.cache.lock();
        let traced_ops = trace.as_ref().map_or(0, |trace| trace.graph.nodes.len());
        // A traced op has about three operands, and a value with its placeholder.
        let of_trace = traced_ops * (size_of::<Node>() + 5 * size_of::<Operand>());
        of_trace + programs.values().map(|backward| backward.program.main.bytes()).sum::<usize>()
    }

    /// Fetches the inputs of a call that its backward passes may read.
    pub fn save_inputs(&self, fetch: impl Fn(&PlanInput) -> Option<Tensor>) -> Vec<Option<Tensor>> {
        self.saved_inputs.iter().map(fetch).collect()
    }

    /// The backward pass of one call, from what [`Self::save_inputs`] returned and the values that the forward program
    /// saved.
    pub fn for_call(
        self: &Arc<Self>,
        mut saved: Vec<Option<Tensor>>,
        saved_values: impl Iterator<Item = Tensor>,
    ) -> Arc<dyn CompiledCall> {
        saved.extend(saved_values.map(Some));
        Arc::new(SavedCall { backward: self.clone(), saved })
    }

    /// The program for `request`, which is traced and compiled on first use.
    fn program_for(&self, request: BackwardRequest) -> Result<Arc<BackwardProgram>> {
        let BackwardCache { trace, programs } = &mut *self.cache.lock();
        if let Some(program) = programs.get(&request) {
            return Ok(program.clone());
        }
        let gradients = autograd::untaped(|| trace::resume(trace, || self.joint.trace_request(&request)))?;
        let program = Arc::new(self.compile(trace.as_ref().expect("nothing takes an open trace away"), &gradients)?);
        programs.insert(request, program.clone());
        Ok(program)
    }

    /// Builds the program that computes `gradients` from a call's saved tensors and the cotangents.
    fn compile(&self, trace: &Trace, gradients: &TracedGradients) -> Result<BackwardProgram> {
        let is_saved = |value| self.saved_positions.contains_key(&value);
        let dependencies = Dependencies::of(&trace.graph, &values_of(&mut gradient_operands(gradients)), &is_saved);
        let output = |operand: &Operand| Output { operand: operand.clone(), destination: Destination::Fresh };
        let mut graph = Graph {
            values: trace.graph.values.clone(),
            inputs: trace.graph.inputs.clone(),
            nodes: dependencies.cloned_nodes(),
            outputs: gradient_operands(gradients).map(output).collect(),
        };

        // A value that this graph reads, but whose node was left in the forward pass, becomes an input.
        let (mut input_sources, writers) = (trace.input_sources.clone(), graph.writers());
        for value in values_written_by(&trace.graph.nodes, |_| true) {
            if dependencies.needs(value) && writers[value.index()].is_none() {
                graph.inputs.push(value);
                input_sources.push(TraceInput::Saved);
            }
        }
        trace::inline_constants(&mut graph, &mut input_sources);
        let mut graph = rewrite::apply_all(&self.rewrites, graph)?;

        let mut inputs = Vec::new();
        for (old_position, &value) in passes::drop_unused_inputs(&mut graph).into_iter().zip(&graph.inputs) {
            let input = match (&input_sources[old_position], self.saved_positions.get(&value)) {
                (TraceInput::Constant(x), _) => BackwardInput::Constant(x.transfer(trace.device).in_op("compile")?),
                (TraceInput::Cotangent(result), _) => BackwardInput::Cotangent(*result),
                (_, Some(&position)) => BackwardInput::Saved(position),
                (_, None) => {
                    return Err(Error::invalid(
                        "backward",
                        format_args!("the derivative uses state that the call did not save; {REMEDY}"),
                    ));
                }
            };
            inputs.push((input, graph[value].clone()));
        }
        let gradient_devices = gradients.iter().map(|gradient| gradient.as_ref().map(|(_, device)| *device)).collect();
        let kind = |(input, _): &(BackwardInput, Spec)| match input {
            BackwardInput::Cotangent(_) => InputKind::Argument,
            BackwardInput::Saved(_) | BackwardInput::Constant(_) => InputKind::Other,
        };
        let kinds: Vec<_> = inputs.iter().map(kind).collect();
        let program = DeviceProgram::new(graph, &kinds, &trace.lines, trace.device)?;
        Ok(BackwardProgram { program, inputs, gradient_devices })
    }
}

/// One call of a compiled function, with the tensors that it saved for its backward pass.
struct SavedCall {
    backward: Arc<CompiledBackward>,
    saved: Vec<Option<Tensor>>,
}

impl SavedCall {
    fn differentiate(&self, cotangents: &[Option<Tensor>], gradients_of: GradientsOf) -> Result<Gradients> {
        // The engine enables gradients during a backward pass only for `create_graph`.
        require!(!is_grad_enabled(), "backward", "a compiled function has no second derivative; {REMEDY}");
        let request = BackwardRequest { has_cotangent: cotangents.iter().map(Option::is_some).collect(), gradients_of };
        let backward = self.backward.program_for(request)?;
        let mut inputs = Vec::with_capacity(backward.inputs.len());
        for (input, spec) in &backward.inputs {
            inputs.push(match input {
                BackwardInput::Saved(position) => self.saved[*position].clone(),
                BackwardInput::Constant(x) => Some(x.clone()),
                BackwardInput::Cotangent(result) => {
                    cotangents[*result].as_ref().map(|g| g.try_conform(spec)).transpose()?
                }
            });
        }

        let (program, mut gradients) = (&backward.program, Vec::new());
        program.allocate_outputs(0, &mut gradients)?;
        program.hoisted.append_results(&mut inputs, &|_| 0)?;
        program.main.run(&inputs, gradients.iter_mut())?;
        program.main.wait()?;
        program.views.restore(&inputs, &mut gradients)?;
        move_to_devices(&mut gradients, &backward.gradient_devices.iter().flatten().copied().collect::<Vec<_>>())?;
        let mut gradients = gradients.into_iter();
        Ok(backward.gradient_devices.iter().map(|device| device.and_then(|_| gradients.next())).collect())
    }
}

impl CompiledCall for SavedCall {
    fn input_gradients(&self, cotangents: &[Option<Tensor>]) -> Result<Gradients> {
        self.differentiate(cotangents, GradientsOf::Inputs)
    }

    fn result_gradients(&self, cotangents: &[Option<Tensor>]) -> Result<Gradients> {
        self.differentiate(cotangents, GradientsOf::Results)
    }
}
