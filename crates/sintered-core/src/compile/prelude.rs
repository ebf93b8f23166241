//! The part of a plan that depends only on constants and, in inference, on weights: above all their packed copies.
//!
//! It is cut into independent pieces. All the plans that need a piece share it, whatever shapes or function they are
//! for, so a weight is packed once. A piece runs again when one of its inputs has changed.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use sintered_ir::Spec;
use sintered_ir::graph::{Destination, Graph, Node, Operand, Output, ValueId};
use sintered_ir::op::Op;
use sintered_ir::plan::Plan;

use super::program::Stage;
use crate::error::InOp;
use crate::{Device, Result, Tensor};

/// An input that rarely changes, and what it is known by in every plan.
#[derive(Clone)]
pub(super) enum Stable {
    /// The cell with this id.
    State(u64),
    Constant(Tensor),
}

pub(super) struct Prelude {
    parts: Vec<Part>,
    results: usize,
}

/// One plan's use of a piece.
struct Part {
    piece: Arc<Piece>,
    /// The positions of the piece's inputs among the program's, and of its outputs among the prelude's results.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
}

struct Piece {
    stage: Stage,
    device: Device,
    /// Held so that no other constant takes the address that one of them is known by.
    _inputs: Vec<Stable>,
    /// The versions of its inputs when it last ran, and what it gave.
    known: Mutex<Option<(Vec<u64>, Vec<Tensor>)>>,
}

/// The pieces that some plan still holds, by their fingerprints.
static PIECES: LazyLock<Mutex<HashMap<u64, Weak<Piece>>>> = LazyLock::new(Mutex::default);

impl Prelude {
    pub fn new(graph: &Graph, stable: &[Option<Stable>], device: Device) -> Result<Self> {
        let input_positions: HashMap<ValueId, usize> = graph.inputs.iter().copied().zip(0..).collect();
        let output_positions: HashMap<ValueId, usize> =
            graph.outputs.iter().map(|y| y.operand.value).zip(0..).collect();
        let mut parts = Vec::new();
        for nodes in connected_nodes(graph) {
            let (piece, originals) = extract(graph, &nodes, |value| output_positions.contains_key(&value));
            let inputs: Vec<usize> =
                piece.inputs.iter().map(|input| input_positions[&originals[input.index()]]).collect();
            let outputs = piece.outputs.iter().map(|y| output_positions[&originals[y.operand.value.index()]]).collect();
            let sources = inputs.iter().filter_map(|&input| stable[input].clone()).collect();
            parts.push(Part { piece: Piece::shared(piece, sources, device)?, inputs, outputs });
        }
        PIECES.lock().retain(|_, piece| piece.strong_count() > 0);
        Ok(Self { parts, results: graph.outputs.len() })
    }

    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.parts.iter().map(|part| &part.piece.stage.plan)
    }

    /// Appends its results to a program's `inputs`. `version` must differ whenever a stable input does.
    pub fn append_results(&self, inputs: &mut Vec<Option<Tensor>>, version: impl Fn(usize) -> u64) -> Result<()> {
        let first = inputs.len();
        inputs.resize(first + self.results, None);
        for Part { piece, inputs: reads, outputs } in &self.parts {
            let versions = || reads.iter().map(|&input| version(input));
            let mut known = piece.known.lock();
            if !known.as_ref().is_some_and(|(last, _)| last.iter().copied().eq(versions())) {
                // The old results go first, so that the new ones can take their memory.
                *known = None;
                let results = piece.run(&reads.iter().map(|&input| inputs[input].clone()).collect::<Vec<_>>())?;
                *known = Some((versions().collect(), results));
            }
            for (result, &output) in known.iter().flat_map(|(_, results)| results).zip(outputs) {
                inputs[first + output] = Some(result.clone());
            }
        }
        Ok(())
    }
}

impl Piece {
    /// The piece that computes `graph` from these inputs: that of another plan, if one has it.
    fn shared(graph: Graph, inputs: Vec<Stable>, device: Device) -> Result<Arc<Self>> {
        let fingerprint = fingerprint(&graph, &inputs, device);
        if let Some(piece) = PIECES.lock().get(&fingerprint).and_then(Weak::upgrade) {
            return Ok(piece);
        }
        let piece =
            Arc::new(Self { stage: Stage::new(graph, device)?, device, _inputs: inputs, known: Mutex::new(None) });
        PIECES.lock().insert(fingerprint, Arc::downgrade(&piece));
        Ok(piece)
    }

    fn run(&self, inputs: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
        let allocate = |spec: &Spec| Tensor::allocate(spec.clone(), self.device).in_op("compile");
        let mut results: Vec<Tensor> = self.stage.output_specs().map(allocate).collect::<Result<_>>()?;
        self.stage.run(inputs, results.iter_mut())?;
        Ok(results)
    }
}

/// Equal for two pieces that give the same results.
fn fingerprint(graph: &Graph, inputs: &[Stable], device: Device) -> u64 {
    let state = &mut foldhash::quality::FixedState::default().build_hasher();
    (device, &graph.values).hash(state);
    for input in inputs {
        match input {
            Stable::State(id) => (true, *id).hash(state),
            Stable::Constant(x) => (false, x.address() as u64).hash(state),
        }
    }
    for node in &graph.nodes {
        match &node.op {
            // The rest of the op names the product's other factor, whose shape makes no difference.
            Op::Pack(pack) => pack.packing.hash(state),
            op => op.hash(state),
        }
        (&node.inputs, &node.outputs).hash(state);
    }
    graph.outputs.iter().for_each(|output| output.operand.hash(state));
    state.finish()
}

/// The graph's nodes in groups, of which none reads what another writes. It finds them by union-find.
fn connected_nodes(graph: &Graph) -> Vec<Vec<&Node>> {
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

/// These nodes as a graph of their own, and for each of its values the one that it is in `graph`.
fn extract(graph: &Graph, nodes: &[&Node], is_output: impl Fn(ValueId) -> bool) -> (Graph, Vec<ValueId>) {
    let (mut piece, mut originals) = (Graph::default(), Vec::new());
    let mut renamed: HashMap<ValueId, ValueId> = HashMap::default();
    for &node in nodes {
        let mut node = node.clone();
        let mut rename = |operand: &mut Operand, create: fn(&mut Graph, Spec) -> Operand| {
            operand.value = *renamed.entry(operand.value).or_insert_with(|| {
                originals.push(operand.value);
                create(&mut piece, graph[operand.value].clone()).value
            });
        };
        node.inputs.iter_mut().for_each(|input| rename(input, Graph::add_input));
        node.outputs.iter_mut().for_each(|output| rename(output, Graph::new_value));
        for output in node.outputs.iter().filter(|output| is_output(originals[output.value.index()])) {
            piece.outputs.push(Output { operand: piece.whole(output.value), destination: Destination::Fresh });
        }
        piece.nodes.push(node);
    }
    (piece, originals)
}
