//! Aligning the graphs of traces at different sizes, so that they have the same nodes and differ only in integers.
//!
//! A view that would change nothing leaves no node: `x.slice(..8)` is a slice at length 9, and `x` itself at length 6.
//! So where some graphs have a view and others do not, those get one that changes nothing:
//!
//! ```text
//! length = 9:   Exp(Slice(x, 0..8))      becomes      Exp(Slice(x, 0..8))
//! length = 6:   Exp(x)                                Exp(Slice(x, 0..6))
//! ```
//!
//! Any other difference is a branch or a loop on a size. All graphs are walked together, back from their outputs, so
//! nodes that no output needs are left out.

use foldhash::HashMap;
use sintered_core::internal::sorting;

use crate::Tensor;
use crate::io::onnx::graph::{GraphOutput, NodeOutput, OnnxGraph, OnnxNode, OnnxValue, SliceParameters};

/// What errors name in place of an op, for a difference in the results themselves.
pub(super) const THE_RESULT: &str = "the result";

/// Why graphs cannot be aligned, with the op of ours at which that shows.
pub(super) enum TraceMismatch {
    OtherOps(&'static str),
    OtherConstant(&'static str),
}

/// For each graph, the value that it has at one place in the aligned graphs. The nodes that these values come from are
/// positions in [`Alignment::nodes`].
type AlignedValues = Vec<OnnxValue>;

/// Which nodes of several graphs correspond.
pub(super) struct Alignment<'a> {
    graphs: &'a [&'a OnnxGraph],
    /// For each node of each graph, how many views in a row end in it.
    view_chain_lengths: Vec<Vec<usize>>,
    /// In the order in which the walk has reached them.
    nodes: Vec<AlignedNode<'a>>,
    node_by_counterparts: HashMap<Vec<CounterpartKey>, usize>,
    outputs: Vec<AlignedValues>,
}

/// A node that every aligned graph will have.
struct AlignedNode<'a> {
    /// The node as some graph has it, which gives its op and attributes.
    template: &'a OnnxNode,
    /// One for each graph.
    counterparts: Vec<Counterpart<'a>>,
    inputs: Vec<AlignedValues>,
}

/// What one graph has in the place of an [`AlignedNode`].
#[derive(Clone, Copy)]
struct Counterpart<'a> {
    value: &'a OnnxValue,
    /// The node that computes `value`. It is `None` if the graph lacks this view, which is then to be put on `value`.
    node: Option<&'a OnnxNode>,
}

/// Identifies a [`Counterpart`] within its graph.
#[derive(PartialEq, Eq, Hash)]
enum CounterpartKey {
    Node(usize),
    MissingViewOf(*const OnnxValue),
}

