//! A compiled function whose results are differentiated by its caller.
//!
//! The graph of the function and its backward pass is split in two programs, and what crosses between them is saved by
//! each call. A caller may use only some of the results, or want the gradient of one. Each such backward pass is traced
//! when it is first needed, and becomes a program of its own that reads the same saved values.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use sintered_ir::Spec;
use sintered_ir::graph::{Destination, Graph, Node, Operand, Output, ValueId};
use sintered_ir::op::Op;
use sintered_ir::passes;

use super::build::Source;
use super::joint::{Joint, Request, TracedGradients, Wanted};
use super::program::{Program, send_home};
use super::{Rewrite, rewrite};
use crate::autograd::{self, CompiledCall, Gradients};
use crate::error::{InOp, require};
use crate::trace::{self, Origin, Trace};
use crate::{Device, Error, Result, Tensor, is_grad_enabled};

const REMEDY: &str = "take that derivative inside the compiled function, or call the function eagerly";

pub(super) struct Derivative {
    joint: Joint,
    /// The function's inputs that each call holds on to.
    held: Vec<Source>,
    /// The position of each value in what a call keeps: first those inputs, and then what its program saves.
    kept: HashMap<ValueId, usize>,
    rewrites: Vec<Arc<Rewrite>>,
    passes: Mutex<Passes>,
}

struct Passes {
    /// The function's trace, which further backward passes are added to.
    trace: Option<Trace>,
    compiled: HashMap<Request, Arc<BackwardPass>>,
}

pub(super) struct BackwardPass {
    pub program: Program,
    feeds: Vec<(Feed, Spec)>,
    /// The device of each gradient. `None` where there is no gradient.
    homes: Vec<Option<Device>>,
}

/// Where an input of a backward program comes from.
enum Feed {
    Kept(usize),
    Constant(Tensor),
    Cotangent(usize),
}

/// The nodes that compute `wanted`, in order, and which values those read or write. The `given` ones need no node.
fn ancestry<'a>(
    graph: &Graph,
    wanted: impl IntoIterator<Item = &'a Operand>,
    given: impl Fn(ValueId) -> bool,
) -> (Vec<Node>, Vec<bool>) {
    let mut needed = graph.table(false);
    wanted.into_iter().for_each(|operand| needed[operand.value.index()] = true);
    let mut nodes = Vec::new();
    for node in graph.nodes.iter().rev() {
        if node.outputs.iter().any(|output| needed[output.value.index()] && !given(output.value)) {
            node.inputs.iter().for_each(|input| needed[input.value.index()] = true);
            nodes.push(node.clone());
        }
    }
    nodes.reverse();
    (nodes, needed)
}

impl Derivative {
    /// Gives the forward graph, whose outputs are those of the trace and then what is saved.
    pub fn split(trace: Trace, joint: Joint, state_ids: &[u64], rewrites: &[Arc<Rewrite>]) -> Result<(Graph, Self)> {
        let graph = &trace.graph;
        let checks = graph.nodes[..joint.forward_nodes].iter().filter(|node| node.can_fail);
        let outputs = graph.outputs.iter().map(|output| &output.operand);
        let (nodes, _) = ancestry(graph, outputs.chain(checks.flat_map(|node| &node.outputs)), |_| false);
        let mut forward =
            Graph { nodes, values: graph.values.clone(), inputs: graph.inputs.clone(), outputs: graph.outputs.clone() };

        // A view is made again, since saving it would copy it.
        let stores = |node: &&Node| !matches!(node.op, Op::View(_) | Op::Barrier(_));
        let stored: Vec<ValueId> =
            forward.nodes.iter().filter(stores).flat_map(|node| &node.outputs).map(|y| y.value).collect();
        let mut is_stored = graph.table(false);
        stored.iter().for_each(|value| is_stored[value.index()] = true);
        let (_, mut needed) = ancestry(graph, joint.gradients(), |value| is_stored[value.index()]);
        let saved: Vec<ValueId> = stored.into_iter().filter(|value| needed[value.index()]).collect();
        forward
            .outputs
            .extend(saved.iter().map(|&value| Output { operand: graph.whole(value), destination: Destination::Fresh }));

        // Another backward pass may need a value that the full one does not. It computes that again from the inputs.
        if joint.result_operands.len() > 1 {
            let (_, behind_results) = ancestry(graph, &joint.result_operands, |_| false);
            needed.iter_mut().zip(behind_results).for_each(|(needed, behind)| *needed |= behind);
        }
        let inputs = graph.inputs.iter().zip(&trace.origins).filter(|(input, _)| needed[input.index()]);
        let (held_values, held): (Vec<ValueId>, Vec<Source>) = inputs
            .filter_map(|(&input, origin)| Some((input, Source::of(origin, state_ids)?)))
            .filter(|(_, source)| !matches!(source, Source::Constant(_)))
            .unzip();

        let kept = held_values.into_iter().chain(saved).zip(0..).collect();
        let mut derivative = Self {
            joint,
            held,
            kept,
            rewrites: rewrites.to_vec(),
            passes: Mutex::new(Passes { trace: None, compiled: HashMap::default() }),
        };
        let full = derivative.joint.full.as_ref().map(|gradients| derivative.compile(&trace, gradients)).transpose()?;
        let compiled = full.map(|pass| (derivative.joint.full_request(), Arc::new(pass))).into_iter().collect();
        derivative.passes = Mutex::new(Passes { trace: Some(trace), compiled });
        Ok((forward, derivative))
    }

