//! An ONNX graph in memory, and the methods that add nodes to it. Values have no names until the graph is encoded.

use sintered_ir::{Dims, Number};

use super::invariants::Invariants;
use crate::{DType, Tensor};

/// One output of one node.
#[derive(Clone, Copy)]
pub(super) struct NodeOutput {
    pub node: usize,
    pub index: usize,
}

/// What a node reads. A constant is held in place, and becomes an initializer when the graph is encoded.
#[derive(Clone)]
pub(super) enum OnnxValue {
    /// The graph's input with this index.
    Input(usize),
    Computed(NodeOutput),
    /// A constant that must be the same in all traces. A weight has the id of its parameter or buffer.
    Tensor {
        tensor: Tensor,
        state_id: Option<u64>,
    },
    /// A constant vector of `i64`, such as a shape. It may differ between traces.
    Ints(Vec<i64>),
    /// A constant of rank 0. It may differ between traces.
    Scalar(Number),
    /// An optional input that is left out.
    Absent,
}

impl OnnxValue {
    pub fn output_of(node: usize, index: usize) -> Self {
        Self::Computed(NodeOutput { node, index })
    }

    /// A constant that is not a weight.
    pub fn constant(tensor: Tensor) -> Self {
        Self::Tensor { tensor, state_id: None }
    }

    pub fn ints(values: &[usize]) -> Self {
        Self::Ints(to_i64s(values))
    }

    /// A number that can stand beside values of `dtype`.
    pub fn scalar(value: f64, dtype: DType) -> Self {
        Self::Scalar(Number::F64(value).cast(dtype))
    }

    /// Where it comes from, unless it is an input or a constant.
    pub fn producer(&self) -> Option<NodeOutput> {
        if let Self::Computed(output) = *self { Some(output) } else { None }
    }

    /// The integers if this is a constant vector of them, and otherwise none.
    pub fn as_ints(&self) -> &[i64] {
        if let Self::Ints(values) = self { values } else { &[] }
    }
}