impl<'a> Alignment<'a> {
    pub fn find(graphs: &'a [&'a OnnxGraph]) -> Result<Self, TraceMismatch> {
        let mut view_chain_lengths = Vec::new();
        for graph in graphs {
            if !have_like_outputs(graph, graphs[0]) {
                return Err(TraceMismatch::OtherOps(THE_RESULT));
            }
            view_chain_lengths.push(count_views_in_a_row(graph));
        }
        let node_by_counterparts = HashMap::default();
        let mut alignment =
            Self { graphs, view_chain_lengths, nodes: Vec::new(), node_by_counterparts, outputs: Vec::new() };

        for index in 0..graphs[0].outputs.len() {
            let aligned = alignment.align_values(output_values(graphs, index), false, THE_RESULT)?;
            alignment.outputs.push(aligned);
        }
        // Aligning a node's inputs adds the nodes that they come from, so this is a breadth-first search.
        let mut next = 0;
        while next < alignment.nodes.len() {
            alignment.align_inputs(next)?;
            next += 1;
        }
        Ok(alignment)
    }

    /// Aligns one value of each graph, which `source_op` reads.
    fn align_values(
        &mut self,
        mut values: Vec<&'a OnnxValue>,
        is_read_by_reshape: bool,
        source_op: &'static str,
    ) -> Result<AlignedValues, TraceMismatch> {
        while let Some(template) = self.choose_template(&values) {
            let counterparts = self.counterparts(template, &values)?;
            // Of reshapes in a row only the last matters, so the others are stepped over.
            let is_redundant = is_read_by_reshape && template.op == "Reshape";
            if !is_redundant {
                let output = self.find_or_add_node(template, counterparts).ok_or(TraceMismatch::OtherOps(source_op))?;
                return Ok(vec![OnnxValue::Computed(output); self.graphs.len()]);
            }
            for (graph, counterpart) in counterparts.iter().enumerate() {
                if let Some(reshape) = counterpart.node {
                    values[graph] = &reshape.inputs[0];
                }
            }
        }
        align_leaves(&values, source_op)
    }

    /// Among the nodes that `values` come from, the first that ends the longest chain of views, since a graph with a
    /// shorter chain may lack that view. `None` if they are all inputs or constants.
    fn choose_template(&self, values: &[&OnnxValue]) -> Option<&'a OnnxNode> {
        let mut template = None;
        let mut longest_chain = 0;
        for (graph, value) in values.iter().enumerate() {
            let Some(NodeOutput { node, .. }) = value.producer() else { continue };
            let chain = self.view_chain_lengths[graph][node];
            if template.is_none() || chain > longest_chain {
                template = Some(&self.graphs[graph].nodes[node]);
                longest_chain = chain;
            }
        }
        template
    }

    /// What each graph has for `template` at its one of `values`. Only a view may be missing.
    fn counterparts(
        &self,
        template: &OnnxNode,
        values: &[&'a OnnxValue],
    ) -> Result<Vec<Counterpart<'a>>, TraceMismatch> {
        let mut counterparts = Vec::new();
        for (graph, &value) in values.iter().enumerate() {
            let producer = value.producer().map(|output| &self.graphs[graph].nodes[output.node]);
            let node = producer.filter(|node| is_same_op(node, template));
            if node.is_none() && !is_view(template) {
                return Err(TraceMismatch::OtherOps(template.source_op));
            }
            counterparts.push(Counterpart { value, node });
        }
        Ok(counterparts)
    }

    /// The output of the aligned node that has these counterparts. `None` if the graphs read different outputs of it.
    fn find_or_add_node(&mut self, template: &'a OnnxNode, counterparts: Vec<Counterpart<'a>>) -> Option<NodeOutput> {
        let mut key = Vec::new();
        let mut output_index = None;
        for counterpart in &counterparts {
            if counterpart.node.is_some()
                && let Some(NodeOutput { node, index }) = counterpart.value.producer()
            {
                if *output_index.get_or_insert(index) != index {
                    return None;
                }
                key.push(CounterpartKey::Node(node));
            } else {
                key.push(CounterpartKey::MissingViewOf(counterpart.value));
            }
        }
        let node = *self.node_by_counterparts.entry(key).or_insert(self.nodes.len());
        if node == self.nodes.len() {
            self.nodes.push(AlignedNode { template, counterparts, inputs: Vec::new() });
        }
        Some(NodeOutput { node, index: output_index.unwrap_or(0) })
    }

    /// Aligns the inputs of the aligned node at `index`.
    fn align_inputs(&mut self, index: usize) -> Result<(), TraceMismatch> {
        let template = self.nodes[index].template;
        let counterparts = self.nodes[index].counterparts.clone();
        if is_view(template) {
            self.nodes[index].inputs = self.align_view_inputs(template, &counterparts)?;
            return Ok(());
        }
        for input in 0..template.inputs.len() {
            let aligned = self.align_values(operands(&counterparts, input), false, template.source_op)?;
            self.nodes[index].inputs.push(aligned);
        }
        Ok(())
    }

    /// A view's first input is the value that it views, and the rest are constant parameters.
    fn align_view_inputs(
        &mut self,
        view: &OnnxNode,
        counterparts: &[Counterpart<'a>],
    ) -> Result<Vec<AlignedValues>, TraceMismatch> {
        let mut parameters_by_graph = Vec::new();
        for (graph, counterpart) in counterparts.iter().enumerate() {
            parameters_by_graph.push(match counterpart.node {
                Some(own_view) => own_view.inputs[1..].to_vec(),
                None => identity_parameters(view, self.graphs[graph].shape_of(counterpart.value))
                    .ok_or(TraceMismatch::OtherOps(view.source_op))?,
            });
        }
        let mut inputs = vec![self.align_values(operands(counterparts, 0), view.op == "Reshape", view.source_op)?];
        for position in 0..view.inputs.len() - 1 {
            let mut values = Vec::new();
            for parameters in &parameters_by_graph {
                values.push(&parameters[position]);
            }
            inputs.push(align_leaves(&values, view.source_op)?);
        }
        Ok(inputs)
    }

    /// Graphs that compute what the given ones do, and have the same nodes and edges.
    pub fn into_graphs(self) -> Vec<OnnxGraph> {
        let order = self.topological_order();
        let new_positions = sintered_ir::inverse(&order);
        let mut graphs = Vec::new();
        for graph in 0..self.graphs.len() {
            graphs.push(self.build_graph(graph, &order, &new_positions));
        }
        graphs
    }

    /// An order of the aligned nodes in which each comes after its inputs.
    ///
    /// From a node to one of its inputs, no graph's position moves forward and at least one moves back. So it is enough
    /// to sort by the sum of the positions.
    fn topological_order(&self) -> Vec<usize> {
        let mut position_sums = vec![0; self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            for counterpart in &node.counterparts {
                position_sums[index] += counterpart.value.producer().map_or(0, |output| output.node + 1);
            }
        }
        let mut order: Vec<_> = (0..self.nodes.len()).collect();
        sorting::sort_by(&mut order, |&a, &b| position_sums[a].cmp(&position_sums[b]));
        order
    }

    /// The aligned form of the graph with this index. `new_positions` is the inverse of `order`.
    fn build_graph(&self, graph: usize, order: &[usize], new_positions: &[usize]) -> OnnxGraph {
        let renumbered = |values: &AlignedValues| match &values[graph] {
            OnnxValue::Computed(output) => OnnxValue::output_of(new_positions[output.node], output.index),
            leaf => leaf.clone(),
        };
        let original = self.graphs[graph];
        let mut aligned = OnnxGraph { input_shapes: original.input_shapes.clone(), ..OnnxGraph::default() };
        for &index in order {
            let AlignedNode { template, counterparts, inputs } = &self.nodes[index];
            let mut node = template.with_inputs(inputs.iter().map(renumbered).collect());
            match counterparts[graph] {
                Counterpart { node: Some(own), .. } => node.output_shapes = own.output_shapes.clone(),
                Counterpart { node: None, value } => node.output_shapes[0] = original.shape_of(value).map(Into::into),
            }
            aligned.add_node(node);
        }
        for (index, output) in original.outputs.iter().enumerate() {
            aligned.outputs.push(GraphOutput { value: renumbered(&self.outputs[index]), ..output.clone() });
        }
        aligned
    }
}

