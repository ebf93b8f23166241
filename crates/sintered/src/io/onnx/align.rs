//! Lines up the graphs of traces at different sizes, so that they differ only in integers.
//!
//! A view that would change nothing leaves no node: `x.slice(..8)` is a slice at length 9, and `x` itself at length 6.
//! So the graphs are walked back from their outputs together. Where some have a view and others do not, those get one
//! that changes nothing. Any other difference is a branch or a loop on a size.

use foldhash::HashMap;

use super::graph::{Graph, Node, Port, Wire};
use crate::Tensor;

/// Why graphs do not line up, with the op of ours at which that shows.
pub(super) enum Mismatch {
    Ops(&'static str),
    /// A constant differs.
    HostTensor(&'static str),
}

/// Graphs that compute what these do, and have the same nodes and wiring. Nodes that no output needs are left out.
pub(super) fn align(graphs: &[&Graph]) -> Result<Vec<Graph>, Mismatch> {
    const RESULT: &str = "the result";
    let outline =
        |graph: &Graph| graph.outputs.iter().map(|(_, dtype, shape)| (*dtype, shape.len())).collect::<Vec<_>>();
    if graphs.iter().any(|graph| outline(graph) != outline(graphs[0])) {
        return Err(Mismatch::Ops(RESULT));
    }
    let runs = graphs.iter().map(|graph| runs_of_views(graph)).collect();
    let mut walk = Walk { graphs, runs, rows: Vec::new(), found: HashMap::default() };
    let mut outputs = Vec::new();
    for output in 0..graphs[0].outputs.len() {
        outputs.push(walk.locate(graphs.iter().map(|graph| &graph.outputs[output].0).collect(), "", RESULT)?);
    }
    let mut next = 0;
    while next < walk.rows.len() {
        walk.connect(next)?;
        next += 1;
    }
    Ok(walk.finish(&outputs))
}

/// Whether two constants have the same value.
pub(super) fn equal(a: &Tensor, b: &Tensor) -> bool {
    a.address() == b.address() || ((a.dtype(), a.shape()) == (b.dtype(), b.shape()) && a.to_bytes() == b.to_bytes())
}

fn is_view(node: &Node) -> bool {
    matches!(node.op, "Slice" | "Reshape" | "Expand" | "Pad")
}

/// For each node, how many views in a row end in it.
fn runs_of_views(graph: &Graph) -> Vec<usize> {
    let mut runs: Vec<usize> = Vec::new();
    for node in &graph.nodes {
        runs.push(if is_view(node) { 1 + node.inputs[0].port().map_or(0, |port| runs[port.node]) } else { 0 });
    }
    runs
}

/// The parameters with which `view` would leave a value of `shape` as it is.
fn idle_parameters(view: &Node, shape: &[usize]) -> Option<Vec<Wire>> {
    Some(match view.op {
        "Slice" => {
            let axis = view.inputs[3].as_sizes()[0] as usize;
            [0, *shape.get(axis)?, axis, 1].map(|size| Wire::sizes([size])).into()
        }
        "Pad" => vec![Wire::Sizes(vec![0; 2 * shape.len()]), view.inputs[2].clone()],
        _ => vec![Wire::sizes(shape.iter().copied())],
    })
}

/// One node of every aligned graph.
struct Row<'a> {
    /// The node as some graph has it.
    model: &'a Node,
    /// For each graph, the wire at which the walk stands.
    wires: Vec<&'a Wire>,
    /// For each graph, the node that this wire comes from, or `None` if the graph lacks this view.
    own: Vec<Option<&'a Node>>,
    /// For each input, what each graph reads. Ports count rows.
    inputs: Vec<Vec<Wire>>,
}

/// What tells apart the wires at which the walk may stand in one graph.
#[derive(PartialEq, Eq, Hash)]
enum Position {
    Node(usize),
    /// A wire that a view is to be put on.
    After(*const Wire),
}

struct Walk<'a> {
    graphs: &'a [&'a Graph],
    runs: Vec<Vec<usize>>,
    rows: Vec<Row<'a>>,
    found: HashMap<Vec<Position>, usize>,
}

impl<'a> Walk<'a> {
    /// What each aligned graph has in place of its one of `wires`, which an op `reader` reads.
    fn locate(&mut self, mut wires: Vec<&'a Wire>, reader: &str, origin: &'static str) -> Result<Vec<Wire>, Mismatch> {
        loop {
            let Some(model) = self.leader(&wires) else { return leaves(&wires, origin) };
            let own = self.matching(model, &wires)?;
            // Of reshapes in a row, only the last matters.
            if reader == "Reshape" && model.op == "Reshape" {
                wires = wires.iter().zip(own).map(|(&wire, own)| own.map_or(wire, |node| &node.inputs[0])).collect();
                continue;
            }
            let port_of = |(wire, own): (&&Wire, &Option<&Node>)| own.and(wire.port());
            let ports: Vec<_> = wires.iter().zip(&own).map(port_of).collect();
            let output = ports.iter().flatten().next().map_or(0, |port| port.output);
            if ports.iter().flatten().any(|port| port.output != output) {
                return Err(Mismatch::Ops(origin));
            }
            let position = |(port, &wire): (&Option<Port>, &&Wire)| {
                port.map_or(Position::After(wire), |port| Position::Node(port.node))
            };
            let node = *self.found.entry(ports.iter().zip(&wires).map(position).collect()).or_insert(self.rows.len());
            if node == self.rows.len() {
                self.rows.push(Row { model, wires, own, inputs: Vec::new() });
            }
            return Ok(vec![Wire::Port(Port { node, output }); self.graphs.len()]);
        }
    }