#[derive(Clone, PartialEq)]
pub(super) enum Attribute {
    Float(f32),
    Int(i64),
    Ints(Vec<i64>),
    Text(&'static str),
    Texts(Vec<&'static str>),
}

pub(super) type NamedAttribute = (&'static str, Attribute);

/// The attribute without which a size of 0 in a `Reshape` means "as it was".
pub(super) const ALLOW_ZERO: NamedAttribute = ("allowzero", Attribute::Int(1));

impl Attribute {
    pub fn int(value: impl Into<usize>) -> Self {
        Self::Int(value.into() as i64)
    }

    pub fn ints(values: &[usize]) -> Self {
        Self::Ints(to_i64s(values))
    }
}

fn to_i64s(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

/// ONNX's number for a dtype.
pub(super) fn type_code(dtype: DType) -> i64 {
    match dtype {
        DType::F32 => 1,
        DType::U8 => 2,
        DType::I32 => 6,
        DType::I64 => 7,
        DType::Bool => 9,
        DType::F16 => 10,
        DType::F64 => 11,
        DType::BF16 => 16,
        _ => unreachable!("{dtype} has no ONNX type"),
    }
}

pub(super) struct OnnxNode {
    /// ONNX's name for the op, such as `MatMul`.
    pub op: &'static str,
    pub inputs: Vec<OnnxValue>,
    pub attributes: Vec<NamedAttribute>,
    /// One for each output. The shape is known for those that hold a tensor of the trace.
    pub output_shapes: Vec<Option<Dims>>,
    /// The op of ours that it was lowered from, for errors.
    pub source_op: &'static str,
    /// For a node that checks something, what a runtime is to show when it fails. It becomes the node's name.
    pub failure_message: Option<String>,
}

impl OnnxNode {
    /// The same op on other inputs.
    pub fn with_inputs(&self, inputs: Vec<OnnxValue>) -> Self {
        Self {
            inputs,
            attributes: self.attributes.clone(),
            output_shapes: vec![None; self.output_shapes.len()],
            failure_message: self.failure_message.clone(),
            ..*self
        }
    }
}

/// The inputs of a `Slice` node after the value that it slices. Ours always slice one axis.
#[derive(Clone, Copy)]
pub(super) struct SliceParameters {
    pub start: usize,
    pub end: usize,
    pub axis: usize,
    pub step: usize,
}

impl SliceParameters {
    /// The positions of the bounds among the node's inputs.
    pub const START_INPUT: usize = 1;
    pub const END_INPUT: usize = 2;

    /// Those of a `Slice` node of one trace, in which they are constants.
    pub fn of(node: &OnnxNode) -> Self {
        let input = |position: usize| node.inputs[position].as_ints()[0] as usize;
        Self { start: input(Self::START_INPUT), end: input(Self::END_INPUT), axis: input(3), step: input(4) }
    }

    pub fn to_inputs(self) -> Vec<OnnxValue> {
        let input = |value: usize| OnnxValue::ints(&[value]);
        vec![input(self.start), input(self.end), input(self.axis), input(self.step)]
    }
}

/// A result of the graph, with the dtype and shape that it has in the file.
#[derive(Clone)]
pub(super) struct GraphOutput {
    pub value: OnnxValue,
    pub dtype: DType,
    pub shape: Dims,
}

#[derive(Default)]
pub(super) struct OnnxGraph {
    /// Each comes after those that it reads.
    pub nodes: Vec<OnnxNode>,
    pub input_shapes: Vec<Dims>,
    pub outputs: Vec<GraphOutput>,
    /// The `source_op` of the nodes that are added next.
    pub source_op: &'static str,
    /// The number of ops that the function ran, whether or not a result needs them.
    pub traced_op_count: usize,
    pub invariants: Invariants,
    /// Whether the function takes these sizes, but the decomposition of one of its ops does not.
    pub is_size_unsupported: bool,
}

impl OnnxGraph {
    /// Gives the node's index.
    pub fn add_node(&mut self, node: OnnxNode) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Adds a node with any number of outputs, and gives its index.
    pub fn add_op(
        &mut self,
        op: &'static str,
        inputs: Vec<OnnxValue>,
        attributes: Vec<NamedAttribute>,
        output_count: usize,
    ) -> usize {
        let (output_shapes, source_op) = (vec![None; output_count], self.source_op);
        self.add_node(OnnxNode { op, inputs, attributes, output_shapes, source_op, failure_message: None })
    }

    /// Adds a node with one output, and gives that.
    pub fn op_with(&mut self, op: &'static str, inputs: &[&OnnxValue], attributes: &[NamedAttribute]) -> OnnxValue {
        let inputs = inputs.iter().map(|&input| input.clone()).collect();
        OnnxValue::output_of(self.add_op(op, inputs, attributes.to_vec(), 1), 0)
    }

    /// Adds a node with one output and no attributes, and gives that output.
    pub fn op(&mut self, op: &'static str, inputs: &[&OnnxValue]) -> OnnxValue {
        self.op_with(op, inputs, &[])
    }

    /// Adds a node with one output whose only attribute is `axis`, and gives that output.
    pub fn op_along(&mut self, op: &'static str, inputs: &[&OnnxValue], axis: usize) -> OnnxValue {
        self.op_with(op, inputs, &[("axis", Attribute::int(axis))])
    }

    pub fn cast(&mut self, x: &OnnxValue, from: DType, to: DType) -> OnnxValue {
        if from == to { x.clone() } else { self.op_with("Cast", &[x], &[("to", Attribute::Int(type_code(to)))]) }
    }

    pub fn reshape(&mut self, x: &OnnxValue, shape: &[usize]) -> OnnxValue {
        self.op("Reshape", &[x, &OnnxValue::ints(shape)])
    }

    pub fn permute(&mut self, x: &OnnxValue, axes: &[usize]) -> OnnxValue {
        self.op_with("Transpose", &[x], &[("perm", Attribute::ints(axes))])
    }

    pub fn concat(&mut self, parts: Vec<OnnxValue>, axis: usize) -> OnnxValue {
        OnnxValue::output_of(self.add_op("Concat", parts, vec![("axis", Attribute::int(axis))], 1), 0)
    }

    pub fn slice(&mut self, x: &OnnxValue, parameters: SliceParameters) -> OnnxValue {
        let mut inputs = vec![x.clone()];
        inputs.append(&mut parameters.to_inputs());
        OnnxValue::output_of(self.add_op("Slice", inputs, Vec::new(), 1), 0)
    }

    /// The sizes of some axes of `x`, read when the model runs.
    pub fn sizes_of(&mut self, x: &OnnxValue, axes: &[usize]) -> OnnxValue {
        let shape = self.op("Shape", &[x]);
        self.op("Gather", &[&shape, &OnnxValue::ints(axes)])
    }

    /// Makes the model fail with `message` if one of the `bool`s in `is_wrong` is true, and otherwise gives zeros in
    /// their shape. The caller adds those to a result, or a runtime would drop the check as dead code.
    ///
    /// ONNX has no assertion, so the failure is an index out of range.
    pub fn fail_if(&mut self, is_wrong: &OnnxValue, message: String) -> OnnxValue {
        let index = self.cast(is_wrong, DType::Bool, DType::I64);
        let zeros = self.op("Gather", &[&OnnxValue::ints(&[0]), &index]);
        self.nodes.last_mut().expect("a node has just been added").failure_message = Some(message);
        zeros
    }

    /// Remembers the shape of a computed value. The other kinds of value know their own.
    pub fn record_shape(&mut self, x: &OnnxValue, shape: &[usize]) {
        if let Some(NodeOutput { node, index }) = x.producer() {
            self.nodes[node].output_shapes[index] = Some(Dims::from_slice(shape));
        }
    }

    pub fn shape_of<'a>(&'a self, x: &'a OnnxValue) -> Option<&'a [usize]> {
        match x {
            OnnxValue::Input(input) => Some(&self.input_shapes[*input]),
            OnnxValue::Computed(output) => self.nodes[output.node].output_shapes[output.index].as_deref(),
            OnnxValue::Tensor { tensor, .. } => Some(tensor.shape()),
            OnnxValue::Scalar(_) => Some(&[]),
            OnnxValue::Ints(_) | OnnxValue::Absent => None,
        }
    }
}
