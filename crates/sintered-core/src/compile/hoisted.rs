//! The hoisted part of a plan: the work that depends only on *invariant* inputs, which are constants and, in inference,
//! weights. Most of it is packing weights for the matmul kernels.
//!
//! It is split into independent subgraphs, whose results are cached until one of their inputs changes. A subgraph is
//! shared by all the plans that need it, whatever shapes or function they are for, so each weight is packed only once.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use sintered_ir::Spec;
use sintered_ir::graph::{Destination, Graph, Node, Operand, Output, ValueId};
use sintered_ir::op::Op;
use sintered_ir::plan::Plan;

use super::kernel_lines::KernelLines;
use super::plan_runner::PlanRunner;
use crate::error::InOp;
use crate::{Device, Result, Tensor};

/// An input that rarely or never changes, named so that it can be recognised in any plan.
#[derive(Clone)]
pub(super) enum InvariantInput {
    /// The cell with this id.
    State(u64),
    /// This tensor, which is recognised by its address.
    Constant(Tensor),
}

/// One plan's hoisted work.
pub(super) struct HoistedPart {
    uses: Vec<SubgraphUse>,
    result_count: usize,
}

/// One plan's use of a subgraph.
struct SubgraphUse {
    subgraph: Arc<SharedSubgraph>,
    /// The positions of the subgraph's inputs among the program's inputs.
    inputs: Vec<usize>,
    /// The positions of the subgraph's outputs among the hoisted part's results.
    outputs: Vec<usize>,
}

struct SharedSubgraph {
    runner: PlanRunner,
    device: Device,
    /// These keep the constants alive, so that no other tensor can take the address of one.
    _inputs: Vec<InvariantInput>,
    cached: Mutex<Option<CachedResults>>,
}

/// What a subgraph computed when it last ran, and the versions that its inputs had then.
struct CachedResults {
    versions: Vec<u64>,
    results: Vec<Tensor>,
}

/// The subgraphs that some plan still uses, by their fingerprints.
static SUBGRAPHS: LazyLock<Mutex<HashMap<u64, Weak<SharedSubgraph>>>> = LazyLock::new(Mutex::default);

impl HoistedPart {
    pub fn new(graph: &Graph, invariants: &[Option<InvariantInput>], device: Device) -> Result<Self> {
        let input_positions: HashMap<ValueId, usize> = graph.inputs.iter().copied().zip(0..).collect();
        let output_positions: HashMap<ValueId, usize> =
            graph.outputs.iter().map(|y| y.operand.value).zip(0..).collect();
        let mut uses = Vec::new();
        for nodes in connected_components(graph) {
            let (subgraph, originals) = extract(graph, &nodes, |value| output_positions.contains_key(&value));
            let inputs: Vec<usize> =
                subgraph.inputs.iter().map(|input| input_positions[&originals[input.index()]]).collect();
            let outputs =
                subgraph.outputs.iter().map(|y| output_positions[&originals[y.operand.value.index()]]).collect();
            let sources = inputs.iter().filter_map(|&input| invariants[input].clone()).collect();
            uses.push(SubgraphUse { subgraph: SharedSubgraph::shared(subgraph, sources, device)?, inputs, outputs });
        }
        SUBGRAPHS.lock().retain(|_, subgraph| subgraph.strong_count() > 0);
        Ok(Self { uses, result_count: graph.outputs.len() })
    }

    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.uses.iter().map(|part| &part.subgraph.runner.plan)
    }

    /// The address and the bytes of each subgraph's results. Packed weights are left out, since they depend on no shape.
    pub fn held_memory(&self) -> impl Iterator<Item = (usize, usize)> {
        self.uses.iter().filter_map(|SubgraphUse { subgraph, .. }| {
            let packs = subgraph.runner.plan.graph.nodes.iter().any(|node| matches!(node.op, Op::Pack(_)));
            (!packs).then(|| (Arc::as_ptr(subgraph).addr(), subgraph.runner.output_specs().map(Spec::bytes).sum()))
        })
    }

    /// Appends the results to the program's `inputs`, and first recomputes those that are out of date. `version` takes
    /// the position of an input, and must return another number whenever that input has changed.
    pub fn append_results(&self, inputs: &mut Vec<Option<Tensor>>, version: &dyn Fn(usize) -> u64) -> Result<()> {
        let first = inputs.len();
        inputs.resize(first + self.result_count, None);
        for SubgraphUse { subgraph, inputs: positions, outputs } in &self.uses {
            let versions = || positions.iter().map(|&input| version(input));
            let mut cached = subgraph.cached.lock();
            let is_up_to_date = cached.as_ref().is_some_and(|cached| cached.versions.iter().copied().eq(versions()));
            if !is_up_to_date {
                // The old results are dropped first, so that the new ones can reuse their memory.
                *cached = None;
                let results =
                    subgraph.run(&positions.iter().map(|&input| inputs[input].clone()).collect::<Vec<_>>())?;
                *cached = Some(CachedResults { versions: versions().collect(), results });
            }
            let results = cached.as_ref().map_or(&[][..], |cached| &cached.results);
            for (result, &output) in results.iter().zip(outputs) {
                inputs[first + output] = Some(result.clone());
            }
        }
        Ok(())
    }
}