    /// The backward pass of all the results, unless some op has no derivative.
    pub fn full_pass(&self) -> Option<Arc<BackwardPass>> {
        self.passes.lock().compiled.get(&self.joint.full_request()).cloned()
    }

    /// The inputs of a call that its backward passes may read.
    pub fn hold(&self, fetch: impl Fn(&Source) -> Option<Tensor>) -> Vec<Option<Tensor>> {
        self.held.iter().map(fetch).collect()
    }

    /// The backward passes of the call that has held and saved these.
    pub fn call(
        self: &Arc<Self>,
        mut held: Vec<Option<Tensor>>,
        saved: impl Iterator<Item = Tensor>,
    ) -> Arc<dyn CompiledCall> {
        held.extend(saved.map(Some));
        Arc::new(Call { derivative: self.clone(), kept: held })
    }

    fn pass(&self, request: Request) -> Result<Arc<BackwardPass>> {
        let Passes { trace, compiled } = &mut *self.passes.lock();
        if let Some(pass) = compiled.get(&request) {
            return Ok(pass.clone());
        }
        let gradients = autograd::untaped(|| trace::resume(trace, || self.joint.trace_request(&request)))?;
        let pass = Arc::new(self.compile(trace.as_ref().expect("nothing takes an open trace away"), &gradients)?);
        compiled.insert(request, pass.clone());
        Ok(pass)
    }

    /// The program that computes `gradients` from what a call keeps.
    fn compile(&self, trace: &Trace, gradients: &TracedGradients) -> Result<BackwardPass> {
        let operands = || gradients.iter().flatten().map(|(operand, _)| operand);
        let (nodes, needed) = ancestry(&trace.graph, operands(), |value| self.kept.contains_key(&value));
        let outputs = operands().map(|operand| Output { operand: operand.clone(), destination: Destination::Fresh });
        let (values, inputs) = (trace.graph.values.clone(), trace.graph.inputs.clone());
        let mut graph = Graph { values, inputs, nodes, outputs: outputs.collect() };

        let (mut origins, writers) = (trace.origins.clone(), graph.writers());
        let written = trace.graph.nodes.iter().flat_map(|node| &node.outputs).map(|output| output.value);
        for saved in written.filter(|value| needed[value.index()] && writers[value.index()].is_none()) {
            graph.inputs.push(saved);
            origins.push(Origin::Saved);
        }
        trace::inline_constants(&mut graph, &mut origins);
        let mut graph = rewrite::apply_all(&self.rewrites, graph)?;

        let mut feeds = Vec::new();
        for (input, &value) in passes::drop_unused_inputs(&mut graph).into_iter().zip(&graph.inputs) {
            let feed = match (&origins[input], self.kept.get(&value)) {
                (Origin::Constant(x), _) => Feed::Constant(x.transfer(trace.device).in_op("compile")?),
                (Origin::Cotangent(position), _) => Feed::Cotangent(*position),
                (_, Some(&position)) => Feed::Kept(position),
                (_, None) => {
                    return Err(Error::invalid(
                        "backward",
                        format_args!("the derivative uses state that the call did not save; {REMEDY}"),
                    ));
                }
            };
            feeds.push((feed, graph[value].clone()));
        }
        let homes = gradients.iter().map(|gradient| gradient.as_ref().map(|(_, home)| *home)).collect();
        Ok(BackwardPass { program: Program::new(graph, &[], trace.device)?, feeds, homes })
    }
}

struct Call {
    derivative: Arc<Derivative>,
    kept: Vec<Option<Tensor>>,
}

impl Call {
    fn differentiate(&self, cotangents: &[Option<Tensor>], wanted: Wanted) -> Result<Gradients> {
        require!(!is_grad_enabled(), "backward", "a compiled function has no second derivative; {REMEDY}");
        let pass =
            self.derivative.pass(Request { seeded: cotangents.iter().map(Option::is_some).collect(), wanted })?;
        let feed = |(feed, spec): &(Feed, Spec)| match feed {
            Feed::Kept(position) => Ok(self.kept[*position].clone()),
            Feed::Constant(x) => Ok(Some(x.clone())),
            Feed::Cotangent(position) => cotangents[*position].as_ref().map(|g| g.try_conform(spec)).transpose(),
        };
        let mut inputs: Vec<_> = pass.feeds.iter().map(feed).collect::<Result<_>>()?;

        let (program, mut gradients) = (&pass.program, Vec::new());
        program.allocate(0, &mut gradients)?;
        program.prelude.append_results(&mut inputs, |_| 0)?;
        program.run(&inputs, gradients.iter_mut())?;
        program.wait()?;
        send_home(&mut gradients, &pass.homes.iter().flatten().copied().collect::<Vec<_>>())?;
        let mut gradients = gradients.into_iter();
        Ok(pass.homes.iter().map(|home| home.and_then(|_| gradients.next())).collect())
    }
}

impl CompiledCall for Call {
    fn input_gradients(&self, cotangents: &[Option<Tensor>]) -> Result<Gradients> {
        self.differentiate(cotangents, Wanted::Targets)
    }

    fn result_gradients(&self, cotangents: &[Option<Tensor>]) -> Result<Gradients> {
        self.differentiate(cotangents, Wanted::Results)
    }
}