    /// Among the nodes that `wires` come from, the one that ends the longest run of views.
    fn leader(&self, wires: &[&Wire]) -> Option<&'a Node> {
        let ports = wires.iter().enumerate().filter_map(|(graph, wire)| Some((graph, wire.port()?.node)));
        let (graph, node) = ports.rev().max_by_key(|&(graph, node)| self.runs[graph][node])?;
        Some(&self.graphs[graph].nodes[node])
    }

    /// The nodes that `wires` come from, where they are like `model`. Only a view may be missing.
    fn matching(&self, model: &Node, wires: &[&Wire]) -> Result<Vec<Option<&'a Node>>, Mismatch> {
        let is_alike = |node: &&Node| {
            let same_op =
                (node.op, &node.attributes, node.inputs.len()) == (model.op, &model.attributes, model.inputs.len());
            same_op && (node.op != "Slice" || node.inputs[3].as_sizes() == model.inputs[3].as_sizes())
        };
        let source =
            |(graph, wire): (&&'a Graph, &&Wire)| wire.port().map(|port| &graph.nodes[port.node]).filter(is_alike);
        let own: Vec<_> = self.graphs.iter().zip(wires).map(source).collect();
        if is_view(model) || own.iter().all(Option::is_some) { Ok(own) } else { Err(Mismatch::Ops(model.origin)) }
    }

    /// Finds the inputs of a row, which may add further rows.
    fn connect(&mut self, index: usize) -> Result<(), Mismatch> {
        let Row { model, ref wires, ref own, .. } = self.rows[index];
        let (wires, own) = (wires.clone(), own.clone());
        let mut parameters = Vec::new();
        for ((graph, wire), own) in self.graphs.iter().zip(&wires).zip(&own) {
            let idle = || graph.shape_of(wire).and_then(|shape| idle_parameters(model, shape));
            parameters.push(if own.is_some() { Vec::new() } else { idle().ok_or(Mismatch::Ops(model.origin))? });
        }
        for input in 0..model.inputs.len() {
            let read = |graph: usize| own[graph].map(|node| &node.inputs[input]);
            let located = if is_view(model) && input > 0 {
                let parameter = |graph: usize| read(graph).unwrap_or_else(|| &parameters[graph][input - 1]);
                leaves(&(0..wires.len()).map(parameter).collect::<Vec<_>>(), model.origin)?
            } else {
                let operands = (0..wires.len()).map(|graph| read(graph).unwrap_or(wires[graph])).collect();
                self.locate(operands, model.op, model.origin)?
            };
            self.rows[index].inputs.push(located);
        }
        Ok(())
    }

    fn finish(self, outputs: &[Vec<Wire>]) -> Vec<Graph> {
        // From a row to its inputs no graph moves on and at least one moves back, so this order has inputs first.
        let depth =
            |row: &Row<'_>| row.wires.iter().filter_map(|wire| wire.port()).map(|port| port.node + 1).sum::<usize>();
        let mut order: Vec<_> = self.rows.iter().map(depth).zip(0..).collect();
        order.sort_unstable();
        let mut moved = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &(_, row))| moved[row] = place);
        let renumbered = |wire: &Wire| match wire {
            Wire::Port(port) => Wire::Port(Port { node: moved[port.node], ..*port }),
            leaf => leaf.clone(),
        };

        let aligned = |(index, graph): (usize, &&Graph)| {
            let mut out = Graph { inputs: graph.inputs.clone(), ..Graph::default() };
            for row in order.iter().map(|&(_, row)| &self.rows[row]) {
                let inputs = row.inputs.iter().map(|input| renumbered(&input[index])).collect();
                let results = out.add(row.model.on(inputs));
                for (output, result) in results.iter().enumerate() {
                    let old = match (row.own[index], row.wires[index]) {
                        (Some(_), &Wire::Port(port)) => Wire::Port(Port { output, ..port }),
                        (_, unchanged) => unchanged.clone(),
                    };
                    graph.shape_of(&old).into_iter().for_each(|shape| out.note_shape(result, shape));
                }
            }
            let results = outputs.iter().zip(&graph.outputs);
            out.outputs =
                results.map(|(wires, (_, dtype, shape))| (renumbered(&wires[index]), *dtype, shape.clone())).collect();
            out
        };
        self.graphs.iter().enumerate().map(aligned).collect()
    }
}

/// Inputs and constants, which may differ only in their integers and single numbers.
fn leaves(wires: &[&Wire], origin: &'static str) -> Result<Vec<Wire>, Mismatch> {
    for &wire in wires {
        match (wires[0], wire) {
            (Wire::Absent, Wire::Absent) => {}
            (Wire::Input(a), Wire::Input(b)) if a == b => {}
            (Wire::Sizes(a), Wire::Sizes(b)) if a.len() == b.len() => {}
            (Wire::Number(a), Wire::Number(b)) if a.kind() == b.kind() => {}
            (Wire::Tensor(a, _), Wire::Tensor(b, _)) if equal(a, b) => {}
            (Wire::Tensor(_, None), Wire::Tensor(..) | Wire::Number(_)) | (Wire::Number(_), Wire::Tensor(_, None)) => {
                return Err(Mismatch::HostTensor(origin));
            }
            _ => return Err(Mismatch::Ops(origin)),
        }
    }
    Ok(wires.iter().map(|&wire| wire.clone()).collect())
}