/// Each graph's output with this index.
pub(super) fn output_values<'a>(graphs: &[&'a OnnxGraph], index: usize) -> Vec<&'a OnnxValue> {
    let mut values = Vec::new();
    for graph in graphs {
        values.push(&graph.outputs[index].value);
    }
    values
}

/// What each counterpart reads as this input. A missing view reads the value that it is put on.
fn operands<'a>(counterparts: &[Counterpart<'a>], input: usize) -> Vec<&'a OnnxValue> {
    let mut values = Vec::new();
    for counterpart in counterparts {
        values.push(counterpart.node.map_or(counterpart.value, |node| &node.inputs[input]));
    }
    values
}

/// Whether the two graphs' outputs agree in number, dtypes and ranks.
fn have_like_outputs(a: &OnnxGraph, b: &OnnxGraph) -> bool {
    let are_alike = |(a, b): (&GraphOutput, &GraphOutput)| a.dtype == b.dtype && a.shape.len() == b.shape.len();
    a.outputs.len() == b.outputs.len() && a.outputs.iter().zip(&b.outputs).all(are_alike)
}

fn is_view(node: &OnnxNode) -> bool {
    matches!(node.op, "Slice" | "Reshape" | "Expand" | "Pad")
}

fn is_same_op(a: &OnnxNode, b: &OnnxNode) -> bool {
    if a.op != b.op || a.attributes != b.attributes || a.inputs.len() != b.inputs.len() {
        return false;
    }
    a.op != "Slice" || SliceParameters::of(a).axis == SliceParameters::of(b).axis
}

/// For each node, how many views in a row end in it.
fn count_views_in_a_row(graph: &OnnxGraph) -> Vec<usize> {
    let mut counts = vec![0; graph.nodes.len()];
    for (index, node) in graph.nodes.iter().enumerate() {
        if is_view(node) {
            counts[index] = 1 + node.inputs[0].producer().map_or(0, |input| counts[input.node]);
        }
    }
    counts
}

/// The parameters with which `view` would leave a value of `shape` as it is. `None` if the shape is not known.
fn identity_parameters(view: &OnnxNode, shape: Option<&[usize]>) -> Option<Vec<OnnxValue>> {
    let shape = shape?;
    Some(match view.op {
        "Slice" => {
            let axis = SliceParameters::of(view).axis;
            SliceParameters { start: 0, end: *shape.get(axis)?, axis, step: 1 }.to_inputs()
        }
        "Pad" => {
            let fill_value = view.inputs[2].clone();
            vec![OnnxValue::Ints(vec![0; 2 * shape.len()]), fill_value]
        }
        _ => vec![OnnxValue::ints(shape)],
    })
}

/// Aligns inputs and constants, which may differ only in their integers and scalars.
fn align_leaves(values: &[&OnnxValue], source_op: &'static str) -> Result<AlignedValues, TraceMismatch> {
    use OnnxValue::{Absent, Input, Ints, Scalar, Tensor};
    let mut aligned = Vec::new();
    for &value in values {
        match (values[0], value) {
            (Absent, Absent) => {}
            (Input(a), Input(b)) if a == b => {}
            (Ints(a), Ints(b)) if a.len() == b.len() => {}
            (Scalar(a), Scalar(b)) if a.kind() == b.kind() => {}
            (Tensor { tensor: a, .. }, Tensor { tensor: b, .. }) if are_equal(a, b) => {}
            (Tensor { state_id: None, .. }, Tensor { .. } | Scalar(_)) | (Scalar(_), Tensor { state_id: None, .. }) => {
                return Err(TraceMismatch::OtherConstant(source_op));
            }
            _ => return Err(TraceMismatch::OtherOps(source_op)),
        }
        aligned.push(value.clone());
    }
    Ok(aligned)
}

/// Whether two constants have the same value.
pub(super) fn are_equal(a: &Tensor, b: &Tensor) -> bool {
    let have_same_contents = || a.dtype() == b.dtype() && a.shape() == b.shape() && a.to_bytes() == b.to_bytes();
    a.address() == b.address() || have_same_contents()
}