impl SharedSubgraph {
    /// The subgraph that computes `graph` from `inputs`. It is another plan's, if one has it already.
    fn shared(graph: Graph, inputs: Vec<InvariantInput>, device: Device) -> Result<Arc<Self>> {
        let fingerprint = fingerprint(&graph, &inputs, device);
        if let Some(subgraph) = SUBGRAPHS.lock().get(&fingerprint).and_then(Weak::upgrade) {
            return Ok(subgraph);
        }
        let subgraph = Arc::new(Self {
            runner: PlanRunner::new(graph, KernelLines::default(), device)?,
            device,
            _inputs: inputs,
            cached: Mutex::new(None),
        });
        SUBGRAPHS.lock().insert(fingerprint, Arc::downgrade(&subgraph));
        Ok(subgraph)
    }

    fn run(&self, inputs: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
        let mut results = Vec::new();
        for spec in self.runner.output_specs() {
            results.push(Tensor::allocate(spec.clone(), self.device).in_op("compile")?);
        }
        self.runner.run(inputs, results.iter_mut())?;
        Ok(results)
    }
}

/// A hash that is equal for two subgraphs that compute the same results.
fn fingerprint(graph: &Graph, inputs: &[InvariantInput], device: Device) -> u64 {
    let state = &mut foldhash::quality::FixedState::default().build_hasher();
    (device, &graph.values).hash(state);
    for input in inputs {
        match input {
            InvariantInput::State(id) => (true, *id).hash(state),
            InvariantInput::Constant(x) => (false, x.address() as u64).hash(state),
        }
    }
    for node in &graph.nodes {
        match &node.op {
            // The rest of a `Pack` describes the matmul's other operand, whose shape does not affect the packed weight.
            Op::Pack(pack) => pack.packing.hash(state),
            op => op.hash(state),
        }
        (&node.inputs, &node.outputs).hash(state);
    }
    graph.outputs.iter().for_each(|output| output.operand.hash(state));
    state.finish()
}

/// The graph's nodes, grouped so that no group reads what another writes. It finds the groups by union-find.
fn connected_components(graph: &Graph) -> Vec<Vec<&Node>> {
    fn root(parents: &mut [usize], mut node: usize) -> usize {
        while parents[node] != node {
            parents[node] = parents[parents[node]];
            node = parents[node];
        }
        node
    }

    let writers = graph.writers();
    let mut parents: Vec<usize> = (0..graph.nodes.len()).collect();
    for (position, node) in graph.nodes.iter().enumerate() {
        for writer in node.inputs.iter().filter_map(|input| writers[input.value.index()]) {
            let earlier = root(&mut parents, writer);
            parents[earlier] = position;
        }
    }
    let mut groups = vec![Vec::new(); graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate() {
        groups[root(&mut parents, position)].push(node);
    }
    groups.retain(|group| !group.is_empty());
    groups
}

/// Copies `nodes` into a graph of their own. It also returns, for each value of the new graph, its id in `graph`.
fn extract(graph: &Graph, nodes: &[&Node], is_output: impl Fn(ValueId) -> bool) -> (Graph, Vec<ValueId>) {
    let (mut subgraph, mut originals) = (Graph::default(), Vec::new());
    let mut renamed: HashMap<ValueId, ValueId> = HashMap::default();
    for &node in nodes {
        let mut node = node.clone();
        let mut rename = |operand: &mut Operand, create: fn(&mut Graph, Spec) -> Operand| {
            operand.value = *renamed.entry(operand.value).or_insert_with(|| {
                originals.push(operand.value);
                create(&mut subgraph, graph[operand.value].clone()).value
            });
        };
        node.inputs.iter_mut().for_each(|input| rename(input, Graph::add_input));
        node.outputs.iter_mut().for_each(|output| rename(output, Graph::new_value));
        for output in node.outputs.iter().filter(|output| is_output(originals[output.value.index()])) {
            subgraph.outputs.push(Output { operand: subgraph.whole(output.value), destination: Destination::Fresh });
        }
        subgraph.nodes.push(node);
    }
    (subgraph, originals)
}
